//! Reductions, scans, sorts, the softmax and the losses.

use super::{Operator, datum, elementwise::rounded, many, one, patterns, windows::padded};
use crate::{
    DType, Tensor,
    onnx::import::{
        call::{Call, axes, axis, size},
        datum::{Datum, Place},
    },
    origin::fail,
};

const REDUCE: &str = "axes keepdims noop_with_empty_axes";
const ARG: &str = "axis keepdims select_last_index";
const LOSS: &str = "ignore_index reduction=none|sum|mean";

pub(super) const OPS: &[Operator] = &[
    datum("ReduceSum", REDUCE, |c| patterns::sum(c, reduce(c, |x, dims| x.sum_keepdim(dims)), &reduced_axes(c))),
    one("ReduceProd", REDUCE, |c| reduce(c, |x, dims| x.prod_keepdim(dims))),
    one("ReduceMean", REDUCE, |c| reduce(c, mean)),
    one("ReduceMax", REDUCE, |c| reduce(c, |x, dims| extreme(x, dims, true))),
    one("ReduceMin", REDUCE, |c| reduce(c, |x, dims| extreme(x, dims, false))),
    one("ReduceL1", REDUCE, |c| reduce(c, |x, dims| x.abs().sum_keepdim(dims))),
    one("ReduceL2", REDUCE, |c| reduce(c, |x, dims| real(x).vector_norm_keepdim(2.0, dims))),
    one("ReduceSumSquare", REDUCE, |c| reduce(c, |x, dims| x.square().sum_keepdim(dims))),
    one("ReduceLogSum", REDUCE, |c| reduce(c, |x, dims| real(x).sum_keepdim(dims).log())),
    one("ReduceLogSumExp", REDUCE, |c| reduce(c, |x, dims| real(x).logsumexp_keepdim(dims))),
    one("ArgMax", ARG, |c| position(c, |x, dim| x.argmax_keepdim(dim))),
    one("ArgMin", ARG, |c| position(c, |x, dim| x.argmin_keepdim(dim))),
    one("CumSum", "exclusive reverse", |c| running(c, 0, |x, dim| x.cumsum(dim))),
    one("CumProd", "exclusive reverse", |c| running(c, 1, |x, dim| x.cumprod(dim))),
    one("LogCumSumExp", "axis", |c| c.x(0).logcumsumexp(c.int("axis", 0))),
    many("TopK", "axis k largest sorted", top),
    datum("Softmax", "axis", |c| {
        let rank = c.datum(0).shape().len();
        let fused = (row_axis(c, rank) + 1 == rank).then(|| patterns::softmax(c)).flatten();
        fused.unwrap_or_else(|| Datum::Tensor(by_rows(c, |x, dim| x.softmax(dim))))
    }),
    one("LogSoftmax", "axis", |c| by_rows(c, log_softmax)),
    one("Hardmax", "axis", |c| {
        by_rows(c, |x, dim| x.argmax_keepdim(dim).eq(c.positions(x.size(dim), x.ndim() - 1 - dim)).to_dtype(x.dtype()))
    }),
    one("NegativeLogLikelihoodLoss", LOSS, |c| rounded(c, |x| likelihood_loss(c, &x))),
    many("SoftmaxCrossEntropyLoss", LOSS, |c| {
        let (x, logs) = (c.x(0), log_softmax(&c.x(0).widened(), 1));
        [likelihood_loss(c, &logs), logs].map(|y| y.to_dtype(x.dtype())).into()
    }),
];

fn reduced_axes(c: &Call) -> Vec<usize> {
    let rank = c.datum(0).shape().len();
    let mut dims = axes(&c.setting("axes", 1).unwrap_or_default(), rank);
    dims.sort_unstable();
    dims.dedup();
    if dims.is_empty() && !c.flag("noop_with_empty_axes") { (0..rank).collect() } else { dims }
}

fn reduce(c: &Call, f: fn(&Tensor, &[usize]) -> Tensor) -> Tensor {
    let (x, dims) = (c.x(0), reduced_axes(c));
    // Over no axes the op still squares, takes the log and so on.
    if dims.is_empty() {
        return f(&x.widened().unsqueeze(0), &[0]).squeeze(0).to_dtype(x.dtype());
    }
    let y = f(&x.widened(), &dims).to_dtype(x.dtype());
    if c.int("keepdims", 1) != 0 { y } else { y.squeeze(dims) }
}

