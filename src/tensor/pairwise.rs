//! Composed functions of two tensors, and comparisons of whole ones.

use super::{
    Dim, Operand, Tensor,
    arguments::{lit, sealed::Operand as _},
    matmul::require_alike,
    modes::no_grad,
    promote::{common_shape, floating},
};
use crate::origin::{enter, fail, require};

impl Tensor {
    /// `√(x² + y²)`, without overflow.
    #[track_caller]
    pub fn hypot(&self, other: impl Operand) -> Tensor {
        let _op = enter("hypot");
        let ([a, b], dtype) = self.computable([self.argument(), other.argument()], floating);
        let length = no_grad(|| {
            let (most, least) = (a.abs().maximum(b.abs()), a.abs().minimum(b.abs()));
            let ratio = (least / &most).zero_where(&most.eq(lit(0.0)));
            (most * (&ratio * &ratio + lit(1.0)).sqrt()).masked_fill(&a.isinf().either(&b.isinf()), lit(f64::INFINITY))
        });
        let share = |g: &Tensor, length: &Tensor, [own]: &[Tensor; 1]| g * (own / length.zeros_as_infinity());
        length.recorder().wrt_result(&a, [&a], share).wrt_result(&b, [&b], share).done().to_dtype(dtype)
    }

    /// `x · log(y)`, and zero where `x` is, unless `y` is NaN.
    #[track_caller]
    pub fn xlogy(&self, other: impl Operand) -> Tensor {
        let _op = enter("xlogy");
        let ([x, y], dtype) = self.computable([self.argument(), other.argument()], floating);
        no_grad(|| (&x * y.log()).zero_where(&x.eq(lit(0.0)).both(&y.eq(&y))))
            .recorder()
            .wrt(&x, [&x, &y], |g, [x, y]| g.xlogy(y).zero_where(&x.eq(lit(0.0)).both(&y.le(lit(0.0)))))
            .wrt(&y, [&x, &y], |g, [x, y]| g * x / y)
            .done()
            .to_dtype(dtype)
    }

    /// This magnitude with the other's sign. A negative zero counts as negative, and any NaN as positive.
    #[track_caller]
    pub fn copysign(&self, other: impl Operand) -> Tensor {
        let _op = enter("copysign");
        let ([x, y], dtype) = self.computable([self.argument(), other.argument()], floating);
        let is_negative = y.lt(lit(0.0)).either(&y.detach().reciprocal().lt(lit(0.0)));
        is_negative.if_else(-x.abs(), x.abs()).to_dtype(dtype)
    }

    /// Whether `|x - y| ≤ atol + rtol · |y|`. Equal infinities are close, and NaN is close to nothing. PyTorch's defaults are
    /// 1e-5 and 1e-8.
    #[track_caller]
    pub fn isclose(&self, other: impl Operand, rtol: f64, atol: f64) -> Tensor {
        let _op = enter("isclose");
        require!(rtol >= 0.0 && atol >= 0.0, "the tolerances {rtol} and {atol} must not be negative");
        let other = self.promoted([self.argument(), other.argument()])[1].detach();
        let ([x, y], _) = self.computable([self.detach().argument(), other.clone().argument()], floating);
        // Large integers that differ may be one float.
        let distance = if other.dtype().is_integer() {
            (self.maximum(&other) - self.minimum(&other)).to_dtype(x.dtype())
        } else {
            x - &y
        };
        self.eq(&other).either(&distance.abs().le(y.abs() * rtol + atol).both(&distance.isfinite()))
    }

    /// Whether all elements are [close](Tensor::isclose). This waits for them.
    #[track_caller]
    pub fn allclose(&self, other: impl Operand, rtol: f64, atol: f64) -> bool {
        let _op = enter("allclose");
        self.isclose(other, rtol, atol).all().to_data::<bool>()[0]
    }

    /// Whether the two have one shape and equal elements. This waits for them.
    #[track_caller]
    pub fn equal(&self, other: &Tensor) -> bool {
        let _op = enter("equal");
        self.shape() == other.shape() && self.eq(other).all().to_data::<bool>()[0]
    }

    /// The cross product of the vectors of three along `dim`. The other dimensions broadcast.
    #[track_caller]
    pub fn cross(&self, other: &Tensor, dim: impl Dim) -> Tensor {
        let (_op, left, right) = (enter("cross"), self.shape(), other.shape());
        require_alike(self, other);
        require!(
            left.len() == right.len() && self.size(dim) == 3 && other.size(dim) == 3,
            "{left:?} and {right:?} must have as many dimensions, and a size of 3 in the one given"
        );
        let (a, b) = (self.widened(), other.widened());
        (a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)).to_dtype(self.dtype())
    }

    /// The Kronecker product: a block for each element, which is that times `other`.
    #[track_caller]
    pub fn kron(&self, other: &Tensor) -> Tensor {
        let (_op, rank) = (enter("kron"), self.ndim().max(other.ndim()));
        let [a, b] = [self, other].map(|x| [&vec![1; rank - x.ndim()], x.shape()].concat());
        let outer: Vec<usize> = a.iter().flat_map(|&size| [size, 1]).collect();
        let inner: Vec<usize> = b.iter().flat_map(|&size| [1, size]).collect();
        (self.reshape(outer) * other.reshape(inner)).view(&a.iter().zip(b).map(|(a, b)| a * b).collect::<Vec<_>>())
    }

    /// The distance of order `p` from each row of `[.., m, features]` to each of `[.., n, features]`, as `[.., m, n]`.
    #[track_caller]
    pub fn cdist(&self, other: &Tensor, p: f64) -> Tensor {
        let (_op, left, right) = (enter("cdist"), self.shape(), other.shape());
        let (&[.., _, features], &[.., _, others]) = (left, right) else {
            fail!("{left:?} and {right:?} must be matrices")
        };
        require!(features == others, "the rows of {left:?} and {right:?} differ in length");
        require!(p >= 0.0, "the order {p} is negative");
        require_alike(self, other);
        self.require_float();
        let (a, b) = (self.widened().unsqueeze(-2), other.widened().unsqueeze(-3));
        common_shape(&[&a, &b]);
        let p = if features == 0 { 1.0 } else { p };
        (a - b).vector_norm_dim(p, -1).to_dtype(self.autocast_up_dtype())
    }
}
