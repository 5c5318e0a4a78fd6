//! The fixtures' models, and opening a language model of either kind.

use oxyfuse::{
    models::{Gpt2, Llama, PretrainedOptions},
    prelude::*,
};

pub const FIXTURES: &str = "tests/fixtures/pretrained";
/// One in `f32`; one in `bf16` shards, tied; one in `f16`, with biases, its own head size and scaled positions.
pub const LANGUAGE_MODELS: [&str; 3] = ["gpt2", "llama", "llama3"];

pub trait Network: LanguageModel + Forward {}

impl<M: LanguageModel + Forward> Network for M {}

pub fn open(
    is_gpt2: bool,
    folder: impl AsRef<std::path::Path>,
    options: PretrainedOptions,
) -> Result<Box<dyn Network>> {
    Ok(match is_gpt2 {
        true => Box::new(Gpt2::from_pretrained_with(folder, options)?),
        false => Box::new(Llama::from_pretrained_with(folder, options)?),
    })
}

pub fn on_best() -> PretrainedOptions {
    PretrainedOptions::new().device(Device::best())
}

/// On the device under test.
pub fn small(name: &str) -> Box<dyn Network> {
    open(name == "gpt2", format!("{FIXTURES}/{name}"), on_best()).unwrap()
}

pub fn expected(model: &str, key: &str) -> Tensor {
    load_tensors(format!("{FIXTURES}/expected.safetensors")).unwrap()[&format!("{model}.{key}")].clone()
}

/// The script's `wave`.
pub fn wave(shape: &[usize], phase: u64) -> Tensor {
    let steps = 0..shape.iter().product::<usize>() as u64;
    Tensor::from_vec(
        steps.map(|step| (((step * step + 7919 * phase) % 10007) as f64 / 5003.0 - 1.0) as f32).collect(),
        shape,
    )
}
