//! Sliding windows, and their transpose, which is written as a gather so that it needs no atomics.

use super::Value;
use crate::{
    ir::op::{Axes, Combiner, Window},
    layout::Sizes,
};

/// Up to this many terms are added as maps, which fuse into whatever reads the sum, in any layout.
const UNROLLED_TERMS: usize = 8;

impl Value {
    /// Replaces `dim` by `[count, len]`. Elements outside the source are zero.
    pub fn windows(&self, dim: usize, window: Window, count: usize) -> Value {
        let padded = self.slice(dim, -(window.padding as i64), 1, self.shape[dim] + window.padding);
        padded.unfold(dim, [count, window.len], window.stride as i64, window.dilation as i64)
    }

    /// Replaces `[count, len]` at `dim` by `size` sums, each of the elements that [`Value::windows`] takes from there.
    pub fn overlap_add(&self, dim: usize, window: Window, size: usize) -> Value {
        let Window { len, stride, padding, dilation } = window;
        let count = self.shape[dim];
        // Each window is cut into `terms` blocks of `width`, and block `t` of window `i` lands on block `i + t·shift`.
        let (source, width, shift) = if dilation == 1 || len == 1 {
            (self.widened(), stride, 1)
        } else {
            let spaced = self.widened().regrouped(dim, 1, &[count, 1]).slice(dim + 1, 0, 1, stride);
            (spaced.regrouped(dim, 2, &[count * stride]), 1, dilation as i64)
        };
        let (terms, blocks) = (len.div_ceil(width), (size + padding).div_ceil(width));
        let sum = if terms <= UNROLLED_TERMS {
            let term = |t: i64| source.slice(dim + 1, t * width as i64, 1, width).slice(dim, -t * shift, 1, blocks);
            (1..terms as i64).fold(term(0), |sum, t| sum + term(t))
        } else {
            let flat =
                source.slice(dim + 1, 0, 1, terms * width).regrouped(dim, 2, &[source.shape[dim] * terms, width]);
            let diagonals = flat.unfold(dim, [blocks, terms], terms as i64, 1 - shift * terms as i64);
            diagonals.reduce(Combiner::Sum, Axes::one(dim + 1)).regrouped(dim, 2, &[blocks])
        };
        sum.regrouped(dim, 2, &[blocks * width]).slice(dim, padding as i64, 1, size).cast(self.dtype)
    }

    /// The sum along `dim`, which is dropped.
    pub fn sum_of_terms(&self, dim: usize) -> Value {
        let sum = match self.shape[dim] {
            terms @ 1..=UNROLLED_TERMS => {
                let term = |t: usize| self.slice(dim, t as i64, 1, 1);
                (1..terms).fold(term(0), |sum, t| sum + term(t))
            }
            _ => self.reduce(Combiner::Sum, Axes::one(dim)),
        };
        sum.regrouped(dim, 1, &[])
    }

    /// Reshapes the `dims` dimensions from `first` on to `sizes`.
    pub fn regrouped(&self, first: usize, dims: usize, sizes: &[usize]) -> Value {
        let (before, after) = (&self.shape[..first], &self.shape[first + dims..]);
        self.reshape(&before.iter().chain(sizes).chain(after).copied().collect::<Sizes>())
    }
}
