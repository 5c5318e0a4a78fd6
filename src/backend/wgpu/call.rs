//! What the hand-written kernels share: how they find their operands, and how they become dispatches.

use crate::{
    backend::codegen::wgsl::{self, Buffer, Dispatch},
    ir::plan::Operand,
};

/// The buffer that holds an operand.
pub(super) fn buffer(operand: &Operand) -> Buffer {
    Buffer::Storage(operand.slice.buffer)
}

/// The operand's first element in that buffer.
pub(super) fn start(operand: &Operand) -> u32 {
    (operand.slice.offset / operand.dtype.size()) as u32
}

/// A dispatch of a hand-written kernel, whose source is these pieces.
pub(super) fn written(
    pieces: &[&str],
    parameters: &impl bytemuck::Pod,
    buffers: Vec<Buffer>,
    groups: usize,
) -> Dispatch {
    let source = format!("const THREADS = {}u;\n{}", wgsl::THREADS, pieces.join("\n"));
    let parameters = bytemuck::pod_collect_to_vec(bytemuck::bytes_of(parameters));
    Dispatch { source, foreign: None, parameters, buffers, groups }
}
