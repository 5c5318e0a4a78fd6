//! Updates that touch only the rows that have a gradient.

use crate::{
    Buffer, Param, Tensor,
    nn::{condition, with_condition},
    tensor::SparseRows,
};

/// What a rule does to a row whose gradient is zero, and to its state, if there is no weight decay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IdleRows {
    Move,
    Stay,
    /// And it adds a multiple of the gradient to the others, so the terms of one row need not meet first.
    StayLinearly,
}

/// `rule(value, gradient, state)` gives the next value, and sets the state.
pub(super) fn update(
    parameter: &Param,
    state: &[Buffer],
    sparse: &SparseRows,
    idle_rows: IdleRows,
    rule: impl Fn(&Tensor, &Tensor, &[Buffer]) -> Tensor,
) {
    // A skipped step chooses among the rows, and not between whole tables.
    let (value, holds) = (parameter.tensor(), condition());
    let unless_skipped = |next: Tensor, last: &Tensor| {
        holds.iter().fold(next, |next, holds| holds.to(last.device()).if_else(next, last))
    };
    with_condition(None, || {
        if idle_rows == IdleRows::StayLinearly && !value.dtype().is_half() {
            let zeros = Tensor::zeros_like(&sparse.terms);
            return parameter.set(sparse.add(&value, &unless_skipped(rule(&zeros, &sparse.terms, &[]), &zeros)));
        }
        let (rows, last) = (sparse.read(&value), state.iter().map(|table| sparse.read(&table.tensor())));
        let (last, own): (Vec<Tensor>, Vec<Buffer>) = last.map(|rows| (rows.clone(), Buffer::new(rows))).unzip();
        let next = rule(&rows, &sparse.totals(), &own);
        for ((table, own), last) in state.iter().zip(own).zip(&last) {
            table.set(sparse.write(&table.tensor(), &unless_skipped(own.tensor(), last)));
        }
        parameter.set(sparse.write(&value, &unless_skipped(next, &rows)));
    });
}
