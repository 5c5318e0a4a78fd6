//! The parameters, buffers and counters that this thread has changed since its last step.

use super::{devices_of, engine::Engine, faults, pending, start};
use crate::{Error, Result, graph::Value};
use std::{
    cell::{Cell, RefCell},
    sync::{Arc, Weak},
};

/// State that a step computes, and that a failed step puts back.
pub(crate) trait Journaled: Send + Sync {
    /// The latest value, for a step that is about to compute it.
    fn to_compute(&self) -> Option<Value>;
    /// Ends the change, undoing it unless it `holds`. The state then is in no journal.
    fn settle(&self, holds: bool);
}

thread_local! {
    static CHANGED: RefCell<Vec<Weak<dyn Journaled>>> = const { RefCell::new(Vec::new()) };
    static HAS_BEGUN: Cell<bool> = const { Cell::new(false) };
}

/// Notes that this thread has recorded gradients or an update.
pub(crate) fn begin_step() {
    HAS_BEGUN.set(true);
}

pub(crate) fn step_has_begun() -> bool {
    HAS_BEGUN.get()
}

/// Enters state in this thread's journal. `journal` is the state's own note of the thread that has it.
pub(crate) fn note_change<S: Journaled + 'static>(state: &Arc<S>, journal: &mut Option<usize>) {
    let thread = faults::thread_number();
    if journal.replace(thread) != Some(thread) {
        CHANGED.with_borrow_mut(|changed| {
            if changed.len() == changed.capacity() {
                changed.retain(|state| state.strong_count() > 0);
            }
            changed.push(Arc::<S>::downgrade(state));
        });
    }
}

/// Starts all that was changed, and the small values that are held, as one plan for each device.
pub(crate) fn step() -> Result<()> {
    step_with(&[])
}

/// A step that also computes these.
pub(crate) fn step_with(more: &[Value]) -> Result<()> {
    let (changed, mut roots) = changes();
    roots.extend_from_slice(more);
    let devices = devices_of(roots.iter().map(|root| root.device));
    let started = start(&roots, u64::MAX).or_else(|error| {
        let Error::OutOfMemory { .. } = error else { return Err(error) };
        // The cause may be a small value, such as a running loss that took in a batch whose own step failed.
        start(&roots, 0)?;
        devices.iter().try_for_each(|&device| pending::start_small_values_apart(device))
    });
    end_step(&changed, started.is_ok());
    started.and_then(|()| devices.into_iter().try_for_each(|device| Engine::of(device)?.take_fault()))
}

/// After a read that found no memory. What the forward pass set, such as running statistics, would need as much again.
pub(crate) fn abandon_step(error: &Error) {
    if let Error::OutOfMemory { .. } = error {
        let (changed, values) = changes();
        end_step(&changed, values.iter().all(|value| value.computed().is_some()));
    }
}

/// Empties the journal, and gives the state that was in it and its values.
fn changes() -> (Vec<Arc<dyn Journaled>>, Vec<Value>) {
    let changed: Vec<Arc<dyn Journaled>> = CHANGED.take().iter().filter_map(Weak::upgrade).collect();
    let values = changed.iter().filter_map(|state| state.to_compute()).collect();
    (changed, values)
}

fn end_step(changed: &[Arc<dyn Journaled>], holds: bool) {
    changed.iter().for_each(|state| state.settle(holds));
    pending::after_step(holds);
    HAS_BEGUN.set(false);
}
