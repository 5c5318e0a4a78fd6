//! Turns the opaque ops into calls whose operands the library can read, or into primitives where it cannot help.

use super::{
    Operand, Routine,
    import::Importer,
    terms::{Id, Kind, Term},
};
use crate::{
    DType,
    graph::{Attention, AttentionPart, Axes, Convolution, ConvolutionPart, Fold, Value},
    layout::{self, Sizes, Strides},
};

/// A GPU scans each row with one warp, so rows that are few and long are cut into pieces of this length.
const SCAN_PIECE: usize = 1024;
const FEW_SCANS: usize = 4096;

impl Importer {
    pub fn matmul(&mut self, tf32: bool, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let (source, has_bias) = (self.terms[inputs[0]].dtype, inputs.len() == 3);
        if has_bias && !(self.capabilities.matmul_bias && source.computed_in() == DType::F32) {
            let wide = dtype.computed_in();
            return self.expand(inputs, |x| (x[0].matmul(&x[1], None, wide, tf32) + x[2].cast(wide)).cast(dtype));
        }
        if !source.is_float() {
            return self.expand(inputs, |x| sum_of_products(&x[0], &x[1]));
        }
        if source.is_half() && !self.capabilities.half_matmul {
            return self.expand(inputs, |x| {
                let bias = x.get(2).map(Value::widened);
                x[0].widened().matmul(&x[1].widened(), bias.as_ref(), DType::F32, tf32).cast(dtype)
            });
        }
        let is_matrices = |term: &Term| {
            Operand::leading_dimension(&term.shape, &term.strides).is_some() && term.strides.iter().all(|&s| s >= 0)
        };
        let mut operands = vec![self.readable(inputs[0], is_matrices), self.readable(inputs[1], is_matrices)];
        operands.extend(inputs.get(2).map(|&bias| self.readable(bias, is_aligned_row_major)));
        self.call(Routine::Matmul { tf32 }, &operands, &[(shape.into(), dtype, layout::row_major(shape))]) + 1
    }

    pub fn attention(&mut self, attention: Attention, part: AttentionPart, inputs: &[Id]) -> Id {
        let [q, k, v] = [0, 1, 2].map(|at| &self.terms[inputs[at]]);
        let (queries, keys, features, dtype) = (q.shape[2], k.shape[2], q.shape[3], q.dtype);
        let forward = matches!(part, AttentionPart::Stats | AttentionPart::Output);
        let fused = self.capabilities.attention
            && dtype.is_half()
            && features % 8 == 0
            && features <= 128
            && v.shape[3] == features
            && queries > 1
            && keys > 1
            && (forward || keys % 128 == 0 || self.capabilities.ragged_attention_grad);
        if !fused {
            return self.expand(inputs, |inputs| attention.decompose(part, inputs));
        }

        let mut operands: Vec<Id> = inputs[..3].iter().map(|&input| self.readable(input, is_heads)).collect();
        // Results follow the operands' order of dimensions, so that merging the heads again is free.
        let like = |term: &Term| (term.shape.clone(), dtype, term.dense_strides());
        let [like_q, like_k, like_v] = [0, 1, 2].map(|at| like(&self.terms[operands[at]]));
        if forward {
            let shape = layout::resized(&like_q.0, 3, 1);
            let stats = (shape.clone(), DType::F32, layout::row_major(&shape));
            let call = self.call(Routine::Attention(attention), &operands, &[like_q, stats]);
            return call + if part == AttentionPart::Output { 1 } else { 2 };
        }
        operands.push(self.readable(inputs[3], is_aligned_row_major));
        for &input in &inputs[4..] {
            let term = &self.terms[input];
            let fits = is_heads(term) && layout::same_strides(&term.shape, &term.strides, &like_q.2);
            operands.push(if fits { input } else { self.terms.copy(input, like_q.2.clone()) });
        }
        self.call(Routine::AttentionGrad(attention), &operands, &[like_q, like_k, like_v])
            + match part {
                AttentionPart::QueryGrad => 1,
                AttentionPart::KeyGrad => 2,
                _ => 3,
            }
    }

