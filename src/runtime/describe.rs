//! A step in a few words, for `explain` and `profile`.

use crate::plan::{Domain, Routine, Step, Work};

/// The kind of work and its sizes.
pub(super) fn describe(step: &Step) -> String {
    match &step.work {
        Work::Kernel(kernel, members) => {
            let extent: usize = members.iter().map(|member| member.extent).sum();
            let packed = if members.len() > 1 { format!(" in {} tensors", members.len()) } else { String::new() };
            match kernel.domain {
                Domain::Flat => format!("map [{extent}]{packed}"),
                Domain::Grid { columns, chunks: None } => format!("rows [{extent}, {columns}]{packed}"),
                Domain::Grid { columns, .. } if kernel.reduces_rows() => {
                    format!("rows and columns [{extent}, {columns}]")
                }
                Domain::Grid { columns, .. } => format!("columns [{extent}, {columns}]"),
            }
        }
        Work::Call(call) => {
            let (a, b) = (&call.inputs[0], call.inputs.get(1).unwrap_or(&call.inputs[0]));
            match call.routine {
                Routine::Matmul { .. } => format!("matmul {}{:?} × {:?}", a.dtype, a.shape, b.shape),
                Routine::Attention(_) => format!("attention {}{:?}", a.dtype, a.shape),
                Routine::AttentionGrad(_) => format!("attention gradient {}{:?}", a.dtype, a.shape),
                Routine::Convolution(_, part) => {
                    format!("convolution {part:?} {}{:?}, {:?}", a.dtype, a.shape, b.shape)
                }
                Routine::Custom(_) => format!("custom {}{:?}", a.dtype, call.outputs[0].shape),
                Routine::Scan(_) => format!("scan {}{:?}", a.dtype, a.shape),
                Routine::Argsort { .. } => format!("sort {}{:?}", a.dtype, a.shape),
            }
        }
    }
}
