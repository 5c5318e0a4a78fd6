//! A norm of whichever kind a family has.

use super::spec::{NormKind, Spec};
use crate::{
    models::parts::{Named, named},
    nn::{HookKey, Hooks},
    prelude::*,
};

#[derive(Debug)]
pub(in crate::models) enum Norm {
    Layer(LayerNorm),
    Rms(RmsNorm),
    RmsFromOne(Param, f64),
}

impl Norm {
    pub fn new(name: &str, size: usize, spec: &Spec) -> Named<Norm> {
        let norm = match spec.norm {
            NormKind::Layer => Norm::Layer(LayerNorm::new(size).eps(spec.eps)),
            NormKind::Rms => Norm::Rms(RmsNorm::new(size).eps(spec.eps)),
            NormKind::RmsFromOne => Norm::RmsFromOne(Param::new(Tensor::zeros([size])), spec.eps),
        };
        named(name, norm)
    }
}

impl Module for Norm {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match self {
            Norm::Layer(norm) => norm.visit(visitor),
            Norm::Rms(norm) => norm.visit(visitor),
            Norm::RmsFromOne(weight, _) => visitor.child("weight", weight),
        }
    }

    fn hook_key(&self) -> Option<HookKey> {
        match self {
            Norm::Layer(norm) => norm.hook_key(),
            Norm::Rms(norm) => norm.hook_key(),
            Norm::RmsFromOne(..) => Some(HookKey::of(self)),
        }
    }
}

impl Forward for Norm {
    fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Norm::Layer(norm) => norm.forward(x),
            Norm::Rms(norm) => norm.forward(x),
            Norm::RmsFromOne(weight, eps) => {
                let factor = weight.tensor().widened() + 1.0;
                let y = rms_norm(&x.widened(), factor.shape(), Some(&factor), *eps);
                Hooks::of(self.hook_key()).apply(y.to_dtype(x.dtype()))
            }
        }
    }
}
