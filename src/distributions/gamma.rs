//! The gamma distribution, and those of its shares.

use super::{Distribution, Reparameterized, for_draws, host, impossible_where};
use crate::{
    DType, Operand, Tensor,
    origin::{enter, require},
};

/// The logarithms of draws with a rate of one. Those of a small concentration are themselves too small for any float.
#[track_caller]
fn log_draws(concentration: &Tensor, shape: &[usize]) -> Tensor {
    let concentration = for_draws(&concentration.widened(), shape);
    host::boosted_gamma(&concentration).log() - concentration.exponential_like() / &concentration
}

/// The least normal number, and the distance from one to the number below it.
fn margins(dtype: DType) -> [f64; 2] {
    match dtype {
        DType::F64 => [f64::MIN_POSITIVE, f64::EPSILON / 2.0],
        DType::F8E4M3 => [2f64.powi(-6), 2f64.powi(-4)],
        DType::F8E5M2 => [2f64.powi(-14), 2f64.powi(-3)],
        DType::F16 => [2f64.powi(-14), 2f64.powi(-11)],
        DType::BF16 => [f32::MIN_POSITIVE.into(), 2f64.powi(-8)],
        _ => [f32::MIN_POSITIVE.into(), 2f64.powi(-24)],
    }
}

/// The gamma distribution, with a mean of `concentration / rate`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gamma {
    /// Its shape, α.
    pub concentration: Tensor,
    /// One over its scale, β.
    pub rate: Tensor,
}

impl Gamma {
    /// From its shape and its rate.
    #[track_caller]
    pub fn new(concentration: impl Operand, rate: impl Operand) -> Gamma {
        let (_op, [concentration, rate]) = (enter("Gamma::new"), Tensor::alike(concentration, rate));
        Gamma { concentration, rate }
    }
}

impl Reparameterized for Gamma {
    fn rsample(&self, shape: &[usize]) -> Tensor {
        let (_op, dtype) = (enter("Gamma::rsample"), self.rate.dtype());
        (log_draws(&self.concentration, shape).exp() / &self.rate).clamp_min(margins(dtype)[0]).to_dtype(dtype)
    }
}

impl Distribution for Gamma {
    fn sample(&self, shape: &[usize]) -> Tensor {
        Gamma { concentration: self.concentration.detach(), rate: self.rate.detach() }.rsample(shape)
    }

    fn log_prob(&self, value: &Tensor) -> Tensor {
        let Gamma { concentration: a, rate } = self;
        impossible_where(value.lt(0), a * rate.log() + (a - 1.0).xlogy(value) - rate * value - a.lgamma())
    }

    fn entropy(&self) -> Tensor {
        let a = &self.concentration;
        a - self.rate.log() + a.lgamma() + (1.0 - a) * a.digamma()
    }

    fn kl_divergence(&self, other: &Gamma) -> Tensor {
        let (a, b, ratio) = (&self.concentration, &other.concentration, &other.rate / &self.rate);
        (a - b) * a.digamma() - a.lgamma() + b.lgamma() - b * ratio.log() + a * (ratio - 1.0)
    }
}

/// Shares along the last dimension, which sum to one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dirichlet {
    /// The mean is in proportion to it.
    pub concentration: Tensor,
}

impl Dirichlet {
    /// From a concentration for each share.
    #[track_caller]
    pub fn new(concentration: &Tensor) -> Dirichlet {
        let _op = enter("Dirichlet::new");
        require!(concentration.ndim() > 0, "a 0-d tensor has no shares");
        let [concentration, _] = Tensor::alike(concentration, 0);
        Dirichlet { concentration }
    }

    /// The logarithm of what the density is divided by.
    #[track_caller]
    fn log_beta(&self) -> Tensor {
        self.concentration.lgamma().sum_dim(-1) - self.concentration.sum_dim(-1).lgamma()
    }

    /// The mean of `Σ weights · log(share)`.
    #[track_caller]
    fn mean_of_logs(&self, weights: Tensor) -> Tensor {
        (weights * (self.concentration.digamma() - self.concentration.sum_keepdim(-1).digamma())).sum_dim(-1)
    }
}

impl Reparameterized for Dirichlet {
    fn rsample(&self, shape: &[usize]) -> Tensor {
        let (_op, dtype) = (enter("Dirichlet::rsample"), self.concentration.dtype());
        // At either end the density is zero or infinite.
        let [least, gap] = margins(dtype);
        log_draws(&self.concentration, shape).softmax(-1).clamp(least, 1.0 - gap).to_dtype(dtype)
    }
}

impl Distribution for Dirichlet {
    fn sample(&self, shape: &[usize]) -> Tensor {
        Dirichlet { concentration: self.concentration.detach() }.rsample(shape)
    }

    /// It does not check that the shares sum to one.
    fn log_prob(&self, value: &Tensor) -> Tensor {
        impossible_where(
            value.lt(0).any_dim(-1),
            (&self.concentration - 1.0).xlogy(value).sum_dim(-1) - self.log_beta(),
        )
    }

    fn entropy(&self) -> Tensor {
        self.log_beta() - self.mean_of_logs(&self.concentration - 1.0)
    }

    fn kl_divergence(&self, other: &Dirichlet) -> Tensor {
        other.log_beta() - self.log_beta() + self.mean_of_logs(&self.concentration - &other.concentration)
    }
}

/// The first of two shares.
#[derive(Clone, Debug)]
pub struct Beta(Dirichlet);

impl Beta {
    /// From α and β, for a mean of `α / (α + β)`.
    #[track_caller]
    pub fn new(concentration1: impl Operand, concentration0: impl Operand) -> Beta {
        let _op = enter("Beta::new");
        Beta(Dirichlet { concentration: Tensor::stack(&Tensor::alike(concentration1, concentration0), -1) })
    }
}

impl Reparameterized for Beta {
    fn rsample(&self, shape: &[usize]) -> Tensor {
        let _op = enter("Beta::rsample");
        self.0.rsample(shape).select(-1, 0)
    }
}

impl Distribution for Beta {
    fn sample(&self, shape: &[usize]) -> Tensor {
        let _op = enter("Beta::sample");
        self.0.sample(shape).select(-1, 0)
    }

    fn log_prob(&self, value: &Tensor) -> Tensor {
        self.0.log_prob(&Tensor::stack(&[value, &(1.0 - value)], -1))
    }

    fn entropy(&self) -> Tensor {
        self.0.entropy()
    }

    fn kl_divergence(&self, other: &Beta) -> Tensor {
        self.0.kl_divergence(&other.0)
    }
}
