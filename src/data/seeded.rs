//! Builds a batch so that its random draws depend on a seed alone, even if the dataset draws in rayon's jobs.
//!
//! Such draws come in a fixed order only on a pool of one thread, which would waste the cores of a dataset that just
//! decodes in parallel. So a batch is first tried on a wide pool that runs nothing but datasets. If a stolen job draws
//! there, the batch is built again on one thread, and so is the rest of its epoch. Draws that no thief made came in the
//! order that one thread gives.

use crate::{shield::apart, tensor::random};
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

/// After this long, one of rayon's threads takes up its own pool's jobs, in case the dataset waits for them.
const PATIENCE: Duration = Duration::from_secs(1);

/// As large as the global pool, which only a thread outside every pool can ask about.
static WIDE: LazyLock<ThreadPool> =
    LazyLock::new(|| pool(thread::spawn(rayon::current_num_threads).join().unwrap_or(1)));
/// The batches that are on the wide pool.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
/// Idle pools of one thread.
static NARROW: Mutex<Vec<ThreadPool>> = Mutex::new(Vec::new());

fn pool(threads: usize) -> ThreadPool {
    let pool = ThreadPoolBuilder::new().num_threads(threads).start_handler(|_| random::count_unseeded_draws());
    pool.build().expect("the system starts the loader's threads")
}

/// `jobs_draw` remembers that the wide pool is of no use to this dataset.
pub(super) fn build<T: Send + 'static>(
    seed: u64,
    jobs_draw: &AtomicBool,
    batch: impl Fn() -> T + Send + Sync + 'static,
) -> T {
    let batch = Arc::new(batch);
    let on = |pool: &ThreadPool| {
        let (batch, (sender, built)) = (batch.clone(), mpsc::channel());
        pool.spawn(move || {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| random::with_seed(seed, &*batch)));
            // The dataset must not outlive its loader.
            drop(batch);
            drop(sender.send(outcome));
        });
        // `install` would steal from the caller's pool at once, and so start another whole run inside this one.
        loop {
            match built.recv_timeout(PATIENCE) {
                Ok(outcome) => break outcome,
                Err(_) => apart(&mut || _ = rayon::yield_now()),
            }
        }
    };
    let mut outcome = None;
    if !jobs_draw.load(Ordering::Relaxed) && WIDE.current_thread_index().is_none() {
        // With more workers than cores, as for a dataset that waits for a disk, the others get threads of their own.
        if UNDER_WAY.fetch_add(1, Ordering::Relaxed) < WIDE.current_num_threads() {
            let earlier = random::unseeded_draws();
            outcome = Some(on(&WIDE)).filter(|_| random::unseeded_draws() == earlier);
            jobs_draw.fetch_or(outcome.is_none(), Ordering::Relaxed);
        }
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
    }
    let outcome = outcome.unwrap_or_else(|| {
        let spare = NARROW.lock().pop();
        let pool = spare.unwrap_or_else(|| pool(1));
        let outcome = on(&pool);
        NARROW.lock().push(pool);
        outcome
    });
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
