//! Scores of a batch. They are tensors, so taking one does not wait for the device.

use crate::{
    DType, Tensor,
    graph::Value,
    origin::{enter, require},
    tensor::Count,
};
use std::fmt;

/// The share of samples whose greatest logit is their target's: [`top_k_accuracy`] with a `k` of one.
///
/// One logit for each sample, `[batch]` or `[batch, 1, ..]`, is a yes or no: it must be positive exactly where the target
/// is above one half.
#[track_caller]
pub fn accuracy(logits: &Tensor, targets: &Tensor) -> Tensor {
    let _op = enter("accuracy");
    let is_binary = match logits.shape() {
        [batch, 1, rest @ ..] => logits.shape() == targets.shape() || targets.shape() == [&[*batch], rest].concat(),
        shape => shape.len() == 1 && shape == targets.shape(),
    };
    if is_binary {
        return logits.gt(0.0).eq(targets.reshape(logits.shape()).gt(0.5)).to_dtype(DType::F32).mean();
    }
    top_k_accuracy(logits, targets, 1)
}

/// The share of samples whose target is among their `k` greatest logits, in `f32`. Of equal logits the first is greater.
///
/// The logits are `[batch, classes, ..]`. The targets are integers in that shape without the classes, or else
/// probabilities in the logits' shape. An integer that is no class, such as -100 or 255 among 20 classes, is left out.
#[track_caller]
pub fn top_k_accuracy(logits: &Tensor, targets: &Tensor, k: usize) -> Tensor {
    let (_op, logits) = (enter("top_k_accuracy"), logits.detach());
    require!(k > 0, "k must be at least one");
    require!(logits.ndim() > 1, "the logits are {:?}, not [batch, classes, ..]", logits.shape());
    let is_soft = targets.shape() == logits.shape() && targets.dtype().is_float();
    let targets = if is_soft { targets.argmax_dim(1) } else { targets.clone() };
    let expected = [&logits.shape()[..1], &logits.shape()[2..]].concat();
    require!(
        targets.shape() == expected && targets.dtype().is_integer(),
        "logits of {:?} need integer targets of {expected:?}, not {}{:?}",
        logits.shape(),
        targets.dtype(),
        targets.shape()
    );
    let is_whole = is_soft || targets.is_known_below(logits.size(1));
    let targets = targets.to_dtype(DType::I64).unsqueeze(1);
    let classes = Tensor::new(Value::positions(logits.size(1), 1, logits.ndim(), logits.device()));
    let is_target = classes.eq(&targets);
    let own = is_target.if_else(&logits, f64::NEG_INFINITY).max_keepdim(1);
    // Anything counts as ahead of a NaN, and a NaN as ahead of anything.
    let is_behind = classes.lt(&targets).if_else(logits.lt(&own), logits.le(&own));
    let ahead = is_behind.logical_not().to_dtype(DType::F32).sum_keepdim(1);
    let count = |hits: Tensor| hits.to_dtype(DType::F32).sum();
    let counted = count(targets.ge(0).logical_and(targets.lt(logits.size(1))));
    Count::note(|| if is_whole { Count::Known(targets.numel()) } else { Count::Unknown(counted.clone()) });
    count(ahead.lt(k).logical_and(is_target.any_keepdim(1))) / counted.maximum(1.0)
}

type Score = dyn Fn(&Tensor, &Tensor) -> Tensor + Send + Sync;

/// A named score for a [`Trainer`](crate::Trainer) to average over each epoch.
pub struct Metric {
    pub(super) name: String,
    pub(super) score: Box<Score>,
}

impl Metric {
    /// `score` takes a batch's outputs and targets. The mean of what it gives is the batch's score.
    pub fn new(name: &str, score: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'static) -> Metric {
        Metric { name: name.to_owned(), score: Box::new(score) }
    }

    /// [`accuracy`], named `accuracy`.
    pub fn accuracy() -> Metric {
        Metric::new("accuracy", accuracy)
    }

    /// [`top_k_accuracy`], named `top_5` for a `k` of five.
    pub fn top_k(k: usize) -> Metric {
        Metric::new(&format!("top_{k}"), move |logits, targets| top_k_accuracy(logits, targets, k))
    }
}

impl fmt::Debug for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Metric").field(&self.name).finish()
    }
}
