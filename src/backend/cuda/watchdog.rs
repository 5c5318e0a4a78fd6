//! Ends a collective that another rank will never join.
//!
//! Its kernel would spin for ever, and with it each call that waits for the GPU. So a thread first fails the device,
//! which keeps the unfinished results from being read or saved, and then aborts the kernel.

use super::{
    Cuda,
    driver::{Event, Failure, Outcome, Stream},
};
use crate::{
    backend::collective::Rendezvous,
    error::{Error, Result},
};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

const ROUND: Duration = Duration::from_millis(100);

pub(super) struct Watchdog {
    cuda: &'static Cuda,
    rank: usize,
    queue: Mutex<Queue>,
    /// Held by its thread until that ends.
    on_duty: Mutex<()>,
}

struct Queue {
    /// The ends of the collectives that have not finished, the oldest first.
    ends: VecDeque<Event>,
    /// When one last finished, or there last was none.
    moved: Instant,
    is_stopped: bool,
}

impl Watchdog {
    pub fn start(
        cuda: &'static Cuda,
        &Rendezvous { rank, timeout, .. }: &Rendezvous,
        health: impl Fn() -> Outcome + Send + 'static,
        abort: impl FnOnce() + Send + 'static,
    ) -> Arc<Watchdog> {
        let queue = Mutex::new(Queue { ends: VecDeque::new(), moved: Instant::now(), is_stopped: false });
        let watchdog = Arc::new(Watchdog { cuda, rank, queue, on_duty: Mutex::new(()) });
        let own = watchdog.clone();
        thread::spawn(move || {
            let _on_duty = own.on_duty.lock();
            if let Err(failure) = cuda.context.bind().and_then(|()| own.patrol(timeout, health)) {
                own.fail(failure);
            }
            if cuda.failure.get().is_some() {
                abort();
            }
        });
        watchdog
    }

    fn patrol(&self, timeout: Duration, health: impl Fn() -> Outcome) -> Outcome {
        while self.cuda.failure.get().is_none() {
            thread::sleep(ROUND);
            let mut queue = self.queue.lock();
            if queue.is_stopped {
                break;
            }
            while queue.ends.front().is_some_and(Event::has_passed) {
                queue.ends.pop_front();
                queue.moved = Instant::now();
            }
            if queue.ends.is_empty() {
                queue.moved = Instant::now();
                continue;
            }
            health()?;
            if queue.moved.elapsed() > timeout {
                let seconds = timeout.as_secs_f64();
                return Err(Failure(format!("a collective has waited {seconds} s, which OXYFUSE_GROUP_TIMEOUT sets")));
            }
        }
        Ok(())
    }

    fn fail(&self, Failure(why): Failure) -> Error {
        let reason = format!("rank {} lost its group: another rank has ended, or is out of step ({why})", self.rank);
        self.cuda.failure.get_or_init(|| Error::Distributed { reason }).clone()
    }

    /// Runs calls that queue collectives, and times those from now.
    pub fn watch(&self, stream: Stream, calls: impl FnOnce() -> Outcome) -> Result<()> {
        self.cuda.call(|| Ok(()))?;
        let end = calls().and_then(|()| Event::on(stream, false)).map_err(|why| self.fail(why))?;
        self.queue.lock().ends.push_back(end);
        Ok(())
    }

    /// Waits a while for an abort that is under way, as a process that exits during one crashes.
    pub fn stop(&self, patience: Duration) {
        self.queue.lock().is_stopped = true;
        drop(self.on_duty.try_lock_for(patience));
    }
}
