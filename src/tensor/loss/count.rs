//! What a mean over labels divides by. A trainer needs it to weigh batches, and sees a loss only as a closure.

use crate::{device::Device, dtype::DType, graph::Value, shield::shield, tensor::Tensor};
use scopeguard::guard;
use std::cell::RefCell;

/// The labels that are not ignored, or the sum of their classes' weights. A tensor here is 0-d, in `f32`.
#[derive(Clone)]
pub(crate) enum Count {
    Known(usize),
    Positive(Tensor),
    /// Only the device can tell whether it is zero.
    Unknown(Tensor),
}

thread_local! {
    static NOTED: RefCell<Option<Vec<Count>>> = const { RefCell::new(None) };
}

/// Runs `body`, and gives the sum of the counts that it noted. In it, a loss over no labels is zero and not NaN.
pub(crate) fn counting(body: impl FnOnce() -> Tensor) -> (Tensor, Option<Count>) {
    let (_outer, _shield) = (guard(NOTED.replace(Some(Vec::new())), |outer| NOTED.set(outer)), shield(&NOTED));
    let score = body();
    let count = NOTED.take().into_iter().flatten().reduce(|a, b| a.plus(b, score.device()));
    (score, count)
}

/// Runs `body` as if nothing were counting.
pub(crate) fn uncounted<R>(body: impl FnOnce() -> R) -> R {
    let _outer = guard(NOTED.take(), |outer| NOTED.set(outer));
    body()
}

impl Count {
    /// Makes the count if [`counting`] is on, and gives whether it is and the count may be zero.
    pub fn note(count: impl FnOnce() -> Count) -> bool {
        if NOTED.with_borrow(Option::is_none) {
            return false;
        }
        let count = count();
        let may_be_zero = !count.is_positive();
        NOTED.with_borrow_mut(|noted| noted.get_or_insert_default().push(count));
        may_be_zero
    }

    /// The labels other than `ignored`, which the Bool `counted` marks. The host knows the range of those that it uploaded.
    #[track_caller]
    pub(super) fn of(labels: &Tensor, ignored: i64, counted: &Tensor) -> Count {
        let sum = || counted.to_dtype(DType::F32).sum();
        match labels.value.known_range() {
            _ if labels.numel() == 0 => Count::Known(0),
            Some((least, most)) if !(least..=most).contains(&ignored) => Count::Known(labels.numel()),
            Some((least, most)) if least == most => Count::Known(0),
            Some(_) => Count::Positive(sum()),
            None => Count::Unknown(sum()),
        }
    }

    pub fn is_positive(&self) -> bool {
        matches!(self, Count::Known(1..) | Count::Positive(_))
    }

    #[track_caller]
    pub fn tensor(&self, device: Device) -> Tensor {
        match self {
            Count::Known(count) => Tensor::new(Value::scalar(*count as f64, &[], DType::F32, device)),
            Count::Positive(count) | Count::Unknown(count) => count.to(device),
        }
    }

    /// For a loss that does not divide by this count: `all`, unless the count is zero.
    #[track_caller]
    pub(super) fn all_or_none(self, all: usize) -> Count {
        match self {
            Count::Known(0) => self,
            Count::Known(_) | Count::Positive(_) => Count::Known(all),
            Count::Unknown(count) => Count::Unknown(count.ne(0).to_dtype(DType::F32) * all),
        }
    }

    pub fn plus(self, other: Count, device: Device) -> Count {
        match (self, other) {
            (Count::Known(a), Count::Known(b)) => Count::Known(a + b),
            (a, b) if a.is_positive() || b.is_positive() => Count::Positive(a.tensor(device) + b.tensor(device)),
            (a, b) => Count::Unknown(a.tensor(device) + b.tensor(device)),
        }
    }
}
