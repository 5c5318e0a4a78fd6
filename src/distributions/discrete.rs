//! The distributions of integers.

use super::{Distribution, for_draws, host, impossible_where};
use crate::{
    Operand, Tensor,
    origin::{enter, require},
};
use std::f64::consts::{E, TAU};

/// Below this rate a Poisson's entropy is summed, over so many counts. From it on, its series is good to 1e-8.
const SUMMED_RATE: f64 = 100.0;
const SUMMED_COUNTS: usize = 200;

/// `p · x` for a probability, with nothing from where that is zero, in the gradient too.
#[track_caller]
fn weighted(p: &Tensor, x: Tensor) -> Tensor {
    p * p.eq(0).if_else(0, x)
}

/// The logarithm of a probability. One of zero gets no gradient from it, in place of NaN.
#[track_caller]
fn log_of(p: &Tensor) -> Tensor {
    impossible_where(p.eq(0), p.eq(0).if_else(1, p).log())
}

/// One with some probability, and else zero.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bernoulli {
    /// The probability of a one.
    pub probs: Tensor,
    /// The logarithms of those of a zero and of a one.
    logs: [Tensor; 2],
}

impl Bernoulli {
    /// From the probability of a one.
    #[track_caller]
    pub fn new(probs: impl Operand) -> Bernoulli {
        let (_op, [probs, _]) = (enter("Bernoulli::new"), Tensor::alike(probs, 0));
        let of_zero = impossible_where(probs.eq(1), (-probs.eq(1).if_else(0, &probs)).log1p());
        Bernoulli { logs: [of_zero, log_of(&probs)], probs }
    }

    /// From the logarithm of the odds.
    #[track_caller]
    pub fn from_logits(logits: &Tensor) -> Bernoulli {
        let _op = enter("Bernoulli::from_logits");
        Bernoulli { probs: logits.sigmoid(), logs: [(-logits).logsigmoid(), logits.logsigmoid()] }
    }

    /// The mean of `f` of each outcome.
    #[track_caller]
    fn mean_of(&self, f: impl Fn(usize) -> Tensor) -> Tensor {
        weighted(&self.logs[0].exp(), f(0)) + weighted(&self.probs, f(1))
    }
}

impl Distribution for Bernoulli {
    fn sample(&self, shape: &[usize]) -> Tensor {
        for_draws(&self.probs.detach(), shape).bernoulli()
    }

    /// A value between zero and one mixes the two, as a binary cross-entropy does.
    fn log_prob(&self, value: &Tensor) -> Tensor {
        let value = value.to_dtype(self.probs.dtype());
        let mixed = weighted(&(1.0 - &value), self.logs[0].clone()) + weighted(&value, self.logs[1].clone());
        impossible_where(value.lt(0).logical_or(value.gt(1)), mixed)
    }

    fn entropy(&self) -> Tensor {
        self.mean_of(|outcome| -&self.logs[outcome])
    }

    fn kl_divergence(&self, other: &Bernoulli) -> Tensor {
        self.mean_of(|outcome| &self.logs[outcome] - &other.logs[outcome])
    }
}

/// One of the positions along the last dimension, as an `i64`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Categorical {
    /// The logarithms of the probabilities.
    pub logits: Tensor,
}

impl Categorical {
    /// From weights, which need not sum to one.
    #[track_caller]
    pub fn new(probs: &Tensor) -> Categorical {
        let _op = enter("Categorical::new");
        Categorical::from_logits(&log_of(probs))
    }

    /// From the logarithms of such weights. Minus infinity rules a class out.
    #[track_caller]
    pub fn from_logits(logits: &Tensor) -> Categorical {
        let _op = enter("Categorical::from_logits");
        require!(logits.shape().last().is_some_and(|&classes| classes > 0), "{:?} has no classes", logits.shape());
        Categorical { logits: logits.log_softmax(-1) }
    }
}

impl Distribution for Categorical {
    fn sample(&self, shape: &[usize]) -> Tensor {
        let logits = for_draws(&self.logits.detach().widened(), shape);
        (&logits - logits.exponential_like().log()).argmax_dim(-1)
    }

    /// A value that is no class is a bad index.
    fn log_prob(&self, value: &Tensor) -> Tensor {
        let (_op, [batch, _]) = (enter("log_prob"), Tensor::alike(self.logits.select(-1, 0), value));
        let logits = self.logits.expand([batch.shape(), &[self.logits.size(-1)]].concat());
        logits.gather(-1, &value.expand(batch.shape()).unsqueeze(-1)).squeeze(-1)
    }

    fn entropy(&self) -> Tensor {
        weighted(&self.logits.exp(), -&self.logits).sum_dim(-1)
    }

    fn kl_divergence(&self, other: &Categorical) -> Tensor {
        weighted(&self.logits.exp(), &self.logits - &other.logits).sum_dim(-1)
    }
}

/// The number of events that come at some rate, as a float.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Poisson {
    /// The mean.
    pub rate: Tensor,
}

impl Poisson {
    /// From its mean.
    #[track_caller]
    pub fn new(rate: impl Operand) -> Poisson {
        let (_op, [rate, _]) = (enter("Poisson::new"), Tensor::alike(rate, 0));
        Poisson { rate }
    }
}

impl Distribution for Poisson {
    fn sample(&self, shape: &[usize]) -> Tensor {
        let _op = enter("Poisson::sample");
        host::poisson(&for_draws(&self.rate, shape))
    }

    fn log_prob(&self, value: &Tensor) -> Tensor {
        let value = value.to_dtype(self.rate.dtype());
        impossible_where(value.lt(0), weighted(&value, log_of(&self.rate)) - &self.rate - (&value + 1.0).lgamma())
    }

    fn entropy(&self) -> Tensor {
        let (rate, counts) = (self.rate.widened(), Tensor::positions(SUMMED_COUNTS, self.rate.device()));
        let logs = Poisson { rate: rate.clamp_max(SUMMED_RATE).unsqueeze(-1) }.log_prob(&counts);
        // The rounding that the logarithms share would otherwise grow with the rate.
        let summed = Categorical::from_logits(&logs).entropy();
        let inverse = rate.clamp_min(SUMMED_RATE).reciprocal();
        let series = (TAU * E / &inverse).log() * 0.5
            - ((&inverse * (19.0 / 360.0) + 1.0 / 24.0) * &inverse + 1.0 / 12.0) * &inverse;
        rate.lt(SUMMED_RATE).if_else(summed, series).to_dtype(self.rate.dtype())
    }

    fn kl_divergence(&self, other: &Poisson) -> Tensor {
        weighted(&self.rate, log_of(&self.rate) - log_of(&other.rate)) - &self.rate + &other.rate
    }
}
