//! The vector loop of each map.

use super::{
    super::{element::with_lane, math, simd::widest},
    folds::Lane,
};
use crate::{dtype::DType, fp8::Fp8, ir::op::MapOp};
use std::{hint::select_unpredictable, slice};

/// `(target, operands, count)`. The target overlaps no operand; an operand that is not used may dangle.
pub(in super::super) type Map = unsafe fn(*mut u8, [*const u8; 3], usize);

/// The loop of `|a: A, b: B, c: C| -> O`, in as many operands as are given.
macro_rules! map {
    (|$($operand:ident: $lane:ty),+| -> $result:ty $body:block) => {{
        #[inline(always)]
        fn over(target: &mut [$result], $($operand: &[$lane]),+) {
            for (at, result) in target.iter_mut().enumerate() {
                // SAFETY: all the slices have one length.
                $(let $operand = unsafe { *$operand.get_unchecked(at) };)+
                *result = $body;
            }
        }
        unsafe fn run(target: *mut u8, [$($operand),+, ..]: [*const u8; 3], count: usize) {
            // SAFETY: the caller gives `count` lanes of each type, and a target that is apart from them.
            let (target, $($operand),+) = unsafe {
                (slice::from_raw_parts_mut(target.cast(), count), $(slice::from_raw_parts($operand.cast(), count)),+)
            };
            widest(#[inline(always)] || over(target, $($operand),+));
        }
        run as Map
    }};
}

/// The loop of a quick function that takes only modest operands. Any other lane is redone by the slow one.
macro_rules! mended {
    (|$($operand:ident),+| $quick:expr, $is_modest:expr, $slow:expr) => {{
        unsafe fn run(target: *mut u8, operands @ [$($operand),+, ..]: [*const u8; 3], count: usize) {
            let quick = map!(|$($operand: f32),+| -> f32 { if $is_modest($($operand),+) { $quick($($operand),+) } else { f32::NAN } });
            // SAFETY: the caller gives `count` lanes of each, and a target that is apart from them.
            unsafe {
                quick(target, operands, count);
                let results = slice::from_raw_parts_mut(target.cast::<f32>(), count);
                if results.iter().fold(false, |any, result| any | result.is_nan()) {
                    for (at, result) in results.iter_mut().enumerate().filter(|(_, result)| result.is_nan()) {
                        *result = $slow($($operand.cast::<f32>().add(at).read()),+);
                    }
                }
            }
        }
        run as Map
    }};
}

/// The ops whose spelling is the same for every lane type, then the given arms.
macro_rules! ordered {
    ($op:expr, $T:ty, $($arms:tt)+) => {
        match $op {
            MapOp::Eq => map!(|a: $T, b: $T| -> u8 { u8::from(a == b) }),
            MapOp::Ne => map!(|a: $T, b: $T| -> u8 { u8::from(a != b) }),
            MapOp::Lt => map!(|a: $T, b: $T| -> u8 { u8::from(a < b) }),
            MapOp::Le => map!(|a: $T, b: $T| -> u8 { u8::from(a <= b) }),
            MapOp::Max => map!(|a: $T, b: $T| -> $T { a.greater(b) }),
            MapOp::Min => map!(|a: $T, b: $T| -> $T { a.lesser(b) }),
            MapOp::Add => map!(|a: $T, b: $T| -> $T { a.plus(b) }),
            MapOp::Mul => map!(|a: $T, b: $T| -> $T { a.times(b) }),
            // With an `if`, the compiler chooses between the addresses, and gathers.
            MapOp::Select => map!(|mask: u8, a: $T, b: $T| -> $T { select_unpredictable(mask != 0, a, b) }),
            $($arms)+
            op => unreachable!("{op:?} is not defined on {}", stringify!($T)),
        }
    };
}

/// Each op of one operand comes with its function, and then come the other arms.
macro_rules! floats {
    ($op:expr, $T:ty, [$($name:pat => $function:expr),+], $($arms:tt)+) => {
        ordered!($op, $T,
            MapOp::Neg => map!(|x: $T| -> $T { -x }),
            MapOp::Abs => map!(|x: $T| -> $T { x.abs() }),
            MapOp::Floor => map!(|x: $T| -> $T { x.floor() }),
            MapOp::Ceil => map!(|x: $T| -> $T { x.ceil() }),
            MapOp::Trunc => map!(|x: $T| -> $T { x.trunc() }),
            MapOp::Round => map!(|x: $T| -> $T { x.round_ties_even() }),
            MapOp::Sqrt => map!(|x: $T| -> $T { x.sqrt() }),
            MapOp::Rsqrt => map!(|x: $T| -> $T { 1.0 / x.sqrt() }),
            MapOp::Sub => map!(|a: $T, b: $T| -> $T { a - b }),
            MapOp::Div => map!(|a: $T, b: $T| -> $T { a / b }),
            $($name => map!(|x: $T| -> $T { $function(x) }),)+
            $($arms)+
        )
    };
}

macro_rules! integers {
    ($op:expr, $T:ty) => {
        ordered!($op, $T,
            MapOp::Neg => map!(|x: $T| -> $T { x.wrapping_neg() }),
            MapOp::Abs => map!(|x: $T| -> $T { x.abs_diff(0) as $T }),
            MapOp::Not => map!(|x: $T| -> $T { !x }),
            MapOp::Sub => map!(|a: $T, b: $T| -> $T { a.wrapping_sub(b) }),
            MapOp::Div => map!(|a: $T, b: $T| -> $T { if b == 0 { 0 } else { a.wrapping_div(b) } }),
            MapOp::Rem => map!(|a: $T, b: $T| -> $T { a.checked_rem(b).unwrap_or(0) }),
            MapOp::Pow => map!(|a: $T, b: $T| -> $T { integer_power(a.into(), b.into()) as $T }),
            MapOp::And => map!(|a: $T, b: $T| -> $T { a & b }),
            MapOp::Or => map!(|a: $T, b: $T| -> $T { a | b }),
            MapOp::Xor => map!(|a: $T, b: $T| -> $T { a ^ b }),
            MapOp::Shl => map!(|a: $T, b: $T| -> $T { a.unbounded_shl(b.try_into().unwrap_or(u32::MAX)) }),
            MapOp::Shr => map!(|a: $T, b: $T| -> $T { a.unbounded_shr(b.try_into().unwrap_or(u32::MAX)) }),
        )
    };
}

/// Wraps. A negative exponent gives the truncated quotient.
fn integer_power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let bits = (0..64).rev().map(|bit| exponent.unsigned_abs() >> bit & 1);
    bits.fold(1u64, |power, bit| power.wrapping_mul(power).wrapping_mul(if bit == 1 { base as u64 } else { 1 }))
}

