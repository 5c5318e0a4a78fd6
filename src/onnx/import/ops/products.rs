//! Matrix products.

use super::{Operator, datum, one, patterns};
use crate::{
    Tensor, embedding, linear,
    onnx::import::call::{Call, dims},
};

pub(super) const OPS: &[Operator] = &[
    datum("MatMul", "", patterns::matmul),
    one("Gemm", "alpha beta transA transB", gemm),
    one("Einsum", "equation", |c| Tensor::einsum(c.text("equation", ""), &c.all()).to_dtype(c.x(0).dtype())),
    one("GroupedMatMul", "transB", grouped),
    one("Det", "", |c| c.x(0).widened().det().to_dtype(c.x(0).dtype())),
];

pub(super) fn transposed_if(c: &Call, name: &str, x: Tensor) -> Tensor {
    if c.flag(name) && x.ndim() > 1 { x.t() } else { x }
}

pub(super) fn gemm(c: &Call) -> Tensor {
    let (a, alpha, beta) = (transposed_if(c, "transA", c.x(0)), c.float("alpha", 1.0), c.float("beta", 1.0));
    let weight = if c.flag("transB") { c.x(1) } else { c.x(1).t() };
    let ([outputs, _], bias) = (dims(&weight), c.optional(2).filter(|_| beta != 0.0));
    if alpha == 1.0 && bias.as_ref().is_none_or(|bias| beta == 1.0 && bias.shape() == [outputs]) {
        return linear(&a, &weight, bias.as_ref());
    }
    let scaled = |x: Tensor, factor: f64| if factor == 1.0 { x } else { x * factor };
    let product = scaled(linear(&a.widened(), &weight.widened(), None), alpha);
    bias.into_iter().fold(product, |y, bias| &y + scaled(bias.widened(), beta).expand(y.shape())).to_dtype(a.dtype())
}

/// Sorts the selections by their groups, so that each matrix is read once.
fn grouped(c: &Call) -> Tensor {
    let (x, matrices, choices) = (c.x(0), transposed_if(c, "transB", c.x(1)), c.x(2));
    let ([rows, picks], [groups, _, outputs]) = (dims(&choices), dims(&matrices));
    if choices.numel() == 0 {
        return c.full(&[rows, picks, outputs], 0, x.dtype());
    }
    let (chosen, order) = c.positions(groups, 0).index_select(0, &choices.flatten(0, 1)).sort(0);
    let ends = chosen.le(c.positions(groups, 1)).sum_dim(1);
    let sorted = crate::grouped_matmul(&embedding(&order.div_floor(picks), &x.widened()), &matrices.widened(), &ends);
    let y = embedding(&order.argsort(0), &sorted).reshape([rows, picks, outputs]);
    c.optional(3).into_iter().fold(y, |y, bias| y + embedding(&choices, &bias)).to_dtype(x.dtype())
}
