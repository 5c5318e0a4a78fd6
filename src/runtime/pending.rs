//! This thread's pending values, in recording order. They are computed when a step runs or when there are too many.

use super::{devices_of, engine::Engine, mode::Mode};
use crate::{
    Device, Error, Result,
    error::OrPanic,
    graph::{Node, Op, Value},
    origin::Origin,
};
use std::{cell::RefCell, sync::Weak};

/// Past either budget, work is started at the next op that repeats the first pending one, so that a loop's plans recur.
/// At four times the budget it is started at once.
const PENDING_VALUES: usize = 1 << 14;
const PINNED_BYTES: usize = 256 << 20;
/// A step also computes the held values of up to this many elements, such as a running loss.
const SMALL_VALUE: usize = 4096;
const FIRST_REVIEW: usize = 512;

struct Pending {
    node: Weak<Node>,
    device: Device,
    sequence: u64,
    small: bool,
}

#[derive(Default)]
struct Recording {
    values: Vec<Pending>,
    /// Freed one at a time as nodes are made, so that the allocator's small cache of freed blocks serves them all.
    forgotten: Vec<Weak<Node>>,
    /// The length at which to forget the dead and count the rest.
    next_review: usize,
    /// Allocated since the pinned bytes were last counted.
    fresh_bytes: usize,
    cut_at: Option<Origin>,
}

thread_local! {
    static RECORDING: RefCell<Recording> = RefCell::default();
}

/// Notes a value that the user can hold.
#[track_caller]
pub(crate) fn track(value: &Value) {
    if value.pending_op().is_none_or(Op::is_fill) {
        return;
    }
    if Mode::current() == Mode::Eager {
        return run_eagerly(value).or_panic();
    }
    if let Some(values) = RECORDING.with_borrow_mut(|recording| recording.add(value)) {
        for device in devices_of(values.iter().map(|pending| pending.device)) {
            // What fails here stays pending, and fails again where there is a caller to tell.
            let _ = Engine::of(device).and_then(|engine| engine.start([].iter(), &on(&values, device)));
        }
    }
}

fn run_eagerly(value: &Value) -> Result<()> {
    let engine = Engine::of(value.device)?;
    match engine.start([value].into_iter(), &[]) {
        Err(Error::OutOfMemory { .. }) => Ok(()),
        started => started.and_then(|()| engine.backend.wait()).and_then(|()| engine.take_fault()),
    }
}

pub(super) fn note_bytes(bytes: usize) {
    RECORDING.with_borrow_mut(|recording| recording.fresh_bytes += bytes);
}

/// The values on this device, recorded `before` that point, that a step computes unasked.
pub(super) fn small_values(device: Device, before: u64) -> Vec<Weak<Node>> {
    RECORDING.with_borrow(|recording| {
        let chosen =
            recording.values.iter().filter(|value| value.device == device && value.small && value.sequence < before);
        chosen.map(|value| value.node.clone()).collect()
    })
}

/// One that finds no memory even so keeps the error in place of its graph, which each later step would try again.
pub(super) fn start_small_values_apart(device: Device) -> Result<()> {
    let engine = Engine::of(device)?;
    for value in small_values(device, u64::MAX).iter().filter_map(Value::upgrade) {
        // Any other error comes again when the value is read.
        if let Err(error @ Error::OutOfMemory { .. }) = engine.start([&value].into_iter(), &[]) {
            // Under the device's lock, as a trace relies on the counts of the handles that this drops.
            engine.inspect(&[], &[], |_| value.settle(Err(error)))?;
        }
    }
    Ok(())
}

/// Forgets what a step has computed; after a failed one, everything, so that the next does not try it again.
pub(super) fn after_step(succeeded: bool) {
    RECORDING.with_borrow_mut(|recording| {
        recording.retain(|op| succeeded && !op.is_view());
        recording.cut_at = recording.cut_at.filter(|_| !recording.values.is_empty());
    });
}

fn on(values: &[Pending], device: Device) -> Vec<Weak<Node>> {
    values.iter().filter(|pending| pending.device == device).map(|pending| pending.node.clone()).collect()
}

impl Recording {
    /// Gives all the pending values if they must start now.
    fn add(&mut self, value: &Value) -> Option<Vec<Pending>> {
        let (device, sequence, small) = (value.device, value.sequence, value.numel() <= SMALL_VALUE);
        self.values.push(Pending { node: value.downgrade(), device, sequence, small });
        self.forgotten.pop();
        let mut is_due = self.cut_at == Some(value.origin);
        if self.values.len() >= self.next_review || self.fresh_bytes >= PINNED_BYTES / 4 {
            self.retain(|_| true);
            let load = (self.values.len() / PENDING_VALUES).max(self.pinned_bytes() / PINNED_BYTES);
            let first = self.values.iter().find_map(|pending| Value::upgrade(&pending.node));
            self.cut_at = first.filter(|_| load >= 1).map(|first| first.origin);
            is_due |= load >= 4;
        }
        is_due.then(|| std::mem::take(self).values)
    }

    fn retain(&mut self, keep: impl Fn(Op) -> bool) {
        let stays = |node: &Weak<Node>| Value::upgrade(node).and_then(|value| value.pending_op()).is_some_and(&keep);
        self.forgotten.extend(self.values.extract_if(.., |pending| !stays(&pending.node)).map(|pending| pending.node));
        self.forgotten.truncate(PENDING_VALUES);
        self.next_review = (2 * self.values.len()).max(FIRST_REVIEW);
    }

    /// Counts only if enough was allocated to make a difference, as it walks the whole graph.
    fn pinned_bytes(&mut self) -> usize {
        if self.fresh_bytes < PINNED_BYTES / 4 && self.cut_at.is_none() {
            return 0;
        }
        self.fresh_bytes = 0;
        let pinned = |device| Engine::of(device)?.inspect(&[], &on(&self.values, device), |trace| trace.pinned_bytes());
        devices_of(self.values.iter().map(|pending| pending.device)).into_iter().flat_map(pinned).sum()
    }
}
