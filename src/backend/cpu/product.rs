//! One thread's matrix product, in blocks that fit the caches.

use super::{
    matrix::Matrix,
    panels::{DEPTH, Panels, ROWS, panel_columns},
    parallel::cut,
    scratch::{LINE, with_scratch},
    simd::Width,
    transpose::CLASHING_STRIDE,
};
use crate::dtype::DType;
use std::ops::Range;

/// A block of the left matrix stays in the L2 cache while it meets all the panels of a block of the right.
const BLOCK_ROWS: usize = 16 * ROWS;
const BLOCK_COLUMNS: usize = 768;
/// A block of the left matrix that meets this many columns is worth a copy that has no gaps.
const COPIED_COLUMNS: usize = 256;
/// With few rows, the right matrix is packed a panel at a time, and used while it is in the nearest caches.
const THIN_ROWS: usize = 2 * BLOCK_ROWS;
/// The longest side of a result that is summed apart and then copied.
const SCRATCH_SIDE: usize = 512;
/// A right matrix of over this many elements does not stay in the L2 cache.
const SMALL_MATRIX: usize = 1 << 17;
/// And one of up to this many stays in the L1 cache.
const SMALL_PANELS: usize = 1 << 12;
/// A product of up to so many multiplications is never cut.
pub(super) const SMALL_PRODUCT: usize = 1 << 15;

/// `c = a · b + bias`
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub a: Matrix,
    pub b: Matrix,
    pub bias: Option<Matrix>,
    pub c: Matrix,
}

impl Product {
    /// Its multiplications.
    pub fn work(&self) -> usize {
        self.c.len() * self.a.columns.max(1)
    }

    /// A few rows times a layer's weights are transposed: the weights are then read once, where they lie.
    pub fn oriented(self) -> Product {
        let Product { a, b, bias, c } = self;
        let is_large = b.len() > SMALL_MATRIX || (c.rows >= LINE && c.columns.min(b.rows) >= 4 * c.rows);
        match c.rows <= 3 * LINE && is_large && b.per_row == 1 && c.dtype != DType::F64 {
            true => Product { a: b.t(), b: a.t(), bias: bias.map(Matrix::t), c: c.t() },
            false => self,
        }
    }

    pub fn longest_side(&self) -> usize {
        if is_in_place(self.c) { usize::MAX } else { SCRATCH_SIDE }
    }

    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Product {
        let tile = |matrix: Matrix| matrix.with_rows(rows.clone()).with_columns(columns.clone());
        let (bias, c) = (self.bias.map(tile), tile(self.c));
        Product { a: self.a.with_rows(rows), b: self.b.with_columns(columns), bias, c }
    }

    pub unsafe fn compute(self) {
        let Product { a, b, bias, c } = self;
        if c.dtype == DType::F64 {
            // SAFETY: the caller vouches for the matrices.
            return unsafe { self.compute_in_f64() };
        }
        if self.is_one_block() {
            // SAFETY: the caller vouches for the matrices.
            let multiply = |[panels]: [&mut [f32]; 1]| unsafe { Panels::pack(b, panels).multiply_onto(bias, a, c) };
            return with_scratch([Panels::room(b.len())], multiply);
        }
        let prefetches = is_thin(c) && b.len() > SMALL_MATRIX;
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            accumulate(a, bias, c, &|terms, columns, memory| {
                let block = |top: usize, left: usize| {
                    b.with_rows(top..b.rows.min(top + terms.len()))
                        .with_columns(left..b.columns.min(left + columns.len()))
                };
                let next =
                    || if columns.end < b.columns { block(terms.start, columns.end) } else { block(terms.end, 0) };
                Panels::pack(block(terms.start, columns.start), memory).before(prefetches.then(next))
            });
        }
    }

    /// Whether it is one block as it lies. The bits are the same either way.
    fn is_one_block(&self) -> bool {
        let Product { a, b, bias, c } = *self;
        let is_plain = |matrix: Matrix| matrix.dtype == DType::F32 && matrix.per_column == 1;
        let fits = self.work() <= SMALL_PRODUCT && (1..=SMALL_PANELS).contains(&b.len()) && a.columns <= DEPTH;
        fits && a.dtype == DType::F32 && is_plain(c) && bias.is_none_or(is_plain)
    }

    unsafe fn compute_in_f64(self) {
        let (m, k, n) = (self.a.rows, self.a.columns, self.b.columns);
        let [(a, a_row, a_column), (b, b_row, b_column), (c, c_row, c_column)] =
            [self.a, self.b, self.c].map(|matrix| (matrix.at::<f64>(0, 0), matrix.per_row, matrix.per_column));
        // SAFETY: the caller vouches for the matrices.
        unsafe { matrixmultiply::dgemm(m, k, n, 1.0, a, a_row, a_column, b, b_row, b_column, 0.0, c, c_row, c_column) }
    }
}

