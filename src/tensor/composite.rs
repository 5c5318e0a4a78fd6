//! A composition recorded as one node. Generating a token records a whole model, so the number of nodes sets its speed.

use super::{Tensor, modes::Modes};
use crate::{
    DType,
    graph::{Formula, Op, Value},
};

impl Tensor {
    /// One node for `formula`, unless a gradient must flow through it.
    #[track_caller]
    pub(super) fn composite(
        formula: &'static Formula,
        operands: &[&Tensor],
        shape: &[usize],
        dtype: DType,
    ) -> Option<Tensor> {
        let is_tracked = Modes::current().records_grad && operands.iter().any(|operand| operand.requires_grad());
        if is_tracked || operands.iter().any(|operand| operand.numel() == 0) {
            return None;
        }
        let inputs = operands.iter().map(|operand| operand.value.clone()).collect();
        Some(Tensor::new(Value::record(Op::Formula(formula), inputs, shape.into(), dtype)))
    }
}

/// Expands a formula that is written in tensor ops. It may use `lit`, but takes any other number as an operand.
pub(super) fn expand(operands: &[Value], formula: impl FnOnce(&[Tensor]) -> Tensor) -> Value {
    let _modes = Modes { records_grad: false, autocast: None, tf32: false, expands: true }.apply();
    formula(&operands.iter().cloned().map(Tensor::untracked).collect::<Vec<_>>()).value
}
