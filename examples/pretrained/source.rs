//! Finding a model that is given as a folder or, with the `hub` feature, as a name.

#[path = "../support/plain.rs"]
mod plain;

use anyhow::{Context, Result};
use jiter::serde::JiterDeserializer;
use plain::plain;
use serde::Deserialize;
use serde_json::Value;
use std::path::{Path, PathBuf};

/// The folder with the model's configuration, its weights and any tokenizer.
pub fn locate(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() { Ok(model.into()) } else { download(model) }
}

#[cfg(feature = "hub")]
fn download(name: &str) -> Result<PathBuf> {
    eprintln!("fetching {name}");
    let repo = oxyfuse::hub::Repo::new(name);
    repo.download_with_tokenizer().with_context(|| format!("{name} is no folder, and cannot be downloaded"))
}

#[cfg(not(feature = "hub"))]
fn download(name: &str) -> Result<PathBuf> {
    anyhow::bail!("{name} is no folder. To download a model by name, run with `--features hub`")
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    plain(&bytes)
        .with_context(|| format!("{} is not text in UTF-8, or in UTF-16 with a byte-order mark", path.display()))
}

/// With `NaN` and `Infinity`, which Python writes, as null.
pub fn read_json(path: &Path) -> Result<Value> {
    let text = read_text(path)?;
    let mut parser = JiterDeserializer::new(text.as_bytes()).with_allow_inf_nan();
    let value = Value::deserialize(&mut parser).and_then(|value| parser.finish().map(|()| value));
    value.with_context(|| format!("{} is not JSON", path.display()))
}
