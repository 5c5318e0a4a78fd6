//! The decompositions into orthogonal matrices, and what stands on them.

use super::cast;
use crate::{
    dtype::DType,
    ir::solver::Solver,
    layout,
    origin::{fail, require},
    tensor::{Tensor, arguments::lit, modes::Modes},
};

/// From the parts of a decomposition and their gradients to the matrix's.
type Rule<const N: usize> = fn([Tensor; N], [Tensor; N]) -> Tensor;

/// Gives the parts of `a`'s decomposition one derivative, by way of a tensor that holds them all.
#[track_caller]
fn jointly<const N: usize>(a: &Tensor, parts: [Tensor; N], rule: Rule<N>) -> [Tensor; N] {
    if !(a.requires_grad() && Modes::current().records_grad) {
        return parts;
    }
    let (dim, shapes) = (a.ndim() - 2, parts.each_ref().map(|part| layout::copied(part.shape())));
    let unpack = move |packed: &Tensor| {
        let rows = packed.split_with_sizes(shapes.each_ref().map(|shape| layout::numel(&shape[dim..])), dim);
        std::array::from_fn(|at| rows[at].view(&shapes[at]))
    };
    let (packed, own) = (Tensor::cat(&parts.map(|part| part.flatten(dim, -1)), dim), unpack.clone());
    unpack(&packed.recorder().wrt_result(a, [], move |g, packed, []| rule(own(packed), own(g))).done())
}

/// For parts with columns that the matrix does not decide.
#[track_caller]
fn refusing<const N: usize>(a: &Tensor, parts: [Tensor; N]) -> [Tensor; N] {
    let refuse =
        |_: &Tensor| -> Tensor { fail!("the further columns have no derivative. Take the reduced decomposition") };
    parts.map(|part| part.with_linear_rule(a, refuse))
}

#[track_caller]
fn skew(x: Tensor) -> Tensor {
    &x - x.t()
}

/// `values[k] - values[j]` at `[j, k]`, to divide by. Equal values add nothing, which is right if only the values are used.
#[track_caller]
fn gaps(values: &Tensor) -> Tensor {
    (values.unsqueeze(-2) - values.unsqueeze(-1)).zeros_as_infinity()
}

#[track_caller]
fn qr(a: &Tensor, complete: bool) -> [Tensor; 2] {
    let [r, q] = Tensor::solver(Solver::Qr { complete }, &[a]);
    let r = r.narrow(-2, 0, q.size(-1)).triu(0);
    [if a.numel() == 0 { a.identities([q.size(-2), q.size(-1)]) } else { q }, r]
}

fn qr_gradient([q, r]: [Tensor; 2], [of_q, of_r]: [Tensor; 2]) -> Tensor {
    let (m, n, inner) = (q.size(-2), r.size(-1), of_r.triu(0).matmul(&r.t()) - q.t().matmul(&of_q));
    let divided = |x: Tensor| r.narrow(-1, 0, m.min(n)).solve_triangular(&x.t(), true).t();
    match m >= n {
        true => divided(q.matmul(&(inner.triu(0) + inner.triu(1).t())) + of_q),
        false => divided(q.matmul(&skew(-inner).tril(0))).shifted(q.ndim() - 1, 0, n) + q.matmul(&of_r.triu(0)),
    }
}

/// U, the values and V, with no derivative. A matrix that is not square is first made so.
#[track_caller]
fn svd(a: &Tensor, full: bool) -> [Tensor; 3] {
    let (m, n) = (a.size(-2), a.size(-1));
    if m < n {
        let [v, values, u] = svd(&a.t(), full);
        return [u, values, v];
    }
    if m == n {
        let [u, v, values] = Tensor::solver(Solver::Svd, &[a]);
        return [u, values, v];
    }
    let [q, r] = qr(a, full);
    let [u, values, v] = svd(&r.narrow(-2, 0, n), full);
    [Tensor::cat(&[q.narrow(-1, 0, n).matmul(&u), q.narrow(-1, n, q.size(-1) - n)], -1), values, v]
}

fn svd_gradient([u, s, v]: [Tensor; 3], [of_u, of_s, of_v]: [Tensor; 3]) -> Tensor {
    let (in_u, in_v, row) = (u.t().matmul(&of_u), v.t().matmul(&of_v), s.unsqueeze(-2));
    let turns = (skew(in_u.clone()) * &row + s.unsqueeze(-1) * skew(in_v.clone())) / gaps(&s.square());
    let inner = u.matmul(&(turns + of_s.diag_embed(0, -2, -1)));
    let outside = |x: &Tensor, of_x: Tensor, in_x: &Tensor| (of_x - x.matmul(in_x)) / row.zeros_as_infinity();
    match u.size(-2).cmp(&v.size(-2)) {
        std::cmp::Ordering::Equal => inner.matmul(&v.t()),
        std::cmp::Ordering::Greater => (inner + outside(&u, of_u, &in_u)).matmul(&v.t()),
        std::cmp::Ordering::Less => inner.matmul(&v.t()) + u.matmul(&outside(&v, of_v, &in_v).t()),
    }
}

