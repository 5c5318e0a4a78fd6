//! Reading and writing at positions that a tensor holds.
//!
//! An index that came from the host is checked here. Any other is checked by the kernel, and reported at the next read.

use super::{Dim, Tensor};
use crate::{
    DType,
    graph::Value,
    layout::{self, Sizes, resized},
    origin::{enter, fail, require},
};

impl Tensor {
    /// The slices along `dim` at the positions in `index`, which has one dimension or none.
    #[track_caller]
    pub fn index_select(&self, dim: impl Dim, index: &Tensor) -> Tensor {
        let (_op, dim) = (enter("index_select"), self.axis(dim));
        require!(index.ndim() <= 1, "the index is {:?}, not a vector. Flatten it, or use `gather`", index.shape());
        if self.ndim() == 0 {
            require!(index.numel() == 1, "a 0-d tensor takes one index, not {}", index.numel());
            return self.view(&[1]).index_select(0, index).view(&[]);
        }
        self.check_index(index, self.shape()[dim]);
        let along = index.view(&resized(&vec![1; self.ndim()], dim, index.numel()));
        self.gathered(dim, &along.broadcast(&resized(self.shape(), dim, index.numel())))
    }

    /// For each position of `index`, this tensor's element there with the coordinate along `dim` replaced by the index.
    #[track_caller]
    pub fn gather(&self, dim: impl Dim, index: &Tensor) -> Tensor {
        let (_op, dim) = (enter("gather"), self.axis(dim));
        let (mut source, flat) = (self.at_least_1d(), index.at_least_1d());
        let fits = |other: usize| other == dim || flat.shape()[other] <= source.shape()[other];
        require!(
            flat.ndim() == source.ndim() && (0..flat.ndim()).all(fits),
            "the index {:?} must have as many dimensions as {:?}, and be no larger except along dimension {dim}",
            index.shape(),
            self.shape()
        );
        source.check_index(index, source.shape()[dim]);
        for other in (0..flat.ndim()).filter(|&other| other != dim) {
            source = source.narrow(other, 0, flat.shape()[other]);
        }
        source.gathered(dim, &flat).view(index.shape())
    }

    #[track_caller]
    pub(super) fn at_least_1d(&self) -> Tensor {
        if self.ndim() == 0 { self.view(&[1]) } else { self.clone() }
    }

    /// Panics unless `index` can index this tensor, as far as the host can tell.
    #[track_caller]
    pub(super) fn check_index(&self, index: &Tensor, size: usize) {
        self.require_same_device(index);
        require!(
            index.dtype().is_integer(),
            "an index must be an integer tensor, not {}. Use `.to_dtype(DType::I64)`",
            index.dtype()
        );
        require!(size > 0 || index.numel() == 0, "no index is in range for a dimension of size 0");
        let extremes = index.value.known_range().into_iter().flat_map(|(least, most)| [least, most]);
        if let Some(bad) = { extremes }.find(|extreme| !(0..size as i64).contains(extreme)) {
            fail!("index {bad} is out of range for a dimension of size {size}");
        }
    }

    /// The index has this tensor's sizes, except along `dim`.
    #[track_caller]
    pub(super) fn gathered(&self, dim: usize, index: &Tensor) -> Tensor {
        let shape = Sizes::from_slice(self.shape());
        let spread = move |g: &Tensor, [index]: &[Tensor; 1]| {
            if index.shape()[dim] != 1 {
                return Tensor::constant(0, &shape, g.dtype(), g.device()).scattered_add(dim, index, g);
            }
            // With one pick along `dim` the gradient is a mask, which fuses with what reads it.
            let positions = Tensor::new(Value::positions(shape[dim], dim, shape.len(), g.device()));
            g.only_where(&positions.eq(index.to_dtype(DType::I64)))
        };
        Tensor::record(self.value.gather(dim, &index.value)).wrt(self, [index], spread).done()
    }

    /// The index has the shape of `source`, which has this tensor's sizes except along `dim`.
    #[track_caller]
    pub(super) fn scattered_add(&self, dim: usize, index: &Tensor, source: &Tensor) -> Tensor {
        let recorder = Tensor::record(self.value.scatter(dim, &index.value, &source.value, true)).through(self);
        recorder.wrt(source, [index], move |g, [index]| g.gathered(dim, index)).done()
    }
}

/// The rows of `weight` that `input` names, in the shape of `input` with the row's length added.
#[track_caller]
pub fn embedding(input: &Tensor, weight: &Tensor) -> Tensor {
    let _op = enter("embedding");
    require!(weight.ndim() == 2, "the weight is {:?}, not a matrix", weight.shape());
    let rows = weight.index_select(0, &input.view(&[layout::numel(input.shape())]));
    rows.view(&[input.shape(), &weight.shape()[1..]].concat())
}
