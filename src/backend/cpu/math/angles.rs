//! The circular functions and their inverses.

use super::{ROUNDER, polynomial};
use std::f32::consts::{FRAC_2_PI, FRAC_PI_2, PI};

/// π/2 in three parts.
const RIGHT_ANGLE: [f32; 3] = [FRAC_PI_2, -4.371_139e-8, -1.715_124_5e-15];

/// Whether those parts have the bits for this angle. [`sin`], [`cos`] and [`tan`] take no other.
#[inline(always)]
pub(in super::super) fn is_modest_angle(x: f32) -> bool {
    x.abs() < 1_048_576.0
}

/// The nearest number of right angles, in the low bits, with the sine and cosine of what is left.
#[inline(always)]
fn quadrant(x: f32) -> (u32, f32, f32) {
    let shifted = x.mul_add(FRAC_2_PI, ROUNDER);
    let [high, middle, low] = RIGHT_ANGLE;
    let n = ROUNDER - shifted;
    let r = n.mul_add(low, n.mul_add(middle, n.mul_add(high, x)));
    let square = r * r;
    let sine = r.mul_add(square * polynomial(square, [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0]), r);
    let cosine = polynomial(square, [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0, -1.0 / 3_628_800.0]);
    (shifted.to_bits(), if x == 0.0 { x } else { sine }, cosine)
}

#[inline(always)]
fn sine_after(right_angles: u32, sine: f32, cosine: f32) -> f32 {
    f32::from_bits(if right_angles & 1 == 0 { sine } else { cosine }.to_bits() ^ (right_angles & 2) << 30)
}

#[inline(always)]
pub(in super::super) fn sin(x: f32) -> f32 {
    let (right_angles, sine, cosine) = quadrant(x);
    sine_after(right_angles, sine, cosine)
}

#[inline(always)]
pub(in super::super) fn cos(x: f32) -> f32 {
    let (right_angles, sine, cosine) = quadrant(x);
    sine_after(right_angles.wrapping_add(1), sine, cosine)
}

#[inline(always)]
pub(in super::super) fn tan(x: f32) -> f32 {
    let (right_angles, sine, cosine) = quadrant(x);
    let is_even = right_angles & 1 == 0;
    (if is_even { sine } else { -cosine }) / if is_even { cosine } else { sine }
}

#[inline(always)]
pub(in super::super) fn atan(x: f32) -> f32 {
    atan2(x, 1.0)
}

/// The polynomial is a minimax fit up to a slope of one.
#[inline(always)]
pub(in super::super) fn atan2(y: f32, x: f32) -> f32 {
    let series = [
        -0.333_331_67,
        0.199_941_37,
        -0.142_142_09,
        0.106_789_39,
        -0.075_805_746,
        0.043_553_494,
        -0.016_581_153,
        0.002_974_582_4,
    ];
    let (rise, run) = (y.abs(), x.abs());
    let is_steep = rise > run;
    let quotient = (if is_steep { run } else { rise }) / if is_steep { rise } else { run };
    // Two zeros or two infinities have no quotient.
    let of_equals = if rise == 0.0 { 0.0 } else { 1.0 };
    let slope = if rise == run { of_equals } else { quotient };
    let shallow = slope.mul_add(slope * slope * polynomial(slope * slope, series), slope);
    let acute = if is_steep { FRAC_PI_2 - shallow } else { shallow };
    (if x.is_sign_negative() { PI - acute } else { acute }).copysign(y)
}

/// `asin |x|` up to a half, and from there on `acos |x|`. The polynomial is a minimax fit.
#[inline(always)]
fn lesser_arc(x: f32) -> (bool, f32) {
    let series = [0.166_667_54, 0.074_952_416, 0.045_477_103, 0.024_147_587, 0.042_218_592];
    let is_near = x.abs() <= 0.5;
    let square = if is_near { x * x } else { 0.5 - 0.5 * x.abs() };
    let sine = if is_near { x.abs() } else { square.sqrt() };
    let arc = sine.mul_add(square * polynomial(square, series), sine);
    (is_near, if is_near { arc } else { arc + arc })
}

#[inline(always)]
pub(in super::super) fn asin(x: f32) -> f32 {
    let (is_near, arc) = lesser_arc(x);
    (if is_near { arc } else { FRAC_PI_2 - arc }).copysign(x)
}

#[inline(always)]
pub(in super::super) fn acos(x: f32) -> f32 {
    let (is_near, arc) = lesser_arc(x);
    let far = if x < 0.0 { PI - arc } else { arc };
    if is_near { FRAC_PI_2 - arc.copysign(x) } else { far }
}
