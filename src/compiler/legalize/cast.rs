//! Takes a cast to halves, and gives a node that has those values without one, if there is such.

use super::Legalizer;
use crate::{
    dtype::DType,
    ir::{
        op::MapOp,
        tensor::{NodeId, NodeIds, Op, View},
    },
};

/// How many views and gathers are looked through.
const SEARCHED_NODES: usize = 8;
const CAST: Op = Op::Map(MapOp::Cast);

impl Legalizer<'_> {
    pub(super) fn cast(&mut self, source: NodeId, shape: &[usize], dtype: DType) -> NodeId {
        if !dtype.is_half() || self.graph[source].dtype != DType::F32 {
            return self.graph.compute(CAST, &[source], shape, dtype);
        }
        self.in_halves(source, dtype, SEARCHED_NODES).unwrap_or_else(|| {
            let (cast, node) = (self.graph.compute(CAST, &[source], shape, dtype), &self.graph[source]);
            let is_reshaped = node.op == Op::View(View::Reshape) && node.strided.is_some();
            self.rounded.insert((if is_reshaped { node.inputs[0] } else { source }, dtype), cast);
            cast
        })
    }

    /// It may have been widened from them, or only move the elements of something that is rounded in any case.
    fn in_halves(&mut self, id: NodeId, dtype: DType, depth: usize) -> Option<NodeId> {
        let node = &self.graph[id];
        let (op, mut inputs, shape) = (node.op, NodeIds::from_slice(&node.inputs), node.shape.clone());
        match (op, self.rounded.get(&(id, dtype))) {
            (_, Some(&rounded)) => return Some(self.graph.reshape(rounded, &shape)),
            (CAST, _) if self.graph[inputs[0]].dtype == dtype => return Some(inputs[0]),
            (Op::View(View::Reshape | View::Expand) | Op::Gather { .. }, _) => {}
            _ => return None,
        }
        inputs[0] = self.in_halves(inputs[0], dtype, depth.checked_sub(1)?)?;
        Some(match op {
            Op::View(View::Reshape) => self.graph.reshape(inputs[0], &shape),
            Op::View(view) => self.graph.view(view, &inputs, &shape),
            _ => self.graph.compute(op, &inputs, &shape, dtype),
        })
    }
}
