//! Llama (Touvron et al., 2023), and its sizes for training from scratch.

use super::{language::AutoLanguageModel, one_family};
use crate::prelude::*;

/// An [`AutoLanguageModel`] with rotary positions, RMS norms, gated feed-forward networks and grouped queries. SmolLM2
/// and TinyLlama are of this family too.
#[derive(Debug)]
pub struct Llama(AutoLanguageModel);

one_family!(Llama(LlamaConfig), "llama");

impl Llama {
    /// For training from scratch. Weights start at N(0, 0.02²).
    ///
    /// # Panics
    /// Unless the heads cut the width into even pieces, and the key and value heads divide them.
    #[track_caller]
    pub fn new(config: LlamaConfig) -> Llama {
        assert!(config.theta.is_finite(), "Llama::new: rope_theta is {}, not a positive number", config.theta);
        Llama::from_sizes(config)
    }
}

/// The sizes of a [`Llama`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LlamaConfig {
    vocab: usize,
    context: usize,
    layers: usize,
    heads: usize,
    kv_heads: Option<usize>,
    width: usize,
    hidden: usize,
    eps: f64,
    theta: f64,
    tied: bool,
    checkpoint: bool,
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
            width: 4096,
            hidden: 11008,
            eps: 1e-6,
            theta: 10_000.0,
            tied: false,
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

    fn json(&self) -> serde_json::Value {
        serde_json::json!({
            "model_type": "llama", "vocab_size": self.vocab, "max_position_embeddings": self.context,
            "num_hidden_layers": self.layers, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "hidden_size": self.width, "intermediate_size": self.hidden, "rms_norm_eps": self.eps,
            "rope_theta": self.theta, "tie_word_embeddings": self.tied, "bos_token_id": null, "eos_token_id": null,
        })
    }
}

impl Default for LlamaConfig {
    fn default() -> LlamaConfig {
        LlamaConfig::new()
    }
}
