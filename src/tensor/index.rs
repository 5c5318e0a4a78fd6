//! Reading at positions that a tensor holds.
//!
//! An index that came from the host is checked here. Any other is checked by the kernel, and reported at the next read.

use super::{Dim, Tensor, arguments::checked, packed::Packed};
use crate::{
    dtype::DType,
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
        source.check_index(index, source.shape()[dim]);
        if index.numel() == 0 {
            return source.narrow(dim, 0, 0).view(index.shape());
        }
        let fits = |other: usize| other == dim || flat.shape()[other] <= source.shape()[other];
        require!(
            flat.ndim() == source.ndim() && (0..flat.ndim()).all(fits),
            "the index {:?} must have as many dimensions as {:?}, and be no larger except along dimension {dim}",
            index.shape(),
            self.shape()
        );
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

    /// Which of these indices name the entry `padding`, which may count from the end.
    #[track_caller]
    pub(super) fn is_padding(&self, padding: i64, entries: usize) -> Tensor {
        let entries = entries as i64;
        require!((-entries..entries).contains(&padding), "`padding_idx` {padding} is outside the {entries} entries");
        self.to_dtype(DType::I64).eq(padding.rem_euclid(entries))
    }

    /// Whether the host has seen that these integers are all in `0..size`.
    pub(crate) fn is_known_below(&self, size: usize) -> bool {
        self.value.known_range().is_some_and(|(least, most)| least >= 0 && most < size as i64)
    }

    /// These indices into `dim` of `shape` as `i64`, and an error if one is out of range. A gradient that only compares
    /// them with positions needs this, as the value that gathers with them may never be computed.
    #[track_caller]
    pub(super) fn checked_for(&self, shape: &[usize], dim: usize) -> Tensor {
        if self.is_known_below(shape[dim]) {
            return self.to_dtype(DType::I64);
        }
        let positions = Value::positions(shape[dim], dim, shape.len(), self.device());
        Tensor::new(positions.expand(shape).gather(dim, &self.value))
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
            g.only_where(&positions.eq(index.checked_for(&shape, dim)))
        };
        Tensor::record(self.value.gather(dim, &index.value)).wrt(self, [index], spread).done()
    }
}

/// The rows of `weight` that `input` names, in the shape of `input` with the row's length added.
#[track_caller]
pub fn embedding(input: &Tensor, weight: &Tensor) -> Tensor {
    let _op = enter("embedding");
    require!(weight.ndim() == 2, "the weight is {:?}, not a matrix", weight.shape());
    let indices = input.view(&[layout::numel(input.shape())]);
    let rows = match Packed::standing_for(weight) {
        Some(packed) => packed.rows(&indices),
        None => weight.index_select(0, &indices),
    };
    rows.view(&[input.shape(), &weight.shape()[1..]].concat())
}

/// The keyword arguments of [`embedding_with`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EmbeddingOptions {
    padding_idx: Option<i64>,
}

impl EmbeddingOptions {
    /// The same as [`embedding`].
    pub fn new() -> EmbeddingOptions {
        EmbeddingOptions::default()
    }

    /// A row that gets no gradient. A negative one counts from the end.
    pub fn padding_idx(self, index: impl Dim) -> EmbeddingOptions {
        EmbeddingOptions { padding_idx: Some(index.signed()) }
    }
}

/// [`embedding`] with keyword arguments.
#[track_caller]
pub fn embedding_with(input: &Tensor, weight: &Tensor, options: EmbeddingOptions) -> Tensor {
    let (_op, rows) = (enter("embedding"), embedding(input, weight));
    let Some(padding) = options.padding_idx else { return rows };
    input.is_padding(padding, weight.shape()[0]).unsqueeze(-1).if_else(rows.detach(), &rows)
}

/// `i64` zeros in the shape of `indices` with the classes added, and a one at each index.
///
/// With `None` the classes end at the greatest index, which this waits for.
#[track_caller]
pub fn one_hot(indices: &Tensor, classes: impl Into<Option<usize>>) -> Tensor {
    let _op = enter("one_hot");
    let classes = match classes.into() {
        Some(classes) => classes,
        None => (indices.max().item() as usize).saturating_add(1),
    };
    let (shape, index) = (checked(&[indices.shape(), &[classes]].concat()), indices.unsqueeze(-1));
    Tensor::constant(0, &shape, DType::I64, indices.device()).scatter(-1, &index, 1)
}
