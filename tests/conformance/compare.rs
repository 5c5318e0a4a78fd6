//! The corpus's rule for when a result matches.

use oxyfuse::prelude::*;

/// On a mismatch, gives the rest of a sentence whose subject is the result.
pub fn compare(actual: &Tensor, expected: &Tensor, [rtol, atol]: [f64; 2]) -> Result<(), String> {
    let kind = |x: &Tensor| format!("{}{:?}", x.dtype(), x.shape());
    if kind(actual) != kind(expected) {
        return Err(format!("is {}, not {}", kind(actual), kind(expected)));
    }
    if !expected.dtype().is_float() {
        // The cast loses no bits, even of a `u64`.
        return all(actual.to_data::<i64>(), expected.to_data(), |a, e| a == e);
    }
    all(actual.to_data::<f64>(), expected.to_data(), |a, e| {
        a == e
            || (a.is_nan() && e.is_nan())
            || (a.is_finite() && e.is_finite() && (a - e).abs() <= atol + rtol * e.abs())
    })
}

fn all<T: Copy + std::fmt::Debug>(
    actual: Vec<T>,
    expected: Vec<T>,
    agree: impl Fn(T, T) -> bool,
) -> Result<(), String> {
    match (0..expected.len()).find(|&at| !agree(actual[at], expected[at])) {
        Some(at) => Err(format!("has {:?} at {at}, not {:?}", actual[at], expected[at])),
        None => Ok(()),
    }
}
