//! The basic layers, with PyTorch's parameter names and initial values.

use super::{adapter::AdapterSlot, init, module::Leaf, reparameterized::Weighted};
use crate::{
    Forward, Mode, Module, Param, Tensor, Visitor, dropout, layer_norm, linear,
    nn::hooks::Hooks,
    origin::{enter, require_fraction},
};

/// `x · weightᵀ + bias` on the last dimension.
#[derive(Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`
    pub weight: Param,
    /// `[outputs]`
    pub bias: Option<Param>,
    pub(crate) lora: AdapterSlot,
}

impl Linear {
    /// With a bias. Both parameters start uniform within ±1/√inputs.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Linear {
        Linear { weight: init::within(&[outputs, inputs], inputs), bias: None, lora: AdapterSlot::default() }.bias(true)
    }

    /// With a bias or without one.
    #[must_use]
    pub fn bias(self, present: bool) -> Linear {
        let weight = self.weight.tensor();
        let fresh = || init::within(&[weight.size(0)], weight.size(1)).to(weight.device()).to_dtype(weight.dtype());
        Linear { bias: present.then(|| self.bias.unwrap_or_else(fresh)), ..self }
    }
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.show(Leaf::Linear { weight: &self.weight, slot: &self.lora });
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        self.lora.visit(visitor);
    }
}

impl Forward for Linear {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(self.lora.adapt(x, self.forward_with_weight(x, &self.weight.tensor())))
    }
}

impl Weighted for Linear {
    fn weight_and_bias(&self) -> (&Param, &Option<Param>) {
        (&self.weight, &self.bias)
    }

    fn forward_with_weight(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        linear(x, weight, self.bias.as_ref().map(Param::tensor).as_ref())
    }
}

/// Standardises the last dimension, then scales and shifts it.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct LayerNorm {
    /// `[size]`, starting at one.
    pub weight: Param,
    /// `[size]`, starting at zero.
    pub bias: Option<Param>,
    eps: f64,
}

impl LayerNorm {
    /// With a bias, and an `eps` of 1e-5.
    #[track_caller]
    pub fn new(size: usize) -> LayerNorm {
        LayerNorm { weight: Param::new(Tensor::ones([size])), bias: None, eps: 1e-5 }.bias(true)
    }

    /// What is added to the variance.
    #[must_use]
    pub fn eps(self, eps: f64) -> LayerNorm {
        LayerNorm { eps, ..self }
    }

    /// With a bias or without one.
    #[must_use]
    pub fn bias(self, present: bool) -> LayerNorm {
        let zeros = Param::new(Tensor::zeros_like(&self.weight.tensor()));
        LayerNorm { bias: present.then(|| self.bias.unwrap_or(zeros)), ..self }
    }
}

impl Forward for LayerNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        let weight = self.weight.tensor();
        Hooks::of(self.hook_key()).apply(layer_norm(
            x,
            weight.shape(),
            Some(&weight),
            self.bias.as_ref().map(Param::tensor).as_ref(),
            self.eps,
        ))
    }
}

/// While training, zeroes each element with some probability and scales the others to keep the mean.
#[derive(Debug, Module)]
pub struct Dropout {
    p: f64,
    mode: Mode,
}

impl Dropout {
    /// Drops each element with probability `p`.
    #[track_caller]
    pub fn new(p: f64) -> Dropout {
        let _op = enter("Dropout::new");
        require_fraction("probability", p);
        Dropout { p, mode: Mode::new() }
    }
}

impl Forward for Dropout {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(dropout(x, self.p, self.mode.is_training()))
    }
}
