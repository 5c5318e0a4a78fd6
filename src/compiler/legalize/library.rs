//! Takes an opaque op, and gives a call whose operands the library can read, or primitives where it cannot help.

use super::{
    Legalizer,
    builder::Builder,
    calls::{cut, is_aligned, is_aligned_row_major},
};
use crate::{
    dtype::DType,
    graph::Attention,
    ir::{
        op::{AttentionPart, Axes, Combiner, Convolution, ConvolutionPart, Routine},
        tensor::{Node, NodeId, NodeIds, Op},
    },
    layout::{self, Sizes},
    target::{Filters, Heads, Support},
};

impl Legalizer<'_> {
    pub(super) fn attention(&mut self, attention: Attention, part: AttentionPart, inputs: &[NodeId]) -> NodeId {
        self.attention_call(attention, part, inputs)
            .unwrap_or_else(|| self.expand(inputs, |inputs| attention.decompose(part, inputs)))
    }

    fn attention_call(&mut self, attention: Attention, part: AttentionPart, inputs: &[NodeId]) -> Option<NodeId> {
        let [q, k, v] = [0, 1, 2].map(|at| &self.graph[inputs[at]]);
        let attention = attention.plain().filter(|_| k.shape[1] == q.shape[1])?;
        let (queries, keys, features, dtype) = (q.shape[2], k.shape[2], q.shape[3], q.dtype);
        let forward = matches!(part, AttentionPart::Stats | AttentionPart::Output);
        let heads = Heads { dtype, keys, features, is_gradient: !forward };
        if v.shape[3] != features || queries <= 1 || keys <= 1 || !self.target.libraries.attention(heads) {
            return None;
        }

        let mut operands: Vec<NodeId> = inputs[..3].iter().map(|&input| self.readable(input, is_heads)).collect();
        // Results follow the operands' order of dimensions, so that merging the heads again is free.
        let like = |node: &Node| (node.shape.clone(), dtype, node.dense_strides());
        let [like_q, like_k, like_v] = [0, 1, 2].map(|at| like(&self.graph[operands[at]]));
        if forward {
            let shape = layout::resized(&like_q.0, 3, 1);
            let stats = (shape.clone(), DType::F32, layout::row_major(&shape));
            let routine = Routine::Attention(attention);
            let results =
                (!self.is_refused(routine, &operands)).then(|| self.call(routine, &operands, &[like_q, stats]))?;
            return Some(match part {
                AttentionPart::Stats => self.expand(&[results[1]], |x| x[0].slice(3, 0, 1, 2)),
                _ => results[0],
            });
        }
        let log_sums = self.expand(&[inputs[3]], |x| x[0].reduce(Combiner::Sum, Axes::one(3)));
        operands.push(self.readable(log_sums, is_aligned_row_major));
        for &input in &inputs[4..] {
            let node = &self.graph[input];
            let fits = is_heads(node) && layout::same_strides(&node.shape, &node.strides, &like_q.2);
            operands.push(if fits { input } else { self.graph.copy(input, like_q.2.clone()) });
        }
        let [q, k, v] = [0, 1, 2].map(|at| self.graph[operands[at]].strided.map(|(base, _)| base));
        let routine = Routine::AttentionGrad(attention);
        if self.is_refused(routine, &operands) {
            return None;
        }
        let gradients = if q == k && q == v && queries == keys {
            let pack = |graph: &mut Builder, call| packed_gradients(graph, call, [&like_q.0, &like_k.0, &like_v.0]);
            self.graph.call(routine, &operands, (&like_q.0, dtype), pack)
        } else {
            self.call(routine, &operands, &[like_q, like_k, like_v])
        };
        Some(match part {
            AttentionPart::QueryGrad => gradients[0],
            AttentionPart::KeyGrad => gradients[1],
            _ => gradients[2],
        })
    }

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
        let support = match dtype.computed_in() == DType::F32 && largest <= i32::MAX as usize {
            true => self.target.libraries.convolution(Filters { convolution, dtype, shape: weight }),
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
            Support::Aligned(multiple) => weight[1].next_multiple_of(multiple),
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
        let channels_last = |shape: &[usize]| layout::dense(shape, &[0, 2, 3, 1]);
        let operands = [0, 1].map(|at| {
            let node = &self.graph[inputs[at]];
            let strides = channels_last(&node.shape);
            let fits = is_aligned(node) && layout::same_strides(&node.shape, &node.strides, &strides);
            if fits { inputs[at] } else { self.graph.copy(inputs[at], strides) }
        });
        let routine =
            Routine::Convolution(Convolution { tf32: convolution.tf32 && dtype == DType::F32, ..convolution }, part);
        if self.is_refused(routine, &operands) {
            return decompose(self);
        }
        self.call(routine, &operands, &[(shape.into(), dtype, channels_last(shape))])[0]
    }

    pub(super) fn scan(&mut self, combiner: Combiner, source: NodeId) -> NodeId {
        let (shape, dtype) = (&self.graph[source].shape, self.graph[source].dtype);
        if let Some(piece) = self.target.libraries.scan_piece(shape[0], shape[1]) {
            return self.expand(&[source], |x| x[0].scan_in_pieces(combiner, piece));
        }
        self.call_on_rows(Routine::Scan(combiner), source, dtype)
    }

    pub(super) fn argsort(&mut self, descending: bool, source: NodeId) -> NodeId {
        self.call_on_rows(Routine::Argsort { descending }, source, DType::I64)
    }

    pub(super) fn custom(&mut self, source: &'static str, inputs: &[NodeId], shape: &[usize], dtype: DType) -> NodeId {
        let operands: Vec<NodeId> = inputs.iter().map(|&input| self.readable(input, is_aligned_row_major)).collect();
        self.call(Routine::Custom(source), &operands, &[(shape.into(), dtype, layout::row_major(shape))])[0]
    }

    fn call_on_rows(&mut self, routine: Routine, source: NodeId, dtype: DType) -> NodeId {
        let (shape, rows) = (self.graph[source].shape.clone(), self.readable(source, is_aligned_row_major));
        self.call(routine, &[rows], &[(shape.clone(), dtype, layout::row_major(&shape))])[0]
    }
}

/// The three gradients side by side for each token, as a packed projection has them, so that concatenating them is free.
fn packed_gradients(graph: &mut Builder, call: NodeId, shapes: [&Sizes; 3]) -> NodeIds {
    let heads: usize = shapes.iter().map(|shape| shape[1]).sum();
    let shape = layout::resized(shapes[0], 1, heads);
    let (strides, dtype) = (layout::dense(&shape, &[0, 2, 1, 3]), graph[call].dtype);
    let (packed, mut offset) = (graph.push(Op::Result, &[call], &shape, dtype, strides.clone()), 0);
    let part = |shape: &Sizes| {
        let start = offset;
        offset += shape[1] as i64 * strides[1];
        graph.strided_view(packed, start, shape, strides.clone())
    };
    shapes.map(part).into()
}

/// Features are loaded 16 bytes at a time.
fn is_heads(node: &Node) -> bool {
    let outer_fits = |dim: usize| node.shape[dim] == 1 || (node.strides[dim] > 0 && node.strides[dim] % 8 == 0);
    is_aligned(node) && node.strides[3] == 1 && (0..3).all(outer_fits)
}
