//! Activation functions, and the softmax.

use super::{Dim, Tensor, arguments::lit};
use crate::{
    graph::{Fold, Formula, MapOp},
    origin::enter,
};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The tanh form of GELU is `x · sigmoid(x · (LINEAR + CUBIC · x²))`, which needs one exponential.
const LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = LINEAR * 0.044715;

static GELU: Formula = Formula {
    name: "gelu",
    expand: |operands| {
        let x = operands[0].widened();
        (&x * 0.5 * ((&x * FRAC_1_SQRT_2).unary(MapOp::Erf) + 1.0)).cast(operands[0].dtype)
    },
};

static GELU_TANH: Formula = Formula {
    name: "gelu_tanh",
    expand: |operands| {
        let x = operands[0].widened();
        (&x * (&x * (&x * &x * CUBIC + LINEAR)).unary(MapOp::Sigmoid)).cast(operands[0].dtype)
    },
};

impl Tensor {
    /// `max(x, 0)`. Its gradient at zero is zero.
    #[track_caller]
    pub fn relu(&self) -> Tensor {
        let (_op, x) = (enter("relu"), &self.value);
        let recorder = Tensor::record(x.binary(MapOp::Max, &x.literal(0)));
        recorder.wrt_result(self, [], |g, y, []| g.zero_where(&y.le(lit(0.0)))).done()
    }

    /// `x · sigmoid(x)`
    #[track_caller]
    pub fn silu(&self) -> Tensor {
        let _op = enter("silu");
        self.require_float();
        let x = self.value.widened();
        let slope = |x: Tensor| x.sigmoid() * (&x * x.sigmoid().complement() + lit(1.0));
        let recorder = Tensor::record((&x * x.unary(MapOp::Sigmoid)).cast(self.dtype()));
        recorder.wrt(self, [self], move |g, [x]| g * slope(x.widened())).done()
    }

    /// `x · Φ(x)`, with the normal distribution's Φ.
    #[track_caller]
    pub fn gelu(&self) -> Tensor {
        let _op = enter("gelu");
        self.require_float();
        let slope = |x: Tensor| {
            let density = (&x * &x * lit(-0.5)).exp() * lit(0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            ((&x * lit(FRAC_1_SQRT_2)).erf() + lit(1.0)) * lit(0.5) + x * density
        };
        Tensor::formula(&GELU, [self]).recorder().wrt(self, [self], move |g, [x]| g * slope(x.widened())).done()
    }

    /// GELU with Φ approximated by a tanh, as in GPT-2.
    #[track_caller]
    pub fn gelu_tanh(&self) -> Tensor {
        let _op = enter("gelu_tanh");
        self.require_float();
        // Spelled unlike the forward pass, so that no intermediate is shared with it and kept in memory until now.
        let slope = |x: Tensor| {
            let cubic = &x * lit(CUBIC) * &x;
            let gate = (&x * (&cubic + lit(LINEAR))).sigmoid();
            &gate * (gate.complement() * x * (cubic * lit(3.0) + lit(LINEAR)) + lit(1.0))
        };
        Tensor::formula(&GELU_TANH, [self]).recorder().wrt(self, [self], move |g, [x]| g * slope(x.widened())).done()
    }

    /// `eˣ`, scaled to sum to one along `dim`.
    #[track_caller]
    pub fn softmax(&self, dim: impl Dim) -> Tensor {
        let (_op, axes) = (enter("softmax"), self.axes(dim));
        self.require_float();
        let x = self.widened();
        let exp = (&x.value - x.value.reduce(Fold::Max, axes)).unary(MapOp::Exp);
        Tensor::record(&exp * (1.0 / exp.reduce(Fold::Sum, axes)))
            .wrt_result(&x, [], move |g, y, []| y * (g - (g * y).sum_over(axes)))
            .done()
            .to_dtype(self.autocast_up_dtype())
    }

    /// The logarithm of [`softmax`](Tensor::softmax), without its overflow.
    #[track_caller]
    pub fn log_softmax(&self, dim: impl Dim) -> Tensor {
        let (_op, axes) = (enter("log_softmax"), self.axes(dim));
        self.require_float();
        let x = self.widened();
        let shifted = &x.value - x.value.reduce(Fold::Max, axes);
        Tensor::record(&shifted - shifted.unary(MapOp::Exp).reduce(Fold::Sum, axes).unary(MapOp::Log))
            .wrt_result(&x, [], move |g, y, []| g - y.exp() * g.sum_over(axes))
            .done()
            .to_dtype(self.autocast_up_dtype())
    }
}
