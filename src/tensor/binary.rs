//! Functions of an element from each of two or three operands, which broadcast.

use super::{
    Operand, Tensor,
    arguments::{Argument, lit, sealed::Operand as _},
    promote::{common_shape, floating, result_type},
};
use crate::{
    dtype::DType,
    graph::Value,
    ir::op::MapOp,
    origin::{enter, require},
};

macro_rules! comparisons {
    ($($(#[$doc:meta])* $name:ident: |$a:ident, $b:ident| $op:ident($left:ident, $right:ident);)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Tensor {
            let _op = enter(stringify!($name));
            let [$a, $b] = self.comparable([self.argument(), other.argument()]);
            Tensor::new($left.value.binary(MapOp::$op, &$right.value))
        }
    )+};
}

impl Tensor {
    /// Two operands, of which this tensor is one, and the value of `op` on them in `dtype`.
    ///
    /// Beside a half, a number or a 0-d tensor keeps the precision of `f32`.
    #[track_caller]
    fn arithmetic(&self, op: MapOp, arguments: [Argument; 2], dtype: fn(DType) -> DType) -> (Value, Tensor, Tensor) {
        let dtype = dtype(result_type(&arguments));
        let [a, b] = arguments.map(|argument| match &argument {
            Argument::Tensor(tensor) if tensor.ndim() > 0 || tensor.dtype() == dtype => self.adopt(argument, dtype),
            _ => self.adopt(argument, dtype.computed_in()),
        });
        common_shape(&[&a, &b]);
        (Value::map(op, &[&a.value, &b.value], dtype), a, b)
    }

    #[track_caller]
    pub(super) fn total(&self, operands: [Argument; 2]) -> Tensor {
        let _op = enter("add");
        let (sum, a, b) = self.arithmetic(MapOp::Add, operands, |dtype| dtype);
        Tensor::record(sum).through(&a).through(&b).done()
    }

    #[track_caller]
    pub(super) fn difference(&self, operands: [Argument; 2]) -> Tensor {
        let _op = enter("sub");
        let (difference, a, b) = self.arithmetic(MapOp::Sub, operands, |dtype| dtype);
        require!(difference.dtype != DType::Bool, "bool tensors cannot be subtracted. Cast them first");
        Tensor::record(difference).through(&a).linear(&b, |g| -g).done()
    }

    #[track_caller]
    pub(super) fn product(&self, operands: [Argument; 2]) -> Tensor {
        let _op = enter("mul");
        let (product, a, b) = self.arithmetic(MapOp::Mul, operands, |dtype| dtype);
        Tensor::record(product).wrt(&a, [&b], |g, [b]| g * b).wrt(&b, [&a], |g, [a]| g * a).done()
    }

    #[track_caller]
    pub(super) fn quotient(&self, operands: [Argument; 2]) -> Tensor {
        let _op = enter("div");
        let (quotient, a, b) = self.arithmetic(MapOp::Div, operands, floating);
        let recorder = Tensor::record(quotient).wrt(&a, [&b], |g, [b]| g / b);
        recorder.wrt(&b, [&a, &b], |g, [a, b]| -(g.widened() * (a.widened() / b / b))).done()
    }

    /// `xʸ`
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Tensor {
        let (_op, x) = (enter("pow"), self.autocast_up());
        let arguments = [x.clone().argument(), exponent.argument()];
        let dtype = result_type(&arguments);
        require!(dtype != DType::Bool, "bool tensors have no powers. Cast them first");
        if let Argument::Number(exponent) = arguments[1] {
            require!(
                dtype.is_float() || exponent.to_f64() >= 0.0,
                "{dtype} has no negative powers. Cast it to a float"
            );
            if let Some(power) = x.to_dtype(dtype).simple_power(exponent.to_f64()) {
                return power;
            }
        }
        let (power, x, e) = self.arithmetic(MapOp::Pow, arguments, |dtype| dtype);
        let by_base = |g: &Tensor, [x, e]: &[Tensor; 2]| {
            let (x, e) = (x.widened(), e.widened());
            (g * (&e * x.pow(&e - lit(1.0)))).zero_where(&e.eq(lit(0.0)))
        };
        let by_exponent = |g: &Tensor, y: &Tensor, [x, e]: &[Tensor; 2]| {
            (g.widened() * y * x.widened().log()).zero_where(&x.eq(lit(0.0)).both(&e.ge(lit(0.0))))
        };
        Tensor::record(power).wrt(&x, [&x, &e], by_base).wrt_result(&e, [&x, &e], by_exponent).done()
    }

    /// The powers that are faster, and exact, without `pow`.
    #[track_caller]
    fn simple_power(&self, exponent: f64) -> Option<Tensor> {
        let x = &self.value;
        Some(match exponent {
            1.0 => self.clone(),
            2.0 => Tensor::record(x * x).wrt(self, [self], |g, [x]| g * (x * lit(2.0))).done(),
            3.0 => (self.widened().square() * self).to_dtype(self.dtype()),
            0.5 => self.sqrt(),
            -0.5 => self.rsqrt(),
            -1.0 => self.reciprocal(),
            -2.0 => self.widened().square().reciprocal().to_dtype(self.dtype()),
            _ => return None,
        })
    }

    /// The greater of each pair; NaN if either is. At a tie each operand gets half the gradient.
    #[track_caller]
    pub fn maximum(&self, other: impl Operand) -> Tensor {
        let _op = enter("maximum");
        self.extreme(MapOp::Max, other.argument(), |own, other| own.lt(other))
    }

