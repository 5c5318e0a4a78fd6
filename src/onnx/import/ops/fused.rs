//! The fused ops that onnxruntime's optimiser writes.

use super::{
    Operator,
    attention::{join_heads, rotated, split_heads},
    convolution::convolve,
    elementwise::{activation, rounded, swish},
    many,
    norms::layer_statistics,
    one,
    products::{gemm, transposed_if},
    quantized::{dynamic_product, scaled_product},
};
use crate::{
    AttentionOptions, DType, Tensor, embedding, layer_norm, linear,
    onnx::import::call::{Call, dims, size},
    origin::{fail, require},
    rms_norm, scaled_dot_product_attention,
};

pub(super) const OPS: &[Operator] = &[
    one("com.microsoft.Gelu", "", |c| c.x(0).gelu()),
    one("com.microsoft.BiasGelu", "", |c| (c.x(0) + c.x(1)).gelu()),
    one("com.microsoft.FastGelu", "", |c| plus(c.x(0), c.optional(1)).gelu_tanh()),
    one("com.microsoft.QuickGelu", "alpha", |c| rounded(c, |x| swish(&x, c.float("alpha", 1.702)))),
    one("com.microsoft.FusedMatMul", "alpha transA transB transBatchA=0 transBatchB=0", |c| {
        transposed_if(c, "transA", c.x(0)).matmul(&transposed_if(c, "transB", c.x(1))) * c.float("alpha", 1.0)
    }),
    one(
        "com.microsoft.FusedGemm",
        "alpha beta transA transB activation_alpha activation_beta \
         activation=Relu|Tanh|Sigmoid|Softplus|Softsign|LeakyRelu|ThresholdedRelu|Elu|HardSigmoid|ScaledTanh",
        |c| {
            let [mut alphas, mut betas] =
                ["activation_alpha", "activation_beta"].map(|name| c.floats(name).into_iter().flatten().copied());
            activation(c.text("activation", "Affine"), &mut alphas, &mut betas)(&gemm(c))
        },
    ),
    one(
        "com.microsoft.FusedConv",
        "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape pads strides activation_params \
         activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|Clip",
        activated_convolution,
    ),
    many("com.microsoft.SkipLayerNormalization", "epsilon", |c| skip_norm(c, true)),
    many("com.microsoft.SkipSimplifiedLayerNormalization", "epsilon", |c| skip_norm(c, false)).lacking(&[], &[1, 2]),
    many("com.microsoft.EmbedLayerNormalization", "epsilon mask_index_type=0|1", embed),
    many(
        "com.microsoft.Attention",
        "num_heads qkv_hidden_sizes scale mask_filter_value unidirectional do_rotary=0 past_present_share_buffer=0",
        |c| packed_attention(c, &linear(&c.x(0), &c.x(1).t(), c.optional(2).as_ref()), [3, 4, 5]),
    )
    .lacking(&[6], &[]),
    many(
        "com.microsoft.QAttention",
        "num_heads scale mask_filter_value unidirectional do_rotary=0 past_present_share_buffer=0",
        |c| packed_attention(c, &(scaled_product(c, [0, 3, 6], [1, 4, 7]) + c.x(2)), [5, 8, 9]),
    ),
    many("com.microsoft.MultiHeadAttention", "num_heads scale mask_filter_value unidirectional", multi_head)
        .lacking(&[8, 9], &[3]),
    many(
        "com.microsoft.GroupQueryAttention",
        "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved smooth_softmax=0|-1 \
         qk_output=0",
        grouped_query,
    )
    .lacking(&[11, 12, 13, 14, 15, 16], &[3]),
    one(
        "com.microsoft.RotaryEmbedding",
        "interleaved num_heads rotary_embedding_dim scale=1 is_packed_batching=0",
        rotary,
    ),
    one("com.microsoft.DynamicQuantizeMatMul", "", |c| plus(dynamic_product(c), c.optional(4))),
    one("com.microsoft.MatMulIntegerToFloat", "", |c| plus(scaled_product(c, [0, 2, 4], [1, 3, 5]), c.optional(6))),
];

fn plus(x: Tensor, other: Option<Tensor>) -> Tensor {
    other.into_iter().fold(x, |x, other| x + other)
}

