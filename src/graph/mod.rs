//! The lazy graph of values: its primitives, its nodes, and the expansions of composite nodes.
//!
//! Nothing here checks the user's arguments, promotes dtypes or knows of gradients; `tensor` does that.

mod attention;
mod batch;
mod body;
mod build;
mod convolution;
mod formula;
mod fourier;
mod fp8;
mod grouped;
mod node;
mod op;
mod packed;
mod program;
mod recipe;
mod remote;
mod rows;
mod window;

pub(crate) use attention::Extras;
pub(crate) use batch::Batcher;
pub(crate) use body::{Ends, Lifted};
pub(crate) use formula::{MOST_STEPS, Unliftable};
pub(crate) use fp8::SCALED_MATMUL;
pub(crate) use node::{Computed, Inputs, Node, Remote, Value, Verdict};
pub(crate) use op::{Attention, Body, Formula, Interned, Op};
pub(crate) use program::{Program, Recorded, Source};
pub(crate) use recipe::Recipe;
pub(crate) use remote::{fetch_together, is_fetching_together};

use std::hash::{Hash, Hasher};

/// A composition of primitives. Each is a `static`, and its address is its identity.
#[derive(Debug)]
pub(crate) struct Composite {
    pub name: &'static str,
    pub expand: fn(&[Value]) -> Value,
}

impl PartialEq for Composite {
    fn eq(&self, other: &Composite) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Composite {}

impl Hash for Composite {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}
