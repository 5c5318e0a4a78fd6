//! Rewrites a reduction over any dimensions as one of the three that kernels do, chosen by the source's layout.

use super::{
    import::Importer,
    terms::{Id, Kind, Terms},
};
use crate::{
    DType,
    graph::{Axes, Fold, Value},
    layout::{self, Sizes},
};

/// A reduction down this few rows is unrolled.
const SERIAL_EXTENT: usize = 32;
/// On a GPU, reading this few elements across the grain costs less than a second kernel.
const STRIDED_ELEMENTS: usize = 1 << 17;
/// Fewer rows than this cannot keep a device busy, so long ones are cut into pieces.
const FEW_ROWS: usize = 64;
const LONG_ROW: usize = 1 << 15;
const PIECE: usize = 4096;

impl Importer {
    pub fn reduce(&mut self, fold: Fold, axes: Axes, source: Id) -> Id {
        let term = &self.terms[source];
        let (order, shape) = (term.memory_order(), term.shape.clone());
        let (reduced, kept): (Sizes, Sizes) = order.iter().copied().partition(|&dim| axes.contains(dim));
        let extent = axes.extent(&shape);
        let outputs = term.numel() / extent;
        let along_rows = order.iter().rfind(|&&dim| shape[dim] > 1).is_none_or(|&dim| axes.contains(dim));
        let small = self.capabilities.is_gpu() && term.numel() <= STRIDED_ELEMENTS;

        let order = [&kept[..], &reduced[..]].concat();
        let permuted = self.terms.permute(source, &order);
        let rows = self.terms.reshape(permuted, &[outputs, extent]);
        let result = if along_rows || (small && !self.unrolls(extent)) {
            self.reduce_rows(fold, rows)
        } else {
            self.reduce_columns(fold, rows)
        };
        let sizes: Sizes = order.iter().map(|&dim| if axes.contains(dim) { 1 } else { shape[dim] }).collect();
        let result = self.terms.reshape(result, &sizes);
        self.terms.permute(result, &layout::inverse(&order))
    }

    fn unrolls(&self, length: usize) -> bool {
        length <= SERIAL_EXTENT && self.capabilities.unrolled >> length & 1 == 1
    }

    fn fold_rows(&mut self, kind: Kind, source: Id) -> Id {
        let shape = [self.terms[source].shape[0], 1];
        self.terms.add(kind, &[source], &shape, self.terms[source].dtype, layout::row_major(&shape))
    }

    pub fn reduce_rows(&mut self, fold: Fold, source: Id) -> Id {
        let [rows, columns] = [0, 1].map(|dim| self.terms[source].shape[dim]);
        if rows >= FEW_ROWS || columns <= LONG_ROW {
            return self.fold_rows(Kind::RowReduce(fold), source);
        }
        let mut lengths = [PIECE, PIECE / 2, PIECE / 4].into_iter().chain((PIECE / 4..2 * PIECE).rev());
        let length = lengths.find(|length| columns % length == 0).unwrap_or(PIECE);
        let pieces = columns.div_ceil(length);
        let padded = self.expand(&[source], |source| pad(&source[0], pieces * length, fold));
        let cut = self.terms.reshape(padded, &[rows * pieces, length]);
        let partials = self.fold_rows(Kind::RowReduce(fold), cut);
        let partials = self.terms.reshape(partials, &[rows, pieces]);
        self.reduce_rows(fold, partials)
    }

    /// `source` is `[outputs, extent]` with the outputs next to each other in memory.
    fn reduce_columns(&mut self, fold: Fold, source: Id) -> Id {
        let [columns, rows] = [0, 1].map(|dim| self.terms[source].shape[dim]);
        if self.unrolls(rows) {
            return self.fold_rows(Kind::SerialReduce(fold), source);
        }
        let rows_per_chunk = match self.capabilities.multiprocessors {
            // Some four blocks for each multiprocessor, where a block takes about a thousand columns.
            Some(count) => rows.div_ceil((4 * count / columns.div_ceil(1024)).max(1)).max(16),
            None => (8192 / columns).clamp(32, 1024),
        };
        let shape = [rows.div_ceil(rows_per_chunk), columns];
        let (grid, dtype) = (self.terms.permute(source, &[1, 0]), self.terms[source].dtype);
        let partials = self.terms.add(Kind::Partial(fold), &[grid], &shape, dtype, layout::row_major(&shape));
        let partials = self.terms.permute(partials, &[1, 0]);
        match self.capabilities.multiprocessors {
            Some(_) if !self.unrolls(shape[0]) => self.fold_rows(Kind::RowReduce(fold), partials),
            _ => self.reduce_columns(fold, partials),
        }
    }
}

pub(super) fn unrolled_lengths(terms: &Terms) -> u64 {
    let unrolled = terms.list.iter().filter(|term| matches!(term.kind, Kind::SerialReduce(_)));
    unrolled.fold(0, |lengths, term| lengths | 1 << terms[term.inputs[0]].shape[1])
}

/// Lengthens the rows with the fold's identity.
fn pad(rows: &Value, length: usize, fold: Fold) -> Value {
    let padded = rows.slice(1, 0, 1, length);
    if fold == Fold::Sum || length == rows.shape[1] {
        return padded;
    }
    let real = Value::constant(1, &rows.shape[1..], DType::Bool, rows.device).slice(0, 0, 1, length);
    real.select(&padded, &rows.literal(fold.identity(rows.dtype)))
}
