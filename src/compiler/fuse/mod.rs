//! From tensor IR to steps of kernel IR on numbered buffers.

mod batch;
mod bufferize;
mod inline;
mod lower;
mod partition;

pub(super) use bufferize::{Buffer, Role};

use super::choices::Choices;
use crate::{
    ir::{plan::Step, tensor::Graph},
    target::Target,
};

/// `released` says by input whether nothing can read it after the plan.
pub(super) fn fuse(graph: &Graph, released: &[bool], target: &Target, choices: &Choices) -> (Vec<Step>, Vec<Buffer>) {
    let (is_root, alone) = inline::choose(graph, target, choices);
    let groups = partition::partition(graph, &is_root, &alone, target, choices);
    let (steps, buffers) = bufferize::bufferize(graph, &is_root, &groups, released);
    (batch::batch(steps, &buffers, target), buffers)
}
