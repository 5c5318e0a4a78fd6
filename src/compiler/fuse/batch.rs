//! Takes steps of one item each, and gives steps in which kernels with the same body share a launch: casts of weights,
//! finishers, norms, updates.
//!
//! Batching moves work, which lengthens lives. So it is done only where that is bounded: kernels that read inputs alone
//! move up to the head, and those that no library call follows move down to the tail. Between those, a reduction with a
//! small result may move up by a few steps, as a token's projections to keys and values do.

use super::{
    budget::Budget,
    bufferize::{Buffer, Role, peak_of_temporaries},
};
use crate::{
    ir::{
        kernel::{Domain, Kernel},
        plan::{Item, Step, Work},
    },
    target::Target,
};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use std::cmp::Reverse;

/// The 8-byte parameters that one launch can take, less a few for its own use.
const LAUNCH_WORDS: usize = 496;
/// Where that does not raise the peak, the tail may keep alive as many bytes as the inputs have, and this many more.
const TAIL_BYTES: usize = 64 << 20;

/// Between the ends, a kernel that writes up to so many bytes passes up to so many steps.
const NEAR_BYTES: usize = 64 << 10;
const NEAR_STEPS: usize = 4;

/// The places of some steps.
type Batch = SmallVec<[usize; 2]>;

struct Batcher<'a> {
    steps: &'a [Step],
    buffers: &'a [Buffer],
    /// By step: the buffers that it reads, and those that it writes.
    reads: Vec<SmallVec<[usize; 6]>>,
    writes: Vec<SmallVec<[usize; 2]>>,
    /// By buffer: the first step that writes it.
    first_writers: Vec<usize>,
    last_call: usize,
}

pub(super) fn batch(steps: Vec<Step>, buffers: &[Buffer], target: &Target, budget: &Budget) -> Vec<Step> {
    let batcher = Batcher::new(&steps, buffers);
    let inputs = buffers.iter().filter(|buffer| matches!(buffer.role, Role::Input { .. }));
    let input_bytes: usize = inputs.map(|buffer| buffer.bytes).sum();
    // Enough to cast every weight to halves.
    let head_bytes = (input_bytes / 2).saturating_add(budget.slack);
    // A CPU's threads do better with a scatter each than with a part of every row.
    let mut batches = batcher.batches(head_bytes, &batcher.tail(input_bytes + TAIL_BYTES, !target.atomic_scatters));
    let bytes = if budget.is_ample() { 0 } else { batcher.peak(&batches) };
    if bytes > budget.limit {
        let frugal = batcher.batches(head_bytes, &batcher.tail(budget.slack, false));
        batches = if batcher.peak(&frugal) < bytes { frugal } else { batches };
    }
    let mut steps: Vec<Option<Step>> = steps.into_iter().map(Some).collect();
    batches.iter().flat_map(|batch| launches(batch.iter().filter_map(|&id| steps[id].take()).collect())).collect()
}

