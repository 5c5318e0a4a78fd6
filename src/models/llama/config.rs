//! A Llama's sizes, from a builder or from `config.json`.

use crate::{
    Result,
    io::Config,
    models::{
        activation::{self, Activation},
        pretrained::language::refuse_windows,
        rotary::USUAL_THETA,
    },
};

/// The sizes of a [`Llama`](super::Llama).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LlamaConfig {
    pub(super) vocab: usize,
    pub(super) context: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    kv_heads: Option<usize>,
    head_size: Option<usize>,
    pub(super) width: usize,
    pub(super) hidden: usize,
    pub(super) eps: f64,
    pub(super) theta: f64,
    pub(super) activation: Activation,
    pub(super) attention_dropout: f64,
    /// The token whose embedding gets no gradient from its look-ups.
    pub(super) padding: Option<i64>,
    pub(super) causal: bool,
    pub(super) tied: bool,
    pub(super) attention_bias: bool,
    pub(super) mlp_bias: bool,
    pub(super) checkpoint: bool,
}

impl LlamaConfig {
    /// The 7B model: 32 layers, 32 heads, 4,096 wide with 11,008 hidden, 2,048 positions and 32,000 tokens, untied.
    pub fn new() -> LlamaConfig {
        LlamaConfig {
            vocab: 32000,
            context: 2048,
            layers: 32,
            heads: 32,
            kv_heads: None,
            head_size: None,
            width: 4096,
            hidden: 11008,
            eps: 1e-6,
            theta: USUAL_THETA,
            activation: |x| x.silu(),
            attention_dropout: 0.0,
            padding: None,
            causal: true,
            tied: false,
            attention_bias: false,
            mlp_bias: false,
            checkpoint: false,
        }
    }

    /// The number of distinct tokens.
    pub fn vocab(self, vocab: usize) -> LlamaConfig {
        LlamaConfig { vocab, ..self }
    }

    /// The most tokens in a sequence that is generated.
    pub fn context(self, context: usize) -> LlamaConfig {
        LlamaConfig { context, ..self }
    }

    /// The number of blocks.
    pub fn layers(self, layers: usize) -> LlamaConfig {
        LlamaConfig { layers, ..self }
    }

    /// The number of query heads, which must cut the width into pieces of an even size.
    pub fn heads(self, heads: usize) -> LlamaConfig {
        LlamaConfig { heads, ..self }
    }

    /// The number of key and value heads, which must divide the query heads. By default there are as many.
    pub fn kv_heads(self, heads: usize) -> LlamaConfig {
        LlamaConfig { kv_heads: Some(heads), ..self }
    }

    /// The features of each token.
    pub fn width(self, width: usize) -> LlamaConfig {
        LlamaConfig { width, ..self }
    }

    /// The features inside each feed-forward network.
    pub fn hidden(self, hidden: usize) -> LlamaConfig {
        LlamaConfig { hidden, ..self }
    }

    /// What each norm adds to the mean square: 1e-6 by default.
    pub fn eps(self, eps: f64) -> LlamaConfig {
        LlamaConfig { eps, ..self }
    }

    /// The base of the rotary positions' wavelengths: 10,000 by default.
    pub fn rope_theta(self, theta: f64) -> LlamaConfig {
        LlamaConfig { theta, ..self }
    }

    /// Whether the logits come from the token embedding.
    pub fn tied(self, tied: bool) -> LlamaConfig {
        LlamaConfig { tied, ..self }
    }

    /// Whether each block runs under [`checkpoint`](crate::checkpoint), which saves memory for about a third more work.
    pub fn checkpoint(self, checkpoint: bool) -> LlamaConfig {
        LlamaConfig { checkpoint, ..self }
    }

    /// What the file leaves out is as in `transformers`. The rotary positions are read apart.
    pub(super) fn read(file: &Config) -> Result<LlamaConfig> {
        let base = LlamaConfig::new();
        let vocab = file.size("vocab_size")?.unwrap_or(base.vocab);
        let config = LlamaConfig {
            vocab,
            context: file.size("max_position_embeddings")?.unwrap_or(base.context),
            layers: file.size("num_hidden_layers")?.unwrap_or(base.layers),
            heads: file.size("num_attention_heads")?.unwrap_or(base.heads),
            kv_heads: file.size("num_key_value_heads")?,
            head_size: file.size("head_dim")?,
            width: file.size("hidden_size")?.unwrap_or(base.width),
            hidden: file.size("intermediate_size")?.unwrap_or(base.hidden),
            eps: file.not_negative("rms_norm_eps")?.unwrap_or(base.eps),
            theta: base.theta,
            activation: activation::read(file, "hidden_act")?.unwrap_or(base.activation),
            attention_dropout: file.probability("attention_dropout")?.unwrap_or(base.attention_dropout),
            padding: file.integer("pad_token_id")?.filter(|id| (-(vocab as i64)..vocab as i64).contains(id)),
            causal: file.flag("is_causal")?.unwrap_or(base.causal),
            tied: file.flag("tie_word_embeddings")?.unwrap_or(base.tied),
            attention_bias: file.flag("attention_bias")?.unwrap_or(base.attention_bias),
            mlp_bias: file.flag("mlp_bias")?.unwrap_or(base.mlp_bias),
            checkpoint: false,
        };
        refuse_windows(file, config.context)?;
        let config = config.check().map_err(|reason| file.error(reason))?;
        match config.heads.checked_mul(config.features_per_head()) {
            Some(..=Config::LARGEST_SIZE) => Ok(config),
            _ => Err(file.error("num_attention_heads times head_dim is more than a layer can be")),
        }
    }

    pub(super) fn check(self) -> Result<LlamaConfig, String> {
        let (heads, kv_heads, width, theta) = (self.heads, self.key_heads(), self.width, self.theta);
        if heads == 0 || (self.head_size.is_none() && width % heads != 0) {
            Err(format!("{heads} heads do not divide a width of {width}"))
        } else if kv_heads == 0 || heads % kv_heads != 0 {
            Err(format!("{kv_heads} key and value heads do not divide {heads} query heads"))
        } else if !self.features_per_head().is_multiple_of(2) {
            Err(format!("a head has {} features, and rotary positions need an even number", self.features_per_head()))
        } else if !(theta > 0.0 && theta.is_finite()) {
            Err(format!("rope_theta is {theta}, not a positive number"))
        } else {
            Ok(self)
        }
    }

    pub(super) fn key_heads(&self) -> usize {
        self.kv_heads.unwrap_or(self.heads)
    }

    pub(super) fn features_per_head(&self) -> usize {
        self.head_size.unwrap_or(self.width / self.heads)
    }
}

impl Default for LlamaConfig {
    fn default() -> LlamaConfig {
        LlamaConfig::new()
    }
}
