//! GPT-2 (Radford et al., 2019).

use crate::prelude::*;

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

    /// Whether each block runs under [`checkpoint`], which saves memory for about a third more work.
    pub fn checkpoint(self, checkpoint: bool) -> Gpt2Config {
        Gpt2Config { checkpoint, ..self }
    }
}

impl Default for Gpt2Config {
    fn default() -> Gpt2Config {
        Gpt2Config::new()
    }
}

/// A decoder-only transformer from `[batch, time]` token ids to `[batch, time, vocab]` logits.
///
/// Its parameters have the published model's names, with each projection laid out as a [`Linear`] is. The logits come
/// from the token embedding.
#[derive(Debug, Module)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    drop: Dropout,
    h: Vec<Block>,
    ln_f: LayerNorm,
    checkpoint: bool,
}

#[derive(Debug, Module)]
struct Block {
    ln_1: LayerNorm,
    attn: SelfAttention,
    ln_2: LayerNorm,
    mlp: Mlp,
    drop: Dropout,
}

#[derive(Debug, Module)]
struct SelfAttention {
    c_attn: Linear,
    c_proj: Linear,
    heads: usize,
}

#[derive(Debug, Module)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

impl Gpt2 {
    /// For training from scratch. Weights start at N(0, 0.02²), divided by √(2·layers) where they feed the residual.
    ///
    /// # Panics
    /// If the heads do not divide the width.
    #[track_caller]
    pub fn new(config: Gpt2Config) -> Gpt2 {
        let Gpt2Config { vocab, context, layers, heads, width, dropout, checkpoint } = config;
        assert!(heads > 0 && width % heads == 0, "Gpt2::new: {heads} heads do not divide a width of {width}");
        let normal = |shape: [usize; 2], std: f64| Param::new(Tensor::randn(shape) * std);
        let projection = |inputs: usize, outputs: usize, std: f64| Linear {
            weight: normal([outputs, inputs], std),
            bias: Some(Param::new(Tensor::zeros([outputs]))),
        };
        let (std, residual_std) = (0.02, 0.02 / (2.0 * layers as f64).sqrt());
        let block = |_| Block {
            ln_1: LayerNorm::new(width),
            attn: SelfAttention {
                c_attn: projection(width, 3 * width, std),
                c_proj: projection(width, width, residual_std),
                heads,
            },
            ln_2: LayerNorm::new(width),
            mlp: Mlp { c_fc: projection(width, 4 * width, std), c_proj: projection(4 * width, width, residual_std) },
            drop: Dropout::new(dropout),
        };
        Gpt2 {
            wte: Embedding::with_weight(normal([vocab, width], std)),
            wpe: Embedding::with_weight(normal([context, width], std)),
            drop: Dropout::new(dropout),
            h: (0..layers).map(block).collect(),
            ln_f: LayerNorm::new(width),
            checkpoint,
        }
    }
}

impl Forward for Gpt2 {
    fn forward(&self, ids: &Tensor) -> Tensor {
        let positions = self.wpe.weight.tensor();
        let (shape, context) = (ids.shape(), positions.size(0));
        assert!(
            shape.len() == 2 && shape[1] <= context,
            "Gpt2: the ids are {shape:?}, not [batch, time] with a time of at most {context}"
        );
        let x = self.drop.forward(&(self.wte.forward(ids) + positions.narrow(0, 0, shape[1])));
        let x = self
            .h
            .iter()
            .fold(x, |x, block| if self.checkpoint { checkpoint(|| block.apply(&x)) } else { block.apply(&x) });
        linear(&self.ln_f.forward(&x), &self.wte.weight.tensor(), None)
    }
}

// Not `Forward`, which would put the caller's line on every op: a profile is clearer with these lines.
impl Block {
    fn apply(&self, x: &Tensor) -> Tensor {
        let x = x + self.drop.forward(&self.attn.apply(&self.ln_1.forward(x)));
        let hidden = self.mlp.c_fc.forward(&self.ln_2.forward(&x)).gelu_tanh();
        x + self.drop.forward(&self.mlp.c_proj.forward(&hidden))
    }
}

impl SelfAttention {
    fn apply(&self, x: &Tensor) -> Tensor {
        let (batch, time, width) = (x.size(0), x.size(1), x.size(2));
        let packed = self.c_attn.forward(x).reshape((batch, time, 3 * self.heads, width / self.heads));
        let [q, k, v] = [0, 1, 2].map(|part| packed.narrow(2, part * self.heads, self.heads).transpose(1, 2));
        let mixed = scaled_dot_product_attention(&q, &k, &v, AttentionOptions::new().causal(true));
        self.c_proj.forward(&mixed.transpose(1, 2).reshape(x.shape()))
    }
}
