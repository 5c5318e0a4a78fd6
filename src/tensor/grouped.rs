//! Matmuls whose rows are cut into groups by a tensor, which the host never reads.

use super::{Tensor, matmul::require_alike};
use crate::{
    dtype::DType,
    graph::Op,
    ir::op::{Grouping, MapOp},
    origin::{enter, fail, require},
};

/// Each group of the rows of `input` times a matrix of its own, as `F.grouped_mm`.
///
/// `input` is `[rows, k]`, `matrices` is `[groups, k, n]`, and the result is `[rows, n]`. `offsets` has the integer at
/// which each group ends, so they never fall. A group may be empty, and rows after the last give zeros. New offsets build
/// no new plan, and wrong ones are reported as a bad index is.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let matrices = Tensor::from_vec(vec![10.0, 20.0, 30.0], [3, 1, 1]);
/// let offsets = Tensor::from_data(vec![2i64, 2, 3], [3]);
/// assert_eq!(grouped_matmul(&Tensor::ones([4, 1]), &matrices, &offsets).to_vec(), [10.0, 10.0, 30.0, 0.0]);
/// ```
#[track_caller]
pub fn grouped_matmul(input: &Tensor, matrices: &Tensor, offsets: &Tensor) -> Tensor {
    let (_op, x, w) = (enter("grouped_matmul"), input.autocast_down(), matrices.autocast_down());
    let (left, right) = (x.shape(), w.shape());
    require_alike(&x, &w);
    x.require_float();
    x.require_same_device(offsets);
    let (&[rows, k], &[groups, inner, _]) = (left, right) else {
        fail!("{left:?} × {right:?}: these must be [rows, k] and [groups, k, n]")
    };
    require!(k == inner, "{left:?} × {right:?}: the inner sizes {k} and {inner} differ");
    require!(
        offsets.dtype().is_integer() && offsets.shape() == [groups],
        "the offsets are {}{:?}, but {groups} groups need [{groups}] integers",
        offsets.dtype(),
        offsets.shape()
    );
    if let Some((least, most)) = offsets.value.known_range() {
        require!(least >= 0 && most <= rows as i64, "the offsets go from {least} to {most}, past 0 to {rows}");
    }
    let ends = offsets.to_dtype(DType::I64);
    let sizes = (&ends - ends.shifted(0, -1, groups)).checked_for(&[rows + 1], 0);
    by_rows(&x, &w, &sizes.cumsum(0).checked_for(&[rows + 1], 0))
}

#[track_caller]
fn by_rows(x: &Tensor, w: &Tensor, ends: &Tensor) -> Tensor {
    // A gradient is laid out as its operand is, so that an update reads both in order.
    let is_transposed = matches!(w.value.peel(|op| op == Op::Map(MapOp::Cast)).pending_op(), Some(Op::Permute(_)));
    Tensor::record(x.value.grouped_matmul(&w.value, &ends.value, Grouping::Rows))
        .wrt(x, [w, ends], |g, [w, ends]| by_rows(g, &w.transpose(1, 2), ends))
        .wrt(w, [x, ends], move |g, [x, ends]| match is_transposed {
            true => by_terms(g, x, ends).transpose(1, 2),
            false => by_terms(x, g, ends),
        })
        .done()
}

/// `aᵀ · b` over each group of their rows.
#[track_caller]
fn by_terms(a: &Tensor, b: &Tensor, ends: &Tensor) -> Tensor {
    Tensor::record(a.value.grouped_matmul(&b.value, &ends.value, Grouping::Terms))
        .wrt(a, [b, ends], |g, [b, ends]| by_rows(b, &g.transpose(1, 2), ends))
        .wrt(b, [a, ends], |g, [a, ends]| by_rows(a, g, ends))
        .done()
}
