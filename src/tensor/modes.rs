//! Settings that hold for one thread during a closure. They nest, and are restored on a panic.

use super::{Tensor, anomaly};
use crate::{
    dtype::DType,
    origin::{enter, require},
    shield::{Shield, shield},
};
use std::{borrow::Cow, cell::Cell};

#[derive(Clone, Copy, Debug)]
pub(super) struct Modes {
    pub records_grad: bool,
    pub autocast: Option<DType>,
    /// Under autocast, large linear layers round their operands to 8 bits.
    pub fp8: bool,
    pub tf32: bool,
    /// A composite or a closure on attention's scores is being recorded, on stand-ins that nothing may run.
    pub expands: bool,
    /// What is recorded goes to a file, and must have one form for all sizes.
    pub exports: bool,
}

const DEFAULT: Modes =
    Modes { records_grad: true, autocast: None, fp8: false, tf32: false, expands: false, exports: false };

impl Default for Modes {
    fn default() -> Modes {
        DEFAULT
    }
}

thread_local! {
    static MODES: Cell<Modes> = const { Cell::new(DEFAULT) };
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

    /// To hold while the user's code runs in changed modes, as that may wait in rayon.
    pub fn shield() -> Shield {
        shield(&MODES)
    }

    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        let _modes = (self.apply(), Modes::shield());
        body()
    }
}

/// What [`no_grad`], [`autocast`], [`allow_tf32`] and [`detect_anomaly`](crate::detect_anomaly) have set on one thread,
/// to carry into others.
///
/// ```
/// use oxyfuse::prelude::*;
/// use rayon::prelude::*;
///
/// let (model, inputs) = (Linear::new(4, 2), vec![Tensor::ones([4]); 8]);
/// let outputs: Vec<Tensor> = no_grad(|| {
///     let modes = ThreadModes::current();
///     inputs.par_iter().map(|x| modes.run(|| model.forward(x))).collect()
/// });
/// assert!(outputs.iter().all(|y| !y.requires_grad()));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ThreadModes {
    modes: Modes,
    detects_anomaly: bool,
}

impl ThreadModes {
    /// Those of the calling thread.
    pub fn current() -> ThreadModes {
        ThreadModes { modes: Modes::current(), detects_anomaly: anomaly::is_on() }
    }

    /// Runs `body` in these modes, whatever this thread's are.
    #[track_caller]
    pub fn run<R>(self, body: impl FnOnce() -> R) -> R {
        anomaly::detect_if(self.detects_anomaly, || self.modes.run(body))
    }
}

/// Runs `body` without tracking gradients. Like the other modes, it holds on this thread: see [`ThreadModes`].
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    Modes { records_grad: false, ..Modes::current() }.run(body)
}

/// Runs `body` in mixed precision, as PyTorch's CUDA autocast does, on any device.
///
/// Matmuls, convolutions and attention run in `dtype`, which is `BF16` or `F16`. Sums, exponentials, norms and losses give `f32`.
/// `DType::F32` turns it off. `DType::F8E4M3` is `BF16` with 8-bit operands in the linear layers that have at least
/// 1,024 rows, inputs and outputs, the last two being multiples of 16.
#[track_caller]
pub fn autocast<R>(dtype: DType, body: impl FnOnce() -> R) -> R {
    {
        let _op = enter("autocast");
        require!(
            dtype.computed_in() == DType::F32 && dtype != DType::F8E5M2,
            "the dtype must be bf16, f16, f8e4m3 or, to turn it off, f32; not {dtype}"
        );
    }
    let fp8 = dtype == DType::F8E4M3;
    Modes { autocast: if fp8 { Some(DType::BF16) } else { dtype.is_half().then_some(dtype) }, fp8, ..Modes::current() }
        .run(body)
}

/// Lets the `f32` matmuls and convolutions recorded in `body`, and their derivatives, round operands to TF32's ten bits on CUDA.
pub fn allow_tf32<R>(body: impl FnOnce() -> R) -> R {
    Modes { tf32: true, ..Modes::current() }.run(body)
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

/// Runs `body` without gradients, and starts no work for what it records, which may be made from stand-ins.
#[cfg(feature = "onnx")]
pub(crate) fn recording_only<R>(body: impl FnOnce() -> R) -> R {
    Modes { records_grad: false, expands: true, exports: true, ..Modes::current() }.run(body)
}

#[cfg(feature = "onnx")]
pub(crate) fn is_autocast() -> bool {
    Modes::current().autocast.is_some()
}
