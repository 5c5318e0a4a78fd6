//! GPT-2 (Radford et al., 2019).

mod config;

pub use config::Gpt2Config;

use super::{
    Attend, AttentionDropout, Init, PretrainedOptions,
    activation::Activation,
    attention_in_hand, last_tokens,
    pretrained::{Role, Weights, language},
};
use crate::prelude::*;
use std::path::Path;

/// A decoder-only transformer from `[batch, time]` token ids to `[batch, time, vocab]` logits.
///
/// Its parameters have the published model's names, with each projection laid out as a [`Linear`] is. The logits come
/// from the token embedding, unless a pretrained model has a head of its own.
#[derive(Debug, Module)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    drop: Dropout,
    h: Vec<Block>,
    ln_f: LayerNorm,
    /// None if it is tied to the embedding.
    lm_head: Option<Linear>,
    causal: bool,
    checkpoint: bool,
    stop_tokens: Vec<u32>,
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
    scale: f64,
    drop: AttentionDropout,
}

#[derive(Debug, Module)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
    #[module(skip)]
    activation: Activation,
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
        let file = language::open_config(folder.as_ref(), "gpt2")?;
        let (mut config, stop_tokens) = (Gpt2Config::read(&file)?, language::stop_tokens(&file)?);
        let mut weights = Weights::open(&file, config.layers, role)?;
        config.tied = config.tied && weights.tie("lm_head.weight", "wte.weight")?;
        let model = Gpt2 { stop_tokens, ..Gpt2::build(config, Init::Blank) };
        language::with_adapter(weights.load(model, options)?, folder.as_ref())
    }

    fn build(config: Gpt2Config, init: Init) -> Gpt2 {
        let Gpt2Config { vocab, context, layers, heads, width, causal, checkpoint, .. } = config;
        let (std, residual_std) = (0.02, 0.02 / (2.0 * layers as f64).sqrt());
        let (hidden, norm) = (config.hidden.unwrap_or(4 * width), || LayerNorm::new(width).eps(config.eps));
        let projection = |inputs, outputs, std| {
            let mut layer = init.linear(inputs, outputs, std, true);
            layer.weight.is_saved_transposed = true;
            layer
        };
        let block = |layer| Block {
            ln_1: norm(),
            attn: SelfAttention {
                c_attn: projection(width, 3 * width, std),
                c_proj: projection(width, width, residual_std),
                heads,
                scale: config.attention_scale(layer),
                drop: AttentionDropout::new(config.attention_dropout),
            },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: projection(width, hidden, std),
                c_proj: projection(hidden, width, residual_std),
                activation: config.activation,
            },
            drop: Dropout::new(config.dropout),
        };
        Gpt2 {
            wte: init.embedding(vocab, width, std),
            wpe: init.embedding(context, width, std),
            drop: Dropout::new(config.embedding_dropout),
            h: (0..layers).map(block).collect(),
            ln_f: norm(),
            lm_head: (!config.tied).then(|| init.linear(width, vocab, std, false)),
            causal,
            checkpoint,
            stop_tokens: Vec::new(),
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
        let x = self.ln_f.forward(x);
        match &self.lm_head {
            Some(head) => head.forward(&x),
            None => linear(&x, &self.wte.weight.tensor(), None),
        }
    }
}

fn role(stored: &str) -> Role {
    let name = stored.strip_prefix("transformer.").unwrap_or(stored);
    match name.split('.').collect::<Vec<_>>()[..] {
        // Masks, and the layers that run only on an encoder's output.
        ["h", _, "attn", "bias" | "masked_bias"] | ["h", _, "crossattention" | "ln_cross_attn", ..] => Role::Unused,
        ["h", _, "attn" | "mlp", _, "weight"] => Role::Transposed(name.to_owned()),
        ["wte" | "wpe" | "h" | "ln_f" | "lm_head", ..] => Role::Plain(name.to_owned()),
        _ => Role::Unused,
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
        let logits = self.logits(&self.blocks(embedded, &mut attention_in_hand(self.causal), self.checkpoint));
        logits.reshape((shape[0], shape[1], logits.size(1)))
    }
}

impl LanguageModel for Gpt2 {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let positions = cache.advance_with(ids, self.causal);
        let embedded = self.wte.forward(ids) + self.wpe.forward(&positions);
        let x = self.blocks(embedded, &mut |layer, qkv, options| cache.attend_with(layer, qkv, options), false);
        self.logits(&last_tokens(x, [ids.size(0), ids.size(1)]))
    }

    fn context(&self) -> usize {
        self.wpe.weight.tensor().size(0)
    }

    fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

// Not `Forward`, which would put the caller's line on every op: a profile is clearer with these lines.
impl Block {
    fn apply(&self, x: &Tensor, tokens: [usize; 2], layer: usize, attend: &mut Attend) -> Tensor {
        let x = x + self.drop.forward(&self.attn.apply(&self.ln_1.forward(x), tokens, layer, attend));
        let hidden = (self.mlp.activation)(&self.mlp.c_fc.forward(&self.ln_2.forward(&x)));
        Hooks::of(self.hook_key())
            .apply(x + self.drop.forward(&Hooks::of(self.mlp.hook_key()).apply(self.mlp.c_proj.forward(&hidden))))
    }
}

impl SelfAttention {
    fn apply(&self, x: &Tensor, [batch, time]: [usize; 2], layer: usize, attend: &mut Attend) -> Tensor {
        let packed = self.c_attn.forward(x).reshape((batch, time, 3 * self.heads, x.size(1) / self.heads));
        let packed = packed.transpose(1, 2);
        let [q, k, v] = [0, 1, 2].map(|part| packed.narrow(1, part * self.heads, self.heads));
        let mixed = attend(layer, [&q, &k, &v], self.drop.options().scale(self.scale));
        Hooks::of(self.hook_key()).apply(self.c_proj.forward(&mixed.transpose(1, 2).reshape(x.shape())))
    }
}
