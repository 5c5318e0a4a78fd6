//! The vector loop of each map.

use super::{
    super::{element::with_lane, math, simd::widest},
    folds::Lane,
};
use crate::{dtype::DType, fp8::Fp8, ir::op::MapOp};
use half::{bf16, f16};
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

macro_rules! floats {
    ($op:expr, $T:ty, $exp:expr, $log:expr, $log1p:expr, $tanh:expr, $sigmoid:expr, $erf:expr) => {
        ordered!($op, $T,
            MapOp::Neg => map!(|x: $T| -> $T { -x }),
            MapOp::Abs => map!(|x: $T| -> $T { x.abs() }),
            MapOp::Floor => map!(|x: $T| -> $T { x.floor() }),
            MapOp::Ceil => map!(|x: $T| -> $T { x.ceil() }),
            MapOp::Trunc => map!(|x: $T| -> $T { x.trunc() }),
            MapOp::Round => map!(|x: $T| -> $T { x.round_ties_even() }),
            MapOp::Sqrt => map!(|x: $T| -> $T { x.sqrt() }),
            MapOp::Rsqrt => map!(|x: $T| -> $T { 1.0 / x.sqrt() }),
            MapOp::Exp | MapOp::QuickExp => map!(|x: $T| -> $T { $exp(x) }),
            MapOp::Exp2 => map!(|x: $T| -> $T { x.exp2() }),
            MapOp::Expm1 => map!(|x: $T| -> $T { x.exp_m1() }),
            MapOp::Log => map!(|x: $T| -> $T { $log(x) }),
            MapOp::Log2 => map!(|x: $T| -> $T { x.log2() }),
            MapOp::Log10 => map!(|x: $T| -> $T { x.log10() }),
            MapOp::Log1p => map!(|x: $T| -> $T { $log1p(x) }),
            MapOp::Sin => map!(|x: $T| -> $T { x.sin() }),
            MapOp::Cos => map!(|x: $T| -> $T { x.cos() }),
            MapOp::Tan => map!(|x: $T| -> $T { x.tan() }),
            MapOp::Asin => map!(|x: $T| -> $T { x.asin() }),
            MapOp::Acos => map!(|x: $T| -> $T { x.acos() }),
            MapOp::Atan => map!(|x: $T| -> $T { x.atan() }),
            MapOp::Sinh => map!(|x: $T| -> $T { x.sinh() }),
            MapOp::Cosh => map!(|x: $T| -> $T { x.cosh() }),
            MapOp::Tanh => map!(|x: $T| -> $T { $tanh(x) }),
            MapOp::Sigmoid => map!(|x: $T| -> $T { $sigmoid(x) }),
            MapOp::Erf | MapOp::QuickErf => map!(|x: $T| -> $T { $erf(x) }),
            MapOp::Sub => map!(|a: $T, b: $T| -> $T { a - b }),
            MapOp::Div => map!(|a: $T, b: $T| -> $T { a / b }),
            MapOp::Rem => map!(|a: $T, b: $T| -> $T { a % b }),
            MapOp::Pow => map!(|a: $T, b: $T| -> $T { a.powf(b) }),
            MapOp::Atan2 => map!(|a: $T, b: $T| -> $T { a.atan2(b) }),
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
        DType::F16 | DType::BF16 | DType::F32 => {
            floats!(op, f32, math::exp, math::log, math::log1p, math::tanh, math::sigmoid, math::erf)
        }
        DType::F64 => floats!(op, f64, f64::exp, f64::ln, f64::ln_1p, f64::tanh, wide_sigmoid, libm::erf),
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
        DType::F16 => map!(|x: f32| -> f32 { f16::from_f32(x).to_f32() }),
        DType::BF16 => map!(|x: f32| -> f32 { bf16::from_f32(x).to_f32() }),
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
