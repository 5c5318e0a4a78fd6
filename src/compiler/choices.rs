//! What the runtime has learnt, or was told, that a plan depends on.

use crate::ir::plan::{Refusal, Unrolled};
use rustc_hash::FxHashSet;
use std::sync::Arc;

#[derive(Clone, Default)]
pub(crate) struct Choices {
    /// Each primitive is a kernel of its own.
    pub eager: bool,
    /// Set if the program's sizes are known to vary.
    pub baseline: Option<Arc<Baseline>>,
    /// These calls are decomposed.
    pub refusals: Vec<Refusal>,
}

/// What a program's first sizes compiled. Whatever differs from it at other sizes is taken to vary.
#[derive(Default)]
pub(crate) struct Baseline {
    /// The hash of each kernel.
    pub kernels: FxHashSet<u64>,
    /// The hash of each kernel's lines together with the length of its rows.
    pub rows: FxHashSet<u64>,
    /// Any other count may vary, and would be a kernel for each.
    pub unrolled: Unrolled,
}
