//! The Fourier transform, and its form as matmuls for where no library computes it.

use super::{Op, Value};
use crate::{
    dtype::DType,
    ir::{op::MapOp, solver::Fourier},
};
use smallvec::smallvec;
use std::f64::consts::TAU;

/// A length up to this is one matmul, and a longer one is cut into such factors.
const RADIX: usize = 64;
/// A prime up to this is one matmul too, and a greater one is a convolution.
const DIRECT_PRIME: usize = 512;

impl Fourier {
    pub fn record(self, rows: &Value) -> Value {
        Value::record(Op::Fourier(self), smallvec![rows.clone()], self.shape(&rows.shape), rows.dtype)
    }

    pub fn decompose(self, rows: &Value) -> Value {
        let (count, n) = (rows.shape[0], rows.shape[1]);
        match self {
            Fourier::Forward => transform(rows),
            Fourier::Inverse => swapped(&transform(&swapped(rows))),
            Fourier::Real => transform(&rows.reshape(&[count, n, 1]).slice(2, 0, 1, 2)).slice(1, 0, 1, n / 2 + 1),
        }
    }
}

fn swapped(x: &Value) -> Value {
    x.slice(x.rank() - 1, 1, -1, 2)
}

/// The parts of `exp(-2πi · turns / n)`. The whole turns are taken off as integers, where that is exact.
fn root(turns: &Value, n: usize, dtype: DType) -> [Value; 2] {
    let centred = (turns + turns.literal(n / 2)).binary(MapOp::Rem, &turns.literal(n)) - turns.literal(n / 2);
    let angle = centred.cast(dtype) * (-TAU / n as f64);
    [angle.unary(MapOp::Cos), angle.unary(MapOp::Sin)]
}

/// Times a number whose parts have a last dimension of one.
fn times(x: &Value, [real, imaginary]: &[Value; 2]) -> Value {
    let sign = Value::positions(2, 0, 1, x.device).cast(x.dtype) * 2.0 - 1.0;
    x * real + swapped(x) * (imaginary * sign)
}

fn transform(x: &Value) -> Value {
    let (rows, n, dtype) = (x.shape[0], x.shape[1], x.dtype);
    let positions = |size: usize, dim: usize| Value::positions(size, dim, 4, x.device);
    let small = (2..=RADIX).rev().find(|factor| n > RADIX && n.is_multiple_of(*factor));
    if let Some(a) = small.or_else(|| (RADIX..=n.isqrt()).find(|factor| n.is_multiple_of(*factor))) {
        // Cooley and Tukey: down the columns of an `a × b` matrix, and then along its rows.
        let b = n / a;
        let turned = |x: &Value, [a, b]: [usize; 2]| x.reshape(&[rows, a, b, 2]).permute(&[0, 2, 1, 3]);
        let columns = transform(&turned(x, [a, b]).reshape(&[rows * b, a, 2]));
        let twiddled = times(&turned(&columns, [b, a]), &root(&(positions(a, 1) * positions(b, 2)), n, dtype));
        return turned(&transform(&twiddled.reshape(&[rows * a, b, 2])), [a, b]).reshape(&x.shape);
    }
    if n > DIRECT_PRIME {
        return by_convolution(x);
    }
    let identity = positions(2, 1).binary(MapOp::Eq, &positions(2, 3)).cast(dtype);
    let matrix = times(&identity, &root(&(positions(n, 0) * positions(n, 2)), n, dtype)).reshape(&[2 * n, 2 * n]);
    x.reshape(&[rows, 2 * n]).matmul(&matrix, None, dtype, false).reshape(&x.shape)
}

/// Bluestein's way: `jk = (j² + k² - (k - j)²) / 2`.
fn by_convolution(x: &Value) -> Value {
    let (n, dtype) = (x.shape[1], x.dtype);
    let size = (2 * n).next_power_of_two();
    let [own, around] = [n, size].map(|len| Value::positions(len, 1, 3, x.device));
    let (chirp, distance) =
        (root(&(&own * &own), 2 * n, dtype), around.binary(MapOp::Min, &(around.literal(size) - &around)));
    let [real, imaginary] = root(&(&distance * &distance), 2 * n, dtype);
    let filter = transform(&Value::concat(&[real, imaginary.unary(MapOp::Neg)], 2)) / size as f64;
    let spectrum =
        times(&transform(&times(x, &chirp).slice(1, 0, 1, size)), &[0, 1].map(|at| filter.slice(2, at, 1, 1)));
    times(&swapped(&transform(&swapped(&spectrum))).slice(1, 0, 1, n), &chirp)
}
