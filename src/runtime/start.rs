//! Uploads, starts and reads, and how they go on around values that have failed.

use super::{
    engine::{Engine, Goal, devices_of},
    journal,
    trace::Trace,
};
use crate::{
    device::Device,
    dtype::DType,
    error::{Error, Result},
    graph::{Computed, Node, Value},
    layout::{self, Sizes},
    memory::Storage,
};
use rustc_hash::FxHashSet;
use std::sync::Weak;

/// Copies row-major bytes to a device. If there is no room, the error comes out of whatever needs the value.
pub(crate) fn upload(bytes: &[u8], shape: &[usize], dtype: DType, range: Option<(i64, i64)>, device: Device) -> Value {
    let storage = Engine::of(device).and_then(|engine| engine.upload(bytes));
    let outcome = storage.map(|storage| Computed { storage, strides: layout::row_major(shape), range, check: None });
    Value::settled(outcome, Sizes::from_slice(shape), dtype, device)
}

/// Zeros in memory, laid out as a value that is computed and row-major. `None` for any other, or if there is no room.
pub(crate) fn zeros_beside(value: &Value, dtype: DType) -> Option<Value> {
    let strides = layout::row_major(&value.shape);
    value.computed().filter(|own| value.numel() > 0 && layout::same_strides(&value.shape, &own.strides, &strides))?;
    let (machine, bytes) = (Engine::of(value.device).ok()?.machine, value.numel() * dtype.size());
    let block = machine.pool.allocate(bytes).ok()?;
    machine.backend.clear(block.address, bytes).ok()?;
    let computed = Computed { storage: Storage::new(block), strides, range: None, check: None };
    Some(Value::settled(Ok(computed), value.shape.clone(), dtype, value.device))
}

/// Runs `body` while no plan is traced or started on the device, unless that cannot be opened.
pub(crate) fn exclusively<R>(device: Device, body: impl FnOnce() -> R) -> Option<R> {
    Engine::of(device).ok().map(|engine| engine.exclusively(body))
}

/// Computes a value, waits for it, and copies its elements out in row-major order.
pub(crate) fn read(value: &Value, into: &mut [u8]) -> Result<()> {
    reading(value, |engine| engine.read(value, into))
}

/// Uploads floats straight from the CPU's memory.
pub(crate) fn send(value: &Value, device: Device) -> Result<Value> {
    let mut sent = None;
    reading(value, |engine| {
        engine.show(value, &mut |bytes| sent = Some(upload(bytes, &value.shape, value.dtype, None, device)))
    })?;
    Ok(sent.expect("it was shown"))
}

fn reading(value: &Value, read: impl FnOnce(&Engine) -> Result<()>) -> Result<()> {
    let engine = Engine::of(value.device)?;
    journal::note_effect();
    read(engine).inspect_err(|error| {
        spread_failures(engine, std::slice::from_ref(value), &[]);
        note_heard(value.device, error);
    })
}

/// Starts these. One with a bad index holds up no other, and its error waits for a read.
pub(crate) fn realize(values: &[Value]) -> Result<()> {
    devices_of(values.iter().map(|value| value.device)).into_iter().try_for_each(|device| {
        let engine = Engine::of(device)?;
        let (mut started, mut sound) = (start_on(engine, Goal::Values, values, &[]), None);
        while started.as_ref().is_err_and(Error::is_fault) {
            let sound = sound.get_or_insert_with(|| values.to_vec());
            sound.retain(|value| !value.failure().is_some_and(Error::is_fault));
            started = start_on(engine, Goal::Values, sound, &[]);
        }
        started
    })
}

/// Starts the roots on this device, unless one has failed, and those of the candidates that have not.
pub(super) fn start_on(engine: &Engine, goal: Goal, roots: &[Value], candidates: &[Weak<Node>]) -> Result<()> {
    journal::note_effect();
    loop {
        let Err(error) = engine.start(goal, roots, candidates) else { return Ok(()) };
        // A bad index may be the last op of a candidate, and then leaves nothing to spread.
        let may_go_on = spread_failures(engine, roots, candidates) || error.is_fault();
        roots.iter().filter(|root| root.device == engine.device).try_for_each(|root| root.check())?;
        if !may_go_on {
            return Err(error);
        }
    }
}

/// Gives each of these that is made from a failed value its error, in place of a graph that could never run and would
/// only grow. Likewise the state in this thread's journal. Says whether there was any.
fn spread_failures(engine: &Engine, roots: &[Value], candidates: &[Weak<Node>]) -> bool {
    if engine.inspect(roots, candidates, Trace::check).is_ok() {
        return false;
    }
    let (changed, mut values) = journal::changes();
    values.extend_from_slice(roots);
    let doomed = engine.inspect(&values, candidates, Trace::doomed);
    let sequences: FxHashSet<u64> = doomed.iter().map(|(value, _)| value.sequence).collect();
    changed.iter().for_each(|state| state.hold_fallback(&|value| sequences.contains(&value.sequence)));
    // Under the device's lock, as a trace relies on the counts of the handles that this drops.
    engine.exclusively(|| doomed.into_iter().for_each(|(value, error)| value.settle(Err(error))));
    !sequences.is_empty()
}

/// This thread is given the error, so `synchronize` need not give it again.
pub(super) fn note_heard(device: Device, error: &Error) {
    if error.is_fault()
        && let Ok(engine) = Engine::of(device)
    {
        engine.faults.take_unheard();
    }
}