/// The loop of an op on operands of `source`, before its result is rounded or wrapped to `target`.
pub(in super::super) fn map(op: MapOp, source: DType, target: DType) -> Map {
    match source {
        _ if op == MapOp::Cast => cast(source, target),
        _ if op == MapOp::Encode(Fp8::E4M3) => map!(|x: f32| -> u8 { Fp8::E4M3.nearest_finite(x) }),
        _ if op == MapOp::Encode(Fp8::E5M2) => map!(|x: f32| -> u8 { Fp8::E5M2.nearest_finite(x) }),
        DType::F16 | DType::BF16 | DType::F32 => floats!(op, f32,
            [
                MapOp::Exp | MapOp::QuickExp => math::exp, MapOp::Exp2 => math::exp2, MapOp::Expm1 => math::expm1,
                MapOp::Log => math::log, MapOp::Log2 => math::log2, MapOp::Log10 => math::log10, MapOp::Log1p => math::log1p,
                MapOp::Asin => math::asin, MapOp::Acos => math::acos, MapOp::Atan => math::atan,
                MapOp::Sinh => math::sinh, MapOp::Cosh => math::cosh, MapOp::Tanh => math::tanh,
                MapOp::Sigmoid => math::sigmoid, MapOp::Erf | MapOp::QuickErf => math::erf
            ],
            MapOp::Sin => mended!(|x| math::sin, math::is_modest_angle, f32::sin),
            MapOp::Cos => mended!(|x| math::cos, math::is_modest_angle, f32::cos),
            MapOp::Tan => mended!(|x| math::tan, math::is_modest_angle, f32::tan),
            MapOp::Rem => mended!(|a, b| math::rem, math::is_modest_quotient, std::ops::Rem::rem),
            MapOp::Pow => map!(|a: f32, b: f32| -> f32 { math::pow(a, b) }),
            MapOp::Atan2 => map!(|a: f32, b: f32| -> f32 { math::atan2(a, b) }),
        ),
        DType::F64 => floats!(op, f64,
            [
                MapOp::Exp | MapOp::QuickExp => f64::exp, MapOp::Exp2 => f64::exp2, MapOp::Expm1 => f64::exp_m1,
                MapOp::Log => f64::ln, MapOp::Log2 => f64::log2, MapOp::Log10 => f64::log10, MapOp::Log1p => f64::ln_1p,
                MapOp::Sin => f64::sin, MapOp::Cos => f64::cos, MapOp::Tan => f64::tan,
                MapOp::Asin => f64::asin, MapOp::Acos => f64::acos, MapOp::Atan => f64::atan,
                MapOp::Sinh => f64::sinh, MapOp::Cosh => f64::cosh, MapOp::Tanh => f64::tanh,
                MapOp::Sigmoid => wide_sigmoid, MapOp::Erf | MapOp::QuickErf => libm::erf
            ],
            MapOp::Rem => map!(|a: f64, b: f64| -> f64 { a % b }),
            MapOp::Pow => map!(|a: f64, b: f64| -> f64 { a.powf(b) }),
            MapOp::Atan2 => map!(|a: f64, b: f64| -> f64 { a.atan2(b) }),
        ),
        DType::F8E4M3 | DType::F8E5M2 => unreachable!("a kernel has their bytes"),
        DType::U64 => integers!(op, u64),
        DType::Bool => ordered!(op, u8,
            MapOp::Not => map!(|x: u8| -> u8 { x ^ 1 }),
            MapOp::And => map!(|a: u8, b: u8| -> u8 { a & b }),
            MapOp::Or => map!(|a: u8, b: u8| -> u8 { a | b }),
            MapOp::Xor => map!(|a: u8, b: u8| -> u8 { a ^ b }),
        ),
        DType::U8 | DType::U16 | DType::U32 | DType::I8 | DType::I16 | DType::I32 | DType::I64 => integers!(op, i64),
    }
}

