//! Llama (Touvron et al., 2023), and the models that share its layout, such as SmolLM2 and TinyLlama.

mod config;

pub use config::LlamaConfig;

use super::{
    Attend, AttentionDropout, Init, PretrainedOptions,
    activation::Activation,
    attention_in_hand, last_tokens,
    pretrained::{Role, Weights, language},
    rotary::{Frequencies, Rotation},
};
use crate::prelude::*;
use std::path::Path;

/// A decoder-only transformer from `[batch, time]` token ids to `[batch, time, vocab]` logits, with rotary positions,
/// RMS norms, gated feed-forward networks and grouped queries.
///
/// Its parameters have the names and layouts of `transformers`' `LlamaForCausalLM`.
#[derive(Debug, Module)]
pub struct Llama {
    model: Trunk,
    /// None if it is tied to the embedding.
    lm_head: Option<Linear>,
    #[module(skip)]
    config: LlamaConfig,
    #[module(skip)]
    frequencies: Frequencies,
    stop_tokens: Vec<u32>,
}

#[derive(Debug, Module)]
struct Trunk {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
}

#[derive(Debug, Module)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Debug, Module)]
struct SelfAttention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    features: usize,
    drop: AttentionDropout,
}

#[derive(Debug, Module)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl Llama {
    /// For training from scratch. Weights start at N(0, 0.02²).
    ///
    /// # Panics
    /// Unless the heads cut the width into even pieces, and the key and value heads divide them.
    #[track_caller]
    pub fn new(config: LlamaConfig) -> Llama {
        match config.check() {
            Ok(config) => Llama::build(config, Init::Random),
            Err(reason) => panic!("Llama::new: {reason}"),
        }
    }

    /// From a folder in the Hugging Face layout, in eval mode, in `f32` on the CPU.
    pub fn from_pretrained(folder: impl AsRef<Path>) -> Result<Llama> {
        Llama::from_pretrained_with(folder, PretrainedOptions::new())
    }

    /// [`from_pretrained`](Llama::from_pretrained), in any float dtype and on any device.
    pub fn from_pretrained_with(folder: impl AsRef<Path>, options: PretrainedOptions) -> Result<Llama> {
        let file = language::open_config(folder.as_ref(), "llama")?;
        let (mut config, stop_tokens) = (LlamaConfig::read(&file)?, language::stop_tokens(&file)?);
        let frequencies = Frequencies::read(&file, config.features_per_head(), config.context)?;
        let mut weights = Weights::open(&file, config.layers, role)?;
        config.tied = config.tied && weights.tie("lm_head.weight", "model.embed_tokens.weight")?;
        let model = Llama { frequencies, stop_tokens, ..Llama::build(config, Init::Blank) };
        language::with_adapter(weights.load(model, options)?, folder.as_ref())
    }

    fn build(config: LlamaConfig, init: Init) -> Llama {
        const STD: f64 = 0.02;
        let LlamaConfig { vocab, width, hidden, attention_bias, mlp_bias, .. } = config;
        let features = config.features_per_head();
        let (queries, keys) = (config.heads * features, config.key_heads() * features);
        let norm = || RmsNorm::new(width).eps(config.eps);
        let block = |_| Block {
            input_layernorm: norm(),
            self_attn: SelfAttention {
                q_proj: init.linear(width, queries, STD, attention_bias),
                k_proj: init.linear(width, keys, STD, attention_bias),
                v_proj: init.linear(width, keys, STD, attention_bias),
                o_proj: init.linear(queries, width, STD, attention_bias),
                features,
                drop: AttentionDropout::new(config.attention_dropout),
            },
            post_attention_layernorm: norm(),
            mlp: Mlp {
                gate_proj: init.linear(width, hidden, STD, mlp_bias),
                up_proj: init.linear(width, hidden, STD, mlp_bias),
                down_proj: init.linear(hidden, width, STD, mlp_bias),
                activation: config.activation,
            },
        };
        let embed_tokens = init.embedding(vocab, width, STD);
        Llama {
            model: Trunk { embed_tokens, layers: (0..config.layers).map(block).collect(), norm: norm() },
            lm_head: (!config.tied).then(|| init.linear(width, vocab, STD, false)),
            config,
            frequencies: Frequencies::plain(config.theta, features),
            stop_tokens: Vec::new(),
        }
    }

    fn embed(&self, ids: &Tensor) -> Tensor {
        let options = self.config.padding.into_iter().fold(EmbeddingOptions::new(), EmbeddingOptions::padding_idx);
        embedding_with(ids, &self.model.embed_tokens.weight.tensor(), options)
    }

    /// From `[batch, time, width]` to `[batch · time, width]`, in which form a projection records no reshape.
    fn blocks(&self, embedded: Tensor, rotation: &Rotation, attend: &mut Attend, checkpoints: bool) -> Tensor {
        let tokens = [embedded.size(0), embedded.size(1)];
        let mut x = embedded.flatten(0, 1);
        for (layer, block) in self.model.layers.iter().enumerate() {
            let mut apply = || block.apply(&x, tokens, rotation, layer, attend);
            x = if checkpoints { checkpoint(apply) } else { apply() };
        }
        x
    }

    fn logits(&self, x: &Tensor) -> Tensor {
        let x = self.model.norm.forward(x);
        match &self.lm_head {
            Some(head) => head.forward(&x),
            None => linear(&x, &self.model.embed_tokens.weight.tensor(), None),
        }
    }
}

