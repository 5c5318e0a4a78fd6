//! A composition recorded as one node. Each step is recorded anew, so the number of nodes sets a small model's speed.

use super::{Tensor, modes::Modes};
use crate::{
    dtype::DType,
    graph::{Composite, Inputs, Op, Value},
    layout,
};

impl Tensor {
    /// One node for `composite`, cast to `dtype`, unless a gradient must flow through it.
    #[track_caller]
    pub(super) fn composite(
        composite: &'static Composite,
        operands: &[&Tensor],
        shape: &[usize],
        dtype: DType,
    ) -> Option<Tensor> {
        let is_tracked = Modes::current().records_grad && operands.iter().any(|operand| operand.requires_grad());
        if is_tracked || operands.iter().any(|operand| layout::is_empty(operand.shape())) {
            return None;
        }
        let mut inputs = Inputs::with_capacity(operands.len());
        operands.iter().for_each(|operand| inputs.push(operand.value.clone()));
        Some(Tensor::new(Value::record(Op::Composite(composite), inputs, layout::copied(shape), dtype)))
    }
}

/// Defines a composite from a function of tensors, which [`Composition::apply`] also runs where a gradient must flow.
macro_rules! composition {
    ($(#[$doc:meta])* $name:ident, $label:literal, $compose:expr) => {
        $(#[$doc])*
        static $name: $crate::tensor::composite::Composition = $crate::tensor::composite::Composition {
            composite: $crate::graph::Composite { name: $label, expand: |x| $crate::tensor::composite::expand(x, $name.compose) },
            compose: $compose,
        };
    };
}

pub(super) use composition;

pub(super) struct Composition {
    pub composite: Composite,
    pub compose: fn(&[Tensor]) -> Tensor,
}

impl Composition {
    #[track_caller]
    pub fn apply(&'static self, operands: &[&Tensor], shape: &[usize], dtype: DType) -> Tensor {
        let whole = Tensor::composite(&self.composite, operands, shape, dtype);
        whole.unwrap_or_else(|| (self.compose)(&operands.iter().copied().cloned().collect::<Vec<_>>()))
    }
}

/// Expands a composite that is written in tensor ops. It may use `lit`, but takes any other number as an operand.
pub(super) fn expand(operands: &[Value], composite: impl FnOnce(&[Tensor]) -> Tensor) -> Value {
    let _modes = Modes { records_grad: false, expands: true, ..Modes::default() }.apply();
    composite(&operands.iter().cloned().map(Tensor::untracked).collect::<Vec<_>>()).value
}
