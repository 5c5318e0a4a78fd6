//! A published language model of either architecture, with its tokenizer.

use crate::source::{locate, read_json, read_text};
use anyhow::{Error, Result, anyhow, bail};
use oxyfuse::{
    models::{Gpt2, Llama, PretrainedOptions},
    prelude::*,
};
use tokenizers::Tokenizer;

pub trait Network: LanguageModel + Forward {}

impl<M: LanguageModel + Forward> Network for M {}

pub struct TextModel {
    pub network: Box<dyn Network>,
    pub tokenizer: Tokenizer,
}

impl TextModel {
    pub fn open(model: &str, options: PretrainedOptions) -> Result<TextModel> {
        let folder = locate(model, &["tokenizer.json"])?;
        let (config_path, tokenizer_path) = (folder.join("config.json"), folder.join("tokenizer.json"));
        let config = read_json(&config_path)?;
        let tokenizer =
            read_text(&tokenizer_path)?.parse().map_err(|error| anyhow!("{}: {error}", tokenizer_path.display()))?;
        let network: Box<dyn Network> = match config["model_type"].as_str() {
            Some("gpt2") => Box::new(Gpt2::from_pretrained_with(&folder, options)?),
            Some("llama") => Box::new(Llama::from_pretrained_with(&folder, options)?),
            _ => bail!("{}: model_type is {}, not \"gpt2\" or \"llama\"", config_path.display(), config["model_type"]),
        };
        Ok(TextModel { network, tokenizer })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, true).map_err(Error::from_boxed)?.get_ids().to_vec())
    }
}
