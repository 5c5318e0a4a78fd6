//! Takes a scatter, and gives one that can write over its base.

use super::builder::Builder;
use crate::ir::tensor::{NodeId, NodeIds, Op};
use rustc_hash::FxHashSet;

/// How many of the nodes behind a source are searched.
const SEARCHED_NODES: usize = 256;

/// A kernel cannot look rows up in a table while it writes to it, so the whole table would be copied. A few new rows that are
/// made from look-ups are stored instead.
pub(super) fn scatter(graph: &mut Builder, op: Op, inputs: &[NodeId]) -> NodeId {
    let (mut inputs, [base, source]) = (NodeIds::from_slice(inputs), [0, 2].map(|at| &graph[inputs[at]]));
    if matches!(base.op, Op::Input(_)) && 2 * source.numel() <= base.numel() && has_look_ups(graph, inputs[2]) {
        inputs[2] = graph.copy(inputs[2], source.dense_strides());
    }
    graph.update(op, &inputs)
}

/// Whether what can be inlined in the node gathers from a larger input.
fn has_look_ups(graph: &Builder, id: NodeId) -> bool {
    let (mut open, mut seen) = (vec![id], FxHashSet::default());
    while let Some(node) = open.pop().filter(|_| seen.len() < SEARCHED_NODES) {
        match (graph[node].op, &*graph[node].inputs) {
            _ if !seen.insert(node) => {}
            (Op::Gather { .. }, &[table, ..])
                if matches!(graph[table].op, Op::Input(_)) && graph[table].numel() > graph[id].numel() =>
            {
                return true;
            }
            (Op::Map(_) | Op::View(_) | Op::Gather { .. } | Op::Concat { .. } | Op::SerialReduce(_), inputs) => {
                open.extend(inputs);
            }
            _ => {}
        }
    }
    false
}
