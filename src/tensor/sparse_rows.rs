//! A gradient that is zero outside a few rows, as an embedding's is. While it is pending, those rows can be had alone.

use super::Tensor;
use crate::{
    dtype::DType,
    graph::{Op, Value},
    ir::op::MapOp,
    ir::op::Merge,
    layout::resized,
    runtime,
};

/// How many sums, scalings and casts are looked through.
const DEPTH: usize = 8;

/// Terms that are added to the rows of zeros.
pub(crate) struct SparseRows {
    /// The row of each term, as a vector. Several may have one.
    index: Tensor,
    pub terms: Tensor,
    rows: usize,
}

impl SparseRows {
    /// Unless the terms are nearly as many as the rows.
    #[track_caller]
    pub fn of(gradient: &Tensor) -> Option<SparseRows> {
        let mut parts = Vec::new();
        gradient.value.pending_op().filter(|&op| is_followed(op) && gradient.ndim() > 0)?;
        runtime::exclusively(gradient.device(), || collect(&gradient.value, DEPTH, &mut parts))??;
        let (rows, count) = (gradient.shape()[0], parts.iter().map(|[index, _]| index.numel()).sum::<usize>());
        let joined = |side: usize, dtype: DType| {
            Tensor::new(Value::concat(&parts.iter().map(|part| part[side].cast(dtype)).collect::<Vec<_>>(), 0))
        };
        (2 * count <= rows).then(|| SparseRows {
            index: joined(0, DType::I64),
            terms: joined(1, gradient.dtype().computed_in()),
            rows,
        })
    }

    /// The table's row for each term.
    #[track_caller]
    pub fn read(&self, table: &Tensor) -> Tensor {
        table.index_select(0, &self.index)
    }

    /// Terms of one row must write the same.
    #[track_caller]
    pub fn write(&self, table: &Tensor, rows: &Tensor) -> Tensor {
        let index = self.index.view(&resized(&vec![1; rows.ndim()], 0, self.index.numel()));
        table.scatter(0, &index.broadcast(rows.shape()), rows.to_dtype(table.dtype()))
    }

    #[track_caller]
    pub fn add(&self, table: &Tensor, terms: &Tensor) -> Tensor {
        table.index_add(0, &self.index, terms)
    }

    /// The whole gradient's row for each term.
    #[track_caller]
    pub fn totals(&self) -> Tensor {
        let (sums, owners) = self.coalesced();
        sums.index_select(0, &owners)
    }

    /// Has the gradient's elements that are not zero, each once.
    #[track_caller]
    pub fn distinct(&self) -> Tensor {
        self.coalesced().0
    }

    /// One of each row's terms owns it. Gives each row's sum in its owner's place, and each term's owner.
    #[track_caller]
    fn coalesced(&self) -> (Tensor, Tensor) {
        let (count, device) = (self.index.numel(), self.index.device());
        let dtype = if i32::try_from(count).is_ok() { DType::I32 } else { DType::I64 };
        let places = Tensor::positions(count, device).to_dtype(dtype);
        let owners = self.read(&self.write(&Tensor::constant(0, &[self.rows], dtype, device), &places));
        (Tensor::zeros_like(&self.terms).index_add(0, &owners, &self.terms), owners)
    }
}

fn is_followed(op: Op) -> bool {
    matches!(op, Op::Scatter { dim: 0, merge: Merge::Add } | Op::Map(MapOp::Add | MapOp::Mul | MapOp::Cast))
}

/// Adds the value's indices and terms to `parts`, if it is made of nothing else.
fn collect(value: &Value, depth: usize, parts: &mut Vec<[Value; 2]>) -> Option<()> {
    let op = value.pending_op().filter(|&op| depth > 0 && is_followed(op))?;
    let (inputs, first) = (value.unclaimed_inputs()?, parts.len());
    match (op, &inputs[..]) {
        (Op::Scatter { .. }, [base, index, terms]) => {
            let index = index.peel(|op| op == Op::Expand);
            let is_zero = base.peel(|op| op == Op::Map(MapOp::Cast)).pending_op() == Some(Op::Constant(0));
            let is_by_row = *index.shape == *resized(&vec![1; terms.rank()], 0, terms.shape[0]);
            (is_zero && is_by_row).then(|| parts.push([index.reshape(&terms.shape[..1]), terms.clone()]))
        }
        (Op::Map(MapOp::Mul), [source, factor]) if factor.rank() == 0 => {
            collect(source, depth - 1, parts)?;
            parts[first..].iter_mut().for_each(|[_, terms]| *terms = &*terms * factor.cast(terms.dtype));
            Some(())
        }
        (Op::Map(MapOp::Mul), _) => None,
        _ => inputs.iter().try_for_each(|input| {
            (input.shape == value.shape && input.dtype.is_float()).then(|| collect(input, depth - 1, parts))?
        }),
    }
}
