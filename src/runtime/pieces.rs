//! Cuts a graph into pieces of a few ops, which have few forms and so are found in the plan cache.
//!
//! They run in the order that they were recorded, so they need about the memory that eager ops would.

use super::trace::Trace;
use crate::{
    graph::{Node, Op, Value},
    ir::op::AttentionPart,
};
use std::sync::Weak;

const MOST_OPS: usize = 8;
/// A piece keeps the results of earlier ones alive until it runs. It ends once it reads this many.
const MOST_RESULTS: usize = 3;

pub(super) struct Pieces {
    /// The last op of each, in order. They are weak, so that each result is freed after its last use.
    pub ends: Vec<Weak<Node>>,
    /// Of a step: all its inputs, which no piece may overwrite, as the step may yet fail.
    _inputs: Vec<Value>,
}

/// What is left of a step is its updates, which run as one plan so that they happen all together or not at all.
pub(super) fn cut(trace: &Trace, is_step: bool) -> Pieces {
    let ops = trace.ops_in_order();
    // By place. A view that is needed more than once passes that on to what it shows.
    let (mut is_shared, mut feeds_gradients) = (vec![false; trace.len()], vec![false; trace.len()]);
    for node in ops.iter().rev() {
        is_shared[node.place] |= node.is_shared;
        for operand in node.operands() {
            is_shared[operand] |= is_shared[node.place] && node.op.is_view();
            feeds_gradients[operand] |= feeds_gradients[node.place] || node.value.origin.backward;
        }
    }

    // By place: the ops and the results that using it adds to a piece.
    let (mut costs, mut is_update) = (vec![(0, 0); trace.len()], vec![false; trace.len()]);
    let mut ends = Vec::new();
    for node in &ops {
        let is_new_state = is_step && node.is_asked && !feeds_gradients[node.place];
        is_update[node.place] = is_new_state || node.operands().any(|operand| is_update[operand]);
        if is_update[node.place] || node.op.is_fill() || node.op == Op::Iota {
            continue;
        }
        let add = |(ops, results), operand: usize| (ops + costs[operand].0, results + costs[operand].1);
        let (size, results): (usize, usize) = node.operands().fold((1, 0), add);
        let is_end = match node.op {
            // A library gives the statistics along with the output.
            Op::Attention(_, AttentionPart::Stats) => false,
            Op::Map(_) | Op::Composite(_) | Op::Random => {
                is_shared[node.place] || size >= MOST_OPS || results >= MOST_RESULTS
            }
            op => !op.is_view(),
        };
        costs[node.place] = if is_end { (0, 1) } else { (size, results) };
        ends.extend(is_end.then(|| node.value.downgrade()));
    }
    let inputs = (0..trace.input_count()).filter(|_| is_step).map(|input| trace.input_value(input).clone());
    Pieces { ends, _inputs: inputs.collect() }
}
