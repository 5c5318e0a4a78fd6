//! A line for each buffer and each output, then each step: what it waits for, its kernel or call, and its operands.

use super::{list, tensor_type};
use crate::ir::plan::{Allocation, Operand, Plan, Region, Slice, Step, Work};
use std::fmt::{self, Display};

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "plan: arena of {} bytes", self.arena_bytes)?;
        for (buffer, (allocation, bytes)) in self.allocations.iter().zip(&self.buffer_sizes).enumerate() {
            writeln!(f, "  b{buffer} = {allocation}: {bytes} bytes")?;
        }
        for (at, output) in self.outputs.iter().enumerate() {
            let donor = output.donor.map(|input| format!(" over input {input}"));
            let slab = output.slab_offset.map(|offset| format!(" at slab + {offset}"));
            writeln!(f, "  output {at}: {} bytes{}", output.bytes, donor.or(slab).unwrap_or_default())?;
        }
        if let Some(signal) = self.signal {
            writeln!(f, "  signal {} after step {}", signal.slice, signal.step)?;
        }
        self.joins.iter().try_for_each(|join| writeln!(f, "  step {} may be an epilogue", join.step + 1))?;
        self.steps.iter().enumerate().try_for_each(|(id, Step { work, after, .. })| match after.is_empty() {
            true => write!(f, "step {id}: {work}"),
            false => write!(f, "step {id} after {}: {work}", list(after)),
        })
    }
}

impl Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Work::Kernel(kernel, items) => {
                write!(f, "{kernel}")?;
                items.iter().try_for_each(|item| writeln!(f, "  on ({}), n = {}", list(&item.arguments), item.extent))
            }
            Work::Call(call) => {
                writeln!(f, "call {}", call.routine)?;
                call.inputs.iter().try_for_each(|operand| writeln!(f, "  read {operand}"))?;
                call.outputs.iter().try_for_each(|operand| writeln!(f, "  write {operand}"))?;
                call.region.iter().try_for_each(|Region { kernel, rows, arguments, .. }| {
                    let arguments =
                        arguments.iter().map(|slice| slice.map_or("_".to_owned(), |slice| slice.to_string()));
                    writeln!(f, "  with {kernel}  on ({}), n = {rows}", list(arguments))
                })
            }
        }
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.slice, tensor_type(self.dtype, &self.shape, &self.strides))
    }
}

impl Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset {
            0 => write!(f, "b{}", self.buffer),
            offset => write!(f, "b{} + {offset}", self.buffer),
        }
    }
}

impl Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Allocation::Input(index) => write!(f, "input {index}"),
            Allocation::Scalar(index) => write!(f, "scalar {index}"),
            Allocation::Output(index) => write!(f, "output {index}"),
            Allocation::Arena(offset) => write!(f, "arena + {offset}"),
            Allocation::Borrowed { output, offset } => write!(f, "borrowed output {output} + {offset}"),
        }
    }
}
