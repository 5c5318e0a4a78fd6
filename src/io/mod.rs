//! Saving and loading.

mod atomic;
mod checkpoint;
mod config;
mod fallible;
mod finite;
mod foreign;
mod found;
mod gguf;
mod idx;
mod numpy;
mod pickle;
mod safetensors;
mod staging;
mod stream;
mod torch;

pub use checkpoint::Checkpoint;
pub use idx::read_idx;

#[cfg(feature = "hub")]
pub(crate) use atomic::draft;
pub(crate) use atomic::{prepare_folder, write_atomically};
pub(crate) use config::{Config, Json};
pub(crate) use fallible::{blame, reserve};
pub(crate) use finite::{NonFinite, buffer_names};
pub(crate) use gguf::Gguf;
pub(crate) use numpy::{MAGIC as NPY_MAGIC, npy_elements};
pub(crate) use safetensors::{Safetensors, map_file};
pub(crate) use staging::Staging;
#[cfg(feature = "onnx")]
pub(crate) use {
    atomic::{folder_of, stream_atomically},
    fallible::tensor as tensor_from_bytes,
};

use crate::{LoadOptions, LoadReport, Module, Result, StateDict};
use foreign::Contents;
use std::{collections::BTreeSet, path::Path};

/// Writes the model's state dict as safetensors. The file is replaced whole or not at all.
///
/// It is an error, and the file stays, if the model has NaN or infinities that the file has not. A buffer may gain -∞.
pub fn save(model: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<()> {
    save_as(model, &model.state_dict(), path.as_ref())
}

/// [`save`], with this state in the place of the model's own.
pub(crate) fn save_as(model: &(impl Module + ?Sized), state: &StateDict, path: &Path) -> Result<()> {
    if path.is_file() {
        let buffers = finite::buffer_names(model, "");
        NonFinite::of(state, &buffers)?.spare(path, || load_tensors(path).map(checkpoint::weights), &buffers)?;
    }
    let transposed = model.named_parameters().into_iter().filter(|(_, parameter)| parameter.is_saved_transposed);
    let transposed = transposed.map(|(name, _)| name).filter(|name| state[name].dtype().is_float()).collect();
    safetensors::write(state, &transposed, path)
}

/// Writes any tensors as safetensors. The file is replaced whole or not at all.
pub fn save_tensors(tensors: &StateDict, path: impl AsRef<Path>) -> Result<()> {
    safetensors::write(tensors, &BTreeSet::new(), path.as_ref())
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

/// Reads safetensors, a PyTorch state dict (.pt, .pth, .bin), .npy, .npz or GGUF onto the CPU. The contents tell which it is.
///
/// No code in a PyTorch file is ever run. Its nested dicts, lists and modules give dotted names, and whatever is not a
/// tensor is passed over. A lone tensor or array is named after the file, without the extension.
///
/// A tensor of a kind that oxyfuse lacks, such as a complex or sparse one, has its name and shape, and gives
/// [`Error::File`](crate::Error::File) to whatever needs its values.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<StateDict> {
    let path = path.as_ref();
    match foreign::read(path).map_err(|cause| blame(path, cause))? {
        Contents::Read(found) => found.into_state(path),
        Contents::Safetensors => Safetensors::open(path)?.found()?.into_state(path),
        Contents::Gguf => Gguf::open(path)?.found()?.into_state(path),
    }
}