    pub fn convolution(
        &mut self,
        convolution: Convolution,
        part: ConvolutionPart,
        inputs: &[Id],
        shape: &[usize],
    ) -> Id {
        let [a, b] = [0, 1].map(|at| &self.terms[inputs[at]]);
        let (dtype, largest) = (a.dtype, a.numel().max(b.numel()).max(layout::numel(shape)));
        if !self.capabilities.convolution || dtype.computed_in() != DType::F32 || largest > i32::MAX as usize {
            return self.expand(inputs, |x| convolution.decompose(part, [&x[0], &x[1]], shape));
        }
        let channels_last = |shape: &[usize]| layout::dense(shape, &[0, 2, 3, 1]);
        let operands = [0, 1].map(|at| {
            let term = &self.terms[inputs[at]];
            let strides = channels_last(&term.shape);
            let fits = is_aligned(term) && layout::same_strides(&term.shape, &term.strides, &strides);
            if fits { inputs[at] } else { self.terms.copy(inputs[at], strides) }
        });
        let routine =
            Routine::Convolution(Convolution { tf32: convolution.tf32 && dtype == DType::F32, ..convolution }, part);
        self.call(routine, &operands, &[(shape.into(), dtype, channels_last(shape))]) + 1
    }

    pub fn scan(&mut self, fold: Fold, source: Id) -> Id {
        let (shape, dtype) = (&self.terms[source].shape, self.terms[source].dtype);
        if self.capabilities.multiprocessors.is_some() && shape[0] < FEW_SCANS && shape[1] > 4 * SCAN_PIECE {
            return self.expand(&[source], |x| x[0].scan_in_pieces(fold, SCAN_PIECE));
        }
        self.call_on_rows(Routine::Scan(fold), source, dtype)
    }

    pub fn argsort(&mut self, descending: bool, source: Id) -> Id {
        self.call_on_rows(Routine::Argsort { descending }, source, DType::I64)
    }

    pub fn custom(&mut self, source: &'static str, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let operands: Vec<Id> = inputs.iter().map(|&input| self.readable(input, is_aligned_row_major)).collect();
        self.call(Routine::Custom(source), &operands, &[(shape.into(), dtype, layout::row_major(shape))]) + 1
    }

    fn call_on_rows(&mut self, routine: Routine, source: Id, dtype: DType) -> Id {
        let (shape, rows) = (self.terms[source].shape.clone(), self.readable(source, is_aligned_row_major));
        self.call(routine, &[rows], &[(shape.clone(), dtype, layout::row_major(&shape))]) + 1
    }

    /// The term itself if it is a window with strides that `fits` accepts; else a row-major copy.
    fn readable(&mut self, id: Id, fits: impl Fn(&Term) -> bool) -> Id {
        let term = &self.terms[id];
        if term.window.is_some() && fits(term) { id } else { self.terms.copy(id, layout::row_major(&term.shape)) }
    }

    /// Adds a call, followed by its results. It has the first one's shape, which the operands do not always fix.
    fn call(&mut self, routine: Routine, operands: &[Id], results: &[(Sizes, DType, Strides)]) -> Id {
        let next = self.terms.list.len();
        let call = self.terms.add(Kind::Call(routine), operands, &results[0].0, results[0].1, Strides::new());
        if call == next {
            for (shape, dtype, strides) in results {
                self.terms.push(Kind::Result, &[call], shape, *dtype, strides.clone());
            }
        }
        call
    }
}

fn is_aligned(term: &Term) -> bool {
    term.window.is_some_and(|(_, offset)| offset * term.dtype.size() as i64 % 16 == 0)
}

fn is_aligned_row_major(term: &Term) -> bool {
    is_aligned(term) && layout::same_strides(&term.shape, &term.strides, &layout::row_major(&term.shape))
}

/// cuDNN loads features 16 bytes at a time.
fn is_heads(term: &Term) -> bool {
    let outer_fits = |dim: usize| term.shape[dim] == 1 || (term.strides[dim] > 0 && term.strides[dim] % 8 == 0);
    is_aligned(term) && term.strides[3] == 1 && (0..3).all(outer_fits)
}

fn sum_of_products(a: &Value, b: &Value) -> Value {
    let rank = a.rank();
    let with_one_at = |x: &Value, dim: usize| x.reshape(&[&x.shape[..dim], &[1], &x.shape[dim..]].concat());
    let sums = (with_one_at(a, rank) * with_one_at(b, rank - 2)).reduce(Fold::Sum, Axes::one(rank - 1));
    sums.reshape(&layout::resized(&a.shape, rank - 1, b.shape[rank - 1]))
}
