//! A step in a few words, for `explain` and `profile`.

use crate::ir::{
    kernel::Domain,
    op::Routine,
    plan::{Step, Work},
};

/// The kind of work and its sizes.
pub(super) fn describe(step: &Step) -> String {
    match &step.work {
        Work::Kernel(kernel, items) => {
            let extent: usize = items.iter().map(|item| item.extent).sum();
            let packed = if items.len() > 1 { format!(" in {} tensors", items.len()) } else { String::new() };
            let work = match kernel.domain {
                Domain::Flat => format!("map [{extent}]{packed}"),
                Domain::Rows { columns, chunks: None } => format!("rows [{extent}, {columns}]{packed}"),
                Domain::Rows { columns, .. } if kernel.reduces_rows() => {
                    format!("rows and columns [{extent}, {columns}]")
                }
                Domain::Rows { columns, .. } => format!("columns [{extent}, {columns}]"),
            };
            if kernel.is_dynamic() { work + ", dynamic" } else { work }
        }
        Work::Call(call) => match (call.routine, call.outputs.first()) {
            (Routine::Custom(_), Some(output)) => format!("custom {}{:?}", output.dtype, output.shape),
            (_, Some(_)) => call.signature().to_string(),
            (_, None) => format!("{} and map", call.signature()),
        },
    }
}
