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
        let counts = target_lengths.to_dtype(DType::I64).unsqueeze(1);

        // Each time step is a launch. So the second half runs backwards beside the first, as further samples, and they meet.
        let (half, is_real) = (times.div_ceil(2), real_times(input_lengths, times).unsqueeze(2));
        let is_late = is_real.both(&Tensor::positions(times, log_probs.device()).ge(half).view(&[times, 1, 1]));
        let is_real = Tensor::cat(&[is_real.narrow(0, 0, half), is_late.narrow(0, times - half, half).flip(0)], 1);
        let emit = |start: usize, spelled: &Tensor| {
            log_probs.narrow(0, start, half).widened().gather(2, &spelled.broadcast(&[half, batch, states]))
        };
        let emitted = Tensor::cat(&[emit(0, &spelled), emit(times - half, &spelled.flip(1)).flip(0)], 1);
        let spelled = Tensor::cat(&[&spelled, &spelled.flip(1)], 0);
        let (may_step, may_skip) = (places.ge(1), spelled.ne(spelled.shifted(1, -2, states)).both(&places.ge(2)));
        let moved = |paths: &Tensor| {
            let [stepped, skipped] =
                [(-1, &may_step), (-2, &may_skip)].map(|(by, may)| may.if_else(paths.shifted(1, by, states), never()));
            paths.logaddexp(stepped).logaddexp(skipped)
        };
        let first = Tensor::cat(&[Tensor::zeros_like(&counts), &counts * -2 + 2 * labels], 0);
        let start = Tensor::zeros_like(&spelled).to_dtype(emitted.dtype()).masked_fill(&places.ne(first), never());
        let ([paths], []) = scan([start], [&emitted, &is_real], ScanOptions::new(), |[paths], [emitted, is_real]| {
            ([is_real.if_else(moved(&paths) + emitted, paths)], [])
        });
        let met = moved(&paths).narrow(0, 0, batch) + paths.narrow(0, batch, batch).flip(1);
        // With no path at all, the sum's gradient would be NaN.
        let is_impossible = met.eq(never()).all_keepdim(1);
        let total = met.zero_where(&is_impossible).logsumexp_keepdim(1);
        let mut losses = -total.masked_fill(&is_impossible, never());
        if self.zero_infinity {
            losses = losses.zero_where(&losses.isinf());
        }
        if self.reduction == Reduction::Mean {
            losses /= counts.maximum(1);
        }
        self.reduction.apply(losses.squeeze(1), log_probs.autocast_up_dtype())
    }
}
