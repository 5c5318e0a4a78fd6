//! Runs the parameters' [`GradientHook`]s around whatever uses their gradients.

use super::Optimizer;
use crate::{
    Param, Result,
    nn::{GradientHook, hooks_of},
};
use std::sync::Arc;

/// Readies the gradients. What the caller makes of them, while it holds the result, is not readied again.
#[track_caller]
pub(super) fn prepared(parameters: &[Param]) -> Prepared {
    let hooks = hooks_of(parameters);
    for hook in &hooks {
        hook.prepare();
    }
    Prepared(hooks)
}

#[must_use]
pub(super) struct Prepared(Vec<Arc<dyn GradientHook>>);

impl Drop for Prepared {
    fn drop(&mut self) {
        self.0.iter().for_each(|hook| hook.accept());
    }
}

/// Runs an optimizer's `step`, once its gradients are ready.
#[track_caller]
pub(crate) fn in_step<O: Optimizer + ?Sized>(optimizer: &mut O, step: impl FnOnce(&mut O) -> Result<()>) -> Result<()> {
    let hooks = hooks_of(&optimizer.parameters());
    for hook in &hooks {
        hook.try_prepare()?;
    }
    let result = step(optimizer);
    hooks.iter().for_each(|hook| hook.finish(&result));
    result
}
