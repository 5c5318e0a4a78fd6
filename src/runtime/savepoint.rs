//! How far a plan can run and still be called off, on a device whose bad indices show at once.
//!
//! Indices are checked early in a step, and the weights are overwritten late. The little that is overwritten in between,
//! such as running statistics, is copied first.

use super::trace::Trace;
use crate::{
    backend::Backend,
    error::Result,
    ir::plan::{Allocation, Plan},
};
use rustc_hash::FxHashSet;

/// Copies may take this many bytes, or a 256th of what the plan moves.
const COPIED_BYTES: usize = 64 << 10;

pub(super) struct Savepoint {
    /// These first steps overwrite only the `inputs`.
    pub steps: usize,
    inputs: Vec<usize>,
}

impl Savepoint {
    pub fn new(plan: &Plan, input_bytes: impl Fn(usize) -> usize) -> Savepoint {
        let mut room = COPIED_BYTES.max(plan.steps.iter().map(|step| step.bytes).sum::<usize>() / 256);
        let (mut inputs, mut seen) = (Vec::new(), FxHashSet::default());
        for (id, step) in plan.steps.iter().enumerate() {
            let written = step.work.accesses().into_iter().filter(|access| access.1);
            let overwritten = written.filter_map(|(slice, _)| match plan.allocations[slice.buffer] {
                Allocation::Input(input) => Some(input),
                Allocation::Output(output) | Allocation::Borrowed { output, .. } => plan.outputs[output].donor,
                Allocation::Scalar(_) | Allocation::Arena(_) => None,
            });
            let more: Vec<usize> = overwritten.filter(|&input| seen.insert(input)).collect();
            let Some(left) = room.checked_sub(more.iter().map(|&input| input_bytes(input)).sum()) else {
                return Savepoint { steps: id, inputs };
            };
            room = left;
            inputs.extend(more);
        }
        Savepoint { steps: plan.steps.len(), inputs }
    }

    pub fn save(&self, backend: &dyn Backend, trace: &Trace) -> Result<Vec<Vec<u8>>> {
        let copy = |&input: &usize| {
            let mut bytes = vec![0; trace.input_value(input).bytes()];
            backend.download(trace.input(input).storage.address(), &mut bytes).map(|()| bytes)
        };
        self.inputs.iter().map(copy).collect()
    }

    pub fn restore(&self, backend: &dyn Backend, trace: &Trace, saved: &[Vec<u8>]) -> Result<()> {
        let mut copies = self.inputs.iter().zip(saved);
        copies.try_for_each(|(&input, bytes)| backend.upload(bytes, trace.input(input).storage.address()))
    }
}
