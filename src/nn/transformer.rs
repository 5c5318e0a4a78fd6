//! The transformer of "Attention Is All You Need", with PyTorch's parts and names.

use super::{
    attention, init,
    rebuild::{settings, succeeding},
};
use crate::{
    AttentionMasks, Dropout, Forward, LayerNorm, Linear, Module, MultiheadAttention, Tensor, nn::hooks::Hooks,
    origin::enter,
};

#[derive(Clone, Debug)]
struct Config {
    d_model: usize,
    heads: usize,
    dim_feedforward: usize,
    dropout: f64,
    activation: fn(&Tensor) -> Tensor,
    layer_norm_eps: f64,
    batch_first: bool,
    norm_first: bool,
    bias: bool,
    num_encoder_layers: usize,
    num_decoder_layers: usize,
}

impl Config {
    fn new(d_model: usize, heads: usize) -> Config {
        Config {
            d_model,
            heads,
            dim_feedforward: 2048,
            dropout: 0.1,
            activation: Tensor::relu,
            layer_norm_eps: 1e-5,
            batch_first: false,
            norm_first: false,
            bias: true,
            num_encoder_layers: 6,
            num_decoder_layers: 6,
        }
    }

    #[track_caller]
    fn attention(&self) -> MultiheadAttention {
        let Config { dropout, bias, batch_first, .. } = *self;
        let plain = attention::Config::new(self.d_model, self.heads);
        MultiheadAttention::build(attention::Config { dropout, bias, batch_first, ..plain })
    }

    fn linears(&self) -> [Linear; 2] {
        let (narrow, wide) = (self.d_model, self.dim_feedforward);
        [Linear::new(narrow, wide).bias(self.bias), Linear::new(wide, narrow).bias(self.bias)]
    }

    fn norm(&self) -> LayerNorm {
        LayerNorm::new(self.d_model).eps(self.layer_norm_eps).bias(self.bias)
    }

    /// What a block reads: its input, after the norm if that comes first.
    #[track_caller]
    fn before(&self, x: &Tensor, norm: &LayerNorm) -> Tensor {
        if self.norm_first { norm.forward(x) } else { x.clone() }
    }

    /// A block's output added to its input, and then the norm unless that came first.
    #[track_caller]
    fn after(&self, x: &Tensor, output: Tensor, norm: &LayerNorm) -> Tensor {
        if self.norm_first { x + output } else { norm.forward(&(x + output)) }
    }

    #[track_caller]
    fn feed_forward(&self, x: &Tensor, [up, down]: [&Linear; 2], norm: &LayerNorm, dropout: &Dropout) -> Tensor {
        let hidden = (self.activation)(&up.forward(&self.before(x, norm)));
        self.after(x, dropout.forward(&down.forward(&dropout.forward(&hidden))), norm)
    }
}

macro_rules! transformer_settings {
    ($($name:ident),+) => {$(
        impl $name {
            /// With a feed-forward width of 2048, dropout of 0.1, ReLU, and each norm after its block.
            #[track_caller]
            pub fn new(d_model: usize, heads: usize) -> $name {
                let _op = enter(concat!(stringify!($name), "::new"));
                $name::build(Config::new(d_model, heads))
            }
        }

        settings! {
            $name:
            /// The width inside the feed-forward block.
            dim_feedforward(usize);
            /// The probability of each dropout.
            dropout(f64);
            /// The function inside the feed-forward block, such as `Tensor::gelu`.
            activation(fn(&Tensor) -> Tensor);
            /// What the norms add to the variance.
            layer_norm_eps(f64);
            /// Whether inputs and the output are `[batch, time, features]`, and not `[time, batch, features]`.
            batch_first(bool);
            /// Whether each norm comes before its block.
            norm_first(bool);
            /// With biases or without.
            bias(bool);
        }
    )+};
}

transformer_settings!(TransformerEncoderLayer, TransformerDecoderLayer, Transformer);

