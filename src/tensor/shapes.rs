//! Further arrangements of elements, composed of the views.

use super::{Dim, Dims, Tensor, arguments::checked, promote::common_shape};
use crate::{
    dtype::{DType, Scalar},
    layout::{self, Sizes},
    origin::{enter, fail, require},
};
use std::borrow::Borrow;

impl Tensor {
    /// [`expand`](Tensor::expand) to the other's shape.
    #[track_caller]
    pub fn expand_as(&self, other: &Tensor) -> Tensor {
        let _op = enter("expand_as");
        self.expand(other.shape())
    }

    /// Puts each of the `source` dimensions at its `destination`. The others keep their order.
    #[track_caller]
    pub fn movedim(&self, source: impl Dims, destination: impl Dims) -> Tensor {
        let (_op, from, to) = (enter("movedim"), self.axis_list(source), self.axis_list(destination));
        require!(from.len() == to.len(), "the sources {from:?} and the destinations {to:?} differ in number");
        let mut others = (0..self.ndim()).filter(|dim| !from.contains(dim));
        let source_of = |place| to.iter().position(|&to| to == place).map(|at| from[at]).or_else(|| others.next());
        self.permute(&*(0..self.ndim()).filter_map(source_of).collect::<Sizes>())
    }

    /// Splits `dim` into these sizes, of which one may be -1.
    #[track_caller]
    pub fn unflatten(&self, dim: impl Dim, sizes: impl Dims) -> Tensor {
        let (_op, size, dim, shape) = (enter("unflatten"), self.size(dim), self.axis(dim), self.shape());
        let parts = Tensor::constant(0, &[size], DType::Bool, self.device()).reshape(sizes);
        self.view(&checked(&[&shape[..dim], parts.shape(), &shape[dim + 1..]].concat()))
    }

    /// Turns `k` quarter turns, from the first of two `dims` toward the second.
    #[track_caller]
    pub fn rot90(&self, k: i64, dims: impl Dims) -> Tensor {
        let (_op, dims) = (enter("rot90"), self.axis_list(dims));
        let &[a, b] = &dims[..] else { fail!("needs two dimensions, not {dims:?}") };
        match k.rem_euclid(4) {
            0 => self.clone(),
            1 => self.flip(b).transpose(a, b),
            2 => self.flip((a, b)),
            _ => self.flip(a).transpose(a, b),
        }
    }

    /// Each element less the one before it along `dim`, `n` times over. Bools give whether the two differ.
    #[track_caller]
    pub fn diff(&self, n: usize, dim: impl Dim) -> Tensor {
        let (_op, size, mut x) = (enter("diff"), self.size(dim), self.clone());
        for len in (0..size).rev().take(n) {
            let (next, last) = (x.narrow(dim, 1, len), x.narrow(dim, 0, len));
            x = if x.dtype() == DType::Bool { next.ne(last) } else { next - last };
        }
        x
    }

    /// A matrix with this vector on a diagonal, or that diagonal of this matrix.
    #[track_caller]
    pub fn diag(&self, diagonal: impl Dim) -> Tensor {
        let _op = enter("diag");
        match self.ndim() {
            1 => self.diag_embed(diagonal, 0, 1),
            2 => self.diagonal(diagonal, 0, 1),
            _ => fail!("{:?} is neither a vector nor a matrix", self.shape()),
        }
    }

    /// The inverse of [`diagonal`](Tensor::diagonal): the last dimension becomes a diagonal of zeros in `dim1` and `dim2`.
    #[track_caller]
    pub fn diag_embed(&self, offset: impl Dim, dim1: impl Dim, dim2: impl Dim) -> Tensor {
        let (_op, len, offset) = (enter("diag_embed"), self.size(-1), offset.signed());
        let (side, last) = (len.saturating_add(offset.unsigned_abs() as usize), self.ndim() - 1);
        checked(&[&self.shape()[..last], &[side, side]].concat());
        let places = Tensor::positions(side, self.device());
        let columns = self.shifted(last, -offset.max(0), side).unsqueeze(-2);
        let square = (&places - places.unsqueeze(1)).eq(offset).if_else(&columns, Tensor::zeros_like(&columns));
        square.movedim((-2, -1), (dim1, dim2))
    }

    /// The sum of this matrix's diagonal.
    #[track_caller]
    pub fn trace(&self) -> Tensor {
        let _op = enter("trace");
        require!(self.ndim() == 2, "{:?} is not a matrix", self.shape());
        self.diagonal(0, 0, 1).sum()
    }

