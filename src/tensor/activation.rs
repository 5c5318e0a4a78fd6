//! Activation functions, and the softmax.

use super::{
    Dim, Tensor,
    arguments::{Argument, lit},
    composite::composition,
};
use crate::{
    dtype::Number,
    graph::Composite,
    ir::op::{Combiner, MapOp},
    origin::{enter, require},
};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The tanh form of GELU is `x · sigmoid(x · (LINEAR + CUBIC · x²))`, which needs one exponential.
const LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = LINEAR * 0.044715;

static GELU: Composite = Composite {
    name: "gelu",
    expand: |operands| {
        let x = operands[0].widened();
        (&x * 0.5 * ((&x * FRAC_1_SQRT_2).unary(MapOp::QuickErf) + 1.0)).cast(operands[0].dtype)
    },
};

static GELU_TANH: Composite = Composite {
    name: "gelu_tanh",
    expand: |operands| {
        let x = operands[0].widened();
        (&x * (&x * (&x * &x * CUBIC + LINEAR)).unary(MapOp::Sigmoid)).cast(operands[0].dtype)
    },
};

composition!(
    /// `(gradient, result)`
    RELU_GRAD,
    "relu gradient",
    |x| x[0].zero_where(&x[1].le(lit(0.0)))
);

impl Tensor {
    /// `max(x, 0)`. Its gradient at zero is zero.
    #[track_caller]
    pub fn relu(&self) -> Tensor {
        let (_op, x) = (enter("relu"), &self.value);
        let recorder = Tensor::record(x.binary(MapOp::Max, &x.literal(0)));
        recorder.wrt_result(self, [], |g, y, []| RELU_GRAD.apply(&[g, y], g.shape(), g.dtype())).done()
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
            let density = (&x * &x * lit(-0.5)).quick_exp() * lit(0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            ((&x * lit(FRAC_1_SQRT_2)).quick_erf() + lit(1.0)) * lit(0.5) + x * density
        };
        Tensor::composite_map(&GELU, [self]).recorder().wrt(self, [self], move |g, [x]| g * slope(x.widened())).done()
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
        Tensor::composite_map(&GELU_TANH, [self])
            .recorder()
            .wrt(self, [self], move |g, [x]| g * slope(x.widened()))
            .done()
    }

    /// `x` where it is positive, else `negative_slope · x`.
    #[track_caller]
    pub fn leaky_relu(&self, negative_slope: f64) -> Tensor {
        let _op = enter("leaky_relu");
        self.require_float();
        self.gt(lit(0.0)).if_else(self, self * negative_slope)
    }

    /// [`leaky_relu`](Tensor::leaky_relu) with a slope that is learnt: one, or one for each channel of `[batch, channels, ..]`.
    #[track_caller]
    pub fn prelu(&self, weight: &Tensor) -> Tensor {
        let (_op, count, channels) = (enter("prelu"), weight.numel(), self.shape().get(1).copied().unwrap_or(1));
        require!(
            weight.ndim() <= 1 && [1, channels].contains(&count),
            "the weight is {:?}, but {:?} takes one slope or {channels}",
            weight.shape(),
            self.shape()
        );
        let along: Vec<usize> = (0..self.ndim()).map(|dim| if dim == 1 { count } else { 1 }).collect();
        self.gt(lit(0.0)).if_else(self, self * weight.view(&along).to_dtype(self.dtype()))
    }

    /// `x` where it is positive, else `alpha · (eˣ - 1)`.
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Tensor {
        let _op = enter("elu");
        self.rounded_once(|x| x.gt(lit(0.0)).if_else(&x, x.clamp_max(lit(0.0)).expm1() * alpha))
    }

    /// `log(1 + eˣ)`, without overflow.
    #[track_caller]
    pub fn softplus(&self) -> Tensor {
        let _op = enter("softplus");
        self.softplus_with(1.0, 20.0)
    }

    /// `softplus(beta · x) / beta`, or just `x` where `beta · x` is above the threshold.
    #[track_caller]
    pub fn softplus_with(&self, beta: f64, threshold: f64) -> Tensor {
        let _op = enter("softplus_with");
        self.autocast_up().rounded_once(|x| {
            let scaled = &x * beta;
            scaled.gt(threshold).if_else(x, scaled.log1p_exp() / beta)
        })
    }

    /// `log(sigmoid(x))`, without underflow.
    #[track_caller]
    pub fn logsigmoid(&self) -> Tensor {
        let _op = enter("logsigmoid");
        self.rounded_once(|x| -x.neg().log1p_exp())
    }

