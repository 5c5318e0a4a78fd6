//! Takes tensor IR, and gives steps of kernel IR on numbered buffers.
//!
//! | Pass | Decides |
//! |---|---|
//! | `inline` | The fusion roots: the nodes that are computed once, and not wherever they are used |
//! | `partition` | Which roots share a kernel, or are a product's epilogue |
//! | `order` | The order of the kernels and calls |
//! | `bufferize`, `lower` | Each kernel's instructions and buffers |
//! | `batch` | Which kernels share a launch |
//!
//! `legal` says what may fuse, `cost` what should, and `budget` what there is memory for.

mod batch;
mod budget;
mod bufferize;
mod cost;
mod groups;
mod inline;
mod inlined;
mod legal;
mod lower;
mod order;
mod partition;

pub(super) use budget::highest;
pub(super) use bufferize::{Buffer, Role, peak_of_temporaries};

use super::choices::Choices;
use crate::{
    ir::{plan::Step, tensor::Graph},
    target::Target,
};
use budget::Budget;

/// `released` says by input whether nothing can read it after the plan. The steps do not yet wait for each other.
pub(super) fn fuse(graph: &Graph, released: &[bool], target: &Target, choices: &Choices) -> (Vec<Step>, Vec<Buffer>) {
    let mut budget = Budget::new(graph, target);
    let roots = inline::choose_roots(graph, target, choices, &mut budget);
    let groups = partition::partition(graph, (&roots, released), target, choices, &mut budget);
    let order = order::order(&groups, &budget);
    let (steps, buffers) = bufferize::bufferize(&groups, &order, &roots.is_root, released);
    (batch::batch(steps, &buffers, target, &budget), buffers)
}
