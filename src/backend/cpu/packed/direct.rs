//! A few rows times a quantised matrix, which is read once and never unpacked.
//!
//! A code is masked where it lies in its word, and its activation is divided by that power of two beforehand. So each
//! takes three instructions, whatever its bits. A group's scale and offset meet only its sums.

use super::{
    strips::Strips,
    words::{Words, with_words},
};
use crate::{
    backend::cpu::{
        matrix::Matrix,
        parallel,
        scratch::with_scratch,
        simd::{Vector, prefetch, widest},
    },
    ir::packing::{Packing, STRIP},
};
use smallvec::SmallVec;
use std::{array, ops::Range};

/// The vectors of the weight's rows that are summed side by side, which hides the latency of an addition.
const VECTORS: usize = 4;
/// The weight's rows in a task.
const TASK: usize = VECTORS * STRIP;
/// In words.
const AHEAD: usize = 256;

/// The codes of one group that start in one word.
struct Piece {
    /// Counted from the period's first; likewise the columns.
    word: usize,
    /// Those whose codes end below the word's highest bit.
    masked: Range<usize>,
    /// Where the code that has that bit starts, if it is the next column's.
    top: Option<u32>,
}

/// A run of whole groups and whole words, after which the places of the codes repeat.
struct Period {
    /// By column; likewise the factors of the activations.
    masks: SmallVec<[u32; 128]>,
    factors: SmallVec<[f32; 128]>,
    groups: SmallVec<[SmallVec<[Piece; 32]>; 2]>,
}

impl Period {
    fn of(packing: Packing) -> Period {
        let (bits, mut period) =
            (packing.bits(), Period { masks: SmallVec::new(), factors: SmallVec::new(), groups: SmallVec::new() });
        for column in 0..packing.group().max(32) {
            let (word, shift) = (column * bits / 32, (column * bits % 32) as u32);
            if column % packing.group() == 0 {
                period.groups.push(SmallVec::new());
            }
            let pieces = period.groups.last_mut().expect("the first column starts one");
            if pieces.last().is_none_or(|piece| piece.word != word) {
                pieces.push(Piece { word, masked: column..column, top: None });
            }
            let (piece, is_top) = (pieces.last_mut().expect("one was pushed"), shift as usize + bits >= 32);
            match is_top {
                true => piece.top = Some(shift),
                false => piece.masked.end += 1,
            }
            period.masks.push(packing.mask() << shift);
            period.factors.push(if is_top { 1.0 } else { f32::from_bits((127 - shift) << 23) });
        }
        period
    }
}

struct Job<'a> {
    weight: Strips,
    period: Period,
    /// The activations times their factors, and the sum of each group of them without.
    scaled: &'a [f32],
    totals: &'a [f32],
    result: Matrix,
}

pub(super) unsafe fn multiply(x: Matrix, weight: Strips, result: Matrix, threads: usize) {
    let (period, group) = (Period::of(weight.packing), weight.packing.group());
    with_scratch([x.len(), x.len() / group], |[scaled, totals]| {
        // SAFETY: the caller vouches for the matrix.
        unsafe { x.copy_into(scaled) };
        widest(
            #[inline(always)]
            || {
                for (total, own) in totals.iter_mut().zip(scaled.chunks_exact(group)) {
                    let add = |sums: [f32; 4], terms: &[f32; 4]| array::from_fn(|at| sums[at] + terms[at]);
                    let [a, b, c, d] = own.as_chunks().0.iter().fold([0.0; 4], add);
                    *total = (a + b) + (c + d);
                }
                for own in scaled.chunks_exact_mut(period.factors.len()) {
                    own.iter_mut().zip(&period.factors).for_each(|(x, factor)| *x *= factor);
                }
            },
        );
        let job = Job { weight, period, scaled, totals, result };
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

    /// The results from this row and column on. Those past an edge repeat the last, and are not stored. Gives `R`.
    #[inline(always)]
    unsafe fn sum<V: Words, const R: usize>(&self, first_row: usize, first_column: usize) -> usize {
        let Job { weight, period, result, .. } = self;
        let (packing, length) = (weight.packing, period.masks.len());
        let (terms, groups) = (self.scaled.len() / result.rows, self.totals.len() / result.rows);
        let rows: [usize; R] = array::from_fn(|at| (first_row + at).min(result.rows - 1));
        let (mut scaled, mut totals) = (self.scaled.as_ptr(), self.totals.as_ptr());
        let columns: [usize; VECTORS] =
            array::from_fn(|at| (first_column + at * V::LANES).min(result.columns - V::LANES));
        let (mut blocks, periods) = (columns.map(|column| weight.rows(column, 0)), packing.block() / length);
        // SAFETY: the caller vouches for the matrices and the width, and the period's pieces lie within it.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; R];
            for _ in 0..weight.blocks {
                let mut group = 0;
                for turn in 0..periods {
                    for pieces in &period.groups {
                        let mut own = [[V::splat(0.0); VECTORS]; R];
                        macro_rules! add {
                            ($column:expr, $at:ident => $code:expr) => {
                                for $at in 0..VECTORS {
                                    let code = $code.floats();
                                    for row in 0..R {
                                        let x = V::splat(scaled.add(rows[row] * terms + $column).read());
                                        own[row][$at] = code.mul_add(x, own[row][$at]);
                                    }
                                }
                            };
                        }
                        for piece in pieces {
                            let (word, mut words) = (turn * packing.bits() + piece.word, [V::splat(0.0); VECTORS]);
                            for at in 0..VECTORS {
                                words[at] = V::load(blocks[at].codes(word));
                                prefetch(blocks[at].codes(word).wrapping_add(AHEAD));
                            }
                            for column in piece.masked.clone() {
                                let mask = period.masks.as_ptr().add(column).read();
                                add!(column, at => words[at].and(mask));
                            }
                            match piece.top {
                                None => {}
                                Some(shift) if shift as usize + packing.bits() == 32 => {
                                    add!(piece.masked.end, at => words[at].shifted(shift));
                                }
                                Some(shift) => {
                                    add!(piece.masked.end, at => {
                                        words[at].joined(V::load(blocks[at].codes(word + 1)), shift).and(packing.mask())
                                    });
                                }
                            }
                        }
                        for at in 0..VECTORS {
                            let [scale, offset] = weight.scale_and_offset::<V>(blocks[at], group);
                            for row in 0..R {
                                let total = V::splat(totals.add(rows[row] * groups).read());
                                sums[row][at] = own[row][at].mul_add(scale, offset.mul_add(total, sums[row][at]));
                            }
                        }
                        (group, totals) = (group + 1, totals.add(1));
                    }
                    scaled = scaled.add(length);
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
