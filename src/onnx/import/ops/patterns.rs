//! Recognises a linear layer, an attention or a log-sum-exp that an exporter has spelled out, as its nodes come.
//!
//! Each node still gives its own result, which is never recorded unless something else reads it. So this needs no
//! search of the graph, and sees through whatever shape arithmetic lies between the nodes.

use crate::{
    AttentionOptions, DType, Tensor, layout,
    onnx::import::{
        begun::{Begun, Pattern, Scores},
        call::Call,
        datum::Datum,
    },
    scaled_dot_product_attention,
};
use std::rc::Rc;

fn begun(tensor: Tensor, pattern: Option<Pattern>) -> Datum {
    match pattern {
        Some(pattern) => Datum::Begun(Begun::now(pattern, tensor)),
        None => Datum::Tensor(tensor),
    }
}

fn scores<'a>(c: &'a Call, input: usize) -> Option<(&'a Rc<Begun>, &'a Scores)> {
    let own = c.given(input)?.begun()?;
    if let Pattern::Scores(scores) = &own.pattern { Some((own, scores)) } else { None }
}

/// Whether an op on the two has the shape and dtype of the first.
fn keeps((shape, dtype): (&[usize], DType), other: &Tensor) -> bool {
    other.dtype() == dtype && layout::stretches_to(other.shape(), shape)
}

fn masked(scores: &Scores, mask: Tensor) -> Pattern {
    let mask = scores.mask.iter().fold(mask, |mask, earlier| earlier + mask);
    Pattern::Scores(Scores { mask: Some(mask), ..scores.clone() })
}

/// The fused op skips the roundings to halves that the file has between its nodes. For a few keys that buys nothing.
fn gains(k: &Tensor) -> bool {
    !k.dtype().is_half() || k.size(-2) >= 16
}

fn unscaled(c: &Call, input: usize) -> (Tensor, f64) {
    match c.datum(input).pattern() {
        Some(Pattern::Scaled(x, factor)) => (x.clone(), *factor),
        _ => (c.x(input), 1.0),
    }
}

pub(super) fn matmul(c: &Call) -> Datum {
    if let Some(Pattern::Weights(Scores { q, k, scale, mask })) = c.datum(0).pattern()
        && let v = c.x(1)
        && (v.ndim(), v.dtype()) == (q.ndim(), q.dtype())
        && v.numel() > 0
        && gains(k)
    {
        let options = mask.iter().fold(AttentionOptions::new().scale(*scale), AttentionOptions::mask);
        return Datum::Tensor(scaled_dot_product_attention(q, k, &v, options));
    }
    let [(a, of_a), (b, of_b)] = [0, 1].map(|input| unscaled(c, input));
    let (operands, place) = ([0, 1].map(|input| c.datum(input).clone()), c.place);
    let product = move || operands[0].tensor(place).matmul(&operands[1].tensor(place));
    let (&[ref outer @ .., rows, terms], &[ref others @ .., depth, columns]) = (a.shape(), b.shape()) else {
        return Datum::Tensor(product());
    };
    let fits = a.dtype().is_float() && a.dtype() == b.dtype() && terms == depth && a.numel() > 0 && columns > 0;
    let Some(batch) = layout::broadcast(outer, others).filter(|batch| fits && !batch.contains(&0)) else {
        return Datum::Tensor(product());
    };
    let (shape, dtype, scale) = (layout::joined(&[&batch, &[rows, columns]]), a.dtype(), of_a * of_b);
    let pattern = match others.len() {
        0 => Pattern::Product([c.x(0), c.x(1)]),
        rank if rank == outer.len() && scale.is_normal() => {
            Pattern::Scores(Scores { k: b.t(), q: a, scale, mask: None })
        }
        _ => return Datum::Tensor(product()),
    };
    Datum::Begun(Begun::later(pattern, (&shape, dtype), None, product))
}

