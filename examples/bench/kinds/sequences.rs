//! A recurrent tagger, and two decoders.

use super::{Setup, adamw};
use crate::step::{Step, drawn_on, labels};
use oxyfuse::{
    models::{Llama, LlamaConfig},
    prelude::*,
};

pub fn bilstm(setup: Setup) -> Step {
    let ([width, length], batch) = (setup.sizes([1024, 200], [256, 50]), 32);
    let lstm = Lstm::new(width, width).num_layers(2).bidirectional(true).batch_first(true);
    let model = Sequential::new().add(Embedding::new(8192, width)).add(lstm).add(Linear::new(2 * width, 32));
    let model = model.to(setup.device);
    let (x, y) = (labels([batch, length], 8192, setup.device), labels([batch * length], 32, setup.device));
    setup.training(adamw(&model), move || cross_entropy(&model.forward(&x).flatten(0, 1), &y))
}

#[derive(Module)]
struct Block {
    norms: Vec<RmsNorm>,
    attention: MultiheadAttention,
    experts: MixtureOfExperts,
}

#[derive(Module)]
struct Decoder {
    tokens: Embedding,
    blocks: Vec<Block>,
    head: Sequential,
}

pub fn moe(setup: Setup) -> Step {
    let ([layers, width, batch, length], vocab) = (setup.sizes([4, 1024, 8, 1024], [2, 256, 4, 128]), 8192);
    let block = |_| Block {
        norms: vec![RmsNorm::new(width), RmsNorm::new(width)],
        attention: MultiheadAttention::new(width, width / 64).bias(false).batch_first(true),
        experts: MixtureOfExperts::new(width, width, 16, 2),
    };
    let head = Sequential::new().add(RmsNorm::new(width)).add(Linear::new(width, vocab).bias(false));
    let model = Decoder { tokens: Embedding::new(vocab, width), blocks: (0..layers).map(block).collect(), head };
    let model = model.to(setup.device);
    let (ids, y) = (labels([batch, length], vocab, setup.device), labels([batch * length], vocab, setup.device));
    setup.training(adamw(&model), move || {
        let (mut x, mut imbalances) = (model.tokens.forward(&ids), Vec::new());
        for Block { norms, attention, experts } in &model.blocks {
            let normed = norms[0].forward(&x);
            x += attention.forward_with(&normed, &normed, &normed, AttentionMasks::new().causal(true));
            let (mixed, imbalance) = experts.forward_with(&norms[1].forward(&x));
            x += mixed;
            imbalances.push(imbalance);
        }
        cross_entropy(&model.head.forward(&x).flatten(0, 1), &y) + 0.01 * Tensor::stack(&imbalances, 0).mean()
    })
}

/// The frozen weights have the dtype of autocast.
pub fn lora(setup: Setup) -> Step {
    let [layers, width, heads, kv_heads, hidden, vocab] =
        setup.sizes([28, 3072, 24, 8, 8192, 128_256], [4, 384, 6, 2, 1024, 8192]);
    let config = LlamaConfig::new().layers(layers).width(width).heads(heads).kv_heads(kv_heads).hidden(hidden);
    let model = drawn_on(Llama::new(config.vocab(vocab).tied(true)), setup.device, setup.dtype);
    let lora = Lora::attach(&model, LoraOptions::new(16).targets(&["q_proj", "k_proj", "v_proj", "o_proj"]));
    let [batch, length] = setup.sizes([4, 1024], [4, 128]);
    let (x, y) = (labels([batch, length], vocab, setup.device), labels([batch * length], vocab, setup.device));
    setup.training(adamw(&lora), move || cross_entropy(&model.forward(&x).flatten(0, 1), &y))
}
