//! Turns a matmul into a call whose operands the library reads well, or into a reduction that fuses.

use super::{
    Operand, Routine,
    import::Importer,
    library::is_aligned_row_major,
    terms::{Id, Kind, Term},
};
use crate::{
    DType,
    graph::{Axes, Fold, Op, Value},
    layout::{self, Sizes},
};

/// Tensor cores load this many halves at a time. Lines of another length or start make a matmul six times slower.
const LINE: usize = 8;
/// A long line that must grow is made whole cache lines.
const WIDE_LINE: usize = 64;
/// From this many multiplications on, and with no size below `PADDED_SIZE`, aligning the lines is worth a copy.
const PADDED_PRODUCTS: usize = 1 << 28;
const PADDED_SIZE: usize = 64;
/// On a GPU, a vector times a matrix of up to this many elements is one kernel, however the matrix lies.
const ONE_KERNEL_ELEMENTS: usize = 1 << 22;

impl Importer {
    pub fn matmul(&mut self, tf32: bool, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let (source, has_bias) = (self.terms[inputs[0]].dtype, inputs.len() == 3);
        let rank = shape.len();
        let (m, k, n) = (shape[rank - 2], self.terms[inputs[0]].shape[rank - 1], shape[rank - 1]);
        let is_reduction = !source.is_float() || (self.capabilities.fuse && [m, k, n].contains(&1));
        if has_bias && (is_reduction || !self.capabilities.matmul_bias || source.computed_in() != DType::F32) {
            let wide = dtype.computed_in();
            return self.expand(inputs, |x| (x[0].matmul(&x[1], None, wide, tf32) + x[2].cast(wide)).cast(dtype));
        }
        if is_reduction {
            return self.sum_of_products(inputs, shape, dtype);
        }
        // The CPU converts a tile at a time.
        if source.is_half() && !self.capabilities.half_matmul && self.capabilities.is_gpu() {
            return self.expand(inputs, |x| {
                let bias = x.get(2).map(Value::widened);
                x[0].widened().matmul(&x[1].widened(), bias.as_ref(), DType::F32, tf32).cast(dtype)
            });
        }
        let pads = self.capabilities.half_matmul
            && (source.is_half() || tf32)
            && m.min(k).min(n) >= PADDED_SIZE
            && layout::numel(shape).saturating_mul(k) >= PADDED_PRODUCTS;
        let lies_along_rows = |id: Id| self.terms[id].memory_order()[rank - 1] == rank - 1;
        let (a_rows, b_rows) = (lies_along_rows(inputs[0]), lies_along_rows(inputs[1]));
        let aligned = |size: usize, is_line: bool| match pads && is_line && !size.is_multiple_of(LINE) {
            true => size.next_multiple_of(if size > 16 * WIDE_LINE { WIDE_LINE } else { LINE }),
            false => size,
        };
        let (wide_m, wide_k, wide_n) = (aligned(m, !a_rows), aligned(k, a_rows || !b_rows), aligned(n, true));
        let sized = |rows, columns| -> Sizes { shape[..rank - 2].iter().copied().chain([rows, columns]).collect() };
        let mut operands = Vec::new();
        for (&input, shape) in inputs.iter().zip([sized(wide_m, wide_k), sized(wide_k, wide_n)]) {
            let padded = self.pad(input, &shape);
            operands.push(self.readable(padded, |term| is_matrices(term) && (!pads || has_aligned_lines(term))));
        }
        if let Some(&bias) = inputs.get(2) {
            let padded = self.expand(&[bias], |bias| cut(&bias[0], &[wide_n]));
            operands.push(self.readable(padded, is_aligned_row_major));
        }
        let wide = sized(wide_m, wide_n);
        let result = self.call(Routine::Matmul { tf32 }, &operands, &[(wide.clone(), dtype, layout::row_major(&wide))]);
        self.expand(&result, |result| cut(&result[0], shape))
    }

    /// The term in a larger shape, with zeros in the rest.
    fn pad(&mut self, id: Id, shape: &[usize]) -> Id {
        let term = &self.terms[id];
        if *term.shape == *shape {
            return id;
        }
        // A gradient is read both as it is and transposed, from one copy.
        if let Kind::Op(Op::Permute(order)) = term.kind {
            let order = order.order(shape.len());
            let unpermuted: Sizes = layout::inverse(&order).iter().map(|&dim| shape[dim]).collect();
            let source = self.pad(term.inputs[0], &unpermuted);
            return self.terms.permute(source, &order);
        }
        if let Some(&known) = self.padded.get(&(id, shape.into())) {
            return known;
        }
        let (last, dtype, order) = (shape.len() - 1, term.dtype, term.memory_order());
        // As a piece of a join, the term keeps its own size, and so is written by the kernel that makes it.
        let padded = if term.shape[..last] == shape[..last] && order[last] == last && shape[last] > WIDE_LINE {
            let rest = layout::resized(shape, last, shape[last] - term.shape[last]);
            let zeros = self.terms.generate(Kind::Op(Op::Constant(0)), &[], &rest, dtype);
            self.join(last, &[id, zeros], shape, dtype)
        } else {
            let padded = self.expand(&[id], |source| cut(&source[0], shape));
            self.terms.copy(padded, layout::dense(shape, &order))
        };
        self.padded.insert((id, shape.into()), padded);
        padded
    }

    fn sum_of_products(&mut self, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let (rank, outputs) = (shape.len(), layout::numel(shape));
        let (has_one_row, k) = (shape[rank - 2] == 1, self.terms[inputs[0]].shape[rank - 1]);
        // `[.., m, n, k]`, laid out as the larger operand is.
        let products = self.expand(inputs, |x| {
            let with_one_at = |x: Value, dim: usize| x.reshape(&[&x.shape[..dim], &[1], &x.shape[dim..]].concat());
            let (a, b) = (with_one_at(x[0].widened(), rank - 1), with_one_at(x[1].widened().t(), rank - 2));
            if has_one_row { b * a } else { a * b }
        });
        let is_small = self.capabilities.is_gpu() && outputs * k <= ONE_KERNEL_ELEMENTS;
        let sums = if k == 1 {
            products
        } else if has_one_row && is_small && k <= outputs.max(1024) {
            let rows = self.terms.reshape(products, &[outputs, k]);
            self.reduce_rows(Fold::Sum, rows)
        } else {
            self.reduce(Fold::Sum, Axes::one(rank), products)
        };
        self.expand(&[sums], |sums| sums[0].reshape(shape).cast(dtype))
    }
}

fn is_matrices(term: &Term) -> bool {
    Operand::leading_dimension(&term.shape, &term.strides).is_some() && term.strides.iter().all(|&stride| stride >= 0)
}

fn has_aligned_lines(term: &Term) -> bool {
    let steps = term.strides.iter().zip(&term.shape).filter(|(stride, size)| **stride > 1 && **size > 1);
    let mut starts = steps.map(|(stride, _)| *stride).chain(term.window.map(|(_, offset)| offset));
    starts.all(|elements| elements % LINE as i64 == 0)
}

/// The corner of this shape, with zeros where it passes the source.
pub(super) fn cut(source: &Value, shape: &[usize]) -> Value {
    shape.iter().enumerate().fold(source.clone(), |value, (dim, &size)| value.slice(dim, 0, 1, size))
}
