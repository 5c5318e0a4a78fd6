//! Arithmetic by name, and the functions of several operands that are composed of it.

use super::{
    Operand, Tensor,
    arguments::{Argument, lit, sealed::Operand as _},
    modes::no_grad,
    promote::floating,
};
use crate::{
    dtype::{DType, Scalar},
    fp8::Fp8,
    ir::op::MapOp,
    origin::{enter, require},
};

macro_rules! named_operators {
    ($($(#[$doc:meta])* $name:ident: $op:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Tensor {
            self.$op([self.argument(), other.argument()])
        }
    )+};
}

impl Tensor {
    named_operators! {
        /// `x + y`
        add: total;
        /// `x - y`
        sub: difference;
        /// `x * y`
        mul: product;
        /// `x / y`. Integers give `f32`.
        div: quotient;
    }

    /// `x + alpha · y`, rounded once.
    #[track_caller]
    pub fn add_scaled(&self, other: impl Operand, alpha: impl Scalar) -> Tensor {
        let _op = enter("add_scaled");
        let ([x, y], dtype) = self.computable([self.argument(), other.argument()], |dtype| dtype);
        (x + y.scaled(alpha)).to_dtype(dtype)
    }

    /// `x - alpha · y`, rounded once.
    #[track_caller]
    pub fn sub_scaled(&self, other: impl Operand, alpha: impl Scalar) -> Tensor {
        let _op = enter("sub_scaled");
        let ([x, y], dtype) = self.computable([self.argument(), other.argument()], |dtype| dtype);
        (x - y.scaled(alpha)).to_dtype(dtype)
    }

    /// Times a number, in the same dtype.
    #[track_caller]
    pub(super) fn scaled(&self, factor: impl Scalar) -> Tensor {
        let (factor, dtype) = (factor.to_number(), self.dtype());
        require!(
            dtype.is_float() || factor.to_f64().fract() == 0.0,
            "{dtype} cannot be scaled by {factor}. Cast it to a float"
        );
        self * self.adopt(Argument::Number(factor), dtype.computed_in())
    }

    /// The quotient rounded toward zero, as Rust divides integers. An integer divisor of zero is an error.
    #[track_caller]
    pub fn div_trunc(&self, other: impl Operand) -> Tensor {
        let _op = enter("div_trunc");
        self.whole_quotient(other.argument(), |a, b| Tensor::new(&a.value / &b.value).trunc())
    }

    /// The quotient rounded down, as Python's `//`. An integer divisor of zero is an error.
    #[track_caller]
    pub fn div_floor(&self, other: impl Operand) -> Tensor {
        let _op = enter("div_floor");
        // From the exact remainder: `a / b` may round up to a whole number that the quotient does not reach.
        self.whole_quotient(other.argument(), |a, b| {
            let rest = a.unchecked_fmod(b);
            let is_above = rest.ne(0).both(&rest.lt(0).ne(b.lt(0)));
            let floor = Tensor::new((&a.value - &rest.value) / &b.value).round() - is_above;
            b.eq(0).if_else(Tensor::new(&a.value / &b.value), floor)
        })
    }

    #[track_caller]
    fn whole_quotient(&self, other: Argument, divide: fn(&Tensor, &Tensor) -> Tensor) -> Tensor {
        let ([a, b], dtype) = self.computable([self.argument(), other], |dtype| dtype);
        require!(dtype != DType::Bool, "bool tensors have no whole quotients. Cast them first");
        let b = b.checked_divisor(&a);
        let recorder = no_grad(|| divide(&a, &b).to_dtype(dtype)).recorder();
        recorder.linear(&a, Tensor::zeros_like).linear(&b, Tensor::zeros_like).done()
    }

    /// The angle of the point `(other, self)`, from -π to π.
    #[track_caller]
    pub fn atan2(&self, other: impl Operand) -> Tensor {
        let _op = enter("atan2");
        let ([y, x], dtype) = self.computable([self.argument(), other.argument()], floating);
        let over_radius_squared =
            |g: &Tensor, [top, other]: &[Tensor; 2]| g * top / (top * top + other * other).zeros_as_infinity();
        Tensor::record(y.value.binary(MapOp::Atan2, &x.value))
            .wrt(&y, [&x, &y], over_radius_squared)
            .wrt(&x, [&y, &x], move |g, saved| -over_radius_squared(g, saved))
            .done()
            .to_dtype(dtype)
    }