fn real(x: &Tensor) -> Tensor {
    if x.dtype().is_float() { x.clone() } else { x.to_dtype(DType::F64) }
}

fn mean(x: &Tensor, dims: &[usize]) -> Tensor {
    let count: usize = dims.iter().map(|&dim| x.shape()[dim]).product();
    if x.dtype().is_float() { x.mean_keepdim(dims) } else { x.sum_keepdim(dims).div_trunc(count) }
}

fn extreme(x: &Tensor, dims: &[usize], is_max: bool) -> Tensor {
    if x.numel() > 0 {
        return if is_max { x.max_keepdim(dims) } else { x.min_keepdim(dims) };
    }
    let (least, most) = x.dtype().extremes();
    let place = Place { device: x.device(), float: None };
    place.full(x.sum_keepdim(dims).shape(), if is_max { least } else { most }, x.dtype())
}

fn position(c: &Call, first: fn(&Tensor, usize) -> Tensor) -> Tensor {
    let x = c.x(0);
    let dim = c.axis(0, x.ndim());
    let at = if c.flag("select_last_index") { -first(&x.flip(dim), dim) + (x.size(dim) - 1) } else { first(&x, dim) };
    if c.int("keepdims", 1) != 0 { at } else { at.squeeze(dim) }
}

fn running(c: &Call, identity: i32, scan: fn(&Tensor, usize) -> Tensor) -> Tensor {
    let x = c.x(0);
    let dim = axis(c.integer(1).unwrap_or_else(|| fail!("the axis is missing")), x.ndim());
    let turned = |x: Tensor| if c.flag("reverse") { x.flip(dim) } else { x };
    let mut pads = vec![[0, 0]; x.ndim()];
    pads[dim] = if c.flag("exclusive") && x.numel() > 0 { [1, -1] } else { [0, 0] };
    let terms = padded(&turned(x.clone()), &pads, Some(c.full(&[], identity, x.dtype())));
    turned(scan(&terms, dim)).to_dtype(x.dtype())
}

fn top(c: &Call) -> Vec<Tensor> {
    let (x, k, dim) = (c.x(0), c.ints("k").map_or_else(|| c.count(1), |_| size(c.int("k", 0))), c.int("axis", -1));
    let (values, positions) = if c.int("largest", 1) != 0 { x.topk(k, dim) } else { x.topk_smallest(k, dim) };
    vec![values, positions]
}

fn row_axis(c: &Call, rank: usize) -> usize {
    c.axis(if c.node.opset < 13 { 1 } else { -1 }, rank)
}

/// Before opset 13 a row is all the dimensions from the axis on.
fn by_rows(c: &Call, f: impl Fn(&Tensor, usize) -> Tensor) -> Tensor {
    let x = c.x(0);
    let dim = row_axis(c, x.ndim());
    if c.node.opset < 13 { f(&x.flatten(dim, -1), dim).reshape(x.shape()) } else { f(&x, dim) }
}

/// Unlike the tensor op, it keeps the log of a probability that is within rounding of one, as the standard asks.
fn log_softmax(x: &Tensor, dim: usize) -> Tensor {
    if x.numel() == 0 {
        return x.clone();
    }
    let shifted = x.widened() - x.detach().max_keepdim(dim);
    (&shifted - patterns::log_sum_exp(&shifted, &[dim])).to_dtype(x.dtype())
}

fn likelihood_loss(c: &Call, logs: &Tensor) -> Tensor {
    let labels = c.x(1);
    let is_ignored = match c.ints("ignore_index") {
        Some(_) => labels.eq(c.int("ignore_index", 0)),
        None => c.full(labels.shape(), 0, DType::Bool),
    };
    let labels = is_ignored.if_else(0, &labels);
    let weights = match c.optional(2) {
        Some(own) => own.widened().index_select(0, &labels.flatten(0, -1)).reshape(labels.shape()),
        None => c.full(labels.shape(), 1, logs.dtype()),
    };
    let losses = is_ignored.if_else(0, -logs.gather(1, &labels.unsqueeze(1)).squeeze(1) * &weights);
    match c.text("reduction", "mean") {
        "none" => losses,
        "sum" => losses.sum(),
        _ => losses.sum() / is_ignored.if_else(0, weights).sum(),
    }
}
