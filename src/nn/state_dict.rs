//! A module's state by name.

use super::{
    Module,
    module::{Leaf, walk},
    state::Variable,
};
use crate::{Error, Result, Tensor, runtime};
use rustc_hash::FxHashSet;
use std::{collections::BTreeMap, sync::Arc};

/// Tensors by their dotted names.
pub type StateDict = BTreeMap<String, Tensor>;

/// All that is saved, under every name that it has.
pub(crate) fn variables(module: &(impl Module + ?Sized)) -> Vec<(String, Arc<Variable>)> {
    variables_with(module, |_| true)
}

/// All that `state` should give: an optional buffer only if it is there.
pub(super) fn expected(module: &(impl Module + ?Sized), state: &StateDict) -> Vec<(String, Arc<Variable>)> {
    variables_with(module, |name| state.contains_key(name))
}

fn variables_with(module: &(impl Module + ?Sized), optional: impl Fn(&str) -> bool) -> Vec<(String, Arc<Variable>)> {
    let mut variables = Vec::new();
    walk(module, |path, leaf| match leaf {
        Leaf::Param(parameter) => variables.push((path.to_owned(), parameter.variable.clone())),
        Leaf::Buffer(buffer) if buffer.saved && (!buffer.optional || optional(path)) => {
            variables.push((path.to_owned(), buffer.variable.clone()))
        }
        _ => {}
    });
    variables
}

pub(super) fn load(module: &(impl Module + ?Sized), state: &StateDict) -> Result<()> {
    let mut variables = expected(module, state);
    let given = variables.iter().filter(|(name, _)| state.contains_key(name));
    let given: FxHashSet<*const Variable> = given.map(|(_, variable)| Arc::as_ptr(variable)).collect();
    variables.retain(|(name, variable)| state.contains_key(name) || !given.contains(&Arc::as_ptr(variable)));
    check_fit(state, &variables.iter().map(|(name, variable)| (name.clone(), variable.tensor())).collect())?;

    let converted = variables.iter().map(|(name, variable)| {
        let old = variable.tensor();
        state[name].detach().to_dtype(old.dtype()).to(old.device())
    });
    let converted: Vec<Tensor> = converted.collect();
    // A lack of memory must show before anything has changed.
    runtime::start(&converted.iter().map(|tensor| tensor.value.clone()).collect::<Vec<_>>(), 0)?;
    variables.iter().zip(&converted).for_each(|((_, variable), value)| variable.replace(value));
    Ok(())
}

/// Takes values as they are, in any dtype and on any device. There must be one for each name.
pub(crate) fn replace_state(module: &impl Module, state: &StateDict) {
    variables(module).iter().for_each(|(name, variable)| variable.replace(&state[name]));
}

/// Fails unless `state` has exactly the keys and shapes of `destination`.
pub(crate) fn check_fit(state: &StateDict, destination: &StateDict) -> Result<()> {
    let absent =
        |from: &StateDict, keys: &StateDict| keys.keys().filter(|key| !from.contains_key(*key)).cloned().collect();
    let (missing, unexpected): (Vec<String>, Vec<String>) = (absent(state, destination), absent(destination, state));
    let misshapen = destination.iter().filter_map(|(name, wanted)| {
        let given = state.get(name).filter(|given| given.shape() != wanted.shape())?;
        Some(format!("{name} is {:?} but must be {:?}", given.shape(), wanted.shape()))
    });
    let misshapen: Vec<String> = misshapen.collect();
    match missing.len() + unexpected.len() + misshapen.len() {
        0 => Ok(()),
        _ => Err(Error::StateMismatch { missing, unexpected, misshapen }),
    }
}
