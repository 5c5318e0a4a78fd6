//! Writing a model's folder.

use super::{
    CONFIG_FILE, GENERATION_FILE, MODULES_FILE, PREPROCESSOR_FILE, WEIGHTS_FILES, config::ModelConfig,
    gptq::OWN_METHOD, shards,
};
use crate::{
    io::{Config, NonFinite, Staging, buffer_names},
    lora::ADAPTER_CONFIG_FILE,
    nn::{folded_state, packed_state::spread},
    prelude::*,
    tensor::Packed,
};
use serde_json::{Map, json};
use std::{collections::BTreeSet, path::Path};

pub(in crate::models) const SHARD_BYTES: usize = 5_000_000_000;

pub(crate) const TOKENIZER_FILES: [&str; 13] = [
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "merges.txt",
    "normalizer.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

/// `stored` turns the state, without any adapters, into what the family stores. A name with a slash goes in the
/// weights' file of that subfolder.
pub(in crate::models) fn save(
    model: &dyn Module,
    config: &ModelConfig,
    stored: impl FnOnce(StateDict) -> StateDict,
    folder: &Path,
    shard_bytes: usize,
) -> Result<()> {
    let (lora, mut state) = (Lora::on(model), folded_state(&model));
    let is_packed = |x: &Tensor| Packed::behind(x).is_some();
    if lora.is_none() && folder.join(ADAPTER_CONFIG_FILE).exists() {
        return Err(Error::file(
            folder,
            "it holds an adapter, which would load on top of this model. Use another folder",
        ));
    }
    let mut earlier = shards::files_in(folder);
    if !earlier.is_empty() {
        // The folder's tensors may have other names, so it counts as having no such value.
        let (buffers, path) = (buffer_names(model, ""), folder.join(&earlier[0]));
        NonFinite::of(state.iter().filter(|(_, x)| !is_packed(x)), &buffers)?.spare(
            &path,
            || Ok(StateDict::new()),
            &buffers,
        )?;
    }
    for name in lora.iter().flat_map(|lora| lora.state_dict().into_keys()) {
        state.remove(&name);
    }
    let is_transposed = |parameter: &Param| parameter.is_saved_transposed && !is_packed(&parameter.tensor());
    for (name, _) in model.named_parameters().into_iter().filter(|(_, parameter)| is_transposed(parameter)) {
        state.entry(name).and_modify(|matrix| *matrix = matrix.t());
    }
    let (apart, state): (StateDict, StateDict) = stored(state).into_iter().partition(|(name, _)| name.contains('/'));

    let (mut staging, mut settings) = (Staging::new(folder)?, config.json.clone());
    let dtype = match state.values().map(Tensor::dtype).find(|dtype| dtype.is_float()) {
        Some(DType::F16) => "float16",
        Some(DType::BF16) => "bfloat16",
        Some(DType::F64) => "float64",
        _ => "float32",
    };
    (settings["dtype"], settings["torch_dtype"]) = (dtype.into(), dtype.into());
    if state.values().any(is_packed) {
        settings["quantization_config"] = json!({"quant_method": OWN_METHOD});
    }
    write_shards(&mut staging, spread(state), shard_bytes)?;
    for subfolder in BTreeSet::from_iter(apart.keys().filter_map(|name| Some(name.rsplit_once('/')?.0))) {
        let own = apart
            .iter()
            .filter_map(|(name, x)| Some((name.strip_prefix(subfolder)?.strip_prefix('/')?.into(), x.clone())));
        staging.tensors(&format!("{subfolder}/{}", WEIGHTS_FILES[0]), &own.collect())?;
    }
    staging.json(CONFIG_FILE, &settings)?;
    config.companions.iter().try_for_each(|(name, json)| staging.json(name, json))?;
    let is_other = holds_another_model(folder, config);
    let sources = TOKENIZER_FILES.into_iter().filter_map(|name| Some((name, config.folder.as_ref()?.join(name))));
    let sources = Vec::from_iter(sources.filter(|(_, source)| source.is_file()));
    // This model's own, if it is there already, may have gained tokens.
    for (name, source) in sources.iter().filter(|(name, _)| is_other || !folder.join(name).exists()) {
        staging.copy(name, source)?;
    }
    lora.map(|lora| lora.stage(&mut staging)).transpose()?;
    // An earlier file under another name could be read in place of the new ones. PyTorch's come last, so they stay.
    earlier.retain(|name| name.contains(".safetensors"));
    let replaced = TOKENIZER_FILES.into_iter().filter(|_| !sources.is_empty());
    let stale = replaced.chain([GENERATION_FILE, MODULES_FILE, PREPROCESSOR_FILE]);
    earlier.extend(stale.filter(|name| is_other && folder.join(name).exists()).map(str::to_owned));
    staging.commit(&earlier)
}

/// Whether the folder's tokenizer and settings cannot be this model's.
fn holds_another_model(folder: &Path, config: &ModelConfig) -> bool {
    let read = |folder: &Path| Config::read(&folder.join(CONFIG_FILE)).ok().map(|file| file.to_value());
    let Some(held) = read(folder) else { return false };
    let source = config.folder.as_deref().and_then(read).unwrap_or_else(|| config.json.clone());
    // A vocabulary that has grown may grow to another size in each run.
    let has_grown = source["vocab_size"] != config.json["vocab_size"];
    let differs = |key: &str| held[key] != config.json[key] && held[key] != source[key];
    differs("model_type") || (differs("vocab_size") && !has_grown)
}

fn write_shards(staging: &mut Staging, state: StateDict, most: usize) -> Result<()> {
    let (mut shards, mut bytes, mut total) = (Vec::<StateDict>::new(), 0usize, 0usize);
    for (name, x) in state {
        let size = x.value.bytes();
        (bytes, total) = (bytes.saturating_add(size), total.saturating_add(size));
        match shards.last_mut().filter(|_| bytes <= most) {
            Some(shard) => drop(shard.insert(name, x)),
            None => {
                shards.push([(name, x)].into());
                bytes = size;
            }
        }
    }
    if let [whole] = &shards[..] {
        return staging.tensors(WEIGHTS_FILES[0], whole);
    }
    let mut map = Map::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        map.extend(shard.keys().map(|name| (name.clone(), file.as_str().into())));
        staging.tensors(&file, shard)?;
    }
    staging.json(WEIGHTS_FILES[1], &json!({"metadata": {"total_size": total}, "weight_map": map}))
}
