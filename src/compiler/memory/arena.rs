//! Takes the temporaries' sizes and lives, and gives their offsets in one block, in which the dead ones' memory is reused.

use crate::memory::{ALIGNMENT, start_in_one_buffer};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

/// Placing the largest first takes time by the square of their number.
const SORTED_TEMPORARIES: usize = 2048;
/// In order of time, a temporary lands on memory that was just used and is still cached. That is worth this share more.
const WARM_SHARE: usize = 16;

/// A temporary's bytes, and its first and last step.
pub(super) type Life = (usize, [usize; 2]);

/// Where each temporary starts, given in order of their first steps, and the bytes of the block.
pub(super) fn lay_out(lives: &[Life], binding_bytes: usize) -> (Vec<usize>, usize) {
    let size = |offsets: &[usize]| offsets.iter().zip(lives).map(|(offset, life)| offset + life.0).max().unwrap_or(0);
    let (by_time, least) = in_order_of_time(lives, binding_bytes);
    let is_better = |bytes: usize| bytes + bytes / WARM_SHARE < size(&by_time);
    // Each comparison of two lives should have a byte to gain.
    let is_worth_trying = lives.len() <= SORTED_TEMPORARIES && is_better(least + lives.len().pow(2));
    let by_size = is_worth_trying.then(|| largest_first(lives, binding_bytes));
    let offsets = by_size.filter(|by_size| is_better(size(by_size))).unwrap_or(by_time);
    let bytes = size(&offsets).next_multiple_of(ALIGNMENT);
    (offsets, bytes)
}

/// Also gives the most bytes that are alive at once, which no layout can better.
fn in_order_of_time(lives: &[Life], binding_bytes: usize) -> (Vec<usize>, usize) {
    let (mut gaps, mut alive_bytes, mut peak) = (Gaps::default(), 0, 0);
    // Each one's last step, start and bytes.
    let mut alive: BinaryHeap<(Reverse<usize>, usize, usize)> = BinaryHeap::new();
    let mut offsets = Vec::with_capacity(lives.len());
    for &(bytes, [first, last]) in lives {
        while let Some(&(_, start, bytes)) = alive.peek().filter(|(Reverse(last), ..)| *last < first) {
            alive.pop();
            gaps.give_back(start, start + bytes.next_multiple_of(ALIGNMENT));
            alive_bytes -= bytes;
        }
        let start = gaps.take(bytes.next_multiple_of(ALIGNMENT), binding_bytes);
        alive.push((Reverse(last), start, bytes));
        alive_bytes += bytes;
        peak = peak.max(alive_bytes);
        offsets.push(start);
    }
    (offsets, peak)
}

/// No small temporary then splits the memory that a large one could have had.
fn largest_first(lives: &[Life], binding_bytes: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..lives.len()).collect();
    order.sort_by_key(|&id| Reverse(lives[id].0));
    // In order of address.
    let mut placed: Vec<usize> = Vec::new();
    let mut offsets = vec![0; lives.len()];
    for id in order {
        let ((bytes, [first, last]), mut start) = (lives[id], 0);
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        for &other in placed.iter().filter(|&&other| lives[other].1[0] <= last && first <= lives[other].1[1]) {
            if start + bytes > offsets[other] {
                let past = offsets[other] + lives[other].0.next_multiple_of(ALIGNMENT);
                start = start_in_one_buffer(start.max(past), bytes, binding_bytes);
            }
        }
        offsets[id] = start;
        placed.insert(placed.partition_point(|&other| offsets[other] < start), id);
    }
    offsets
}

/// The free stretches of a block, no two of which touch.
#[derive(Default)]
struct Gaps {
    /// By start.
    ends: BTreeMap<usize, usize>,
    /// Each one's length and start.
    by_length: BTreeSet<(usize, usize)>,
    block_bytes: usize,
}

impl Gaps {
    /// From the tightest gap, or else from the end of the block, which grows.
    fn take(&mut self, bytes: usize, binding_bytes: usize) -> usize {
        let fit = |start: usize| start_in_one_buffer(start, bytes, binding_bytes);
        let tightest =
            self.by_length.range((bytes, 0)..).find(|&&(length, start)| fit(start) + bytes <= start + length);
        let last = self.ends.last_key_value().filter(|&(_, &end)| end == self.block_bytes);
        let from = tightest.map(|&(_, start)| start).or(last.map(|(&start, _)| start)).unwrap_or(self.block_bytes);
        let (start, to) = (fit(from), self.remove(from).unwrap_or(from));
        self.insert(from, start);
        self.insert(start + bytes, to);
        self.block_bytes = self.block_bytes.max(start + bytes);
        start
    }

    fn give_back(&mut self, start: usize, end: usize) {
        if start < end {
            let before = self.ends.range(..start).next_back().filter(|&(_, &to)| to == start);
            let start = before.map_or(start, |(&from, _)| from);
            self.remove(start);
            let end = self.remove(end).unwrap_or(end);
            self.insert(start, end);
        }
    }

    fn insert(&mut self, start: usize, end: usize) {
        if start < end {
            self.ends.insert(start, end);
            self.by_length.insert((end - start, start));
        }
    }

    /// Gives the end of the gap that starts here, if there is one.
    fn remove(&mut self, start: usize) -> Option<usize> {
        let end = self.ends.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_temporary_does_not_split_the_room_of_a_large_one() {
        let lives = [(4096, [0, 1]), (256, [1, 2]), (4352, [2, 3])];
        assert_eq!(in_order_of_time(&lives, usize::MAX).0, [0, 4096, 4352]);
        assert_eq!(lay_out(&lives, usize::MAX), (vec![0, 4352, 0], 4608));
    }

    #[test]
    fn temporaries_that_live_together_lie_apart_and_each_in_one_buffer() {
        let mut rng = fastrand::Rng::with_seed(0);
        for place in [|lives: &[Life], bytes| in_order_of_time(lives, bytes).0, largest_first].repeat(50) {
            let lives: Vec<Life> = (0..40).map(|at| (rng.usize(1..3000), [at / 2, at / 2 + rng.usize(..8)])).collect();
            let placed: Vec<_> = place(&lives, 4096).into_iter().zip(lives).collect();
            for (at, &(start, (bytes, [first, _]))) in placed.iter().enumerate() {
                assert_eq!(start / 4096, (start + bytes - 1) / 4096);
                let mut alive = placed[..at].iter().filter(|(_, (_, [_, last]))| *last >= first);
                assert!(alive.all(|&(other, (size, _))| other + size <= start || start + bytes <= other));
            }
        }
    }
}
