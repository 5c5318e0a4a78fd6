//! Scaled dot-product attention.

use super::{
    Tensor, arguments::lit, backward::pull_back, matmul::require_alike, modes::Modes, random::dropout_scalars,
};
use crate::{
    dtype::DType,
    graph::{Attention, Extras, Inputs, Value},
    ir::op::AttentionPart,
    layout::{self, Sizes},
    origin::{enter, fail, require},
};
use smallvec::SmallVec;
use std::sync::Arc;

/// The keyword arguments of [`scaled_dot_product_attention`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    past: Option<usize>,
    mask: Option<Tensor>,
    scale: Option<f64>,
    dropout: f64,
    grouped: bool,
}

impl AttentionOptions {
    /// Every query sees every key.
    pub fn new() -> AttentionOptions {
        AttentionOptions::default()
    }

    /// Query `i` sees keys `0..=i`. The call panics if the lengths differ: say `causal_offset` then.
    pub fn causal(self, causal: bool) -> AttentionOptions {
        AttentionOptions { causal, past: None, ..self }
    }

    /// Query `i` sees keys `0..=past + i`.
    pub fn causal_offset(self, past: usize) -> AttentionOptions {
        AttentionOptions { causal: true, past: Some(past), ..self }
    }

    /// Bool, where true takes part, or floats that are added to the scores. It broadcasts to `[.., queries, keys]`.
    pub fn mask(self, mask: &Tensor) -> AttentionOptions {
        AttentionOptions { mask: Some(mask.clone()), ..self }
    }

    /// The factor on the scores, in place of `1 / √features`.
    pub fn scale(self, scale: f64) -> AttentionOptions {
        AttentionOptions { scale: Some(scale), ..self }
    }

    /// The probability of [`dropout`](super::dropout) on the attention weights. Pass zero outside training.
    pub fn dropout(self, p: f64) -> AttentionOptions {
        AttentionOptions { dropout: p, ..self }
    }

    /// Lets `k` and `v` have fewer heads than `q`, in `[.., heads, time, features]`. Each serves a run of `q`'s.
    pub fn enable_gqa(self, grouped: bool) -> AttentionOptions {
        AttentionOptions { grouped, ..self }
    }
}

/// `softmax(q · kᵀ / √features) · v`, on tensors of `[.., time, features]`. A query that sees no key gives zeros.
#[track_caller]
pub fn scaled_dot_product_attention(q: &Tensor, k: &Tensor, v: &Tensor, options: AttentionOptions) -> Tensor {
    let _op = enter("scaled_dot_product_attention");
    let (q, k, v) = (q.autocast_down(), k.autocast_down(), v.autocast_down());
    q.require_float();
    require_alike(&q, &k);
    require_alike(&q, &v);
    let shapes = || format!("q {:?}, k {:?} and v {:?}", q.shape(), k.shape(), v.shape());
    let ([q_batch @ .., queries, features], [k_batch @ .., keys, k_features], [v_batch @ .., values, v_features]) =
        (q.shape(), k.shape(), v.shape())
    else {
        fail!("{} must each be [.., time, features]", shapes())
    };
    require!(
        features == k_features && keys == values,
        "of {}, q and k must agree in features, k and v in time",
        shapes()
    );
    let (batch, shared) = leading_sizes([q_batch, k_batch, v_batch], options.grouped, shapes);
    require!(
        !options.causal || options.past.is_some() || queries == keys,
        "`causal` is ambiguous for {queries} queries and {keys} keys. Say how many keys come first with `causal_offset`"
    );
    if let Some(mask) = &options.mask {
        q.require_same_device(mask);
        let scores = layout::joined(&[&batch, &[*queries, *keys]]);
        let fits = layout::broadcast(&scores, mask.shape()).is_some_and(|common| *common == *scores);
        require!(fits, "the mask {:?} does not broadcast to the scores' {scores:?}", mask.shape());
        require!(!mask.dtype().is_integer(), "the mask must be bool or float, not {}", mask.dtype());
    }

    let _exact = Modes { autocast: None, ..Modes::current() }.apply();
    let (heads, outer) = batch.split_last().map_or((1, &[][..]), |(heads, outer)| (*heads, outer));
    let [q, k, v] = [(&q, heads), (&k, shared), (&v, shared)]
        .map(|(x, heads)| in_four_dimensions(x, outer, [heads, x.size(-2), x.size(-1)]));
    let mask = options.mask.as_ref().map(|mask| broadcasting(mask, outer));

    let (device, wide) = (q.device(), q.dtype().computed_in());
    let dropout = dropout_scalars(options.dropout, wide, device);
    let has_extras = mask.is_some() || dropout.is_some();
    let past = options.past.filter(|&past| has_extras || past > 0 || queries != keys);
    let position = |number: usize| Value::scalar(number, &[], Attention::position_dtype(*queries, *keys), device);
    let extras = Extras {
        // Only a library needs the scale as a constant.
        scale: options
            .scale
            .filter(|_| has_extras || past.is_some())
            .map(|scale| Value::scalar(scale, &[], wide, device)),
        cap: None,
        past: past.map(|past| position(past.min(*keys))),
        reach: None,
        mask: mask.as_ref().map(|mask| mask.value.clone()),
        sequences: None,
        dropout,
    };
    let scale = options.scale.unwrap_or((*features.max(&1) as f64).sqrt().recip());
    let mut operands: Inputs = [&q, &k, &v].into_iter().map(|x| x.value.clone()).collect();
    let attention = Attention::new(scale, options.causal, Modes::current().tf32, extras, &mut operands);

    let is_trained = |x: &Tensor| x.requires_grad() && Modes::current().records_grad;
    let output = if mask.iter().any(is_trained) || [&q, &k, &v].iter().any(|x| x.numel() == 0) {
        composed(attention, &operands, [&q, &k, &v], mask.as_ref())
    } else {
        whole(attention, operands, [&q, &k, &v])
    };
    output.view(&layout::joined(&[&batch, &[*queries, *v_features]]))
}

