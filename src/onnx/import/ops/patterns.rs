//! Recognises a linear layer, an attention or a log-sum-exp that an exporter has spelled out, as its nodes come.
//!
//! Each node still gives its own result, which is never computed unless something else reads it. So this needs no
//! search of the graph, and sees through whatever shape arithmetic lies between the nodes.

use crate::{
    AttentionOptions, Tensor, linear,
    onnx::import::{
        call::Call,
        datum::{Datum, Pattern, Scores},
    },
    scaled_dot_product_attention,
};
use std::rc::Rc;

fn begun(tensor: Tensor, pattern: Option<Pattern>) -> Datum {
    match pattern {
        Some(pattern) => Datum::Begun(tensor, Rc::new(pattern)),
        None => Datum::Tensor(tensor),
    }
}

/// The scores at an input, if the result has their shape and dtype.
fn scores<'a>(c: &'a Call, input: usize, result: &Tensor) -> Option<&'a Scores> {
    let Datum::Begun(own, pattern) = c.given(input)? else { return None };
    let Pattern::Scores(scores) = &**pattern else { return None };
    (own.shape() == result.shape() && own.dtype() == result.dtype()).then_some(scores)
}

fn masked(scores: &Scores, mask: Tensor) -> Pattern {
    let mask = scores.mask.iter().fold(mask, |mask, earlier| earlier + mask);
    Pattern::Scores(Scores { mask: Some(mask), ..scores.clone() })
}

/// The fused op skips the roundings to halves that the file has between its nodes. For a few keys that buys nothing.
fn gains(k: &Tensor) -> bool {
    !k.dtype().is_half() || k.size(-2) >= 16
}

pub(super) fn matmul(c: &Call) -> Datum {
    let (a, b) = (c.x(0), c.x(1));
    let product = a.matmul(&b);
    if !product.dtype().is_float() || product.numel() == 0 {
        return Datum::Tensor(product);
    }
    let is_batched = a.ndim() >= 3 && a.ndim() == b.ndim();
    match c.datum(0).pattern() {
        Some(Pattern::Weights(Scores { q, k, scale, mask })) if is_batched && q.dtype() == b.dtype() && gains(k) => {
            let options = mask.iter().fold(AttentionOptions::new().scale(*scale), AttentionOptions::mask);
            Datum::Tensor(scaled_dot_product_attention(q, k, &b, options))
        }
        _ if is_batched => begun(product, Some(Pattern::Scores(Scores { q: a, k: b.t(), scale: 1.0, mask: None }))),
        _ => begun(product, (b.ndim() == 2).then(|| Pattern::Product([a, b]))),
    }
}

pub(super) fn add(c: &Call) -> Datum {
    let operands = [c.x(0), c.x(1)];
    for (own, other) in [(0, &operands[1]), (1, &operands[0])] {
        if let Some(Pattern::Product([x, matrix])) = c.datum(own).pattern()
            && other.shape() == &matrix.shape()[1..]
            && other.dtype() == matrix.dtype()
        {
            return Datum::Tensor(linear(x, &matrix.t(), Some(other)));
        }
    }
    let sum = &operands[0] + &operands[1];
    let pattern = (0..2).find_map(|own| Some(masked(scores(c, own, &sum)?, operands[1 - own].to_dtype(sum.dtype()))));
    begun(sum, pattern)
}

/// For a product, or a quotient if `divides`.
pub(super) fn scaled(c: &Call, result: Tensor, divides: bool) -> Datum {
    let pattern = (0..if divides { 1 } else { 2 }).find_map(|own| {
        let (scores, number) = (scores(c, own, &result)?, c.known(1 - own)?.to_f64());
        let scale = if divides { scores.scale / number } else { scores.scale * number };
        let fits = scores.mask.is_none() && scale.is_normal() && scale > 0.0;
        fits.then(|| Pattern::Scores(Scores { scale, ..scores.clone() }))
    });
    begun(result, pattern)
}

pub(super) fn select(c: &Call) -> Datum {
    let condition = c.x(0);
    let result = condition.if_else(c.x(1), c.x(2));
    // The attention op gives zeros for a query that sees no key.
    if let (Some(Pattern::Blind(sequence)), Datum::Begun(weights, pattern)) = (c.datum(0).pattern(), c.datum(2))
        && weights.value.sequence == *sequence
        && weights.shape() == result.shape()
        && c.known(1).is_some_and(|number| number.to_f64() == 0.0)
    {
        return Datum::Begun(result, pattern.clone());
    }
    // A number so low that adding a score leaves it as it is.
    let pattern = [1, 2].into_iter().find_map(|own| {
        let (scores, low) = (scores(c, own, &result)?, c.x(3 - own));
        let is_low = c.known(3 - own)?.to_f64() <= -1e30 && low.dtype() != crate::DType::F16;
        is_low.then(|| masked(scores, if own == 1 { condition.if_else(0, &low) } else { condition.if_else(&low, 0) }))
    });
    begun(result, pattern)
}

pub(super) fn softmax(c: &Call, weights: Tensor, is_along_rows: bool) -> Datum {
    let pattern = scores(c, 0, &weights).filter(|_| is_along_rows).map(|scores| Pattern::Weights(scores.clone()));
    begun(weights, pattern)
}

pub(super) fn is_nan(c: &Call) -> Datum {
    let x = c.x(0);
    let is_weights = matches!(c.datum(0).pattern(), Some(Pattern::Weights(_)));
    begun(x.isnan(), is_weights.then_some(Pattern::Blind(x.value.sequence)))
}

/// A cast keeps a pattern if it changes nothing, or only widens or rounds on the way through a softmax.
pub(super) fn cast(c: &Call, result: Tensor) -> Datum {
    let Datum::Begun(own, pattern) = c.datum(0) else { return Datum::Tensor(result) };
    let keeps = match &**pattern {
        _ if own.dtype() == result.dtype() => true,
        Pattern::Scores(scores) | Pattern::Weights(scores) => {
            [scores.q.dtype(), scores.q.dtype().computed_in()].contains(&result.dtype())
        }
        _ => false,
    };
    if keeps { Datum::Begun(result, pattern.clone()) } else { Datum::Tensor(result) }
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
