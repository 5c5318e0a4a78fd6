//! Scan, sort and selection, which work on the rows of a matrix of `f32`, `f64`, `i64` or `u64`.

use super::{Op, Value};
use crate::{
    dtype::DType,
    ir::op::{Combiner, MapOp},
    layout::{self, Sizes},
};
use smallvec::smallvec;

impl Value {
    /// Each element folded with all before it along `dim`.
    pub fn scan(&self, combiner: Combiner, dim: usize) -> Value {
        if self.numel() == 0 || self.shape[dim] == 1 {
            return self.clone();
        }
        let wide = self.in_row_dtype();
        wide.by_rows(Op::Scan(combiner), dim, self.shape[dim], wide.dtype).cast(self.dtype)
    }

    /// The positions that sort `dim`. Equal elements keep their order, and NaN is the greatest.
    pub fn argsort(&self, dim: usize, descending: bool) -> Value {
        self.leading_positions(dim, descending, self.shape[dim])
    }

    /// The first `count` of those positions.
    pub fn leading_positions(&self, dim: usize, descending: bool, count: usize) -> Value {
        if self.numel() == 0 || count == 0 || self.shape[dim] == 1 {
            return Value::constant(0, &layout::resized(&self.shape, dim, count), DType::I64, self.device);
        }
        self.in_row_dtype().by_rows(Op::Argsort { descending }, dim, count, DType::I64)
    }

    /// The one of those positions that is at this rank, in a dimension of size one.
    pub fn position_at_rank(&self, dim: usize, rank: usize) -> Value {
        if self.numel() == 0 || self.shape[dim] == 1 {
            return Value::constant(0, &layout::resized(&self.shape, dim, 1), DType::I64, self.device);
        }
        self.in_row_dtype().by_rows(Op::Select { rank }, dim, 1, DType::I64)
    }

    /// The scan of a matrix's long rows as scans of short pieces, which can run side by side.
    pub fn scan_in_pieces(&self, combiner: Combiner, piece: usize) -> Value {
        let (rows, len) = (self.shape[0], self.shape[1]);
        let pieces = len.div_ceil(piece);
        let within = self.slice(1, 0, 1, pieces * piece).reshape(&[rows, pieces, piece]).scan(combiner, 2);
        let before = within.slice(2, piece as i64 - 1, 1, 1).scan(combiner, 1).slice(1, -1, 1, pieces);
        let number = Value::positions(pieces, 1, 3, self.device);
        let is_first = number.binary(MapOp::Eq, &number.literal(0));
        let whole = is_first.select(&within, &before.binary(combiner.map_op(), &within));
        whole.reshape(&[rows, pieces * piece]).slice(1, 0, 1, len)
    }

    fn in_row_dtype(&self) -> Value {
        if self.dtype.is_float() || self.dtype == DType::U64 { self.widened() } else { self.cast(DType::I64) }
    }

    fn by_rows(&self, op: Op, dim: usize, len: usize, dtype: DType) -> Value {
        let order: Sizes = (0..self.rank()).filter(|&other| other != dim).chain([dim]).collect();
        let moved = self.permute(&order);
        let rows = moved.reshape(&[self.numel() / self.shape[dim], self.shape[dim]]);
        let result = Value::record(op, smallvec![rows.clone()], smallvec![rows.shape[0], len], dtype);
        result.reshape(&layout::resized(&moved.shape, self.rank() - 1, len)).permute(&layout::inverse(&order))
    }
}