    /// The lesser of each pair; NaN if either is. At a tie each operand gets half the gradient.
    #[track_caller]
    pub fn minimum(&self, other: impl Operand) -> Tensor {
        let _op = enter("minimum");
        self.extreme(MapOp::Min, other.argument(), |own, other| own.gt(other))
    }

    #[track_caller]
    fn extreme(&self, op: MapOp, other: Argument, loses: fn(&Tensor, &Tensor) -> Tensor) -> Tensor {
        let [a, b] = self.promoted([self.argument(), other]);
        let share = move |g: &Tensor, [own, other]: &[Tensor; 2]| {
            own.eq(other).if_else(g * lit(0.5), g).zero_where(&loses(own, other))
        };
        Tensor::record(a.value.binary(op, &b.value)).wrt(&a, [&a, &b], share).wrt(&b, [&b, &a], share).done()
    }

    /// Each element brought within the bounds. Where they cross, `max` wins.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Tensor {
        let _op = enter("clamp");
        let [x, min, max] = self.promoted([self.argument(), min.argument(), max.argument()]);
        let all = [&x, &min, &max];
        Tensor::record(x.value.binary(MapOp::Max, &min.value).binary(MapOp::Min, &max.value))
            .wrt(&x, all, |g, [x, min, max]| g.only_where(&x.ge(min).both(&x.le(max))))
            .wrt(&min, all, |g, [x, min, max]| g.only_where(&x.lt(min).both(&min.lt(max))))
            .wrt(&max, all, |g, [x, min, max]| g.only_where(&x.gt(max).either(&max.lt(min))))
            .done()
    }

    /// The remainder with the sign of the dividend, as Rust's `%`. An integer divisor of zero is an error.
    #[track_caller]
    pub fn fmod(&self, other: impl Operand) -> Tensor {
        let _op = enter("fmod");
        let [a, b] = self.divisible(other.argument());
        a.unchecked_fmod(&b)
    }

    /// Of two tensors of one dtype that broadcast.
    #[track_caller]
    pub(super) fn unchecked_fmod(&self, divisor: &Tensor) -> Tensor {
        let recorder = Tensor::record(self.value.binary(MapOp::Rem, &divisor.value)).through(self);
        recorder.wrt(divisor, [self, divisor], |g, [a, b]| -(g * (a.widened() / b).trunc())).done()
    }

    /// The remainder with the sign of the divisor, as Python's `%`. An integer divisor of zero is an error.
    #[track_caller]
    pub fn remainder(&self, other: impl Operand) -> Tensor {
        let _op = enter("remainder");
        let [a, b] = self.divisible(other.argument());
        let rest = a.widened().unchecked_fmod(&b.widened());
        let wrong_sign = rest.ne(0).both(&rest.lt(0).ne(b.lt(0)));
        wrong_sign.if_else(&rest + &b, &rest).to_dtype(a.dtype())
    }

    #[track_caller]
    fn divisible(&self, other: Argument) -> [Tensor; 2] {
        let [a, b] = self.promoted([self.argument(), other]);
        require!(a.dtype() != DType::Bool, "bool tensors have no remainders. Cast them first");
        let b = b.checked_divisor(&a);
        [a, b]
    }

    comparisons! {
        /// `x == y`, as Bool.
        eq: |a, b| Eq(a, b);
        /// `x != y`, as Bool.
        ne: |a, b| Ne(a, b);
        /// `x < y`, as Bool.
        lt: |a, b| Lt(a, b);
        /// `x <= y`, as Bool.
        le: |a, b| Le(a, b);
        /// `x > y`, as Bool.
        gt: |a, b| Lt(b, a);
        /// `x >= y`, as Bool.
        ge: |a, b| Le(b, a);
    }

    /// `torch.where`, with this Bool tensor as the condition.
    #[track_caller]
    pub fn if_else(&self, yes: impl Operand, no: impl Operand) -> Tensor {
        self.choice([yes.argument(), no.argument()])
    }

    #[track_caller]
    fn choice(&self, operands: [Argument; 2]) -> Tensor {
        let _op = enter("if_else");
        require!(
            self.dtype() == DType::Bool,
            "the condition is {}, not bool. Compare it first, as in `.ne(0)`",
            self.dtype()
        );
        let [yes, no] = self.promoted(operands);
        Tensor::record(self.value.select(&yes.value, &no.value))
            .wrt(&yes, [self], |g, [mask]| g.only_where(mask))
            .wrt(&no, [self], |g, [mask]| g.zero_where(mask))
            .done()
    }

    /// This tensor with `value` wherever the Bool `mask` is true. The dtype stays.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Tensor, value: impl Operand) -> Tensor {
        let _op = enter("masked_fill");
        mask.if_else(self.adopt(value.argument(), self.dtype()), self)
    }

    #[track_caller]
    pub(super) fn zero_where(&self, mask: &Tensor) -> Tensor {
        self.masked_fill(mask, lit(0.0))
    }

    #[track_caller]
    pub(crate) fn only_where(&self, mask: &Tensor) -> Tensor {
        mask.if_else(self, self.adopt(lit(0.0), self.dtype()))
    }

    /// Of two Bool tensors that broadcast.
    #[track_caller]
    pub(super) fn both(&self, other: &Tensor) -> Tensor {
        Tensor::new(self.value.binary(MapOp::And, &other.value))
    }

    /// Of two Bool tensors that broadcast.
    #[track_caller]
    pub(super) fn either(&self, other: &Tensor) -> Tensor {
        Tensor::new(self.value.binary(MapOp::Or, &other.value))
    }
}
