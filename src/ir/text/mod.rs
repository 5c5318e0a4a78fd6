//! The text of each IR, as its `Display`. It is for people and for `diff`: nothing parses it.

mod kernel;
mod loops;
mod plan;
mod tensor;

use super::op::{Combiner, MapOp, Routine};
use crate::{
    dtype::DType,
    layout::{row_major, same_strides},
};
use std::fmt::{self, Display};

/// The items with commas between them.
fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Values or nodes, by their numbers.
fn names(ids: &[usize]) -> String {
    list(ids.iter().map(|id| format!("%{id}")))
}

fn constant(bits: u64, dtype: DType) -> String {
    match dtype {
        DType::Bool => (bits != 0).to_string(),
        DType::F8E4M3 | DType::F8E5M2 | DType::U8 | DType::U16 | DType::U32 | DType::U64 => bits.to_string(),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => (bits as i64).to_string(),
        DType::F16 | DType::BF16 | DType::F32 => format!("{:?}", f32::from_bits(bits as u32)),
        DType::F64 => format!("{:?}", f64::from_bits(bits)),
    }
}

/// A dtype and a shape, with the strides unless they are row-major.
fn tensor_type(dtype: DType, shape: &[usize], strides: &[i64]) -> String {
    match same_strides(shape, strides, &row_major(shape)) {
        true => format!("{dtype}{shape:?}"),
        false => format!("{dtype}{shape:?} strides {strides:?}"),
    }
}

/// A variant's name as `quick_exp`.
fn snake_case(variant: impl fmt::Debug) -> String {
    format!("{variant:?}").chars().fold(String::new(), |mut name, letter| {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_lowercase());
        name
    })
}

impl Display for MapOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            MapOp::Encode(format) => f.write_str(&format!("encode_{format:?}").to_lowercase()),
            _ => f.write_str(&snake_case(self)),
        }
    }
}

impl Display for Combiner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&snake_case(self))
    }
}

impl Display for super::op::Merge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::Replace { f.write_str("scatter") } else { write!(f, "scatter_{}", snake_case(self)) }
    }
}

impl Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flag = |is_set: bool, name: &'static str| if is_set { name } else { "" };
        match *self {
            Routine::Generated(contraction) => write!(f, "generated {}", contraction.routine()),
            Routine::Matmul { tf32 } => write!(f, "matmul{}", flag(tf32, " tf32")),
            Routine::GroupedMatmul(grouping) => write!(f, "grouped_matmul {}", snake_case(grouping)),
            Routine::PackedMatmul { packing, is_backward } => {
                write!(f, "packed_matmul{} {packing}", flag(is_backward, "_grad"))
            }
            Routine::Attention(attention) | Routine::AttentionGrad(attention) => {
                let gradient = flag(matches!(self, Routine::AttentionGrad(_)), "_grad");
                let (causal, tf32) = (flag(attention.causal, " causal"), flag(attention.tf32, " tf32"));
                write!(f, "attention{gradient}{causal}{tf32} scale {:?}", f64::from_bits(attention.scale))
            }
            Routine::Flash(flash) => {
                write!(f, "flash{}{}", flag(flash.is_gradient, "_grad"), flag(flash.has_dropout, " dropout"))?;
                let tiles = [flash.by_queries, flash.by_keys].map(|tile| [tile.kept, tile.walked]);
                write!(f, " tiles {:?} splits {}", &tiles[..1 + usize::from(flash.is_gradient)], flash.splits)
            }
            Routine::Convolution(c, part) => {
                write!(f, "convolution_{}{} groups {}", snake_case(part), flag(c.tf32, " tf32"), c.groups)?;
                write!(f, " stride {:?} padding {:?} dilation {:?}", c.stride, c.padding, c.dilation)
            }
            Routine::Scan(combiner) => write!(f, "scan {combiner}"),
            Routine::Argsort { descending } => write!(f, "argsort{}", flag(descending, " descending")),
            Routine::Select { rank } => write!(f, "select {rank}"),
            Routine::Solver(solver) => f.write_str(&format!("{solver:?}").to_lowercase()),
            Routine::Fourier(fourier) => write!(f, "fourier {}", snake_case(fourier)),
            Routine::ScaledMatmul([a, b]) => write!(f, "scaled_matmul {a:?} {b:?}"),
            Routine::Transpose => f.write_str("transpose"),
            Routine::KeptBits => f.write_str("kept_bits"),
            Routine::Custom(_) => f.write_str("custom"),
        }
    }
}
