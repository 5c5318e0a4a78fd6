//! Losses for classes of very unequal frequency.

use super::{BceWithLogitsLoss, NllLoss, Reduction, computable, likelihood::require_same_shape};
use crate::{
    origin::require,
    tensor::{Tensor, arguments::lit},
};

loss! {
    /// The mean of `-(1 - p)^γ · log(p)`, where `p` is the target class's softmax probability (Lin and others, 2017).
    ///
    /// The logits and the integer targets are those of [`cross_entropy`](crate::cross_entropy), which a `gamma` of zero
    /// gives.
    focal_loss(logits, targets), FocalLoss {
        /// How much less the easy samples count.
        gamma: f64 = 2.0;
        /// The target that counts for nothing.
        ignore_index: i64 = -100;
        [
            /// A factor for each class, the paper's α. The mean divides by the sum of the targets' factors.
            weight;
        ]
    }
}

impl FocalLoss {
    #[track_caller]
    fn compute(&self, logits: &Tensor, targets: &Tensor) -> Tensor {
        require!(self.gamma >= 0.0, "gamma must not be negative, and it is {}", self.gamma);
        let ([logits], dtype) = computable([logits]);
        let log_p = logits.log_softmax(usize::from(logits.ndim() > 1));
        let picker = NllLoss::new().ignore_index(self.ignore_index).reduction(self.reduction);
        let picker = self.weight.iter().fold(picker, NllLoss::weight);
        // A masked class would give its row a gradient of `0 · -inf`, so it counts only where it is the target.
        let is_masked = log_p.eq(f64::NEG_INFINITY);
        let finite = log_p.masked_fill(&is_masked, lit(-1.0));
        let each = is_masked.if_else(&log_p, finite.expm1().abs_pow(self.gamma) * finite);
        picker.forward(&each, targets).to_dtype(dtype)
    }
}

loss! {
    /// [`focal_loss`] for targets of zero or one in the logits' shape, as in torchvision but with the mean by default.
    sigmoid_focal_loss(logits, target), SigmoidFocalLoss {
        /// The factor on the positive targets; the others get `1 - alpha`. A negative one turns both off.
        alpha: f64 = 0.25;
        /// How much less the easy samples count.
        gamma: f64 = 2.0;
    }
}

impl SigmoidFocalLoss {
    #[track_caller]
    fn compute(&self, logits: &Tensor, target: &Tensor) -> Tensor {
        require!(self.gamma >= 0.0, "gamma must not be negative, and it is {}", self.gamma);
        require!(self.alpha <= 1.0, "alpha must be at most one, and it is {}", self.alpha);
        let ([x, t], dtype) = computable([logits, target]);
        let plain = BceWithLogitsLoss::new().reduction(Reduction::None).forward(&x, &t);
        let mut losses = plain * (&t * x.neg().sigmoid() + t.complement() * x.sigmoid()).abs_pow(self.gamma);
        if self.alpha >= 0.0 {
            losses *= &t * self.alpha + t.complement() * (1.0 - self.alpha);
        }
        self.reduction.apply(losses, dtype)
    }
}

loss! {
    /// The mean over samples of `1 - (2 · Σ x·t + smooth) / (Σ x + Σ t + smooth)`.
    ///
    /// The probabilities `x` and the targets `t` are `[batch, ..]`. A vector is one sample.
    dice_loss(input, target), DiceLoss {
        /// What keeps the ratio defined when both are empty.
        smooth: f64 = 1.0;
    }
}

impl DiceLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        require_same_shape(input, target);
        let ([x, t], dtype) = computable([input, target]);
        let sum = |x: Tensor| if x.ndim() < 2 { x.sum() } else { x.flatten(1, -1).sum_dim(1) };
        let overlap = (sum(&x * &t) * lit(2.0) + self.smooth) / (sum(x + t) + self.smooth);
        self.reduction.apply(overlap.complement(), dtype)
    }
}
