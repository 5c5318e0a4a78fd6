//! The same elements in another arrangement. Kernels read through these, so they copy nothing.

use super::{Dim, Dims, Tensor, arguments::checked};
use crate::{
    graph::Value,
    layout::{self, Sizes},
    origin::{enter, fail, require},
};
use smallvec::SmallVec;
use std::{borrow::Borrow, ops::Range};

/// A range of positions in each dimension.
pub(super) type Region = SmallVec<[Range<usize>; 4]>;

impl Tensor {
    /// The same values, which a plan stores row-major and does not inline.
    #[track_caller]
    pub(super) fn stored(&self) -> Tensor {
        Tensor::record(self.value.contiguous()).through(self).done()
    }

    /// The elements in row-major order, in another shape. One size may be -1, and is then inferred.
    #[track_caller]
    pub fn reshape(&self, shape: impl Dims) -> Tensor {
        self.reshaped(&shape.integers())
    }

    #[track_caller]
    fn reshaped(&self, asked: &[i64]) -> Tensor {
        let _op = enter("reshape");
        let inferred = asked.iter().filter(|&&size| size < 0).count();
        require!(
            inferred <= 1 && asked.iter().all(|&size| size >= -1),
            "{asked:?} may have one -1 and no other negative size"
        );
        let known = layout::numel(&checked(&layout::from_fn(asked.len(), |at| asked[at].unsigned_abs() as usize)));
        require!(inferred == 0 || known > 0, "the -1 of {asked:?} could be any size, as another is zero");
        let sizes =
            layout::from_fn(asked.len(), |at| usize::try_from(asked[at]).unwrap_or_else(|_| self.numel() / known));
        require!(
            layout::numel(&sizes) == self.numel(),
            "the {} elements of {:?} do not fill {asked:?}",
            self.numel(),
            self.shape()
        );
        self.view(&sizes)
    }

    /// A reshape that is known to fit.
    #[track_caller]
    pub(super) fn view(&self, shape: &[usize]) -> Tensor {
        if self.shape() == shape {
            return self.clone();
        }
        let own = layout::copied(self.shape());
        Tensor::record(self.value.reshape(shape)).linear(self, move |g| g.view(&own)).done()
    }

    /// Repeats dimensions of size one, and adds dimensions in front. A size of -1 stays as it is.
    #[track_caller]
    pub fn expand(&self, shape: impl Dims) -> Tensor {
        let (_op, asked) = (enter("expand"), shape.integers());
        let Some(added) = asked.len().checked_sub(self.ndim()) else {
            fail!("{asked:?} has fewer dimensions than {:?}", self.shape())
        };
        let mut sizes = Sizes::new();
        for (dim, &size) in asked.iter().enumerate() {
            sizes.push(match dim.checked_sub(added).map(|dim| self.shape()[dim]) {
                Some(own) if size == -1 || size == own as i64 => own,
                None | Some(1) if size >= 0 => size as usize,
                _ => fail!("{:?} cannot become {asked:?}: only a size of one stretches", self.shape()),
            });
        }
        self.broadcast(&checked(&sizes))
    }

    /// An expansion that is known to fit.
    #[track_caller]
    pub(super) fn broadcast(&self, shape: &[usize]) -> Tensor {
        if self.shape() == shape { self.clone() } else { Tensor::record(self.value.expand(shape)).through(self).done() }
    }

