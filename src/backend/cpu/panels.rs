//! Products of matrices that fit the cache. Only the right one is packed, and it can serve many products.
//!
//! Each sum runs in the same order whatever the width of the vectors and however the result is cut.

use super::{
    matrix::Matrix,
    parallel::cut,
    prefetch::Prefetcher,
    scratch::LINE,
    simd::{self, Vector, Width},
};
use crate::dtype::DType;
use std::{array, ops::Range};

/// The rows of the result that are in registers at once.
pub(super) const ROWS: usize = 6;
/// And those at the end of a matrix, where up to four are left.
const LAST_ROWS: usize = 2;
/// A multiple of a panel's columns, at every width.
pub(super) const WIDEST_PANEL: usize = 64;
/// Terms are added in blocks of this many, which keeps a panel's block near the core and a long sum accurate.
pub(super) const DEPTH: usize = 384;

/// A matrix as row-major strips of a few vectors' width.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    memory: &'a [f32],
    /// Those before it are passed over.
    first_row: usize,
    rows: usize,
    columns: usize,
    width: Width,
    /// What is packed next.
    next: Option<Matrix>,
}

/// As many as leave [`ROWS`] rows of sums in the registers.
pub(super) fn panel_columns(width: Width) -> usize {
    match width {
        #[cfg(target_arch = "x86_64")]
        Width::Avx512 => WIDEST_PANEL,
        _ => 16,
    }
}

impl<'a> Panels<'a> {
    /// The memory that a matrix of this many elements needs. The last vector may reach past them.
    pub fn room(elements: usize) -> usize {
        elements + LINE
    }

    pub unsafe fn pack(matrix: Matrix, memory: &'a mut [f32]) -> Panels<'a> {
        let is_of_lines = matrix.dtype == DType::F32 && matrix.per_column == 1;
        // SAFETY: the caller vouches for the matrix.
        Panels::filled([matrix.rows, matrix.columns], memory, |own, panel| unsafe {
            match own.len() {
                LINE if is_of_lines => copy_rows::<LINE>(matrix.with_columns(own), panel),
                WIDEST_PANEL if is_of_lines => copy_rows::<WIDEST_PANEL>(matrix.with_columns(own), panel),
                _ => _ = matrix.with_columns(own).copy_into(panel),
            }
        })
    }

    /// `fill` writes some of the columns, in row-major order.
    pub fn filled(
        [rows, columns]: [usize; 2],
        memory: &'a mut [f32],
        fill: impl Fn(Range<usize>, &mut [f32]),
    ) -> Panels<'a> {
        let width = Width::current();
        for panel in cut(0..columns, panel_columns(width)) {
            fill(panel.clone(), &mut memory[panel.start * rows..]);
        }
        // Leftovers might be subnormal, and so slow.
        memory[rows * columns..Panels::room(rows * columns)].fill(0.0);
        Panels { memory, first_row: 0, rows, columns, width, next: None }
    }

    /// The same, with each of the matrix's rows in the place that `order` gives it.
    pub unsafe fn pack_in_order(matrix: Matrix, order: impl Fn(usize) -> usize, memory: &'a mut [f32]) -> Panels<'a> {
        let (Matrix { rows, columns, .. }, width, mut block) = (matrix, Width::current(), [0.0; LINE * WIDEST_PANEL]);
        for panel in cut(0..columns, panel_columns(width)) {
            for some in cut(0..rows, LINE) {
                // SAFETY: the caller vouches for the matrix.
                unsafe { matrix.with_columns(panel.clone()).with_rows(some.clone()).copy_into(&mut block) };
                for (row, elements) in some.zip(block.chunks_exact(panel.len())) {
                    memory[panel.start * rows + order(row) * panel.len()..][..panel.len()].copy_from_slice(elements);
                }
            }
        }
        memory[matrix.len()..Panels::room(matrix.len())].fill(0.0);
        Panels { memory, first_row: 0, rows, columns, width, next: None }
    }

    /// The part from this row and column on. The column starts a panel.
    pub fn part_from(self, row: usize, column: usize) -> Panels<'a> {
        assert!(column.is_multiple_of(WIDEST_PANEL));
        let memory = &self.memory[column * self.rows..];
        Panels { memory, first_row: self.first_row + row, columns: self.columns - column, ..self }
    }

