//! Finds the small parts of large results that are to be copied out at once.
//!
//! Inlined into a late user, such as a `stack` of a row from each batch, each would keep its whole result alive until then.

use crate::graph::{Op, Program, Recorded};

/// Up to this many bytes beside the largest result, the copies are not worth their launches.
const SAMPLED_BYTES: usize = 32 << 20;

/// By node: whether it is a slice or a gather of a result of which an eighth or less is read.
pub(super) fn samples(program: &Program) -> Vec<bool> {
    let nodes = &program.nodes;
    let source_of = |node: &Recorded| {
        let mut source =
            *node.inputs.first().filter(|_| matches!(node.op(), Some(Op::Slice { .. } | Op::Gather { .. })))?;
        while let Some(Op::Reshape | Op::Permute(_)) = nodes[source].op() {
            source = nodes[source].inputs[0];
        }
        Some(source)
    };
    let mut read: Vec<usize> = nodes.iter().map(|node| if node.held { node.bytes() } else { 0 }).collect();
    for (id, node) in nodes.iter().enumerate().rev() {
        for (at, &input) in node.inputs.iter().enumerate() {
            read[input] = read[input].saturating_add(match node.op() {
                Some(Op::Slice { .. } | Op::Gather { .. }) if at == 0 => node.bytes(),
                Some(Op::Reshape | Op::Permute(_)) => read[id],
                _ => nodes[input].bytes(),
            });
        }
    }
    let is_sampled = |id: usize| {
        let is_result = nodes[id].op().is_some_and(|op| !op.is_view() && !nodes[id].inputs.is_empty());
        is_result && read[id] <= nodes[id].bytes() / 8
    };
    let sizes = || (0..nodes.len()).filter(|&id| is_sampled(id)).map(|id| nodes[id].bytes());
    let are_many = sizes().fold(0, usize::saturating_add) - sizes().max().unwrap_or(0) > SAMPLED_BYTES;
    let is_small = |node: &Recorded, source: usize| is_sampled(source) && node.bytes() <= nodes[source].bytes() / 8;
    nodes.iter().map(|node| are_many && source_of(node).is_some_and(|source| is_small(node, source))).collect()
}
