//! A Llama of 1B after long prompts. The CPU gets a far smaller one.

use crate::step::{Case, SETTLING_RUNS, Step, drawn_on, labels, settle};
use oxyfuse::{
    models::{Llama, LlamaConfig},
    prelude::*,
};
use serde_json::json;

/// In each window of timing. They are counted, since each lengthens the text.
const DECODED_TOKENS: usize = 16;
/// Enough for settling, the warm-up and all the windows.
const ALL_DECODED_TOKENS: usize = SETTLING_RUNS + 8 * DECODED_TOKENS;
const VOCAB: usize = 128_256;

fn llama(device: Device, dtype: DType, context: usize) -> Llama {
    let config = LlamaConfig::new().vocab(VOCAB).context(context).rope_theta(500_000.0).tied(true);
    let model = Llama::new(match device {
        Device::Cpu => config.layers(2).width(256).heads(4).kv_heads(1).hidden(1024),
        _ => config.layers(16).width(2048).heads(32).kv_heads(8).hidden(8192),
    });
    let model = drawn_on(model, device, dtype);
    model.eval();
    model
}

/// One batch, with a prompt of each length.
pub fn first_token(device: Device, dtype: DType, lengths: &[usize]) -> Case {
    let prompt = |&length: &usize| (0..length).map(|at| ((at * at + length) % VOCAB) as u32).collect();
    let (prompts, longest): (Vec<Vec<u32>>, _) = (lengths.iter().map(prompt).collect(), lengths.iter().max().copied());
    let build = move || -> Step {
        let model = llama(device, dtype, longest.unwrap_or(0) + 1);
        Box::new(move || {
            generate(&model, &prompts, GenerateOptions::new(1)).unwrap_or_else(|error| panic!("{error}"));
            None
        })
    };
    Case { fields: json!({ "length": lengths }), ..Case::new(build) }
}

/// The last greedy tokens of a text that ends at about this length.
pub fn next_token(device: Device, dtype: DType, length: usize) -> Case {
    let build = move || {
        let (model, mut cache) = (llama(device, dtype, length + ALL_DECODED_TOKENS), KvCache::new());
        let mut ids = labels([1, length.saturating_sub(ALL_DECODED_TOKENS).max(1)], VOCAB, device);
        let mut step: Step = Box::new(move || {
            ids = no_grad(|| model.next_logits(&ids, &mut cache)).argmax_dim(1).reshape((1, 1));
            realize(&[&ids]);
            None
        });
        settle(&mut step, device);
        step
    };
    Case { fields: json!({ "length": length }), steps: Some(DECODED_TOKENS), ..Case::new(build) }
}
