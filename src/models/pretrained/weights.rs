//! Filling a model from its files, a tensor at a time.

use super::{
    CONFIG_FILE,
    files::{Files, Stored},
    options::PretrainedOptions,
};
use crate::{
    Device, Error, Module, Quantization, Result, StateDict, Tensor,
    io::{Config, blame},
    nn::{eval_until_trained, replace_state},
    runtime,
    tensor::Packed,
};
use std::{cmp::Reverse, collections::BTreeMap};

/// Phi-3's block has this many, and the others have more.
const FEWEST_TENSORS_IN_A_LAYER: usize = 6;

/// What a stored tensor is to the model.
pub(in crate::models) enum Role {
    /// The state of this name.
    Plain(String),
    /// The transpose of the state of this name.
    Transposed(String),
    /// One of the equal matrices that are stacked in the state of this name, such as an expert's.
    Part(String, usize),
    /// The state of this name, if the model has any. It may be the head for another task.
    Optional(String),
    /// Something that the outputs do not depend on, such as a stored causal mask.
    Unused,
}

/// The open files, and where each of the model's tensors is in them.
pub(in crate::models) struct Weights {
    files: Files,
    /// By the model's names, and then by part.
    sources: BTreeMap<String, BTreeMap<Option<usize>, Source>>,
}

struct Source {
    stored_as: String,
    stored: Stored,
    transposed: bool,
    is_optional: bool,
}

impl Weights {
    /// Fails if the files cannot hold this many layers, before anything is built for each.
    pub fn open(config: &Config, layers: usize, role: impl Fn(&str) -> Role) -> Result<Weights> {
        let (files, mut sources) = (Files::open(config)?, BTreeMap::<String, BTreeMap<_, _>>::new());
        for (stored_as, stored) in files.tensors.clone() {
            let role = role(&stored_as);
            // A quantised matrix has its outputs first in every family.
            let transposed = matches!(role, Role::Transposed(_)) && stored.is_plain();
            let is_optional = matches!(role, Role::Optional(_)) || stored.is_idle;
            let (name, part) = match role {
                Role::Part(..) if !stored.is_plain() => {
                    return Err(blame(
                        &files.path,
                        format_args!("{stored_as} is quantised, which an expert cannot be"),
                    ));
                }
                Role::Plain(name) | Role::Transposed(name) | Role::Optional(name) => (name, None),
                Role::Part(name, part) => (name, Some(part)),
                Role::Unused => continue,
            };
            let parts = sources.entry(name.clone()).or_default();
            let earlier = parts.insert(part, Source { stored_as, stored, transposed, is_optional });
            if earlier.is_some() || (parts.len() > 1 && parts.contains_key(&None)) {
                return Err(blame(&files.path, format_args!("{name} is stored twice")));
            }
        }
        let (tensors, weights) = (files.tensors.len(), Weights { files, sources });
        if tensors < FEWEST_TENSORS_IN_A_LAYER * layers {
            return Err(weights.misfit(format!("{tensors} tensors are too few for {layers} layers")));
        }
        Ok(weights)
    }

    pub fn has(&self, name: &str) -> bool {
        self.sources.contains_key(name)
    }

    /// Where both are stored, the one called `from` wins.
    pub fn rename(&mut self, from: &str, to: &str) {
        let moved = self.sources.remove(from);
        self.sources.extend(moved.map(|source| (to.to_owned(), source)));
    }

    /// Leaves one tensor, under the embedding's name, unless the two are stored with different values. Says if it did.
    pub fn tie(&mut self, head: &str, embedding: &str) -> Result<bool> {
        let whole = |name: &str| self.sources.get(name)?.get(&None);
        if let (Some(head), Some(embedding)) = (whole(head), whole(embedding))
            && (head.stored.shape != embedding.stored.shape || self.differ(head, embedding)?)
        {
            return Ok(false);
        }
        if let Some(head) = self.sources.remove(head) {
            self.sources.entry(embedding.to_owned()).or_insert(head);
        }
        Ok(true)
    }

    fn differ(&self, first: &Source, second: &Source) -> Result<bool> {
        let [a, b] = [first, second].map(|source| self.files.read(&source.stored, Device::Cpu));
        let (a, b) = (a?, b?);
        let is_comparable = a.dtype() == b.dtype() || (a.dtype().is_float() && b.dtype().is_float());
        Ok(!is_comparable || a.ne(&b).any().try_to_data::<bool>()?[0])
    }

