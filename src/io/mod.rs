//! Saving and loading.

mod checkpoint;
mod foreign;
mod idx;
mod numpy;
mod pickle;
mod safetensors;
mod stream;
mod torch;

pub use checkpoint::Checkpoint;
pub use idx::read_idx;

pub(crate) use safetensors::Safetensors;

use crate::{Error, LoadOptions, LoadReport, Module, Result, StateDict};
use std::{fs::File, io::Write, path::Path};
use tempfile::NamedTempFile;

/// Writes the model's state dict as safetensors. The file is replaced whole or not at all.
pub fn save(model: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    save_tensors(&model.state_dict(), path)
}

/// Writes any tensors as safetensors. The file is replaced whole or not at all.
pub fn save_tensors(tensors: &StateDict, path: impl AsRef<Path>) -> Result<()> {
    write_atomically(path.as_ref(), &safetensors::encode(tensors, path.as_ref())?)
}

/// Loads a file into the model, all or nothing: see [`Module::load_state_dict`].
///
/// It takes what [`load_tensors`] reads, and the model's part of a [`Checkpoint`].
pub fn load(model: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    model.load_state_dict(&checkpoint::weights(load_tensors(path)?))
}

/// As [`load`], under other names or in part: see [`Module::load_state_dict_with`].
pub fn load_with(model: &(impl Module + ?Sized), path: impl AsRef<Path>, options: LoadOptions) -> Result<LoadReport> {
    model.load_state_dict_with(&checkpoint::weights(load_tensors(path)?), options)
}

/// Reads safetensors, a PyTorch state dict (.pt, .pth, .bin), .npy or .npz onto the CPU. The contents tell which it is.
///
/// No code in a PyTorch file is ever run. Its nested dicts and lists give dotted names, and whatever is not a tensor is
/// passed over. A lone tensor or array is named after the file, without the extension.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<StateDict> {
    let path = path.as_ref();
    match foreign::read(path).map_err(|cause| Error::file(path, cause))? {
        Some(state) => Ok(state),
        None => Safetensors::open(path)?.read_all(),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A new file beside `path`, which is deleted unless it is persisted.
fn draft(path: &Path) -> std::io::Result<NamedTempFile> {
    // `File::create_new` gives the usual permissions, where a temporary file's are private.
    tempfile::Builder::new().make_in(folder_of(path), |draft| File::create_new(draft))
}

/// Makes the folder that a file will be written in, and fails now if nothing can be written there.
pub(crate) fn prepare_folder(path: &Path) -> Result<()> {
    std::fs::create_dir_all(folder_of(path))
        .and_then(|()| draft(path).map(drop))
        .map_err(|error| Error::file(path, error))
}

pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut file = draft(path)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| Error::file(path, error))
}
