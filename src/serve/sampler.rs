//! Choosing a token for each row of a step, on the device, by that row's own options.
//!
//! A draw is the best score after Gumbel noise, which is a hash of the seed, the position and the token. So it depends on
//! nothing else in the batch, and a draft model that takes the same noise guesses the very token that will be drawn.

use super::{
    completion::Choice,
    runner::{Runner, bucket, upload},
    sequence::Sampling,
};
use crate::{generate::penalized, prelude::*};
use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

pub(super) const MOST_LOGPROBS: usize = 20;
/// Stands for a token where the best score is not finite.
const NO_TOKEN: i64 = -1;
/// The fewest tokens that a row's history is padded to.
const LEAST_HISTORY: usize = 128;

/// A token to choose.
#[derive(Clone, Copy)]
pub(super) struct Draw<'a> {
    /// All that come before it.
    pub tokens: &'a [u32],
    pub sampling: &'a Sampling,
}

/// Starts the step that gave these logits, and gives a token for each draw. `None` stands for a row of padding.
pub(super) fn choose(runner: &Runner, logits: Tensor, draws: &[Option<Draw>]) -> Result<Vec<Result<Choice>>> {
    let rows = Rows { draws, runner };
    let (scores, mut panics) = rows.hooked(rows.penalized(&logits))?;
    let tokens = rows.tokens(scores);
    let reports = rows.logprobs(logits, &tokens);
    runner.start(&reports.iter().chain([&tokens]).collect::<Vec<_>>())?;

    let tokens = tokens.try_to_data::<i64>()?;
    let reports = reports.iter().map(Tensor::try_to_data).collect::<Result<Vec<Vec<f64>>>>()?;
    let choice = |(row, draw): (usize, &Option<Draw>)| {
        let wanted = draw.as_ref()?.sampling.logprobs;
        let top = |rank: usize| row * MOST_LOGPROBS.min(runner.vocab) + rank;
        let ranks = 0..wanted.unwrap_or(0).min(runner.vocab);
        let choice = u32::try_from(tokens[row]).map_err(|_| Error::InvalidLogits { sequence: 0 }).map(|id| Choice {
            id,
            logprob: wanted.map(|_| reports[0][row] as f32),
            top_logprobs: ranks.map(|rank| (reports[2][top(rank)] as u32, reports[1][top(rank)] as f32)).collect(),
        });
        Some(panics[row].take().map_or(choice, Err))
    };
    Ok(draws.iter().enumerate().filter_map(choice).collect())
}

/// The error for a panic in a user's code.
pub(super) fn aborted(what: &str, panic: Box<dyn Any + Send>) -> Error {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Error::Aborted { reason: format!("{what} panicked: {}", message.unwrap_or("it gave no message")) }
}

/// Each stage is recorded only if some row needs it, and leaves the other rows exactly as they were.
struct Rows<'a> {
    draws: &'a [Option<Draw<'a>>],
    runner: &'a Runner,
}

