//! Powers, logarithms and remainders. They work in `f64`, so that a result which `f32` can hold is exact.

use super::polynomial;
use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, LOG10_2};

/// Adding this leaves the nearest integer in the low bits.
const ROUNDER: f64 = 6_755_399_441_055_744.0;

#[inline(always)]
fn wide_log2(x: f32) -> f64 {
    let x = f64::from(x);
    // x = m · 2ᵉ with m in [√½, √2)
    let biased = x.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits()) >> 52;
    let m = f64::from_bits(x.to_bits().wrapping_sub(biased << 52).wrapping_add(1f64.to_bits()));
    let e = f64::from_bits(ROUNDER.to_bits() | biased) - (ROUNDER + 1023.0);
    let s = (m - 1.0) / (m + 1.0);
    let series = polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0]);
    let special = if x == 0.0 { f64::NEG_INFINITY } else { f64::NAN };
    let positive = if x == f64::INFINITY { x } else { (s * LOG2_E).mul_add(series, e) };
    if x > 0.0 { positive } else { special }
}

#[inline(always)]
pub(in super::super) fn log2(x: f32) -> f32 {
    wide_log2(x) as f32
}

#[inline(always)]
pub(in super::super) fn log10(x: f32) -> f32 {
    (wide_log2(x) * LOG10_2) as f32
}

#[inline(always)]
pub(in super::super) fn pow(base: f32, exponent: f32) -> f32 {
    let t = f64::from(exponent) * wide_log2(base.abs());
    // Such a power is one, even of a NaN or by one.
    let t = if (base.abs() == 1.0) | (exponent == 0.0) { 0.0 } else { t.clamp(-200.0, 200.0) };
    let shifted = t + ROUNDER;
    let factorials = [1.0, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0, 362_880.0];
    let series =
        polynomial((t - (shifted - ROUNDER)) * LN_2, std::array::from_fn::<_, 10, _>(|at| 1.0 / factorials[at]));
    let magnitude = (series * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)) as f32;
    let is_whole = exponent.trunc() == exponent;
    let is_odd = is_whole & ((0.5 * exponent).trunc() != 0.5 * exponent);
    let signed = if is_odd { magnitude.copysign(base) } else { magnitude };
    if (base < 0.0) & base.is_finite() & !is_whole { f32::NAN } else { signed }
}

/// Whether the quotient is so small that `f64` has its whole part exactly. [`rem`] takes no other.
#[inline(always)]
pub(in super::super) fn is_modest_quotient(a: f32, b: f32) -> bool {
    (a.abs() < 16_777_216.0 * b.abs()) & b.is_finite()
}

#[inline(always)]
pub(in super::super) fn rem(a: f32, b: f32) -> f32 {
    let (wide, divisor) = (f64::from(a), f64::from(b));
    ((wide - (wide / divisor).trunc() * divisor) as f32).copysign(a)
}
