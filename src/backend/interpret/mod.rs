//! Runs loop IR on the host's memory, thread by thread, so that a GPU's schedules are tested without one.
//!
//! It refuses what a GPU might get wrong in silence: an access out of bounds or out of alignment, an index that overflows,
//! two threads that write one address with no barrier between them, and a store of anything undefined. A value is undefined
//! if it was never set, or was loaded while another thread could be writing it.

mod background;
mod crews;
mod fragments;
mod memory;
mod tensor_cores;
mod threads;

use super::{Bindings, Fault};
use crate::ir::{
    launch::{Launch, Parameter},
    loops::Loops,
};
use memory::{Memories, Region};
use std::sync::atomic::Ordering;
use threads::Workgroup;

/// Each buffer of the `bindings` is live host memory of its size in `buffer_sizes`.
pub(crate) fn run(
    loops: &Loops,
    launch: &Launch,
    bindings: &Bindings,
    buffer_sizes: &[usize],
    faults: &[Fault],
) -> Result<(), String> {
    let region = |parameter: &Parameter| match *parameter {
        Parameter::Buffer(slice) => {
            let start = bindings.buffers[slice.buffer];
            Some(Region { start, first: bindings.address(slice), end: start + buffer_sizes[slice.buffer] as u64 })
        }
        Parameter::Scratch(bytes) => {
            Some(Region { start: bindings.scratch, first: bindings.scratch, end: bindings.scratch + bytes as u64 })
        }
        Parameter::Number(_) | Parameter::Faults => None,
    };
    let regions: Vec<Option<Region>> = launch.parameters.iter().map(region).collect();
    let mut memories = Memories::new(loops);
    let attempt = |memories: &mut Memories| {
        let each = (0..launch.workgroups).map(|id| Workgroup::new(loops, launch, &regions, id, memories).run());
        each.collect::<Result<Vec<_>, String>>().map_err(|reason| format!("{reason}\n{loops}"))
    };
    let mut reports = attempt(&mut memories)?;
    // A load is known to race only once the store has been seen, and that may have come later.
    if memories.restart_if_loads_were_overwritten() {
        reports = attempt(&mut memories)?;
    }
    for (ticket, index) in reports.into_iter().flatten() {
        let fault = &faults[(ticket >> 32) as usize];
        fault.index.store(index, Ordering::Relaxed);
        fault.site.store(ticket & 0xffff_ffff, Ordering::Release);
    }
    Ok(())
}