pub(super) fn add(c: &Call) -> Datum {
    for own in 0..2 {
        if let Some(Pattern::Product([x, matrix])) = c.datum(own).pattern()
            && let bias = c.x(1 - own)
            && bias.shape() == &matrix.shape()[1..]
            && bias.dtype() == matrix.dtype()
        {
            let (terms, shape) = (matrix.size(0), &c.datum(own).begun().expect("it has a pattern").shape);
            return Datum::Tensor(bias.addmm(&x.reshape([x.numel() / terms, terms]), matrix).reshape(&shape[..]));
        }
        if let Some((begun, scores)) = scores(c, own)
            && let mask = c.x(1 - own)
            && keeps((&begun.shape, begun.dtype), &mask)
        {
            return Datum::Begun(begun.then(masked(scores, mask.clone()), |scores| scores + mask));
        }
    }
    Datum::Tensor(c.x(0) + c.x(1))
}

/// PyTorch's exporter transposes keys as a stack of matrices. Stacking the heads would copy them.
pub(super) fn reshape(c: &Call, shape: &[usize]) -> Datum {
    let x = if let Some(Pattern::Stacked(x)) = c.datum(0).pattern() { x.clone() } else { c.x(0) };
    match shape {
        [_, matrix @ ..] if x.ndim() > 3 && matrix == &x.shape()[x.ndim() - 2..] && x.numel() > 0 => stacked(x),
        _ => Datum::Tensor(x.reshape(shape)),
    }
}

pub(super) fn permute(c: &Call, order: &[i64]) -> Datum {
    match c.datum(0).pattern() {
        Some(Pattern::Stacked(x)) if order == [0, 2, 1] => stacked(x.t()),
        _ => Datum::Tensor(c.x(0).permute(order)),
    }
}

fn stacked(x: Tensor) -> Datum {
    let (rows, columns, dtype) = (x.size(-2), x.size(-1), x.dtype());
    let shape = [x.numel() / (rows * columns), rows, columns];
    Datum::Begun(Begun::later(Pattern::Stacked(x.clone()), (&shape, dtype), None, move || x.reshape(shape)))
}

/// For a product, or a quotient if `divides`.
pub(super) fn scaled(c: &Call, op: fn(&Tensor, &Tensor) -> Tensor, divides: bool) -> Datum {
    let begun = (0..if divides { 1 } else { 2 }).find_map(|own| {
        let number = c.known(1 - own)?.to_f64();
        let times = |scale: f64| {
            Some(if divides { scale / number } else { scale * number })
                .filter(|scale| scale.is_normal() && *scale > 0.0)
        };
        let by = c.x(1 - own);
        if let Some((begun, scores)) = scores(c, own) {
            let fits = scores.mask.is_none() && keeps((&begun.shape, begun.dtype), &by);
            let scale = times(scores.scale).filter(|_| fits)?;
            return Some(begun.then(Pattern::Scores(Scores { scale, ..scores.clone() }), move |x| op(&x, &by)));
        }
        let x = c.x(own);
        let factor =
            times(1.0).filter(|_| x.dtype().is_float() && x.ndim() >= 3 && keeps((x.shape(), x.dtype()), &by))?;
        let source = x.clone();
        Some(Begun::later(Pattern::Scaled(x.clone(), factor), (x.shape(), x.dtype()), None, move || op(&source, &by)))
    });
    begun.map_or_else(|| Datum::Tensor(op(&c.x(0), &c.x(1))), Datum::Begun)
}

