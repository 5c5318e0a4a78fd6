//! Linear systems, inverses and determinants, and the two factorisations that they stand on.

use crate::{
    dtype::DType,
    ir::solver::Solver,
    layout::{self, joined},
    origin::{Check, fail, require},
    tensor::{Tensor, arguments::lit, matmul::require_alike},
};
use std::sync::Arc;

/// `a`'s rows, in an order, as a lower triangle with a unit diagonal times an upper one. It has no derivative.
#[derive(Clone)]
struct Lu {
    factors: Tensor,
    /// It ends with the number of swaps.
    order: Tensor,
}

impl Lu {
    #[track_caller]
    fn of(a: &Tensor) -> Lu {
        let [factors, order] = Tensor::solver(Solver::Lu, &[a]);
        Lu { factors, order: order.to_dtype(DType::I32) }
    }

    fn saved(saved: &[Tensor]) -> Lu {
        Lu { factors: saved[0].clone(), order: saved[1].clone() }
    }

    /// An error where a pivot is zero.
    #[track_caller]
    fn checked(self) -> Lu {
        let is_singular = self.factors.main_diagonal().eq(lit(0.0)).any_keepdim(-1);
        Lu { order: self.order.failing_where(&is_singular, Check::Invertible), ..self }
    }

    #[track_caller]
    fn parity(&self) -> Tensor {
        (self.order.select(-1, -1).bitwise_and(1).to_dtype(self.factors.dtype()) * lit(2.0)).complement()
    }

    /// `a⁻¹ b`, or `a⁻ᵀ b`.
    #[track_caller]
    fn solve(&self, a: &Tensor, b: &Tensor, transposed: bool) -> Tensor {
        let (order, sides) = (self.order.narrow(-1, 0, a.size(-1)), b.detach());
        let reordered = |x: &Tensor, order: Tensor| x.gathered(x.ndim() - 2, &order.unsqueeze(-1).broadcast(x.shape()));
        let x = match transposed {
            false => substitute(
                &self.factors,
                &substitute(&self.factors, &reordered(&sides, order), false, true),
                true,
                false,
            ),
            true => {
                let factors = self.factors.t();
                reordered(
                    &substitute(&factors, &substitute(&factors, &sides, false, false), true, true),
                    order.argsort(-1),
                )
            }
        };
        let rule = move |g: &Tensor, saved: &[Tensor]| {
            let (of_b, x) = (Lu::saved(&saved[2..]).solve(&saved[0], g, !transposed), &saved[4]);
            vec![
                if transposed { -summed_products(x, &of_b, &saved[0]) } else { -summed_products(&of_b, x, &saved[0]) },
                of_b,
            ]
        };
        x.recorder().wrt_all(&[a, b, &self.factors, &self.order], Arc::new(rule)).done()
    }

    /// `a⁻ᵀ`, times a number for each matrix.
    #[track_caller]
    fn scaled_inverse(&self, a: &Tensor, scales: &Tensor) -> Tensor {
        self.solve(a, &a.identities([a.size(-1); 2]), true) * scales.unsqueeze(-1).unsqueeze(-1)
    }

    #[track_caller]
    fn determinant(&self, a: &Tensor) -> Tensor {
        let rule = |g: &Tensor, [a, factors, order]: &[Tensor; 3]| {
            // A singular matrix has a gradient too. It is the limit, which a tiny pivot gives as it cancels.
            let is_zero = factors.eq(lit(0.0)).to_dtype(a.dtype()) * a.identities([a.size(-1); 2]);
            let tiny = factors.abs().sum_keepdim((-2, -1)).masked_fill(&factors.eq(lit(0.0)).all_keepdim((-2, -1)), 1)
                * lit(1e-15);
            let lu = Lu { factors: factors + is_zero * tiny, order: order.clone() };
            lu.scaled_inverse(a, &(g * lu.determinant(a)))
        };
        let value = self.factors.main_diagonal().prod_dim(-1) * self.parity();
        value.recorder().wrt(a, [a, &self.factors, &self.order], rule).done()
    }
}

/// `x · yᵀ`, as a gradient of `a`. One matrix that serves a whole batch gets the sum from a single product.
#[track_caller]
fn summed_products(x: &Tensor, y: &Tensor, a: &Tensor) -> Tensor {
    if a.ndim() == 2 { side_by_side(x).matmul(&side_by_side(y).t()) } else { x.matmul(&y.t()) }
}

/// The columns of all the matrices, as one.
#[track_caller]
fn side_by_side(x: &Tensor) -> Tensor {
    x.movedim(-2, 0).flatten(1, -1)
}

/// `a⁻¹ b` for one triangle of `a`, whose batch broadcasts to that of `b`.
#[track_caller]
fn substitute(a: &Tensor, b: &Tensor, upper: bool, unit: bool) -> Tensor {
    let (solver, n) = (Solver::Triangular { upper, unit }, a.size(-1));
    let x = if a.numel() == n * n {
        let [x] = Tensor::solver(solver, &[&a.view(&[n, n]), &side_by_side(b)]);
        x.view(&joined(&[&[n], b.batch_shape(), &[b.size(-1)]])).movedim(0, -2)
    } else {
        let [x] = Tensor::solver(solver, &[&a.broadcast(&joined(&[b.batch_shape(), &[n, n]])), b]);
        x
    };
    let rule = move |g: &Tensor, saved: &[Tensor]| {
        let of_b = substitute(&saved[0].t(), g, !upper, unit);
        let of_a = -summed_products(&of_b, &saved[2], &saved[0]);
        vec![if upper { of_a.triu(i64::from(unit)) } else { of_a.tril(-i64::from(unit)) }, of_b]
    };
    x.recorder().wrt_all(&[a, b], Arc::new(rule)).done()
}

