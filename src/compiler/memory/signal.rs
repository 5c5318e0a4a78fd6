//! Takes a plan, and gives the output that the host may be waiting for, such as a loss, and that is ready long before its plan ends.

use crate::{
    dtype::DType,
    graph::Program,
    ir::plan::{Allocation, Plan, Signal, Step},
};
use rustc_hash::FxHashSet;

pub(in crate::compiler) fn find_signal(plan: &Plan, program: &Program) -> Option<Signal> {
    if !plan.is_chain() {
        return None;
    }
    let mut seen = FxHashSet::default();
    let mut signal = None;
    // From the end, as only a buffer's last writer leaves the output in it.
    for (step, Step { work, .. }) in plan.steps.iter().enumerate().rev() {
        for (slice, _) in work.accesses().into_iter().filter(|access| access.1) {
            let Allocation::Output(output) = plan.allocations[slice.buffer] else { continue };
            let node = plan.outputs[output].node;
            let is_number = program.nodes[node].dtype == DType::F32 && program.nodes[node].numel() == 1;
            if seen.insert(output) && is_number && 2 * step < plan.steps.len() {
                signal = signal.or(Some(Signal { node, step, slice }));
            }
        }
    }
    signal
}