    /// `log(eˣ + eʸ)`, without overflow.
    #[track_caller]
    pub fn logaddexp(&self, other: impl Operand) -> Tensor {
        let _op = enter("logaddexp");
        let ([a, b], dtype) = self.computable([self.argument(), other.argument()], floating);
        // Equal infinities are no distance apart.
        let lead = |own: &Tensor, other: &Tensor| (own - other).zero_where(&own.eq(other).both(&own.isinf()));
        let share = move |g: &Tensor, [own, other]: &[Tensor; 2]| g * lead(own, other).sigmoid();
        let sum = no_grad(|| a.maximum(&b) + lead(&a, &b).abs().neg().exp().log1p());
        sum.recorder().wrt(&a, [&a, &b], share).wrt(&b, [&b, &a], share).done().to_dtype(dtype)
    }

    /// The logarithm to any base.
    #[track_caller]
    pub fn log_base(&self, base: impl Operand) -> Tensor {
        let _op = enter("log_base");
        let ([x, base], dtype) = self.computable([self.autocast_up().argument(), base.argument()], floating);
        (x.log2() / base.log2()).to_dtype(dtype)
    }

    /// `x + weight · (end - x)`, which is exact at a weight of zero and of one.
    #[track_caller]
    pub fn lerp(&self, end: impl Operand, weight: impl Operand) -> Tensor {
        let _op = enter("lerp");
        self.require_float();
        let ([start, end, weight], dtype) =
            self.computable([self.argument(), end.argument(), weight.argument()], floating);
        let way = &end - &start;
        weight.abs().lt(lit(0.5)).if_else(start + &weight * &way, end - way * weight.complement()).to_dtype(dtype)
    }

    /// Each element raised to at least `min`.
    #[track_caller]
    pub fn clamp_min(&self, min: impl Operand) -> Tensor {
        let _op = enter("clamp_min");
        self.bounded(MapOp::Max, min.argument(), |x, min| x.ge(min))
    }

    /// Each element lowered to at most `max`.
    #[track_caller]
    pub fn clamp_max(&self, max: impl Operand) -> Tensor {
        let _op = enter("clamp_max");
        self.bounded(MapOp::Min, max.argument(), |x, max| x.le(max))
    }

    #[track_caller]
    fn bounded(&self, op: MapOp, bound: Argument, is_within: fn(&Tensor, &Tensor) -> Tensor) -> Tensor {
        let [x, bound] = self.promoted([self.argument(), bound]);
        Tensor::record(x.value.binary(op, &bound.value))
            .wrt(&x, [&x, &bound], move |g, [x, bound]| g.only_where(&is_within(x, bound)))
            .wrt(&bound, [&x, &bound], move |g, [x, bound]| g.zero_where(&is_within(x, bound)))
            .done()
    }

    /// Replaces NaN and the two infinities. For an infinity, `None` is the finite number that is nearest to it.
    #[track_caller]
    pub fn nan_to_num(&self, nan: f64, posinf: impl Into<Option<f64>>, neginf: impl Into<Option<f64>>) -> Tensor {
        let _op = enter("nan_to_num");
        let greatest = match self.dtype() {
            DType::F8E4M3 => Fp8::E4M3.greatest(),
            DType::F8E5M2 => Fp8::E5M2.greatest(),
            DType::F16 => half::f16::MAX.into(),
            DType::BF16 => half::bf16::MAX.into(),
            DType::F32 => f32::MAX.into(),
            DType::F64 => f64::MAX,
            DType::Bool
            | DType::U8
            | DType::U16
            | DType::U32
            | DType::U64
            | DType::I8
            | DType::I16
            | DType::I32
            | DType::I64 => return self.clone(),
        };
        self.masked_fill(&self.isnan(), nan)
            .masked_fill(&self.eq(lit(f64::INFINITY)), posinf.into().unwrap_or(greatest))
            .masked_fill(&self.eq(lit(f64::NEG_INFINITY)), neginf.into().unwrap_or(-greatest))
    }
}