/// The loop of `second(first(a, b), c)` on `f32`s, or of `second(c, first(a, b))`. Each op adds, subtracts or multiplies.
pub(super) fn pair(first: MapOp, second: MapOp, is_swapped: bool) -> Map {
    macro_rules! after {
        ($first:tt) => {
            match second {
                MapOp::Add => map!(|a: f32, b: f32, c: f32| -> f32 { (a $first b) + c }),
                MapOp::Sub if is_swapped => map!(|a: f32, b: f32, c: f32| -> f32 { c - (a $first b) }),
                MapOp::Sub => map!(|a: f32, b: f32, c: f32| -> f32 { (a $first b) - c }),
                _ => map!(|a: f32, b: f32, c: f32| -> f32 { (a $first b) * c }),
            }
        };
    }
    match first {
        MapOp::Add => after!(+),
        MapOp::Sub => after!(-),
        _ => after!(*),
    }
}

fn wide_sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[allow(clippy::unnecessary_cast, reason = "the macro spells every pair of lane types")]
fn cast(source: DType, target: DType) -> Map {
    match target {
        DType::Bool => with_lane!(source, A => map!(|x: A| -> u8 { u8::from(x != A::default()) })),
        _ => with_lane!(source, A => with_lane!(target, B => map!(|x: A| -> B { x as B }))),
    }
}

/// The loop that rounds or wraps lanes to a dtype that is narrower than they are.
pub(in super::super) fn narrowing(dtype: DType) -> Option<Map> {
    Some(match dtype {
        DType::F16 => map!(|x: f32| -> f32 { math::from_f16(math::to_f16(x)) }),
        DType::BF16 => map!(|x: f32| -> f32 { math::from_bf16(math::to_bf16(x)) }),
        DType::U8 => map!(|x: i64| -> i64 { (x as u8).into() }),
        DType::U16 => map!(|x: i64| -> i64 { (x as u16).into() }),
        DType::U32 => map!(|x: i64| -> i64 { (x as u32).into() }),
        DType::I8 => map!(|x: i64| -> i64 { (x as i8).into() }),
        DType::I16 => map!(|x: i64| -> i64 { (x as i16).into() }),
        DType::I32 => map!(|x: i64| -> i64 { (x as i32).into() }),
        DType::F8E4M3 | DType::F8E5M2 => unreachable!("a kernel has their bytes"),
        DType::Bool | DType::U64 | DType::I64 | DType::F32 | DType::F64 => return None,
    })
}
