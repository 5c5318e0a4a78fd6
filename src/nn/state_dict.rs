//! A module's state by name.

use super::state::Variable;
use crate::{Error, Result, Tensor, runtime, tensor::Packed};
use rustc_hash::FxHashSet;
use std::{collections::BTreeMap, sync::Arc};

/// Tensors by their dotted names.
pub type StateDict = BTreeMap<String, Tensor>;

/// Where a module keeps them, under every name that each has.
pub(super) type Variables = Vec<(String, Arc<Variable>)>;

/// `state` is [folded](super::packed_state::fold).
pub(super) fn load(mut variables: Variables, state: &StateDict) -> Result<()> {
    let given = variables.iter().filter(|(name, _)| state.contains_key(name));
    let given: FxHashSet<*const Variable> = given.map(|(_, variable)| Arc::as_ptr(variable)).collect();
    variables.retain(|(name, variable)| state.contains_key(name) || !given.contains(&Arc::as_ptr(variable)));
    check_fit(state, &variables.iter().map(|(name, variable)| (name.clone(), variable.tensor())).collect())?;

    let (variables, foreign): (Vec<_>, Vec<_>) = variables.into_iter().partition(|(_, own)| own.stored().is_some());
    let converted = variables.iter().map(|(name, variable)| {
        let old = variable.tensor();
        match Packed::behind(&state[name]).filter(|_| old.dtype().is_float()) {
            Some(packed) => Ok(Packed { dtype: old.dtype(), ..packed }.to(old.device())?.tensor()),
            None => Ok(state[name].detach().to_dtype(old.dtype()).to(old.device())),
        }
    });
    let converted: Vec<Tensor> = converted.collect::<Result<_>>()?;
    // A lack of memory must show before anything has changed.
    let floats = converted.iter().filter(|tensor| Packed::behind(tensor).is_none());
    runtime::start(&floats.map(|tensor| tensor.value.clone()).collect::<Vec<_>>(), 0)?;
    variables.iter().zip(&converted).for_each(|((_, variable), value)| variable.replace(value));
    // This keeps nothing, but the ranks count a weight's changes alike.
    foreign.iter().for_each(|(_, variable)| variable.replace(&Tensor::zeros_like(&variable.tensor())));
    Ok(())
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
