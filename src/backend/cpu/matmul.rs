//! Matmul. Large matrices go to matrixmultiply, in a few large tiles because each call packs its operands anew.

use super::{
    matrix::Matrix,
    panels::{DEPTH, Panels, ROWS, WIDEST_PANEL},
    parallel::{self, cut},
    scratch::{LINE, with_scratch},
};
use crate::{backend::Bindings, dtype::DType, ir::plan::Call, layout};

/// Below this many multiplications, sharing costs more than it saves.
pub(super) const PARALLEL_PRODUCTS: usize = 1 << 19;
/// A right matrix of up to this many elements stays in the L2 cache, so the left one needs no packing.
const SMALL_MATRIX: usize = 1 << 17;
/// The longest side of a tile that is converted from halves, or that is not written in place.
const SCRATCH_SIDE: usize = 512;

type Gemm<T> =
    unsafe fn(usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize);

/// `c = a · b + bias`
#[derive(Clone, Copy)]
struct Product {
    a: Matrix,
    b: Matrix,
    bias: Option<Matrix>,
    c: Matrix,
}

pub(super) fn run(call: &Call, bindings: &Bindings) {
    let product = |batch: usize| {
        let [a, b, c] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]].map(|x| Matrix::of(x, bindings, batch));
        let bias = call.inputs.get(2).map(|bias| Matrix::flat(bias, bindings, c.columns).repeated(c.rows));
        let product = Product { a, b, bias, c };
        // A few rows times a layer's weights: those are then read once, where they lie.
        if c.rows <= LINE && b.len() > SMALL_MATRIX && b.per_row == 1 && c.dtype != DType::F64 {
            product.t()
        } else {
            product
        }
    };
    let Product { a, b, c, .. } = product(0);
    let batches = layout::numel(&call.outputs[0].shape) / c.len();
    let is_small = b.len() <= SMALL_MATRIX || c.columns <= LINE || c.rows <= 2 * ROWS;
    let threads = parallel::threads(batches * c.len() * a.columns >= PARALLEL_PRODUCTS);

    let (mut down, mut across) = (1, 1);
    while batches * down * across < threads {
        *(if c.rows / down >= c.columns / across { &mut down } else { &mut across }) *= 2;
    }
    let longest = if a.dtype.is_half() || c.per_column != 1 { SCRATCH_SIDE } else { usize::MAX };
    let height = c.rows.div_ceil(down).next_multiple_of(LINE).min(longest);
    let width = c.columns.div_ceil(across).next_multiple_of(LINE).min(longest);
    let (down, across) = (c.rows.div_ceil(height), c.columns.div_ceil(width));

    parallel::for_each(batches * down * across, threads, &|task| {
        let Product { a, b, bias, c } = product(task / (down * across));
        let (row, column) = (task / across % down * height, task % across * width);
        let (rows, columns) = (row..c.rows.min(row + height), column..c.columns.min(column + width));
        let tile = |matrix: Matrix| matrix.with_rows(rows.clone()).with_columns(columns.clone());
        let (a, b) = (a.with_rows(rows.clone()), b.with_columns(columns.clone()));
        // SAFETY: the tile lies within each operand, and no other task writes its part of `c`.
        unsafe { Product { a, b, bias: bias.map(tile), c: tile(c) }.compute(is_small) }
    });
}

impl Product {
    fn t(self) -> Product {
        Product { a: self.b.t(), b: self.a.t(), bias: self.bias.map(Matrix::t), c: self.c.t() }
    }

    unsafe fn compute(self, is_small: bool) {
        let Product { a, b, bias, c } = self;
        if c.dtype == DType::F64 {
            // SAFETY: the caller vouches for the matrices.
            return unsafe { gemm(matrixmultiply::dgemm, a, b, c, false) };
        }
        let (is_half, in_place) = (a.dtype.is_half(), c.dtype == DType::F32 && c.per_column == 1);
        let depth = if is_half || is_small { a.columns.min(DEPTH) } else { a.columns };
        let width = if is_small { c.columns.min(WIDEST_PANEL) } else { c.columns };
        let lengths = [
            if in_place { 0 } else { c.len() },
            if is_half { a.rows * depth } else { 0 },
            if is_half || is_small { Panels::room(depth * width) } else { 0 },
        ];
        // SAFETY: the caller vouches for the matrices.
        with_scratch(lengths, |[own_sums, left, right]| unsafe {
            let sums = if in_place { c } else { Matrix::dense(own_sums, c.rows, c.columns) };
            if let Some(bias) = bias {
                for row in 0..c.rows {
                    bias.with_rows(row..row + 1).copy_into(std::slice::from_raw_parts_mut(sums.at(row, 0), c.columns));
                }
            }
            for terms in cut(0..a.columns, depth) {
                let add = bias.is_some() || terms.start > 0;
                let (a, b) = (a.with_columns(terms.clone()).widened(left), b.with_rows(terms));
                for columns in cut(0..c.columns, width) {
                    let (b, sums) = (b.with_columns(columns.clone()), sums.with_columns(columns));
                    match is_small {
                        true => Panels::pack(b, right).multiply(a, sums, add),
                        false => gemm(matrixmultiply::sgemm, a, b.widened(right), sums, add),
                    }
                }
            }
            if !in_place {
                c.fill_from(own_sums);
            }
        });
    }
}

unsafe fn gemm<T: From<u8>>(gemm: Gemm<T>, a: Matrix, b: Matrix, c: Matrix, add: bool) {
    let (m, k, n, one, keep) = (a.rows, a.columns, b.columns, T::from(1), T::from(add.into()));
    let [(a, a_row, a_column), (b, b_row, b_column), (c, c_row, c_column)] =
        [a, b, c].map(|matrix| (matrix.at::<T>(0, 0), matrix.per_row, matrix.per_column));
    // SAFETY: the caller vouches for the matrices, which hold `T`.
    unsafe { gemm(m, k, n, one, a, a_row, a_column, b, b_row, b_column, keep, c, c_row, c_column) }
}
