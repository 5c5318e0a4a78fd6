//! GPT-2 (Radford et al., 2019), and its sizes for training from scratch.

use super::{language::AutoLanguageModel, one_family};
use crate::prelude::*;

/// An [`AutoLanguageModel`] with learnt positions and layer norms.
///
/// Its parameters have the published model's names without `transformer.`, and each projection is laid out as a
/// [`Linear`] is. The logits come from the token embedding, unless a pretrained model has a head of its own.
#[derive(Debug)]
pub struct Gpt2(AutoLanguageModel);

one_family!(Gpt2(Gpt2Config), "gpt2");

impl Gpt2 {
    /// For training from scratch. Weights start at N(0, 0.02²), divided by √(2·layers) where they feed the residual.
    ///
    /// # Panics
    /// If the heads do not divide the width.
    #[track_caller]
    pub fn new(config: Gpt2Config) -> Gpt2 {
        Gpt2::from_sizes(config)
    }
}

/// The sizes of a [`Gpt2`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gpt2Config {
    vocab: usize,
    context: usize,
    layers: usize,
    heads: usize,
    width: usize,
    dropout: f64,
    checkpoint: bool,
}

impl Gpt2Config {
    /// The 124M model: 12 layers, 12 heads, 768 wide, 1,024 positions and 50,257 tokens, with no dropout.
    pub fn new() -> Gpt2Config {
        Gpt2Config { vocab: 50257, context: 1024, layers: 12, heads: 12, width: 768, dropout: 0.0, checkpoint: false }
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
        Gpt2Config { dropout, ..self }
    }

    /// Whether each block runs under [`checkpoint`](crate::checkpoint), which saves memory for about a third more work.
    pub fn checkpoint(self, checkpoint: bool) -> Gpt2Config {
        Gpt2Config { checkpoint, ..self }
    }

    fn json(&self) -> serde_json::Value {
        serde_json::json!({
            "model_type": "gpt2", "vocab_size": self.vocab, "n_positions": self.context, "n_layer": self.layers,
            "n_head": self.heads, "n_embd": self.width, "embd_pdrop": self.dropout, "resid_pdrop": self.dropout,
            "attn_pdrop": 0.0, "bos_token_id": null, "eos_token_id": null,
        })
    }
}

impl Default for Gpt2Config {
    fn default() -> Gpt2Config {
        Gpt2Config::new()
    }
}
