//! Finding a model that is given as a folder or, with the `hub` feature, as a name.

use anyhow::Result;
use std::path::{Path, PathBuf};

/// The folder with the model's configuration, its weights and any tokenizer.
pub fn locate(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() { Ok(model.into()) } else { download(model) }
}

#[cfg(feature = "hub")]
fn download(name: &str) -> Result<PathBuf> {
    use anyhow::Context;
    eprintln!("fetching {name}");
    let repo = oxyfuse::hub::Repo::new(name);
    repo.download_with_tokenizer().with_context(|| format!("{name} is no folder, and cannot be downloaded"))
}

#[cfg(not(feature = "hub"))]
fn download(name: &str) -> Result<PathBuf> {
    anyhow::bail!("{name} is no folder. To download a model by name, run with `--features hub`")
}