/// Self-attention and a feed-forward block, each with a residual connection and a norm.
#[derive(Debug, Module)]
pub struct TransformerEncoderLayer {
    self_attn: MultiheadAttention,
    linear1: Linear,
    linear2: Linear,
    norm1: LayerNorm,
    norm2: LayerNorm,
    dropout: Dropout,
    #[module(skip)]
    config: Config,
}

impl TransformerEncoderLayer {
    #[track_caller]
    fn build(config: Config) -> TransformerEncoderLayer {
        let (self_attn, [linear1, linear2]) = (config.attention(), config.linears());
        let (norm1, norm2, dropout) = (config.norm(), config.norm(), Dropout::new(config.dropout));
        TransformerEncoderLayer { self_attn, linear1, linear2, norm1, norm2, dropout, config }
    }

    /// With masks on the self-attention.
    #[track_caller]
    pub fn forward_with(&self, src: &Tensor, masks: AttentionMasks) -> Tensor {
        let (_op, TransformerEncoderLayer { config, dropout, .. }) = (enter("transformer_encoder"), self);
        let seen = config.before(src, &self.norm1);
        let x =
            config.after(src, dropout.forward(&self.self_attn.forward_with(&seen, &seen, &seen, masks)), &self.norm1);
        Hooks::of(self.hook_key()).apply(config.feed_forward(&x, [&self.linear1, &self.linear2], &self.norm2, dropout))
    }
}

impl Forward for TransformerEncoderLayer {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_with(x, AttentionMasks::new())
    }
}

/// Self-attention, attention to an encoder's output, and a feed-forward block, each with a residual connection and a norm.
#[derive(Debug, Module)]
pub struct TransformerDecoderLayer {
    self_attn: MultiheadAttention,
    multihead_attn: MultiheadAttention,
    linear1: Linear,
    linear2: Linear,
    norm1: LayerNorm,
    norm2: LayerNorm,
    norm3: LayerNorm,
    dropout: Dropout,
    #[module(skip)]
    config: Config,
}

impl TransformerDecoderLayer {
    #[track_caller]
    fn build(config: Config) -> TransformerDecoderLayer {
        let (self_attn, multihead_attn, [linear1, linear2]) =
            (config.attention(), config.attention(), config.linears());
        let ([norm1, norm2, norm3], dropout) = ([(); 3].map(|()| config.norm()), Dropout::new(config.dropout));
        TransformerDecoderLayer { self_attn, multihead_attn, linear1, linear2, norm1, norm2, norm3, dropout, config }
    }

    /// With masks on the self-attention, and on the attention to `memory`.
    #[track_caller]
    pub fn forward_with(
        &self,
        tgt: &Tensor,
        memory: &Tensor,
        tgt_masks: AttentionMasks,
        memory_masks: AttentionMasks,
    ) -> Tensor {
        let (_op, TransformerDecoderLayer { config, dropout, .. }) = (enter("transformer_decoder"), self);
        let seen = config.before(tgt, &self.norm1);
        let attended = self.self_attn.forward_with(&seen, &seen, &seen, tgt_masks);
        let x = config.after(tgt, dropout.forward(&attended), &self.norm1);
        let recalled = self.multihead_attn.forward_with(&config.before(&x, &self.norm2), memory, memory, memory_masks);
        let x = config.after(&x, dropout.forward(&recalled), &self.norm2);
        Hooks::of(self.hook_key()).apply(config.feed_forward(&x, [&self.linear1, &self.linear2], &self.norm3, dropout))
    }

    /// With no masks, so not even a causal one.
    #[track_caller]
    pub fn forward(&self, tgt: &Tensor, memory: &Tensor) -> Tensor {
        self.forward_with(tgt, memory, AttentionMasks::new(), AttentionMasks::new())
    }
}

