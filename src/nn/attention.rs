//! Multi-head attention with its projections.

use super::{adapter::AdapterSlot, hooks::HookKey, init, module::Leaf, rebuild::settings};
use crate::{
    AttentionOptions, DType, Forward, Linear, Mode, Module, Param, Tensor, Visitor, linear,
    nn::hooks::Hooks,
    origin::{enter, fail, require, require_fraction},
    scaled_dot_product_attention,
};

/// What the queries of a [`MultiheadAttention`] or a transformer may not see. A query that sees nothing gets zeros.
///
/// As in PyTorch's layers, and unlike in [`AttentionOptions::mask`], true *hides* a key. A float mask is added to the
/// scores.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionMasks {
    causal: bool,
    attn_mask: Option<Tensor>,
    key_padding_mask: Option<Tensor>,
}

impl AttentionMasks {
    /// Every query sees every key.
    pub fn new() -> AttentionMasks {
        AttentionMasks::default()
    }

    /// Whether query `i` sees only keys `0..=i`. This needs no mask beside it, but as many queries as keys.
    pub fn causal(self, causal: bool) -> AttentionMasks {
        AttentionMasks { causal, ..self }
    }

    /// `[queries, keys]` or `[batch · heads, queries, keys]`
    pub fn attn_mask(self, mask: &Tensor) -> AttentionMasks {
        AttentionMasks { attn_mask: Some(mask.clone()), ..self }
    }

    /// `[batch, keys]`, or `[keys]` for an input without a batch.
    pub fn key_padding_mask(self, mask: &Tensor) -> AttentionMasks {
        AttentionMasks { key_padding_mask: Some(mask.clone()), ..self }
    }

    /// The same masks for scores of this shape.
    #[track_caller]
    fn options(&self, [batch, heads, queries, keys]: [usize; 4]) -> AttentionOptions {
        let mut masks = [None, None];
        if let Some(mask) = &self.attn_mask {
            masks[0] = Some(match mask.shape() {
                shape if shape == [queries, keys] => mask.clone(),
                shape if shape == [batch * heads, queries, keys] => mask.reshape([batch, heads, queries, keys]),
                shape => fail!(
                    "`attn_mask` is {shape:?}, but it must be [{queries}, {keys}] or [{}, {queries}, {keys}]",
                    batch * heads
                ),
            });
        }
        if let Some(mask) = &self.key_padding_mask {
            require!(
                *mask.shape() == [batch, keys] || (batch == 1 && *mask.shape() == [keys]),
                "`key_padding_mask` is {:?}, but it must be [{batch}, {keys}]",
                mask.shape()
            );
            masks[1] = Some(mask.reshape([batch, 1, 1, keys]));
        }
        for mask in masks.iter_mut().flatten() {
            require!(!mask.dtype().is_integer(), "a mask must be bool or float, not {}", mask.dtype());
            if mask.dtype() == DType::Bool {
                *mask = mask.logical_not();
            }
        }
        AttentionOptions::new().causal(self.causal).masks(masks)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Config {
    pub embed_dim: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub kdim: usize,
    pub vdim: usize,
    pub dropout: f64,
    pub bias: bool,
    pub batch_first: bool,
}

impl Config {
    pub fn new(embed_dim: usize, heads: usize) -> Config {
        let (kdim, vdim) = (embed_dim, embed_dim);
        Config { embed_dim, heads, kv_heads: heads, kdim, vdim, dropout: 0.0, bias: true, batch_first: false }
    }

    /// Those of the projected queries, keys and values.
    fn widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * (self.embed_dim / self.heads))
    }
}

/// Attention with several heads, and the projections before and after it. `forward` is self-attention with no mask.
///
/// Inputs are `[time, batch, features]` or `[time, features]`. The parameters are PyTorch's: `in_proj_weight`,
/// `in_proj_bias` and `out_proj`, or with another `kdim` or `vdim`, `q_proj_weight` and its like in place of the first.
/// [`Lora`](crate::Lora) knows the three inputs' projections as `q_proj`, `k_proj` and `v_proj`.
#[derive(Debug, Module)]
pub struct MultiheadAttention {
    in_proj_weight: Option<Param>,
    q_proj_weight: Option<Param>,
    k_proj_weight: Option<Param>,
    v_proj_weight: Option<Param>,
    in_proj_bias: Option<Param>,
    out_proj: Linear,
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    mode: Mode,
    #[module(skip)]
    config: Config,
}

/// Some rows of an input's weight, as a place for an adapter.
#[derive(Debug)]
struct Projection(Param, AdapterSlot);

impl Module for Projection {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.show(Leaf::Linear { weight: &self.0, slot: &self.1 });
        self.1.visit(visitor);
    }

    fn hook_key(&self) -> Option<HookKey> {
        None
    }
}

settings! {
    MultiheadAttention:
    /// The probability of dropout on the attention weights.
    dropout(f64);
    /// With biases or without.
    bias(bool);
    /// Whether inputs and the output are `[batch, time, features]`.
    batch_first(bool);
    /// The heads of the keys and values, each shared by a run of the queries' heads. Their projections are that much
    /// smaller.
    kv_heads(usize);
    /// The features of the keys.
    kdim(usize);
    /// The features of the values.
    vdim(usize);
}

impl MultiheadAttention {
    /// With biases, which start at zero, and no dropout.
    #[track_caller]
    pub fn new(embed_dim: usize, heads: usize) -> MultiheadAttention {
        let _op = enter("MultiheadAttention::new");
        MultiheadAttention::build(Config::new(embed_dim, heads))
    }

