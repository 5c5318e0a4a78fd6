//! How tokens are chosen, and when to stop.

use super::hook::Hook;
use crate::{Error, Result, Tensor};

/// A search keeps a cache for each beam, and ranks about this many tokens for each.
const MOST_BEAMS: usize = 1024;

pub(crate) fn refusal(reason: impl ToString) -> Error {
    Error::InvalidRequest { reason: reason.to_string() }
}

/// The keyword arguments of [`generate()`](crate::generate()), with the meanings that `transformers` gives them.
///
/// The choice is greedy until [`temperature`](Self::temperature), [`top_k`](Self::top_k), [`top_p`](Self::top_p) or
/// [`min_p`](Self::min_p) is given. They apply in that order, after the repetition penalty and the hook.
/// [`seed`](Self::seed) fixes the draws, or else [`manual_seed`](crate::manual_seed) does.
///
/// The setters take any value. One that is out of range is an [`Error::InvalidRequest`] when the options are used.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    pub(crate) max_new_tokens: usize,
    /// The model's, unless given.
    pub(crate) stop_tokens: Option<Vec<u32>>,
    pub(crate) temperature: Option<f64>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f64>,
    pub(crate) min_p: Option<f64>,
    seed: Option<u64>,
    pub(crate) hook: Option<Hook>,
    pub(crate) repetition_penalty: f64,
    pub(crate) beams: usize,
    pub(crate) length_penalty: f64,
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
            min_p: None,
            seed: None,
            hook: None,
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

    /// Samples from the tokens that are at least `p` times as likely as the likeliest. `p` is from 0 to 1.
    pub fn min_p(self, p: f64) -> GenerateOptions {
        GenerateOptions { min_p: Some(p), ..self }
    }

    /// Fixes the draws, and leaves the process's generator alone.
    pub fn seed(self, seed: u64) -> GenerateOptions {
        GenerateOptions { seed: Some(seed), ..self }
    }

    /// Changes the scores before each token is chosen, as a grammar or a bias does. Minus infinity forbids a token.
    ///
    /// The closure gets one sequence's tokens so far, the prompt's included, and a score for each token of the vocabulary.
    /// It runs on the host, so each step waits for it. In a beam search the scores are log-probabilities.
    ///
    /// ```
    /// use oxyfuse::{models::{Gpt2, Gpt2Config}, prelude::*};
    ///
    /// let model = Gpt2::new(Gpt2Config::new().layers(1).heads(2).width(16).vocab(50));
    /// let counting = GenerateOptions::new(3).logits_hook(|tokens, logits| {
    ///     logits[tokens[tokens.len() - 1] as usize + 1] += 100.0;
    /// });
    /// assert_eq!(generate(&model, &[[7]], counting)?, [[8, 9, 10]]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn logits_hook(self, hook: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> GenerateOptions {
        GenerateOptions { hook: Some(Hook::new(hook)), ..self }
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

    pub(crate) fn check(&self) -> Result<()> {
        let GenerateOptions { repetition_penalty: penalty, length_penalty, beams, .. } = *self;
        let reason = if let Some(temperature) = self.temperature.filter(|t| !(0.0..f64::INFINITY).contains(t)) {
            format!("temperature: {temperature} is negative or not finite")
        } else if self.top_k == Some(0) {
            "top_k: at least one token must be kept".to_owned()
        } else if let Some(p) = self.top_p.filter(|&p| !(p > 0.0 && p <= 1.0)) {
            format!("top_p: {p} is not above 0 and at most 1")
        } else if let Some(p) = self.min_p.filter(|p| !(0.0..=1.0).contains(p)) {
            format!("min_p: {p} is not from 0 to 1")
        } else if !(penalty > 0.0 && (penalty as f32).is_normal()) {
            format!("repetition_penalty: {penalty:?} is not positive and within the range of f32")
        } else if !length_penalty.is_finite() {
            format!("length_penalty: {length_penalty} is not finite")
        } else if !(1..=MOST_BEAMS).contains(&beams) {
            format!("beams: {beams} is not from 1 to {MOST_BEAMS}")
        } else if beams > 1 && self.samples() {
            format!("a search of {beams} beams does not sample. Drop `temperature`, `top_k`, `top_p` and `min_p`")
        } else {
            return Ok(());
        };
        Err(refusal(reason))
    }

    pub(crate) fn samples(&self) -> bool {
        let filters = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        self.temperature.map_or(filters, |temperature| temperature > 0.0)
    }

    /// For sampling, in `f32`, it must be neither zero nor infinite.
    pub(crate) fn usable_temperature(&self) -> f64 {
        self.temperature.unwrap_or(1.0).clamp(1e-30, 1e30)
    }

    pub(crate) fn draw_seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| Tensor::randint(0, i64::MAX, [1]).to_data()[0])
    }
}
