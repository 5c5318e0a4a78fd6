//! How large kernels use a GPU's cache, which holds only the end of what the step before them touched.

use crate::ir::{
    gpu::Gpu,
    kernel::{Instr, Kernel},
    plan::{Item, Plan, Step, Work},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Locality {
    /// It runs from its last row to its first, so that it starts where the large step before it ended.
    pub reversed: bool,
    /// The arguments that nothing touches again while they could be cached, and that should be the first to leave.
    pub streamed: Vec<usize>,
}

/// By step. One that moves less than the cache holds needs no care, and leaves most of the cache as it was.
pub(crate) fn localities(plan: &Plan, gpu: &Gpu) -> Vec<Locality> {
    let mut localities = vec![Locality::default(); plan.steps.len()];
    let (Some(cache_bytes), mut reversed) = (gpu.cache_bytes, false) else { return localities };
    for (id, step) in plan.steps.iter().enumerate().filter(|(_, step)| step.bytes >= cache_bytes) {
        let (kernel, items) = match &step.work {
            Work::Kernel(kernel, items) => (kernel, items),
            // A library is taken to run from first to last.
            _ => {
                reversed = false;
                continue;
            }
        };
        let wanted = touched_soon(&plan.steps[id + 1..], cache_bytes);
        let is_streamed = |&argument: &usize| {
            items.iter().all(|item| {
                let buffer = item.arguments[argument].buffer;
                !wanted.contains(&buffer) && touches_once(kernel, item, argument, plan.buffer_sizes[buffer])
            })
        };
        reversed = !reversed;
        localities[id] = Locality { reversed, streamed: (0..kernel.arguments.len()).filter(is_streamed).collect() };
    }
    localities
}

/// The buffers of the steps that start before this many more bytes have moved.
fn touched_soon(later: &[Step], mut room: usize) -> Vec<usize> {
    let soon = later.iter().take_while(|step| {
        let left = room.saturating_sub(step.bytes);
        std::mem::replace(&mut room, left) > 0
    });
    soon.flat_map(|step| step.work.accesses()).map(|(slice, _)| slice.buffer).collect()
}

fn touches_once(kernel: &Kernel, item: &Item, wanted: usize, bytes: usize) -> bool {
    let columns = kernel.domain.columns().unwrap_or(1);
    let loads =
        kernel.values.iter().filter(|value| matches!(value.instr, Instr::Load { argument, .. } if argument == wanted));
    loads.count() <= 1 && bytes >= item.extent * columns * kernel.arguments[wanted].size()
}
