//! This thread's pending values, in recording order. They are computed when a step runs or when there are too many.

use super::{
    engine::{Engine, FRESH_BYTES, Goal, devices_of},
    journal,
    mode::Mode,
    start::{note_heard, start_on},
    trace::Trace,
};
use crate::{
    device::Device,
    error::{Error, OrPanic, Result},
    graph::{Node, Op, Value},
    origin::Origin,
};
use rustc_hash::FxHashSet;
use std::{cell::RefCell, sync::Weak};

/// Past either budget, work is started when a loop comes round to its first pending op, so that its plans recur.
/// At four times the budget it is started at once.
const PENDING_VALUES: usize = 1 << 14;
const PINNED_BYTES: usize = 256 << 20;
/// A step also computes the held values of up to this many elements, such as a running loss.
const SMALL_VALUE: usize = 4096;
/// Views that outlive a step are copied if they keep alive this many times their size.
const VIEW_SLACK: usize = 8;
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
    /// The sequence at which the pinned bytes were last counted for new allocations.
    counted_at: u64,
    cut_at: Option<Origin>,
    /// Those that were held at the last step, and were too large for it to compute unasked.
    views: Vec<Pending>,
}

thread_local! {
    static RECORDING: RefCell<Recording> = RefCell::default();
}

/// Notes a value that the user can hold.
#[track_caller]
pub(crate) fn track(value: &Value) {
    if value.is_absent || value.pending_op().is_none_or(Op::is_fill) {
        return;
    }
    if Mode::current() == Mode::Eager {
        return run_eagerly(value).or_panic();
    }
    if let Some(values) = RECORDING.with_borrow_mut(|recording| recording.add(value)) {
        // What fails here stays pending, and fails again where there is a caller to tell.
        let _ = start_held(Goal::Values, &values);
    }
}

/// Starts all that this thread holds and has not yet started. It is never captured, which would keep its outputs' memory.
pub(crate) fn flush() -> Result<()> {
    start_held(Goal::Piece, &RECORDING.take().values)
}

/// One device's failure holds up no other.
fn start_held(goal: Goal, values: &[Pending]) -> Result<()> {
    let start = |device| start_on(Engine::of(device)?, goal, &[], &on(values, device));
    let outcomes: Vec<Result<()>> =
        devices_of(values.iter().map(|pending| pending.device)).into_iter().map(start).collect();
    outcomes.into_iter().collect()
}

/// No work is started unasked for the values from this sequence on.
pub(crate) fn forget_since(sequence: u64) {
    RECORDING.with_borrow_mut(|Recording { values, .. }| {
        values.truncate(values.iter().rposition(|value| value.sequence < sequence).map_or(0, |last| last + 1))
    });
}

fn run_eagerly(value: &Value) -> Result<()> {
    let engine = Engine::of(value.device)?;
    journal::note_effect();
    let outcome = match engine.start(Goal::Values, std::slice::from_ref(value), &[]) {
        Err(Error::OutOfMemory { .. }) => Ok(()),
        started => started.and_then(|()| engine.wait()).and_then(|()| value.check()),
    };
    outcome.inspect_err(|error| note_heard(value.device, error))
}

/// The values on this device, recorded `before` that point, that a step computes unasked.
pub(super) fn small_values(device: Device, before: u64) -> Vec<Weak<Node>> {
    RECORDING.with_borrow(|recording| {
        let chosen =
            recording.values.iter().filter(|value| value.device == device && value.small && value.sequence < before);
        chosen.filter(|value| value.node.strong_count() > 0).map(|value| value.node.clone()).collect()
    })
}

/// One that finds no memory even so keeps the error in place of its graph, which each later step would try again.
pub(super) fn start_small_values_apart(device: Device) -> Result<()> {
    let engine = Engine::of(device)?;
    for value in small_values(device, u64::MAX).iter().filter_map(Value::upgrade) {
        // Any other error comes again when the value is read.
        if let Err(error @ Error::OutOfMemory { .. }) =
            start_on(engine, Goal::Values, std::slice::from_ref(&value), &[])
        {
            // Under the device's lock, as a trace relies on the counts of the handles that this drops.
            engine.exclusively(|| value.settle(Err(error)));
        }
    }
    Ok(())
}

