//! Takes a routine and its operands, and gives an extern call, with any copies that put them in a layout that it can read.

use super::{Legalizer, builder::Builder};
use crate::{
    dtype::DType,
    graph::Value,
    ir::{
        op::Routine,
        plan::Signature,
        tensor::{Node, NodeId, NodeIds, Op},
    },
    layout::{self, Sizes, Strides},
};

impl Legalizer<'_> {
    /// The node itself if it is a strided view that `fits` accepts; else a row-major copy.
    pub(super) fn readable(&mut self, id: NodeId, fits: impl Fn(&Node) -> bool) -> NodeId {
        let node = &self.graph[id];
        if node.strided.is_some() && fits(node) { id } else { self.graph.copy(id, layout::row_major(&node.shape)) }
    }

    /// Whether the library has turned this call down. Its operands are then left unread.
    pub(super) fn is_refused(&mut self, routine: Routine, operands: &[NodeId]) -> bool {
        let signature = || {
            let operands = operands.iter().map(|&id| (self.graph[id].dtype.in_kernels(), self.graph[id].shape.clone()));
            Signature { routine, operands: operands.collect() }
        };
        let refusal = self.choices.refusals.iter().find(|refusal| refusal.call == signature());
        self.refusals.extend(refusal.filter(|&refusal| !self.refusals.contains(refusal)).cloned());
        refusal.is_some()
    }

    /// Adds a call, and gives its results.
    pub(super) fn call(
        &mut self,
        routine: Routine,
        operands: &[NodeId],
        results: &[(Sizes, DType, Strides)],
    ) -> NodeIds {
        self.graph.call(routine, operands, (&results[0].0, results[0].1), |graph: &mut Builder, call| {
            let result = |(shape, dtype, strides): &(Sizes, _, Strides)| {
                graph.push(Op::Result, &[call], shape, *dtype, strides.clone())
            };
            results.iter().map(result).collect()
        })
    }
}

pub(super) fn is_aligned(node: &Node) -> bool {
    node.strided.is_some_and(|(_, offset)| offset * node.dtype.size() as i64 % 16 == 0)
}

pub(super) fn is_aligned_row_major(node: &Node) -> bool {
    is_aligned(node) && layout::same_strides(&node.shape, &node.strides, &layout::row_major(&node.shape))
}

/// The corner of this shape, with zeros where it passes the source.
pub(super) fn cut(source: &Value, shape: &[usize]) -> Value {
    shape.iter().enumerate().fold(source.clone(), |value, (dim, &size)| value.slice(dim, 0, 1, size))
}
