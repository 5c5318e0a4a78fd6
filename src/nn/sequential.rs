//! Layers in a row.

use super::{Forward, Module, Visitor};
use crate::Tensor;
use crate::nn::hooks::Hooks;
use std::{fmt, ops::Index};

/// Applies its layers in order. Their state is named by position: `0.weight`, `2.bias`.
#[derive(Default)]
pub struct Sequential {
    layers: Vec<Box<dyn Forward>>,
}

impl Sequential {
    /// With no layers, which is the identity.
    pub fn new() -> Sequential {
        Sequential::default()
    }

    /// Adds a layer at the end. [`Lambda`](super::Lambda) makes one of a closure.
    #[must_use]
    #[expect(clippy::should_implement_trait, reason = "this adds a layer, as PyTorch's `add_module` does")]
    pub fn add(mut self, layer: impl Forward + 'static) -> Sequential {
        self.layers.push(Box::new(layer));
        self
    }

    /// The number of layers.
    pub fn len(&self) -> usize {
        self.layers.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    /// The layers in order.
    pub fn iter(&self) -> std::slice::Iter<'_, Box<dyn Forward>> {
        self.layers.iter()
    }

    /// Puts a layer in another's place, and gives that one.
    #[track_caller]
    pub fn replace(&mut self, index: usize, layer: impl Forward + 'static) -> Box<dyn Forward> {
        std::mem::replace(&mut self.layers[index], Box::new(layer))
    }
}

impl Index<usize> for Sequential {
    type Output = Box<dyn Forward>;

    #[track_caller]
    fn index(&self, index: usize) -> &Box<dyn Forward> {
        &self.layers[index]
    }
}

impl Module for Sequential {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.layers.visit(visitor);
    }
}

impl Forward for Sequential {
    fn forward(&self, x: &Tensor) -> Tensor {
        // A loop, as a closure would hide the caller's line from the layers' messages.
        let mut x = x.clone();
        for layer in &self.layers {
            x = layer.forward(&x);
        }
        Hooks::of(self.hook_key()).apply(x)
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sequential").field(&self.named_parameters()).finish()
    }
}