/// Forgets what a step has computed; after a failed one, everything, so that the next does not try it again.
pub(super) fn after_step(succeeded: bool) {
    let lasting = RECORDING.with_borrow_mut(|recording| {
        recording.retain(succeeded);
        let Recording { values, views, cut_at, .. } = recording;
        let lasting: Vec<Pending> = views.drain(..).filter(|view| view.op().is_some()).collect();
        views.extend(values.extract_if(.., |value| value.op().is_none_or(Op::is_view)).filter(|view| !view.small));
        *cut_at = cut_at.filter(|_| !values.is_empty());
        lasting
    });
    for device in devices_of(lasting.iter().map(|view| view.device)) {
        copy_out(device, &on(&lasting, device));
    }
}

/// Slices that are collected, one each step, would otherwise keep each step's whole tensor.
fn copy_out(device: Device, views: &[Weak<Node>]) {
    let bytes: usize = views.iter().filter_map(Value::upgrade).map(|view| view.bytes()).sum();
    if let Ok(engine) = Engine::of(device)
        && engine.inspect(&[], views, Trace::pinned_bytes) / VIEW_SLACK > bytes
    {
        let _ = start_on(engine, Goal::Values, &[], views);
    }
}

fn on(values: &[Pending], device: Device) -> Vec<Weak<Node>> {
    values.iter().filter(|pending| pending.device == device).map(|pending| pending.node.clone()).collect()
}

impl Pending {
    /// While it is held, and is still pending.
    fn op(&self) -> Option<Op> {
        Value::upgrade(&self.node)?.pending_op()
    }
}

impl Recording {
    /// Gives all the pending values if they must start now.
    fn add(&mut self, value: &Value) -> Option<Vec<Pending>> {
        let (device, sequence, small) = (value.device, value.sequence, value.numel() <= SMALL_VALUE);
        self.values.push(Pending { node: value.downgrade(), device, sequence, small });
        self.forgotten.pop();
        let mut is_due = self.cut_at == Some(value.origin);
        let has_allocated = FRESH_BYTES.get() >= PINNED_BYTES / 4;
        if self.values.len() >= self.next_review || has_allocated {
            self.retain(true);
            let load = (self.values.len() / PENDING_VALUES).max(self.pinned_bytes() / PINNED_BYTES);
            self.cut_at = if load >= 1 { self.top_of_loop() } else { None };
            self.counted_at = if has_allocated { sequence } else { self.counted_at };
            is_due |= load >= 4;
        }
        is_due.then(|| std::mem::take(self).values)
    }

    /// The first pending op that has come again of late. One from before the loop would be waited for in vain.
    fn top_of_loop(&self) -> Option<Origin> {
        let alive = || self.values.iter().filter_map(|pending| Value::upgrade(&pending.node));
        let recent = alive().filter(|value| value.sequence >= self.counted_at);
        let recent: FxHashSet<Origin> = recent.map(|value| value.origin).collect();
        alive().map(|value| value.origin).find(|origin| recent.contains(origin))
    }

    /// Forgets all but those that are held and still pending, and those too unless it is to `keep` them.
    fn retain(&mut self, keep: bool) {
        self.values.retain_mut(|pending| {
            let stays = keep && pending.op().is_some();
            if !stays {
                self.forgotten.push(std::mem::take(&mut pending.node));
            }
            stays
        });
        self.forgotten.truncate(PENDING_VALUES);
        self.next_review = (2 * self.values.len()).max(FIRST_REVIEW);
    }

    /// Counts only if enough was allocated to make a difference, as it walks the whole graph.
    fn pinned_bytes(&mut self) -> usize {
        if FRESH_BYTES.get() < PINNED_BYTES / 4 && self.cut_at.is_none() {
            return 0;
        }
        FRESH_BYTES.set(0);
        let pinned = |device| {
            Engine::of(device).map(|engine| engine.inspect(&[], &on(&self.values, device), Trace::pinned_bytes))
        };
        devices_of(self.values.iter().map(|pending| pending.device)).into_iter().flat_map(pinned).sum()
    }
}
