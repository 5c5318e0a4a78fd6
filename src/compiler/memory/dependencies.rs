//! Takes the steps and the memory that each touches, and gives each the earlier steps that it must wait for.

use crate::{
    compiler::fuse::Buffer,
    ir::plan::{Allocation, Step},
    memory::ALIGNMENT,
};
use std::collections::BTreeMap;

/// Past this many steps, each simply waits for the one before.
const OVERLAPPED_STEPS: usize = 1 << 14;
/// Likewise if the mean step moves this much. Such steps fill a GPU, and side by side they push each other out of L2.
const OVERLAPPED_BYTES: usize = 16 << 20;

pub(super) fn may_overlap(steps: &[Step]) -> bool {
    let moved = steps.iter().map(|step| step.bytes).fold(0, usize::saturating_add);
    steps.len() <= OVERLAPPED_STEPS && moved <= steps.len() * OVERLAPPED_BYTES
}

pub(super) fn chain(steps: &mut [Step]) {
    steps.iter_mut().enumerate().for_each(|(id, step)| step.after = id.checked_sub(1).into_iter().collect());
}

/// `accesses` has by step each buffer that owns memory which it touches, and whether that is written. `borrowers` has by
/// buffer the temporaries that are in its memory before it.
pub(super) fn add_dependencies(
    steps: &mut [Step],
    accesses: &[Vec<(usize, bool)>],
    (buffers, allocations): (&[Buffer], &[Allocation]),
    borrowers: &[Vec<usize>],
) {
    let (mut histories, mut is_new) = (vec![History::default(); buffers.len()], vec![true; buffers.len()]);
    let mut occupants = Occupants::default();
    for (id, (step, accesses)) in steps.iter_mut().zip(accesses).enumerate() {
        for &(buffer, is_written) in accesses {
            if std::mem::take(&mut is_new[buffer]) {
                let earlier = match allocations[buffer] {
                    Allocation::Arena(start) => &occupants.replace(buffer, start, buffers[buffer].bytes),
                    _ => &borrowers[buffer],
                };
                step.after.extend(earlier.iter().flat_map(|&earlier| histories[earlier].users()));
            }
            histories[buffer].access(id, is_written, &mut step.after);
        }
    }
    drop_implied_waits(steps);
}

/// The steps that have used a buffer since it was last written.
#[derive(Clone, Default)]
pub(super) struct History {
    writer: Option<usize>,
    readers: Vec<usize>,
}

impl History {
    fn users(&self) -> impl Iterator<Item = usize> {
        self.readers.iter().copied().chain(self.writer)
    }

    /// Records an access, and adds the steps that it must wait for.
    pub fn access(&mut self, step: usize, is_written: bool, after: &mut Vec<usize>) {
        after.extend(self.writer);
        if is_written {
            after.append(&mut self.readers);
            self.writer = Some(step);
        } else {
            self.readers.push(step);
        }
    }
}

/// By the start of a stretch of the arena: its end, and the buffer that was there last.
#[derive(Default)]
struct Occupants(BTreeMap<usize, (usize, usize)>);

impl Occupants {
    /// Puts the buffer at `start`, and gives those that last used that memory.
    fn replace(&mut self, buffer: usize, start: usize, bytes: usize) -> Vec<usize> {
        let (end, mut earlier) = (start + bytes.next_multiple_of(ALIGNMENT), Vec::new());
        while let Some((&from, &(to, other))) = self.0.range(..end).next_back().filter(|(_, (to, _))| *to > start) {
            earlier.push(other);
            self.0.remove(&from);
            self.0.extend([(from, (start, other)), (end, (to, other))].into_iter().filter(|(from, (to, _))| from < to));
        }
        self.0.extend((start < end).then_some((start, (end, buffer))));
        earlier
    }
}

/// Keeps only the waits that no other implies: each edge of a captured graph has a cost.
fn drop_implied_waits(steps: &mut [Step]) {
    let mut ancestors: Vec<Vec<u64>> = Vec::new();
    for (id, step) in steps.iter_mut().enumerate() {
        let mut reached = vec![0u64; id / 64 + 1];
        reached[id / 64] |= 1 << (id % 64);
        step.after.sort_unstable_by(|a, b| b.cmp(a));
        step.after.retain(|&earlier| {
            let is_new = reached[earlier / 64] >> (earlier % 64) & 1 == 0;
            if is_new {
                reached.iter_mut().zip(&ancestors[earlier]).for_each(|(own, theirs)| *own |= theirs);
            }
            is_new
        });
        ancestors.push(reached);
    }
}
