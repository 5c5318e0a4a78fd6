//! Turns the opaque ops into calls whose operands the library can read, or into primitives where it cannot help.

use super::{
    Routine,
    import::Importer,
    matmul::cut,
    terms::{Id, Ids, Kind, Term, Terms},
};
use crate::{
    DType,
    graph::{Attention, AttentionPart, Convolution, ConvolutionPart, Fold},
    layout::{self, Sizes, Strides},
};

/// A GPU scans each row with one warp, so rows that are few and long are cut into pieces of this length.
const SCAN_PIECE: usize = 1024;
const FEW_SCANS: usize = 4096;

impl Importer {
    pub fn attention(&mut self, attention: Attention, part: AttentionPart, inputs: &[Id]) -> Id {
        let [q, k, v] = [0, 1, 2].map(|at| &self.terms[inputs[at]]);
        let (queries, keys, features, dtype) = (q.shape[2], k.shape[2], q.shape[3], q.dtype);
        let forward = matches!(part, AttentionPart::Stats | AttentionPart::Output);
        let fits = match self.capabilities.is_gpu() {
            true => dtype.is_half() && features % 8 == 0 && features <= 128,
            false => dtype.computed_in() == DType::F32,
        };
        let fused = self.capabilities.attention
            && fits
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
            let results = self.call(Routine::Attention(attention), &operands, &[like_q, stats]);
            return results[usize::from(part == AttentionPart::Stats)];
        }
        operands.push(self.readable(inputs[3], is_aligned_row_major));
        for &input in &inputs[4..] {
            let term = &self.terms[input];
            let fits = is_heads(term) && layout::same_strides(&term.shape, &term.strides, &like_q.2);
            operands.push(if fits { input } else { self.terms.copy(input, like_q.2.clone()) });
        }
        let [q, k, v] = [0, 1, 2].map(|at| self.terms[operands[at]].window.map(|(base, _)| base));
        let routine = Routine::AttentionGrad(attention);
        let gradients = if q == k && q == v && queries == keys {
            let pack = |terms: &mut Terms, call| packed_gradients(terms, call, [&like_q.0, &like_k.0, &like_v.0]);
            self.call_with(routine, &operands, (&like_q.0, dtype), pack)
        } else {
            self.call(routine, &operands, &[like_q, like_k, like_v])
        };
        match part {
            AttentionPart::QueryGrad => gradients[0],
            AttentionPart::KeyGrad => gradients[1],
            _ => gradients[2],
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
        // Libraries tile over channels, and waste most of a tile on a grey image, whose windows are few enough to store.
        let [_, weight, _] = part.in_roles([&*a.shape, &*b.shape], shape);
        let is_shallow = convolution.groups == 1 && weight[1] < 4 && layout::numel(&weight[1..]) <= weight[0];
        // With one filter to a group, the windows are reduced as they are read.
        let is_depthwise = convolution.groups > 1 && convolution.groups as usize == weight[0];
        if !self.capabilities.convolution
            || if self.capabilities.is_gpu() { is_shallow } else { is_depthwise }
            || dtype.computed_in() != DType::F32
            || largest > i32::MAX as usize
        {
            return self.expand(inputs, |x| convolution.decompose(part, [&x[0], &x[1]], shape));
        }
        if dtype.is_half() && !self.capabilities.half_matmul {
            return self
                .expand(inputs, |x| convolution.record(part, [&x[0].widened(), &x[1].widened()], shape).cast(dtype));
        }
        // Tensor cores take eight channels at a time, and an image has three.
        if dtype.is_half() && convolution.groups == 1 && weight[1] % 8 != 0 {
            let channels = weight[1].next_multiple_of(8);
            let widened = |shape: &[usize]| layout::resized(shape, 1, channels);
            return self.expand(inputs, |x| {
                let [a, b] = [0, 1].map(|at| cut(&x[at], &widened(&x[at].shape)));
                match part {
                    ConvolutionPart::Output => convolution.record(part, [&a, &b], shape),
                    ConvolutionPart::InputGrad => cut(&convolution.record(part, [&x[0], &b], &widened(shape)), shape),
                    ConvolutionPart::WeightGrad => cut(&convolution.record(part, [&a, &x[1]], &widened(shape)), shape),
                }
            });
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
        self.call(routine, &operands, &[(shape.into(), dtype, channels_last(shape))])[0]
    }

    pub fn scan(&mut self, fold: Fold, source: Id) -> Id {
        let (shape, dtype) = (&self.terms[source].shape, self.terms[source].dtype);
        if self.capabilities.is_gpu() && shape[0] < FEW_SCANS && shape[1] > 4 * SCAN_PIECE {
            return self.expand(&[source], |x| x[0].scan_in_pieces(fold, SCAN_PIECE));
        }
        self.call_on_rows(Routine::Scan(fold), source, dtype)
    }

    pub fn argsort(&mut self, descending: bool, source: Id) -> Id {
        self.call_on_rows(Routine::Argsort { descending }, source, DType::I64)
    }

    pub fn custom(&mut self, source: &'static str, inputs: &[Id], shape: &[usize], dtype: DType) -> Id {
        let operands: Vec<Id> = inputs.iter().map(|&input| self.readable(input, is_aligned_row_major)).collect();
        self.call(Routine::Custom(source), &operands, &[(shape.into(), dtype, layout::row_major(shape))])[0]
    }

    fn call_on_rows(&mut self, routine: Routine, source: Id, dtype: DType) -> Id {
        let (shape, rows) = (self.terms[source].shape.clone(), self.readable(source, is_aligned_row_major));
        self.call(routine, &[rows], &[(shape.clone(), dtype, layout::row_major(&shape))])[0]
    }

    /// The term itself if it is a window with strides that `fits` accepts; else a row-major copy.
    pub fn readable(&mut self, id: Id, fits: impl Fn(&Term) -> bool) -> Id {
        let term = &self.terms[id];
        if term.window.is_some() && fits(term) { id } else { self.terms.copy(id, layout::row_major(&term.shape)) }
    }

    /// Adds a call, and gives its results.
    pub fn call(&mut self, routine: Routine, operands: &[Id], results: &[(Sizes, DType, Strides)]) -> Ids {
        self.call_with(routine, operands, (&results[0].0, results[0].1), |terms, call| {
            let result = |(shape, dtype, strides): &(Sizes, _, Strides)| {
                terms.push(Kind::Result, &[call], shape, *dtype, strides.clone())
            };
            results.iter().map(result).collect()
        })
    }

    /// A call has its first result's shape and dtype, which the operands do not always fix.
    fn call_with(
        &mut self,
        routine: Routine,
        operands: &[Id],
        (shape, dtype): (&[usize], DType),
        add_outputs: impl FnOnce(&mut Terms, Id) -> Ids,
    ) -> Ids {
        let call = self.terms.add(Kind::Call(routine), operands, shape, dtype, Strides::new());
        if !self.terms.outputs.contains_key(&call) {
            let outputs = add_outputs(&mut self.terms, call);
            self.terms.outputs.insert(call, outputs);
        }
        self.terms.outputs[&call].clone()
    }
}

/// The three gradients side by side for each token, as a packed projection has them, so that joining them is free.
fn packed_gradients(terms: &mut Terms, call: Id, shapes: [&Sizes; 3]) -> Ids {
    let heads: usize = shapes.iter().map(|shape| shape[1]).sum();
    let shape = layout::resized(shapes[0], 1, heads);
    let (strides, dtype) = (layout::dense(&shape, &[0, 2, 1, 3]), terms[call].dtype);
    let (packed, mut offset) = (terms.push(Kind::Result, &[call], &shape, dtype, strides.clone()), 0);
    let part = |shape: &Sizes| {
        let start = offset;
        offset += shape[1] as i64 * strides[1];
        terms.window(packed, start, shape, strides.clone())
    };
    shapes.map(part).into()
}

fn is_aligned(term: &Term) -> bool {
    term.window.is_some_and(|(_, offset)| offset * term.dtype.size() as i64 % 16 == 0)
}

pub(super) fn is_aligned_row_major(term: &Term) -> bool {
    is_aligned(term) && layout::same_strides(&term.shape, &term.strides, &layout::row_major(&term.shape))
}

/// cuDNN loads features 16 bytes at a time.
fn is_heads(term: &Term) -> bool {
    let outer_fits = |dim: usize| term.shape[dim] == 1 || (term.strides[dim] > 0 && term.strides[dim] % 8 == 0);
    is_aligned(term) && term.strides[3] == 1 && (0..3).all(outer_fits)
}
