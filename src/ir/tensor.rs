//! Tensor IR: each distinct computation once, with the layout that it would have in memory.

use super::op::{Combiner, MapOp, Merge, Permutation, Routine};
use crate::{
    dtype::DType,
    layout::{self, Sizes, Strides},
    origin::Origin,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(crate) type NodeId = usize;
pub(crate) type NodeIds = SmallVec<[NodeId; 3]>;

/// Lowering recurses through inlined nodes, so their depth is bounded.
pub(crate) const MAX_DEPTH: usize = 48;

#[derive(Default)]
pub(crate) struct Graph {
    /// Each follows its inputs.
    pub nodes: Vec<Node>,
    /// By call: what it writes.
    pub results: FxHashMap<NodeId, NodeIds>,
    /// By call.
    pub regions: FxHashMap<NodeId, Region>,
    pub outputs: Vec<Stored>,
}

/// Nodes that a call computes for each element of its own, and that nothing stores.
pub(crate) struct Region {
    /// The last dimension is the columns. Each result broadcasts to it.
    pub shape: Sizes,
    pub results: NodeIds,
    /// How many of the call's last inputs are there for the region. They are the stored nodes that it loads from, and
    /// all between them and the results is inlined.
    pub captures: usize,
}

/// A value of the program that outlives the plan.
pub(crate) struct Stored {
    /// Its place in the program.
    pub recorded: usize,
    /// The node whose memory holds it.
    pub node: NodeId,
    pub strides: Strides,
    pub bytes: usize,
    /// It was asked for, and is not just held.
    pub is_asked: bool,
}

pub(crate) struct Node {
    pub op: Op,
    pub inputs: NodeIds,
    pub shape: Sizes,
    pub dtype: DType,
    /// Exact if it is `strided`; otherwise only a hint at the order of dimensions.
    pub strides: Strides,
    /// The node in whose memory these elements lie if that one is stored, and the offset of the first.
    pub strided: Option<(NodeId, i64)>,
    /// The node that owns the memory that this is stored in, and the offset.
    pub alias: (NodeId, i64),
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Input(usize),
    /// A fill with one of the plan's scalar arguments.
    Scalar(usize),
    Constant(u64),
    /// Each element's row-major position.
    Iota,
    /// `(key)`: Philox's 32 bits for each row-major position.
    Random,
    /// Operands broadcast to the node's shape.
    Map(MapOp),
    View(View),
    /// `(source, index, ticket)`. A bad index is reported under the ticket.
    Gather {
        dim: u8,
    },
    /// `(base, index, source, ticket)`, written over the base, which is a copy that nothing else reads.
    Scatter {
        dim: u8,
        merge: Merge,
    },
    /// `(base, source, starts...)`, likewise.
    Assign,
    /// A choice among its few parts.
    Concat {
        dim: u8,
    },
    /// `[rows, columns]` to `[rows, 1]`, by the threads of a row.
    RowReduce(Combiner),
    /// The same, unrolled where it is used.
    SerialReduce(Combiner),
    /// `[rows, columns]` to `[chunks, columns]`, which another reduction finishes.
    SplitReduce(Combiner),
    /// Its input, stored with this node's strides.
    Copy,
    /// A copy into a part of an `InPlaceConcat`'s memory.
    Part,
    InPlaceConcat,
    /// Has no value. What it writes are its `Result`s, or strided views of them.
    Call(Routine),
    Result,
    /// What a call gives its region.
    Given,
    /// The elements that its strides pick from the memory of a result.
    Strided,
}

/// Shows its first input's elements without computing any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum View {
    Reshape,
    Expand,
    Permute(Permutation),
    /// Element `i` is the source's `start + i·step`, or zero outside it. A second input, if any, is the start.
    Slice {
        dim: u8,
        start: i64,
        step: i64,
    },
    /// Splits `dim` in two. Element `(i, j)` is the source's `i·step + j·dilation`, or zero outside it.
    Unfold {
        dim: u8,
        step: i64,
        dilation: i64,
    },
}

impl Node {
    pub fn numel(&self) -> usize {
        layout::numel(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }

    pub fn is_view(&self) -> bool {
        matches!(self.op, Op::Strided | Op::View(_))
    }

    /// A reshape that strides cannot express multiplies the size of address expressions, so it counts for more.
    pub fn depth(&self) -> usize {
        if self.op == Op::View(View::Reshape) && self.strided.is_none() { 10 } else { 1 }
    }

    pub fn memory_order(&self) -> Sizes {
        layout::memory_order(&self.shape, &self.strides)
    }

    /// Strides without gaps in this node's order of dimensions.
    pub fn dense_strides(&self) -> Strides {
        layout::dense(&self.shape, &self.memory_order())
    }
}

impl std::ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}
