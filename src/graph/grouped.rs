//! The grouped matmul.

use super::{Op, Value};
use crate::{ir::op::Grouping, layout::Sizes};
use smallvec::smallvec;

impl Value {
    pub fn grouped_matmul(&self, other: &Value, ends: &Value, grouping: Grouping) -> Value {
        let shape: Sizes = match grouping {
            Grouping::Rows => smallvec![self.shape[0], other.shape[2]],
            Grouping::Terms => smallvec![ends.numel(), self.shape[1], other.shape[1]],
        };
        if self.numel() == 0 || other.numel() == 0 || ends.numel() == 0 {
            return Value::constant(0, &shape, self.dtype, self.device);
        }
        let inputs = smallvec![self.clone(), other.clone(), ends.clone()];
        Value::record(Op::GroupedMatmul(grouping), inputs, shape, self.dtype)
    }
}