fn role(stored: &str) -> Role {
    let name = stored.strip_prefix("model.").unwrap_or(stored);
    match name.split('.').collect::<Vec<_>>()[..] {
        ["layers", _, "self_attn", "rotary_emb", ..] => Role::Unused,
        ["embed_tokens" | "layers" | "norm", ..] => Role::Plain(format!("model.{name}")),
        ["lm_head", ..] => Role::Plain(name.to_owned()),
        _ => Role::Unused,
    }
}

impl Forward for Llama {
    fn forward(&self, ids: &Tensor) -> Tensor {
        let &[batch, time] = ids.shape() else { panic!("Llama: the ids are {:?}, not [batch, time]", ids.shape()) };
        let positions = Tensor::from_data((0..time as i64).collect(), [1, time]).to(ids.device());
        let (embedded, rotation) = (self.embed(ids), self.frequencies.rotation(&positions, time));
        let x = self.blocks(embedded, &rotation, &mut attention_in_hand(self.config.causal), self.config.checkpoint);
        self.logits(&x).reshape((batch, time, self.config.vocab))
    }
}

impl LanguageModel for Llama {
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let (positions, embedded) = (cache.advance_with(ids, self.config.causal), self.model.embed_tokens.forward(ids));
        let rotation = self.frequencies.rotation(&positions, cache.longest());
        let x =
            self.blocks(embedded, &rotation, &mut |layer, qkv, options| cache.attend_with(layer, qkv, options), false);
        self.logits(&last_tokens(x, [ids.size(0), ids.size(1)]))
    }

    fn context(&self) -> usize {
        self.config.context
    }

    fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

impl Block {
    fn apply(&self, x: &Tensor, tokens: [usize; 2], rotation: &Rotation, layer: usize, attend: &mut Attend) -> Tensor {
        let x = x + self.self_attn.apply(&self.input_layernorm.forward(x), tokens, rotation, layer, attend);
        let (normed, mlp) = (self.post_attention_layernorm.forward(&x), &self.mlp);
        let gate = (mlp.activation)(&mlp.gate_proj.forward(&normed));
        let change = Hooks::of(mlp.hook_key()).apply(mlp.down_proj.forward(&(gate * mlp.up_proj.forward(&normed))));
        Hooks::of(self.hook_key()).apply(x + change)
    }
}

impl SelfAttention {
    fn apply(&self, x: &Tensor, tokens: [usize; 2], rotation: &Rotation, layer: usize, attend: &mut Attend) -> Tensor {
        let ([batch, time], features) = (tokens, self.features);
        let [q, k] = [&self.q_proj, &self.k_proj].map(|projection| {
            let flat = projection.forward(x);
            let halves = flat.reshape((batch, time, flat.size(1) / features, 2, features / 2));
            rotation.apply(&halves).flatten(3, 4).transpose(1, 2)
        });
        let v = self.v_proj.forward(x).reshape((batch, time, k.size(1), features)).transpose(1, 2);
        let mixed = attend(layer, [&q, &k, &v], self.drop.options()).transpose(1, 2);
        Hooks::of(self.hook_key()).apply(self.o_proj.forward(&mixed.reshape((batch * time, q.size(1) * features))))
    }
}
