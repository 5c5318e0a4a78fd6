//! Takes a concatenation, and gives a view, a choice among its parts, or one place that each part is written to.

use super::{Legalizer, builder::Builder};
use crate::ir::{
    op::MapOp,
    tensor::{NodeId, Op},
};

/// A concatenation of this many parts or fewer can be a choice, which fuses into whatever reads it.
const INLINE_PARTS: usize = 4;
const LARGE_PART: usize = 1 << 15;
/// How many maps back a part is searched.
const DEPTH: usize = 5;

impl Legalizer<'_> {
    /// A choice computes every part for each element. So costly ones, such as the gradients of an LSTM's gates, are written
    /// in place.
    pub(super) fn concat(&mut self, dim: u8, parts: &[NodeId], shape: &[usize]) -> NodeId {
        let (graph, count, baseline) = (&mut self.graph, parts.len(), &self.choices.baseline);
        if let Some(view) = graph.adjoining(dim as usize, parts, shape) {
            return view;
        }
        let is_short =
            count <= INLINE_PARTS && baseline.as_ref().is_none_or(|first| first.unrolled.parts >> count & 1 == 1);
        // A CPU would index each part for each element, at many times the cost of copying the one that is nearly all.
        let has_margins = self.target.gpu.is_none()
            && dim as usize + 1 == shape.len()
            && parts.iter().any(|&part| {
                graph[part].numel() >= LARGE_PART && 8 * graph[part].shape[dim as usize] >= 7 * shape[dim as usize]
            });
        if !is_short || has_margins || parts.iter().all(|&part| is_costly(graph, part, DEPTH)) {
            return graph.concat_in_place(dim as usize, parts, shape);
        }
        self.unrolled.parts |= 1 << count;
        graph.compute(Op::Concat { dim }, parts, shape, graph[parts[0]].dtype)
    }
}

/// Whether its maps include an activation function.
fn is_costly(graph: &Builder, id: NodeId, depth: usize) -> bool {
    let node = &graph[id];
    let is_in = |&input: &NodeId| graph[input].numel() == node.numel() && is_costly(graph, input, depth - 1);
    match node.op {
        Op::Map(MapOp::Sigmoid | MapOp::Tanh | MapOp::Erf | MapOp::QuickErf) => true,
        Op::Map(_) => depth > 0 && node.inputs.iter().any(is_in),
        _ => false,
    }
}
