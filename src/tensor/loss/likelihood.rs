//! Losses that compare a target with a distribution: Bernoulli, Gaussian, Poisson, or one that is listed.

use super::{Reduction, computable};
use crate::{
    layout,
    origin::require,
    tensor::{Tensor, arguments::lit, no_grad},
};
use std::f64::consts::TAU;

loss! {
    /// The mean of `-t · log(x) - (1 - t) · log(1 - x)`, for probabilities and targets of one shape.
    ///
    /// Each logarithm is at least -100. An input outside `[0, 1]` gives NaN.
    binary_cross_entropy(input, target), BceLoss {
        [
            /// A factor on each element's loss. It broadcasts to the input.
            weight;
        ]
    }
}

impl BceLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        require_same_shape(input, target);
        let ([x, t], dtype) = computable([input, target]);
        let logs = |x: &Tensor| [x.log(), x.neg().log1p()].map(|log| log.clamp_min(lit(-100.0)));
        let [yes, no] = logs(&x.detach());
        let losses = no_grad(|| -(&t * yes + t.complement() * no))
            .recorder()
            .wrt(&x, [&x, &t], |g, [x, t]| g * (x - t) / (x * x.complement()).clamp_min(lit(1e-12)))
            .wrt(&t, [&x], move |g, [x]| {
                let [yes, no] = logs(x);
                g * (no - yes)
            })
            .done();
        self.reduction.apply(weighted(losses, self.weight.as_ref(), "weight"), dtype)
    }
}

loss! {
    /// [`binary_cross_entropy`] of `sigmoid(logits)`, which stays accurate however large they are.
    binary_cross_entropy_with_logits(logits, target), BceWithLogitsLoss {
        [
            /// A factor on each element's loss. It broadcasts to the logits.
            weight;
            /// A factor on the loss of the positive targets. It broadcasts to the logits.
            pos_weight;
        ]
    }
}

impl BceWithLogitsLoss {
    #[track_caller]
    fn compute(&self, logits: &Tensor, target: &Tensor) -> Tensor {
        require_same_shape(logits, target);
        let ([x, t], dtype) = computable([logits, target]);
        let positive = weighted(&t * x.neg().log1p_exp(), self.pos_weight.as_ref(), "pos_weight");
        let losses = positive + t.complement() * x.log1p_exp();
        self.reduction.apply(weighted(losses, self.weight.as_ref(), "weight"), dtype)
    }
}

#[track_caller]
pub(super) fn require_same_shape(input: &Tensor, target: &Tensor) {
    require!(
        input.shape() == target.shape(),
        "the input is {:?} but the target is {:?}. Reshape one to match",
        input.shape(),
        target.shape()
    );
}

#[track_caller]
fn weighted(losses: Tensor, weight: Option<&Tensor>, name: &str) -> Tensor {
    let Some(weight) = weight else { return losses };
    require!(
        layout::stretches_to(weight.shape(), losses.shape()),
        "the {name} {:?} does not broadcast to the input's {:?}",
        weight.shape(),
        losses.shape()
    );
    weight.to_dtype(losses.dtype()) * losses
}

loss! {
    /// The mean of `t · (log(t) - x)`, for log-probabilities `x` and target probabilities `t`.
    ///
    /// As in PyTorch, that is over all elements: the Kullback–Leibler divergence needs [`Reduction::BatchMean`].
    kl_div(input, target), KlDivLoss {
        /// Whether the target holds log-probabilities too.
        log_target: bool = false;
    }
}

impl KlDivLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        let ([x, t], dtype) = computable([input, target]);
        let (t, log_t) = match self.log_target {
            true => (t.exp(), t),
            false => (t.clone(), t.masked_fill(&t.eq(lit(0.0)), lit(1.0)).log()),
        };
        self.reduction.apply(t * (log_t - x), dtype)
    }
}

loss! {
    /// The mean of `(log(var) + (input - target)² / var) / 2`. A negative variance gives NaN.
    ///
    /// The variance has the input's shape, that shape without its last dimension, or one that broadcasts to it.
    gaussian_nll_loss(input, target, var), GaussianNllLoss {
        /// Whether the constant `log(2π) / 2` is added.
        full: bool = false;
        /// The least variance. One that is raised to this still gets its gradient.
        eps: f64 = 1e-6;
    }
}

impl GaussianNllLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor, var: &Tensor) -> Tensor {
        let lacks_last = input.shape().split_last().is_some_and(|(_, leading)| leading == var.shape());
        require!(
            lacks_last
                || var.ndim() == 0
                || (var.ndim() == input.ndim() && layout::stretches_to(var.shape(), input.shape())),
            "the variance is {:?}. It must have the input's shape {:?}, with any sizes as one, or without the last",
            var.shape(),
            input.shape()
        );
        let var = if lacks_last { var.unsqueeze(-1) } else { var.clone() };
        let ([x, t, var], dtype) = computable([input, target, &var]);
        let raised = no_grad(|| var.lt(lit(0.0)).if_else(&var, var.clamp_min(self.eps)));
        let var = raised.recorder().through(&var).done();
        let losses = (var.log() + (x - t).square() / var) * lit(0.5);
        self.reduction.apply(if self.full { losses + lit(0.5 * TAU.ln()) } else { losses }, dtype)
    }
}

loss! {
    /// The mean of `eˣ - t · x`, for the logarithms `x` of Poisson rates and target counts `t`.
    poisson_nll_loss(input, target), PoissonNllLoss {
        /// Whether the input holds the logarithms of the rates, and not the rates.
        log_input: bool = true;
        /// Whether Stirling's approximation of `log(t!)` is added.
        full: bool = false;
        /// What is added to a rate before its logarithm is taken.
        eps: f64 = 1e-8;
    }
}

impl PoissonNllLoss {
    #[track_caller]
    fn compute(&self, input: &Tensor, target: &Tensor) -> Tensor {
        let ([x, t], dtype) = computable([input, target]);
        let mut losses = if self.log_input { x.exp() - &t * x } else { &x - &t * (&x + self.eps).log() };
        if self.full {
            let count = t.clamp_min(lit(1.0));
            let stirling = &count * count.log() - &count + (count * lit(TAU)).log() * lit(0.5);
            losses += stirling.zero_where(&t.le(lit(1.0)));
        }
        self.reduction.apply(losses, dtype)
    }
}
