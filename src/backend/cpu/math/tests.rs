//! The loops of the functions, against the standard library's in `f64`.

use super::{super::fused::loops, from_bf16, from_f16, to_bf16, to_f16};
use crate::{dtype::DType, ir::op::MapOp};
use half::{bf16, f16};

const SPECIALS: [f32; 14] =
    [0.0, 0.5, 1.0, 2.0, 3.0, 88.7, 88.8, 89.4, 103.0, 127.9, 1e-45, f32::MAX, f32::INFINITY, f32::NAN];

fn specials() -> impl Iterator<Item = f32> + Clone {
    SPECIALS.into_iter().flat_map(|x| [x, -x])
}

fn through_loop(op: MapOp, a: &[f32], b: &[f32]) -> Vec<f32> {
    let mut results = vec![0.0; a.len()];
    let operands = [a, b, b].map(|lanes| lanes[..a.len()].as_ptr().cast());
    // SAFETY: each has this many lanes.
    unsafe { loops::map(op, DType::F32, DType::F32)(results.as_mut_ptr().cast(), operands, a.len()) };
    results
}

fn is_close(actual: f32, expected: f32, tolerance: f32) -> bool {
    let is_near = expected.is_finite() && (actual - expected).abs() <= tolerance * expected.abs() + 1e-44;
    let has_sign = actual.is_sign_negative() == expected.is_sign_negative();
    ((is_near || actual == expected) && has_sign) || (actual.is_nan() && expected.is_nan())
}

#[test]
fn each_function_is_within_a_few_ulp_over_all_magnitudes() {
    type Pair = (MapOp, fn(f64) -> f64);
    let pairs: [Pair; 17] = [
        (MapOp::Exp, f64::exp),
        (MapOp::Exp2, f64::exp2),
        (MapOp::Expm1, f64::exp_m1),
        (MapOp::Log, f64::ln),
        (MapOp::Log2, f64::log2),
        (MapOp::Log10, f64::log10),
        (MapOp::Log1p, f64::ln_1p),
        (MapOp::Sin, f64::sin),
        (MapOp::Cos, f64::cos),
        (MapOp::Tan, f64::tan),
        (MapOp::Asin, f64::asin),
        (MapOp::Acos, f64::acos),
        (MapOp::Atan, f64::atan),
        (MapOp::Sinh, f64::sinh),
        (MapOp::Cosh, f64::cosh),
        (MapOp::Tanh, f64::tanh),
        (MapOp::Erf, libm::erf),
    ];
    let right_angles = (1..700_000).step_by(7).map(|n| (f64::from(n) * std::f64::consts::FRAC_PI_2) as f32);
    let xs: Vec<f32> =
        (0..=u32::MAX).step_by(10_007).map(f32::from_bits).chain(specials()).chain(right_angles).collect();
    for (op, exact) in pairs {
        for (&x, actual) in xs.iter().zip(through_loop(op, &xs, &xs)) {
            assert!(is_close(actual, exact(x.into()) as f32, 6e-7), "{op:?}({x:e}) = {actual:e}");
        }
    }
}

#[test]
fn functions_of_two_numbers_keep_their_special_cases() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut draw = || match rng.u8(..4) {
        0 => f32::from_bits(rng.u32(..)),
        1 => rng.i8(..).into(),
        2 => 1.0 + (rng.f32() - 0.5) * 0.5f32.powi(rng.i32(..24)),
        _ => (rng.f32() - 0.5) * 2f32.powi(rng.i32(..26)),
    };
    let drawn = (0..300_000).map(|_| (draw(), draw()));
    let (a, b): (Vec<f32>, Vec<f32>) = specials().flat_map(|a| specials().map(move |b| (a, b))).chain(drawn).unzip();
    type Row = (MapOp, fn(f64, f64) -> f64, f32);
    let rows: [Row; 3] =
        [(MapOp::Pow, f64::powf, 1.2e-7), (MapOp::Atan2, f64::atan2, 6e-7), (MapOp::Rem, |a, b| a % b, 0.0)];
    for (op, exact, tolerance) in rows {
        for ((&a, &b), actual) in a.iter().zip(&b).zip(through_loop(op, &a, &b)) {
            assert!(is_close(actual, exact(a.into(), b.into()) as f32, tolerance), "{op:?}({a:e}, {b:e}) = {actual:e}");
        }
    }
}

#[test]
fn whole_powers_and_their_logarithms_are_exact() {
    for base in 2..4096u32 {
        let (exponents, powers): (Vec<f32>, Vec<f32>) =
            (0..=(1u32 << 24).ilog(base)).map(|exponent| (exponent as f32, base.pow(exponent) as f32)).unzip();
        assert_eq!(through_loop(MapOp::Pow, &vec![base as f32; powers.len()], &exponents), powers);
        assert_eq!(through_loop(MapOp::Pow, &[(base * base) as f32], &[0.5]), [base as f32]);
        if base == 2 {
            assert_eq!(through_loop(MapOp::Exp2, &exponents, &exponents), powers);
        }
        if let Some(op) = [(2, MapOp::Log2), (10, MapOp::Log10)].iter().find(|own| own.0 == base) {
            assert_eq!(through_loop(op.1, &powers, &powers), exponents);
        }
    }
}

#[test]
fn halves_convert_as_the_library_converts_them() {
    for half in (0..=u16::MAX).map(f16::from_bits) {
        let wide = half.to_f32();
        assert!(from_f16(half).to_bits() == wide.to_bits() || (half.is_nan() && from_f16(half).is_nan()), "{half}");
        let tie = wide.midpoint(f16::from_bits(half.to_bits().wrapping_add(1)).to_f32());
        for x in [wide, tie, tie.next_up(), tie.next_down(), wide * 1.000_244_2, wide * 1e30, wide * 1e-30] {
            assert_eq!(to_f16(x).to_bits(), f16::from_f32(x).to_bits(), "{x:e}");
        }
    }
    for half in (0..=u16::MAX).map(bf16::from_bits) {
        assert!(half.is_nan() || from_bf16(half).to_bits() == half.to_f32().to_bits(), "{half}");
        for x in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| f32::from_bits(from_bf16(half).to_bits() | low)) {
            assert_eq!(to_bf16(x).to_bits(), bf16::from_f32(x).to_bits(), "{x:e}");
        }
    }
}
