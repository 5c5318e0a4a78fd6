//! A parallel loop on rayon's threads whose caller never runs anyone else's work.
//!
//! A plan runs under the device's lock. A caller that stole jobs while it waited, as `par_iter` does, could pick up one
//! that reads a tensor, and deadlock. Here the caller takes tasks itself and waits only for those already begun.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    /// Dangles once every task has finished, so it is used only after claiming one.
    task: *const Task<'static>,
    count: usize,
    claimed: AtomicUsize,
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
    fn work(&self) {
        let guard = AbortOnUnwind;
        while let index = self.claimed.fetch_add(1, Ordering::Relaxed)
            && index < self.count
        {
            // SAFETY: this task is unfinished, so `for_each` has not returned.
            unsafe { (*self.task)(index) };
            self.finished.fetch_add(1, Ordering::Release);
        }
        std::mem::forget(guard);
    }
}

/// Calls `task` with each of `0..count`, on several threads if the work is `worth_sharing`.
pub(super) fn for_each(count: usize, worth_sharing: bool, task: &Task<'_>) {
    let threads = if worth_sharing { rayon::current_num_threads().min(count) } else { 1 };
    if threads <= 1 {
        return (0..count).for_each(task);
    }
    // SAFETY: only the lifetime changes, and the wait below outlasts every call.
    let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
    let job = Arc::new(Job { task, count, claimed: AtomicUsize::new(0), finished: AtomicUsize::new(0) });
    for _ in 1..threads {
        let job = job.clone();
        rayon::spawn(move || job.work());
    }
    job.work();
    while job.finished.load(Ordering::Acquire) < count {
        thread::yield_now();
    }
}
