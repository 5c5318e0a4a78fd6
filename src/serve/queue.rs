//! What callers and the engine's thread share: the requests that wait, and the counts.

use super::sequence::Sequence;
use crate::{Error, Result};
use parking_lot::{Condvar, Mutex};
use std::collections::VecDeque;

/// What an [`Engine`](super::Engine) was doing after its last step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests in the batch.
    pub running: usize,
    /// The requests in the queue.
    pub waiting: usize,
    /// The cache's pages, of 16 tokens each.
    pub pages: usize,
    /// Those that running requests hold. The others may still have a prefix to share.
    pub pages_in_use: usize,
    /// How often a request has gone back to the queue for lack of pages.
    pub preemptions: u64,
    /// The tokens that the draft model has guessed.
    pub drafted: u64,
    /// Those of them that were right.
    pub accepted: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Sequence>,
    stats: EngineStats,
    is_closed: bool,
}

impl Queue {
    pub fn push(&self, sequence: Sequence, limit: usize) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(Error::Aborted { reason: "the engine has stopped".to_owned() });
        }
        if state.waiting.len() >= limit {
            state.drop_cancelled();
        }
        if state.waiting.len() >= limit {
            return Err(Error::QueueFull { limit });
        }
        state.waiting.push_back(sequence);
        self.changed.notify_one();
        Ok(())
    }

    /// Puts a request back at the head.
    pub fn restore(&self, sequence: Sequence) {
        self.state.lock().waiting.push_front(sequence);
    }

    /// The head, if `admit` finds it room.
    pub fn pop_if(&self, admit: impl FnOnce(&mut Sequence) -> bool) -> Option<Sequence> {
        let mut state = self.state.lock();
        state.drop_cancelled();
        let State { waiting, stats, .. } = &mut *state;
        let head = admit(waiting.front_mut()?).then(|| waiting.pop_front())?;
        stats.running += 1;
        head
    }

    /// Posts the counts, and waits until there is work. False once the queue is closed.
    pub fn next_round(&self, stats: EngineStats) -> bool {
        let mut state = self.state.lock();
        state.stats = stats;
        state.drop_cancelled();
        self.changed.wait_while(&mut state, |state| stats.running + state.waiting.len() == 0 && !state.is_closed);
        !state.is_closed
    }

    pub fn stats(&self) -> EngineStats {
        let state = self.state.lock();
        EngineStats { waiting: state.waiting.len(), ..state.stats }
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.waiting.clear();
        self.changed.notify_one();
    }
}

impl State {
    fn drop_cancelled(&mut self) {
        self.waiting.retain(|sequence| !sequence.outlet.is_cancelled());
    }
}
