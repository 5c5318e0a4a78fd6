//! Filling a model from its files, a tensor at a time.

use super::{
    CONFIG_FILE, PretrainedOptions,
    shards::{self, Shard},
};
use crate::{
    Device, Error, Module, Result, StateDict, Tensor,
    io::{Config, blame},
    nn::{eval_until_trained, replace_state},
    runtime,
};
use std::{cmp::Reverse, collections::BTreeMap, path::PathBuf};

/// A Llama's block has this many, and the others have more.
const FEWEST_TENSORS_IN_A_LAYER: usize = 9;

/// What a stored tensor is to the model.
pub(in crate::models) enum Role {
    /// The state of this name.
    Plain(String),
    /// The transpose of the state of this name.
    Transposed(String),
    /// Something that the outputs do not depend on, such as a stored causal mask or the head for another task.
    Unused,
}

/// The open files, and where each of the model's tensors is in them.
pub(in crate::models) struct Weights {
    /// The one file, or the index of the shards.
    path: PathBuf,
    shards: Vec<Shard>,
    /// By the model's names.
    sources: BTreeMap<String, Source>,
}

struct Source {
    shard: usize,
    stored_as: String,
    shape: Vec<usize>,
    transposed: bool,
}

impl Weights {
    /// Fails if the files cannot hold this many layers, before anything is built for each.
    pub fn open(config: &Config, layers: usize, role: impl Fn(&str) -> Role) -> Result<Weights> {
        let ((path, shards), mut sources, mut tensors) = (shards::open(config)?, BTreeMap::new(), 0);
        for (shard, file) in shards.iter().enumerate() {
            for (stored_as, shape) in file.shapes() {
                tensors += 1;
                let (name, transposed) = match role(&stored_as) {
                    Role::Plain(name) => (name, false),
                    Role::Transposed(name) => (name, true),
                    Role::Unused => continue,
                };
                if sources.insert(name.clone(), Source { shard, stored_as, shape, transposed }).is_some() {
                    return Err(blame(&path, format_args!("{name} is stored twice")));
                }
            }
        }
        let weights = Weights { path, shards, sources };
        if tensors < FEWEST_TENSORS_IN_A_LAYER * layers {
            return Err(weights.misfit(format!("{tensors} tensors are too few for {layers} layers")));
        }
        Ok(weights)
    }

    /// Leaves one tensor, under the embedding's name, unless the two are stored with different values. Says if it did.
    pub fn tie(&mut self, head: &str, embedding: &str) -> Result<bool> {
        if let (Some(head), Some(embedding)) = (self.sources.get(head), self.sources.get(embedding)) {
            let read = |source: &Source| self.shards[source.shard].read(&source.stored_as, Device::Cpu);
            if head.shape != embedding.shape {
                return Ok(false);
            }
            let (head, embedding) = (read(head)?, read(embedding)?);
            if head.dtype() != embedding.dtype() && !(head.dtype().is_float() && embedding.dtype().is_float()) {
                return Ok(false);
            }
            if head.ne(&embedding).any().try_to_data::<bool>()?[0] {
                return Ok(false);
            }
        }
        if let Some(head) = self.sources.remove(head) {
            self.sources.entry(embedding.to_owned()).or_insert(head);
        }
        Ok(true)
    }

    /// Gives the model in eval mode. Every name and shape is checked before the first tensor is placed.
    pub fn load<M: Module>(mut self, model: M, options: PretrainedOptions) -> Result<M> {
        options.device.check()?;
        let mut state = model.state_dict();
        self.check(&state)?;
        let mut names: Vec<String> = state.keys().cloned().collect();
        // A tensor is in memory twice while it is copied, which matters least while the others are still on disk.
        names.sort_by_key(|name| Reverse(state[name].numel()));
        for name in names {
            let value = match self.sources.get(&name) {
                Some(source) => source.take(&mut self.shards[source.shard], &state[&name], options)?,
                None => state[&name].to(options.device),
            };
            state.insert(name, value);
        }
        replace_state(&model, &state);
        eval_until_trained(&model);
        Ok(model)
    }

    fn check(&self, blank: &StateDict) -> Result<()> {
        for (name, Source { stored_as, shape, transposed, .. }) in &self.sources {
            let place = blank.get(name).ok_or_else(|| self.misfit(format!("there is no place for {stored_as}")))?;
            let mut needed = place.shape().to_vec();
            if *transposed {
                needed.reverse();
            }
            if *shape != needed {
                return Err(self.misfit(format!("{stored_as} is {shape:?} but must be {needed:?}")));
            }
        }
        // Files from before PyTorch counted a batch norm's batches have no count.
        match blank.keys().find(|name| !self.sources.contains_key(*name) && !name.ends_with(".num_batches_tracked")) {
            Some(name) => Err(self.misfit(format!("{name} is missing"))),
            None => Ok(()),
        }
    }

    fn misfit(&self, reason: String) -> Error {
        blame(&self.path, format_args!("the weights do not fit {CONFIG_FILE}: {reason}"))
    }
}

impl Source {
    fn take(&self, shard: &mut Shard, blank: &Tensor, options: PretrainedOptions) -> Result<Tensor> {
        let stored = shard.read(&self.stored_as, options.device)?;
        shard.release(&self.stored_as);
        if blank.dtype().is_float() && !stored.dtype().is_float() {
            let reason = format!("{} is {}, and quantised weights are not supported", self.stored_as, stored.dtype());
            return Err(Error::file(shard.path(), reason));
        }
        let mut value = stored.value.cast(if blank.dtype().is_float() { options.dtype } else { blank.dtype() });
        if self.transposed {
            value = value.t().contiguous();
        }
        runtime::start(std::slice::from_ref(&value), 0)?;
        Ok(Tensor::untracked(value))
    }
}
