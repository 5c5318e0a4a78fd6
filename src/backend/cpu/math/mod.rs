//! Transcendental functions without branches or calls, so that loops over them vectorise. Each is within a few ulp.

mod angles;
mod halves;
mod powers;
#[cfg(test)]
mod tests;

pub(super) use angles::{acos, asin, atan, atan2, cos, is_modest_angle, sin, tan};
pub(super) use halves::{from_bf16, from_f16, to_bf16, to_f16};
pub(super) use powers::{is_modest_quotient, log2, log10, pow, rem};

use num_traits::Float;
use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

/// Lowest power first.
#[inline(always)]
fn polynomial<T: Float, const N: usize>(x: T, coefficients: [T; N]) -> T {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

/// `(n, r)` such that `x = n ln 2 + r`, with the least `r`.
#[inline(always)]
fn in_doublings(x: f32) -> (i32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    (low_bits(shifted), n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x)))
}

#[inline(always)]
fn low_bits(shifted: f32) -> i32 {
    shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

/// `2ⁿ eʳ`, for a small `r`.
#[inline(always)]
fn doubled_exp(n: i32, r: f32) -> f32 {
    let series = polynomial(r, [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    // In two factors, as 2ⁿ alone may be out of range when the result is not.
    series * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1))
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // An underflowing product is slow on some processors, and masked scores are all -inf.
    let vanishes = x < -104.0;
    let x = if vanishes { 0.0 } else { x };
    let (n, r) = in_doublings(if x > 89.0 { 89.0 } else { x });
    let result = doubled_exp(n, r);
    if vanishes { 0.0 } else { result }
}

#[inline(always)]
pub(super) fn exp2(x: f32) -> f32 {
    let x = x.clamp(-151.0, 129.0);
    let shifted = x + ROUNDER;
    doubled_exp(low_bits(shifted), (x - (shifted - ROUNDER)) * LN_2)
}

#[inline(always)]
pub(super) fn expm1(x: f32) -> f32 {
    let (n, r) = in_doublings(x.clamp(-20.0, 89.0));
    let small = (r * r).mul_add(polynomial(r, [0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]), r);
    // By halves, as 2ⁿ alone may be out of range when the result is not.
    let half = power_of_two(n.wrapping_sub(1));
    if x.abs() < 1e-8 { x } else { 2.0 * half.mul_add(small, half - 0.5) }
}

/// `exp(|x|) / 2`, which overflows later than the exponential.
#[inline(always)]
fn half_exp(x: f32) -> f32 {
    let (n, r) = in_doublings(if x.abs() > 90.0 { 90.0 } else { x.abs() });
    doubled_exp(n.wrapping_sub(1), r)
}

#[inline(always)]
pub(super) fn sinh(x: f32) -> f32 {
    let series = [1.0, 1.0 / 6.0, 1.0 / 120.0, 1.0 / 5040.0, 1.0 / 362_880.0];
    let (near, half) = (x * polynomial(x * x, series), half_exp(x));
    if x.abs() < 1.0 { near } else { (half - 0.25 / half).copysign(x) }
}

#[inline(always)]
pub(super) fn cosh(x: f32) -> f32 {
    let half = half_exp(x);
    half + 0.25 / half
}

#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = (if subnormal { x * 8_388_608.0 } else { x }).to_bits() as i32;
    // x = m · 2ᵉ with m in [√½, √2)
    let exponent = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32);
    let e = exponent as f32 - if subnormal { 23.0 } else { 0.0 };
    let s = (m - 1.0) / (m + 1.0);
    let log_m = s * polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let finite = e.mul_add(LN_2_HIGH, e.mul_add(LN_2_LOW, log_m));
    let special = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let positive = if x == f32::INFINITY { x } else { finite };
    if x > 0.0 { positive } else { special }
}

/// The quotient makes up for what the sum rounds off (Goldberg, 1991, theorem 4).
#[inline(always)]
pub(super) fn log1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    let inexact = log(sum) * (x / (sum - 1.0));
    if sum == 1.0 || x == f32::INFINITY { x } else { inexact }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let series = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let (near, far) = (x * polynomial(x * x, series), 1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0));
    if x.abs() < 0.35 { near } else { far.copysign(x) }
}

/// The polynomials are minimax fits: of `erf(x) / x`, and of the 16th root of `1 / erfc(x)`, which needs no exponential.
#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    const TAIL: f32 = 1.25;
    let series = [
        FRAC_2_SQRT_PI,
        -0.376_126_32,
        0.112_836_88,
        -0.026_860_74,
        0.005_209_903,
        -0.000_834_778_94,
        0.000_104_317_42,
        -0.000_007_641_604,
    ];
    let roots =
        [1.173_705_7, 0.225_025_46, 0.085_579_72, 0.015_574_411_5, 0.003_572_022_5, 0.000_073_983_89, 0.000_226_387_42];
    let (near, root) = (x * polynomial(x * x, series), polynomial(x.abs() - TAIL, roots));
    let far = 1.0 - 1.0 / (0..4).fold(root, |power, _| power * power);
    if x.abs() < TAIL {
        near
    } else if x.abs() > 4.0 {
        1f32.copysign(x)
    } else {
        far.copysign(x)
    }
}
