//! A tokenizer and its template, from a folder in the Hugging Face layout.

use super::tokenizer::{Settings, Tokenizer};
use crate::{Error, Result, io::Config};
use serde_json::{Map, Value};
use std::path::Path;

pub(super) fn open(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let inner: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(|error| Error::file(&path, error))?;

    let mut config = Map::new();
    for path in ["special_tokens_map.json", "tokenizer_config.json"].map(|name| folder.join(name)) {
        if let Some(Value::Object(own)) = path.exists().then(|| Config::read(&path)).transpose()?.map(|x| x.to_value())
        {
            config.extend(own.into_iter().filter(|(_, value)| !value.is_null()));
        }
    }
    // A token is its text, or an object that has it.
    let special = config
        .iter()
        .filter(|(key, _)| key.ends_with("_token"))
        .filter_map(|(key, token)| Some((key.clone(), token.as_str().or(token["content"].as_str())?.into())));
    let special_tokens: Map<String, Value> = special.collect();
    let end = special_tokens.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?));

    let template = |file: &str, name: &str| match folder.join(file) {
        path if path.exists() => read_text(&path).map(Some),
        _ => Ok(config.get("chat_template").and_then(|given| named(given, name)).map(str::to_owned)),
    };
    let settings = Settings {
        template: template("chat_template.jinja", "default")?,
        tool_template: template("additional_chat_templates/tool_use.jinja", "tool_use")?,
        special_tokens,
        stop_tokens: end.into_iter().collect(),
    };
    Tokenizer::new(inner, folder, settings)
}

/// A config has one template, or a list of them by name.
fn named<'a>(given: &'a Value, name: &str) -> Option<&'a str> {
    match given {
        Value::Array(all) => all.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        one => one.as_str().filter(|_| name == "default"),
    }
}

fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).map_err(|error| Error::file(path, error))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}
