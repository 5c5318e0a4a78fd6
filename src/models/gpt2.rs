//! GPT-2 (Radford et al., 2019).

use super::{
    Attend, Init, PretrainedOptions, causal_attention, last_tokens,
    pretrained::{Config, Role, Weights},
};
use crate::prelude::*;
use std::path::Path;

/// The sizes of a [`Gpt2`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gpt2Config {
    vocab: usize,
    context: usize,
    layers: usize,
    heads: usize,
    width: usize,
    /// Four times the width, unless given.
    hidden: Option<usize>,
    eps: f64,
    embedding_dropout: f64,
    dropout: f64,
    checkpoint: bool,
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
            embedding_dropout: 0.0,
            dropout: 0.0,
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

    /// Whether each block runs under [`checkpoint`], which saves memory for about a third more work.
    pub fn checkpoint(self, checkpoint: bool) -> Gpt2Config {
        Gpt2Config { checkpoint, ..self }
    }

    /// What the file leaves out is as in `transformers`.
    fn read(file: &Config) -> Result<Gpt2Config> {
        file.one_of("model_type", None, &["gpt2"])?;
        file.one_of("activation_function", Some("gelu_new"), &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])?;
        file.only("scale_attn_weights", true)?;
        file.only("scale_attn_by_inverse_layer_idx", false)?;
        file.only("add_cross_attention", false)?;
        file.only("tie_word_embeddings", true)?;
        file.absent("quantization_config")?;
        let base = Gpt2Config::new();
        let config = Gpt2Config {
            vocab: file.size("vocab_size")?.unwrap_or(base.vocab),
            context: file.size("n_positions")?.unwrap_or(base.context),
            layers: file.size("n_layer")?.unwrap_or(base.layers),
            heads: file.size("n_head")?.unwrap_or(base.heads),
            width: file.size("n_embd")?.unwrap_or(base.width),
            hidden: file.size("n_inner")?,
            eps: file.positive("layer_norm_epsilon")?.unwrap_or(base.eps),
            embedding_dropout: file.probability("embd_pdrop")?.unwrap_or(0.1),
            dropout: file.probability("resid_pdrop")?.unwrap_or(0.1),
            checkpoint: false,
        };
        config.check().map_err(|reason| file.error(reason))
    }

    fn check(self) -> Result<Gpt2Config, String> {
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
        match config.check() {
            Ok(config) => Gpt2::build(config, Init::Random),
            Err(reason) => panic!("Gpt2::new: {reason}"),
        }
    }

    /// From a folder in the Hugging Face layout, in eval mode, in `f32` on the CPU.
    pub fn from_pretrained(folder: impl AsRef<Path>) -> Result<Gpt2> {
        Gpt2::from_pretrained_with(folder, PretrainedOptions::new())
    }

    /// [`from_pretrained`](Gpt2::from_pretrained), in any float dtype and on any device.
    pub fn from_pretrained_with(folder: impl AsRef<Path>, options: PretrainedOptions) -> Result<Gpt2> {
        let config = Gpt2Config::read(&Config::open(folder.as_ref())?)?;
        let weights = Weights::open(folder.as_ref(), config.layers)?;
        weights.load(Gpt2::build(config, Init::Blank), options, |stored| {
            let name = stored.strip_prefix("transformer.").unwrap_or(stored);
            if name == "lm_head.weight" || name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") {
                Role::Redundant
            } else if name.contains(".c_") && name.ends_with(".weight") {
                Role::Transposed(name)
            } else {
                Role::Plain(name)
            }
        })
    }

    fn build(config: Gpt2Config, init: Init) -> Gpt2 {
        let Gpt2Config { vocab, context, layers, heads, width, checkpoint, .. } = config;
        let (std, residual_std) = (0.02, 0.02 / (2.0 * layers as f64).sqrt());
        let (hidden, norm) = (config.hidden.unwrap_or(4 * width), || LayerNorm::new(width).eps(config.eps));
        let block = |_| Block {
            ln_1: norm(),
            attn: SelfAttention {
                c_attn: init.linear(width, 3 * width, std, true),
                c_proj: init.linear(width, width, residual_std, true),
                heads,
            },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: init.linear(width, hidden, std, true),
                c_proj: init.linear(hidden, width, residual_std, true),
            },
            drop: Dropout::new(config.dropout),
        };
        Gpt2 {
            wte: init.embedding(vocab, width, std),
            wpe: init.embedding(context, width, std),
            drop: Dropout::new(config.embedding_dropout),
            h: (0..layers).map(block).collect(),
            ln_f: norm(),
            checkpoint,
        }
    }

    /// From `[batch, time, width]` to `[batch · time, width]`, in which form a projection records no reshape.
    fn blocks(&self, embedded: Tensor, attend: &mut Attend, checkpoints: bool) -> Tensor {
        let tokens = [embedded.size(0), embedded.size(1)];
        let mut x = self.drop.forward(&embedded.flatten(0, 1));
        for (layer, block) in self.h.iter().enumerate() {
            let mut apply = || block.apply(&x, tokens, layer, attend);
            x = if checkpoints { checkpoint(apply) } else { apply() };
        }
        x
    }

    fn logits(&self, x: &Tensor) -> Tensor {
        linear(&self.ln_f.forward(x), &self.wte.weight.tensor(), None)
    }
}

impl Forward for Gpt2 {
    fn forward(&self, ids: &Tensor) -> Tensor {
        let (shape, context) = (ids.shape(), self.context());
        assert!(
            shape.len() == 2 && shape[1] <= context,
            "Gpt2: the ids are {shape:?}, not [batch, time] with a time of at most {context}"
        );
        let embedded = self.wte.forward(ids) + self.wpe.weight.tensor().narrow(0, 0, shape[1]);
        let logits = self.logits(&self.blocks(embedded, &mut causal_attention, self.checkpoint));
        logits.reshape((shape[0], shape[1], logits.size(1)))
    }
}

impl LanguageModel for Gpt2 {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let positions = cache.advance(ids);
        let embedded = self.wte.forward(ids) + self.wpe.forward(&positions);
        let x = self.blocks(embedded, &mut |layer, q, k, v| cache.attend(layer, q, k, v), false);
        self.logits(&last_tokens(x, [ids.size(0), ids.size(1)]))
    }

    fn context(&self) -> usize {
        self.wpe.weight.tensor().size(0)
    }
}

// Not `Forward`, which would put the caller's line on every op: a profile is clearer with these lines.
impl Block {
    fn apply(&self, x: &Tensor, tokens: [usize; 2], layer: usize, attend: &mut Attend) -> Tensor {
        let x = x + self.drop.forward(&self.attn.apply(&self.ln_1.forward(x), tokens, layer, attend));
        let hidden = self.mlp.c_fc.forward(&self.ln_2.forward(&x)).gelu_tanh();
        x + self.drop.forward(&self.mlp.c_proj.forward(&hidden))
    }
}

impl SelfAttention {
    fn apply(&self, x: &Tensor, [batch, time]: [usize; 2], layer: usize, attend: &mut Attend) -> Tensor {
        let packed = self.c_attn.forward(x).reshape((batch, time, 3 * self.heads, x.size(1) / self.heads));
        let packed = packed.transpose(1, 2);
        let [q, k, v] = [0, 1, 2].map(|part| packed.narrow(1, part * self.heads, self.heads));
        self.c_proj.forward(&attend(layer, &q, &k, &v).transpose(1, 2).reshape(x.shape()))
    }
}
