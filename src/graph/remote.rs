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
use std::{cell::RefCell, sync::Arc};

const ELSEWHERE: &str =
    "this tensor is sharded, and is not on this rank. To save it, call `gather` on every rank first";

thread_local! {
    /// What has been fetched within the outermost [`fetch_together`].
    static TOGETHER: RefCell<Option<Vec<Value>>> = const { RefCell::new(None) };
}

/// Runs `body`, and gives the absent values that it has fetched. All of them stay until it ends.
pub(crate) fn fetch_together<R>(body: impl FnOnce() -> R) -> (R, Vec<Value>) {
    struct Outermost;
    impl Drop for Outermost {
        fn drop(&mut self) {
            TOGETHER.take();
        }
    }
    let _outermost = TOGETHER.with_borrow(Option::is_none).then(|| Outermost);
    let start = TOGETHER.with_borrow_mut(|all| all.get_or_insert_default().len());
    (body(), TOGETHER.with_borrow(|all| all.iter().flatten().skip(start).cloned().collect()))
}

/// Whether what was fetched before must stay for now.
pub(crate) fn is_fetching_together() -> bool {
    TOGETHER.with_borrow(|all| all.as_ref().is_some_and(|all| !all.is_empty()))
}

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
        self.fetched(true)
    }

    /// Likewise, for something that keeps it: no checkpoint will fetch it again.
    pub fn present_for_good(&self) -> Value {
        self.fetched(false)
    }

    fn fetched(&self, may_go_back: bool) -> Value {
        let Some(remote) = self.remote.clone().filter(|_| self.is_absent) else { return self.clone() };
        let new = |op, source| Value::new(op, Inputs::from_iter([source]), self.shape.clone(), self.dtype, self.device);
        if let Some((op, inputs)) = self.pending() {
            return new(op, inputs[0].fetched(may_go_back));
        }
        let elements = (remote.0)();
        TOGETHER.with_borrow_mut(|all| all.iter_mut().for_each(|all| all.push(self.clone())));
        match elements {
            Ok(elements) if may_go_back => new(Op::Reshape, elements).tagged(remote, false),
            Ok(elements) => new(Op::Reshape, elements),
            Err(error) => Value::settled(Err(error), self.shape.clone(), self.dtype, self.device),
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
