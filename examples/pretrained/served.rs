//! Opening a published language model in an engine.

#[path = "locate.rs"]
mod locate;
#[path = "precision.rs"]
mod precision;

use anyhow::Result;
use locate::locate;
use oxyfuse::{
    chat::Tokenizer,
    models::{AutoLanguageModel, PretrainedOptions},
    prelude::*,
    serve::{Engine, EngineOptions},
};
use precision::Precision;
use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

#[derive(clap::Args)]
pub struct Served {
    /// A folder in the Hugging Face layout, a GGUF file or, with the `hub` feature, a name such as
    /// HuggingFaceTB/SmolLM2-135M-Instruct
    pub model: String,
    /// A smaller model with the same tokenizer, for speculative decoding
    #[arg(long)]
    draft: Option<String>,
    /// How many tokens it guesses at a time
    #[arg(long, default_value_t = 4, requires = "draft")]
    draft_tokens: usize,
    /// How many tokens the cache holds [default: at most 16384]
    #[arg(long)]
    cache_tokens: Option<usize>,
    /// Quantise the weights as they are loaded
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=8))]
    bits: Option<u8>,
    /// Let quantised layers round their inputs to 8 bits, which is quicker on a CPU
    #[arg(long)]
    round_activations: bool,
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Precision,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

impl Served {
    pub fn open(&self, options: EngineOptions) -> Result<(Engine, Tokenizer)> {
        let dtype = DType::from(self.dtype);
        let placed = PretrainedOptions::new().dtype(dtype).device(self.device.unwrap_or_else(Device::best));
        let placed = self.bits.map(Quantization::bits).into_iter().fold(placed, PretrainedOptions::quantize);
        let load = |path: &Path| {
            let model = AutoLanguageModel::from_pretrained_with(path, placed);
            model.inspect(|model| round_activations(model, self.round_activations)).map(Arc::new)
        };
        let path = find(&self.model)?;
        let tokenizer = Tokenizer::from_pretrained(&path)?;
        let mut options = self.cache_tokens.into_iter().fold(options, EngineOptions::cache_tokens);
        if let Some(draft) = &self.draft {
            options = options.draft(load(&find(draft)?)?, self.draft_tokens);
        }
        Ok((Engine::new(load(&path)?, options)?, tokenizer))
    }
}

fn find(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_file() || model.ends_with(".gguf") { Ok(model.into()) } else { locate(model) }
}
