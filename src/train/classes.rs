//! The forms that a classifier's outputs and targets take.

use crate::{DType, Tensor, origin::require};

/// Whether there is one logit for each target: a yes or a no.
pub(super) fn is_binary(logits: &Tensor, targets: &Tensor) -> bool {
    match logits.shape() {
        [batch, 1, rest @ ..] => logits.shape() == targets.shape() || targets.shape() == [&[*batch], rest].concat(),
        shape => shape.len() == 1 && shape == targets.shape(),
    }
}

/// The class of each target, for logits of `[batch, classes, ..]`, and whether the targets are probabilities.
#[track_caller]
pub(super) fn labels(logits: &Tensor, targets: &Tensor) -> (Tensor, bool) {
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
    (targets, is_soft)
}

/// `[targets, classes]` logits and `[targets]` labels, from any of the forms that [`accuracy`](super::accuracy) takes.
#[track_caller]
pub(super) fn predictions(logits: &Tensor, targets: &Tensor) -> (Tensor, Tensor) {
    if is_binary(logits, targets) {
        let (yes, targets) = (logits.widened().flatten(0, -1), targets.flatten(0, -1));
        let labels = if targets.dtype().is_float() { targets.gt(0.5) } else { targets };
        return (Tensor::stack(&[&Tensor::zeros_like(&yes), &yes], 1), labels.to_dtype(DType::I64));
    }
    let (labels, _) = labels(logits, targets);
    (logits.widened().movedim(1, -1).flatten(0, -2), labels.to_dtype(DType::I64).flatten(0, -1))
}
