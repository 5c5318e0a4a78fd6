//! How large kernels use a GPU's cache, which holds only the end of what the step before them touched.

use super::{Domain, Instr, Kernel, Member, Plan, Step, Work};

#[derive(Clone, Debug, Default)]
pub(crate) struct Locality {
    /// It runs from its last row to its first, so that it starts where the large step before it ended.
    pub reversed: bool,
    /// The arguments that nothing touches again while they could be cached, and that should be the first to leave.
    pub streamed: Vec<usize>,
}

impl Plan {
    /// By step. One that moves less than the cache holds needs no care, and leaves most of the cache as it was.
    pub fn localities(&self) -> Vec<Locality> {
        let mut localities = vec![Locality::default(); self.steps.len()];
        let mut reversed = false;
        for (id, step) in self.steps.iter().enumerate().filter(|(_, step)| step.bytes >= self.cache_bytes) {
            let (kernel, members) = match &step.work {
                Work::Kernel(kernel, members) if !kernel.is_general => (kernel, members),
                // A library is taken to run from first to last.
                _ => {
                    reversed = false;
                    continue;
                }
            };
            let wanted = touched_soon(&self.steps[id + 1..], self.cache_bytes);
            let is_streamed = |&argument: &usize| {
                members.iter().all(|member| {
                    let storage = member.arguments[argument].storage;
                    !wanted.contains(&storage) && touches_once(kernel, member, argument, self.storage_bytes[storage])
                })
            };
            reversed = !reversed;
            localities[id] = Locality { reversed, streamed: (0..kernel.arguments.len()).filter(is_streamed).collect() };
        }
        localities
    }
}

/// The storages of the steps that start before this many more bytes have moved.
fn touched_soon(later: &[Step], mut room: usize) -> Vec<usize> {
    let soon = later.iter().take_while(|step| {
        let left = room.saturating_sub(step.bytes);
        std::mem::replace(&mut room, left) > 0
    });
    soon.flat_map(|step| step.work.accesses()).map(|(place, _)| place.storage).collect()
}

fn touches_once(kernel: &Kernel, member: &Member, wanted: usize, bytes: usize) -> bool {
    let columns = if let Domain::Grid { columns, .. } = kernel.domain { columns } else { 1 };
    let loads =
        kernel.values.iter().filter(|value| matches!(value.instr, Instr::Load { argument, .. } if argument == wanted));
    loads.count() <= 1 && bytes >= member.extent * columns * kernel.arguments[wanted].size()
}
