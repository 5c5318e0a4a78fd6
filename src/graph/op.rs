//! The closed set of primitives.

use super::Value;
use crate::{
    DType,
    dtype::Number,
    layout::{MAX_RANK, Sizes},
};
use std::hash::{Hash, Hasher};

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
    /// Stands for a planner's term while a composite is expanded.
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
        fold: Fold,
        axes: Axes,
    },
    /// `(source, index)`: the index has the node's shape, and replaces the coordinate along `dim`.
    Gather {
        dim: u8,
    },
    /// `(base, index, source)`: the index has the source's shape.
    Scatter {
        dim: u8,
        add: bool,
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
    Attention(Attention, AttentionPart),
    Convolution(Convolution, ConvolutionPart),
    /// The running sums or products along each row of a matrix.
    Scan(Fold),
    /// The positions that sort each row of a matrix, stably.
    Argsort {
        descending: bool,
    },
    /// A user's kernel, by its source for the node's device. Operands are row-major.
    Custom(&'static str),
    /// One node in place of many, expanded only when the plan cache misses.
    Formula(&'static Formula),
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
            Op::Reduce { fold, .. } => format!("{fold:?}"),
            Op::Attention(_, part) => format!("attention {part:?}"),
            Op::Convolution(_, part) => format!("convolution {part:?}"),
            Op::Formula(formula) => formula.name.to_owned(),
            _ => format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
        };
        name.to_lowercase()
    }
}

/// A function of one element from each operand. The result is rounded or wrapped to the node's dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MapOp {
    Cast,
    Neg,
    Abs,
    /// Logical on Bool, bitwise on integers; likewise `And`, `Or` and `Xor`.
    Not,
    Floor,
    Ceil,
    Trunc,
    /// Halves go to the even neighbour.
    Round,
    Sqrt,
    Rsqrt,
    Exp,
    /// `Exp` of a rounded difference, as in a softmax. It may err as a change in its operand's last bit would.
    QuickExp,
    Exp2,
    Expm1,
    Log,
    Log2,
    Log10,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Sigmoid,
    Erf,

    Add,
    Sub,
    Mul,
    /// Integers round toward zero, and give zero for a divisor of zero.
    Div,
    /// Has the dividend's sign.
    Rem,
    Pow,
    Atan2,
    /// NaN wins; likewise in `Min`.
    Max,
    Min,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Ne,
    Lt,
    Le,

    /// `(condition, yes, no)`
    Select,
}

impl MapOp {
    pub fn is_comparison(self) -> bool {
        matches!(self, MapOp::Eq | MapOp::Ne | MapOp::Lt | MapOp::Le)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fold {
    Sum,
    Prod,
    Max,
    Min,
}

impl Fold {
    pub fn combiner(self) -> MapOp {
        match self {
            Fold::Sum => MapOp::Add,
            Fold::Prod => MapOp::Mul,
            Fold::Max => MapOp::Max,
            Fold::Min => MapOp::Min,
        }
    }

    pub fn identity(self, dtype: DType) -> Number {
        match self {
            Fold::Sum => Number::Int(0),
            Fold::Prod => Number::Int(1),
            Fold::Max => dtype.extremes().0,
            Fold::Min => dtype.extremes().1,
        }
    }
}

/// A set of dimensions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Axes(u16);

impl Axes {
    pub fn one(dim: usize) -> Axes {
        Axes(1 << dim)
    }

    pub fn contains(self, dim: usize) -> bool {
        self.0 >> dim & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..MAX_RANK).filter(move |&dim| self.contains(dim))
    }

    /// How many elements a reduction over these dimensions folds into one.
    pub fn extent(self, sizes: &[usize]) -> usize {
        self.iter().map(|dim| sizes[dim]).product()
    }
}

impl FromIterator<usize> for Axes {
    fn from_iter<I: IntoIterator<Item = usize>>(dims: I) -> Axes {
        Axes(dims.into_iter().fold(0, |mask, dim| mask | 1 << dim))
    }
}

/// For each dimension of the result, the source's: four bits each, which keeps nodes small.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Permutation(u64);

impl Permutation {
    pub fn new(order: &[usize]) -> Permutation {
        Permutation(order.iter().rev().fold(0, |packed, &dim| packed << 4 | dim as u64))
    }

    pub fn order(self, rank: usize) -> Sizes {
        (0..rank).map(|place| (self.0 >> (4 * place) & 15) as usize).collect()
    }
}

/// `softmax(scale · q kᵀ) v` on `[batch, heads, time, features]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub causal: bool,
    pub tf32: bool,
    /// The bits of an `f64`.
    pub scale: u64,
}

/// The planner merges the parts of one direction into one library call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AttentionPart {
    /// `(q, k, v)`: the log-sum-exp of each row of scores.
    Stats,
    /// `(q, k, v, stats)`
    Output,
    /// `(q, k, v, stats, output, output's gradient)`; likewise the other two.
    QueryGrad,
    KeyGrad,
    ValueGrad,
}

/// Of an input `[batch, channels, height, width]` and a weight `[filters, channels / groups, height, width]`. The output
/// has one pixel for each whole window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub stride: [u32; 2],
    pub padding: [u32; 2],
    pub dilation: [u32; 2],
    pub groups: u32,
    pub tf32: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ConvolutionPart {
    /// `(input, weight)`
    Output,
    /// `(output's gradient, weight)`
    InputGrad,
    /// `(input, output's gradient)`
    WeightGrad,
}

/// A composition of primitives. Each is a `static`, and its address is its identity.
#[derive(Debug)]
pub(crate) struct Formula {
    pub name: &'static str,
    pub expand: fn(&[Value]) -> Value,
}

impl PartialEq for Formula {
    fn eq(&self, other: &Formula) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Formula {}

impl Hash for Formula {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}
