//! Operators on loop IR's expressions. They combiner constants, so one schedule serves sizes that are known and those that are not.

use crate::{
    dtype::DType,
    ir::{
        loops::{Expr, IndexOp},
        op::MapOp,
    },
};
use std::ops::{Add, Div, Mul, Rem, Sub};

pub(super) const TRUE: Expr = Expr::Constant(1, DType::Bool);
pub(super) const FALSE: Expr = Expr::Constant(0, DType::Bool);

impl From<usize> for Expr {
    fn from(number: usize) -> Expr {
        Expr::Int(number as i64)
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Expr {
        expr.clone()
    }
}

pub(super) fn apply(op: IndexOp, a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
    use {Expr::Int, IndexOp::*};
    match (op, a.into(), b.into()) {
        (_, Int(a), Int(b)) if op.is_comparison() => Expr::Constant(op.apply(a, b) as u64, DType::Bool),
        (_, Int(a), Int(b)) => Int(op.apply(a, b)),
        (Add, Int(0), other) | (Mul, Int(1), other) => other,
        (Add | Sub, other, Int(0)) | (Mul | Div, other, Int(1)) => other,
        (Mul, Int(0), _) | (Mul, _, Int(0)) | (Rem, _, Int(1)) => Int(0),
        (_, a, b) => Expr::Index(op, Box::new([a, b])),
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),+) => {$(
        impl<T: Into<Expr>> $name<T> for Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                apply(IndexOp::$name, self, other)
            }
        }

        impl<T: Into<Expr>> $name<T> for &Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                apply(IndexOp::$name, self, other)
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div, Rem rem);

pub(super) fn less(a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
    apply(IndexOp::Lt, a, b)
}

pub(super) fn equal(a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
    apply(IndexOp::Eq, a, b)
}

pub(super) fn min(a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
    apply(IndexOp::Min, a, b)
}

pub(super) fn and(a: Expr, b: Expr) -> Expr {
    if b == TRUE { a } else { Expr::Map(MapOp::And, vec![a, b], DType::Bool) }
}

pub(super) fn select(condition: Expr, yes: Expr, no: Expr, dtype: DType) -> Expr {
    Expr::Map(MapOp::Select, vec![condition, yes, no], dtype)
}

pub(super) fn cast(value: Expr, dtype: DType) -> Expr {
    Expr::Map(MapOp::Cast, vec![value], dtype)
}

/// `(multiplier, shift)` such that `x / divisor` is the high half of `x · multiplier`, shifted, for all `x` below 2³¹.
pub(super) fn reciprocal(divisor: u32) -> (u32, u32) {
    let shift = (divisor - 1).ilog2();
    ((1u64 << (32 + shift)).div_ceil(divisor.into()) as u32, shift)
}

#[test]
fn a_reciprocal_divides_exactly() {
    let mut rng = fastrand::Rng::with_seed(0);
    for divisor in (2..300).chain((0..3000).map(|_| rng.u32(2..1 << 31))).chain([1 << 30, (1 << 31) - 1]) {
        let (multiplier, shift) = reciprocal(divisor);
        let last_multiple = i32::MAX as u32 / divisor * divisor;
        for x in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, i32::MAX as u32] {
            assert_eq!(IndexOp::MulHigh.apply(x.into(), multiplier.into()) >> shift, i64::from(x / divisor));
        }
    }
}
