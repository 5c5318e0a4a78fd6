//! A model's folder, and the text and JSON in it.

#[path = "locate.rs"]
mod locate;
#[path = "../support/plain.rs"]
mod plain;

pub use locate::locate;

use anyhow::{Context, Result};
use jiter::serde::JiterDeserializer;
use plain::plain;
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;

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