    /// Gives the model in eval mode. Every name and shape is checked before the first tensor is placed.
    pub fn load<M: Module>(self, model: M, options: PretrainedOptions) -> Result<M> {
        self.load_into(&model, options).map(|()| model)
    }

    fn load_into(mut self, model: &dyn Module, options: PretrainedOptions) -> Result<()> {
        options.device.check()?;
        let mut state = model.state_dict();
        self.check(&state)?;
        let rounded = options.quantization.into_iter().flat_map(|all| all.of_weights(model));
        let rounded: BTreeMap<String, Quantization> = rounded.map(|(name, _, own)| (name, own)).collect();
        let mut names: Vec<String> = state.keys().cloned().collect();
        // A tensor is in memory twice while it is copied, which matters least while the others are still on disk.
        names.sort_by_key(|name| Reverse(state[name].numel()));
        for name in names {
            let value = match self.sources.get(&name) {
                Some(parts) => {
                    let rounding = rounded.get(&name).copied();
                    let take = |source: &Source| source.take(&mut self.files, &state[&name], options, rounding);
                    stacked(parts.values().map(take).collect::<Result<_>>()?, state[&name].shape())?
                }
                None => state[&name].to(options.device),
            };
            state.insert(name, value);
        }
        replace_state(&model, &state);
        eval_until_trained(model);
        Ok(())
    }

    fn check(&self, blank: &StateDict) -> Result<()> {
        for (name, parts) in &self.sources {
            for (part, Source { stored_as, stored: Stored { shape, .. }, transposed, is_optional }) in parts {
                let mut needed = match blank.get(name) {
                    Some(place) => place.shape().to_vec(),
                    None if *is_optional => continue,
                    None => return Err(self.misfit(format!("there is no place for {stored_as}"))),
                };
                if *transposed {
                    needed.reverse();
                }
                if let (Some(part), &[matrices, rows, columns]) = (part, &needed[..]) {
                    if *part >= parts.len() || parts.len() % matrices != 0 || (matrices * rows) % parts.len() != 0 {
                        return Err(self.misfit(format!("the {} parts of {name} do not fill {needed:?}", parts.len())));
                    }
                    needed = vec![matrices * rows / parts.len(), columns];
                }
                if *shape != needed {
                    return Err(self.misfit(format!("{stored_as} is {shape:?} but must be {needed:?}")));
                }
            }
        }
        // Files from before PyTorch counted a batch norm's batches have no count.
        match blank.keys().find(|name| !self.sources.contains_key(*name) && !name.ends_with(".num_batches_tracked")) {
            Some(name) => Err(self.misfit(format!("{name} is missing"))),
            None => Ok(()),
        }
    }

    pub fn misfit(&self, reason: impl std::fmt::Display) -> Error {
        let settings = if self.files.is_gguf() { "its settings" } else { CONFIG_FILE };
        blame(&self.files.path, format_args!("the weights do not fit {settings}: {reason}"))
    }
}

fn stacked(mut parts: Vec<Tensor>, shape: &[usize]) -> Result<Tensor> {
    if parts[0].shape() == shape {
        return Ok(parts.remove(0));
    }
    let whole = Tensor::cat(&parts, 0).reshape(shape);
    runtime::start(std::slice::from_ref(&whole.value), 0).map(|()| whole)
}

impl Source {
    fn take(
        &self,
        files: &mut Files,
        blank: &Tensor,
        options: PretrainedOptions,
        rounding: Option<Quantization>,
    ) -> Result<Tensor> {
        // Weights are rounded on the host.
        let stored = files.read(&self.stored, if rounding.is_some() { Device::Cpu } else { options.device })?;
        files.release(&self.stored);
        if blank.dtype().is_float() && !stored.dtype().is_float() {
            let reason = format!(
                "{} is {}, and weights that are quantised so are not supported",
                self.stored_as,
                stored.dtype()
            );
            return Err(Error::file(files.path_of(&self.stored), reason));
        }
        let oriented = if self.transposed { Tensor::untracked(stored.value.t()) } else { stored };
        let rounded = rounding.map(|own| own.apply(&self.stored_as, &oriented)).transpose()?;
        if let Some(packed) = rounded.or_else(|| Packed::behind(&oriented)) {
            return Ok(Packed { dtype: options.dtype, ..packed }.to(options.device)?.tensor());
        }
        let mut value = oriented.value.cast(if blank.dtype().is_float() { options.dtype } else { blank.dtype() });
        if self.transposed {
            value = value.contiguous();
        }
        drop(oriented);
        runtime::start(std::slice::from_ref(&value), 0)?;
        Ok(Tensor::untracked(value))
    }
}
