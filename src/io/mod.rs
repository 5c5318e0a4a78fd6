//! Saving and loading.

mod safetensors;

pub(crate) use safetensors::Safetensors;

use crate::{Error, Module, Result, StateDict};
use std::{fs::File, io::Write, path::Path};

/// Writes the model's state dict as safetensors. The file is replaced whole or not at all.
pub fn save(model: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    write_atomically(path, &safetensors::encode(&model.state_dict(), path)?).map_err(|error| Error::file(path, error))
}

/// Loads a file into the model, all or nothing: see [`Module::load_state_dict`].
pub fn load(model: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    model.load_state_dict(&load_tensors(path)?)
}

/// Reads a safetensors file onto the CPU.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<StateDict> {
    Safetensors::open(path.as_ref())?.read_all()
}

fn write_atomically(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // `File::create_new` gives the usual permissions, where a temporary file's are private.
    let mut file = tempfile::Builder::new().make_in(folder, |draft| File::create_new(draft))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}
