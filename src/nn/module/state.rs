//! Collects, loads and converts the parameters, buffers and modes of a module.

use super::{Leaf, Tree, walk};
use crate::{
    DType, Device, Result, Tensor,
    error::OrPanic,
    graph::Value,
    nn::{
        Buffer, LoadOptions, LoadReport, Mode, Param, StateDict,
        mode::TRAINING,
        packed_state::{fold, spread},
        state::Variable,
        state_dict::{self, Variables},
    },
    origin::{enter, require},
    tensor::Packed,
};
use rustc_hash::FxHashSet;

pub(super) fn named_parameters(module: &dyn Tree) -> Vec<(String, Param)> {
    let (mut named, mut seen) = (Vec::new(), FxHashSet::default());
    walk(module, |path, leaf| match leaf {
        Leaf::Param(parameter) if seen.insert(parameter.identity()) => named.push((path.to_owned(), parameter.clone())),
        _ => {}
    });
    named
}

pub(super) fn without_names(named: Vec<(String, Param)>) -> Vec<Param> {
    named.into_iter().map(|(_, parameter)| parameter).collect()
}

pub(super) fn set_requires_grad(parameters: Vec<Param>, on: bool) {
    parameters.iter().for_each(|parameter| parameter.set_requires_grad(on));
}

pub(super) fn load(module: &dyn Tree, state: &StateDict) -> Result<()> {
    state_dict::load(expected(module, state), &fold(state)?)
}

/// What the options make of a state dict, for a strict load.
pub(super) fn fitted(module: &dyn Tree, state: &StateDict, options: LoadOptions) -> Result<(StateDict, LoadReport)> {
    let mut state = options.renamed(&fold(state)?)?;
    let report = options.fit(&expected(module, &state), || folded_state(module), &mut state);
    Ok((spread(state), report))
}

#[track_caller]
pub(super) fn move_to(module: &dyn Tree, device: Device) {
    let _op = enter("to");
    device.check().or_panic();
    convert(module, |tensor| {
        if let Some(packed) = Packed::behind(&tensor) {
            return packed.to(device).or_panic().tensor();
        }
        // Left a fill, a vector of ones or zeros would give the first step kernels that no later one can use.
        if tensor.ndim() <= 1 && tensor.value.pending_op().is_some_and(|op| op.is_fill()) {
            crate::realize(&[&tensor]);
        }
        tensor.to(device)
    });
}

#[track_caller]
pub(super) fn cast(module: &dyn Tree, dtype: DType) {
    let _op = enter("to_dtype");
    require!(dtype.is_float(), "a module's dtype must be a float, not {dtype}");
    convert(module, |tensor| {
        if let Some(packed) = Packed::behind(&tensor) {
            return Packed { dtype, ..packed }.tensor();
        }
        let cast = if tensor.dtype().is_float() { tensor.to_dtype(dtype) } else { tensor };
        crate::realize(&[&cast]);
        cast
    });
}

pub(super) fn train(module: &dyn Tree) {
    modes(module).0.iter().for_each(|mode| mode.set(TRAINING));
}

pub(super) fn eval(module: &dyn Tree) {
    let (modes, leaves) = modes(module);
    modes.iter().for_each(|mode| mode.eval(leaves));
}

fn convert(module: &dyn Tree, change: impl Fn(Tensor) -> Tensor) {
    walk(module, |_, leaf| match leaf {
        Leaf::Param(parameter) => {
            parameter.variable.replace(&change(parameter.tensor().detach()));
            parameter.set_grad(parameter.grad().map(&change));
        }
        Leaf::Buffer(buffer) => buffer.variable.replace(&change(buffer.tensor())),
        Leaf::Mode(_) | Leaf::Linear { .. } | Leaf::Part(_) => {}
    });
}

/// A module's modes, and how many leaves it has.
pub(in crate::nn) fn modes(module: &dyn Tree) -> (Vec<Mode>, usize) {
    let (mut modes, mut leaves) = (Vec::new(), 0);
    walk(module, |_, leaf| {
        leaves += usize::from(!matches!(leaf, Leaf::Part(_)));
        if let Leaf::Mode(mode) = leaf {
            modes.push(mode.clone());
        }
    });
    (modes, leaves)
}

/// All that is saved, under every name that it has.
pub(crate) fn variables(module: &dyn Tree) -> Variables {
    variables_with(module, |_| true)
}

/// Its state dict, with each quantised weight as a pending unpacking.
pub(crate) fn folded_state(module: &dyn Tree) -> StateDict {
    let elsewhere = |like: Tensor| Tensor::untracked(Value::elsewhere(like.shape(), like.dtype(), like.device()));
    let stored = |variable: &Variable| variable.stored().unwrap_or_else(|| elsewhere(variable.tensor()));
    variables(module).into_iter().map(|(name, variable)| (name, stored(&variable))).collect()
}

/// All that `state` should give: an optional buffer only if it is there.
fn expected(module: &dyn Tree, state: &StateDict) -> Variables {
    variables_with(module, |name| state.contains_key(name))
}

fn variables_with(module: &dyn Tree, optional: impl Fn(&str) -> bool) -> Variables {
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

/// Takes values as they are, in any dtype and on any device. There must be one for each name.
pub(crate) fn replace_state(module: &dyn Tree, state: &StateDict) {
    variables(module).iter().for_each(|(name, variable)| variable.replace(&state[name]));
}

/// Every buffer, saved or not.
pub(crate) fn buffers(module: &dyn Tree) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    walk(module, |_, leaf| {
        if let Leaf::Buffer(buffer) = leaf {
            buffers.push(buffer.clone());
        }
    });
    buffers
}
