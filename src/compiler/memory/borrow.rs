//! Lends the memory of outputs, until they are first written, to the temporaries that are alive at a plan's peak.
//!
//! A training step has all its activations alive before it writes any gradient. An activation is often larger than any
//! one gradient, so the gradients lie side by side in one block, the slab.

use crate::{
    compiler::fuse::Buffer,
    ir::{
        plan::{Allocation, Output},
        tensor::Stored,
    },
    memory::ALIGNMENT,
};
use std::cmp::Reverse;

/// An output's first writer waits for its lodgers' last users. With these steps between them, that holds nothing up.
const MARGIN: usize = 2;
const SEARCHED_OUTPUTS: usize = 1024;
/// Any part of the slab keeps all of it alive, so only large outputs join it, and only if there is much to gain.
const LEAST_PART_BYTES: usize = 1 << 20;
const LEAST_SLAB_BYTES: usize = 64 << 20;

struct Host {
    buffer: usize,
    output: usize,
    first_step: usize,
}

/// Outputs that lie side by side, the last to be written first, each with the offset of its end.
struct Lot {
    hosts: Vec<(Host, usize)>,
    lent: usize,
}

/// Gives some temporaries a site, and by buffer, the temporaries that were there before it.
///
/// `lives` has each buffer's first and last step, or `None` if it uses another's memory.
pub(super) fn lodge(
    allocations: &mut [Option<Allocation>],
    outputs: &mut [Output],
    (buffers, results): (&[Buffer], &[Stored]),
    lives: &[Option<[usize; 2]>],
) -> Vec<Vec<usize>> {
    let mut lodgers = vec![Vec::new(); buffers.len()];
    let lived = || lives.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?)));
    let mut temporaries: Vec<(usize, [usize; 2])> = lived().filter(|(id, _)| allocations[*id].is_none()).collect();
    let Some(peak) = peak_step(&temporaries, buffers) else { return lodgers };
    temporaries.retain(|(_, [first, last])| (*first..=*last).contains(&peak));
    temporaries.sort_by_key(|(id, _)| Reverse(buffers[*id].bytes));

    let host = |(buffer, [first_step, _]): (usize, [usize; 2])| match allocations[buffer] {
        Some(Allocation::Output(output)) if first_step > peak => Some(Host { buffer, output, first_step }),
        _ => None,
    };
    let mut lots = lots(lived().filter_map(host).collect(), outputs, results);
    for (id, [_, last]) in temporaries {
        let bytes = buffers[id].bytes.max(1).next_multiple_of(ALIGNMENT);
        let is_free = |hosts: &&[(Host, usize)]| hosts.iter().all(|(host, _)| host.first_step > last + MARGIN);
        let Some(lot) = lots.iter_mut().find(|lot| lot.beneath(bytes).filter(is_free).is_some()) else { continue };
        allocations[id] = Some(Allocation::Borrowed { output: lot.hosts[0].0.output, offset: lot.lent });
        lot.beneath(bytes).into_iter().flatten().for_each(|(host, _)| lodgers[host.buffer].push(id));
        lot.lent += bytes;
    }
    lodgers
}

/// The soonest written first. What was asked for, such as an optimizer's new state, may live long and so stays apart.
fn lots(mut hosts: Vec<Host>, outputs: &mut [Output], results: &[Stored]) -> Vec<Lot> {
    let bytes = |host: &Host| results[host.output].bytes.next_multiple_of(ALIGNMENT);
    hosts.sort_by_key(|host| Reverse(bytes(host)));
    hosts.truncate(SEARCHED_OUTPUTS);
    hosts.sort_by_key(|host| host.first_step);
    let may_join = |host: &Host| !results[host.output].is_asked && bytes(host) >= LEAST_PART_BYTES;
    let has_slab = hosts.iter().filter(|host| may_join(host)).map(bytes).sum::<usize>() >= LEAST_SLAB_BYTES;
    let (joined, apart): (Vec<Host>, Vec<Host>) = hosts.into_iter().partition(|host| has_slab && may_join(host));

    let lot = |hosts: Vec<Host>| {
        let with_ends = hosts.into_iter().rev().scan(0, |end, host| {
            *end += bytes(&host);
            Some((host, *end))
        });
        Lot { hosts: with_ends.collect(), lent: 0 }
    };
    let slab = lot(joined);
    slab.hosts.iter().for_each(|(host, end)| outputs[host.output].slab_offset = Some(end - bytes(host)));
    [slab].into_iter().chain(apart.into_iter().map(|host| lot(vec![host]))).collect()
}

impl Lot {
    /// The hosts that the next lodger of this size would lie on, if it fits.
    fn beneath(&self, bytes: usize) -> Option<&[(Host, usize)]> {
        let first = self.hosts.partition_point(|(_, end)| *end <= self.lent);
        self.hosts.get(first..=self.hosts.partition_point(|(_, end)| *end < self.lent + bytes))
    }
}

/// The step during which the temporaries take the most bytes.
fn peak_step(temporaries: &[(usize, [usize; 2])], buffers: &[Buffer]) -> Option<usize> {
    let mut changes = vec![0isize; temporaries.iter().map(|(_, [_, last])| last + 2).max()?];
    for &(id, [first, last]) in temporaries {
        changes[first] += buffers[id].bytes as isize;
        changes[last + 1] -= buffers[id].bytes as isize;
    }
    let alive = changes.iter().scan(0, |bytes, change| {
        *bytes += change;
        Some(*bytes)
    });
    alive.enumerate().max_by_key(|(_, bytes)| *bytes).map(|(step, _)| step)
}
