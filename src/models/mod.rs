//! Whole architectures, to train from scratch or to load from a folder in the Hugging Face layout.

mod activation;
mod gpt2;
mod llama;
mod pretrained;
mod resnet;
mod rotary;

pub use gpt2::{Gpt2, Gpt2Config};
pub use llama::{Llama, LlamaConfig};
pub use pretrained::PretrainedOptions;
pub use resnet::{ResNet, ResNetConfig};

#[cfg(feature = "hub")]
pub(crate) use pretrained::{CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILES, is_index, named_weights, shard_names};

use crate::prelude::*;

/// Where a new model's weights come from.
#[derive(Clone, Copy)]
enum Init {
    Random,
    /// Zeros take no memory until they are used, and a checkpoint replaces them before that.
    Blank,
}

impl Init {
    fn normal<const RANK: usize>(self, shape: [usize; RANK], std: f64) -> Param {
        Param::new(match self {
            Init::Random => Tensor::randn(shape) * std,
            Init::Blank => Tensor::zeros(shape),
        })
    }

    /// Any bias starts at zero.
    fn linear(self, inputs: usize, outputs: usize, std: f64, bias: bool) -> Linear {
        let mut layer = Linear::new(0, 0);
        layer.weight = self.normal([outputs, inputs], std);
        layer.bias = bias.then(|| Param::new(Tensor::zeros([outputs])));
        layer
    }

    fn embedding(self, entries: usize, features: usize, std: f64) -> Embedding {
        let mut layer = Embedding::new(0, 0);
        layer.weight = self.normal([entries, features], std);
        layer
    }
}

/// Attention for the layer that it is given, among the tokens in hand or through a cache. It adds the mask.
type Attend<'a> = dyn FnMut(usize, [&Tensor; 3], AttentionOptions) -> Tensor + 'a;

fn attention_in_hand(causal: bool) -> impl FnMut(usize, [&Tensor; 3], AttentionOptions) -> Tensor {
    move |_layer, [q, k, v], options| scaled_dot_product_attention(q, k, v, options.causal(causal).enable_gqa(true))
}

/// Dropout on attention weights.
#[derive(Debug, Module)]
struct AttentionDropout {
    p: f64,
    mode: Mode,
}

impl AttentionDropout {
    fn new(p: f64) -> AttentionDropout {
        AttentionDropout { p, mode: Mode::new() }
    }

    fn options(&self) -> AttentionOptions {
        AttentionOptions::new().dropout(if self.mode.is_training() { self.p } else { 0.0 })
    }
}

/// The features of each sequence's last token, from `[batch · time, width]`.
fn last_tokens(x: Tensor, [batch, time]: [usize; 2]) -> Tensor {
    if time == 1 { x } else { x.reshape((batch, time, x.size(1))).select(1, -1) }
}
