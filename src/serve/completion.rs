//! The two ends of a request: the caller's, which gives its tokens, and the engine's.

use crate::{Error, Result};
use std::{
    iter::FusedIterator,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc::{Receiver, Sender, channel},
    },
};

/// One token of a [`Completion`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// Its place in the vocabulary.
    pub id: u32,
    /// Its log-probability by the model's own logits, before any penalty, hook or temperature. It is there if the request
    /// was made by [`submit_with_logprobs`](super::Engine::submit_with_logprobs).
    pub logprob: Option<f32>,
    /// As many of the likeliest tokens as were asked for, with theirs. The likeliest is first.
    pub top_logprobs: Vec<(u32, f32)>,
}

/// Why a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// At a stop token or a stop string.
    Stop,
    /// At its limit of new tokens, or at the end of the context.
    Length,
}

/// A request's tokens, a stop token included. `next` waits for one, and an error is the last item.
///
/// Drop it to cancel the request.
#[derive(Debug)]
#[must_use]
pub struct Completion {
    /// Until the end.
    events: Option<Receiver<Event>>,
    state: Arc<State>,
    finish: Option<Finish>,
}

/// A token, and whether it is the last.
type Event = Result<(Choice, Option<Finish>)>;

#[derive(Debug, Default)]
struct State {
    is_cancelled: AtomicBool,
    cached_tokens: AtomicUsize,
}

/// The engine's end.
pub(super) struct Outlet {
    events: Sender<Event>,
    state: Arc<State>,
}

impl Completion {
    pub(super) fn open() -> (Outlet, Completion) {
        let ((sender, receiver), state) = (channel(), Arc::<State>::default());
        (Outlet { events: sender, state: state.clone() }, Completion { events: Some(receiver), state, finish: None })
    }

    /// For a request that may add no token.
    pub(super) fn empty() -> Completion {
        Completion { events: None, state: Arc::default(), finish: Some(Finish::Length) }
    }

    /// Waits for all the tokens that are still to come.
    pub fn ids(self) -> Result<Vec<u32>> {
        self.map(|choice| Ok(choice?.id)).collect()
    }

    /// `None` until the last token has been taken, and after an error.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// How many of the prompt's tokens were in the cache already. It is known with the first token.
    pub fn cached_tokens(&self) -> usize {
        self.state.cached_tokens.load(Relaxed)
    }
}

impl Iterator for Completion {
    type Item = Result<Choice>;

    fn next(&mut self) -> Option<Result<Choice>> {
        let event = self.events.as_ref()?.recv();
        let event = event.unwrap_or_else(|_| Err(Error::Aborted { reason: "the engine has stopped".to_owned() }));
        self.finish = event.as_ref().ok().and_then(|event| event.1);
        if event.is_err() || self.finish.is_some() {
            self.events = None;
        }
        Some(event.map(|event| event.0))
    }
}

impl FusedIterator for Completion {}

impl Drop for Completion {
    fn drop(&mut self) {
        self.state.is_cancelled.store(true, Relaxed);
    }
}

impl Outlet {
    pub fn send(&self, event: Event) {
        // A caller that has gone is noticed before the next step.
        let _ = self.events.send(event);
    }

    pub fn is_cancelled(&self) -> bool {
        self.state.is_cancelled.load(Relaxed)
    }

    pub fn note_cached(&self, tokens: usize) {
        self.state.cached_tokens.store(tokens, Relaxed);
    }
}
