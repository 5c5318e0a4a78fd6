//! Scaled dot-product attention.

use super::{
    Tensor, arguments::lit, backward::pull_back, composite::expand, dropout, matmul::require_alike, modes::Modes,
};
use crate::{
    dtype::DType,
    graph::{Composite, Value},
    ir::op::{Attention, AttentionPart},
    layout,
    origin::{enter, fail, require},
};
use std::borrow::Cow;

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

    /// The probability of [`dropout`] on the attention weights. Pass zero outside training.
    pub fn dropout(self, p: f64) -> AttentionOptions {
        AttentionOptions { dropout: p, ..self }
    }

    /// Lets `k` and `v` have fewer heads than `q`, in `[.., heads, time, features]`. Each serves a run of `q`'s.
    pub fn enable_gqa(self, grouped: bool) -> AttentionOptions {
        AttentionOptions { grouped, ..self }
    }
}

/// `softmax(q · kᵀ / √features) · v`, on tensors of `[.., time, features]`. A query that sees no key gives zeros.
///
/// With no mask or dropout, the scores are never stored whole for halves on CUDA, or for halves and `f32` on the CPU.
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
    if let (true, Some(heads), Some(shared)) = (options.grouped, q_batch.last(), k_batch.last())
        && heads != shared
    {
        let divides = *shared > 0 && heads % shared == 0 && v_batch.last() == Some(shared);
        require!(divides, "of {}, k and v must agree in heads, and those must divide q's", shapes());
        return grouped([&q, &k, &v], AttentionOptions { grouped: false, ..options });
    }
    let Some(batch) = layout::broadcast(q_batch, k_batch).and_then(|batch| layout::broadcast(&batch, v_batch)) else {
        fail!("the leading dimensions of {} do not broadcast", shapes())
    };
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
    let scale = options.scale.unwrap_or((*features.max(&1) as f64).sqrt().recip());
    let past = options.causal.then(|| options.past.unwrap_or(0));
    let [q, k, v] = [&*q, &*k, &*v].map(|x| match x.shape().split_at(x.ndim() - 2) {
        (own, last) if *own != *batch => Cow::Owned(x.broadcast(&layout::joined(&[&batch, last]))),
        _ => Cow::Borrowed(x),
    });
    let is_aligned = past.is_none() || (past == Some(0) && queries == keys);
    if options.mask.is_some() || options.dropout != 0.0 || !is_aligned || [&q, &k, &v].iter().any(|x| x.numel() == 0) {
        let (scale, shape) = (q.as_wide(scale), layout::resized(q.shape(), q.ndim() - 1, *v_features));
        let is_plain = past.is_none() && options.dropout == 0.0 && !Modes::current().tf32;
        let mask = options.mask.as_ref().filter(|_| is_plain);
        let whole = mask.and_then(|mask| Tensor::composite(&MASKED, &[&q, &k, &v, &scale, mask], &shape, q.dtype()));
        return whole.unwrap_or_else(|| composed([&q, &k, &v], &scale, past, options.mask.as_ref(), options.dropout));
    }
    let heads = batch.last().copied().unwrap_or(1);
    let [q, k, v] = [q, k, v].map(|x| x.view(&[layout::numel(&batch) / heads, heads, x.size(-2), x.size(-1)]));
    let attention = Attention { causal: options.causal, tf32: Modes::current().tf32, scale: scale.to_bits() };
    fused(attention, [&q, &k, &v]).view(&layout::joined(&[&batch, &[*queries, *v_features]]))
}

#[track_caller]
fn grouped([q, k, v]: [&Tensor; 3], options: AttentionOptions) -> Tensor {
    let (heads, shared) = (q.size(-3), k.size(-3));
    let is_same_for_heads = |mask: &Tensor| mask.shape().iter().rev().skip(1).take(2).all(|&size| size == 1);
    if q.size(-2) > 1 || q.numel() == 0 || options.causal || !options.mask.iter().all(is_same_for_heads) {
        let [k, v] = [k, v].map(|x| x.repeat_interleave(heads / shared, -3));
        return scaled_dot_product_attention(q, &k, &v, options);
    }
    // With one query, the heads of a group stand as queries of one head, and the keys and values are not copied.
    let regrouped =
        |x: &Tensor, sizes: [usize; 2]| x.view(&layout::joined(&[&x.shape()[..x.ndim() - 3], &sizes, &[x.size(-1)]]));
    regrouped(&scaled_dot_product_attention(&regrouped(q, [shared, heads / shared]), k, v, options), [heads, 1])
}

#[track_caller]
fn fused(attention: Attention, [q, k, v]: [&Tensor; 3]) -> Tensor {
    let stats = Tensor::new(attention.record(AttentionPart::Stats, &[&q.value, &k.value, &v.value]));
    let output = attention.record(AttentionPart::Output, &[&q.value, &k.value, &v.value, &stats.value]);
    let parts = [AttentionPart::QueryGrad, AttentionPart::KeyGrad, AttentionPart::ValueGrad];
    let mut recorder = Tensor::record(output);
    for (at, operand) in [q, k, v].into_iter().enumerate() {
        recorder = recorder.wrt_result(operand, [q, k, v, &stats], move |g, output, [q, k, v, stats]| {
            if !Modes::current().records_grad {
                return Tensor::new(attention.record(parts[at], &[q, k, v, stats, output, g].map(|x| &x.value)));
            }
            // Three nodes of their own, as the operands may be one tensor.
            let operands = [q, k, v].map(|x| x.clone().recorder().through(x).done());
            let output = composed(
                operands.each_ref(),
                &q.as_wide(f64::from_bits(attention.scale)),
                attention.causal.then_some(0),
                None,
                0.0,
            );
            pull_back(&output, g, &[&operands[at]]).remove(0)
        });
    }
    recorder.done()
}

/// `(q, k, v, scale, mask)`
static MASKED: Composite = Composite {
    name: "attention",
    expand: |x| expand(x, |x| composed([&x[0], &x[1], &x[2]], &x[3], None, Some(&x[4]), 0.0)),
};

#[track_caller]
fn composed([q, k, v]: [&Tensor; 3], scale: &Tensor, past: Option<usize>, mask: Option<&Tensor>, p: f64) -> Tensor {
    let mut scores = q.times(&k.t(), q.dtype().computed_in()) * scale;
    let hidden = || lit(f64::NEG_INFINITY);
    if let Some(past) = past {
        let [query, key] =
            [0, 1].map(|dim| Tensor::new(Value::positions(scores.size(dim as i64 - 2), dim, 2, q.device())));
        scores = scores.masked_fill(&key.gt(query + past.min(scores.size(-1))), hidden());
    }
    scores = match mask {
        Some(mask) if mask.dtype() == DType::Bool => mask.if_else(&scores, hidden()),
        Some(mask) => &scores + mask.to_dtype(scores.dtype()),
        None => scores,
    };
    let blind = scores.eq(hidden()).all_keepdim(-1);
    dropout(&scores.zero_where(&blind).softmax(-1).zero_where(&blind), p, true).to_dtype(v.dtype()).times(v, v.dtype())
}
