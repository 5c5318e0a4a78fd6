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
    layout::{self, Strides},
};

/// Tensor cores load this many bytes at a time. Lines that start elsewhere make a matmul six times slower.
const LINE_ALIGNMENT: usize = 16;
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
        if source.is_half() && !self.capabilities.half_matmul {
            return self.expand(inputs, |x| {
                let bias = x.get(2).map(Value::widened);
                x[0].widened().matmul(&x[1].widened(), bias.as_ref(), DType::F32, tf32).cast(dtype)
            });
        }
        let pads = (source.is_half() || (tf32 && self.capabilities.half_matmul))
            && m.min(k).min(n) >= PADDED_SIZE
            && layout::numel(shape).saturating_mul(k) >= PADDED_PRODUCTS;
        let mut operands = vec![self.matrices(inputs[0], pads), self.matrices(inputs[1], pads)];
        operands.extend(inputs.get(2).map(|&bias| self.readable(bias, is_aligned_row_major)));
        let strides = if pads { padded(shape, dtype) } else { layout::row_major(shape) };
        self.call(Routine::Matmul { tf32 }, &operands, &[(shape.into(), dtype, strides)])[0]
    }

    /// The term or a copy of it, as a library takes it.
    fn matrices(&mut self, id: Id, pads: bool) -> Id {
        let term = &self.terms[id];
        if !pads || (term.window.is_some() && is_matrices(term) && has_aligned_lines(term)) {
            return self.readable(id, is_matrices);
        }
        // A gradient is read both as it is and transposed, from one copy.
        if let (Kind::Op(Op::Permute(_)), 2) = (term.kind, term.shape.len()) {
            let source = self.matrices(term.inputs[0], pads);
            return self.terms.permute(source, &[1, 0]);
        }
        self.terms.copy(id, padded(&term.shape, term.dtype))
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
        let is_small = self.capabilities.multiprocessors.is_some() && outputs * k <= ONE_KERNEL_ELEMENTS;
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
    starts.all(|elements| (elements as usize * term.dtype.size()).is_multiple_of(LINE_ALIGNMENT))
}

/// Row-major, with a gap after each row if the next needs one to be aligned.
fn padded(shape: &[usize], dtype: DType) -> Strides {
    let last = shape.len() - 1;
    layout::row_major(&layout::resized(shape, last, shape[last].next_multiple_of(LINE_ALIGNMENT / dtype.size())))
}
