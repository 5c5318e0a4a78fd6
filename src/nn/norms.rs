//! Normalisation layers that keep no statistics.

use crate::{
    DType, Forward, Module, Param, Tensor, group_norm,
    nn::hooks::Hooks,
    origin::{enter, require},
    rms_norm,
};

/// Divides the last dimension by its root mean square, then scales it.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct RmsNorm {
    /// `[size]`, starting at one.
    pub weight: Param,
    eps: Option<f64>,
}

impl RmsNorm {
    /// With the machine epsilon of `f32` as its `eps`, or that of `f64` for such an input.
    #[track_caller]
    pub fn new(size: usize) -> RmsNorm {
        RmsNorm { weight: Param::new(Tensor::ones([size])), eps: None }
    }

    /// What is added to the mean square.
    #[must_use]
    pub fn eps(self, eps: f64) -> RmsNorm {
        RmsNorm { eps: Some(eps), ..self }
    }
}

impl Forward for RmsNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        let (weight, least) =
            (self.weight.tensor(), if x.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
        Hooks::of(self.hook_key()).apply(rms_norm(x, weight.shape(), Some(&weight), self.eps.unwrap_or(least)))
    }
}

/// [`group_norm`] with a weight and a bias of its own.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct GroupNorm {
    /// `[channels]`, starting at one.
    pub weight: Param,
    /// `[channels]`, starting at zero.
    pub bias: Param,
    groups: usize,
    eps: f64,
}

impl GroupNorm {
    /// With an `eps` of 1e-5.
    #[track_caller]
    pub fn new(groups: usize, channels: usize) -> GroupNorm {
        let _op = enter("GroupNorm::new");
        require!(groups > 0 && channels.is_multiple_of(groups), "{groups} groups do not divide {channels} channels");
        let (weight, bias) = (Param::new(Tensor::ones([channels])), Param::new(Tensor::zeros([channels])));
        GroupNorm { weight, bias, groups, eps: 1e-5 }
    }

    /// What is added to the variance.
    #[must_use]
    pub fn eps(self, eps: f64) -> GroupNorm {
        GroupNorm { eps, ..self }
    }
}

impl Forward for GroupNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(group_norm(
            x,
            self.groups,
            Some(&self.weight.tensor()),
            Some(&self.bias.tensor()),
            self.eps,
        ))
    }
}