macro_rules! stacks {
    ($($name:ident $layer:ident),+) => {$(
        #[doc = concat!("A stack of [`", stringify!($layer), "`]s, perhaps with a norm after the last.")]
        #[derive(Debug, Module)]
        pub struct $name {
            layers: Vec<$layer>,
            norm: Option<LayerNorm>,
        }

        impl $name {
            /// As in PyTorch, each layer starts as a copy of the one given. They share nothing.
            #[track_caller]
            pub fn new(layer: $layer, num_layers: usize) -> $name {
                let copies = (0..num_layers).map(|_| succeeding($layer::build(layer.config.clone()), &layer));
                $name { layers: copies.collect(), norm: None }
            }

            /// The norm after the last layer.
            #[must_use]
            pub fn norm(self, norm: LayerNorm) -> $name {
                $name { norm: Some(norm), ..self }
            }

            #[track_caller]
            fn finish(&self, x: Tensor) -> Tensor {
                let Some(norm) = &self.norm else { return x };
                norm.forward(&x)
            }
        }
    )+};
}

stacks!(TransformerEncoder TransformerEncoderLayer, TransformerDecoder TransformerDecoderLayer);

impl TransformerEncoder {
    /// With masks on each layer's self-attention.
    #[track_caller]
    pub fn forward_with(&self, src: &Tensor, masks: AttentionMasks) -> Tensor {
        let mut x = src.clone();
        for layer in &self.layers {
            x = layer.forward_with(&x, masks.clone());
        }
        Hooks::of(self.hook_key()).apply(self.finish(x))
    }
}

impl Forward for TransformerEncoder {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_with(x, AttentionMasks::new())
    }
}

impl TransformerDecoder {
    /// With masks on each layer's self-attention, and on its attention to `memory`.
    #[track_caller]
    pub fn forward_with(
        &self,
        tgt: &Tensor,
        memory: &Tensor,
        tgt_masks: AttentionMasks,
        memory_masks: AttentionMasks,
    ) -> Tensor {
        let mut x = tgt.clone();
        for layer in &self.layers {
            x = layer.forward_with(&x, memory, tgt_masks.clone(), memory_masks.clone());
        }
        Hooks::of(self.hook_key()).apply(self.finish(x))
    }

    /// With no masks, so not even a causal one.
    #[track_caller]
    pub fn forward(&self, tgt: &Tensor, memory: &Tensor) -> Tensor {
        self.forward_with(tgt, memory, AttentionMasks::new(), AttentionMasks::new())
    }
}

/// An encoder and a decoder, by default of six layers each. Every matrix starts Xavier uniform.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct Transformer {
    /// Turns the source into the memory.
    pub encoder: TransformerEncoder,
    /// Turns the target and the memory into the output.
    pub decoder: TransformerDecoder,
    #[module(skip)]
    config: Config,
}

settings! {
    Transformer:
    /// The depth of the encoder.
    num_encoder_layers(usize);
    /// The depth of the decoder.
    num_decoder_layers(usize);
}

impl Transformer {
    #[track_caller]
    fn build(config: Config) -> Transformer {
        let encoder =
            TransformerEncoder::new(TransformerEncoderLayer::build(config.clone()), config.num_encoder_layers);
        let decoder =
            TransformerDecoder::new(TransformerDecoderLayer::build(config.clone()), config.num_decoder_layers);
        let model = Transformer { encoder: encoder.norm(config.norm()), decoder: decoder.norm(config.norm()), config };
        model.parameters().iter().filter(|parameter| parameter.tensor().ndim() > 1).for_each(init::xavier_uniform);
        model
    }

    /// With masks on the encoder's attention, the decoder's self-attention, and the decoder's attention to the memory.
    #[track_caller]
    pub fn forward_with(
        &self,
        src: &Tensor,
        tgt: &Tensor,
        src_masks: AttentionMasks,
        tgt_masks: AttentionMasks,
        memory_masks: AttentionMasks,
    ) -> Tensor {
        Hooks::of(self.hook_key()).apply(self.decoder.forward_with(
            tgt,
            &self.encoder.forward_with(src, src_masks),
            tgt_masks,
            memory_masks,
        ))
    }

    /// With no masks, so not even a causal one.
    #[track_caller]
    pub fn forward(&self, src: &Tensor, tgt: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(self.decoder.forward(tgt, &self.encoder.forward(src)))
    }
}
