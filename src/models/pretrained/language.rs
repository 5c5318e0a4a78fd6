//! What `transformers` does with the folder of any language model, whatever its architecture.

use super::{CONFIG_FILE, GENERATION_FILE};
use crate::{
    Lora, Module, Result,
    io::{Config, Json},
    lora::ADAPTER_CONFIG_FILE,
};
use std::path::Path;

/// The folder's `config.json`, if it is of this type and asks for nothing that no model here does.
pub(in crate::models) fn open_config(folder: &Path, model_type: &str) -> Result<Config> {
    let file = Config::read(&folder.join(CONFIG_FILE))?;
    file.one_of("model_type", None, &[model_type])?;
    for key in ["quantization_config", "configuration_files", "per_layer_config", "kv_sharing_modes"] {
        file.absent(key)?;
    }
    let is_full = |kind: &Json| matches!(kind, Json::Str(kind) if kind == "full_attention").then_some(());
    file.list("layer_types", "\"full_attention\" throughout, as nothing else is supported", is_full)?;
    Ok(file)
}

/// These keys make `transformers`' cache forget tokens, unless the whole context fits.
pub(in crate::models) fn refuse_windows(file: &Config, context: usize) -> Result<()> {
    for key in ["sliding_window", "attention_chunk_size"] {
        if file.integer(key)?.is_some_and(|window| window < context as i64) {
            file.absent(key)?;
        }
    }
    Ok(())
}

/// From `generation_config.json`. Only if there is no such file do those of `config.json` count.
pub(in crate::models) fn stop_tokens(file: &Config) -> Result<Vec<u32>> {
    let path = file.folder().join(GENERATION_FILE);
    let generation = path.exists().then(|| Config::read(&path)).transpose()?;
    let ids = generation.as_ref().unwrap_or(file).integers("eos_token_id")?;
    // Some files say -1 for none.
    Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
}

/// An adapter that lies beside the weights is part of the model.
pub(in crate::models) fn with_adapter<M: Module>(model: M, folder: &Path) -> Result<M> {
    if folder.join(ADAPTER_CONFIG_FILE).exists() {
        Lora::load(&model, folder)?;
    }
    Ok(model)
}
