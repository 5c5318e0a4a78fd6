//! The layouts that attention's calls read and write on a GPU.

use crate::{
    compiler::legalize::{builder::Builder, calls::is_aligned},
    dtype::DType,
    ir::tensor::{Node, NodeId, NodeIds, Op},
    layout::{self, Sizes, Strides},
};

/// Features are moved this many at a time.
pub(super) const LINE: usize = 8;

pub(super) fn is_heads(node: &Node) -> bool {
    let outer_fits =
        |dim: usize| node.shape[dim] == 1 || (node.strides[dim] > 0 && node.strides[dim] % LINE as i64 == 0);
    is_aligned(node) && node.strides[3] == 1 && (0..3).all(outer_fits)
}

/// Strides in this node's order of dimensions, so that merging the heads again is free, but with the features innermost.
pub(super) fn strides_like(node: &Node, shape: &[usize]) -> Strides {
    let order: Sizes = node.memory_order().into_iter().filter(|&dim| dim != 3).chain([3]).collect();
    layout::dense(shape, &order)
}

/// Adds the gradients of `q`, `k` and `v` to a call. If those are cut from one projection, these lie side by side for each
/// token too, so that concatenating them is free.
pub(super) fn gradients(
    graph: &mut Builder,
    call: NodeId,
    of: [NodeId; 3],
    shapes: [Sizes; 3],
    dtype: DType,
) -> NodeIds {
    let bases = of.map(|id| graph[id].strided.map(|(base, _)| base));
    if bases.iter().any(|base| *base != bases[0]) || shapes.iter().any(|shape| shape[2..] != shapes[0][2..]) {
        let each = of.iter().zip(&shapes);
        return each
            .map(|(&id, shape)| graph.push(Op::Result, &[call], shape, dtype, strides_like(&graph[id], shape)))
            .collect();
    }
    let shape = layout::resized(&shapes[0], 1, shapes.iter().map(|shape| shape[1]).sum());
    let strides = layout::dense(&shape, &[0, 2, 1, 3]);
    let (packed, mut offset) = (graph.push(Op::Result, &[call], &shape, dtype, strides.clone()), 0);
    let part = |shape: Sizes| {
        let start = offset;
        offset += shape[1] as i64 * strides[1];
        graph.strided_view(packed, start, &shape, strides.clone())
    };
    shapes.map(part).into()
}
