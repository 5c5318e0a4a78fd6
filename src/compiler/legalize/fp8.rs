//! Takes an op on 8-bit floats, and gives nodes that only move their bytes. To every later pass they are `u8`s.

use super::{
    Legalizer,
    calls::{cut, is_aligned_row_major},
};
use crate::{
    dtype::DType,
    fp8::Fp8,
    graph::{self, SCALED_MATMUL},
    ir::{
        op::{MapOp, Routine},
        tensor::{NodeId, NodeIds, Op},
    },
    layout,
};

/// The library's lines are multiples of so many elements.
const LINE: usize = 16;

impl Legalizer<'_> {
    /// `None` for an op that is the same for them as for any dtype.
    pub(super) fn fp8(&mut self, op: graph::Op, inputs: &[NodeId], shape: &[usize], dtype: DType) -> Option<NodeId> {
        use graph::Op::*;
        if dtype.fp8().is_none() && inputs.iter().all(|&input| self.graph[input].dtype.fp8().is_none()) {
            return None;
        }
        match op {
            Composite(composite) if *composite == SCALED_MATMUL => return self.scaled_matmul(inputs, shape, dtype),
            Constant(_) | Placeholder(_) | Contiguous | Gather { .. } | Assign | Concat { .. } => return None,
            Composite(_) | Loop { .. } | Custom(_) => return None,
            _ if op.is_view() => return None,
            _ => {}
        }
        let inputs: NodeIds = inputs.iter().map(|&input| self.decoded(input)).collect();
        let wide = if dtype.fp8().is_some() { DType::F32 } else { dtype };
        let result = match op {
            Map(MapOp::Cast) => self.expand(&inputs, |x| x[0].cast(wide)),
            _ => self.op(op, &inputs, shape, wide),
        };
        Some(dtype.fp8().map_or(result, |format| self.encoded(result, format, dtype)))
    }

    fn decoded(&mut self, id: NodeId) -> NodeId {
        let node = &self.graph[id];
        let Some(format) = node.dtype.fp8() else { return id };
        // A copy, since attention would bound a cast as one between numbers.
        let (shape, strides) = (node.shape.clone(), node.dense_strides());
        let codes = self.graph.add(Op::Copy, &[id], &shape, DType::U8, strides);
        self.expand(&[codes], |x| x[0].decoded(format))
    }

    fn encoded(&mut self, id: NodeId, format: Fp8, dtype: DType) -> NodeId {
        let (shape, is_native) = (self.graph[id].shape.clone(), self.target.libraries.has_fp8());
        let codes = self.expand(&[id], |x| {
            let x = &x[0];
            let finite = if is_native {
                graph::Value::map(MapOp::Encode(format), &[x], DType::U8)
            } else {
                x.nearest_finite(format)
            };
            match format {
                Fp8::E4M3 => finite,
                Fp8::E5M2 => {
                    finite + x.literal(Fp8::INFINITY.1).binary(MapOp::Le, &x.unary(MapOp::Abs)).cast(DType::U8)
                }
            }
        });
        self.graph.compute(Op::Map(MapOp::Cast), &[codes], &shape, dtype)
    }

    /// The library's call, if there is one.
    fn scaled_matmul(&mut self, inputs: &[NodeId], shape: &[usize], dtype: DType) -> Option<NodeId> {
        let formats = [self.graph[inputs[0]].dtype.fp8()?, self.graph[inputs[1]].dtype.fp8()?];
        let takes_bias = inputs.get(3).is_none_or(|&bias| dtype.is_half() && self.graph[bias].dtype == dtype);
        let fits = takes_bias && dtype.fp8().is_none() && formats != [Fp8::E5M2; 2] && shape[1].is_multiple_of(LINE);
        if !fits || !self.target.libraries.has_fp8() {
            return None;
        }
        let [a, b] = [0, 1].map(|at| self.along_terms(inputs[at]));
        let mut operands = vec![a, self.graph.permute(b, &[1, 0])];
        operands.extend(inputs[2..].iter().map(|&input| self.readable(input, is_aligned_row_major)));
        let (routine, result) = (Routine::ScaledMatmul(formats), (shape.into(), dtype, layout::row_major(shape)));
        (!self.is_refused(routine, &operands)).then(|| self.call(routine, &operands, &[result])[0])
    }

    /// A row-major matrix of whole lines.
    fn along_terms(&mut self, id: NodeId) -> NodeId {
        let (node, dtype) = (&self.graph[id], self.graph[id].dtype);
        let shape = [node.shape[0], node.shape[1].next_multiple_of(LINE)];
        if node.memory_order()[0] == 0 || !shape[0].is_multiple_of(LINE) {
            let padded = self.expand(&[id], |x| cut(&x[0], &shape));
            return self.readable(padded, is_aligned_row_major);
        }
        let source = self.expand(&[id], |x| cut(&x[0].t(), &[shape[1], shape[0]]));
        let source = self.readable(source, is_aligned_row_major);
        self.call(Routine::Transpose, &[source], &[(shape[..].into(), dtype, layout::row_major(&shape))])[0]
    }
}
