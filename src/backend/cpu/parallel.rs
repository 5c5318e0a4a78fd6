//! A parallel loop on rayon's threads whose caller never runs anyone else's work.
//!
//! A running plan has a claim on its outputs. A caller that stole jobs while it waited, as `par_iter` does, could pick up
//! one that reads them, and deadlock. Here the caller takes tasks itself and waits only for those already begun.

use crate::shield::apart;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{
    hint,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

/// How long a helper looks for the next loop. Waking one that sleeps takes longer than many kernels do.
const LINGER: Duration = Duration::from_millis(2);
/// This often a helper runs the user's own jobs, if any wait. It keeps its seat: a successor would start on a cold core,
/// or on the caller's.
const SHIFT: Duration = Duration::from_millis(10);

type Task<'a> = dyn Fn(usize) + Sync + 'a;

static CREW: Mutex<Crew> = Mutex::new(Crew { jobs: Vec::new(), seated: Vec::new() });
/// How many have begun. It changes under the crew's lock.
static JOBS: AtomicUsize = AtomicUsize::new(0);

struct Crew {
    /// One for each thread that is in a loop, the latest last.
    jobs: Vec<Arc<Job>>,
    /// Whether each seat has a helper that is queued, working or lingering. The first seat is the caller's.
    seated: Vec<bool>,
}

struct Job {
    /// Dangles once every task has finished, so it is used only after claiming one.
    task: *const Task<'static>,
    /// A run of tasks for each thread, which then meets the data that it wrote in the loop before.
    shares: Vec<Mutex<Range<usize>>>,
    finished: AtomicUsize,
}

// SAFETY: the task is `Sync`, and is called only while its owner waits in `for_each`.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

/// A task that panicked would leave others using a dead frame.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl Job {
    /// Does its own share from the front, then the others' from the back.
    fn work(&self, seat: usize) {
        let guard = AbortOnUnwind;
        for (turn, share) in self.shares.iter().cycle().skip(seat).take(self.shares.len()).enumerate() {
            let claim = || if turn == 0 { share.lock().next() } else { share.lock().next_back() };
            while let Some(index) = claim() {
                // SAFETY: this task is unfinished, so `for_each` has not returned.
                unsafe { (*self.task)(index) };
                self.finished.fetch_add(1, Ordering::Release);
            }
        }
        std::mem::forget(guard);
    }
}

fn help(seat: usize) {
    let mut start = Instant::now();
    loop {
        let crew = CREW.lock();
        let (jobs, seen) = (SmallVec::<[_; 4]>::from(&*crew.jobs), JOBS.load(Ordering::Relaxed));
        drop(crew);
        jobs.into_iter().rev().filter(|job| seat < job.shares.len()).for_each(|job| job.work(seat));
        if start.elapsed() > SHIFT {
            apart(&mut || while rayon::yield_now() == Some(rayon::Yield::Executed) {});
            start = Instant::now();
        }
        let (deadline, is_new) = (Instant::now() + LINGER, || JOBS.load(Ordering::Relaxed) != seen);
        wait_until(|| is_new() || Instant::now() > deadline);
        if !is_new() {
            // Asked again under the lock, or a loop that began just now would go without this seat.
            let mut crew = CREW.lock();
            if !is_new() {
                crew.seated[seat] = false;
                return;
            }
        }
    }
}

fn wait_until(is_over: impl Fn() -> bool) {
    for _ in 0..256 {
        if is_over() {
            return;
        }
        hint::spin_loop();
    }
    while !is_over() {
        thread::yield_now();
    }
}

/// How many threads to cut work for.
pub(super) fn threads(worth_sharing: bool) -> usize {
    if worth_sharing { rayon::current_num_threads() } else { 1 }
}

/// Calls `task` with each of `0..count`, on up to this many threads.
pub(super) fn for_each(count: usize, threads: usize, task: &Task<'_>) {
    let threads = threads.min(count);
    if threads <= 1 {
        return (0..count).for_each(task);
    }
    // SAFETY: only the lifetime changes, and the wait below outlasts every call.
    let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
    let shares = (0..threads).map(|seat| Mutex::new(share(count, seat, threads))).collect();
    let job = Arc::new(Job { task, shares, finished: AtomicUsize::new(0) });
    let mut crew = CREW.lock();
    crew.jobs.push(job.clone());
    JOBS.fetch_add(1, Ordering::Relaxed);
    let seats = crew.seated.len().max(threads);
    crew.seated.resize(seats, false);
    for seat in (1..threads).filter(|&seat| !std::mem::replace(&mut crew.seated[seat], true)) {
        rayon::spawn(move || help(seat));
    }
    drop(crew);
    job.work(0);
    CREW.lock().jobs.retain(|other| !Arc::ptr_eq(other, &job));
    wait_until(|| job.finished.load(Ordering::Acquire) == count);
}

/// One of `parts` nearly equal runs of `0..count`.
pub(super) fn share(count: usize, part: usize, parts: usize) -> Range<usize> {
    count * part / parts..count * (part + 1) / parts
}

/// Runs of this length, the last perhaps shorter.
pub(super) fn cut(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}
