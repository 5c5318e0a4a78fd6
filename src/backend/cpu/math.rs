//! Transcendental functions without branches or calls, so that loops over them vectorise. Each is within a few ulp.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

/// ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

/// Lowest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // An underflowing product is slow on some processors, and masked scores are all -inf.
    let vanishes = x < -104.0;
    let x = if vanishes { 0.0 } else { x };
    let x = if x > 89.0 { 89.0 } else { x };
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let (n, whole) = (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let series = polynomial(r, [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    // In two factors, as 2ⁿ alone may be out of range when the result is not.
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) << 23) as u32);
    let result = series * power(whole >> 1) * power(whole.wrapping_sub(whole >> 1));
    if vanishes { 0.0 } else { result }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_is_within_a_few_ulp_over_all_magnitudes() {
        type Pair = (&'static str, fn(f32) -> f32, fn(f64) -> f64);
        let pairs: [Pair; 5] = [
            ("exp", exp, f64::exp),
            ("log", log, f64::ln),
            ("log1p", log1p, f64::ln_1p),
            ("tanh", tanh, f64::tanh),
            ("erf", erf, libm::erf),
        ];
        let specials = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.7, 88.8, -103.0];
        for (name, ours, exact) in pairs {
            for x in (0..=u32::MAX).step_by(10_007).map(f32::from_bits).chain(specials) {
                let (actual, expected) = (ours(x), exact(x.into()) as f32);
                let close = (actual - expected).abs() <= 6e-7 * expected.abs() + 1e-44;
                assert!(
                    close || actual == expected || (actual.is_nan() && expected.is_nan()),
                    "{name}({x}) = {actual}"
                );
            }
        }
    }
}
