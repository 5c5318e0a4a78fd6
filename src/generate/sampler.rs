//! Drawing a token from scores, on their device.

use crate::prelude::*;

pub(super) struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: Option<f64>,
    /// Its own generator, so that how far a stream runs ahead leaves no mark on the process's.
    rng: fastrand::Rng,
}

impl Sampler {
    pub fn new(options: &GenerateOptions) -> Sampler {
        Sampler {
            temperature: options.usable_temperature(),
            top_k: options.top_k.unwrap_or(usize::MAX),
            top_p: options.top_p.unwrap_or(1.0),
            min_p: options.min_p,
            rng: fastrand::Rng::with_seed(options.draw_seed()),
        }
    }

    /// A token for each row of `[batch, vocab]`.
    pub fn draw(&mut self, scores: &Tensor) -> Tensor {
        let batch = scores.size(0);
        // Upward, as in `transformers`, so that where `top_p` cuts through equal scores it keeps the last tokens.
        let (sorted, tokens) = scores.sort(1);
        let (mut sorted, tokens) = (sorted.flip(1), tokens.flip(1));
        if self.top_k < scores.size(1) {
            sorted = sorted.masked_fill(&sorted.lt(sorted.narrow(1, self.top_k - 1, 1)), f64::NEG_INFINITY);
        }
        let chances = ((&sorted - sorted.narrow(1, 0, 1)) / self.temperature).softmax(1);
        let cumulative = chances.cumsum(1);
        let kept = (&cumulative - &chances).lt(self.top_p).logical_and(chances.gt(0.0));
        let kept =
            self.min_p.into_iter().fold(kept, |kept, p| kept.logical_and(chances.ge(chances.narrow(1, 0, 1) * p)));
        let total = kept.if_else(&cumulative, 0.0).max_keepdim(1);
        let uniform = Tensor::from_vec((0..batch).map(|_| self.rng.f32()).collect(), [batch, 1]).to(scores.device());
        // If rounding leaves no token past the draw, this gives the likeliest.
        let rank = cumulative.gt(uniform * total).logical_and(kept).if_else(1.0, 0.0).argmax_keepdim(1);
        tokens.gather(1, &rank).reshape(batch)
    }
}
