//! Takes a plain or causal attention, and gives a call of the library that computes it whole.

use super::operands::{gradients, is_heads};
use crate::{
    compiler::legalize::{Legalizer, builder::Builder, calls::is_aligned_row_major},
    dtype::DType,
    graph::Attention,
    ir::{
        op::{Axes, Combiner, Routine},
        tensor::{NodeId, NodeIds, Op, View},
    },
    layout,
    target::Heads,
};
use smallvec::smallvec;

impl Legalizer<'_> {
    /// The output and the stats, or the three gradients.
    pub(super) fn attention_by_library(&mut self, attention: Attention, inputs: &[NodeId]) -> Option<NodeIds> {
        let ([q, k, v], plain) = ([0, 1, 2].map(|at| &self.graph[inputs[at]]), attention.plain()?);
        let (queries, keys, features, dtype) = (q.shape[2], k.shape[2], q.shape[3], q.dtype);
        let heads =
            Heads { dtype, keys, features, are_grouped: k.shape[1] < q.shape[1], is_gradient: inputs.len() > 3 };
        let is_simple = v.shape[3] == features && queries > 1 && keys > 1;
        if !is_simple || !self.target.libraries.attention(heads) {
            return None;
        }
        let shape = q.shape.clone();
        let mut operands: Vec<NodeId> = inputs[..3].iter().map(|&input| self.readable(input, is_heads)).collect();
        let strides = self.graph[operands[0]].dense_strides();
        if !heads.is_gradient {
            let (rows, routine) = (layout::resized(&shape, 3, 1), Routine::Attention(plain));
            let results = [(shape, dtype, strides), (rows.clone(), DType::F32, layout::row_major(&rows))];
            let results = (!self.is_refused(routine, &operands)).then(|| self.call(routine, &operands, &results))?;
            // Its one stat is the log-sum-exp, which serves as a shift under which the sum is one.
            return Some(smallvec![results[0], self.expand(&results[1..], |x| x[0].slice(3, 0, 1, 2))]);
        }

        let log_sums = match &self.graph[inputs[3]] {
            stats if matches!(stats.op, Op::View(View::Slice { dim: 3, start: 0, .. })) => stats.inputs[0],
            _ => self.expand(&inputs[3..4], |x| x[0].reduce(Combiner::Sum, Axes::one(3))),
        };
        operands.push(self.readable(log_sums, is_aligned_row_major));
        for &input in &inputs[4..] {
            let node = &self.graph[input];
            let fits = is_heads(node) && layout::same_strides(&node.shape, &node.strides, &strides);
            operands.push(if fits { input } else { self.graph.copy(input, strides.clone()) });
        }
        let (routine, of) = (Routine::AttentionGrad(plain), [0, 1, 2].map(|at| operands[at]));
        if self.is_refused(routine, &operands) {
            return None;
        }
        let shapes = of.map(|id| self.graph[id].shape.clone());
        let add = |graph: &mut Builder, call| gradients(graph, call, of, shapes, dtype);
        Some(self.graph.call(routine, &operands, (&shape, dtype), add))
    }
}
