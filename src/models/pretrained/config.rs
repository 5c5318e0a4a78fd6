//! What `config.json` says of any model, whatever its family.

use super::{CONFIG_FILE, GENERATION_FILE, PREPROCESSOR_FILE, gguf, gptq::Scheme};
use crate::{
    Result,
    io::{Config, Json},
};
use serde_json::{Map, Value};
use std::path::{Path, PathBuf};

/// A model's settings.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub(in crate::models) json: Value,
    labels: Vec<String>,
    /// The other files of settings that came with it, by their names.
    pub(in crate::models) companions: Vec<(String, Value)>,
    /// Where it came from, which may have its tokenizer.
    pub(super) folder: Option<PathBuf>,
}

impl ModelConfig {
    /// The contents of `config.json`, as in `config.json()["hidden_size"]`.
    pub fn json(&self) -> &Value {
        &self.json
    }

    /// The name of each class, for a model that classifies.
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    pub(in crate::models) fn new(json: Value) -> ModelConfig {
        ModelConfig { json, labels: Vec::new(), companions: Vec::new(), folder: None }
    }

    pub(in crate::models) fn read(file: &Config) -> Result<ModelConfig> {
        let mut config = ModelConfig::new(file.to_value());
        config.remove("transformers_weights");
        config.remove("quantization_config");
        config.folder = std::path::absolute(file.folder()).ok().filter(|_| file.container().is_none());
        for name in [GENERATION_FILE, PREPROCESSOR_FILE] {
            config.companions.extend(file.beside(name)?.map(|other| (name.to_owned(), other.to_value())));
        }
        Ok(config)
    }

    pub(in crate::models) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.json[key] = value.into();
    }

    pub(in crate::models) fn remove(&mut self, key: &str) -> Value {
        self.json.as_object_mut().and_then(|entries| entries.remove(key)).unwrap_or_default()
    }

    /// The class of `transformers` that has these weights.
    pub(in crate::models) fn set_architecture(&mut self, family: &str, task: &str) {
        self.set("architectures", vec![format!("{family}{task}")]);
    }

    /// Call it once the weights have shown that there are so many.
    pub(in crate::models) fn read_labels(&mut self, count: usize) {
        let name = |class: usize| {
            let given = self.json["id2label"][class.to_string()].as_str().or(self.json["label_names"][class].as_str());
            given.map_or_else(|| format!("LABEL_{class}"), str::to_owned)
        };
        self.labels = (0..count).map(name).collect();
    }

    pub(in crate::models) fn set_labels(&mut self, labels: &[impl AsRef<str>]) {
        self.labels = labels.iter().map(|label| label.as_ref().to_owned()).collect();
        let classes = || self.labels.iter().cloned().enumerate();
        let names: Map<_, _> = classes().map(|(class, label)| (class.to_string(), label.into())).collect();
        let numbers: Map<_, _> = classes().map(|(class, label)| (label, class.into())).collect();
        for key in ["num_labels", "problem_type", "id2label", "label2id", "label_names"] {
            self.remove(key);
        }
        if !labels.is_empty() {
            self.set("id2label", names);
            self.set("label2id", numbers);
        }
    }
}

/// One `model_type`.
#[derive(Debug)]
pub(in crate::models) struct Family<Kind> {
    pub model_type: &'static str,
    /// How the names of its classes start in `transformers`.
    pub class: &'static str,
    pub kind: Kind,
    /// The JSON of what a file may leave out.
    pub defaults: &'static str,
}

/// The folder's `config.json` or a GGUF file's settings, if it asks for nothing that no model here does.
pub(in crate::models) fn read_config(folder: &Path) -> Result<Config> {
    if folder.is_file() {
        return gguf::config(folder);
    }
    let file = Config::read(&folder.join(CONFIG_FILE))?;
    Scheme::read(&file)?;
    let keys = ["configuration_files", "per_layer_config", "kv_sharing_modes", "pruned_heads"];
    keys.iter().try_for_each(|key| file.absent(key))?;
    Ok(file)
}

/// The file's family, and the file with that family's defaults.
pub(in crate::models) fn family_of<Kind>(
    file: &Config,
    families: &'static [Family<Kind>],
) -> Result<(&'static Family<Kind>, Config)> {
    let name = file.one_of("model_type", None, &Vec::from_iter(families.iter().map(|family| family.model_type)))?;
    let family = families.iter().find(|family| family.model_type == name).expect("it is one of them");
    Ok((family, file.with_defaults(family.defaults)))
}

pub(in crate::models) fn label_count(file: &Config) -> Result<usize> {
    let named = file.get("id2label", "an object", |names| match names {
        Json::Object(names) => Some(names.len()),
        _ => None,
    })?;
    match file.integer("num_labels")? {
        Some(0) => Ok(0),
        _ => Ok(file.size("num_labels")?.or(named).unwrap_or(2)),
    }
}

/// The token whose embedding gets no gradient from its look-ups.
pub(in crate::models) fn padding_token(file: &Config, vocab: usize) -> Result<Option<i64>> {
    Ok(file.integer("pad_token_id")?.filter(|id| (-(vocab as i64)..vocab as i64).contains(id)))
}

/// From `generation_config.json`. Only if there is no such file do those of `config.json` count.
pub(in crate::models) fn stop_tokens(file: &Config) -> Result<Vec<u32>> {
    let ids = file.beside(GENERATION_FILE)?.as_ref().unwrap_or(file).integers("eos_token_id")?;
    // Some files say -1 for none.
    Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
}