    /// Dimension `i` of the result is dimension `dims[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, dims: impl Dims) -> Tensor {
        let (_op, order) = (enter("permute"), self.axis_list(dims));
        require!(order.len() == self.ndim(), "{order:?} does not name each dimension of {:?}", self.shape());
        self.permuted(order)
    }

    #[track_caller]
    fn permuted(&self, order: Sizes) -> Tensor {
        if order.is_sorted() {
            return self.clone();
        }
        Tensor::record(self.value.permute(&order)).linear(self, move |g| g.permuted(layout::inverse(&order))).done()
    }

    /// Swaps two dimensions.
    #[track_caller]
    pub fn transpose(&self, a: impl Dim, b: impl Dim) -> Tensor {
        let (_op, a, b) = (enter("transpose"), self.axis(a), self.axis(b));
        let mut order = layout::from_fn(self.ndim(), |dim| dim);
        if a != b {
            order.swap(a, b);
        }
        self.permuted(order)
    }

    /// Swaps the last two dimensions. A tensor with fewer stays as it is.
    #[track_caller]
    pub fn t(&self) -> Tensor {
        let _op = enter("t");
        if self.ndim() < 2 { self.clone() } else { self.transpose(-2, -1) }
    }

    /// Adds a dimension of size one.
    #[track_caller]
    pub fn unsqueeze(&self, dim: impl Dim) -> Tensor {
        let (_op, mut shape) = (enter("unsqueeze"), layout::copied(self.shape()));
        shape.insert(self.axis_among(dim, self.ndim() + 1), 1);
        self.view(&shape)
    }

    /// Merges the dimensions from `start` to `end`, both included.
    #[track_caller]
    pub fn flatten(&self, start: impl Dim, end: impl Dim) -> Tensor {
        let (_op, start, end) = (enter("flatten"), self.axis(start), self.axis(end));
        require!(start <= end, "dimension {start} of {:?} comes after dimension {end}", self.shape());
        let shape = if self.ndim() == 0 { &[1] } else { self.shape() };
        self.view(&layout::joined(&[&shape[..start], &[layout::numel(&shape[start..=end])], &shape[end + 1..]]))
    }

    /// Reverses the order along each of `dims`.
    #[track_caller]
    pub fn flip(&self, dims: impl Dims) -> Tensor {
        let (_op, axes) = (enter("flip"), self.axes(dims));
        let reverse = |x: Value, dim: usize| x.slice(dim, x.shape[dim] as i64 - 1, -1, x.shape[dim]);
        let recorder = Tensor::record(axes.iter().fold(self.value.clone(), reverse));
        recorder.linear(self, move |g| g.flip(&*axes.iter().collect::<Sizes>())).done()
    }

    /// `len` positions from `start` along `dim`.
    #[track_caller]
    pub fn narrow(&self, dim: impl Dim, start: usize, len: usize) -> Tensor {
        let (_op, size, dim) = (enter("narrow"), self.size(dim), self.axis(dim));
        require!(
            start.checked_add(len).is_some_and(|end| end <= size),
            "{len} positions from {start} pass the end of dimension {dim} of {:?}",
            self.shape()
        );
        if len == size {
            return self.clone();
        }
        Tensor::record(self.value.slice(dim, start as i64, 1, len)).part_of(self, dim, start).done()
    }

    /// `len` positions from `start` along `dim`, with zeros for those outside this tensor.
    #[track_caller]
    pub(super) fn shifted(&self, dim: usize, start: i64, len: usize) -> Tensor {
        let size = self.shape()[dim];
        if (start, len) == (0, size) {
            return self.clone();
        }
        Tensor::record(self.value.slice(dim, start, 1, len)).linear(self, move |g| g.shifted(dim, -start, size)).done()
    }

    /// Cuts `dim` into at most `chunks` pieces of one size, the last perhaps smaller.
    #[track_caller]
    pub fn chunk(&self, chunks: usize, dim: impl Dim) -> Vec<Tensor> {
        let (_op, size) = (enter("chunk"), self.size(dim));
        require!(chunks > 0, "there must be at least one chunk");
        let len = size.div_ceil(chunks);
        let count = if size == 0 { chunks } else { size.div_ceil(len) };
        (0..count).map(|chunk| self.narrow(dim, chunk * len, len.min(size - chunk * len))).collect()
    }

    #[track_caller]
    pub(super) fn assigned(&self, region: Region, source: &Tensor) -> Tensor {
        let (starts, part) = (layout::from_fn(region.len(), |dim| region[dim].start), region.clone());
        Tensor::record(self.value.assign(&starts, &source.value))
            .linear(source, move |g| g.within(&part))
            .linear(self, move |g| g.assigned(region.clone(), &Tensor::zeros_like(&g.within(&region))))
            .done()
    }

    #[track_caller]
    pub(super) fn within(&self, region: &[Range<usize>]) -> Tensor {
        region.iter().enumerate().fold(self.clone(), |x, (dim, range)| x.narrow(dim, range.start, range.len()))
    }

    /// Joins tensors along a dimension that they have, in their common dtype.
    #[track_caller]
    pub fn cat(tensors: &[impl Borrow<Tensor>], dim: impl Dim) -> Tensor {
        let _op = enter("cat");
        let Some(first) = tensors.first().map(Borrow::borrow) else { fail!("there are no tensors") };
        require!(first.ndim() > 0, "0-d tensors have no dimension to join. Use `stack`");
        let (dim, mut dtype) = (first.axis(dim), first.dtype());
        for tensor in tensors.iter().map(Borrow::borrow) {
            first.require_same_device(tensor);
            let fits = tensor.ndim() == first.ndim()
                && *layout::resized(tensor.shape(), dim, first.shape()[dim]) == *first.shape();
            require!(fits, "{:?} and {:?} differ in more than dimension {dim}", first.shape(), tensor.shape());
            dtype = dtype.promote(tensor.dtype());
        }
        if tensors.len() == 1 {
            return first.clone();
        }
        let values: Vec<Value> = tensors.iter().map(|tensor| tensor.borrow().value.cast(dtype)).collect();
        let (mut recorder, mut start) = (Tensor::record(Value::concat(&values, dim)), 0);
        for tensor in tensors.iter().map(Borrow::borrow) {
            let len = tensor.shape()[dim];
            recorder = recorder.linear(tensor, move |g| g.narrow(dim, start, len));
            start += len;
        }
        recorder.done()
    }

    /// Joins tensors of one shape along a new dimension.
    #[track_caller]
    pub fn stack(tensors: &[impl Borrow<Tensor>], dim: impl Dim) -> Tensor {
        let (_op, mut slices) = (enter("stack"), Vec::new());
        for tensor in tensors.iter().map(Borrow::borrow) {
            let first = tensors[0].borrow();
            require!(tensor.shape() == first.shape(), "{:?} and {:?} differ", first.shape(), tensor.shape());
            slices.push(tensor.unsqueeze(dim));
        }
        Tensor::cat(&slices, dim)
    }
}
