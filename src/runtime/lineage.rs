//! What is made from what in a trace: all that it takes to tell which values an error reaches.

use crate::error::Error;
use rustc_hash::FxHashMap;

/// By places in the trace.
pub(super) struct Lineage {
    /// Each operand and its user. All the edges into a node come before those out of it.
    pub edges: Box<[(u32, u32)]>,
    /// The outputs of the trace's plan, if it has one.
    pub outputs: Box<[usize]>,
}

impl Lineage {
    /// Adds all that is made from these failed nodes.
    pub fn spread(&self, mut errors: FxHashMap<usize, Error>) -> FxHashMap<usize, Error> {
        for &(operand, user) in &self.edges {
            if let Some(error) = errors.get(&(operand as usize)).cloned() {
                errors.entry(user as usize).or_insert(error);
            }
        }
        errors
    }
}