    /// A product with them then brings this matrix into the cache as it goes, so that packing it waits for no memory.
    pub fn before(self, next: Option<Matrix>) -> Panels<'a> {
        Panels { next, ..self }
    }

    /// Writes or adds `left · self` to `sums`, from the corner of `self` that their sizes give.
    ///
    /// Both are `f32`, and the columns of `sums` are adjacent.
    pub unsafe fn multiply(&self, left: Matrix, sums: Matrix, add: bool) {
        // SAFETY: the caller vouches for the matrices.
        unsafe { self.multiply_onto(add.then_some(sums), left, sums) }
    }

    /// The same, added to a `base` of that size and kind.
    pub unsafe fn multiply_onto(&self, base: Option<Matrix>, left: Matrix, sums: Matrix) {
        assert!(self.first_row + left.columns <= self.rows && sums.columns <= self.columns && left.rows == sums.rows);
        // SAFETY: the caller vouches for the matrices, and the processor has the width that was current.
        unsafe {
            match self.width {
                Width::Portable => self.by_vectors::<[f32; 4]>(left, sums, base),
                #[cfg(target_arch = "x86_64")]
                Width::Avx2 => simd::avx2(
                    #[inline(always)]
                    || self.by_vectors::<std::arch::x86_64::__m256>(left, sums, base),
                ),
                #[cfg(target_arch = "x86_64")]
                Width::Avx512 => simd::avx512(
                    #[inline(always)]
                    || self.by_vectors::<std::arch::x86_64::__m512>(left, sums, base),
                ),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_vectors<V: Vector>(&self, left: Matrix, sums: Matrix, base: Option<Matrix>) {
        let panel_columns = panel_columns(self.width);
        let blocks = sums.columns.div_ceil(panel_columns) * left.columns.div_ceil(DEPTH) * (left.rows / ROWS);
        let next = &mut Prefetcher::new(self.next, blocks);
        for columns in cut(0..sums.columns, panel_columns) {
            let per_row = panel_columns.min(self.columns - columns.start);
            for terms in cut(0..left.columns, DEPTH) {
                let panel =
                    self.memory[columns.start * self.rows + (self.first_row + terms.start) * per_row..].as_ptr();
                let base = if terms.start > 0 { Some(sums) } else { base };
                let base = base.map(|base| (base.at::<f32>(0, columns.start).cast_const(), base.per_row));
                let (left, sums) = (left.with_columns(terms), sums.with_columns(columns.clone()));
                // SAFETY: the caller vouches for the matrices, and the panels have room for their last vector.
                unsafe {
                    match columns.len().div_ceil(V::LANES) {
                        1 => strip::<V, 1>(left, (panel, per_row), sums, base, next),
                        2 => strip::<V, 2>(left, (panel, per_row), sums, base, next),
                        3 => strip::<V, 3>(left, (panel, per_row), sums, base, next),
                        _ => strip::<V, 4>(left, (panel, per_row), sums, base, next),
                    }
                }
            }
        }
    }
}

/// With so few instructions for each row, the loads of many rows wait together.
unsafe fn copy_rows<const COLUMNS: usize>(matrix: Matrix, panel: &mut [f32]) {
    let (first, rows) = (matrix.at::<f32>(0, 0), &mut panel.as_chunks_mut::<COLUMNS>().0[..matrix.rows]);
    simd::widest(
        #[inline(always)]
        || {
            for (at, row) in rows.iter_mut().enumerate() {
                // SAFETY: the caller vouches for the matrix, which has so many adjacent `f32`s in each row.
                *row = unsafe { first.offset(at as isize * matrix.per_row).cast::<[f32; COLUMNS]>().read() };
            }
        },
    );
}

/// The product with one panel of `N` vectors, which comes with the distance between its rows.
#[inline(always)]
unsafe fn strip<V: Vector, const N: usize>(
    left: Matrix,
    panel: (*const f32, usize),
    sums: Matrix,
    base: Option<(*const f32, isize)>,
    next: &mut Prefetcher,
) {
    let mut first = 0;
    // SAFETY: the caller vouches for the matrices and the width.
    unsafe {
        while first + 2 * LAST_ROWS < left.rows {
            next.step();
            block::<V, N, ROWS>(left, panel, sums, base, first);
            first += ROWS;
        }
        while first < left.rows {
            block::<V, N, LAST_ROWS>(left, panel, sums, base, first);
            first += LAST_ROWS;
        }
    }
}

/// `M` rows of that, from `first` on. Rows past the last repeat it, and are not stored.
#[inline(always)]
unsafe fn block<V: Vector, const N: usize, const M: usize>(
    left: Matrix,
    (panel, per_row): (*const f32, usize),
    sums: Matrix,
    base: Option<(*const f32, isize)>,
    first: usize,
) {
    let (factors, results) = (left.at::<f32>(0, 0), sums.at::<f32>(0, 0));
    // SAFETY: the caller vouches for the matrices and the width.
    unsafe {
        let rows: [*mut f32; M] =
            array::from_fn(|row| factors.offset((first + row).min(left.rows - 1) as isize * left.per_row));
        for row in first..first + M {
            let results = results.wrapping_offset(row as isize * sums.per_row);
            (0..=N * V::LANES / LINE).for_each(|line| simd::prefetch(results.wrapping_add(line * LINE)));
        }
        let mut block = [[V::splat(0.0); N]; M];
        for term in 0..left.columns {
            for row in 0..M {
                let factor = V::splat(rows[row].offset(term as isize * left.per_column).read());
                for (at, sum) in block[row].iter_mut().enumerate() {
                    *sum = factor.mul_add(V::load(panel.add(term * per_row + at * V::LANES)), *sum);
                }
            }
        }
        for (row, vectors) in block.into_iter().enumerate() {
            if first + row < sums.rows {
                let base = base.map(|(start, per_row)| start.offset((first + row) as isize * per_row));
                put(vectors, results.offset((first + row) as isize * sums.per_row), sums.columns, base);
            }
        }
    }
}

#[inline(always)]
unsafe fn put<V: Vector, const N: usize>(vectors: [V; N], row: *mut f32, columns: usize, base: Option<*const f32>) {
    // SAFETY: the caller vouches for this many columns, which reach into the last vector.
    unsafe {
        for (at, vector) in vectors.into_iter().enumerate() {
            let (to, rest) = (row.add(at * V::LANES), columns - at * V::LANES);
            let base = base.map(|base| base.add(at * V::LANES));
            if at + 1 < N || rest == V::LANES {
                (if let Some(base) = base { V::load(base).mul_add(V::splat(1.0), vector) } else { vector }).store(to);
            } else {
                let mut lanes = [0.0; LINE];
                vector.store(lanes.as_mut_ptr());
                put_lanes(&lanes[..rest], to, base);
            }
        }
    }
}

#[inline(never)]
unsafe fn put_lanes(lanes: &[f32], to: *mut f32, base: Option<*const f32>) {
    for (at, &lane) in lanes.iter().enumerate() {
        // SAFETY: the caller vouches for this many elements.
        unsafe { to.add(at).write(base.map_or(lane, |base| base.add(at).read() + lane)) }
    }
}
