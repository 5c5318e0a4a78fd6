//! Finding and opening the files that hold a folder's weights.

use super::WEIGHTS_FILES;
use crate::{
    Device, Result, StateDict, Tensor,
    io::{Config, Safetensors, load_tensors},
    runtime,
};
use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
    slice,
};

pub(super) enum Shard {
    /// Of which only the header has been read.
    Mapped(Safetensors),
    /// PyTorch's file, which is read whole.
    Loaded(PathBuf, StateDict),
}

/// Whether the path stays within the folder that it is joined to.
pub(in crate::models) fn is_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// The file that `config.json` says the weights are in, if it does.
pub(crate) fn named_weights(config: &Config) -> Result<Option<&str>> {
    config.text("transformers_weights", "a file in the folder", |name| is_inside(name).then_some(name))
}

/// Whether the file stands in for the weights, and names the shards that they are cut into.
pub(crate) fn is_index(name: &str) -> bool {
    name.ends_with(".index.json")
}

/// The files that an index names. They lie in the model's folder.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let index = Config::read(index)?;
    let map = index.section("weight_map")?.ok_or_else(|| index.missing("weight_map"))?;
    let bare = |name: &str| Path::new(name).file_name().is_some_and(|bare| bare == name).then(|| name.to_owned());
    map.entries().filter_map(|(key, entry)| entry.text(key, "the name of a file", bare).transpose()).collect()
}

/// The files of weights that a folder has under the usual names, with the shards of an index.
pub(super) fn files_in(folder: &Path) -> Vec<String> {
    let shards = shard_names(&folder.join(WEIGHTS_FILES[1])).unwrap_or_default();
    WEIGHTS_FILES.map(str::to_owned).into_iter().chain(shards).filter(|name| folder.join(name).is_file()).collect()
}

/// The one file or the index, and the shards.
pub(super) fn open(config: &Config) -> Result<(PathBuf, Vec<Shard>)> {
    let folder = config.folder();
    let usual = || WEIGHTS_FILES.into_iter().find(|name| folder.join(name).exists());
    let name = named_weights(config)?.or_else(usual).unwrap_or(WEIGHTS_FILES[0]);
    let names = if is_index(name) { shard_names(&folder.join(name))? } else { BTreeSet::from([name.to_owned()]) };
    let open = |path: PathBuf| match path.extension().is_some_and(|extension| extension == "safetensors") {
        true => Safetensors::open(&path).map(Shard::Mapped),
        false => load_tensors(&path).map(|state| Shard::Loaded(path, state)),
    };
    Ok((folder.join(name), names.iter().map(|name| open(folder.join(name))).collect::<Result<_>>()?))
}

impl Shard {
    pub fn path(&self) -> &Path {
        match self {
            Shard::Mapped(file) => file.path(),
            Shard::Loaded(path, _) => path,
        }
    }

    pub fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        match self {
            Shard::Mapped(file) => file.shapes().map(|(name, shape)| (name.to_owned(), shape.to_vec())).collect(),
            Shard::Loaded(_, state) => state.iter().map(|(name, x)| (name.clone(), x.shape().to_vec())).collect(),
        }
    }

    /// One of the tensors in `shapes`.
    pub fn read(&self, name: &str, device: Device) -> Result<Tensor> {
        match self {
            Shard::Mapped(file) => file.read(name, device),
            // A tensor of a kind that cannot be read holds its error, with which `to` would panic.
            Shard::Loaded(_, state) => {
                runtime::start(slice::from_ref(&state[name].value), 0).map(|()| state[name].to(device))
            }
        }
    }

    /// Frees a tensor that will not be read again.
    pub fn release(&mut self, name: &str) {
        if let Shard::Loaded(_, state) = self {
            state.remove(name);
        }
    }
}
