//! Training with billions of parameters, or with a vocabulary to match.

use crate::step::{Step, drawn_on, labels, language_optimizer};
use oxyfuse::{
    models::{Llama, LlamaConfig},
    prelude::*,
};

pub const VOCAB: usize = 128_256;

/// A Llama of 1B, or of 8B. The CPU gets a far smaller one.
pub fn llama_config(device: Device, is_large: bool) -> LlamaConfig {
    let config = LlamaConfig::new().vocab(VOCAB).rope_theta(500_000.0).tied(!is_large);
    match device {
        _ if is_large => config.layers(32).width(4096).heads(32).kv_heads(8).hidden(14336),
        Device::Cpu => config.layers(2).width(256).heads(4).kv_heads(1).hidden(1024),
        _ => config.layers(16).width(2048).heads(32).kv_heads(8).hidden(8192),
    }
}

/// The large one has its weights and gradients in bf16.
pub fn llama(device: Device, is_large: bool, checkpoint: bool) -> Llama {
    let model = Llama::new(llama_config(device, is_large).context(2048).checkpoint(checkpoint));
    drawn_on(model, device, if is_large { DType::BF16 } else { DType::F32 })
}

/// Forward and backward, with no update.
pub fn head(device: Device, dtype: DType, [tokens, width]: [usize; 2], holds_logits: bool) -> Step {
    let head = drawn_on(Linear::new(width, VOCAB).bias(false), device, DType::F32);
    let x = Param::new(Tensor::randn_like(&Tensor::zeros([tokens, width]).to(device)).to_dtype(dtype));
    let (y, mut optimizer) = (labels([tokens], VOCAB, device), language_optimizer(&(&head, &x)));
    realize(&[&x.tensor()]);
    Box::new(move || {
        optimizer.zero_grad();
        let logits = autocast(dtype, || head.forward(&x.tensor()));
        let loss = autocast(dtype, || cross_entropy(&logits, &y));
        let held = holds_logits.then_some(logits);
        loss.backward();
        realize(&[&loss, &head.weight.grad()?, &x.grad()?]);
        drop(held);
        None
    })
}