fn activated_convolution(c: &Call) -> Tensor {
    let y = plus(convolve(c, &c.x(0), &c.x(1), c.optional(2).as_ref()), c.optional(3));
    match (c.text("activation", "Affine"), c.floats("activation_params").unwrap_or_default()) {
        ("Clip", &[least, most]) => y.clamp(least, most),
        (name, given) => activation(name, &mut given.iter().copied(), &mut given.iter().copied().skip(1))(&y),
    }
}

fn skip_norm(c: &Call, is_centred: bool) -> Vec<Tensor> {
    let (sum, eps) = (plus(c.x(0) + c.x(1), c.optional(if is_centred { 4 } else { 3 })), c.float("epsilon", 1e-12));
    let y = match is_centred {
        true => layer_norm(&sum, [sum.size(-1)], Some(&c.x(2)), c.optional(3).as_ref(), eps),
        false => rms_norm(&sum, [sum.size(-1)], Some(&c.x(2)), eps),
    };
    let unread = || [sum.clone(), sum.clone()];
    let [mean, scale] = if c.wants(1) || c.wants(2) { layer_statistics(&sum, sum.ndim() - 1, eps) } else { unread() };
    vec![y, mean, scale, sum]
}

fn embed(c: &Call) -> Vec<Tensor> {
    let [batch, time] = dims(&c.x(0));
    let positions = embedding(&c.optional(8).unwrap_or_else(|| c.positions(time, 0)), &c.x(3));
    let sum = plus(embedding(&c.x(0), &c.x(2)) + positions, c.optional(1).map(|ids| embedding(&ids, &c.x(4))));
    let y = layer_norm(&sum, [sum.size(-1)], Some(&c.x(5)), Some(&c.x(6)), c.float("epsilon", 1e-12));
    let lengths = c.optional(7).map_or(c.full(&[batch], 0, DType::I32), |mask| mask.eq(1).sum_dim(1));
    vec![y, lengths.to_dtype(DType::I32), sum]
}

fn scaled_options(c: &Call) -> AttentionOptions {
    Some(c.float("scale", 0.0)).into_iter().filter(|&own| own != 0.0).fold(AttentionOptions::new(), |o, s| o.scale(s))
}

/// `padding` has each sample's length, or its end and then its start, or a one for each key that it sees.
fn attend(c: &Call, [q, k, v]: [&Tensor; 3], padding: Option<Tensor>, bias: Option<Tensor>) -> Tensor {
    let ([batch, _, queries, _], keys) = (dims(q), k.size(2));
    let added = padding.map(|mask| {
        let (key, per_sample) = (c.positions(keys, 0), |at| mask.narrow(0, at, batch).reshape([batch, 1, 1, 1]));
        let visible = match *mask.shape() {
            [len] if len == batch => key.lt(per_sample(0)),
            [len] if len == 2 * batch => key.lt(per_sample(0)).logical_and(key.ge(per_sample(batch))),
            [samples, len] => mask.gt(0).reshape([samples, 1, 1, len]),
            [_, _, _] => mask.gt(0).unsqueeze(1),
            _ => fail!("a mask of {:?} is unsupported", mask.shape()),
        };
        visible.if_else(0, c.full(&[], c.float("mask_filter_value", -1e4), q.dtype()))
    });
    let mut options =
        added.into_iter().chain(bias).reduce(|a, b| a + b).iter().fold(scaled_options(c), |o, m| o.mask(m));
    if c.flag("unidirectional") {
        options = options.causal_offset(keys.saturating_sub(queries));
    }
    join_heads(&scaled_dot_product_attention(q, k, v, options))
}

/// From the queries, keys and values side by side.
fn packed_attention(c: &Call, packed: &Tensor, [padding, past, bias]: [usize; 3]) -> Vec<Tensor> {
    let given = c.ints("qkv_hidden_sizes").map(|sizes| sizes.iter().copied().map(size).collect());
    let parts = packed.split_with_sizes(given.unwrap_or(vec![packed.size(-1) / 3; 3]), -1);
    require!(parts.len() == 3, "qkv_hidden_sizes must be three sizes");
    let [q, k, v] = [0, 1, 2].map(|part| {
        let new = split_heads(&parts[part], c.positive("num_heads"));
        let past = c.optional(past).filter(|_| part > 0);
        past.map_or(new.clone(), |past| Tensor::cat(&[past.select(0, part - 1), new], 2))
    });
    let y = attend(c, [&q, &k, &v], c.optional(padding), c.optional(bias));
    [y].into_iter().chain(c.wants(1).then(|| Tensor::stack(&[k, v], 0))).collect()
}

