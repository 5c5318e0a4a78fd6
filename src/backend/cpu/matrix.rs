//! A strided matrix in host memory, for the routines to cut into tiles.

use super::{
    element::{self, Runs},
    pointer,
    transpose::transpose,
};
use crate::{
    backend::Bindings,
    dtype::DType,
    ir::{op::Merge, plan::Operand},
    layout,
};
use std::ops::Range;

/// It borrows nothing: whoever reads or writes it vouches for its memory.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    start: *mut u8,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// In elements.
    pub per_row: isize,
    pub per_column: isize,
}

// SAFETY: it is only an address and sizes. Each access is `unsafe`.
unsafe impl Send for Matrix {}
// SAFETY: as above.
unsafe impl Sync for Matrix {}

impl Matrix {
    /// The last two dimensions, at this row-major position among the others.
    pub fn of(operand: &Operand, bindings: &Bindings, mut position: usize) -> Matrix {
        let (Operand { shape, strides, dtype, .. }, row) = (operand, operand.shape.len() - 2);
        let mut start = pointer::<u8>(bindings.address(operand.slice));
        for dim in (0..row).rev() {
            start = start.wrapping_offset((position % shape[dim] * dtype.size()) as isize * strides[dim] as isize);
            position /= shape[dim];
        }
        let (per_row, per_column) = (strides[row] as isize, strides[row + 1] as isize);
        Matrix { start, dtype: *dtype, rows: shape[row], columns: shape[row + 1], per_row, per_column }
    }

    /// An operand that has no gaps, as rows of this length.
    pub fn flat(operand: &Operand, bindings: &Bindings, columns: usize) -> Matrix {
        let (start, rows) = (pointer(bindings.address(operand.slice)), layout::numel(&operand.shape) / columns);
        Matrix { start, dtype: operand.dtype, rows, columns, per_row: columns as isize, per_column: 1 }
    }

    pub fn dense(memory: &mut [f32], rows: usize, columns: usize) -> Matrix {
        let start = memory[..rows * columns].as_mut_ptr().cast();
        Matrix { start, dtype: DType::F32, rows, columns, per_row: columns as isize, per_column: 1 }
    }

    pub fn t(self) -> Matrix {
        Matrix { rows: self.columns, columns: self.rows, per_row: self.per_column, per_column: self.per_row, ..self }
    }

    /// The first row, this many times.
    pub fn repeated(self, rows: usize) -> Matrix {
        Matrix { rows, per_row: 0, ..self }
    }

    pub fn with_rows(self, rows: Range<usize>) -> Matrix {
        debug_assert!(rows.end <= self.rows);
        Matrix { start: self.at(rows.start, 0), rows: rows.len(), ..self }
    }

    pub fn with_columns(self, columns: Range<usize>) -> Matrix {
        self.t().with_rows(columns).t()
    }

    pub fn len(self) -> usize {
        self.rows * self.columns
    }

    #[inline]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        let elements = row as isize * self.per_row + column as isize * self.per_column;
        self.start.wrapping_offset(elements * self.dtype.size() as isize).cast()
    }

    /// Whether it is a column-major matrix of `f32`.
    fn has_adjacent_rows(self) -> bool {
        self.dtype == DType::F32 && self.per_row == 1 && self.rows > 1 && self.columns > 1
    }

    fn runs(self) -> Runs {
        Runs::grid(0, [self.rows, self.columns], [self.per_row as i64, self.per_column as i64])
    }

    /// A row-major copy in `f32`, of halves or `f32`.
    pub unsafe fn copy_into(self, memory: &mut [f32]) -> Matrix {
        let copy = Matrix::dense(memory, self.rows, self.columns);
        // SAFETY: the caller vouches for this matrix, and the copy has its size.
        unsafe {
            match self.has_adjacent_rows() {
                true => transpose(
                    (self.at(0, 0), self.per_column),
                    (copy.at(0, 0), copy.per_row),
                    [self.columns, self.rows],
                ),
                false => element::loader(self.dtype)(copy.start, self.start, &self.runs()),
            }
        }
        copy
    }

    /// Itself if it is `f32`, or else a copy that is, which lies as this does.
    pub unsafe fn widened(self, memory: &mut [f32]) -> Matrix {
        // SAFETY: the caller vouches for this matrix.
        unsafe {
            match self.dtype {
                DType::F32 => self,
                _ if self.per_row == 1 => self.t().copy_into(memory).t(),
                _ => self.copy_into(memory),
            }
        }
    }

    /// Overwrites it with row-major elements.
    pub unsafe fn fill_from(self, elements: &[f32]) {
        let lanes = elements[..self.len()].as_ptr().cast_mut().cast();
        // SAFETY: the caller vouches for this matrix, and a store only reads the lanes.
        unsafe {
            match self.has_adjacent_rows() {
                true => transpose(
                    (elements.as_ptr(), self.columns as isize),
                    (self.at(0, 0), self.per_column),
                    [self.rows, self.columns],
                ),
                false => element::storer(self.dtype, Merge::Replace)(lanes, self.start, &self.runs()),
            }
        }
    }
}
