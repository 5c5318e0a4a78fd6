//! A loss over all the alignments of a sequence with its labels.

use super::Reduction;
use crate::{
    dtype::DType,
    origin::{fail, require},
    tensor::{ScanOptions, Tensor, arguments::lit, real_times, scan},
};

loss! {
    /// Connectionist temporal classification (Graves and others, 2006), of log-probabilities `[time, batch, classes]`.
    ///
    /// `targets` is `[batch, labels]`, with any padding, and both lengths are `[batch]` integers. The mean first divides each
    /// sample's loss by its number of labels.
    ctc_loss(log_probs, targets, input_lengths, target_lengths), CtcLoss {
        /// The class that stands for no label.
        blank: usize = 0;
        /// Whether a sample that is too short for its labels counts as zero, and not as infinity.
        zero_infinity: bool = false;
    }
}

impl CtcLoss {
    #[track_caller]
    fn compute(&self, log_probs: &Tensor, targets: &Tensor, input_lengths: &Tensor, target_lengths: &Tensor) -> Tensor {
        let (&[times, batch, classes], &[samples, labels]) = (log_probs.shape(), targets.shape()) else {
            fail!(
                "{:?} and {:?} must be [time, batch, classes] and [batch, labels]",
                log_probs.shape(),
                targets.shape()
            )
        };
        let lengths = [input_lengths.shape(), target_lengths.shape()];
        require!(
            samples == batch && lengths == [[batch]; 2],
            "the targets and the lengths {lengths:?} must have a batch of {batch}"
        );
        require!(self.blank < classes, "the blank {} is not among the {classes} classes", self.blank);
        require!(targets.dtype().is_integer(), "the targets must be integers, not {}", targets.dtype());
        log_probs.require_float();

        // A state for each label, with blanks between and around them.
        let (states, never) = (2 * labels + 1, || lit(f64::NEG_INFINITY));
        let own = real_times(target_lengths, labels).t().if_else(targets.to_dtype(DType::I64), self.blank);
        let blanks = Tensor::full_like(&own, self.blank);
        let places = Tensor::positions(states, log_probs.device());
        let spelled = Tensor::stack(&[blanks, own], 2).flatten(1, 2).shifted(1, 0, states);
        let spelled = spelled.masked_fill(&places.eq(states - 1), self.blank);
        let may_skip = spelled.ne(spelled.shifted(1, -2, states)).both(&places.ge(2));
        let emitted = log_probs.widened().gather(2, &spelled.broadcast(&[times, batch, states]));

        let start = Tensor::zeros_like(&spelled).to_dtype(emitted.dtype()).masked_fill(&places.gt(0), never());
        let may_step = places.ge(1);
        let ([last], []) =
            scan([start], [&emitted], ScanOptions::new().lengths(input_lengths), |[paths], [emitted]| {
                let [stepped, skipped] = [(-1, &may_step), (-2, &may_skip)]
                    .map(|(by, may)| may.if_else(paths.shifted(1, by, states), never()));
                ([paths.logaddexp(stepped).logaddexp(skipped) + emitted], [])
            });
        let counts = target_lengths.to_dtype(DType::I64).unsqueeze(1);
        let [blank, label] = [&counts * 2, (&counts * 2 - 1).maximum(0)].map(|state| last.gather(1, &state));
        let mut losses = -blank.logaddexp(counts.gt(0).if_else(label, never()));
        if self.zero_infinity {
            losses = losses.zero_where(&losses.isinf());
        }
        if self.reduction == Reduction::Mean {
            losses /= counts.maximum(1);
        }
        self.reduction.apply(losses.squeeze(1), log_probs.autocast_up_dtype())
    }
}