    /// `x · tanh(softplus(x))`
    #[track_caller]
    pub fn mish(&self) -> Tensor {
        let _op = enter("mish");
        self.rounded_once(|x| x.log1p_exp().tanh() * x)
    }

    /// [`clamp`](Tensor::clamp) to two numbers, in the same dtype, and with a gradient of zero at the bounds themselves.
    #[track_caller]
    pub fn hardtanh(&self, min: f64, max: f64) -> Tensor {
        let _op = enter("hardtanh");
        require!(min <= max, "the least value {min} is above the greatest, {max}");
        let (least, most) = self.dtype().extremes();
        let within = |bound: f64| match bound {
            _ if bound <= least.to_f64() => Argument::Number(least),
            _ if bound >= most.to_f64() => Argument::Number(most),
            _ => Argument::Number(Number::Float(bound)),
        };
        let [min, max] = [min, max].map(|bound| self.adopt(within(bound), self.dtype().computed_in()));
        let rule = |g: &Tensor, [x, min, max]: &[Tensor; 3]| g.zero_where(&x.le(min).either(&x.ge(max)));
        let x = self.widened();
        x.detach().clamp(&min, &max).recorder().wrt(&x, [&x, &min, &max], rule).done().to_dtype(self.dtype())
    }

    /// `clamp(x / 6 + 1/2, 0, 1)`
    #[track_caller]
    pub fn hardsigmoid(&self) -> Tensor {
        let _op = enter("hardsigmoid");
        self.rounded_once(|x| (x + lit(3.0)).hardtanh(0.0, 6.0) / lit(6.0))
    }

    /// `x · hardsigmoid(x)`
    #[track_caller]
    pub fn hardswish(&self) -> Tensor {
        let _op = enter("hardswish");
        self.rounded_once(|x| x.hardsigmoid() * x)
    }

    /// The first half of `dim` times the sigmoid of the second half.
    #[track_caller]
    pub fn glu(&self, dim: impl Dim) -> Tensor {
        let (_op, size) = (enter("glu"), self.size(dim));
        require!(size % 2 == 0, "dimension {} of {:?} is odd, so it has no halves", self.axis(dim), self.shape());
        self.rounded_once(|x| x.narrow(dim, 0, size / 2) * x.narrow(dim, size / 2, size / 2).sigmoid())
    }

    /// A composition on floats, which for halves is computed in `f32`.
    #[track_caller]
    fn rounded_once(&self, composition: impl FnOnce(Tensor) -> Tensor) -> Tensor {
        self.require_float();
        composition(self.widened()).to_dtype(self.dtype())
    }

    /// `log(1 + eˣ)`, for `f32` or `f64`.
    #[track_caller]
    pub(super) fn log1p_exp(&self) -> Tensor {
        let x = self.detach();
        (x.relu() + x.abs().neg().exp().log1p()).recorder().wrt(self, [self], |g, [x]| g * x.sigmoid()).done()
    }

    /// `eˣ`, scaled to sum to one along `dim`.
    #[track_caller]
    pub fn softmax(&self, dim: impl Dim) -> Tensor {
        let (_op, axes) = (enter("softmax"), self.axes(dim));
        self.require_float();
        let x = self.widened();
        let exp = (&x.value - x.value.reduce(Combiner::Max, axes)).unary(MapOp::QuickExp);
        Tensor::record(&exp * (1.0 / exp.reduce(Combiner::Sum, axes)))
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
        let shifted = &x.value - x.value.reduce(Combiner::Max, axes);
        Tensor::record(&shifted - shifted.unary(MapOp::QuickExp).reduce(Combiner::Sum, axes).unary(MapOp::Log))
            .wrt_result(&x, [], move |g, y, []| g - y.quick_exp() * g.sum_over(axes))
            .done()
            .to_dtype(self.autocast_up_dtype())
    }

    #[track_caller]
    pub(super) fn quick_exp(&self) -> Tensor {
        Tensor::record(self.value.unary(MapOp::QuickExp)).wrt_result(self, [], |g, y, []| g * y).done()
    }

    #[track_caller]
    fn quick_erf(&self) -> Tensor {
        let rule = |g: &Tensor, [x]: &[Tensor; 1]| g * (-(x * x)).exp() * lit(FRAC_2_SQRT_PI);
        Tensor::record(self.value.unary(MapOp::QuickErf)).wrt(self, [self], rule).done()
    }
}
