//! A few rows times a quantised matrix, which is read once and never unpacked.
//!
//! A code is masked where it lies in its quad, and its activation is divided by that power of two beforehand. A group's
//! scale and offset meet only its sums.

use super::{
    strips::{AHEAD, Strips},
    words::{Words, with_words},
};
use crate::{
    backend::cpu::{
        matrix::Matrix,
        parallel,
        scratch::with_scratch,
        simd::{Vector, prefetch, widest},
    },
    ir::packing::{QUAD, STRIP},
};
use std::{array, ops::Range};

/// The vectors of the weight's rows that are summed side by side, which hides the latency of an addition.
const VECTORS: usize = 4;
/// The weight's rows in a task.
const TASK: usize = VECTORS * STRIP;
/// The last code is shifted down, as it may have the word's sign.
const FACTORS: [f32; QUAD] = [1.0, 1.0 / 256.0, 1.0 / 65536.0, 1.0];

struct Job<'a> {
    weight: Strips,
    /// The activations times their factors, and the sum of each group of them without.
    scaled: &'a [f32],
    totals: &'a [f32],
    result: Matrix,
}

pub(super) unsafe fn multiply(x: Matrix, weight: Strips, result: Matrix, threads: usize) {
    let group = weight.packing.group();
    with_scratch([x.len(), x.len() / group], |[scaled, totals]| {
        // SAFETY: the caller vouches for the matrix.
        unsafe { x.copy_into(scaled) };
        widest(
            #[inline(always)]
            || {
                for (total, own) in totals.iter_mut().zip(scaled.chunks_exact_mut(group)) {
                    let mut sums = [0.0; QUAD];
                    for quad in own.as_chunks_mut::<QUAD>().0 {
                        sums = array::from_fn(|at| sums[at] + quad[at]);
                        *quad = array::from_fn(|at| quad[at] * FACTORS[at]);
                    }
                    *total = sums.iter().sum();
                }
            },
        );
        let job = Job { weight, scaled, totals, result };
        parallel::for_each(result.columns.div_ceil(TASK), threads, &|task| {
            let columns = task * TASK..result.columns.min((task + 1) * TASK);
            // SAFETY: the caller vouches for the matrices, and no other task writes these columns.
            unsafe { with_words!(V => job.run::<V>(columns)) }
        });
    });
}

impl Job<'_> {
    #[inline(always)]
    unsafe fn run<V: Words>(&self, columns: Range<usize>) {
        for column in columns.step_by(VECTORS * V::LANES) {
            let mut row = 0;
            while row < self.result.rows {
                // SAFETY: the caller vouches for the matrices and the width.
                row += unsafe {
                    match self.result.rows - row {
                        1 => self.sum::<V, 1>(row, column),
                        // Only the widest vectors come with the registers for more.
                        3.. if V::LANES == STRIP => self.sum::<V, 4>(row, column),
                        _ => self.sum::<V, 2>(row, column),
                    }
                };
            }
        }
    }

    /// The results from this row and column on. Those past an edge repeat the last. Gives `R`.
    #[inline(always)]
    unsafe fn sum<V: Words, const R: usize>(&self, first_row: usize, first_column: usize) -> usize {
        let Job { weight, result, .. } = self;
        let (packing, quads) = (weight.packing, weight.packing.group() / QUAD);
        let (terms, groups) = (self.scaled.len() / result.rows, self.totals.len() / result.rows);
        let rows: [usize; R] = array::from_fn(|at| (first_row + at).min(result.rows - 1));
        let (mut scaled, mut totals) = (self.scaled.as_ptr(), self.totals.as_ptr());
        let columns: [usize; VECTORS] =
            array::from_fn(|at| (first_column + at * V::LANES).min(result.columns - V::LANES));
        let (mut blocks, in_block) = (columns.map(|column| weight.rows(column, 0)), packing.block() / packing.group());
        // SAFETY: the caller vouches for the matrices and the width.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; R];
            for _ in 0..weight.blocks {
                for group in 0..in_block {
                    let mut own = [[V::splat(0.0); VECTORS]; R];
                    for quad in group * quads..(group + 1) * quads {
                        let mut words = [V::splat(0.0); VECTORS];
                        for at in 0..VECTORS {
                            words[at] = blocks[at].quad(packing.bits(), quad);
                            prefetch(blocks[at].codes(quad * packing.bits() / 8).wrapping_add(AHEAD));
                        }
                        for byte in 0..QUAD {
                            for (at, word) in words.into_iter().enumerate() {
                                let code = match byte {
                                    3 => word.down(24).and(packing.mask()).floats(),
                                    _ => word.and(packing.mask() << (8 * byte)).floats(),
                                };
                                for row in 0..R {
                                    let x = V::splat(scaled.add(rows[row] * terms + byte).read());
                                    own[row][at] = code.mul_add(x, own[row][at]);
                                }
                            }
                        }
                        scaled = scaled.add(QUAD);
                    }
                    for at in 0..VECTORS {
                        let [scale, offset] = weight.scale_and_offset::<V>(blocks[at], group);
                        for row in 0..R {
                            let total = V::splat(totals.add(rows[row] * groups).read());
                            sums[row][at] = own[row][at].mul_add(scale, offset.mul_add(total, sums[row][at]));
                        }
                    }
                    totals = totals.add(1);
                }
                for rows in &mut blocks {
                    rows.block = rows.block.wrapping_add(weight.fields.end);
                }
            }
            for (row, sums) in rows.into_iter().zip(sums) {
                columns.into_iter().zip(sums).for_each(|(column, sum)| Vector::store(sum, result.at(row, column)));
            }
        }
        R
    }
}
