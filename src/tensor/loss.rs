//! Losses.

use super::{Tensor, arguments::lit, promote::common_shape};
use crate::{
    DType,
    origin::{enter, fail, require},
};

/// PyTorch's default `ignore_index`.
const IGNORED: i64 = -100;

/// The mean negative log-probability of each target class.
///
/// The logits are `[classes]`, `[batch, classes]` or `[batch, classes, ..]`, and the targets have the same shape without
/// the classes. Targets of -100 are ignored.
#[track_caller]
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    let _op = enter("cross_entropy");
    logits.require_float();
    logits.require_same_device(targets);
    require!(logits.ndim() > 0, "the logits have no dimension of classes");
    let dim = usize::from(logits.ndim() > 1);
    let (classes, expected) = (logits.shape()[dim], [&logits.shape()[..dim], &logits.shape()[dim + 1..]].concat());
    require!(
        targets.shape() == expected,
        "logits of {:?} have their classes in dimension {dim}, so the targets must be {expected:?}, not {:?}",
        logits.shape(),
        targets.shape()
    );
    require!(
        targets.dtype().is_integer(),
        "the targets must be integers, not {}. Use `.to_dtype(DType::I64)`",
        targets.dtype()
    );
    let extremes = targets.value.known_range().into_iter().flat_map(|(least, most)| [least, most]);
    if let Some(bad) = { extremes }.find(|&target| target != IGNORED && !(0..classes as i64).contains(&target)) {
        fail!("target {bad} is out of range for {classes} classes");
    }

    let targets = targets.to_dtype(DType::I64).unsqueeze(dim);
    let counted = targets.ne(targets.adopt(lit(IGNORED as f64), DType::I64));
    let picked = logits.widened().log_softmax(dim).gather(dim, &targets.only_where(&counted));
    (-picked.only_where(&counted).sum() / counted.sum()).to_dtype(logits.autocast_up_dtype())
}

/// The mean squared difference.
#[track_caller]
pub fn mse_loss(input: &Tensor, target: &Tensor) -> Tensor {
    let _op = enter("mse_loss");
    input.require_float();
    common_shape(&[input, target]);
    (input.widened() - target.widened())
        .square()
        .mean()
        .to_dtype(input.autocast_up_dtype().promote(target.autocast_up_dtype()))
}
