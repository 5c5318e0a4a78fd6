//! Matmul on matrixmultiply, cut into a few large tiles because each call packs its operands anew.

use super::{parallel, pointer};
use crate::{
    DType,
    backend::Bindings,
    plan::{Call, Operand},
};
use std::slice;

/// Below this many multiplications, waking a thread costs more than it saves.
const PARALLEL_PRODUCTS: usize = 1 << 20;
/// Tiles begin at multiples of every micro-kernel's size.
const GRAIN: usize = 16;

type Gemm<T> =
    unsafe fn(usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize);

pub(super) fn run(call: &Call, bindings: &Bindings) {
    match call.outputs[0].dtype {
        DType::F64 => multiply(call, bindings, matrixmultiply::dgemm),
        _ => multiply(call, bindings, matrixmultiply::sgemm),
    }
}

/// The batch's, the row's and the column's.
fn strides(operand: &Operand) -> [isize; 3] {
    match *operand.strides {
        [batch, row, column] => [batch, row, column].map(|stride| stride as isize),
        _ => [0, operand.strides[0] as isize, operand.strides[1] as isize],
    }
}

fn multiply<T: Copy + From<u8>>(call: &Call, bindings: &Bindings, gemm: Gemm<T>) {
    let (a, b, c) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
    let rank = c.shape.len();
    let (m, k, n) = (c.shape[rank - 2], a.shape[rank - 1], c.shape[rank - 1]);
    let batches = if rank == 3 { c.shape[0] } else { 1 };
    let worth_sharing = batches * m * k * n >= PARALLEL_PRODUCTS;

    let (mut down, mut across) = (1, 1);
    while worth_sharing && batches * down * across < rayon::current_num_threads() {
        *(if m / down >= n / across { &mut down } else { &mut across }) *= 2;
    }
    let (height, width) = (m.div_ceil(down).next_multiple_of(GRAIN), n.div_ceil(across).next_multiple_of(GRAIN));
    let (down, across) = (m.div_ceil(height), n.div_ceil(width));

    parallel::for_each(batches * down * across, worth_sharing, &|task| {
        let (batch, row, column) = (task / (down * across), task / across % down * height, task % across * width);
        let (rows, columns) = (height.min(m - row), width.min(n - column));
        let corner = |operand: &Operand, row: usize, column: usize| {
            let [per_batch, per_row, per_column] = strides(operand);
            let offset = batch as isize * per_batch + row as isize * per_row + column as isize * per_column;
            (pointer::<T>(bindings.address(operand.place)).wrapping_offset(offset), per_row, per_column)
        };
        let ((a, a_row, a_column), (b, b_row, b_column)) = (corner(a, row, 0), corner(b, 0, column));
        let (c, c_row, _) = corner(c, row, column);
        // SAFETY: the tile lies within each operand, and no other task writes its part of `c`.
        unsafe {
            if let Some(bias) = call.inputs.get(2) {
                let bias = slice::from_raw_parts(pointer::<T>(bindings.address(bias.place)).add(column), columns);
                (0..rows as isize)
                    .for_each(|row| c.offset(row * c_row).copy_from_nonoverlapping(bias.as_ptr(), columns));
            }
            let keep = T::from(u8::from(call.inputs.len() == 3));
            gemm(rows, k, columns, T::from(1), a, a_row, a_column, b, b_row, b_column, keep, c, c_row, 1);
        }
    });
}
