//! Refuses integer divisors of zero, for which kernels would give zero.

use super::Tensor;
use crate::{
    dtype::DType,
    graph::{Op, Value},
    ir::op::MapOp,
    layout::resized,
    origin::{Check, Origin, require},
};

impl Tensor {
    /// This tensor, to divide `dividend` by. An integer zero panics if the host can tell, and else fails the result.
    #[track_caller]
    pub(super) fn checked_divisor(self, dividend: &Tensor) -> Tensor {
        let dtype = self.dtype();
        if !dtype.is_integer() || self.numel() == 0 || dividend.numel() == 0 {
            return self;
        }
        let keeps_elements = |op| matches!(op, Op::Reshape | Op::Expand | Op::Permute(_));
        // A cast keeps each zero, but may make more.
        let source = self.value.peel(|op| keeps_elements(op) || op == Op::Map(MapOp::Cast));
        require!(has_zero(&source) != Some(true), "integer division by zero: the divisor is 0 as {dtype}");
        if has_zero(&self.value.peel(keeps_elements)) == Some(false) {
            return self;
        }
        self.failing_where(&Tensor::untracked(self.value.binary(MapOp::Eq, &self.value.literal(0))), Check::Divisor)
    }

    /// The same value, but an error if any element of the mask, which broadcasts to it, is true. It has no derivative.
    #[track_caller]
    pub(super) fn failing_where(&self, mask: &Tensor, check: Check) -> Tensor {
        // A one for each element, from an index that is out of range where that is true.
        let _origin = Origin { check, ..Origin::current() }.resume();
        let index = mask.at_least_1d().value.cast(DType::I32);
        let ones = Value::constant(1, &resized(&index.shape, 0, 1), self.dtype(), self.device()).gather(0, &index);
        Tensor::new(&self.value * ones.reshape(mask.shape()))
    }
}

/// Whether any element is zero, if the host can tell.
fn has_zero(value: &Value) -> Option<bool> {
    if let Some(Op::Constant(bits) | Op::Scalar(bits)) = value.pending_op() {
        return Some(bits == 0);
    }
    match value.known_range()? {
        (0, _) | (_, 0) => Some(true),
        (1.., _) | (_, ..0) => Some(false),
        _ => None,
    }
}
