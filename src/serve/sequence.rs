//! A request, as the engine keeps it.

use super::{
    completion::{Choice, Finish, Outlet},
    pages::Table,
};
use crate::{GenerateOptions, Result};

/// How a request's tokens are chosen.
pub(super) struct Sampling {
    pub options: GenerateOptions,
    pub seed: u64,
    /// How many of the likeliest tokens to report, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
}

pub(super) struct Sequence {
    /// The prompt, and all that has been sent.
    pub tokens: Vec<u32>,
    pub prompt: usize,
    /// The most tokens that it may come to.
    pub limit: usize,
    /// In order.
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    pub outlet: Outlet,
    pub table: Table,
    /// How many of the tokens have their keys and values in the pages.
    pub cached: usize,
    pub phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its tokens so far are to be read in chunks.
    Prefill,
    /// All but its last token are cached.
    Decode,
    Ended,
}

impl Sequence {
    /// Sends a token that follows the last, whose keys and values are now cached. Or ends with an error.
    pub fn push(&mut self, choice: Result<Choice>) {
        let event = choice.map(|choice| {
            self.cached = self.tokens.len();
            self.tokens.push(choice.id);
            let stop = self.stop_tokens.binary_search(&choice.id).is_ok().then_some(Finish::Stop);
            (choice, stop.or((self.tokens.len() == self.limit).then_some(Finish::Length)))
        });
        self.phase = if matches!(event, Ok((_, None))) { Phase::Decode } else { Phase::Ended };
        self.outlet.send(event);
    }
}
