//! Filling a model from its safetensors files, a tensor at a time.

use super::{Config, INDEX_FILE, PretrainedOptions, WEIGHTS_FILE};
use crate::{
    Error, Module, Result, StateDict, Tensor,
    io::{Safetensors, blame},
    nn::replace_state,
    runtime,
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

/// A Llama's block has this many, and the others have more.
const FEWEST_TENSORS_IN_A_LAYER: usize = 9;

/// What a stored tensor is to the model.
pub(in crate::models) enum Role<'a> {
    /// The state of this name.
    Plain(&'a str),
    /// The transpose of the state of this name.
    Transposed(&'a str),
    /// Something that follows from the rest, such as a causal mask or a tied copy.
    Redundant,
}

/// The open files, of which only the headers have been read.
pub(in crate::models) struct Weights {
    /// The one file, or the index of the shards.
    path: PathBuf,
    files: Vec<Safetensors>,
}

struct Source<'a> {
    file: &'a Safetensors,
    stored_as: &'a str,
    transposed: bool,
}

/// The files that an index names. They lie beside it.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let index = Config::read(index)?;
    let map = index.section("weight_map")?.ok_or_else(|| index.missing("weight_map"))?;
    let is_bare = |name: &&str| Path::new(name).file_name().is_some_and(|bare| bare == *name);
    let shard = |key| map.get(key, "the name of a file", |value| value.as_str().filter(is_bare).map(str::to_owned));
    map.keys().filter_map(|key| shard(key).transpose()).collect()
}

impl Weights {
    /// Fails if the files cannot hold this many layers, before anything is built for each.
    pub fn open(folder: &Path, layers: usize) -> Result<Weights> {
        let (whole, index) = (folder.join(WEIGHTS_FILE), folder.join(INDEX_FILE));
        let weights = if whole.exists() || !index.exists() {
            Weights { files: vec![Safetensors::open(&whole)?], path: whole }
        } else {
            let files = shard_names(&index)?.into_iter().map(|name| Safetensors::open(&folder.join(name)));
            Weights { files: files.collect::<Result<_>>()?, path: index }
        };
        let tensors: usize = weights.files.iter().map(|file| file.shapes().count()).sum();
        if tensors < FEWEST_TENSORS_IN_A_LAYER * layers {
            return Err(weights.misfit(format!("{tensors} tensors are too few for {layers} layers")));
        }
        Ok(weights)
    }

    /// Gives the model in eval mode. Every name and shape is checked before the first tensor is read.
    pub fn load<M: Module>(self, model: M, options: PretrainedOptions, role: impl Fn(&str) -> Role) -> Result<M> {
        options.device.check()?;
        let blank = model.state_dict();
        let mut sources: Vec<(&str, Source)> = self.sources(&blank, role)?.into_iter().collect();
        // A tensor is in memory twice while it is copied, which matters least while the others are still on disk.
        sources.sort_by_key(|(name, _)| Reverse(blank[*name].numel()));
        let loaded = sources.iter().map(|(name, source)| Ok((name.to_string(), source.read(&blank[*name], options)?)));
        replace_state(&model, &loaded.collect::<Result<_>>()?);
        model.eval();
        Ok(model)
    }

    fn sources(&self, blank: &StateDict, role: impl Fn(&str) -> Role) -> Result<BTreeMap<&str, Source<'_>>> {
        let mut sources = BTreeMap::new();
        for file in &self.files {
            for (stored_as, shape) in file.shapes() {
                let (name, transposed) = match role(stored_as) {
                    Role::Plain(name) => (name, false),
                    Role::Transposed(name) => (name, true),
                    Role::Redundant => continue,
                };
                let place = blank.get(name).ok_or_else(|| self.misfit(format!("there is no place for {stored_as}")))?;
                let mut needed = place.shape().to_vec();
                if transposed {
                    needed.reverse();
                }
                if shape != needed {
                    return Err(self.misfit(format!("{stored_as} is {shape:?} but must be {needed:?}")));
                }
                if sources.insert(name, Source { file, stored_as, transposed }).is_some() {
                    return Err(Error::file(&self.path, format_args!("{name} is stored twice")));
                }
            }
        }
        match blank.keys().find(|name| !sources.contains_key(name.as_str())) {
            Some(name) => Err(self.misfit(format!("{name} is missing"))),
            None => Ok(sources),
        }
    }

    fn misfit(&self, reason: String) -> Error {
        blame(&self.path, format_args!("the weights do not fit {}: {reason}", super::CONFIG_FILE))
    }
}

impl Source<'_> {
    fn read(&self, blank: &Tensor, options: PretrainedOptions) -> Result<Tensor> {
        let stored = self.file.read(self.stored_as, options.device)?;
        if blank.dtype().is_float() && !stored.dtype().is_float() {
            let reason = format!("{} is {}, and quantised weights are not supported", self.stored_as, stored.dtype());
            return Err(Error::file(self.file.path(), reason));
        }
        let mut value = stored.value.cast(if blank.dtype().is_float() { options.dtype } else { blank.dtype() });
        if self.transposed {
            value = value.t().contiguous();
        }
        runtime::start(std::slice::from_ref(&value), 0)?;
        Ok(Tensor::untracked(value))
    }
}
