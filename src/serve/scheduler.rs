//! The engine's thread. In each round it reads up to a chunk's worth of prompts, and then decodes the whole batch once.

use super::{
    pages::Pages,
    queue::{EngineStats, Queue},
    sampler::aborted,
    sequence::{Phase, Sequence},
    steps::Steps,
};
use crate::{Error, Result, generate::PAGE};
use std::{
    mem::take,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

pub(super) struct Scheduler {
    steps: Steps,
    pages: Pages,
    queue: Arc<Queue>,
    /// The oldest first. Only the last can be in prefill.
    running: Vec<Sequence>,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(steps: Steps, pages: usize, queue: Arc<Queue>) -> Scheduler {
        Scheduler { steps, pages: Pages::new(pages), queue, running: Vec::new(), preemptions: 0 }
    }

    pub fn run(&mut self) {
        while self.queue.next_round(self.stats()) {
            self.prefill();
            self.decode();
        }
    }

    fn stats(&self) -> EngineStats {
        EngineStats {
            running: self.running.len(),
            waiting: 0,
            pages: self.pages.count(),
            pages_in_use: self.pages.count() - self.pages.free(),
            preemptions: self.preemptions,
            drafted: self.steps.drafted,
            accepted: self.steps.accepted,
        }
    }

    /// One prompt at a time, so that each can share the pages of all before it.
    fn prefill(&mut self) {
        let mut read = 0;
        while read < self.steps.chunk {
            if self.running.last().is_none_or(|last| last.phase != Phase::Prefill) && !self.admit() {
                return;
            }
            let sequence = self.running.last_mut().expect("one is in prefill");
            match guarded(|| self.steps.prefill(sequence)) {
                Ok(tokens) => read += tokens,
                Err(error) => return self.fail(Phase::Prefill, error),
            }
            self.retire();
        }
    }

    fn admit(&mut self) -> bool {
        // A page for each that runs, or the newcomer would soon be preempted.
        let (pages, reserve) = (&mut self.pages, self.running.len());
        let has_room = |sequence: &mut Sequence| {
            // The last token is always read, for its logits.
            let mut table = pages.share(&sequence.tokens[..sequence.tokens.len() - 1]);
            let cached = table.pages.len() * PAGE;
            if !pages.grow(&mut table, sequence.tokens.len(), reserve) {
                pages.release(table);
                return false;
            }
            if sequence.tokens.len() == sequence.prompt {
                sequence.outlet.note_cached(cached);
            }
            (sequence.table, sequence.cached, sequence.phase) = (table, cached, Phase::Prefill);
            true
        };
        let admitted = (reserve < self.steps.batch).then(|| self.queue.pop_if(has_room)).flatten();
        admitted.map(|sequence| self.running.push(sequence)).is_some()
    }

    fn decode(&mut self) {
        // The newest make way for the oldest, which alone always fits. So every request ends.
        let mut at = 0;
        while let Some(sequence) = self.running.get_mut(at).filter(|sequence| sequence.phase == Phase::Decode) {
            let tokens = sequence.tokens.len() + self.steps.guesses_for(sequence);
            if self.pages.grow(&mut sequence.table, tokens, 0) {
                at += 1;
            } else {
                self.preemptions += 1;
                self.requeue_newest();
            }
        }
        let mut batch: Vec<&mut Sequence> = self.running[..at].iter_mut().collect();
        if at > 0 {
            match guarded(|| self.steps.decode(&mut batch)) {
                Ok(()) => self.retire(),
                Err(error) => self.fail(Phase::Decode, error),
            }
        }
    }

    /// It will be read again, from whatever is then left of its pages.
    fn requeue_newest(&mut self) {
        let mut sequence = self.running.pop().expect("one runs");
        self.pages.release(take(&mut sequence.table));
        self.queue.restore(sequence);
    }

    /// Publishes the pages that have been filled, and frees those of the requests that are over.
    fn retire(&mut self) {
        self.running.retain_mut(|sequence| {
            // Only pages that have led to a token are known to be free of NaN.
            if sequence.cached + 1 == sequence.tokens.len() && sequence.tokens.len() > sequence.prompt {
                self.pages.publish(&mut sequence.table, self.steps.settled(&sequence.tokens, sequence.cached));
            }
            let is_over = sequence.phase == Phase::Ended || sequence.outlet.is_cancelled();
            if is_over {
                self.pages.release(take(&mut sequence.table));
            }
            !is_over
        });
    }

    /// Ends the requests that were in the step. The pools are lost with it, so the others start again.
    fn fail(&mut self, phase: Phase, error: Error) {
        self.running
            .extract_if(.., |sequence| sequence.phase == phase)
            .for_each(|mut own| own.push(Err(error.clone())));
        while !self.running.is_empty() {
            self.requeue_newest();
        }
        self.steps.clear();
        self.pages = Pages::new(self.pages.count());
    }
}

/// However the thread ends, no request is left to wait for it.
impl Drop for Scheduler {
    fn drop(&mut self) {
        self.queue.close();
    }
}

fn guarded<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|panic| Err(aborted("the model", panic)))
}
