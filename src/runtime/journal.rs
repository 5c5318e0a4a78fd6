//! The parameters, buffers and counters that this thread has changed since its last step.

use super::{devices_of, engine::Engine, faults, pending, start};
use crate::{Result, graph::Value};
use std::{
    cell::RefCell,
    sync::{Arc, Weak},
};

/// State that a step computes, and that a failed step puts back.
pub(crate) trait Journaled: Send + Sync {
    fn current(&self) -> Option<Value>;
    /// Ends the change, undoing it unless it `holds`. The state then is in no journal.
    fn settle(&self, holds: bool);
}

thread_local! {
    static CHANGED: RefCell<Vec<Weak<dyn Journaled>>> = const { RefCell::new(Vec::new()) };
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
    let changed: Vec<Arc<dyn Journaled>> = CHANGED.take().iter().filter_map(Weak::upgrade).collect();
    let roots: Vec<Value> = changed.iter().filter_map(|state| state.current()).chain(more.iter().cloned()).collect();
    let started = start(&roots, u64::MAX);
    changed.iter().for_each(|state| state.settle(started.is_ok()));
    pending::after_step(started.is_ok());
    let devices = devices_of(roots.iter().map(|root| root.device));
    started.and_then(|()| devices.into_iter().try_for_each(|device| Engine::of(device)?.take_fault()))
}
