//! Takes an opaque op, and gives a call whose operands the library can read, or primitives where it cannot help.

use super::{
    Legalizer,
    calls::{cut, is_aligned, is_aligned_row_major},
};
use crate::{
    dtype::DType,
    ir::{
        op::{Combiner, Contraction, Convolution, ConvolutionPart, Routine},
        tensor::NodeId,
    },
    layout,
    target::{Filters, Support},
};

impl Legalizer<'_> {
    pub(super) fn convolution(
        &mut self,
        convolution: Convolution,
        part: ConvolutionPart,
        inputs: &[NodeId],
        shape: &[usize],
    ) -> NodeId {
        let [a, b] = [0, 1].map(|at| &self.graph[inputs[at]]);
        let (dtype, largest) = (a.dtype, a.numel().max(b.numel()).max(layout::numel(shape)));
        let [_, weight, _] = part.in_roles([&*a.shape, &*b.shape], shape);
        let outputs = (part == ConvolutionPart::Output).then(|| layout::numel(shape));
        let support = match dtype.computed_in() == DType::F32 && largest <= i32::MAX as usize {
            true => self.target.libraries.convolution(Filters { convolution, dtype, shape: weight, outputs }),
            false => Support::None,
        };
        let decompose =
            |legalizer: &mut Self| legalizer.expand(inputs, |x| convolution.decompose(part, [&x[0], &x[1]], shape));
        let channels = match support {
            Support::None => return decompose(self),
            Support::Widened => {
                return self.expand(inputs, |x| {
                    convolution.record(part, [&x[0].widened(), &x[1].widened()], shape).cast(dtype)
                });
            }
            Support::Aligned(multiple) | Support::Generated(multiple) => weight[1].next_multiple_of(multiple),
        };
        if channels != weight[1] {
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
        let is_generated = matches!(support, Support::Generated(_));
        let is_depthwise = is_generated && convolution.is_depthwise(weight);
        // The result follows the operands.
        let [_, weight_at, _] = part.in_roles([0, 1], 2);
        let strides_of = |at: usize, shape: &[usize]| {
            layout::dense(shape, if is_depthwise && at == weight_at { &[2, 3, 1, 0] } else { &[0, 2, 3, 1] })
        };
        let operands = [0, 1].map(|at| {
            let node = &self.graph[inputs[at]];
            let strides = strides_of(at, &node.shape);
            let fits = is_aligned(node) && layout::same_strides(&node.shape, &node.strides, &strides);
            let is_packed = (part, at) == (ConvolutionPart::Output, 1) && self.target.libraries.packs_filters();
            if fits || (is_packed && is_aligned_row_major(node)) {
                inputs[at]
            } else {
                self.graph.copy(inputs[at], strides)
            }
        });
        let tf32 = convolution.tf32 && dtype == DType::F32 && !is_generated;
        let contraction = Contraction::Convolution(Convolution { tf32, ..convolution }, part);
        let routine = if is_generated { Routine::Generated(contraction) } else { contraction.routine() };
        if self.is_refused(routine, &operands) {
            return decompose(self);
        }
        self.call(routine, &operands, &[(shape.into(), dtype, strides_of(2, shape))])[0]
    }

    pub(super) fn scan(&mut self, combiner: Combiner, source: NodeId) -> NodeId {
        let (shape, dtype) = (self.graph[source].shape.clone(), self.graph[source].dtype);
        if let Some(piece) = self.target.libraries.scan_piece(shape[0], shape[1]) {
            return self.expand(&[source], |x| x[0].scan_in_pieces(combiner, piece));
        }
        self.call_on_rows(Routine::Scan(combiner), source, &shape, dtype)
    }

    pub(super) fn argsort(&mut self, descending: bool, source: NodeId, shape: &[usize]) -> NodeId {
        if shape[1] < self.graph[source].shape[1] && !self.target.libraries.sorts_in_part() {
            return self.expand(&[source], |x| x[0].argsort(1, descending).slice(1, 0, 1, shape[1]));
        }
        self.call_on_rows(Routine::Argsort { descending }, source, shape, DType::I64)
    }

    pub(super) fn select(&mut self, rank: usize, source: NodeId, shape: &[usize]) -> NodeId {
        if !self.target.libraries.selects(shape[0], self.graph[source].shape[1]) {
            return self.expand(&[source], |x| x[0].argsort(1, false).slice(1, rank as i64, 1, 1));
        }
        self.call_on_rows(Routine::Select { rank }, source, shape, DType::I64)
    }

    pub(super) fn custom(&mut self, source: &'static str, inputs: &[NodeId], shape: &[usize], dtype: DType) -> NodeId {
        let operands: Vec<NodeId> = inputs.iter().map(|&input| self.readable(input, is_aligned_row_major)).collect();
        self.call(Routine::Custom(source), &operands, &[(shape.into(), dtype, layout::row_major(shape))])[0]
    }

    fn call_on_rows(&mut self, routine: Routine, source: NodeId, shape: &[usize], dtype: DType) -> NodeId {
        let rows = self.readable(source, is_aligned_row_major);
        self.call(routine, &[rows], &[(shape.into(), dtype, layout::row_major(shape))])[0]
    }
}
