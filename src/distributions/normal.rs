//! The distributions that shift and scale a fixed one.

use super::{Distribution, Reparameterized, for_draws, impossible_where};
use crate::{
    DType, Operand, Tensor, autocast,
    origin::{enter, require},
};
use std::f64::consts::TAU;

/// The normal distribution.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Normal {
    /// The mean.
    pub loc: Tensor,
    /// The standard deviation.
    pub scale: Tensor,
}

impl Normal {
    /// From its mean and standard deviation.
    #[track_caller]
    pub fn new(loc: impl Operand, scale: impl Operand) -> Normal {
        let (_op, [loc, scale]) = (enter("Normal::new"), Tensor::alike(loc, scale));
        Normal { loc, scale }
    }
}

impl Reparameterized for Normal {
    fn rsample(&self, shape: &[usize]) -> Tensor {
        Tensor::randn_like(&for_draws(&self.loc, shape)) * &self.scale + &self.loc
    }
}

impl Distribution for Normal {
    fn sample(&self, shape: &[usize]) -> Tensor {
        self.rsample(shape).detach()
    }

    fn log_prob(&self, value: &Tensor) -> Tensor {
        (((value - &self.loc) / &self.scale).square() + TAU.ln()) * -0.5 - self.scale.log()
    }

    fn entropy(&self) -> Tensor {
        self.scale.log() + (TAU.ln() + 1.0) / 2.0
    }

    fn kl_divergence(&self, other: &Normal) -> Tensor {
        let ratio = &self.scale / &other.scale;
        (ratio.square() + ((&self.loc - &other.loc) / &other.scale).square() - 1.0) * 0.5 - ratio.log()
    }
}

/// Equally likely from `low` up to but without `high`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Uniform {
    /// The least value.
    pub low: Tensor,
    /// The end of the range.
    pub high: Tensor,
}

impl Uniform {
    /// From the ends of its range.
    #[track_caller]
    pub fn new(low: impl Operand, high: impl Operand) -> Uniform {
        let (_op, [low, high]) = (enter("Uniform::new"), Tensor::alike(low, high));
        Uniform { low, high }
    }
}

impl Reparameterized for Uniform {
    fn rsample(&self, shape: &[usize]) -> Tensor {
        let draws = Tensor::rand_like(&for_draws(&self.low, shape)) * (&self.high - &self.low) + &self.low;
        // Rounding may reach the end, which has no density.
        draws.lt(&self.high).if_else(&draws, &self.low)
    }
}

impl Distribution for Uniform {
    fn sample(&self, shape: &[usize]) -> Tensor {
        self.rsample(shape).detach()
    }

    fn log_prob(&self, value: &Tensor) -> Tensor {
        impossible_where(value.lt(&self.low).logical_or(value.ge(&self.high)), -self.entropy())
    }

    fn entropy(&self) -> Tensor {
        (&self.high - &self.low).log()
    }

    fn kl_divergence(&self, other: &Uniform) -> Tensor {
        self.low
            .lt(&other.low)
            .logical_or(self.high.gt(&other.high))
            .if_else(f64::INFINITY, other.entropy() - self.entropy())
    }
}

/// The normal distribution of vectors. It solves linear systems, which wgpu cannot.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MultivariateNormal {
    /// The mean, as `[.., n]`.
    pub loc: Tensor,
    /// The Cholesky factor of the covariance, as `[.., n, n]`.
    pub scale_tril: Tensor,
}

impl MultivariateNormal {
    /// From its mean and its covariance matrix.
    #[track_caller]
    pub fn new(loc: &Tensor, covariance: &Tensor) -> MultivariateNormal {
        let _op = enter("MultivariateNormal::new");
        MultivariateNormal::from_scale_tril(loc, &covariance.cholesky())
    }

    /// From its mean and the lower triangle `L` of a covariance `L · Lᵀ`.
    #[track_caller]
    pub fn from_scale_tril(loc: &Tensor, scale_tril: &Tensor) -> MultivariateNormal {
        let (_op, shapes) = (enter("MultivariateNormal::from_scale_tril"), (loc.shape(), scale_tril.shape()));
        require!(
            matches!(shapes, ([.., n], [.., rows, columns]) if n == rows && n == columns),
            "{shapes:?} are not [.., n] and [.., n, n]"
        );
        let [loc, _] = Tensor::alike(loc, scale_tril.diagonal(0, -2, -1));
        MultivariateNormal { scale_tril: scale_tril.to_dtype(loc.dtype()).tril(0), loc }
    }

    #[track_caller]
    fn half_log_determinant(&self) -> Tensor {
        self.scale_tril.diagonal(0, -2, -1).log().sum_dim(-1)
    }

    /// The sum of the squares of these columns, once the covariance is taken out.
    #[track_caller]
    fn distance(&self, columns: &Tensor) -> Tensor {
        self.scale_tril.solve_triangular(columns, false).square().sum_dim((-2, -1))
    }

    fn size(&self) -> f64 {
        self.loc.size(-1) as f64
    }
}

impl Reparameterized for MultivariateNormal {
    fn rsample(&self, shape: &[usize]) -> Tensor {
        let noise = Tensor::randn_like(&for_draws(&self.loc, shape)).unsqueeze(-2);
        autocast(DType::F32, || noise.matmul(&self.scale_tril.t())).squeeze(-2) + &self.loc
    }
}

impl Distribution for MultivariateNormal {
    fn sample(&self, shape: &[usize]) -> Tensor {
        self.rsample(shape).detach()
    }

    fn log_prob(&self, value: &Tensor) -> Tensor {
        (self.distance(&(value - &self.loc).unsqueeze(-1)) + self.size() * TAU.ln()) * -0.5
            - self.half_log_determinant()
    }

    fn entropy(&self) -> Tensor {
        let entropy = self.half_log_determinant() + self.size() * (TAU.ln() + 1.0) / 2.0;
        entropy.expand(&self.loc.shape()[..self.loc.ndim() - 1])
    }

    fn kl_divergence(&self, other: &MultivariateNormal) -> Tensor {
        let distances = other.distance(&self.scale_tril) + other.distance(&(&self.loc - &other.loc).unsqueeze(-1));
        (distances - self.size()) * 0.5 + other.half_log_determinant() - self.half_log_determinant()
    }
}
