//! The lazy graph of values: its primitives, its nodes, and the expansions of composite nodes.
//!
//! Nothing here checks the user's arguments, promotes dtypes or knows of gradients; `tensor` does that.

mod attention;
mod build;
mod convolution;
mod node;
mod op;
mod recipe;
mod rows;
mod window;

pub(crate) use node::{Computed, Inputs, Node, Value, Verdict};
pub(crate) use op::{
    Attention, AttentionPart, Axes, Convolution, ConvolutionPart, Fold, Formula, MapOp, Op, Permutation,
};
pub(crate) use recipe::Recipe;
pub(crate) use window::Window;
