//! Settings that hold for one thread during a closure. They nest, and are restored on a panic.

use super::Tensor;
use crate::{
    DType,
    origin::{enter, require},
};
use std::{borrow::Cow, cell::Cell};

#[derive(Clone, Copy)]
pub(super) struct Modes {
    pub records_grad: bool,
    pub autocast: Option<DType>,
    pub tf32: bool,
    /// The planner is expanding a formula, on stand-ins that nothing may run.
    pub expands: bool,
}

thread_local! {
    static MODES: Cell<Modes> = const { Cell::new(Modes { records_grad: true, autocast: None, tf32: false, expands: false }) };
}

/// Restores the outer modes when dropped.
#[must_use]
pub(super) struct Restore(Modes);

impl Drop for Restore {
    fn drop(&mut self) {
        MODES.set(self.0);
    }
}

impl Modes {
    pub fn current() -> Modes {
        MODES.get()
    }

    pub fn apply(self) -> Restore {
        Restore(MODES.replace(self))
    }
}

/// Runs `body` without tracking gradients.
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    let _modes = Modes { records_grad: false, ..Modes::current() }.apply();
    body()
}

/// Runs `body` in mixed precision, as PyTorch's CUDA autocast does, on any device.
///
/// Matmuls and attention run in `dtype`, which is `BF16` or `F16`. Sums, exponentials, norms and losses give `f32`.
/// `DType::F32` turns it off.
#[track_caller]
pub fn autocast<R>(dtype: DType, body: impl FnOnce() -> R) -> R {
    {
        let _op = enter("autocast");
        require!(dtype.computed_in() == DType::F32, "the dtype must be bf16, f16 or, to turn it off, f32; not {dtype}");
    }
    let _modes = Modes { autocast: dtype.is_half().then_some(dtype), ..Modes::current() }.apply();
    body()
}

/// Lets the `f32` matmuls recorded in `body`, and their derivatives, round operands to TF32's ten bits on CUDA.
pub fn allow_tf32<R>(body: impl FnOnce() -> R) -> R {
    let _modes = Modes { tf32: true, ..Modes::current() }.apply();
    body()
}

impl Tensor {
    /// The operand of an op that autocast runs in half precision.
    #[track_caller]
    pub(super) fn autocast_down(&self) -> Cow<'_, Tensor> {
        let half = Modes::current().autocast.filter(|_| self.dtype().computed_in() == DType::F32);
        half.map_or(Cow::Borrowed(self), |half| Cow::Owned(self.to_dtype(half)))
    }

    /// The dtype that an op gives if autocast runs it in `f32`.
    pub(super) fn autocast_up_dtype(&self) -> DType {
        if Modes::current().autocast.is_some() { self.dtype().computed_in() } else { self.dtype() }
    }

    /// The operand of an op that autocast runs in `f32`.
    #[track_caller]
    pub(super) fn autocast_up(&self) -> Tensor {
        self.to_dtype(self.autocast_up_dtype())
    }
}
