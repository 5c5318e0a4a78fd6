//! Takes the buffers' lives, and gives the temporaries that are alive at a plan's peak the memory of outputs that are yet to
//! be written.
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

/// An output's first writer waits for its borrowers' last users. With these steps between them, that holds nothing up.
const MARGIN: usize = 2;
const SEARCHED_OUTPUTS: usize = 1024;
/// Any part of the slab keeps all of it alive, so only large outputs join it, and only if there is much to gain.
const LEAST_PART_BYTES: usize = 1 << 20;
const LEAST_SLAB_BYTES: usize = 64 << 20;

struct Lender {
    buffer: usize,
    output: usize,
    first_step: usize,
}

/// Outputs that lie side by side, the last to be written first, each with the offset of its end.
struct Lot {
    lenders: Vec<(Lender, usize)>,
    lent: usize,
}

/// Gives some temporaries an allocation, and by buffer, the temporaries that were there before it.
///
/// `lives` has each buffer's first and last step, or `None` if it uses another's memory.
pub(super) fn borrow(
    allocations: &mut [Option<Allocation>],
    outputs: &mut [Output],
    (buffers, stored): (&[Buffer], &[Stored]),
    lives: &[Option<[usize; 2]>],
) -> Vec<Vec<usize>> {
    let mut borrowers = vec![Vec::new(); buffers.len()];
    let lived = || lives.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?)));
    let mut temporaries: Vec<(usize, [usize; 2])> = lived().filter(|(id, _)| allocations[*id].is_none()).collect();
    let Some(peak) = peak_step(&temporaries, buffers) else { return borrowers };
    temporaries.retain(|(_, [first, last])| (*first..=*last).contains(&peak));
    temporaries.sort_by_key(|(id, _)| Reverse(buffers[*id].bytes));

    let lender = |(buffer, [first_step, _]): (usize, [usize; 2])| match allocations[buffer] {
        Some(Allocation::Output(output)) if first_step > peak => Some(Lender { buffer, output, first_step }),
        _ => None,
    };
    let mut lots = lots(lived().filter_map(lender).collect(), outputs, stored);
    for (id, [_, last]) in temporaries {
        let bytes = buffers[id].bytes.max(1).next_multiple_of(ALIGNMENT);
        let is_free =
            |lenders: &&[(Lender, usize)]| lenders.iter().all(|(lender, _)| lender.first_step > last + MARGIN);
        let Some(lot) = lots.iter_mut().find(|lot| lot.beneath(bytes).filter(is_free).is_some()) else { continue };
        allocations[id] = Some(Allocation::Borrowed { output: lot.lenders[0].0.output, offset: lot.lent });
        lot.beneath(bytes).into_iter().flatten().for_each(|(lender, _)| borrowers[lender.buffer].push(id));
        lot.lent += bytes;
    }
    borrowers
}

/// The soonest written first. What was asked for, such as an optimizer's new state, may live long and so stays apart.
fn lots(mut lenders: Vec<Lender>, outputs: &mut [Output], stored: &[Stored]) -> Vec<Lot> {
    let bytes = |lender: &Lender| stored[lender.output].bytes.next_multiple_of(ALIGNMENT);
    lenders.sort_by_key(|lender| Reverse(bytes(lender)));
    lenders.truncate(SEARCHED_OUTPUTS);
    lenders.sort_by_key(|lender| lender.first_step);
    let may_be_in_slab = |lender: &Lender| !stored[lender.output].is_asked && bytes(lender) >= LEAST_PART_BYTES;
    let has_slab = lenders.iter().filter(|lender| may_be_in_slab(lender)).map(bytes).sum::<usize>() >= LEAST_SLAB_BYTES;
    let (in_slab, apart): (Vec<Lender>, Vec<Lender>) =
        lenders.into_iter().partition(|lender| has_slab && may_be_in_slab(lender));

    let lot = |lenders: Vec<Lender>| {
        let with_ends = lenders.into_iter().rev().scan(0, |end, lender| {
            *end += bytes(&lender);
            Some((lender, *end))
        });
        Lot { lenders: with_ends.collect(), lent: 0 }
    };
    let slab = lot(in_slab);
    slab.lenders.iter().for_each(|(lender, end)| outputs[lender.output].slab_offset = Some(end - bytes(lender)));
    [slab].into_iter().chain(apart.into_iter().map(|lender| lot(vec![lender]))).collect()
}

impl Lot {
    /// The lenders that the next borrower of this size would lie on, if it fits.
    fn beneath(&self, bytes: usize) -> Option<&[(Lender, usize)]> {
        let first = self.lenders.partition_point(|(_, end)| *end <= self.lent);
        self.lenders.get(first..=self.lenders.partition_point(|(_, end)| *end < self.lent + bytes))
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
