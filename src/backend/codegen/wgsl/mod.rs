//! Prints a kernel as WGSL.
//!
//! Sizes that the body does not need, and where each tensor starts, are parameters, so one pipeline serves many tensors.
//! Every binding is `read_write`, since wgpu refuses a buffer that is bound both ways and temporaries share buffers.

mod body;
pub(crate) mod expression;
mod library;
pub(crate) mod memory;
mod schedule;

pub(crate) use library::link;
pub(crate) use schedule::THREADS;

use crate::ir::{
    kernel::{Domain, Kernel},
    plan::{Allocation, Item},
};
use body::Body;
use schedule::Schedule;
use std::{fmt::Write, ops::Range};

/// The buffers that a kernel may bind beside its tensors: the slots and the table of faults.
pub(crate) const OWN_BINDINGS: usize = 2;

/// What a kernel may use beyond WebGPU's baseline.
#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    /// The fewest threads that a subgroup has; one without subgroups.
    pub subgroup: usize,
    pub float_atomics: bool,
}

/// One launch of a function named `main`. Its parameters are at binding 0, and its buffers follow.
pub(crate) struct Dispatch {
    /// Before [`link`].
    pub source: String,
    /// A user's text, which follows the linked source and is compiled with bounds checks.
    pub foreign: Option<&'static str>,
    pub parameters: Vec<u32>,
    pub buffers: Vec<Buffer>,
    /// A kernel finds its number from two axes, and there may be a few more than this.
    pub groups: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Buffer {
    Storage(usize),
    /// From the plan's first slot up to this storage's.
    SlotsUpTo(usize),
    Faults,
    /// This many bytes of the back end's scratch.
    Scratch(usize),
}

/// Opens `main`, and names the workgroup's number `group` and the thread's within it `thread`.
pub(crate) fn entry_point() -> String {
    format!(
        "@compute @workgroup_size({THREADS})\nfn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: \
         vec3u, @builtin(local_invocation_index) local: u32) {{\n  let group = i32(id.y * grid.x + id.x);\n  \
         let thread = i32(local);\n"
    )
}

/// The launches for one item, or `None` if its indices do not fit 32 bits.
pub(crate) fn generate(
    kernel: &Kernel,
    item: &Item,
    allocations: &[Allocation],
    dialect: Dialect,
) -> Option<Vec<Dispatch>> {
    if super::schedule::needs_64_bits(kernel, std::slice::from_ref(item)) {
        return None;
    }
    let schedule = Schedule::new(kernel, item.extent);
    let print = |schedule, range| dispatch(Body::print(kernel, item, allocations, dialect, schedule), range);
    if kernel.domain != Domain::Flat {
        return Some(vec![print(schedule, 0..item.extent)]);
    }
    // The few elements after the last whole vector get a launch of their own.
    let vectors = item.extent / schedule.lanes;
    let rest = Some(vectors * schedule.lanes..item.extent).filter(|rest| !rest.is_empty());
    Some([print(schedule, 0..vectors)].into_iter().chain(rest.map(|rest| print(Schedule::SCALAR, rest))).collect())
}

/// Declares what the body uses. `range` is the vectors of a flat domain, or the rows of a grid.
fn dispatch(body: Body<'_>, range: Range<usize>) -> Dispatch {
    let Body { kernel, item, schedule, .. } = body;
    let (groups, chunk_rows) = match kernel.domain {
        Domain::Flat => (range.len().div_ceil(THREADS), 0),
        Domain::Rows { chunks: None, .. } => (range.len().div_ceil(schedule.height()), 0),
        Domain::Rows { chunks: Some(chunks), .. } => (chunks * body.column_tiles(), range.len().div_ceil(chunks)),
    };
    let mut source = "struct Parameters { zero: u32, groups: i32, first: i32, end: i32, chunk_rows: i32".to_owned();
    let mut parameters = vec![0, groups, range.start, range.end, chunk_rows];
    let (mut declarations, mut buffers, mut last_slot) = (String::new(), Vec::new(), None);
    for (argument, (slice, &dtype)) in item.arguments.iter().zip(&kernel.arguments).enumerate() {
        let _ = write!(source, ", start{argument}: i32");
        if let Allocation::Scalar(slot) = body.allocations[slice.buffer] {
            parameters.push(slot);
            last_slot = last_slot.max(Some((slot, slice.buffer)));
        } else {
            parameters.push(slice.offset / dtype.size());
            buffers.push(Buffer::Storage(slice.buffer));
            declarations += &memory::declare(argument, buffers.len(), dtype, body.accesses[argument]);
        }
    }
    for (at, number) in body.numbers.list().into_iter().enumerate() {
        // Four to a field, since a struct may have only so many.
        if at % 4 == 0 {
            let _ = write!(source, ", numbers{}: vec4i", at / 4);
            parameters.resize(parameters.len().next_multiple_of(4), 0);
        }
        parameters.push(number as usize);
    }
    let slots = last_slot.map(|(_, storage)| (Buffer::SlotsUpTo(storage), "slots: array<vec2u>"));
    for (buffer, variable) in slots.into_iter().chain(body.checks.then_some((Buffer::Faults, "faults: array<vec4u>"))) {
        buffers.push(buffer);
        let _ = writeln!(declarations, "@group(0) @binding({}) var<storage, read_write> {variable};", buffers.len());
    }
    let _ = write!(
        source,
        " }}\n@group(0) @binding(0) var<uniform> parameters: Parameters;\n{declarations}\
         var<workgroup> exchange_u32: array<u32, {THREADS}>;\nvar<workgroup> exchange_vec2u: array<vec2u, {THREADS}>;\n\
         {}{}}}\n",
        entry_point(),
        body.text
    );
    let parameters = parameters.into_iter().map(|number| number as u32).collect();
    Dispatch { source, foreign: None, parameters, buffers, groups }
}
