//! Takes what a node's inputs bring to a kernel that inlines them, and gives what the node brings.

use crate::ir::{
    op::MapOp,
    tensor::{Graph, NodeId, Op, View},
};
use smallvec::{SmallVec, smallvec};

pub(super) const PHILOX_OPS: usize = 16;
/// A function that reduces its argument in software.
const SLOW_OPS: usize = 32;

/// A node with all that is inlined in it.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Inlined {
    pub ops: usize,
    pub depth: usize,
    /// The roots and scalar arguments that it loads, in order.
    pub reads: SmallVec<[NodeId; 4]>,
    /// The row reductions whose kernels compute some of the reads.
    pub reductions: SmallVec<[NodeId; 2]>,
    /// An inlined node that is read through overlapping windows, and so is smaller than what is made of it.
    pub unfolded: Option<NodeId>,
}

/// How a node is used, through any views.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub users: usize,
    /// Some user reads an element more than once.
    pub repeated: bool,
    /// Some user takes all of it, and not a slice.
    pub whole: bool,
    /// The most elements that any map of which it may become a part has.
    pub points: usize,
}

impl Inlined {
    /// `known` has the earlier nodes.
    pub fn of(graph: &Graph, id: NodeId, known: &[Inlined], is_root: &[bool]) -> Inlined {
        let node = &graph[id];
        let mut own = Inlined::default();
        for input in node.inputs.iter().map(|&input| &known[input]) {
            own.ops += input.ops;
            own.depth = own.depth.max(input.depth);
            own.reads.extend_from_slice(&input.reads);
            own.reductions.extend_from_slice(&input.reductions);
            own.unfolded = own.unfolded.or(input.unfolded);
        }
        own.depth += node.depth();
        match node.op {
            Op::Scalar(_) => own.reads.push(id),
            Op::Constant(_) => {}
            Op::Map(MapOp::Sin | MapOp::Cos | MapOp::Tan | MapOp::Pow | MapOp::Atan2) => own.ops += SLOW_OPS,
            Op::Random => own.ops += PHILOX_OPS,
            Op::View(View::Unfold { .. }) => {
                let source = beneath_views(graph, id);
                let is_inlined = !is_root[source] && graph[source].strided.is_some();
                own.unfolded = own.unfolded.or((is_inlined && graph[source].numel() < node.numel()).then_some(source));
            }
            Op::SerialReduce(_) => own.ops = (own.ops + 1) * graph[node.inputs[0]].shape[1],
            _ => own.ops += usize::from(!node.is_view()),
        }
        own.reads.sort_unstable();
        own.reads.dedup();
        own.reductions.sort_unstable();
        own.reductions.dedup();
        own
    }

    /// What is left of it for its users once the node is a root.
    pub fn into_load(self, graph: &Graph, id: NodeId) -> Inlined {
        let own = matches!(graph[id].op, Op::RowReduce(_)).then_some(id);
        let shared = self.reductions.into_iter().find(|&other| graph[other].numel() == graph[id].numel());
        Inlined { ops: 1, reads: smallvec![id], reductions: own.or(shared).into_iter().collect(), ..Inlined::default() }
    }

    pub fn tensors(&self, graph: &Graph) -> usize {
        self.reads.iter().filter(|&&id| !matches!(graph[id].op, Op::Scalar(_))).count()
    }
}

pub(super) fn beneath_views(graph: &Graph, mut id: NodeId) -> NodeId {
    while graph[id].is_view() {
        id = graph[id].inputs[0];
    }
    id
}

/// Whether it is computed, and could have memory of its own.
pub(super) fn can_be_stored(graph: &Graph, id: NodeId) -> bool {
    graph[id].strided == Some((id, 0))
}
