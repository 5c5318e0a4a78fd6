//! When work runs: tracing the pending graph, the plan cache, replay, and errors that show only at run time.

mod devices;
mod engine;
mod exchange;
mod explain;
mod faults;
mod journal;
mod mode;
mod pending;
mod profile;
mod replay;
mod trace;

pub use explain::Explanation;
pub use profile::{Profile, profile};

pub(crate) use exchange::{Peers, join};
pub(crate) use journal::{Journaled, abandon_step, begin_step, note_change, step, step_has_begun, step_with};
#[cfg(test)]
pub(crate) use mode::{Mode, with_mode};
pub(crate) use pending::track;

use crate::{
    DType, Device, Result,
    graph::{Computed, Value},
    layout::{self, Sizes},
};
use engine::Engine;

/// Copies row-major bytes to a device. If there is no room, the error comes out of whatever needs the value.
pub(crate) fn upload(bytes: &[u8], shape: &[usize], dtype: DType, range: Option<(i64, i64)>, device: Device) -> Value {
    let storage = Engine::of(device).and_then(|engine| engine.upload(bytes));
    let outcome =
        storage.map(|storage| Computed { storage, strides: layout::row_major(shape), range, checked_by: None });
    pending::note_bytes(bytes.len());
    Value::settled(outcome, Sizes::from_slice(shape), dtype, device)
}

/// Computes a value, waits for it, and copies its elements out in row-major order.
pub(crate) fn read(value: &Value, into: &mut [u8]) -> Result<()> {
    Engine::of(value.device)?.read(value, into)
}

/// Starts one plan for each device: these values, and the small held ones whose sequence is below `small_before`.
pub(crate) fn start(values: &[Value], small_before: u64) -> Result<()> {
    for device in devices_of(values.iter().map(|value| value.device)) {
        let small = if small_before > 0 { pending::small_values(device, small_before) } else { Vec::new() };
        Engine::of(device)?.start(values.iter().filter(|value| value.device == device), &small)?;
    }
    Ok(())
}

fn devices_of(all: impl Iterator<Item = Device>) -> Vec<Device> {
    let mut devices = Vec::new();
    for device in all {
        if !devices.contains(&device) {
            devices.push(device);
        }
    }
    devices
}
