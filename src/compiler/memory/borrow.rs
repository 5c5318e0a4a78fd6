//! Takes the buffers' lives, and gives the temporaries that are alive at a plan's peak the memory of outputs that are yet to
//! be written.
//!
//! A training step has all its activations alive before it writes any gradient. An activation is often larger than any
//! one gradient, so the gradients lie side by side in one block, the slab.

use crate::{
    compiler::fuse::{Buffer, highest},
    ir::{
        plan::{Allocation, Output},
        tensor::Stored,
    },
    memory::ALIGNMENT,
};
use rustc_hash::FxHashSet;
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
}

struct Loan {
    borrower: usize,
    lot: usize,
    offset: usize,
    bytes: usize,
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
    let all: Vec<(usize, [usize; 2])> = lived().filter(|(id, _)| allocations[*id].is_none()).collect();
    let (peak, _) = peak_of(&all, buffers);
    let mut temporaries = all.clone();
    temporaries.retain(|(_, [first, last])| (*first..=*last).contains(&peak));
    temporaries.sort_by_key(|(id, _)| Reverse(buffers[*id].bytes));

    let lender = |(buffer, [first_step, _]): (usize, [usize; 2])| match allocations[buffer] {
        Some(Allocation::Output(output)) if first_step > peak => Some(Lender { buffer, output, first_step }),
        _ => None,
    };
    let lenders: Vec<Lender> = lived().filter_map(lender).collect();
    if lenders.is_empty() || temporaries.is_empty() {
        return borrowers;
    }
    let lots = lots(lenders, outputs, stored);
    let by_size = lend(&lots, &temporaries, buffers);
    // The large ones may be gone by the time of another peak, which is nearly as high.
    temporaries.sort_by_key(|(_, [_, last])| Reverse(*last));
    let by_life = lend(&lots, &temporaries, buffers);
    let [size, life] = [&by_size, &by_life].map(|loans| {
        let lent: FxHashSet<usize> = loans.iter().map(|loan| loan.borrower).collect();
        let rest: Vec<_> = all.iter().copied().filter(|(id, _)| !lent.contains(id)).collect();
        peak_of(&rest, buffers).1
    });
    for Loan { borrower, lot, offset, bytes } in if life + life / 64 < size { by_life } else { by_size } {
        allocations[borrower] = Some(Allocation::Borrowed { output: lots[lot].lenders[0].0.output, offset });
        let lenders = lots[lot].beneath(offset, bytes).into_iter().flatten();
        lenders.for_each(|(lender, _)| borrowers[lender.buffer].push(borrower));
    }
    borrowers
}

/// Each temporary in turn takes the next bytes of the first lot that is free for long enough.
fn lend(lots: &[Lot], temporaries: &[(usize, [usize; 2])], buffers: &[Buffer]) -> Vec<Loan> {
    let mut lent = vec![0; lots.len()];
    let loan = |&(borrower, [_, last]): &(usize, [usize; 2])| {
        let bytes = buffers[borrower].bytes.max(1).next_multiple_of(ALIGNMENT);
        let is_free = |lenders: &[(Lender, usize)]| lenders.iter().all(|(lender, _)| lender.first_step > last + MARGIN);
        let lot = (0..lots.len()).find(|&lot| lots[lot].beneath(lent[lot], bytes).is_some_and(is_free))?;
        lent[lot] += bytes;
        Some(Loan { borrower, lot, offset: lent[lot] - bytes, bytes })
    };
    temporaries.iter().filter_map(loan).collect()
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
        Lot { lenders: with_ends.collect() }
    };
    let slab = lot(in_slab);
    slab.lenders.iter().for_each(|(lender, end)| outputs[lender.output].slab_offset = Some(end - bytes(lender)));
    [slab].into_iter().chain(apart.into_iter().map(|lender| lot(vec![lender]))).collect()
}

impl Lot {
    /// The lenders that these bytes would lie on, if they fit.
    fn beneath(&self, offset: usize, bytes: usize) -> Option<&[(Lender, usize)]> {
        let first = self.lenders.partition_point(|(_, end)| *end <= offset);
        self.lenders.get(first..=self.lenders.partition_point(|(_, end)| *end < offset + bytes))
    }
}

/// The step during which the temporaries take the most bytes, and those.
fn peak_of(temporaries: &[(usize, [usize; 2])], buffers: &[Buffer]) -> (usize, usize) {
    highest(temporaries.iter().map(|&(id, [first, last])| (buffers[id].bytes, first..last + 1)))
}
