//! Switching a model's modes for a trainer, which leaves alone the parts that a user has set.

use super::{
    mode::TRAINING,
    module::{Leaf, Module, modes, walk},
};
use rustc_hash::FxHashSet;
use scopeguard::guard;

/// The extent of an `eval` that no user asked for.
const ANY_MODEL: usize = usize::MAX;

/// Eval mode, which [`train_unless_held`] ends even if the module becomes part of another.
pub(crate) fn eval_until_trained(module: &(impl Module + ?Sized)) {
    modes(&module).0.iter().for_each(|mode| mode.eval(ANY_MODEL));
}

/// Runs `body` in eval mode, and then gives each part the mode that it had.
pub(crate) fn in_eval<R>(module: &(impl Module + ?Sized), body: impl FnOnce() -> R) -> R {
    let earlier = Vec::from_iter(modes(&module).0.into_iter().map(|mode| (mode.get(), mode)));
    let _earlier = guard(earlier, |earlier| earlier.iter().for_each(|(extent, mode)| mode.set(*extent)));
    eval_until_trained(module);
    body()
}

/// Training mode, but for the parts that were put in eval mode on their own, and for frozen layers that keep statistics.
pub(crate) fn train_unless_held(model: &(impl Module + ?Sized)) {
    let [mut frozen, mut trained, mut buffered] = [(); 3].map(|()| FxHashSet::default());
    let (mut found, leaves) = (Vec::new(), modes(&model).1);
    walk(&model, |path, leaf| {
        let layer = path.rsplit_once('.').map_or("", |(layer, _)| layer).to_owned();
        match leaf {
            Leaf::Param(parameter) if parameter.tensor().requires_grad() => _ = trained.insert(layer),
            Leaf::Param(_) => _ = frozen.insert(layer),
            Leaf::Buffer(buffer) if buffer.saved => _ = buffered.insert(layer),
            Leaf::Mode(mode) => found.push((layer, mode.clone())),
            _ => {}
        }
    });
    for (layer, mode) in found {
        let is_frozen = buffered.contains(&layer) && frozen.contains(&layer) && !trained.contains(&layer);
        if mode.get() >= leaves && !is_frozen {
            mode.set(TRAINING);
        }
    }
}