impl<'a> Batcher<'a> {
    fn new(steps: &'a [Step], buffers: &'a [Buffer]) -> Batcher<'a> {
        let (mut reads, mut writes) = (vec![SmallVec::new(); steps.len()], vec![SmallVec::new(); steps.len()]);
        let mut first_writers = vec![usize::MAX; buffers.len()];
        for (id, step) in steps.iter().enumerate().rev() {
            for (slice, is_written) in step.work.accesses() {
                if is_written {
                    writes[id].push(slice.buffer);
                    first_writers[slice.buffer] = id;
                } else {
                    reads[id].push(slice.buffer);
                }
            }
        }
        let last_call = steps.iter().rposition(|step| matches!(step.work, Work::Call(_))).unwrap_or(0);
        Batcher { steps, buffers, reads, writes, first_writers, last_call }
    }

    /// In their new order. What moves up may write `room` bytes of temporaries.
    fn batches(&self, mut room: usize, heights: &[Option<usize>]) -> Vec<Batch> {
        let mut batches: Vec<Batch> = Vec::new();
        let mut open: FxHashMap<(&Kernel, Option<usize>), usize> = FxHashMap::default();
        for (id, &height) in heights.iter().enumerate() {
            let Some(kernel) = self.batchable(id).filter(|_| height.is_some() || self.is_head(id)) else {
                match self.near_batch(id, &batches, heights) {
                    Some(at) => batches[at].push(id),
                    None => batches.push(smallvec![id]),
                }
                continue;
            };
            let at = *open.entry((kernel, height)).or_insert(batches.len());
            let bytes = if height.is_some() { 0 } else { self.temporary_bytes(&self.writes[id]) };
            match batches.get_mut(at).filter(|_| bytes <= room) {
                Some(batch) => {
                    batch.push(id);
                    room -= bytes;
                }
                None => batches.push(smallvec![id]),
            }
        }
        batches.sort_by_key(|batch| heights[batch[0]].map(Reverse));
        batches
    }

    /// One of the last batches that has the same kernel, if the step needs nothing from there on.
    fn near_batch(&self, id: usize, batches: &[Batch], heights: &[Option<usize>]) -> Option<usize> {
        let is_fresh = |&at: &usize| self.first_writers[at] == id && self.buffers[at].bytes <= NEAR_BYTES;
        let kernel =
            self.batchable(id).filter(|own| own.only_reduces_rows() && self.writes[id].iter().all(is_fresh))?;
        let is_needed = |&step: &usize| self.writes[step].iter().any(|at| self.reads[id].contains(at));
        let passed = (0..batches.len()).rev().take(NEAR_STEPS);
        passed
            .take_while(|&at| batches[at].len() <= NEAR_STEPS && !batches[at].iter().any(is_needed))
            .find(|&at| heights[batches[at][0]].is_none() && self.batchable(batches[at][0]) == Some(kernel))
    }

    /// A split reduction's chunks are chosen for its own extent.
    fn batchable(&self, id: usize) -> Option<&'a Kernel> {
        let Work::Kernel(kernel, _) = &self.steps[id].work else { return None };
        (!matches!(kernel.domain, Domain::Rows { chunks: Some(_), .. })).then_some(kernel)
    }

    /// Needs no other step, and writes no more than it reads.
    fn is_head(&self, id: usize) -> bool {
        let bytes = |buffers: &[usize]| buffers.iter().map(|&at| self.buffers[at].bytes).sum::<usize>();
        let mut needed = self.reads[id].iter().chain(self.updated(id));
        needed.all(|&at| self.first_writers[at] >= id) && bytes(&self.writes[id]) <= bytes(&self.reads[id])
    }

    /// The buffers whose earlier writers it must follow, as a scatter follows the copy of its base.
    fn updated(&self, id: usize) -> impl Iterator<Item = &usize> {
        self.writes[id].iter().filter(|&&at| !self.buffers[at].has_parts)
    }

    /// The host may be waiting for such a step, as it does for a loss, so it stays where it is.
    fn gives_a_number_early(&self, id: usize) -> bool {
        let is_number = |buffer: &Buffer| matches!(buffer.role, Role::Output(_)) && buffer.bytes == size_of::<f32>();
        2 * id < self.last_call && self.writes[id].iter().any(|&at| is_number(&self.buffers[at]))
    }

    fn temporary_bytes<'b>(&self, buffers: impl IntoIterator<Item = &'b usize>) -> usize {
        let buffers = buffers.into_iter().map(|&at| &self.buffers[at]);
        buffers.filter(|buffer| buffer.role == Role::Temporary).map(|buffer| buffer.bytes).sum()
    }

    /// For each step of the tail, its height: the longest chain of steps that follows it. Steps of one height are
    /// independent. They may read `room` bytes of temporaries, apart from the last scatters if those are free.
    fn tail(&self, mut room: usize, scatters_are_free: bool) -> Vec<Option<usize>> {
        let mut is_counted = vec![false; self.buffers.len()];
        // By buffer: the height that an earlier writer of it would have.
        let mut of_writer = vec![Some(0); self.buffers.len()];
        let mut heights = vec![None; self.steps.len()];
        let higher = |a: Option<usize>, b: Option<usize>| Some(a?.max(b?));
        for id in (0..self.steps.len()).rev() {
            let height = self.writes[id].iter().map(|&at| of_writer[at]).fold(Some(0), higher);
            if let Some(kernel) = self.batchable(id).filter(|_| height.is_some() && !self.gives_a_number_early(id)) {
                let is_free = scatters_are_free && id > self.last_call && kernel.scatters();
                let bytes = self.temporary_bytes(self.reads[id].iter().filter(|&&at| !is_free && !is_counted[at]));
                if bytes <= room {
                    (room, heights[id]) = (room - bytes, height);
                    self.reads[id].iter().for_each(|&at| is_counted[at] = true);
                }
            }
            for &at in self.reads[id].iter().chain(self.updated(id)) {
                of_writer[at] = higher(of_writer[at], heights[id].map(|own| own + 1));
            }
        }
        heights
    }

    /// Of the temporaries.
    fn peak(&self, batches: &[Batch]) -> usize {
        let used = |&id: &usize| self.reads[id].iter().chain(&self.writes[id]).copied();
        peak_of_temporaries(self.buffers, batches.iter().map(|batch| batch.iter().flat_map(used)))
    }
}

/// As few launches as hold all these steps' items.
fn launches(mut steps: Vec<Step>) -> Vec<Step> {
    if steps.len() == 1 {
        return steps;
    }
    let items = steps.iter().filter_map(|step| match &step.work {
        Work::Kernel(_, items) => Some(items[0].clone()),
        Work::Call(_) => None,
    });
    let items: Vec<Item> = items.collect();
    let own = Item::shared(&items).into_iter().filter(|shared| !shared).count();
    let capacity = (LAUNCH_WORDS - (items[0].arguments.len() - own)) / (own + 2);
    // The first item's kernel stands for all, and was simplified for sizes up to its own: it must be the largest.
    steps.sort_by_key(|step| match &step.work {
        Work::Kernel(_, items) => Reverse(items[0].extent),
        Work::Call(_) => Reverse(0),
    });
    let mut launches: Vec<Step> = Vec::new();
    for step in steps {
        match (launches.last_mut(), step.work) {
            (Some(Step { work: Work::Kernel(_, items), origins, bytes, .. }), Work::Kernel(_, more))
                if items.len() < capacity =>
            {
                items.extend(more);
                *bytes += step.bytes;
                for origin in step.origins {
                    if !origins.contains(&origin) {
                        origins.push(origin);
                    }
                }
            }
            (_, work) => launches.push(Step { work, ..step }),
        }
    }
    launches
}