impl Rows<'_> {
    fn any(&self, holds: impl Fn(&Sampling) -> bool) -> bool {
        self.draws.iter().flatten().any(|draw| holds(draw.sampling))
    }

    /// `N` columns of `[rows, 1]`, in one upload.
    fn columns<T: crate::Element, const N: usize>(&self, idle: [T; N], of: impl Fn(&Draw) -> [T; N]) -> [Tensor; N] {
        let data: Vec<T> = self.draws.iter().flat_map(|draw| draw.as_ref().map_or(idle, &of)).collect();
        let all = upload(&data, &[self.draws.len(), N], self.runner.device);
        std::array::from_fn(|at| all.narrow(1, at, 1))
    }

    fn penalized(&self, logits: &Tensor) -> Tensor {
        let is_penalized = |sampling: &Sampling| sampling.options.repetition_penalty != 1.0;
        if !self.any(is_penalized) {
            return logits.clone();
        }
        let longest = self.draws.iter().flatten().map(|draw| draw.tokens.len()).max();
        let (width, last) = (bucket(longest.unwrap_or(1), LEAST_HISTORY), self.runner.vocab as i32 - 1);
        let histories = self.draws.iter().flat_map(|draw| {
            // Padding repeats the tokens, so the penalty sees nothing new in it.
            draw.map_or(&[0][..], |draw| draw.tokens).iter().cycle().take(width).map(|&id| last.min(id as i32))
        });
        let histories = upload(&histories.collect::<Vec<i32>>(), &[self.draws.len(), width], self.runner.device);
        let [penalty] = self.columns([1.0], |draw| [draw.sampling.options.repetition_penalty as f32]);
        penalized(logits, &Tensor::zeros_like(logits).scatter(1, &histories, 1.0), &penalty)
    }

    /// With an error for each row whose hook panicked.
    fn hooked(&self, scores: Tensor) -> Result<(Tensor, Vec<Option<Error>>)> {
        if !self.any(|sampling| sampling.options.hook.is_some()) {
            return Ok((scores, vec![None; self.draws.len()]));
        }
        self.runner.start(&[&scores])?;
        let mut changed = scores.try_to_data::<f32>()?;
        let panics = self.draws.iter().zip(changed.chunks_mut(scores.size(1))).map(|(draw, scores)| {
            let (tokens, hook) = (draw.as_ref()?.tokens, draw.as_ref()?.sampling.options.hook.as_ref()?);
            Some(aborted("its hook", catch_unwind(AssertUnwindSafe(|| hook.call(tokens, scores))).err()?))
        });
        let panics = panics.collect();
        Ok((upload(&changed, scores.shape(), self.runner.device), panics))
    }

    /// `[rows, 1]`
    fn tokens(&self, scores: Tensor) -> Tensor {
        let best = scores.max_keepdim(1);
        let ranks = if self.any(|sampling| sampling.options.samples()) { self.noisy(&scores, &best) } else { scores };
        best.isfinite().if_else(ranks.argmax_keepdim(1), NO_TOKEN)
    }

    /// Scores whose greatest is a draw from the tokens that the filters keep.
    fn noisy(&self, scores: &Tensor, best: &Tensor) -> Tensor {
        let greedy = [0.0, 1.0, f32::NEG_INFINITY, 1.0];
        let [samples, temperature, least, top_p] = self.columns(greedy, |draw| match &draw.sampling.options {
            options if !options.samples() => greedy,
            options => {
                [1.0, options.usable_temperature(), options.min_p.unwrap_or(0.0).ln(), options.top_p.unwrap_or(1.0)]
                    .map(|setting| setting as f32)
            }
        });
        let vocab = self.runner.vocab;
        let [low, high, last_rank] = self.columns([0u32; 3], |Draw { tokens, sampling }| {
            let key = fastrand::Rng::with_seed(sampling.seed).u64(..).wrapping_add(tokens.len() as u64);
            let key = fastrand::Rng::with_seed(key).u64(..);
            [key as u32, (key >> 32) as u32, (sampling.options.top_k.unwrap_or(vocab).min(vocab) - 1) as u32]
        });
        let scaled = |scores: &Tensor| (scores - best) / &temperature;
        let mut kept = scaled(scores).ge(least);

        let needs_order = |Sampling { options, .. }: &Sampling| {
            options.samples() && (options.top_k.is_some_and(|k| k < vocab) || options.top_p.is_some_and(|p| p < 1.0))
        };
        if self.any(needs_order) {
            let sorted = scores.sort_descending(1).0;
            let is_top = sorted.ge(sorted.gather(1, &last_rank.to_dtype(DType::I64)));
            let chances = is_top.if_else(scaled(&sorted), f64::NEG_INFINITY).softmax(1);
            // Rounding may take a sum past one, which must cut nothing from a row that has no `top_p`.
            let is_needed = (chances.cumsum(1) - &chances).lt(&top_p).logical_or(top_p.ge(1.0));
            let floor = is_top.logical_and(is_needed).if_else(&sorted, best).min_keepdim(1);
            kept = kept.logical_and(scores.ge(floor));
        }
        let token = Tensor::positions(vocab, scores.device()).to_dtype(DType::U32);
        let noise = gumbel(&mixed(mixed(token + low).bitwise_xor(high)));
        samples.gt(0.0).if_else(kept.if_else(scaled(scores) + noise, f64::NEG_INFINITY), scores)
    }

    /// As far as they are wanted: the tokens' log-probabilities, the greatest ones, and the tokens of those.
    fn logprobs(&self, logits: Tensor, tokens: &Tensor) -> Vec<Tensor> {
        if !self.any(|sampling| sampling.logprobs.is_some()) {
            return Vec::new();
        }
        let logprobs = logits.log_softmax(1);
        let mut reports = vec![logprobs.gather(1, &tokens.clamp_min(0))];
        if self.any(|sampling| sampling.logprobs > Some(0)) {
            reports.extend(<[Tensor; 2]>::from(logprobs.topk(MOST_LOGPROBS.min(self.runner.vocab), 1)));
        }
        reports
    }
}

/// MurmurHash3's finaliser, in which each bit of a `u32` flips each other bit half the time.
fn mixed(x: Tensor) -> Tensor {
    let folded = |x: Tensor, shift: i64| x.bitwise_xor(x.bitwise_right_shift(shift));
    folded(folded(folded(x, 16) * 0x85eb_ca6b_i64, 13) * 0xc2b2_ae35_i64, 16)
}

/// Large noise comes from small bits, which `f32` holds exactly. So an unlikely token is drawn as seldom as it should be.
fn gumbel(bits: &Tensor) -> Tensor {
    let uniform = ((bits.to_dtype(DType::F32) + 0.5) * 0.5f64.powi(32)).clamp_max(1.0 - f64::from(f32::EPSILON));
    -(-(-uniform).log1p()).log()
}
