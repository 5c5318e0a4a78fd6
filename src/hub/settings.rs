//! The environment, read as Hugging Face's Python clients read it.

use std::{env, fs, path::PathBuf};

const ENDPOINT: &str = "https://huggingface.co";

fn trimmed(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn text(name: &str) -> Option<String> {
    trimmed(env::var(name).ok()?)
}

/// No shell has expanded a `~` that comes from a Dockerfile or a `.env` file.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    path.strip_prefix("~").map_or(Some(path.clone()), |rest| Some(env::home_dir()?.join(rest)))
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').to_owned()
}

pub(super) fn cache() -> Option<PathBuf> {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))
}

pub(super) fn token() -> Option<String> {
    if is_true(text("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
        return None;
    }
    let file = || path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| trimmed(fs::read_to_string(file()?).ok()?))
}

pub(super) fn is_offline() -> bool {
    is_true(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")))
}