/// The output's leading sizes, of which the last counts the heads; and how many heads the keys and values have.
#[track_caller]
fn leading_sizes([q, k, v]: [&[usize]; 3], grouped: bool, shapes: impl Fn() -> String) -> (Sizes, usize) {
    let common = |k: &[usize], v: &[usize]| layout::broadcast(&layout::broadcast(q, k)?, v);
    let batch = match (q.last(), k.last()) {
        (Some(heads), Some(shared)) if grouped && heads != shared => {
            let divides = *shared > 0 && heads % shared == 0 && v.last() == Some(shared);
            require!(divides, "of {}, k and v must agree in heads, and those must divide q's", shapes());
            common(&layout::resized(k, k.len() - 1, 1), &layout::resized(v, v.len() - 1, 1))
        }
        _ => common(k, v),
    };
    let Some(batch) = batch else { fail!("the leading dimensions of {} do not broadcast", shapes()) };
    let [of_k, of_v] = [k, v].map(|sizes| sizes.last().copied().unwrap_or(1));
    (batch, if of_k == 1 { of_v } else { of_k })
}

/// Stretched to `outer` and then `inner`, with the outer dimensions as one.
#[track_caller]
fn in_four_dimensions(x: &Tensor, outer: &[usize], inner: [usize; 3]) -> Tensor {
    let (stretched, shape) = (layout::joined(&[outer, &inner]), layout::joined(&[&[layout::numel(outer)], &inner]));
    if x.numel() == layout::numel(&shape) && x.numel() > 0 {
        x.view(&shape)
    } else {
        x.broadcast(&stretched).view(&shape)
    }
}

/// What broadcasts to the scores, made to do so once their `outer` dimensions are one.
#[track_caller]
fn broadcasting(x: &Tensor, outer: &[usize]) -> Tensor {
    match x.shape().split_last_chunk() {
        Some((own, &inner)) if outer.len() > 1 && layout::numel(own) != 1 => in_four_dimensions(x, outer, inner),
        Some((own, inner)) if own.len() > 1 => x.view(&layout::joined(&[&[1], inner])),
        _ => x.clone(),
    }
}

/// One op, whose gradients are ops too.
#[track_caller]
fn whole(attention: Attention, mut inputs: Inputs, [q, k, v]: [&Tensor; 3]) -> Tensor {
    inputs.push(attention.record(AttentionPart::Stats, inputs.clone()));
    if !Modes::current().records_grad || ![q, k, v].iter().any(|x| x.requires_grad()) {
        return Tensor::new(attention.record(AttentionPart::Output, inputs));
    }
    let rest: SmallVec<[Tensor; 4]> = inputs[3..].iter().cloned().map(Tensor::untracked).collect();
    let saved: SmallVec<[&Tensor; 8]> = [q, k, v].into_iter().chain(&rest).collect();
    let gradients = move |g: &Tensor, saved: &[Tensor]| {
        let inputs: Inputs = saved.iter().chain([g]).map(|x| x.value.clone()).collect();
        if !Modes::current().records_grad {
            let parts = [AttentionPart::ValueGrad, AttentionPart::KeyGrad, AttentionPart::QueryGrad];
            let [v, k, q] = parts.map(|part| Tensor::new(attention.record(part, inputs.clone())));
            return vec![q, k, v];
        }
        // Three nodes of their own, as the operands may be one tensor.
        let operands = [0, 1, 2].map(|at| saved[at].clone().recorder().through(&saved[at]).done());
        let output = composed(attention, &inputs, operands.each_ref(), attention.extras(saved).mask);
        pull_back(&output, g, &operands.each_ref())
    };
    Tensor::record(attention.record(AttentionPart::Output, inputs)).wrt_all(&saved, Arc::new(gradients)).done()
}

/// In plain ops, which have derivatives of every order, by the mask too. `inputs` are those that the op would have.
#[track_caller]
fn composed(attention: Attention, inputs: &[Value], [q, k, v]: [&Tensor; 3], mask: Option<&Tensor>) -> Tensor {
    let times = |a: &Tensor, b: &Tensor, dtype| {
        let folded = a.view(&[k.size(0), k.size(1), q.size(1) / k.size(1).max(1) * q.size(2), a.size(3)]);
        folded.times(b, dtype).view(&layout::resized(q.shape(), 3, b.size(3)))
    };
    let hidden = || lit(f64::NEG_INFINITY);
    let mut scores = times(q, &k.t(), q.dtype().computed_in()) * Tensor::untracked(attention.scale(inputs));
    if let Some(mask) = mask.filter(|mask| mask.dtype() != DType::Bool) {
        scores = &scores + mask.to_dtype(scores.dtype());
    }
    if let Some(visible) = attention.visible(inputs) {
        scores = Tensor::untracked(visible).if_else(&scores, hidden());
    }
    let blind = scores.eq(hidden()).all_keepdim(-1);
    let mut weights = scores.zero_where(&blind).softmax(-1).zero_where(&blind);
    if let Some((dropped, gain)) = attention.dropped(inputs) {
        weights = (weights * Tensor::untracked(gain)).zero_where(&Tensor::untracked(dropped));
    }
    times(&weights.to_dtype(v.dtype()), v, v.dtype())
}
