//! The operations and their settings that the graph and every IR share.

use super::{
    flash::Flash,
    packing::Packing,
    solver::{Fourier, Solver},
};
use crate::{
    dtype::{DType, Number},
    fp8::Fp8,
    layout::{MAX_RANK, Sizes},
};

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
    /// `Erf` that is added to one, as in a GELU. It may err by that sum's last bit, however small it is itself.
    QuickErf,
    /// From an `f32` to the `u8` that is [the nearest finite code](Fp8::nearest_finite).
    Encode(Fp8),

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
pub(crate) enum Combiner {
    Sum,
    Prod,
    Max,
    Min,
}

impl Combiner {
    pub fn map_op(self) -> MapOp {
        match self {
            Combiner::Sum => MapOp::Add,
            Combiner::Prod => MapOp::Mul,
            Combiner::Max => MapOp::Max,
            Combiner::Min => MapOp::Min,
        }
    }

    pub fn identity(self, dtype: DType) -> Number {
        match self {
            Combiner::Sum => Number::Int(0),
            Combiner::Prod => Number::Int(1),
            Combiner::Max => dtype.extremes().0,
            Combiner::Min => dtype.extremes().1,
        }
    }
}

/// What a scatter does with an element and what is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Merge {
    Replace,
    Add,
    /// Only of `f32`. NaN wins.
    Max,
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

/// The compiler merges the parts of one direction into one library call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AttentionPart {
    /// `(operands...)`: for each row of scores a shift, and the log of the sum of `exp(score - shift)`. A query that sees no
    /// key has zeros.
    Stats,
    /// `(operands..., stats)`
    Output,
    /// `(operands..., stats, output, output's gradient)`; likewise the other two.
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

/// Element `j` of window `i` is at `i·stride + j·dilation - padding`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub len: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Window {
    /// From a window's first element to its last, both included.
    pub fn span(self) -> usize {
        (self.len - 1) * self.dilation + 1
    }

    /// How many whole windows fit in `size` elements with padding at both ends.
    pub fn count(self, size: usize) -> usize {
        (size + 2 * self.padding).checked_sub(self.span()).map_or(0, |room| room / self.stride + 1)
    }
}

impl Convolution {
    /// The windows along the height (0) or the width (1) for a weight of this shape.
    pub fn window(self, axis: usize, weight: &[usize]) -> Window {
        let [stride, padding, dilation] = [self.stride, self.padding, self.dilation].map(|pair| pair[axis] as usize);
        Window { len: weight[2 + axis], stride, padding, dilation }
    }

    /// Whether each channel has one filter of its own, of which a thread can keep a row in its registers.
    pub fn is_depthwise(self, weight: &[usize]) -> bool {
        self.groups > 1 && weight[..2] == [self.groups as usize, 1] && weight[3] <= 32 && self.stride[1] <= 2
    }
}

impl ConvolutionPart {
    /// This part's operands and result in the order input, weight, output.
    pub fn in_roles<T>(self, [a, b]: [T; 2], result: T) -> [T; 3] {
        match self {
            ConvolutionPart::Output => [a, b, result],
            ConvolutionPart::InputGrad => [result, b, a],
            ConvolutionPart::WeightGrad => [a, result, b],
        }
    }
}

/// What a matmul's groups share out. Its operands are `(a, b, ends)`, where `ends` has the row of `a` after each group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Grouping {
    /// `[rows, k]` and `[groups, k, n]` give `[rows, n]`, with zeros after the last group.
    Rows,
    /// `[rows, m]` and `[rows, n]` give `[groups, m, n]`, which is each group's `aᵀ · b`.
    Terms,
}

/// What a GPU's kernel is generated for. It has the operands of the routine of that name, and may have an epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Contraction {
    Matmul,
    GroupedMatmul(Grouping),
    PackedMatmul {
        packing: Packing,
        is_backward: bool,
    },
    /// If it [is depthwise](Convolution::is_depthwise), its weight has the filters innermost.
    Convolution(Convolution, ConvolutionPart),
}

impl Contraction {
    /// What a library would be asked for.
    pub fn routine(self) -> Routine {
        match self {
            Contraction::Matmul => Routine::Matmul { tf32: false },
            Contraction::GroupedMatmul(grouping) => Routine::GroupedMatmul(grouping),
            Contraction::PackedMatmul { packing, is_backward } => Routine::PackedMatmul { packing, is_backward },
            Contraction::Convolution(convolution, part) => Routine::Convolution(convolution, part),
        }
    }
}

/// Work that a library, a template or a hand-written kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Routine {
    Generated(Contraction),
    /// `(a, b, bias?) -> c`, on batches of matrices that are each row-major or column-major; `c` is row-major. Only
    /// what is computed in `f32` has a bias, which is a row or else lies as `c` does, perhaps in the same memory.
    Matmul {
        tf32: bool,
    },
    /// `(a, b, scale, bias?) -> c`, for the codes of a row-major `a` and a column-major `b`.
    ScaledMatmul([Fp8; 2]),
    /// From a row-major matrix of bytes to its transpose. Both sides are multiples of eight.
    Transpose,
    /// Its matrices are as a matmul's, and its ends are adjacent `i64`s.
    GroupedMatmul(Grouping),
    /// `(a, words) -> c`, all row-major: `a` times the transpose of a quantised matrix, or times the matrix itself if it
    /// `is_backward`. Its padding counts, and `c` is `f32`.
    PackedMatmul {
        packing: Packing,
        is_backward: bool,
    },
    /// `(q, k, v) -> (output, stats)`. Features lie side by side, and all other strides are multiples of eight.
    Attention(Attention),
    /// `(q, k, v, stats, output, output's gradient) -> the gradients of (q, k, v)`
    AttentionGrad(Attention),
    Flash(Flash),
    /// `(key, threshold)`, two scalars, to `u32`s whose bits say in order which of Philox's words are at least the threshold.
    KeptBits,
    /// The part's two operands to its result, all channels-last, computed in `f32`, and of under 2³¹ elements.
    /// A library that packs the weight may be given it row-major for the output.
    Convolution(Convolution, ConvolutionPart),
    /// From a row-major matrix to another; likewise `Argsort`.
    Scan(Combiner),
    /// Its result may have only the first positions of each row, where the target sorts in part.
    Argsort {
        descending: bool,
    },
    /// To the position in each row that `Argsort` would put at this rank.
    Select {
        rank: usize,
    },
    /// On row-major operands; likewise `Fourier`.
    Solver(Solver),
    Fourier(Fourier),
    /// A user's source, on row-major operands.
    Custom(&'static str),
}

/// The range of a slice's start. From either end on, the slice misses the source altogether.
pub(crate) fn slice_starts(size: usize, step: i64, len: usize) -> (i64, i64) {
    let span = step.abs() * len as i64;
    (-span - 1, size as i64 + span)
}
