//! Tells a structure that never repeats, such as a tree's, from one whose plan will be used again.
//!
//! It goes by what this thread has missed, and never by the clock, so that a program runs the same way each time.

use super::{compiled::Compiled, trace::Trace};
use crate::backend::Backend;
use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::{
    cell::RefCell,
    hash::BuildHasher,
    num::NonZero,
    sync::{Arc, Weak, atomic::Ordering},
};

/// A shorter graph has few forms, and is soon planned.
const FEWEST_OPS: usize = 32;
/// If the average op makes more, fusing saves more time than planning takes.
const CPU_BYTES_PER_OP: usize = 256 << 10;
const GPU_BYTES_PER_OP: usize = 64 << 20;
/// A loop's first steps may all differ. A plan that is used again makes up for this many misses.
const WARM_UP: usize = 3;
const MOST_MISSES: usize = 4 * WARM_UP;
/// A key is planned whole if it comes back within this many misses, or else when it comes for the third time.
const SOON: u64 = 16;
const REMEMBERED_KEYS: NonZero<usize> = NonZero::new(1024).unwrap();
const REMEMBERED_LOOPS: NonZero<usize> = NonZero::new(64).unwrap();
const REMEMBERED_OPS: usize = 1 << 15;

struct History {
    loops: LruCache<u64, Loop, FxBuildHasher>,
    /// By hash, the keys that have run in pieces: how often, and the `clock` at the latest time.
    keys: LruCache<u64, (usize, u64), FxBuildHasher>,
    /// The signatures of the ops that it has missed on a GPU: the latest, and those before.
    ops: [FxHashSet<u64>; 2],
    clock: u64,
}

#[derive(Default)]
struct Loop {
    misses: usize,
    /// The latest that were planned whole, until they are seen to be used again.
    plans: Vec<Weak<Compiled>>,
    /// The signatures of the ops in its last miss on a GPU.
    last_ops: FxHashSet<u64>,
}

thread_local! {
    static HISTORY: RefCell<History> = RefCell::new(History {
        loops: LruCache::with_hasher(REMEMBERED_LOOPS, FxBuildHasher),
        keys: LruCache::with_hasher(REMEMBERED_KEYS, FxBuildHasher),
        ops: Default::default(),
        clock: 0,
    });
}

/// A miss of the plan cache, by a graph that would run in pieces in less time than it takes to plan.
#[derive(Clone, Copy)]
pub(super) struct Miss {
    /// Names the loop, by the line of its first root.
    line: u64,
}

impl Miss {
    pub fn of(trace: &Trace, backend: &dyn Backend) -> Option<Miss> {
        let is_gpu = backend.target().gpu.is_some();
        let ops: Vec<_> = trace.ops().filter(|node| !node.op.is_fill()).collect();
        let made = ops.iter().filter(|node| !node.op.is_view()).map(|node| node.value.bytes());
        let most = if is_gpu { GPU_BYTES_PER_OP } else { CPU_BYTES_PER_OP };
        if ops.len() < FEWEST_OPS || made.fold(0, usize::saturating_add) / ops.len() > most {
            return None;
        }
        let line = FxBuildHasher.hash_one(ops.iter().find(|node| node.is_root)?.value.origin);
        // Where a length is new, the pieces would all miss too, and a GPU would compile kernels for them.
        let knows = |history: &mut History| history.knows(line, ops.iter().map(|node| trace.signature(node)).collect());
        (!is_gpu || HISTORY.with_borrow_mut(knows)).then_some(Miss { line })
    }

    /// Counts the miss, and says whether a whole plan for this key would likely go unused.
    pub fn is_one_off(self, key: u64) -> bool {
        HISTORY.with_borrow_mut(|History { loops, keys, clock, .. }| {
            let Loop { misses, plans, .. } = loops.get_or_insert_mut(self.line, Loop::default);
            let is_reused =
                |plan: &mut Weak<Compiled>| plan.upgrade().is_some_and(|plan| plan.is_reused.load(Ordering::Relaxed));
            *misses = (misses.saturating_sub(WARM_UP * plans.extract_if(.., is_reused).count()) + 1).min(MOST_MISSES);
            *clock += 1;
            let earlier = keys.pop(&key);
            let has_returned = earlier.is_some_and(|(times, latest)| times >= 2 || *clock - latest <= SOON);
            let is_one_off = *misses > WARM_UP && !has_returned;
            if is_one_off {
                keys.put(key, (earlier.map_or(1, |(times, _)| times + 1), *clock));
            }
            is_one_off
        })
    }

    /// Notes the whole plan that was made after all.
    pub fn note_plan(self, compiled: &Arc<Compiled>) {
        HISTORY.with_borrow_mut(|history| {
            let plans = &mut history.loops.get_or_insert_mut(self.line, Loop::default).plans;
            plans.truncate(MOST_MISSES - 1);
            plans.insert(0, Arc::downgrade(compiled));
        });
    }
}

impl History {
    /// Whether three in four of these have been seen before, or else sizes come back in new combinations, as experts' do.
    /// Now they all have been seen.
    fn knows(&mut self, line: u64, signatures: Vec<u64>) -> bool {
        let ([latest, before], Loop { last_ops, .. }) =
            (&mut self.ops, self.loops.get_or_insert_mut(line, Loop::default));
        let known = || signatures.iter().filter(|&op| latest.contains(op) || before.contains(op));
        let (new, come_back) =
            (signatures.len() - known().count(), known().filter(|&op| !last_ops.contains(op)).count());
        if latest.len() > REMEMBERED_OPS {
            *before = std::mem::take(latest);
        }
        latest.extend(&signatures);
        *last_ops = signatures.iter().copied().collect();
        4 * new <= signatures.len() || 8 * come_back >= new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_in_new_combinations_are_known_and_new_lengths_are_not() {
        let knows = |line: u64, sizes: &[u64]| {
            let fixed = (0..8).map(|op| line << 32 | op);
            HISTORY.with_borrow_mut(|history| {
                history.knows(line, fixed.chain(sizes.iter().map(|size| size << 8)).collect())
            })
        };
        assert!((1..20).all(|length| !knows(1 + length % 2, &[length; 8])));
        let experts = [[31, 32, 33, 34], [35, 36, 37, 38], [39, 31, 40, 41]];
        assert_eq!(experts.map(|sizes| knows(3, &sizes.repeat(4))), [false, false, true]);
    }
}
