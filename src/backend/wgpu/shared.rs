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

/// The element or the vector that holds an address.
fn unit(id: usize, array: Shared, address: &str) -> String {
    if array.lanes == 1 { format!("s{id}[{address}]") } else { format!("s{id}[u32({address}) / 4u]") }
}

pub(super) fn load(id: usize, array: Shared, address: &str, dtype: DType, lanes: usize) -> String {
    let unit = unit(id, array, address);
    if lanes > 1 {
        let bits = |four: &str| format!("bitcast<{}>({four})", vector_type(4 * dtype.size()));
        return match (array.fragments, lanes) {
            (None, _) => unit,
            (Some(_), 4) => bits(&unit),
            (Some(_), _) => format!("vec4u({}, {})", bits(&unit), bits(&format!("s{id}[u32({address}) / 4u + 1u]"))),
        };
    }
    match (array.fragments, array.lanes, array.element_bytes) {
        (None, 1, _) => from_bits(&unit, dtype),
        (None, _, 2) => {
            from_bits(&format!("extractBits({unit}[u32({address}) % 4u / 2u], u32({address}) % 2u * 16u, 16u)"), dtype)
        }
        (None, ..) => from_bits(&format!("{unit}[u32({address}) % 4u]"), dtype),
        (Some(_), 1, _) => format!("f32({unit})"),
        (Some(_), ..) => format!("f32({unit}[u32({address}) % 4u])"),
    }
}

pub(super) fn store(id: usize, array: Shared, address: &str, value: &str, dtype: DType, lanes: usize) -> String {
    let unit = unit(id, array, address);
    match (array.fragments, lanes) {
        (None, 1) => format!("{unit} = {};", to_bits(value, dtype)),
        (None, _) => format!("{unit} = {value};"),
        (Some(_), 1) => format!("{unit} = {dtype}({value});"),
        (Some(_), 4) => format!("{unit} = bitcast<vec4<{dtype}>>({value});"),
        // The index is plainly even, so that a driver can make one store of the two.
        (Some(_), _) => format!(
            "{{ let at = u32({address}) / 8u * 2u; let eight = {value}; s{id}[at] = bitcast<vec4<f16>>(eight.xy); \
             s{id}[at + 1u] = bitcast<vec4<f16>>(eight.zw); }}"
        ),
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

/// The end of the name of a load or a store, and its pointer and stride. In WGSL, `T` is row-major.
pub(super) fn square(square: &Square, array: Shared, first: &str) -> (&'static str, String) {
    let place = format!("&{}, {}u", unit(square.array, array, first), square.pitch / array.lanes);
    (if square.is_transposed { "" } else { "T" }, place)
}
