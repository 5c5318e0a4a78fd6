//! The checks on optimizers' settings.

use crate::origin::{enter, require};

#[track_caller]
pub(super) fn non_negative(name: &'static str, value: f64) -> f64 {
    let _op = enter(name);
    require!(value >= 0.0 && value.is_finite(), "{value} is negative or not finite");
    value
}

#[track_caller]
pub(super) fn fraction(name: &'static str, value: f64) -> f64 {
    let _op = enter(name);
    require!((0.0..=1.0).contains(&value), "{value} is not between 0 and 1");
    value
}

#[track_caller]
pub(super) fn divisor(name: &'static str, value: f64) -> f64 {
    let _op = enter(name);
    require!(value > 0.0, "{value} is not positive");
    value
}

#[track_caller]
pub(super) fn betas(beta1: f64, beta2: f64) -> (f64, f64) {
    let _op = enter("betas");
    require!([beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)), "{beta1} and {beta2} must be in 0..1");
    (beta1, beta2)
}
