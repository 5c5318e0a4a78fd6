//! How tokens are chosen, and when to stop.

use crate::{Error, Result};

/// A search keeps a cache for each beam, and ranks about this many tokens for each.
const MOST_BEAMS: usize = 1024;

pub(crate) fn refusal(reason: impl ToString) -> Error {
    Error::InvalidRequest { reason: reason.to_string() }
}

/// The keyword arguments of [`generate()`](crate::generate()), with the meanings that `transformers` gives them.
///
/// The choice is greedy until [`temperature`](Self::temperature), [`top_k`](Self::top_k) or [`top_p`](Self::top_p) is
/// given. They apply in that order, after the repetition penalty. [`manual_seed`](crate::manual_seed) fixes the draws.
///
/// The setters take any value. One that is out of range is an [`Error::InvalidRequest`] when the options are used.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    pub(super) max_new_tokens: usize,
    /// The model's, unless given.
    pub(super) stop_tokens: Option<Vec<u32>>,
    pub(super) temperature: Option<f64>,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: Option<f64>,
    pub(super) repetition_penalty: f64,
    pub(super) beams: usize,
    pub(super) length_penalty: f64,
}

impl GenerateOptions {
    /// At most this many new tokens for each prompt, each the likeliest, up to one of the model's
    /// [stop tokens](crate::LanguageModel::stop_tokens).
    pub fn new(max_new_tokens: usize) -> GenerateOptions {
        GenerateOptions {
            max_new_tokens,
            stop_tokens: None,
            temperature: None,
            top_k: None,
            top_p: None,
            repetition_penalty: 1.0,
            beams: 1,
            length_penalty: 1.0,
        }
    }

    /// The tokens that end a sequence, in place of the model's. With `&[]`, none does.
    pub fn stop_tokens(self, tokens: &[u32]) -> GenerateOptions {
        GenerateOptions { stop_tokens: Some(tokens.to_vec()), ..self }
    }

    /// Samples from the logits divided by this. Zero is greedy.
    pub fn temperature(self, temperature: f64) -> GenerateOptions {
        GenerateOptions { temperature: Some(temperature), ..self }
    }

    /// Samples from the `k` likeliest tokens, and all that tie with the last of them.
    pub fn top_k(self, k: usize) -> GenerateOptions {
        GenerateOptions { top_k: Some(k), ..self }
    }

    /// Samples from the fewest tokens whose probabilities reach `p`, which is above 0 and at most 1.
    pub fn top_p(self, p: f64) -> GenerateOptions {
        GenerateOptions { top_p: Some(p), ..self }
    }

    /// Divides the score of each token in the sequence so far by this, or multiplies it if it is negative.
    pub fn repetition_penalty(self, penalty: f64) -> GenerateOptions {
        GenerateOptions { repetition_penalty: penalty, ..self }
    }

    /// Searches with this many sequences for each prompt, up to 1,024, and gives the best. One is no search.
    pub fn beams(self, beams: usize) -> GenerateOptions {
        GenerateOptions { beams, ..self }
    }

    /// Beam search divides a sequence's log-probability by its number of new tokens to this power: one by default.
    pub fn length_penalty(self, exponent: f64) -> GenerateOptions {
        GenerateOptions { length_penalty: exponent, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let GenerateOptions { repetition_penalty: penalty, length_penalty, beams, .. } = *self;
        let reason = if let Some(temperature) = self.temperature.filter(|t| !(0.0..f64::INFINITY).contains(t)) {
            format!("temperature: {temperature} is negative or not finite")
        } else if self.top_k == Some(0) {
            "top_k: at least one token must be kept".to_owned()
        } else if let Some(p) = self.top_p.filter(|&p| !(p > 0.0 && p <= 1.0)) {
            format!("top_p: {p} is not above 0 and at most 1")
        } else if !(penalty > 0.0 && (penalty as f32).is_normal()) {
            format!("repetition_penalty: {penalty:?} is not positive and within the range of f32")
        } else if !length_penalty.is_finite() {
            format!("length_penalty: {length_penalty} is not finite")
        } else if !(1..=MOST_BEAMS).contains(&beams) {
            format!("beams: {beams} is not from 1 to {MOST_BEAMS}")
        } else if beams > 1 && self.samples() {
            format!("a search of {beams} beams does not sample. Drop `temperature`, `top_k` and `top_p`")
        } else {
            return Ok(());
        };
        Err(refusal(reason))
    }

    pub(super) fn samples(&self) -> bool {
        self.temperature.map_or(self.top_k.is_some() || self.top_p.is_some(), |temperature| temperature > 0.0)
    }
}
