//! The closed set of primitives.

use super::Composite;
use crate::{
    dtype::DType,
    ir::op::{AttentionPart, Axes, Combiner, Convolution, ConvolutionPart, Grouping, MapOp, Merge, Permutation},
    ir::packing::Packing,
    ir::solver::{Fourier, Solver},
    layout::Sizes,
};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::{
    hash::{Hash, Hasher},
    ops::Deref,
};

/// What a pending node computes. The node's own shape and dtype complete the description.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// A fill whose bits are compiled into kernels.
    Constant(u64),
    /// A fill whose bits reach kernels at run time, so that changing them builds no plan.
    Scalar(u64),
    /// Each element's row-major position.
    Iota,
    /// `(key)`: Philox's 32 bits for each row-major position.
    Random,
    /// Stands for a node of tensor IR while a composite is expanded.
    Placeholder(usize),
    /// Operands broadcast to the node's shape.
    Map(MapOp),

    Reshape,
    Expand,
    Permute(Permutation),
    /// Element `i` is the source's `start + i·step`, or zero where that is outside the source.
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
    /// A copy in row-major order.
    Contiguous,

    /// Reduced dimensions stay, with size one.
    Reduce {
        combiner: Combiner,
        axes: Axes,
    },
    /// `(source, index)`: the index has the node's shape, and replaces the coordinate along `dim`.
    Gather {
        dim: u8,
    },
    /// `(base, index, source)`: the index has the source's shape.
    Scatter {
        dim: u8,
        merge: Merge,
    },
    /// `(base, source, starts...)`: one start for each dimension in which the source is smaller.
    Assign,
    Concat {
        dim: u8,
    },

    /// `(a, b, bias?)`: matrices, or batches of them. Halves may give `f32`.
    Matmul {
        tf32: bool,
    },
    GroupedMatmul(Grouping),
    /// `(words, order?)`: a quantised matrix's elements. The order has the column that lies at each place.
    Unpack(Packing),
    /// `(a, words)`, as [the routine](crate::ir::op::Routine::PackedMatmul) takes them.
    PackedMatmul {
        packing: Packing,
        is_backward: bool,
    },
    Attention(Attention, AttentionPart),
    Convolution(Convolution, ConvolutionPart),
    /// The running sums or products along each row of a matrix.
    Scan(Combiner),
    /// The positions that sort each row of a matrix, stably: as many of the first as the result has columns.
    Argsort {
        descending: bool,
    },
    /// The position in each row that that would put at this rank.
    Select {
        rank: usize,
    },
    /// All its results for each matrix, side by side in one row.
    Solver(Solver),
    Fourier(Fourier),
    /// `(first states..., inputs..., captures...)`: one of a loop's results, which are as its body's.
    Loop {
        body: Interned<Body>,
        result: u32,
    },
    /// A user's kernel, by its source for the node's device. Operands are row-major.
    Custom(&'static str),
    /// One node in place of many, expanded only when the plan cache misses.
    Composite(&'static Composite),
}

/// The settings of an attention, which say which extra operands it has.
///
/// Its operands are `q` of `[batch, heads, queries, features]`, then `k` and `v`, each of whose heads serves a run of
/// `q`'s, and then the extras.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    /// The bits of an `f64`, unless the scale is an operand.
    pub(super) scale: u64,
    pub(super) change: Option<Interned<Formula>>,
    pub(super) causal: bool,
    pub(super) tf32: bool,
    /// A bit for each of the other extras, in their order.
    pub(super) present: u8,
}

/// Maps of one variable and some operands, all of which broadcast.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Formula {
    pub(super) steps: Vec<Step>,
    /// Their steps.
    pub(super) results: Vec<usize>,
    pub(super) operands: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub term: Term,
    pub dtype: DType,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Term {
    Variable,
    Operand(usize),
    Constant(u64),
    /// Of earlier steps.
    Map(MapOp, Box<[usize]>),
}

/// One step of a loop over time. Its places are the states, the inputs' slices, its steps, and then what it captures.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Body {
    pub states: usize,
    pub slices: usize,
    pub steps: Vec<BodyStep>,
    /// The places of the next states, and then of what is stacked over time.
    pub results: Vec<usize>,
    pub is_reversed: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct BodyStep {
    pub op: Op,
    pub inputs: Box<[usize]>,
    pub shape: Sizes,
    pub dtype: DType,
}

impl Formula {
    pub(super) fn interned(self) -> Interned<Formula> {
        static KEPT: Kept<Formula> = Mutex::new(FxHashSet::with_hasher(FxBuildHasher));
        Interned::new(self, &KEPT)
    }
}

impl Body {
    pub(super) fn interned(self) -> Interned<Body> {
        static KEPT: Kept<Body> = Mutex::new(FxHashSet::with_hasher(FxBuildHasher));
        Interned::new(self, &KEPT)
    }
}

type Kept<T> = Mutex<FxHashSet<&'static T>>;

/// Plans outlive a call, so each distinct one is kept for good. Its address is then all that a plan's key needs.
#[derive(Debug, Eq)]
pub(crate) struct Interned<T: 'static>(pub &'static T);

impl<T: Eq + Hash> Interned<T> {
    fn new(new: T, kept: &Kept<T>) -> Interned<T> {
        let mut kept = kept.lock();
        let own = kept.get(&new).copied().unwrap_or_else(|| Box::leak(Box::new(new)));
        kept.insert(own);
        Interned(own)
    }
}

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Interned<T> {
        *self
    }
}

impl<T> Copy for Interned<T> {}

impl<T> Deref for Interned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Interned<T>) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl<T> Hash for Interned<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

impl Op {
    /// Shows its first input's elements without computing any.
    pub fn is_view(self) -> bool {
        matches!(self, Op::Reshape | Op::Expand | Op::Permute(_) | Op::Slice { .. } | Op::Unfold { .. })
    }

    pub fn is_fill(self) -> bool {
        matches!(self, Op::Constant(_) | Op::Scalar(_))
    }

    pub fn name(self) -> String {
        let name = match self {
            Op::Map(map) => format!("{map:?}"),
            Op::Reduce { combiner, .. } => format!("{combiner:?}"),
            Op::Attention(_, part) => format!("attention {part:?}"),
            Op::Convolution(_, part) => format!("convolution {part:?}"),
            Op::GroupedMatmul(_) => "grouped matmul".to_owned(),
            Op::PackedMatmul { .. } => "quantised matmul".to_owned(),
            Op::Composite(composite) => composite.name.to_owned(),
            Op::Loop { .. } => "loop".to_owned(),
            _ => format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
        };
        name.to_lowercase()
    }
}
