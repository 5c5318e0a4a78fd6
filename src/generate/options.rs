//! How tokens are chosen, and when to stop.

/// The keyword arguments of [`generate()`](crate::generate()), with the meanings that `transformers` gives them.
///
/// The choice is greedy until [`temperature`](Self::temperature), [`top_k`](Self::top_k) or [`top_p`](Self::top_p) is
/// given. They apply in that order, after the repetition penalty. [`manual_seed`](crate::manual_seed) fixes the draws.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    pub(super) max_new_tokens: usize,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) temperature: Option<f64>,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: Option<f64>,
    pub(super) repetition_penalty: f64,
    pub(super) beams: usize,
    pub(super) length_penalty: f64,
}

impl GenerateOptions {
    /// At most this many new tokens for each prompt, each the likeliest, with no stop token.
    pub fn new(max_new_tokens: usize) -> GenerateOptions {
        GenerateOptions {
            max_new_tokens,
            stop_tokens: Vec::new(),
            temperature: None,
            top_k: None,
            top_p: None,
            repetition_penalty: 1.0,
            beams: 1,
            length_penalty: 1.0,
        }
    }

    /// The tokens that end a sequence.
    pub fn stop_tokens(self, tokens: &[u32]) -> GenerateOptions {
        GenerateOptions { stop_tokens: tokens.to_vec(), ..self }
    }

    /// Samples from the logits divided by this. Zero is greedy.
    #[track_caller]
    pub fn temperature(self, temperature: f64) -> GenerateOptions {
        assert!((0.0..f64::INFINITY).contains(&temperature), "temperature: {temperature} is negative or not finite");
        GenerateOptions { temperature: Some(temperature), ..self }
    }

    /// Samples from the `k` likeliest tokens.
    #[track_caller]
    pub fn top_k(self, k: usize) -> GenerateOptions {
        assert!(k > 0, "top_k: at least one token must be kept");
        GenerateOptions { top_k: Some(k), ..self }
    }

    /// Samples from the fewest tokens whose probabilities reach `p`.
    #[track_caller]
    pub fn top_p(self, p: f64) -> GenerateOptions {
        assert!(p > 0.0 && p <= 1.0, "top_p: {p} is not above 0 and at most 1");
        GenerateOptions { top_p: Some(p), ..self }
    }

    /// Divides the score of each token in the sequence so far by this, or multiplies it if it is negative.
    #[track_caller]
    pub fn repetition_penalty(self, penalty: f64) -> GenerateOptions {
        assert!(penalty > 0.0 && penalty.is_finite(), "repetition_penalty: {penalty} is not positive and finite");
        GenerateOptions { repetition_penalty: penalty, ..self }
    }

    /// Searches with this many sequences for each prompt, and gives the best. One is no search.
    #[track_caller]
    pub fn beams(self, beams: usize) -> GenerateOptions {
        assert!(beams > 0, "beams: there must be at least one");
        GenerateOptions { beams, ..self }
    }

    /// Beam search divides a sequence's log-probability by its number of new tokens to this power: one by default.
    #[track_caller]
    pub fn length_penalty(self, exponent: f64) -> GenerateOptions {
        assert!(exponent.is_finite(), "length_penalty: {exponent} is not finite");
        GenerateOptions { length_penalty: exponent, ..self }
    }

    pub(super) fn samples(&self) -> bool {
        self.temperature.map_or(self.top_k.is_some() || self.top_p.is_some(), |temperature| temperature > 0.0)
    }
}
