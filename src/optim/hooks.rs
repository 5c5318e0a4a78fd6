//! Runs the parameters' [`GradientHook`]s around whatever uses their gradients.

use super::Optimizer;
use crate::{
    Param, Result, Tensor,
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

impl Prepared {
    /// Takes a number for each gradient that is here. Those of sharded ones give way to their sum over all ranks.
    #[track_caller]
    pub fn pooled(&self, mut numbers: Vec<(&Param, Tensor)>) -> Vec<Tensor> {
        let mut totals = Vec::new();
        for hook in self.0.iter().filter(|hook| hook.shards_gradients()) {
            let is_its =
                |parameter: &Param| hooks_of(std::slice::from_ref(parameter)).iter().any(|own| Arc::ptr_eq(own, hook));
            let own: Vec<Tensor> =
                numbers.extract_if(.., |(parameter, _)| is_its(parameter)).map(|own| own.1).collect();
            totals.push(hook.total(&own));
        }
        numbers.into_iter().map(|own| own.1).chain(totals).collect()
    }
}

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
    hooks.iter().fold(step(optimizer), |result, hook| hook.finish(result))
}