fn is_thin(c: Matrix) -> bool {
    c.rows <= THIN_ROWS
}

fn is_in_place(c: Matrix) -> bool {
    !c.dtype.is_half() && c.per_column == 1
}

/// Packs some rows and columns of a right matrix into this memory.
type Pack<'a> = dyn Fn(Range<usize>, Range<usize>, &mut [f32]) -> Panels<'_> + 'a;

/// A product in `f32`, wherever its right matrix comes from.
pub(super) unsafe fn accumulate(a: Matrix, bias: Option<Matrix>, c: Matrix, pack: &Pack<'_>) {
    let (in_place, depth) = (is_in_place(c), a.columns.clamp(1, DEPTH));
    let is_thin = is_thin(c);
    let [height, width] =
        if is_thin { [THIN_ROWS, panel_columns(Width::current())] } else { [BLOCK_ROWS, BLOCK_COLUMNS] };
    let stays_near = is_thin && a.per_column == 1 && a.per_row % CLASHING_STRIDE != 0;
    let clashes = a.per_column % (CLASHING_STRIDE / 2) == 0 && 2 * c.columns >= COPIED_COLUMNS;
    let (width, copies) = (width.min(c.columns), clashes || (c.columns >= COPIED_COLUMNS && !stays_near));
    let lengths = [if in_place { 0 } else { c.len() }, height * depth, Panels::room(depth * width)];
    // SAFETY: the caller vouches for the matrices.
    with_scratch(lengths, |[own_sums, left, right]| unsafe {
        let sums = if in_place { c } else { Matrix::dense(own_sums, c.rows, c.columns) };
        let is_readable = |bias: &Matrix| bias.dtype == DType::F32 && bias.per_column == 1 && a.columns > 0;
        let read_in_place = bias.filter(is_readable);
        for row in (0..c.rows).take_while(|_| read_in_place.is_none() && (bias.is_some() || a.columns == 0)) {
            let sums = std::slice::from_raw_parts_mut(sums.at(row, 0), c.columns);
            match bias {
                Some(bias) => _ = bias.with_rows(row..row + 1).copy_into(sums),
                None => sums.fill(0.0),
            }
        }
        for terms in cut(0..a.columns, depth) {
            let base = if terms.start > 0 { Some(sums) } else { read_in_place.or(bias.and(Some(sums))) };
            let a = a.with_columns(terms.clone());
            let mut near = |block: Matrix| if copies { block.copy_into(left) } else { block.widened(left) };
            let whole = is_thin.then(|| near(a));
            for columns in cut(0..c.columns, width) {
                let panels = pack(terms.clone(), columns.clone(), right);
                for rows in cut(0..c.rows, height) {
                    let block = whole.unwrap_or_else(|| near(a.with_rows(rows.clone())));
                    let tile = |matrix: Matrix| matrix.with_rows(rows.clone()).with_columns(columns.clone());
                    panels.multiply_onto(base.map(tile), block, tile(sums));
                }
            }
        }
        if !in_place {
            c.fill_from(own_sums);
        }
    });
}
