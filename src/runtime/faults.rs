//! Turns the kernels' reports of bad indices into errors in the values that were made from them. An integer
//! divisor of zero, or a matrix that cannot be factored, is reported as a bad index too.
//!
//! Each op that indexes has an entry in the device's table for as long as its run is open, that is, not yet seen to
//! finish. A run that reads an open run's output is open too. Runs close in order, each with a verdict on its outputs,
//! and then nothing links them: a loop holds only its latest few.

use super::{
    journal::thread_number,
    lineage::Lineage,
    trace::{Indexing, Trace},
};
use crate::{
    backend::{FAULT_ENTRIES, Fault},
    error::Error,
    graph::Verdict,
    origin::{Check, Origin},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// A run with more ops that index shares entries among them, so that a bad index may count against several.
const ENTRIES_PER_RUN: usize = FAULT_ENTRIES / 4;
const UNHEARD_ERRORS: usize = 1024;

pub(super) struct Faults {
    table: &'static [Fault],
    ledger: Mutex<Ledger>,
    /// The number of the latest run to be opened, and to be closed. They change under the ledger's lock.
    opened: AtomicU64,
    closed: AtomicU64,
}

#[derive(Default)]
struct Ledger {
    /// The oldest first.
    open: VecDeque<Run>,
    /// The entries from this one on have never been used.
    used: usize,
    free: Vec<u32>,
    /// By thread: an error of its runs that it has not been given yet, for `synchronize`.
    unheard: VecDeque<(usize, Error)>,
}

/// A run's ops that index, each with its entry.
#[derive(Default)]
pub(super) struct Checks(SmallVec<[(Indexing, u32); 2]>);

struct Run {
    verdict: Arc<Verdict>,
    checks: Checks,
    /// The open runs that gave it inputs.
    parents: SmallVec<[Arc<Verdict>; 2]>,
    /// Each such input's place in the trace, its parent, and its number among that one's outputs.
    inherited: Vec<[u32; 3]>,
    lineage: Arc<Lineage>,
    thread: usize,
}

impl Checks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Faults {
    pub fn new(table: &'static [Fault]) -> Faults {
        Faults { table, ledger: Mutex::default(), opened: AtomicU64::new(0), closed: AtomicU64::new(0) }
    }

    /// Gives each op that indexes an entry, and its ticket. Also says how much of the table has ever been used.
    /// `None` if the open runs have too many entries. The checks must be passed on to [`Faults::open`].
    pub fn reserve(&self, trace: &mut Trace) -> Option<(Checks, usize)> {
        let ledger = &mut *self.ledger.lock();
        let count = trace.indexing.len().min(ENTRIES_PER_RUN);
        let used = ledger.used + count.saturating_sub(ledger.free.len());
        if used > FAULT_ENTRIES {
            return None;
        }
        ledger.free.extend(ledger.used as u32..used as u32);
        ledger.used = used;
        let first = ledger.free.len() - count;
        let entries = ledger.free[first..].iter().copied().cycle();
        let checks = Checks(trace.indexing.iter().copied().zip(entries).collect());
        ledger.free.truncate(first);
        checks.0.iter().for_each(|&(op, entry)| trace.scalars[op.scalar] = u64::from(entry) << 32 | 1);
        Some((checks, used))
    }

    /// By place in the trace: the bad indices that have been reported so far.
    pub fn reported(&self, checks: &Checks) -> FxHashMap<usize, Error> {
        let errors = checks.0.iter().filter_map(|&(Indexing { place, origin, size, .. }, entry)| {
            let (fault, Origin { op, location, check, .. }) = (&self.table[entry as usize], origin);
            let error = || match check {
                Check::Divisor => Error::DivisionByZero { op, location },
                Check::Invertible => Error::Singular { op, location },
                Check::PositiveDefinite => Error::NotPositiveDefinite { op, location },
                Check::Index => {
                    Error::IndexOutOfRange { op, location, index: fault.index.load(Ordering::Relaxed) as i64, size }
                }
            };
            let is_bad = fault.site.load(Ordering::Acquire) != 0;
            is_bad.then(|| (place, error()))
        });
        errors.collect()
    }

    /// Enters a run that the device has been given, under the device's lock. `None` if nothing can go wrong in it.
    pub fn open(&self, checks: Checks, trace: &Trace, lineage: &Arc<Lineage>) -> Option<Arc<Verdict>> {
        if checks.is_empty() && trace.unsure.is_empty() {
            return None;
        }
        let mut parents = SmallVec::<[Arc<Verdict>; 2]>::new();
        let inherited = trace.unsure.iter().filter_map(|&place| {
            let (verdict, output) = trace.value(place as usize).computed()?.check.as_ref()?;
            let parent = parents.iter().position(|known| Arc::ptr_eq(known, verdict)).unwrap_or_else(|| {
                parents.push(verdict.clone());
                parents.len() - 1
            });
            Some([place, parent as u32, *output])
        });
        let mut all = Vec::with_capacity(trace.unsure.len());
        all.extend(inherited);

        let (verdict, mut ledger) = (Arc::<Verdict>::default(), self.ledger.lock());
        let (lineage, thread) = (lineage.clone(), thread_number());
        ledger.open.push_back(Run { verdict: verdict.clone(), checks, parents, inherited: all, lineage, thread });
        self.opened.store(self.latest() + 1, Ordering::Release);
        Some(verdict)
    }

    /// The number of the latest run that the device has been given.
    pub fn latest(&self) -> u64 {
        self.opened.load(Ordering::Acquire)
    }

    /// Gives their verdicts to the runs up to this one, which have finished. Says whether any failed.
    pub fn close(&self, last: u64) -> bool {
        if self.closed.load(Ordering::Acquire) >= last {
            return false;
        }
        let (ledger, mut has_failed) = (&mut *self.ledger.lock(), false);
        for number in self.closed.load(Ordering::Relaxed) + 1..=last {
            let run = ledger.open.pop_front().expect("each number is a run");
            let mut errors = self.reported(&run.checks);
            if let Some((_, error)) = errors.iter().min_by_key(|(place, _)| **place) {
                ledger.note_unheard(run.thread, error);
            }
            for &(_, entry) in run.checks.0.iter().take(ENTRIES_PER_RUN) {
                if !errors.is_empty() {
                    self.table[entry as usize].site.store(0, Ordering::Relaxed);
                }
                ledger.free.push(entry);
            }
            if run.has_failed_parent() {
                errors.extend(run.inherited.iter().filter_map(|&[place, parent, output]| {
                    Some((place as usize, run.parents[parent as usize].failure(output)?.clone()))
                }));
            }
            if errors.is_empty() {
                run.verdict.give(Vec::new());
            } else {
                let errors = run.lineage.spread(errors);
                run.verdict.give(run.lineage.outputs.iter().map(|place| errors.get(place).cloned()).collect());
                has_failed = true;
            }
            self.closed.store(number, Ordering::Release);
        }
        has_failed
    }

    /// Whether no open run has met a bad index so far. Then all that they have computed so far is sound.
    pub fn is_quiet(&self) -> bool {
        self.ledger.lock().open.iter().all(|run| !run.has_failed_parent() && self.reported(&run.checks).is_empty())
    }

    /// A bad index that this thread's runs have met since it was last told of one.
    pub fn take_unheard(&self) -> Option<Error> {
        let unheard = &mut self.ledger.lock().unheard;
        let at = unheard.iter().position(|(thread, _)| *thread == thread_number())?;
        unheard.remove(at).map(|(_, error)| error)
    }
}

impl Run {
    fn has_failed_parent(&self) -> bool {
        self.parents.iter().any(|parent| parent.has_failures())
    }
}

impl Ledger {
    fn note_unheard(&mut self, thread: usize, error: &Error) {
        if self.unheard.iter().all(|(other, _)| *other != thread) {
            // Threads may end without asking.
            self.unheard.truncate(UNHEARD_ERRORS - 1);
            self.unheard.push_front((thread, error.clone()));
        }
    }
}
