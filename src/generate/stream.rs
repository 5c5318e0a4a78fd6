//! Greedy or sampled tokens, one step at a time.
//!
//! A step takes its input from the device, so it can start before the host has seen the last one's tokens. A read waits
//! for the device to go idle, so quick steps are read many at a time.

use super::{decoder::Decoder, sampler::Sampler};
use crate::prelude::*;
use std::{
    collections::VecDeque,
    fmt,
    iter::FusedIterator,
    time::{Duration, Instant},
};

/// The most steps whose tokens may be unread.
const UNREAD_STEPS: usize = 32;
/// How long a token may be held back to start further steps. Steps slower than this never run ahead.
const PATIENCE: Duration = Duration::from_millis(2);
/// Stands for a token where the best score is not finite. It comes with the tokens, so the check costs no wait.
const NO_TOKEN: i64 = -1;

/// One item of a [`TokenStream`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Which of the prompts it continues.
    pub sequence: usize,
    /// Its place in the vocabulary.
    pub id: u32,
}

/// What [`generate_stream`] gives: for each step, a token for each sequence that has not ended. An error ends it.
#[must_use]
pub struct TokenStream<'a> {
    /// The steps, or why there are none, until an error has been given.
    steps: Option<Result<Steps<'a>>>,
}

struct Steps<'a> {
    decoder: Decoder<'a>,
    sampler: Option<Sampler>,
    /// Until the first step takes them.
    prompts: Option<Tensor>,
    /// `[UNREAD_STEPS, batch]`: a ring of the latest steps' tokens, written in place.
    recent: Tensor,
    started: usize,
    read: usize,
    handed_out: usize,
    /// The most steps that a sequence may take.
    limit: usize,
    arrived: VecDeque<Vec<i64>>,
    /// What is left of the step that is being handed out.
    in_hand: VecDeque<Token>,
    ended: Vec<bool>,
}

impl<'a> TokenStream<'a> {
    pub(super) fn new(begun: Result<(Decoder<'a>, Tensor)>, options: &GenerateOptions) -> TokenStream<'a> {
        TokenStream { steps: Some(begun.map(|(decoder, prompts)| Steps::new(decoder, prompts, options))) }
    }
}

impl<'a> Steps<'a> {
    fn new(decoder: Decoder<'a>, prompts: Tensor, options: &GenerateOptions) -> Steps<'a> {
        let batch = prompts.size(0);
        Steps {
            limit: decoder.limits.iter().copied().max().unwrap_or(0),
            recent: Tensor::full([UNREAD_STEPS, batch], 0).to(decoder.device),
            decoder,
            sampler: options.samples().then(|| Sampler::new(options)),
            prompts: Some(prompts),
            started: 0,
            read: 0,
            handed_out: 0,
            arrived: VecDeque::new(),
            in_hand: VecDeque::new(),
            ended: vec![false; batch],
        }
    }

    fn can_start(&self) -> bool {
        self.started < self.limit && self.started - self.read < UNREAD_STEPS
    }

    fn start_step(&mut self) -> Result<()> {
        self.record_step()?;
        self.started += 1;
        self.decoder.start(&[&self.recent])
    }

    /// Apart from `start_step`, so that no intermediate is still held, and so stored, when the plan runs.
    fn record_step(&mut self) -> Result<()> {
        let ids = self.prompts.take().unwrap_or_else(|| {
            let last = Tensor::full([1], (self.started - 1) % UNREAD_STEPS).to(self.decoder.device);
            self.recent.index_select(0, &last).reshape((-1, 1)).clamp_min(0)
        });
        let scores = self.decoder.scores(&ids, |logits| logits)?;
        let tokens = match &mut self.sampler {
            Some(sampler) => sampler.draw(&scores),
            None => scores.argmax_dim(1),
        };
        let tokens = scores.max_dim(1).isfinite().if_else(tokens, NO_TOKEN);
        self.recent = self.recent.slice_assign(self.started % UNREAD_STEPS, tokens);
        Ok(())
    }

    /// Starts a step for each that it gives, so the device works while the caller does.
    fn next_step(&mut self) -> Result<Option<Vec<i64>>> {
        let asked = Instant::now();
        if self.can_start() {
            self.start_step()?;
        }
        if self.arrived.is_empty() && self.read < self.started {
            while self.can_start() && asked.elapsed() < PATIENCE {
                self.start_step()?;
            }
            let (recent, batch) = (self.recent.try_to_data::<i64>()?, self.ended.len());
            let tokens_of = |step: usize| recent[step % UNREAD_STEPS * batch..][..batch].to_vec();
            self.arrived.extend((self.read..self.started).map(tokens_of));
            self.read = self.started;
        }
        Ok(self.arrived.pop_front())
    }

    fn next_token(&mut self) -> Result<Option<Token>> {
        if self.in_hand.is_empty() && self.ended.contains(&false) {
            let Some(ids) = self.next_step()? else { return Ok(None) };
            self.handed_out += 1;
            for (sequence, ended) in self.ended.iter_mut().enumerate().filter(|(_, ended)| !**ended) {
                let id = u32::try_from(ids[sequence]).map_err(|_| Error::InvalidLogits { sequence })?;
                *ended = self.decoder.ends(sequence, id, self.handed_out);
                self.in_hand.push_back(Token { sequence, id });
            }
        }
        Ok(self.in_hand.pop_front())
    }
}

impl Iterator for TokenStream<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        let token = self.steps.as_mut()?.as_mut().map_err(|error| error.clone()).and_then(Steps::next_token);
        if token.is_err() {
            self.steps = None;
        }
        token.transpose()
    }
}

impl FusedIterator for TokenStream<'_> {}

impl fmt::Debug for TokenStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenStream").finish_non_exhaustive()
    }
}