#[track_caller]
fn pseudo_inverse(a: &Tensor) -> Tensor {
    // The rule's products are small for a wide matrix.
    if a.size(-2) > a.size(-1) {
        return pseudo_inverse(&a.t()).t();
    }
    let ([u, s, v], size) = (svd(&a.detach(), false), a.size(-1).max(a.size(-2)));
    let epsilon = if a.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let is_noise = s.le(s.shifted(s.ndim() - 1, 0, 1) * (epsilon * size as f64));
    let rule = |g: &Tensor, p: &Tensor, [a]: &[Tensor; 1]| {
        let (left, right) = (g.t().matmul(p).matmul(&p.t()), p.t().matmul(p).matmul(&g.t()));
        let outside = (&left - a.matmul(p).matmul(&left)) + (&right - right.matmul(p).matmul(a));
        outside - p.t().matmul(g).matmul(&p.t())
    };
    (v * s.reciprocal().zero_where(&is_noise).unsqueeze(-2)).matmul(&u.t()).recorder().wrt_result(a, [a], rule).done()
}

impl Tensor {
    /// `(Q, R)`: as many orthonormal columns as the smaller side has, and an upper triangle.
    #[track_caller]
    pub fn qr(&self) -> (Tensor, Tensor) {
        let (_op, a) = self.enter_matrices("qr");
        cast(jointly(&a, qr(&a, false), qr_gradient), self.dtype()).into()
    }

    /// The same with a square `Q`. For a tall matrix it has no gradient.
    #[track_caller]
    pub fn qr_complete(&self) -> (Tensor, Tensor) {
        let (_op, a) = self.enter_matrices("qr_complete");
        if a.size(-2) <= a.size(-1) { self.qr() } else { cast(refusing(&a, qr(&a, true)), self.dtype()).into() }
    }

    /// `(U, S, Vh)`, with the values in descending order. With `full_matrices` both matrices are square, and then they have a
    /// gradient only if this one is too.
    #[track_caller]
    pub fn svd(&self, full_matrices: bool) -> (Tensor, Tensor, Tensor) {
        let (_op, a) = self.enter_matrices("svd");
        let ([u, s, v], k) = (svd(&a.detach(), full_matrices), a.size(-1).min(a.size(-2)));
        let [thin_u, s, thin_v] = jointly(&a, [u.narrow(-1, 0, k), s, v.narrow(-1, 0, k)], svd_gradient);
        let [u, v] = if u.size(-1) == v.size(-1) { [thin_u, thin_v] } else { refusing(&a, [u, v]) };
        cast([u, s, v.t()], self.dtype()).into()
    }

    /// The singular values, in descending order.
    #[track_caller]
    pub fn svdvals(&self) -> Tensor {
        let _op = self.enter_matrices("svdvals");
        self.svd(false).1
    }

    /// The eigenvalues in ascending order, and the eigenvectors as columns, of the symmetric matrix with this lower triangle.
    #[track_caller]
    pub fn eigh(&self) -> (Tensor, Tensor) {
        let (_op, a) = self.enter_squares("eigh");
        let [vectors, values] = Tensor::solver(Solver::Eigh, &[&a]);
        let rule: Rule<2> = |[values, vectors], [of_values, of_vectors]| {
            let turns = skew(vectors.t().matmul(&of_vectors)) * lit(0.5) / gaps(&values);
            vectors.matmul(&(turns + of_values.diag_embed(0, -2, -1))).matmul(&vectors.t())
        };
        cast(jointly(&a, [values, vectors], rule), self.dtype()).into()
    }

    /// The values of [`eigh`](Tensor::eigh).
    #[track_caller]
    pub fn eigvalsh(&self) -> Tensor {
        let _op = self.enter_squares("eigvalsh");
        self.eigh().0
    }

    /// The pseudo-inverse. A singular value counts as zero up to the greatest, times the longer side, times the dtype's ε.
    #[track_caller]
    pub fn pinv(&self) -> Tensor {
        let (_op, a) = self.enter_matrices("pinv");
        pseudo_inverse(&a).into_dtype(self.dtype())
    }

    /// The shortest `x` that brings `self · x` nearest to `b`, which is as in [`solve`](Tensor::solve).
    #[track_caller]
    pub fn lstsq(&self, b: &Tensor) -> Tensor {
        let (_op, a) = self.enter_matrices("lstsq");
        require!(b.ndim() > 0, "the right-hand side is a 0-d tensor");
        self.with_sides(b, true, |b| pseudo_inverse(&a).matmul(b))
    }
}
