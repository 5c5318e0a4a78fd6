//! Spells a workgroup's arrays, and the cooperative matrices that go to and from them.
//!
//! An array holds bits, so that it can serve several dtypes. But a matrix takes its type from the array.

use super::expression::{from_bits, to_bits, vector_type};
use crate::{
    dtype::DType,
    ir::loops::{Fragment, Role, Shared, Square},
};

pub(super) fn declare(id: usize, array: Shared) -> String {
    let element = match (array.fragments, array.lanes) {
        (None, lanes) => vector_type(array.element_bytes * lanes).to_owned(),
        (Some(dtype), 1) => dtype.to_string(),
        (Some(dtype), _) => format!("vec4<{dtype}>"),
    };
    format!("var<workgroup> s{id}: array<{element}, {}>;\n", array.length / array.lanes)
}

/// An address in an array.
pub(super) struct Place {
    pub id: usize,
    pub array: Shared,
    pub address: String,
    /// The index of the element or the vector that holds it.
    pub unit: String,
}

impl Place {
    fn units(&self) -> [String; 2] {
        ["", " + 1"].map(|offset| format!("s{}[{}{offset}]", self.id, self.unit))
    }

    pub fn load(&self, dtype: DType, lanes: usize) -> String {
        let ([unit, next], lane) = (self.units(), format!("u32({}) % 4u", self.address));
        let bits = |four: &str| format!("bitcast<{}>({four})", vector_type(4 * dtype.size()));
        match (self.array.fragments, self.array.lanes, lanes) {
            (None, 1, _) => from_bits(&unit, dtype),
            (None, _, 1) if dtype.size() == 2 => {
                from_bits(&format!("extractBits({unit}[{lane} / 2u], {lane} % 2u * 16u, 16u)"), dtype)
            }
            (None, _, 1) => from_bits(&format!("{unit}[{lane}]"), dtype),
            (None, ..) => unit,
            (Some(_), 1, _) => format!("f32({unit})"),
            (Some(_), _, 1) => format!("f32({unit}[{lane}])"),
            (Some(_), _, 4) => bits(&unit),
            (Some(_), ..) => format!("vec4u({}, {})", bits(&unit), bits(&next)),
        }
    }

    pub fn store(&self, value: &str, dtype: DType, lanes: usize) -> String {
        let ([unit, next], four) = (self.units(), format!("bitcast<vec4<{dtype}>>"));
        match (self.array.fragments, lanes) {
            (None, 1) => format!("{unit} = {};", to_bits(value, dtype)),
            (None, _) => format!("{unit} = {value};"),
            (Some(_), 1) => format!("{unit} = {dtype}({value});"),
            (Some(_), 4) => format!("{unit} = {four}({value});"),
            (Some(_), _) => format!("{{ let eight = {value}; {unit} = {four}(eight.xy); {next} = {four}(eight.zw); }}"),
        }
    }

    /// The end of the name of a fragment's load or store, and its pointer and stride. In WGSL, `T` is row-major.
    pub fn square(&self, square: &Square) -> (&'static str, String) {
        let place = format!("&{}, {}u", self.units()[0], square.pitch / self.array.lanes);
        (if square.is_transposed { "" } else { "T" }, place)
    }
}

pub(super) fn fragment_type(Fragment { role, shape }: Fragment) -> String {
    let letter = match role {
        Role::Left => 'A',
        Role::Right => 'B',
        Role::Sum => 'C',
    };
    format!("coop_mat{0}x{0}<{1}, {letter}>", shape.size, role.dtype())
}