impl Tensor {
    /// Calls `solve` with the right-hand sides as matrices in the common batch shape, and gives vectors for vectors.
    #[track_caller]
    pub(super) fn with_sides(&self, b: &Tensor, takes_vectors: bool, solve: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        require_alike(self, b);
        let are_vectors = takes_vectors && (b.ndim() == 1 || *b.shape() == self.shape()[..self.ndim() - 1]);
        let sides = if are_vectors { b.widened().unsqueeze(-1) } else { b.widened() };
        let fits = sides.ndim() >= 2 && sides.size(-2) == self.size(-2);
        let Some(batch) = fits.then(|| layout::broadcast(self.batch_shape(), sides.batch_shape())).flatten() else {
            fail!(
                "{:?} are not right-hand sides for {:?}: the rows must agree, and the batches broadcast",
                b.shape(),
                self.shape()
            )
        };
        let x = solve(&sides.broadcast(&joined(&[&batch, &sides.shape()[sides.ndim() - 2..]])));
        if are_vectors { x.squeeze(-1) } else { x }.into_dtype(self.dtype())
    }

    /// The `x` with `self · x = b`. That is a matrix of right-hand sides, or one vector for each of these matrices.
    ///
    /// A singular matrix gives [`Error::Singular`](crate::Error::Singular) when the result is read.
    #[track_caller]
    pub fn solve(&self, b: &Tensor) -> Tensor {
        let (_op, a) = self.enter_squares("solve");
        let lu = Lu::of(&a).checked();
        self.with_sides(b, true, |b| lu.solve(&a, b, false))
    }

    /// The `x` with `self · x = b`, reading only the upper or the lower triangle.
    #[track_caller]
    pub fn solve_triangular(&self, b: &Tensor, upper: bool) -> Tensor {
        let (_op, a) = self.enter_squares("solve_triangular");
        self.with_sides(b, false, |b| substitute(&a, b, upper, false))
    }

    /// The inverse. A singular matrix gives [`Error::Singular`](crate::Error::Singular) when the result is read.
    #[track_caller]
    pub fn inv(&self) -> Tensor {
        let (_op, a) = self.enter_squares("inv");
        Lu::of(&a).checked().solve(&a, &a.identities([a.size(-1); 2]), false).into_dtype(self.dtype())
    }

    /// The determinant.
    #[track_caller]
    pub fn det(&self) -> Tensor {
        let (_op, a) = self.enter_squares("det");
        Lu::of(&a).determinant(&a).into_dtype(self.dtype())
    }

    /// The determinant's sign, and the logarithm of its magnitude.
    #[track_caller]
    pub fn slogdet(&self) -> (Tensor, Tensor) {
        let (_op, a) = self.enter_squares("slogdet");
        let lu = Lu::of(&a);
        let (pivots, rule) = (lu.factors.main_diagonal(), |g: &Tensor, saved: &[Tensor; 3]| {
            Lu::saved(&saved[1..]).scaled_inverse(&saved[0], g)
        });
        let log = pivots.abs().log().sum_dim(-1).recorder().wrt(&a, [&a, &lu.factors, &lu.order], rule).done();
        super::cast([pivots.sign().prod_dim(-1) * lu.parity(), log], self.dtype()).into()
    }

    /// The lower triangle `L` with `L · Lᵀ = self`, reading only the lower triangle.
    ///
    /// A matrix that has none gives [`Error::NotPositiveDefinite`](crate::Error::NotPositiveDefinite) when the result is read.
    #[track_caller]
    pub fn cholesky(&self) -> Tensor {
        let (_op, a) = self.enter_squares("cholesky");
        let [factor] = Tensor::solver(Solver::Cholesky, &[&a]);
        let has_failed = factor.main_diagonal().gt(lit(0.0)).logical_not().any_keepdim(-1).unsqueeze(-1);
        let rule = |g: &Tensor, factor: &Tensor, []: &[Tensor; 0]| {
            let (upper, half) = (factor.t(), factor.t().matmul(g).tril(0) * lit(0.5));
            substitute(&upper, &substitute(&upper, &(half.tril(-1).t() + half), true, false).t(), true, false)
        };
        let factor = factor.tril(0).failing_where(&has_failed, Check::PositiveDefinite);
        factor.recorder().wrt_result(&a, [], rule).done().into_dtype(self.dtype())
    }

    /// The `x` with `L · Lᵀ · x = self`, for a `factor` from [`cholesky`](Tensor::cholesky).
    #[track_caller]
    pub fn cholesky_solve(&self, factor: &Tensor) -> Tensor {
        let (_op, lower) = factor.enter_squares("cholesky_solve");
        require!(self.ndim() >= 2, "the right-hand sides {:?} are not a matrix", self.shape());
        factor.with_sides(self, false, |b| substitute(&lower.t(), &substitute(&lower, b, false, false), true, false))
    }
}