    #[track_caller]
    pub(super) fn build(config: Config) -> MultiheadAttention {
        let Config { embed_dim, heads, kv_heads, kdim, vdim, dropout, bias, .. } = config;
        require!(
            embed_dim > 0 && heads > 0 && embed_dim % heads == 0,
            "{heads} heads do not divide {embed_dim} features"
        );
        require!(kv_heads > 0 && heads % kv_heads == 0, "{kv_heads} key and value heads do not divide {heads} heads");
        require_fraction("probability", dropout);
        let weight = |rows, columns| Param::new(Tensor::xavier_uniform([rows, columns], columns, rows));
        let (widths, is_packed) = (config.widths(), [kdim, vdim] == [embed_dim; 2]);
        let (rows, out_proj) = (widths.iter().sum(), Linear::new(embed_dim, embed_dim).bias(bias));
        out_proj.bias.iter().for_each(|bias| init::constant(bias, 0.0));
        let in_proj_weight = is_packed.then(|| weight(rows, embed_dim));
        let [q_proj, k_proj, v_proj] = [(0, embed_dim), (1, kdim), (2, vdim)].map(|(part, inputs)| {
            let start = if is_packed { widths[..part].iter().sum() } else { 0 };
            let slot = AdapterSlot::for_rows(Some(start..start + widths[part]));
            Projection(in_proj_weight.clone().unwrap_or_else(|| weight(widths[part], inputs)), slot)
        });
        let [q_proj_weight, k_proj_weight, v_proj_weight] =
            [&q_proj, &k_proj, &v_proj].map(|own| (!is_packed).then(|| own.0.clone()));
        MultiheadAttention {
            in_proj_weight,
            q_proj_weight,
            k_proj_weight,
            v_proj_weight,
            q_proj,
            k_proj,
            v_proj,
            in_proj_bias: bias.then(|| Param::new(Tensor::zeros([rows]))),
            out_proj,
            mode: Mode::new(),
            config,
        }
    }

    /// What each query takes from the values. Unlike PyTorch's, it does not also give the attention weights.
    #[track_caller]
    pub fn forward_with(&self, query: &Tensor, key: &Tensor, value: &Tensor, masks: AttentionMasks) -> Tensor {
        let (_op, Config { embed_dim, heads, kv_heads, batch_first, .. }) =
            (enter("multihead_attention"), self.config.clone());
        let (is_batched, batch_dim) = (query.ndim() == 3, usize::from(!batch_first));
        let inputs = [("query", query, embed_dim), ("key", key, self.config.kdim), ("value", value, self.config.vdim)];
        for (name, x, features) in inputs {
            require!(
                (2..=3).contains(&x.ndim()) && x.ndim() == query.ndim() && x.size(-1) == features,
                "the {name} is {:?}, but each input must be [{}, {features}], or each [time, {features}]",
                x.shape(),
                if batch_first { "batch, time" } else { "time, batch" }
            );
            require!(
                !is_batched || x.size(batch_dim) == query.size(batch_dim),
                "the query {:?} and the {name} {:?} differ in dimension {batch_dim}, the batch. Is `batch_first` right?",
                query.shape(),
                x.shape()
            );
        }

        // Each as `[batch, heads, time, features]`.
        let split = |x: &Tensor, own_heads: usize| {
            let x = if is_batched { x.clone() } else { x.unsqueeze(batch_dim) };
            x.reshape([x.size(0), x.size(1), own_heads, embed_dim / heads]).permute([batch_dim, 2, 1 - batch_dim, 3])
        };
        let mut projected = self.project([query, key, value]);
        for ((own, input), output) in
            [&self.q_proj, &self.k_proj, &self.v_proj].iter().zip([query, key, value]).zip(&mut projected)
        {
            *output = own.1.adapt(input, output.clone());
        }
        let (q, k, v) = (split(&projected[0], heads), split(&projected[1], kv_heads), split(&projected[2], kv_heads));
        let options = masks.options([q.size(0), heads, q.size(2), k.size(2)]).enable_gqa(true);
        let options = options.dropout(if self.mode.is_training() { self.config.dropout } else { 0.0 });
        let mixed = scaled_dot_product_attention(&q, &k, &v, options);
        Hooks::of(self.hook_key()).apply(
            self.out_proj
                .forward(&mixed.permute(if batch_first { [0, 2, 1, 3] } else { [2, 0, 1, 3] }).reshape(query.shape())),
        )
    }

    #[track_caller]
    fn project(&self, inputs: [&Tensor; 3]) -> Vec<Tensor> {
        let (widths, bias) = (self.config.widths(), self.in_proj_bias.as_ref().map(Param::tensor));
        let weights = match self.in_proj_weight.as_ref().map(Param::tensor) {
            Some(packed) if inputs.iter().all(|x| std::ptr::eq(*x, inputs[0])) => {
                return linear(inputs[0], &packed, bias.as_ref()).split_with_sizes(widths, -1);
            }
            Some(packed) => packed.split_with_sizes(widths, 0),
            None => [&self.q_proj_weight, &self.k_proj_weight, &self.v_proj_weight]
                .into_iter()
                .flatten()
                .map(Param::tensor)
                .collect(),
        };
        let (biases, mut projected) = (bias.map(|bias| bias.split_with_sizes(widths, 0)), Vec::new());
        for (at, x) in inputs.into_iter().enumerate() {
            projected.push(linear(x, &weights[at], biases.as_ref().map(|biases| &biases[at])));
        }
        projected
    }
}

impl Forward for MultiheadAttention {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_with(x, x, x, AttentionMasks::new())
    }
}
