//! The lazy graph of values: its primitives, its nodes, and the expansions of composite nodes.
//!
//! Nothing here checks the user's arguments, promotes dtypes or knows of gradients; `tensor` does that.

mod attention;
mod build;
mod convolution;
mod node;
mod op;
mod program;
mod recipe;
mod rows;
mod window;

pub(crate) use crate::ir::op::{
    Attention, AttentionPart, Axes, Convolution, ConvolutionPart, Fold, MapOp, Permutation, Window,
};
pub(crate) use node::{Computed, Inputs, Node, Value, Verdict};
pub(crate) use op::{Formula, Op};
pub(crate) use program::{Program, Recorded, Source};
pub(crate) use recipe::Recipe;
