//! Metrics. A batch's score is a tensor, so taking one does not wait for the device.

use super::{
    classes::{is_binary, labels, predictions},
    tally::{Average, Statistic},
};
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
/// is above one half. An integer other than 0 and 1 is left out.
#[track_caller]
pub fn accuracy(logits: &Tensor, targets: &Tensor) -> Tensor {
    let _op = enter("accuracy");
    if is_binary(logits, targets) {
        let (logits, labels) = predictions(logits, targets);
        return top_k_accuracy(&logits, &labels, 1);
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
    let (targets, is_soft) = labels(&logits, targets);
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

/// A named score of a whole set, for a [`Trainer`](crate::Trainer) or a [`Meter`](crate::Meter).
///
/// Those of classes take outputs and targets as [`accuracy`] does, and leave out each label that is no class.
pub struct Metric {
    pub(super) name: String,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    /// A function of the mean of the batches' scores.
    Mean(Box<Score>, fn(f64) -> f64),
    Tallied(Statistic),
}

impl Metric {
    /// `score` takes a batch's outputs and targets. The mean of what it gives is the batch's score.
    pub fn new(name: &str, score: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'static) -> Metric {
        Metric { name: name.to_owned(), kind: Kind::Mean(Box::new(score), |mean| mean) }
    }

    /// The same under another name.
    #[must_use]
    pub fn named(self, name: &str) -> Metric {
        Metric { name: name.to_owned(), ..self }
    }

    fn tallied(name: &str, statistic: Statistic) -> Metric {
        Metric { name: name.to_owned(), kind: Kind::Tallied(statistic) }
    }

    /// `precision`: the share of a class's predictions that are right, or zero if there are none.
    pub fn precision(average: Average) -> Metric {
        Metric::tallied("precision", Statistic::Precision(average))
    }

    /// `recall`: the share of a class's labels that are found.
    pub fn recall(average: Average) -> Metric {
        Metric::tallied("recall", Statistic::Recall(average))
    }

    /// `f1`: the harmonic mean of those two.
    pub fn f1(average: Average) -> Metric {
        Metric::tallied("f1", Statistic::F1(average))
    }

    /// `auroc`: the exact area under the ROC curve. Of over two classes it is the mean, over those that occur, of each one's
    /// probability against the rest. It keeps every score on the host.
    pub fn auroc() -> Metric {
        Metric::tallied("auroc", Statistic::Auroc)
    }

    /// `r2`: the share of the targets' variance that the outputs explain. Of several outputs it is the mean.
    pub fn r2() -> Metric {
        Metric::tallied("r2", Statistic::R2)
    }

    /// `perplexity`: the exponential of the mean [`cross_entropy`](crate::cross_entropy) of all labels but -100.
    pub fn perplexity() -> Metric {
        let score = |logits: &Tensor, targets: &Tensor| crate::cross_entropy(&logits.widened(), targets);
        Metric { name: "perplexity".to_owned(), kind: Kind::Mean(Box::new(score), f64::exp) }
    }

    /// Among others, in the order of their names.
    #[track_caller]
    pub(super) fn insert_into(self, metrics: &mut Vec<Metric>) {
        let _op = enter("metric");
        let is_taken = self.name == "loss" || metrics.iter().any(|known| known.name == self.name);
        require!(!is_taken, "the name {:?} is taken", self.name);
        metrics.insert(metrics.partition_point(|known| known.name < self.name), self);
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
