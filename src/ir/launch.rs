//! A plan's launches on a GPU: each one's loop IR, workgroups and parameters.

use super::{loops::Loops, plan::Slice};
use std::ops::Range;

#[derive(Default)]
pub(crate) struct Launches {
    /// Steps that do the same to other buffers share one.
    pub kernels: Vec<Loops>,
    /// By step. A call that the back end does itself has none.
    pub steps: Vec<Vec<Launch>>,
    /// In the order of their steps.
    pub rivals: Vec<Rival>,
}

/// One launch that does all that some steps of a chain do. The back end takes it where it is timed faster.
#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "only CUDA has a library to beat"))]
pub(crate) struct Rival {
    pub steps: Range<usize>,
    pub launch: Launch,
}

#[derive(Clone)]
#[cfg_attr(not(any(test, feature = "cuda", feature = "wgpu")), expect(dead_code, reason = "only a GPU launches"))]
pub(crate) struct Launch {
    /// Its place among the kernels.
    pub kernel: usize,
    pub workgroups: usize,
    pub parameters: Vec<Parameter>,
}

/// One 8-byte word that a launch is given.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(any(test, feature = "cuda", feature = "wgpu")),
    expect(dead_code, reason = "only a GPU takes every kind")
)]
pub(crate) enum Parameter {
    Number(u64),
    Buffer(Slice),
    /// So many bytes, which keep their values from one launch of a step to the next.
    Scratch(usize),
    /// The device's table of bad indices, which is always the first.
    Faults,
}

#[cfg(test)]
impl Launches {
    pub fn scratch_bytes(&self) -> usize {
        let parameters = self.steps.iter().flatten().flat_map(|launch| &launch.parameters);
        parameters.map(Parameter::scratch_bytes).max().unwrap_or(0)
    }
}

#[cfg(any(test, feature = "cuda"))]
impl Parameter {
    pub fn scratch_bytes(&self) -> usize {
        if let Parameter::Scratch(bytes) = self { *bytes } else { 0 }
    }
}
