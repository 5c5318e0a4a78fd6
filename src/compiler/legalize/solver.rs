//! Takes a decomposition or a Fourier transform, and gives its call.

use super::{Legalizer, calls::is_aligned_row_major};
use crate::{
    dtype::DType,
    graph::Value,
    ir::{
        op::{MapOp, Routine},
        solver::{Fourier, Solver},
        tensor::NodeId,
    },
    layout::{self, Sizes},
};

impl Legalizer<'_> {
    /// The call's results side by side, in a row for each matrix. That is NaN where the call has failed.
    pub(super) fn solver(&mut self, solver: Solver, inputs: &[NodeId], dtype: DType) -> NodeId {
        let operands: Vec<NodeId> = inputs.iter().map(|&input| self.readable(input, is_aligned_row_major)).collect();
        let shapes = solver.shapes(&self.graph[operands[operands.len() - 1]].shape);
        let (count, matrices) = (shapes.len(), shapes[0][0]);
        let results = shapes.into_iter().chain(solver.has_status().then(|| Sizes::from_slice(&[matrices, 1])));
        let results = results.enumerate().map(|(at, shape)| {
            let (is_integer, strides) = (at == count || (solver, at) == (Solver::Lu, 1), layout::row_major(&shape));
            (shape, if is_integer { DType::I32 } else { dtype }, strides)
        });
        let results = self.call(Routine::Solver(solver), &operands, &Vec::from_iter(results));
        self.expand(&results, |results| {
            let rows =
                results[..count].iter().map(|part| part.reshape(&[matrices, part.numel() / matrices]).cast(dtype));
            let rows = Value::concat(&Vec::from_iter(rows), 1);
            let keep = |rows: Value, status: &Value| {
                status.binary(MapOp::Eq, &status.literal(0)).select(&rows, &rows.literal(f64::NAN))
            };
            results[count..].iter().fold(rows, keep)
        })
    }

    pub(super) fn fourier(&mut self, fourier: Fourier, source: NodeId, shape: &[usize]) -> NodeId {
        let (routine, dtype) = (Routine::Fourier(fourier), self.graph[source].dtype);
        if !self.target.libraries.has_fourier() || self.is_refused(routine, &[source]) {
            return self.expand(&[source], |x| fourier.decompose(&x[0]));
        }
        let rows = self.readable(source, is_aligned_row_major);
        self.call(routine, &[rows], &[(shape.into(), dtype, layout::row_major(shape))])[0]
    }
}