fn multi_head(c: &Call) -> Vec<Tensor> {
    let width = c.x(0).size(-1);
    let [q, k, v] = [0, 1, 2].map(|input| {
        let x = c.x(input);
        // Keys and values that come with their heads split are from a cache, and have had their bias.
        if x.ndim() == 4 && input > 0 {
            return x;
        }
        let bias = c.optional(3).map(|bias| bias.narrow(0, input * width, x.size(-1)));
        let new = split_heads(&plus(x, bias), c.positive("num_heads"));
        c.optional(input + 5).filter(|_| input > 0).map_or(new.clone(), |past| Tensor::cat(&[past, new], 2))
    });
    vec![attend(c, [&q, &k, &v], c.optional(4), c.optional(5)), k, v]
}

fn grouped_query(c: &Call) -> Vec<Tensor> {
    let (heads, shared) = (c.positive("num_heads"), c.positive("kv_num_heads"));
    let mut parts = match c.given(1) {
        Some(_) => vec![split_heads(&c.x(0), heads), split_heads(&c.x(1), shared), split_heads(&c.x(2), shared)],
        None => split_heads(&c.x(0), heads + 2 * shared).split_with_sizes([heads, shared, shared], 1),
    };
    let ([batch, _, queries, _], total) = (dims(&parts[0]), c.count(6));
    // The first prompt starts at zero, and may be padded at its end.
    let lengths = c.x(5).to_dtype(DType::I64).reshape([batch, 1]) + 1;
    let starts = if queries == total { Tensor::zeros_like(&lengths) } else { &lengths - queries };
    let positions = starts + c.positions(queries, 0);
    if c.flag("do_rotary") {
        let at = c.optional(9).map_or(positions.clone(), |given| rotary_positions(c, &given, queries));
        let angles = [7, 8].map(|input| embedding(&at, &c.x(input)));
        parts[..2].iter_mut().for_each(|x| *x = rotated(x, angles.clone(), c.flag("rotary_interleaved")));
    }
    let [k, v] = [1, 2].map(|part| {
        let new = &parts[part];
        let past = c.optional(part + 2).unwrap_or_else(|| new.narrow(2, 0, 0));
        let room = super::windows::padded(&past, &[[0, total.saturating_sub(past.size(2)) as i64], [0, 0]], None);
        room.scatter(2, &positions.reshape([batch, 1, queries, 1]).expand(new.shape()), new)
    });
    let (query, key) = (positions.reshape([batch, 1, queries, 1]), c.positions(total, 0));
    let visible = key.le(&query).logical_and(key.lt(lengths.reshape([batch, 1, 1, 1])));
    let window = c.int("local_window_size", -1);
    let visible = if window >= 0 { visible.logical_and((query - key).lt(window)) } else { visible };
    let mask = c.optional(10).map_or(visible.clone(), |bias| visible.if_else(bias, f64::NEG_INFINITY));
    let (options, cap) = (scaled_options(c).mask(&mask).enable_gqa(true), c.float("softcap", 0.0));
    let options = if cap > 0.0 { options.soft_cap(cap) } else { options };
    let y = scaled_dot_product_attention(&parts[0], &k.narrow(2, 0, total), &v.narrow(2, 0, total), options);
    vec![join_heads(&y), k, v]
}

/// One number is where they start.
fn rotary_positions(c: &Call, given: &Tensor, times: usize) -> Tensor {
    if given.numel() == 1 { given.reshape([1, 1]) + c.positions(times, 0) } else { given.clone() }
}

fn rotary(c: &Call) -> Tensor {
    let (given, turning) = (c.x(0), size(c.int("rotary_embedding_dim", 0)));
    let pairs = if turning > 0 { turning / 2 } else { c.x(2).size(1) };
    let heads = || if c.flag("num_heads") { c.positive("num_heads") } else { given.size(2) / (2 * pairs).max(1) };
    let x = if given.ndim() == 3 { split_heads(&given, heads()) } else { given.clone() };
    let at = rotary_positions(c, &c.x(1), x.size(2));
    let y = rotated(&x, [2, 3].map(|input| embedding(&at, &c.x(input)).narrow(-1, 0, pairs)), c.flag("interleaved"));
    if given.ndim() == 3 { join_heads(&y) } else { y }
}