    /// Each vector, repeated along the others' dimensions. This is PyTorch's `indexing="ij"`; for `"xy"`, swap the first two
    /// dimensions of each result.
    #[track_caller]
    pub fn meshgrid(vectors: &[impl Borrow<Tensor>]) -> Vec<Tensor> {
        let _op = enter("meshgrid");
        let shape = checked(&vectors.iter().map(|vector| vector.borrow().numel()).collect::<Sizes>());
        let mut grids = Vec::new();
        for (dim, vector) in vectors.iter().map(Borrow::borrow).enumerate() {
            require!(vector.ndim() <= 1, "{:?} is not a vector", vector.shape());
            grids.push(vector.view(&layout::resized(&vec![1; shape.len()], dim, shape[dim])).broadcast(&shape));
        }
        grids
    }

    /// [`gather`](Tensor::gather), after the two broadcast in their other dimensions. An index may count from the end.
    #[track_caller]
    pub fn take_along_dim(&self, index: &Tensor, dim: impl Dim) -> Tensor {
        let (_op, size, dim) = (enter("take_along_dim"), self.size(dim), self.axis(dim));
        require!(index.ndim() == self.ndim(), "the index {:?} and {:?} differ in rank", index.shape(), self.shape());
        let common = common_shape(&[&self.narrow(dim, 0, 0), &index.narrow(dim, 0, 0)]);
        let [source, index] = [self, &index.counted_from_start(size)]
            .map(|x| x.broadcast(&layout::resized(&common, dim, x.shape()[dim])));
        source.gather(dim, &index)
    }

    /// This tensor with the first elements of `source`, in row-major order, where the Bool `mask` is true.
    #[track_caller]
    pub fn masked_scatter(&self, mask: &Tensor, source: &Tensor) -> Tensor {
        let (_op, shape) = (enter("masked_scatter"), common_shape(&[self, mask]));
        super::matmul::require_alike(self, source);
        require!(mask.dtype() == DType::Bool, "the mask is {}, not bool", mask.dtype());
        // Counted from one, with a zero for the elements that stay.
        let (chosen, count) = (mask.broadcast(&shape).flatten(0, -1), source.numel());
        let taken = source.view(&[count]).shifted(0, -1, count + 1).gathered(0, &(chosen.cumsum(0) * &chosen));
        mask.if_else(taken.view(&shape), self)
    }

    /// With the shape, dtype and device of `other`.
    #[track_caller]
    pub fn full_like(other: &Tensor, value: impl Scalar) -> Tensor {
        let _op = enter("full_like");
        Tensor::new(crate::graph::Value::scalar(value, other.shape(), other.dtype(), other.device()))
    }
}

/// Stacks sequences of `[time, ..]` as `[time, batch, ..]` or `[batch, time, ..]`. The shorter ones end in `padding_value`.
#[track_caller]
pub fn pad_sequence(sequences: &[impl Borrow<Tensor>], batch_first: bool, padding_value: impl Scalar) -> Tensor {
    let (_op, mut longest, mut padded) = (enter("pad_sequence"), 0, Vec::new());
    for sequence in sequences {
        longest = longest.max(sequence.borrow().size(0));
    }
    for sequence in sequences.iter().map(Borrow::borrow) {
        let rest = sequence.shifted(0, 0, longest - sequence.shape()[0]);
        padded.push(Tensor::cat(&[sequence, &Tensor::full_like(&rest, padding_value)], 0));
    }
    Tensor::stack(&padded, usize::from(!batch_first))
}

/// From `[.., channels · factor², height, width]` to `[.., channels, height · factor, width · factor]`.
#[track_caller]
pub fn pixel_shuffle(input: &Tensor, factor: usize) -> Tensor {
    let (_op, shape) = (enter("pixel_shuffle"), input.shape());
    let &[ref leading @ .., all, height, width] = shape else {
        fail!("{shape:?} is not [.., channels, height, width]")
    };
    let area = factor.saturating_mul(factor);
    require!(
        factor > 0 && all.is_multiple_of(area),
        "the square of {factor} does not divide the channels of {shape:?}"
    );
    let blocks = input.view(&[layout::numel(leading) * all / area, factor, factor, height, width]);
    blocks.permute((0, 3, 1, 4, 2)).view(&[leading, &[all / area, height * factor, width * factor]].concat())
}

/// The inverse of [`pixel_shuffle`].
#[track_caller]
pub fn pixel_unshuffle(input: &Tensor, factor: usize) -> Tensor {
    let (_op, shape) = (enter("pixel_unshuffle"), input.shape());
    let &[ref leading @ .., channels, height, width] = shape else {
        fail!("{shape:?} is not [.., channels, height, width]")
    };
    require!(factor > 0 && height % factor + width % factor == 0, "{factor} does not divide the sides of {shape:?}");
    let (height, width) = (height / factor, width / factor);
    let blocks = input.view(&[layout::numel(leading) * channels, height, factor, width, factor]);
    blocks.permute((0, 2, 4, 1, 3)).view(&checked(&[leading, &[channels * factor * factor, height, width]].concat()))
}
