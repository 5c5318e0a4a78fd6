//! A chunk of keys or values, ready to be multiplied with each row of a block.

use super::super::{fused::fold, matrix::Matrix, panels::Panels, scratch::LINE, simd::widest};
use std::slice;

/// For this many queries of a group, transposing the keys would take longer than the products do.
const FEW_QUERIES: usize = 8;
/// Unless each query has under this many features to itself: a short product is mostly the folding of its lanes.
const FEATURES_PER_QUERY: usize = 8;

pub(super) enum Transposed<'a> {
    Packed(Panels<'a>),
    /// Not transposed after all: `f32`, with adjacent columns.
    Rows(Matrix),
}

impl<'a> Transposed<'a> {
    pub unsafe fn new(chunk: Matrix, queries: usize, memory: &'a mut [f32]) -> Transposed<'a> {
        let are_few = queries <= FEW_QUERIES.min(chunk.columns / FEATURES_PER_QUERY);
        // SAFETY: the caller vouches for the chunk.
        unsafe {
            match are_few && chunk.per_column == 1 && chunk.per_row != 1 {
                true => Self::Rows(chunk.widened(memory)),
                false => Self::Packed(Panels::pack(chunk.t(), memory)),
            }
        }
    }

    /// Writes the products of each row of `left`, which is dense, with the chunk's from `first` on.
    pub unsafe fn multiply(&self, left: Matrix, first: usize, products: Matrix) {
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            match *self {
                Self::Packed(panels) => panels.part_from(0, first).multiply(left, products, false),
                Self::Rows(chunk) => widest(
                    #[inline(always)]
                    || {
                        let row_of = |matrix: Matrix, row| slice::from_raw_parts(matrix.at(row, 0), matrix.columns);
                        for key in 0..products.columns {
                            for query in 0..left.rows {
                                *products.at(query, key) = dot(row_of(left, query), row_of(chunk, first + key));
                            }
                        }
                    },
                ),
            }
        }
    }
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LINE>(), b.as_chunks::<LINE>());
    let mut sums = [0.0; LINE];
    for (a, b) in a.iter().zip(b) {
        for at in 0..LINE {
            sums[at] = a[at].mul_add(b[at], sums[at]);
        }
    }
    let mut sum = fold(0.0, &sums, |a, b| a + b);
    for (a, &b) in a_rest.iter().zip(b_rest) {
        sum = a.mul_add(b, sum);
    }
    sum
}
