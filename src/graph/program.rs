//! The compiler's input: a flat copy of the pending graph, free of handles and of run-time numbers.

use super::op::Op;
use crate::{
    dtype::DType,
    layout::{self, Sizes, Strides},
    origin::Origin,
};
use smallvec::SmallVec;

/// Nodes in an order where each follows its inputs.
pub(crate) struct Program {
    pub nodes: Vec<Recorded>,
}

#[derive(Clone)]
pub(crate) struct Recorded {
    pub source: Source,
    pub inputs: SmallVec<[usize; 3]>,
    pub shape: Sizes,
    pub dtype: DType,
    pub origin: Origin,
    /// Something outside the program has a handle on it.
    pub held: bool,
    /// It was asked for, or is a small value that a step computes unasked.
    pub root: bool,
    pub asked: bool,
    /// It is held, and an earlier plan left it pending.
    pub passed_over: bool,
}

#[derive(Clone)]
pub(crate) enum Source {
    Input {
        index: usize,
        strides: Strides,
    },
    /// Its scalar argument is a `Scalar`'s bits, a `Slice`'s start if that varies, or where a bad index is reported.
    Op {
        op: Op,
        scalar: Option<usize>,
    },
}

impl Program {
    /// By node: whether it is among the wanted ones, or one of those is made from it.
    pub fn needed_by(&self, wanted: &[bool]) -> Vec<bool> {
        let mut needed = wanted.to_vec();
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if needed[id] {
                node.inputs.iter().for_each(|&input| needed[input] = true);
            }
        }
        needed
    }
}

impl Recorded {
    pub fn numel(&self) -> usize {
        layout::numel(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }

    pub fn op(&self) -> Option<Op> {
        match self.source {
            Source::Input { .. } => None,
            Source::Op { op, .. } => Some(op),
        }
    }
}
