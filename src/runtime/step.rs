//! A step: all that this thread has changed, as one plan for each device, or else not at all.

use super::{
    engine::{Engine, Goal, devices_of},
    journal::{self, Journaled},
    pending,
    start::{note_heard, start_on},
};
use crate::{
    device::Device,
    error::{Error, Result},
    graph::Value,
};
use std::sync::Arc;

/// Starts one plan for each device: these values, and the small held ones whose sequence is below `small_before`.
/// It is an error if one of the first is known to have failed.
pub(crate) fn start(values: &[Value], small_before: u64) -> Result<()> {
    start_all(Goal::Values, &devices_of(values.iter().map(|value| value.device)), values, small_before)?;
    values.iter().try_for_each(|value| value.check())
}

/// Starts some gradients, with the small values of their forward pass, and leaves the rest of the backward pass pending.
pub(crate) fn start_gradients(values: &[Value]) -> Result<()> {
    start(values, journal::end_of_forward()).inspect_err(abandon_step)
}

fn start_all(goal: Goal, devices: &[Device], values: &[Value], small_before: u64) -> Result<()> {
    devices.iter().try_for_each(|&device| {
        let small = if small_before > 0 { pending::small_values(device, small_before) } else { Vec::new() };
        start_on(Engine::of(device)?, goal, values, &small)
    })
}

/// Starts all that was changed, and the small values that are held, as one plan for each device.
pub(crate) fn step() -> Result<()> {
    step_with(&[])
}

/// A step that also computes these.
pub(crate) fn step_with(more: &[Value]) -> Result<()> {
    let (changed, mut roots) = journal::changes();
    roots.extend_from_slice(more);
    let devices = devices_of(roots.iter().map(|root| root.device));
    let started = start_all(Goal::Step, &devices, &roots, u64::MAX).or_else(|error| {
        let Error::OutOfMemory { .. } = error else { return Err(error) };
        // The cause may be a small value, such as a running loss that took in a batch whose own step failed.
        start_all(Goal::Step, &devices, &roots, 0)?;
        devices.iter().try_for_each(|&device| pending::start_small_values_apart(device))
    });
    end_step(&changed, started.is_ok());
    // The state may have inherited a bad index from a step that has only now finished.
    let outcome = started.and_then(|()| roots.iter().try_for_each(|root| root.check()));
    outcome.inspect_err(|error| devices.iter().for_each(|&device| note_heard(device, error)))
}

/// After a read that failed. What the forward pass set, such as running statistics, would need as much memory again, or
/// pass the bad index on to the next step.
pub(crate) fn abandon_step(error: &Error) {
    let (changed, values) = journal::changes();
    match error {
        Error::OutOfMemory { .. } => end_step(&changed, values.iter().all(|value| value.computed().is_some())),
        _ if values.iter().any(|value| value.check().is_err()) => end_step(&changed, false),
        _ => {}
    }
}

/// Undoes what this thread has changed since its last step, if any new value is such. Says whether it did.
pub(crate) fn undo_changes_if(is_such: impl FnMut(&Value) -> bool) -> bool {
    let (changed, values) = journal::changes();
    let undoes = values.iter().any(is_such);
    if undoes {
        end_step(&changed, false);
    }
    undoes
}

fn end_step(changed: &[Arc<dyn Journaled>], holds: bool) {
    journal::end_step(changed, holds);
    pending::after_step(holds);
}
