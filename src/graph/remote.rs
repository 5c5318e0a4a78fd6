//! Values whose elements are fetched when an op takes them, as a sharded weight's are.
//!
//! A view, a cast or a copy of an absent value is absent too. So what a backward pass saves of a weight holds no memory.

use super::{Inputs, Op, Remote, Value};
use crate::{
    device::Device,
    dtype::DType,
    error::Error,
    ir::op::MapOp,
    layout::{self, Sizes},
};
use std::sync::Arc;

const ELSEWHERE: &str =
    "this tensor is sharded, and is not on this rank. To save it, call `gather` on every rank first";

impl Value {
    /// Stands for a tensor that another rank has, and is an error to whatever needs it.
    pub fn elsewhere(shape: &[usize], dtype: DType, device: Device) -> Value {
        Value::settled(Err(Error::Distributed { reason: ELSEWHERE.to_owned() }), layout::copied(shape), dtype, device)
    }

    pub fn is_elsewhere(&self) -> bool {
        matches!(self.failure(), Some(Error::Distributed { reason }) if reason == ELSEWHERE)
    }

    /// Likewise an error if it is read, but an op that takes it has it fetched.
    pub fn absent(remote: Arc<Remote>, like: &Value) -> Value {
        Value::elsewhere(&like.shape, like.dtype, like.device).tagged(remote, true)
    }

    /// The absent value that this was fetched for, if it was.
    pub(super) fn sent_back(&self) -> Option<Value> {
        self.remote.clone().filter(|_| !self.is_absent).map(|remote| Value::absent(remote, self))
    }

    /// The same, fetched if it is absent.
    pub fn present(&self) -> Value {
        let Some(remote) = self.remote.clone().filter(|_| self.is_absent) else { return self.clone() };
        let new = |op, source| Value::new(op, Inputs::from_iter([source]), self.shape.clone(), self.dtype, self.device);
        match self.pending() {
            Some((op, inputs)) => new(op, inputs[0].present()),
            None => match (remote.0)() {
                Ok(elements) => new(Op::Reshape, elements).tagged(remote, false),
                Err(error) => Value::settled(Err(error), self.shape.clone(), self.dtype, self.device),
            },
        }
    }

    /// An op with an absent operand.
    #[cold]
    pub(super) fn on_absent(op: Op, inputs: Inputs, shape: Sizes, dtype: DType, device: Device) -> Value {
        match inputs[0].remote.clone().filter(|_| op.is_view() || matches!(op, Op::Map(MapOp::Cast) | Op::Contiguous)) {
            Some(remote) => Value::with(Some(op), inputs, shape, dtype, device).tagged(remote, true),
            None => Value::new(op, inputs.iter().map(Value::present).collect(), shape, dtype, device),
        }
    }
}
