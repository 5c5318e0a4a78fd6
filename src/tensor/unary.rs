//! Functions of one element.

use super::{
    Tensor,
    arguments::{Argument, lit},
    promote::floating,
};
use crate::{
    dtype::DType,
    ir::op::MapOp,
    origin::{enter, require},
};
use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

/// An op that is one primitive and gives floats, with its derivative from the gradient and either `x` or the result `y`.
macro_rules! float_ops {
    ($($(#[$doc:meta])* $name:ident: $op:ident, $cast:ident, |$g:ident, $saved:ident: $kind:tt| $rule:expr;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            let _op = enter(stringify!($name));
            let x = self.floating().$cast();
            float_ops!(@$kind Tensor::record(x.value.unary(MapOp::$op)), x, $g, $saved, $rule).done()
        }
    )+};
    (@operand $recorder:expr, $x:ident, $g:ident, $saved:ident, $rule:expr) => {
        $recorder.wrt(&$x, [&$x], |g, [x]| { let ($g, $saved) = (&g.widened(), &x.widened()); $rule })
    };
    (@result $recorder:expr, $x:ident, $g:ident, $saved:ident, $rule:expr) => {
        $recorder.wrt_result(&$x, [], |g, y, []| { let ($g, $saved) = (&g.widened(), &y.widened()); $rule })
    };
}

/// An op that rounds, and so leaves integers alone and has a gradient of zero.
macro_rules! rounding_ops {
    ($($(#[$doc:meta])* $name:ident: $op:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            let _op = enter(stringify!($name));
            if !self.dtype().is_float() {
                return self.clone();
            }
            Tensor::record(self.value.unary(MapOp::$op)).linear(self, Tensor::zeros_like).done()
        }
    )+};
}

impl Tensor {
    /// Integers as `f32`.
    #[track_caller]
    pub(super) fn floating(&self) -> Tensor {
        self.to_dtype(floating(self.dtype()))
    }

    float_ops! {
        /// `√x`
        sqrt: Sqrt, clone, |g, y: result| g / (y * lit(2.0));
        /// `1 / √x`
        rsqrt: Rsqrt, autocast_up, |g, y: result| g * lit(-0.5) * (y * y * y);
        /// `eˣ`
        exp: Exp, autocast_up, |g, y: result| g * y;
        /// `2ˣ`
        exp2: Exp2, clone, |g, y: result| g * y * lit(LN_2);
        /// `eˣ - 1`, accurate near zero.
        expm1: Expm1, autocast_up, |g, x: operand| g * x.exp();
        /// The natural logarithm.
        log: Log, autocast_up, |g, x: operand| g / x;
        /// The logarithm to base 2.
        log2: Log2, autocast_up, |g, x: operand| g / (x * lit(LN_2));
        /// The logarithm to base 10.
        log10: Log10, autocast_up, |g, x: operand| g / (x * lit(LN_10));
        /// `log(1 + x)`, accurate near zero.
        log1p: Log1p, autocast_up, |g, x: operand| g / (x + lit(1.0));
        /// The sine, of radians.
        sin: Sin, clone, |g, x: operand| g * x.cos();
        /// The cosine, of radians.
        cos: Cos, clone, |g, x: operand| -(g * x.sin());
        /// The tangent, of radians.
        tan: Tan, autocast_up, |g, y: result| g * (y * y + lit(1.0));
        /// The inverse sine.
        asin: Asin, autocast_up, |g, x: operand| g * (x * x).complement().rsqrt();
        /// The inverse cosine.
        acos: Acos, autocast_up, |g, x: operand| -(g * (x * x).complement().rsqrt());
        /// The inverse tangent.
        atan: Atan, clone, |g, x: operand| g / (x * x + lit(1.0));
        /// The hyperbolic sine.
        sinh: Sinh, autocast_up, |g, x: operand| g * x.cosh();
        /// The hyperbolic cosine.
        cosh: Cosh, autocast_up, |g, x: operand| g * x.sinh();
        /// The hyperbolic tangent.
        tanh: Tanh, clone, |g, y: result| g * (y * y).complement();
        /// `1 / (1 + e⁻ˣ)`
        sigmoid: Sigmoid, clone, |g, y: result| g * y * y.complement();
        /// The error function.
        erf: Erf, clone, |g, x: operand| g * (-(x * x)).exp() * lit(FRAC_2_SQRT_PI);
    }

    rounding_ops! {
        /// Rounds down.
        floor: Floor;
        /// Rounds up.
        ceil: Ceil;
        /// Rounds toward zero.
        trunc: Trunc;
        /// Rounds to the nearest integer, and halves to the even one.
        round: Round;
    }

    /// `1 - x`
    #[track_caller]
    pub(super) fn complement(&self) -> Tensor {
        self.difference([lit(1.0), Argument::Tensor(self.clone())])
    }

    /// `-x`
    #[track_caller]
    pub fn neg(&self) -> Tensor {
        let _op = enter("neg");
        require!(self.dtype() != DType::Bool, "a bool tensor has no negative. Use `logical_not`");
        Tensor::record(self.value.unary(MapOp::Neg)).linear(self, |g| -g).done()
    }

    /// `|x|`. Its gradient at zero is zero.
    #[track_caller]
    pub fn abs(&self) -> Tensor {
        let _op = enter("abs");
        if self.dtype() == DType::Bool || self.dtype().is_unsigned() {
            return self.clone();
        }
        Tensor::record(self.value.unary(MapOp::Abs)).wrt(self, [self], |g, [x]| g * x.sign()).done()
    }

    /// -1, 0 or 1. NaN gives 0.
    #[track_caller]
    pub fn sign(&self) -> Tensor {
        let (_op, x) = (enter("sign"), &self.value);
        if self.dtype() == DType::Bool {
            return self.clone();
        }
        let [positive, negative] = [x.literal(0).binary(MapOp::Lt, x), x.binary(MapOp::Lt, &x.literal(0))];
        Tensor::record(positive.cast(x.dtype) - negative.cast(x.dtype)).linear(self, Tensor::zeros_like).done()
    }

    /// `x²`
    #[track_caller]
    pub fn square(&self) -> Tensor {
        let _op = enter("square");
        self.pow(2)
    }

    /// `1 / x`
    #[track_caller]
    pub fn reciprocal(&self) -> Tensor {
        let (_op, x) = (enter("reciprocal"), self.floating().autocast_up());
        Tensor::record(1.0 / &x.value).wrt_result(&x, [], |g, y, []| -(g * y * y)).done()
    }
}
