//! The parameters, buffers and counters that this thread has changed since its last step.

use crate::graph::Value;
use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

/// State that a step computes, and that a failed step puts back.
pub(crate) trait Journaled: Send + Sync {
    /// The latest value, for a step that is about to compute it.
    fn to_compute(&self) -> Option<Value>;
    /// If the latest value `is_doomed`, holds on to the one to go back to, which a failed value no longer would.
    fn hold_fallback(&self, _is_doomed: &dyn Fn(&Value) -> bool) {}
    /// Ends the change, undoing it unless it `holds`. The state then is in no journal.
    fn settle(&self, holds: bool);
}

thread_local! {
    static CHANGED: RefCell<Vec<Weak<dyn Journaled>>> = const { RefCell::new(Vec::new()) };
    /// The sequence at which the latest gradients or updates began, since the last step.
    static BEGINNING: Cell<Option<u64>> = const { Cell::new(None) };
    static EFFECTS: Cell<u64> = const { Cell::new(0) };
}

/// How often this thread has changed state, or started or read a value.
pub(crate) fn effects() -> u64 {
    EFFECTS.get()
}

pub(crate) fn note_effect() {
    EFFECTS.set(EFFECTS.get() + 1);
}

/// A number that no other thread has, or ever will.
pub(super) fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

/// Notes that this thread has recorded gradients or an update.
pub(crate) fn begin_step() {
    BEGINNING.set(Some(Value::next_sequence()));
}

pub(crate) fn step_has_begun() -> bool {
    BEGINNING.get().is_some()
}

/// No value of the latest forward pass has this sequence or a later one.
pub(super) fn end_of_forward() -> u64 {
    BEGINNING.get().unwrap_or(0)
}

/// Enters state in this thread's journal. `journal` is the state's own note of the thread that has it.
pub(crate) fn note_change<S: Journaled + 'static>(state: &Arc<S>, journal: &mut Option<usize>) {
    let thread = thread_number();
    note_effect();
    if journal.replace(thread) != Some(thread) {
        CHANGED.with_borrow_mut(|changed| {
            if changed.len() == changed.capacity() {
                changed.retain(|state| state.strong_count() > 0);
            }
            changed.push(Arc::<S>::downgrade(state));
        });
    }
}

/// The state that is in the journal, and its values.
pub(super) fn changes() -> (Vec<Arc<dyn Journaled>>, Vec<Value>) {
    let changed = CHANGED.with_borrow(|changed| {
        let mut alive = Vec::with_capacity(changed.len());
        alive.extend(changed.iter().filter_map(Weak::upgrade));
        alive
    });
    let mut values = Vec::with_capacity(changed.len());
    values.extend(changed.iter().filter_map(|state| state.to_compute()));
    (changed, values)
}

/// Empties the journal, whose [`changes`] these are.
pub(super) fn end_step(changed: &[Arc<dyn Journaled>], holds: bool) {
    CHANGED.with_borrow_mut(Vec::clear);
    changed.iter().for_each(|state| state.settle(holds));
    BEGINNING.set(None);
}