pub(super) fn select(c: &Call) -> Datum {
    // The attention op gives zeros for a query that sees no key.
    if let (Some(blind), Some(weights)) = (c.datum(0).begun(), c.datum(2).begun())
        && let (Pattern::Blind(tested), Pattern::Weights(scores)) = (&blind.pattern, &weights.pattern)
        && Rc::ptr_eq(tested, weights)
        && c.known(1).is_some_and(|number| number.to_f64() == 0.0)
        && let (blind, zero) = (blind.clone(), c.x(1))
        && keeps((&weights.shape, weights.dtype), &zero)
    {
        return Datum::Begun(weights.then(Pattern::Weights(scores.clone()), move |x| blind.tensor().if_else(zero, x)));
    }
    let condition = c.x(0);
    let result = condition.if_else(c.x(1), c.x(2));
    // A number so low that adding a score leaves it as it is.
    let pattern = [1, 2].into_iter().find_map(|own| {
        let ((begun, scores), low) = (scores(c, own)?, c.x(3 - own));
        let is_low = c.known(3 - own)?.to_f64() <= -1e30 && low.dtype() != DType::F16;
        (is_low && keeps((&begun.shape, begun.dtype), &result))
            .then(|| masked(scores, if own == 1 { condition.if_else(0, &low) } else { condition.if_else(&low, 0) }))
    });
    begun(result, pattern)
}

/// Along the last axis, if its input is scores.
pub(super) fn softmax(c: &Call) -> Option<Datum> {
    let (begun, scores) = scores(c, 0)?;
    Some(Datum::Begun(begun.then(Pattern::Weights(scores.clone()), |x| x.softmax(-1))))
}

pub(super) fn is_nan(c: &Call) -> Datum {
    let Some(own) = c.datum(0).begun().filter(|own| matches!(own.pattern, Pattern::Weights(_))) else {
        return Datum::Tensor(c.x(0).isnan());
    };
    let (weights, like) = (own.clone(), (&*own.shape, DType::Bool));
    Datum::Begun(Begun::later(Pattern::Blind(own.clone()), like, Some(own), move || weights.tensor().isnan()))
}

/// A cast keeps a pattern if it changes nothing, or only widens or rounds on the way through a softmax.
pub(super) fn cast(c: &Call, dtype: DType) -> Datum {
    let is_wide_enough = |scores: &Scores| [scores.q.dtype(), scores.q.dtype().computed_in()].contains(&dtype);
    let pattern = match c.datum(0).begun().map(|own| (own.dtype, &own.pattern)) {
        Some((own, _)) if own == dtype => return c.datum(0).clone(),
        Some((_, Pattern::Scores(scores))) if is_wide_enough(scores) => Some(Pattern::Scores(scores.clone())),
        Some((_, Pattern::Weights(scores))) if is_wide_enough(scores) => Some(Pattern::Weights(scores.clone())),
        _ => None,
    };
    begun(c.x(0).to_dtype(dtype), pattern)
}

pub(super) fn exp(c: &Call) -> Datum {
    begun(c.x(0).exp(), Some(Pattern::Exponential(c.x(0), Vec::new())))
}

pub(super) fn sum(c: &Call, result: Tensor, dims: &[usize]) -> Datum {
    match c.datum(0).pattern() {
        Some(Pattern::Exponential(x, summed)) if summed.is_empty() && !dims.is_empty() && x.numel() > 0 => {
            begun(result, Some(Pattern::Exponential(x.clone(), dims.to_vec())))
        }
        _ => Datum::Tensor(result),
    }
}

pub(super) fn log(c: &Call) -> Tensor {
    match (c.x(0), c.datum(0).pattern()) {
        (sum, Some(Pattern::Exponential(x, dims))) if !dims.is_empty() => {
            log_sum_exp(&x.widened(), dims).reshape(sum.shape()).to_dtype(sum.dtype())
        }
        (x, _) => x.log(),
    }
}

/// The greatest term's one is left out of the sum, which would otherwise round the others away.
pub(super) fn log_sum_exp(x: &Tensor, dims: &[usize]) -> Tensor {
    let greatest = x.detach().max_keepdim(dims);
    let (is_greatest, shifted) = (x.eq(&greatest), x - &greatest);
    let others = (shifted.exp() - is_greatest.to_dtype(x.dtype())).sum_keepdim(dims);
    greatest.isinf().if_else(&greatest, &greatest + (others + (is_greatest.sum_keepdim(dims) - 1)).log1p())
}
