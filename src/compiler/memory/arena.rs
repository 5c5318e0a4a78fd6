//! Lays temporaries out in one block, reusing the memory of those whose lives have ended.

use crate::memory::{ALIGNMENT, start_in_one_buffer};
use std::cmp::Reverse;

/// Placing the largest first takes time by the square of their number.
const SORTED_TENANTS: usize = 2048;
/// In order of time, a temporary lands on memory that was just used and is still cached. That is worth this share more.
const WARM_SHARE: usize = 16;

/// A temporary's bytes, and its first and last step.
pub(super) type Life = (usize, [usize; 2]);

/// Where each temporary starts, given in order of their first steps.
pub(super) fn offsets(lives: &[Life], binding_bytes: usize) -> Vec<usize> {
    let size = |offsets: &[usize]| offsets.iter().zip(lives).map(|(offset, life)| offset + life.0).max().unwrap_or(0);
    let by_time = in_order_of_time(lives, binding_bytes);
    let by_size = (lives.len() <= SORTED_TENANTS).then(|| largest_first(lives, binding_bytes));
    by_size.filter(|by_size| size(by_size) + size(by_size) / WARM_SHARE < size(&by_time)).unwrap_or(by_time)
}

fn in_order_of_time(lives: &[Life], binding_bytes: usize) -> Vec<usize> {
    let (mut arena, mut alive) = (Arena::default(), Vec::new());
    let place = |(tenant, &(bytes, [first, last])): (usize, &Life)| {
        alive.extract_if(.., |(_, last)| *last < first).for_each(|(offset, _)| arena.give_back(offset));
        let offset = arena.tightest_gap(bytes, binding_bytes);
        arena.take(tenant, offset, bytes);
        alive.push((offset, last));
        offset
    };
    lives.iter().enumerate().map(place).collect()
}

/// No small temporary then splits the memory that a large one could have had.
fn largest_first(lives: &[Life], binding_bytes: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..lives.len()).collect();
    order.sort_by_key(|&tenant| Reverse(lives[tenant].0));
    // In order of address.
    let mut placed: Vec<usize> = Vec::new();
    let mut offsets = vec![0; lives.len()];
    for tenant in order {
        let ((bytes, [first, last]), mut start) = (lives[tenant], 0);
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        for &other in placed.iter().filter(|&&other| lives[other].1[0] <= last && first <= lives[other].1[1]) {
            if start + bytes > offsets[other] {
                let past = offsets[other] + lives[other].0.next_multiple_of(ALIGNMENT);
                start = start_in_one_buffer(start.max(past), bytes, binding_bytes);
            }
        }
        offsets[tenant] = start;
        placed.insert(placed.partition_point(|&other| offsets[other] < start), tenant);
    }
    offsets
}

/// Spans in order of address, without gaps.
#[derive(Default)]
pub(super) struct Arena {
    spans: Vec<Span>,
}

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
    /// The buffer that is there now, or was there last.
    tenant: Option<usize>,
    free: bool,
}

impl Arena {
    pub fn bytes(&self) -> usize {
        self.spans.last().map_or(0, |span| span.end)
    }

    fn tightest_gap(&self, bytes: usize, binding_bytes: usize) -> usize {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let runs = self.spans.chunk_by(|a, b| a.free == b.free).filter(|run| run[0].free);
        let fit = |start: usize| start_in_one_buffer(start, bytes, binding_bytes);
        let gaps = runs.map(|run| (run[run.len() - 1].end.saturating_sub(fit(run[0].start)), fit(run[0].start)));
        let tightest = gaps.filter(|&(length, _)| length >= bytes).min().map(|(_, start)| start);
        tightest.unwrap_or_else(|| fit(self.spans.iter().rfind(|span| !span.free).map_or(0, |span| span.end)))
    }

    /// Puts the buffer at `start`, and gives the buffers that last used that memory.
    pub fn take(&mut self, tenant: usize, start: usize, bytes: usize) -> Vec<usize> {
        self.cut_at(start);
        let taken = Span { start, end: start + bytes.next_multiple_of(ALIGNMENT), tenant: Some(tenant), free: false };
        let first = self.spans.partition_point(|span| span.start < taken.start);
        let past = self.spans.partition_point(|span| span.start < taken.end);
        let last = self.spans[first..past].last();
        let rest = last.filter(|span| span.end > taken.end).map(|span| Span { start: taken.end, ..*span });
        let earlier = self.spans.splice(first..past, [taken].into_iter().chain(rest));
        earlier.filter_map(|span| span.tenant).collect()
    }

    /// Makes a span end at `offset`, which is in free memory or past the end.
    fn cut_at(&mut self, offset: usize) {
        let at = self.spans.partition_point(|span| span.end < offset);
        match self.spans.get(at).copied() {
            Some(span) if span.start < offset && offset < span.end => {
                self.spans.splice(at..=at, [Span { end: offset, ..span }, Span { start: offset, ..span }]);
            }
            None if offset > 0 => self.spans.push(Span { start: self.bytes(), end: offset, tenant: None, free: true }),
            _ => {}
        }
    }

    fn give_back(&mut self, offset: usize) {
        let at = self.spans.partition_point(|span| span.start < offset);
        self.spans[at].free = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_temporary_does_not_split_the_room_of_a_large_one() {
        let lives = [(4096, [0, 1]), (256, [1, 2]), (4352, [2, 3])];
        assert_eq!(in_order_of_time(&lives, usize::MAX), [0, 4096, 4352]);
        assert_eq!(offsets(&lives, usize::MAX), [0, 4352, 0]);
    }

    #[test]
    fn temporaries_that_live_together_lie_apart_and_each_in_one_buffer() {
        let mut rng = fastrand::Rng::with_seed(0);
        for place in [in_order_of_time, largest_first].repeat(50) {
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
