//! Losses that measure a distance. One operand may broadcast to the other.

use super::{Reduction, computable};
use crate::{
    origin::require,
    tensor::{Tensor, arguments::lit},
};

loss! {
    /// The mean squared difference.
    mse_loss(input, target), MseLoss {}
}

impl MseLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        let ([input, target], dtype) = computable([input, target]);
        self.reduction.apply((input - target).square(), dtype)
    }
}

loss! {
    /// The mean absolute difference.
    l1_loss(input, target), L1Loss {}
}

impl L1Loss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        let ([input, target], dtype) = computable([input, target]);
        self.reduction.apply((input - target).abs(), dtype)
    }
}

loss! {
    /// The mean of `|input - target|ᵖ`.
    power_error_loss(input, target), PowerErrorLoss {
        /// The power.
        p: f64 = 2.0;
    }
}

impl PowerErrorLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        require!(self.p > 0.0, "the power must be positive, not {}", self.p);
        let ([input, target], dtype) = computable([input, target]);
        self.reduction.apply(input.power_error(target, self.p), dtype)
    }
}

loss! {
    /// The mean of `d² / 2` for a difference within `delta`, and of `delta · (|d| - delta / 2)` beyond.
    huber_loss(input, target), HuberLoss {
        /// Where the square turns into a line.
        delta: f64 = 1.0;
    }
}

impl HuberLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        require!(self.delta > 0.0, "delta must be positive, not {}", self.delta);
        let ([input, target], dtype) = computable([input, target]);
        self.reduction.apply(huber(input - target, self.delta), dtype)
    }
}

loss! {
    /// The mean of `d² / (2 · beta)` for a difference within `beta`, and of `|d| - beta / 2` beyond.
    smooth_l1_loss(input, target), SmoothL1Loss {
        /// Where the square turns into a line. Zero gives [`l1_loss`].
        beta: f64 = 1.0;
    }
}

impl SmoothL1Loss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        require!(self.beta >= 0.0, "beta must not be negative, and it is {}", self.beta);
        let ([input, target], dtype) = computable([input, target]);
        let losses =
            if self.beta == 0.0 { (input - target).abs() } else { huber(input - target, self.beta) / self.beta };
        self.reduction.apply(losses, dtype)
    }
}

#[track_caller]
fn huber(difference: Tensor, delta: f64) -> Tensor {
    let slope = difference.clamp(-delta, delta);
    &slope * (difference - &slope * lit(0.5))
}

loss! {
    /// The mean of `max(d(anchor, positive) - d(anchor, negative) + margin, 0)`, with distances along the last dimension.
    triplet_margin_loss(anchor, positive, negative), TripletMarginLoss {
        /// How much further the negative should be than the positive.
        margin: f64 = 1.0;
        /// The order of the norm that measures distance.
        p: f64 = 2.0;
        /// What is added to each difference before its norm is taken.
        eps: f64 = 1e-6;
        /// Whether the negative's distance is from the positive when that is less.
        swap: bool = false;
    }
}

impl TripletMarginLoss {
    #[track_caller]
    fn compute(&self, anchor: &Tensor, positive: &Tensor, negative: &Tensor) -> Tensor {
        require!(self.margin > 0.0, "the margin must be positive, not {}", self.margin);
        require!(
            anchor.ndim() == positive.ndim() && anchor.ndim() == negative.ndim(),
            "the anchor {:?}, the positive {:?} and the negative {:?} must have as many dimensions as each other",
            anchor.shape(),
            positive.shape(),
            negative.shape()
        );
        let ([anchor, positive, negative], dtype) = computable([anchor, positive, negative]);
        let (near, mut far) = (self.distance(&anchor, &positive), self.distance(&anchor, &negative));
        if self.swap {
            far = far.minimum(self.distance(&positive, &negative));
        }
        self.reduction.apply((near - far + self.margin).clamp_min(lit(0.0)), dtype)
    }

    #[track_caller]
    fn distance(&self, a: &Tensor, b: &Tensor) -> Tensor {
        (a - b + self.eps).vector_norm_dim(self.p, -1)
    }
}
