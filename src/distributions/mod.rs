//! Probability distributions, with PyTorch's names and shapes. Their draws follow [`manual_seed`](crate::manual_seed).
//!
//! Parameters broadcast to a batch of distributions, and a number takes the dtype and device of the tensor beside it. They are
//! not checked, as that would wait for the device: an impossible one gives NaN. [`Gamma`], [`Beta`], [`Dirichlet`] and
//! [`Poisson`] draw on the host, so their draws do wait, and panic on one.
//!
//! ```
//! use oxyfuse::{distributions::*, prelude::*};
//!
//! let (mean, std) = (Tensor::zeros([8]).with_grad(), Tensor::ones([8]).with_grad());
//! let posterior = Normal::new(&mean, &std);
//! let z = posterior.rsample(&[32]);
//! (z.square().mean() + kl_divergence(&posterior, &Normal::new(0.0, 1.0)).sum()).backward();
//! assert_eq!(z.shape(), [32, 8]);
//! ```

mod discrete;
mod gamma;
mod host;
mod normal;

pub use discrete::{Bernoulli, Categorical, Poisson};
pub use gamma::{Beta, Dirichlet, Gamma};
pub use normal::{MultivariateNormal, Normal, Uniform};

use crate::{Tensor, origin::enter};

/// A batch of distributions.
pub trait Distribution {
    /// Draws without a gradient, in this shape followed by the batch's and then by that of one draw.
    #[track_caller]
    fn sample(&self, shape: &[usize]) -> Tensor;

    /// The logarithm of the density or the probability of each value. Outside the support it is minus infinity.
    #[track_caller]
    fn log_prob(&self, value: &Tensor) -> Tensor;

    /// In nats.
    #[track_caller]
    fn entropy(&self) -> Tensor;

    /// The Kullback–Leibler divergence of this one from `other`.
    #[track_caller]
    fn kl_divergence(&self, other: &Self) -> Tensor
    where
        Self: Sized;
}

/// A distribution whose draws have a gradient by its parameters.
pub trait Reparameterized: Distribution {
    /// As [`sample`](Distribution::sample), with that gradient.
    #[track_caller]
    fn rsample(&self, shape: &[usize]) -> Tensor;
}

/// `KL(p ‖ q)`, for each pair of their batches.
#[track_caller]
pub fn kl_divergence<D: Distribution>(p: &D, q: &D) -> Tensor {
    let _op = enter("kl_divergence");
    p.kl_divergence(q)
}

/// The parameter, once for each draw.
#[track_caller]
fn for_draws(parameter: &Tensor, shape: &[usize]) -> Tensor {
    parameter.expand([shape, parameter.shape()].concat())
}

#[track_caller]
fn impossible_where(is_outside: Tensor, log_prob: Tensor) -> Tensor {
    is_outside.if_else(f64::NEG_INFINITY, log_prob)
}
