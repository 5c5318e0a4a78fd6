//! Layers under the names that a family publishes them by, and their first weights.

use crate::{nn::HookKey, prelude::*};
use std::ops::{Deref, DerefMut};

/// A module that brings its own name, which may have dots or be empty.
#[derive(Debug)]
pub(super) struct Named<M> {
    pub name: String,
    pub module: M,
}

pub(super) fn named<M>(name: impl Into<String>, module: M) -> Named<M> {
    Named { name: name.into(), module }
}

impl<M: Module> Module for Named<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        if self.name.is_empty() { self.module.visit(visitor) } else { visitor.child(&self.name, &self.module) }
    }

    fn hook_key(&self) -> Option<HookKey> {
        self.module.hook_key()
    }
}

impl<M> Deref for Named<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M> DerefMut for Named<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.module
    }
}

/// Implements `Module` by fields that add no name of their own. One in brackets is a list of such.
macro_rules! module_of {
    ($type:ty: $($field:tt),+) => {
        impl $crate::Module for $type {
            fn visit(&self, visitor: &mut $crate::Visitor<'_>) {
                $($crate::models::parts::module_of!(@ self visitor $field);)+
            }
        }
    };
    (@ $self:ident $visitor:ident [$list:ident]) => {
        $self.$list.iter().for_each(|part| $crate::Module::visit(part, $visitor))
    };
    (@ $self:ident $visitor:ident $field:tt) => {
        $crate::Module::visit(&$self.$field, $visitor)
    };
}

pub(super) use module_of;

/// The usual spread of a transformer's first weights.
pub(super) const STD: f64 = 0.02;

/// How a model is built.
#[derive(Clone, Copy, Debug)]
pub(super) struct Init {
    /// Otherwise the weights are zeros, which take no memory until they are used. A file replaces them before that.
    pub is_random: bool,
    /// Whether each block runs under [`checkpoint`].
    pub checkpoint: bool,
}

impl Init {
    pub const RANDOM: Init = Init { is_random: true, checkpoint: false };

    pub fn normal<const RANK: usize>(self, shape: [usize; RANK], std: f64) -> Param {
        Param::new(if self.is_random { Tensor::randn(shape) * std } else { Tensor::zeros(shape) })
    }

    /// Any bias starts at zero.
    pub fn linear(self, inputs: usize, outputs: usize, std: f64, bias: bool) -> Linear {
        let mut layer = Linear::new(0, 0);
        layer.weight = self.normal([outputs, inputs], std);
        layer.bias = bias.then(|| Param::new(Tensor::zeros([outputs])));
        layer
    }

    /// The look-ups of the `padding` entry give no gradient.
    pub fn embedding(self, entries: usize, features: usize, padding: Option<i64>) -> Embedding {
        let options = padding.into_iter().fold(EmbeddingOptions::new(), EmbeddingOptions::padding_idx);
        let mut layer = Embedding::new(0, 0).with_options(options);
        layer.weight = self.normal([entries, features], STD);
        layer
    }
}

pub(super) fn maybe_checkpoint(is_on: bool, body: impl FnOnce() -> Tensor) -> Tensor {
    if is_on { checkpoint(body) } else { body() }
}

/// A new part with the dtype and on the device of the model that it joins.
pub(super) fn beside<M: Module>(model: &impl Module, part: M) -> M {
    let like = model.parameters()[0].tensor();
    part.to(like.device()).to_dtype(like.dtype())
}
