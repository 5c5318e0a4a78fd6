//! A GPT-2's sizes, from a builder or from `config.json`.

use crate::{
    Result,
    io::Config,
    models::{
        activation::{self, Activation},
        pretrained::language::refuse_windows,
    },
};

/// The sizes of a [`Gpt2`](super::Gpt2).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gpt2Config {
    pub(super) vocab: usize,
    pub(super) context: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) width: usize,
    /// Four times the width, unless given.
    pub(super) hidden: Option<usize>,
    pub(super) eps: f64,
    pub(super) activation: Activation,
    pub(super) embedding_dropout: f64,
    pub(super) attention_dropout: f64,
    pub(super) dropout: f64,
    /// Whether attention scores are divided by the root of a head's features.
    scales_by_features: bool,
    /// Whether they are divided by the layer's number, from one.
    scales_by_layer: bool,
    pub(super) causal: bool,
    pub(super) tied: bool,
    pub(super) checkpoint: bool,
}

impl Gpt2Config {
    /// The 124M model: 12 layers, 12 heads, 768 wide, 1,024 positions and 50,257 tokens, with no dropout.
    pub fn new() -> Gpt2Config {
        Gpt2Config {
            vocab: 50257,
            context: 1024,
            layers: 12,
            heads: 12,
            width: 768,
            hidden: None,
            eps: 1e-5,
            activation: |x| x.gelu_tanh(),
            embedding_dropout: 0.0,
            attention_dropout: 0.0,
            dropout: 0.0,
            scales_by_features: true,
            scales_by_layer: false,
            causal: true,
            tied: true,
            checkpoint: false,
        }
    }

    /// The number of distinct tokens.
    pub fn vocab(self, vocab: usize) -> Gpt2Config {
        Gpt2Config { vocab, ..self }
    }

    /// The most tokens in a sequence.
    pub fn context(self, context: usize) -> Gpt2Config {
        Gpt2Config { context, ..self }
    }

    /// The number of blocks.
    pub fn layers(self, layers: usize) -> Gpt2Config {
        Gpt2Config { layers, ..self }
    }

    /// The number of attention heads, which must divide the width.
    pub fn heads(self, heads: usize) -> Gpt2Config {
        Gpt2Config { heads, ..self }
    }

    /// The features of each token.
    pub fn width(self, width: usize) -> Gpt2Config {
        Gpt2Config { width, ..self }
    }

    /// The dropout on the embeddings and on each residual branch.
    pub fn dropout(self, dropout: f64) -> Gpt2Config {
        Gpt2Config { dropout, embedding_dropout: dropout, ..self }
    }

    /// Whether each block runs under [`checkpoint`](crate::checkpoint), which saves memory for about a third more work.
    pub fn checkpoint(self, checkpoint: bool) -> Gpt2Config {
        Gpt2Config { checkpoint, ..self }
    }

    /// What the file leaves out is as in `transformers`.
    pub(super) fn read(file: &Config) -> Result<Gpt2Config> {
        let base = Gpt2Config::new();
        // The name that other models use wins over GPT-2's own.
        let size = |common, own| file.size(common)?.map_or_else(|| file.size(own), |size| Ok(Some(size)));
        let config = Gpt2Config {
            vocab: file.size("vocab_size")?.unwrap_or(base.vocab),
            context: size("max_position_embeddings", "n_positions")?.unwrap_or(base.context),
            layers: size("num_hidden_layers", "n_layer")?.unwrap_or(base.layers),
            heads: size("num_attention_heads", "n_head")?.unwrap_or(base.heads),
            width: size("hidden_size", "n_embd")?.unwrap_or(base.width),
            hidden: file.size("n_inner")?,
            eps: file.not_negative("layer_norm_epsilon")?.unwrap_or(base.eps),
            activation: activation::read(file, "activation_function")?.unwrap_or(base.activation),
            embedding_dropout: file.probability("embd_pdrop")?.unwrap_or(0.1),
            attention_dropout: file.probability("attn_pdrop")?.unwrap_or(0.1),
            dropout: file.probability("resid_pdrop")?.unwrap_or(0.1),
            scales_by_features: file.flag("scale_attn_weights")?.unwrap_or(base.scales_by_features),
            scales_by_layer: file.flag("scale_attn_by_inverse_layer_idx")?.unwrap_or(base.scales_by_layer),
            causal: file.flag("is_causal")?.unwrap_or(base.causal),
            tied: file.flag("tie_word_embeddings")?.unwrap_or(base.tied),
            checkpoint: false,
        };
        refuse_windows(file, config.context)?;
        config.check().map_err(|reason| file.error(reason))
    }

    /// The factor on a layer's attention scores.
    pub(super) fn attention_scale(&self, layer: usize) -> f64 {
        let features = if self.scales_by_features { self.width / self.heads } else { 1 };
        (features as f64).sqrt().recip() / if self.scales_by_layer { layer as f64 + 1.0 } else { 1.0 }
    }

    pub(super) fn check(self) -> Result<Gpt2Config, String> {
        let Gpt2Config { heads, width, .. } = self;
        match heads > 0 && width % heads == 0 {
            true => Ok(self),
            false => Err(format!("{heads} heads do not divide a width of {width}")),
        }
    }
}

impl Default for Gpt2Config {
    fn default() -> Gpt2Config {
        Gpt2Config::new()
    }
}
