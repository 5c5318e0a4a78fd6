//! The standard's attentions, and rotary positions.

use super::{Operator, many, one, windows::padded};
use crate::{
    AttentionOptions, DType, Tensor, embedding,
    onnx::import::{
        call::{Call, bounded, dims, size},
        datum::Datum,
    },
    origin::{fail, require},
    scaled_dot_product_attention,
};

pub(super) const OPS: &[Operator] = &[
    many(
        "Attention",
        "is_causal kv_num_heads q_num_heads qk_matmul_output_mode=0|1|2|3 scale softcap softmax_precision=dtype \
         left_window_size right_window_size",
        attention,
    ),
    one("ai.onnx.preview.FlexAttention", "prob_mod score_mod scale softmax_precision=dtype", flex).unfolded(),
    many(
        "LinearAttention",
        "chunk_size kv_num_heads q_num_heads v_num_heads scale update_rule=linear|gated|delta|gated_delta",
        linear_attention,
    ),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary),
];

/// `[batch, time, heads · features]` as `[batch, heads, time, features]`.
pub(super) fn split_heads(x: &Tensor, heads: usize) -> Tensor {
    let [batch, time, width] = dims(x);
    require!(heads > 0 && width % heads == 0, "{:?} does not have {heads} heads", x.shape());
    x.reshape([batch, time, heads, width / heads]).transpose(1, 2)
}

pub(super) fn join_heads(x: &Tensor) -> Tensor {
    x.transpose(1, 2).flatten(2, 3)
}

/// Each head of `x` as often as it takes to make `heads`.
fn repeated(x: &Tensor, heads: usize) -> Tensor {
    x.repeat_interleave(heads / x.size(1).max(1), 1)
}

fn default_scale(q: &Tensor) -> f64 {
    (q.size(-1) as f64).sqrt().recip()
}

fn attention(c: &Call) -> Vec<Tensor> {
    let is_packed = c.x(0).ndim() == 3;
    let headed = |input, name| if is_packed { split_heads(&c.x(input), c.positive(name)) } else { c.x(input) };
    let q = headed(0, "q_num_heads");
    let [k, v] = [1, 2].map(|input| {
        let new = headed(input, "kv_num_heads");
        c.optional(input + 3).map_or(new.clone(), |past| Tensor::cat(&[past, new], 2))
    });
    let ([_, heads, queries, _], [_, _, keys, _]) = (dims(&q), dims(&k));
    let (past, cap) = (c.optional(4).map_or(0, |past| past.size(2)), c.float("softcap", 0.0));
    let (scale, lengths) = (c.float("scale", default_scale(&q)), c.optional(6).map(|own| own.reshape([-1, 1, 1, 1])));

    let key = c.positions(keys, 0);
    let query = c.positions(queries, 1) + lengths.as_ref().map_or(c.full(&[], past, DType::I64), |own| own - queries);
    let [left, right] = ["left_window_size", "right_window_size"].map(|name| c.int(name, -1));
    // The op knows of causality with one offset for all, and then skips what is hidden.
    let is_plainly_causal = c.flag("is_causal") && lengths.is_none() && !c.wants(3) && past + queries <= keys;
    let mut conditions = vec![
        (c.flag("is_causal") && !is_plainly_causal).then(|| key.le(&query)),
        (left >= 0).then(|| (&query - &key).le(left)),
        (right >= 0).then(|| (&key - &query).le(right)),
        lengths.map(|lengths| key.lt(lengths)),
    ];
    let mut bias = None;
    if let Some(mask) = c.optional(3) {
        // Keys past a short mask are hidden.
        let short = [[0, keys as i64 - mask.size(-1) as i64]];
        match mask.dtype() {
            DType::Bool => conditions.push(Some(padded(&mask, &short, None))),
            _ => {
                bias = Some(padded(&mask.to_dtype(q.dtype()), &short, Some(c.full(&[], f64::NEG_INFINITY, q.dtype()))))
            }
        }
    }
    let visible = conditions.into_iter().flatten().reduce(|a, b| a.logical_and(b));
    let mask = match (visible, bias) {
        (Some(visible), Some(bias)) => Some(visible.if_else(bias, f64::NEG_INFINITY)),
        (visible, bias) => visible.or(bias),
    };

    let mut options = mask.iter().fold(AttentionOptions::new().scale(scale).enable_gqa(true), AttentionOptions::mask);
    options = if is_plainly_causal { options.causal_offset(past) } else { options };
    options = if cap > 0.0 { options.soft_cap(cap) } else { options };
    // Tensor cores round the weights to the values' dtype, which in `f16` is more than the standard allows.
    let dtype = if q.dtype() == DType::F16 { DType::F32 } else { q.dtype() };
    let [wide_q, wide_k, wide_v] = [&q, &k, &v].map(|x| x.to_dtype(dtype));
    let y = scaled_dot_product_attention(&wide_q, &wide_k, &wide_v, options).to_dtype(q.dtype());
    let scores = c.wants(3).then(|| {
        let mode = c.int("qk_matmul_output_mode", 0);
        let scores = q.widened().matmul(&repeated(&k, heads).widened().t()) * scale;
        let scores = if cap > 0.0 && mode >= 1 { (scores / cap).tanh() * cap } else { scores };
        let scores = mask.iter().filter(|_| mode >= 2).fold(scores, |scores, mask| match mask.dtype() {
            DType::Bool => mask.if_else(scores, f64::NEG_INFINITY),
            _ => scores + mask,
        });
        if mode == 3 { softmax_or_zeros(&scores) } else { scores }.to_dtype(q.dtype())
    });
    [if is_packed { join_heads(&y) } else { y }, k, v].into_iter().chain(scores).collect()
}

