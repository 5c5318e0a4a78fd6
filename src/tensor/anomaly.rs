//! Finding the op that first makes a NaN.
//!
//! Only results are checked: inside a composition or a derivative, a NaN may be made and then masked on purpose.

use crate::{
    error::OrPanic,
    graph::Value,
    ir::op::{Combiner, MapOp},
    origin::Origin,
    runtime,
    shield::shield,
};
use scopeguard::guard;
use std::cell::{Cell, RefCell};

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    /// The last value of the latest op. It is known to be the op's result once another op begins.
    static UNCHECKED: RefCell<Option<Value>> = const { RefCell::new(None) };
}

/// Runs `body`, and panics with the name and the line of the first op in it whose result or gradient has a NaN.
///
/// Gradients are checked if `backward` or `grad` is called inside. Each op is computed and waited for on its own, so
/// this is slow.
///
/// ```should_panic
/// use oxyfuse::prelude::*;
///
/// let x = Tensor::zeros([3]).with_grad();
/// // detect_anomaly: sqrt.backward at src/main.rs:5:21 made a NaN
/// detect_anomaly(|| (x.sqrt() * 0.0).sum().backward());
/// ```
#[track_caller]
pub fn detect_anomaly<R>(body: impl FnOnce() -> R) -> R {
    detect_if(true, body)
}

pub(super) fn is_on() -> bool {
    IS_ON.get()
}

#[track_caller]
pub(super) fn detect_if<R>(is_on: bool, body: impl FnOnce() -> R) -> R {
    check_latest();
    let _outer = guard(IS_ON.replace(is_on), |outer| {
        IS_ON.set(outer);
        UNCHECKED.take();
    });
    let _shields = (shield(&IS_ON), shield(&UNCHECKED));
    let result = body();
    check_latest();
    result
}

/// Notes a value that an op has recorded.
#[track_caller]
pub(super) fn note(value: &Value) {
    if IS_ON.get() && !value.origin.backward {
        if UNCHECKED.with_borrow(|latest| latest.as_ref().is_some_and(|latest| latest.origin != value.origin)) {
            check_latest();
        }
        UNCHECKED.set(Some(value.clone()));
    }
}

#[track_caller]
pub(super) fn check_latest() {
    let Some(result) = IS_ON.get().then(|| UNCHECKED.take()).flatten() else { return };
    let operands = operands(&result);
    if has_nan(&result) {
        match operands.iter().find(|operand| has_nan(operand)) {
            Some(operand) => {
                panic!("detect_anomaly: {} was given a NaN, in the result of {}", result.origin, operand.origin)
            }
            None => panic!("detect_anomaly: {} made a NaN", result.origin),
        }
    }
}

/// Checks what the derivative that is being recorded gives.
#[track_caller]
pub(super) fn check_gradient(gradient: &Value) {
    if IS_ON.get() && has_nan(gradient) {
        panic!("detect_anomaly: {} made a NaN", Origin::current());
    }
}

/// The values from other ops that this result is recorded from.
fn operands(result: &Value) -> Vec<Value> {
    let (mut operands, mut seen, mut frontier) = (Vec::new(), rustc_hash::FxHashSet::default(), vec![result.clone()]);
    while let Some(value) = frontier.pop() {
        match value.origin == result.origin {
            _ if !seen.insert(value.sequence) => {}
            true => frontier.extend(value.pending().into_iter().flat_map(|(_, inputs)| inputs)),
            false => operands.push(value),
        }
    }
    operands
}

#[track_caller]
fn has_nan(value: &Value) -> bool {
    if !value.dtype.is_float() {
        return false;
    }
    let (any, mut found) = (value.binary(MapOp::Ne, value).reduce(Combiner::Max, (0..value.rank()).collect()), [0]);
    runtime::start(&[value.clone(), any.clone()], 0).and_then(|()| runtime::read(&any, &mut found)).or_panic();
    found != [0]
}
