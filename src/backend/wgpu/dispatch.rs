//! One launch of a WGSL kernel, generated or hand-written.
//!
//! Sizes that the body does not need, and where each tensor starts, are parameters, so one pipeline serves many tensors.
//! Every binding is `read_write`, since wgpu refuses a buffer that is bound both ways and temporaries share buffers.

use crate::ir::plan::Operand;
use std::sync::Arc;

/// The threads of a workgroup: the most that every adapter allows.
pub(super) const THREADS: usize = 256;
/// What a kernel may bind beside its tensors: the scalar arguments and the table of faults.
pub(super) const OWN_BINDINGS: usize = 2;

/// Of a function named `main`. Its parameters are at binding 0, and the other bindings follow.
pub(crate) struct Dispatch {
    /// Without the functions of the library.
    pub source: Arc<str>,
    /// A user's text, which follows the linked source and is compiled with bounds checks.
    pub foreign: Option<&'static str>,
    pub parameters: Vec<u32>,
    pub bindings: Vec<Binding>,
    /// A kernel finds its number from two axes, and there may be a few more than this.
    pub groups: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Binding {
    Buffer(usize),
    /// From the plan's first scalar argument up to this buffer's.
    ScalarsUpTo(usize),
    Faults,
    /// This many bytes of the back end's scratch.
    Scratch(usize),
}

/// Opens `main`, and names the workgroup's number `group` and the thread's within it `thread`.
pub(super) fn entry_point(threads: usize) -> String {
    format!(
        "@compute @workgroup_size({threads})\nfn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: \
         vec3u, @builtin(local_invocation_index) local: u32) {{\n  let group = i32(id.y * grid.x + id.x);\n  \
         let thread = i32(local);\n"
    )
}

/// The buffer that holds an operand.
pub(super) fn buffer(operand: &Operand) -> Binding {
    Binding::Buffer(operand.slice.buffer)
}

/// The operand's first element in that buffer.
pub(super) fn start(operand: &Operand) -> u32 {
    (operand.slice.offset / operand.dtype.size()) as u32
}

/// A dispatch of a hand-written kernel, whose source is these pieces.
pub(super) fn written(
    pieces: &[&str],
    parameters: &impl bytemuck::Pod,
    bindings: Vec<Binding>,
    groups: usize,
) -> Dispatch {
    let source = format!("const THREADS = {THREADS}u;\n{}", pieces.join("\n")).into();
    let parameters = bytemuck::pod_collect_to_vec(bytemuck::bytes_of(parameters));
    Dispatch { source, foreign: None, parameters, bindings, groups }
}