fn softmax_or_zeros(scores: &Tensor) -> Tensor {
    let is_blind = scores.eq(f64::NEG_INFINITY).all_keepdim(-1);
    is_blind.if_else(0, is_blind.if_else(0, scores).softmax(-1))
}

/// Its subgraphs take the whole matrix of scores, so that is computed.
fn flex(c: &Call) -> Tensor {
    let q = c.x(0);
    let dtype = c.place.dtype(c.dtype("softmax_precision").unwrap_or(q.dtype().computed_in()));
    let [k, v] = [1, 2].map(|input| repeated(&c.x(input), q.size(1)).widened());
    let changed = |name: &str, x: Tensor| match c.attribute(name) {
        Some(_) => match &(c.run)(c.graph(name), vec![Datum::Tensor(x)])[..] {
            [output] => output.tensor(c.place),
            _ => fail!("{name} must have one output"),
        },
        None => x,
    };
    let scores = (q.widened().matmul(&k.t()) * c.float("scale", default_scale(&q))).to_dtype(dtype);
    changed("prob_mod", changed("score_mod", scores).softmax(-1)).to_dtype(v.dtype()).matmul(&v).to_dtype(q.dtype())
}

fn linear_attention(c: &Call) -> Vec<Tensor> {
    let (dtype, rule) = (c.x(0).dtype(), c.text("update_rule", "gated_delta"));
    let heads = c.positive(if c.flag("v_num_heads") { "v_num_heads" } else { "kv_num_heads" });
    let headed = |input, heads| split_heads(&c.x(input).widened(), heads);
    let (q, v) = (headed(0, c.positive("q_num_heads")), headed(2, heads));
    let (q, k) = (repeated(&q, heads.max(q.size(1))), repeated(&headed(1, c.positive("kv_num_heads")), heads));
    let ([batch, readers, times, key_width], [.., width]) = (dims(&q), dims::<4>(&v));
    let decay = rule.starts_with("gated").then(|| headed(4, heads).exp());
    let rate = rule.ends_with("delta").then(|| headed(5, c.x(5).size(-1)));
    let scale = Some(c.float("scale", 0.0)).filter(|&scale| scale != 0.0).unwrap_or(default_scale(&q));

    let first = c.optional(3).unwrap_or_else(|| c.full(&[batch, heads, key_width, width], 0, dtype));
    let mut state = first.widened();
    let mut outputs = vec![c.full(&[batch, readers, 0, width], 0, state.dtype())];
    let mut states = vec![state.unsqueeze(1).narrow(1, 0, 0)];
    // A step takes about as much of the host's memory as this many numbers.
    bounded(&[times, 256]);
    for time in 0..times {
        let now = |x: &Tensor| x.narrow(2, time, 1);
        state = decay.iter().fold(state, |state, decay| state * now(decay).t());
        let update = rate.iter().fold(now(&v), |v, rate| now(rate) * (v - now(&k).matmul(&state)));
        state += now(&k).t() * update;
        outputs.push(now(&q).matmul(&repeated(&state, readers)) * scale);
        states.extend(c.wants(2).then(|| state.unsqueeze(1)));
    }
    let y = join_heads(&Tensor::cat(&outputs, 2)).to_dtype(dtype);
    vec![y, state.to_dtype(first.dtype()), Tensor::cat(&states, 1).to_dtype(first.dtype())]
}

/// Turns the first features of `[batch, heads, time, features]` by angles of `[batch, time, pairs]`.
pub(super) fn rotated(x: &Tensor, [cos, sin]: [Tensor; 2], is_interleaved: bool) -> Tensor {
    let (pairs, [.., features]) = (cos.size(-1), dims::<4>(x));
    let (sizes, dim) = if is_interleaved { ([pairs, 2], -1) } else { ([2, pairs], -2) };
    let (turning, [cos, sin]) = (x.narrow(3, 0, 2 * pairs).unflatten(3, sizes), [cos, sin].map(|own| own.unsqueeze(1)));
    let [a, b] = [0, 1].map(|half| turning.select(dim, half).widened());
    let turned = Tensor::stack(&[&a * &cos - &b * &sin, a * sin + b * cos], dim).flatten(3, 4).to_dtype(x.dtype());
    Tensor::cat(&[turned, x.narrow(3, 2 * pairs, features - 2 * pairs)], 3)
}

fn rotary(c: &Call) -> Tensor {
    let given = c.x(0);
    let x = if given.ndim() == 3 { split_heads(&given, c.positive("num_heads")) } else { given.clone() };
    let pairs = if c.flag("rotary_embedding_dim") { size(c.int("rotary_embedding_dim", 0)) } else { x.size(3) } / 2;
    let angles = [1, 2].map(|input| c.optional(3).map_or(c.x(input), |at| embedding(&at, &c.x(input))));
    let y = rotated(&x, angles.map(|own| own.narrow(-1, 0, pairs)), c.flag("interleaved"));
    if given.ndim() == 3 { join_heads(&y) } else { y }
}
