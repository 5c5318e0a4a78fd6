//! The lazy graph of values: its primitives, its nodes, and the expansions of composite nodes.
//!
//! Nothing here checks the user's arguments, promotes dtypes or knows of gradients; `tensor` does that.

mod attention;
mod build;
mod node;
mod op;

pub(crate) use node::{Computed, Inputs, Node, State, Value};
pub(crate) use op::{Attention, AttentionPart, Axes, Fold, Formula, MapOp, Op, Permutation};
