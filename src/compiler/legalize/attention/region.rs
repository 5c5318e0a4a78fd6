//! Takes the nodes that a call is to compute for each of its scores, and gives those that it must load.

use crate::{
    compiler::legalize::builder::Builder,
    ir::tensor::{MAX_DEPTH, NodeId, NodeIds, Op},
};
use rustc_hash::FxHashMap;

/// Of a region, apart from what its products go through.
const MOST_NODES: usize = 192;

/// What a node is made of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    /// Positions and numbers alone.
    Positions,
    Memory,
    Product,
}

/// What is inlined into the scores of one attention.
pub(super) struct Inlining {
    /// Of one head.
    scores: usize,
    product: NodeId,
    /// By node that was met: `None` if it is loaded.
    sources: FxHashMap<NodeId, Option<Source>>,
}

impl Inlining {
    pub fn new(graph: &Builder, results: &[NodeId], product: NodeId) -> Inlining {
        let scores = graph[product].shape[2] * graph[product].shape[3];
        let mut inlining = Inlining { scores, product, sources: FxHashMap::default() };
        results.iter().for_each(|&result| _ = inlining.visit(graph, result, 0));
        inlining
    }

    /// All that has as many elements as the scores is inlined, so that it is never stored. What is smaller is stored
    /// once, unless it needs no memory at all.
    fn visit(&mut self, graph: &Builder, id: NodeId, depth: usize) -> Source {
        if let Some(known) = self.sources.get(&id) {
            return known.unwrap_or(Source::Memory);
        }
        let (node, is_late) = (&graph[id], depth > MAX_DEPTH || self.sources.len() > MOST_NODES);
        let can_be_stored = node.strided == Some((id, 0));
        let can_be_inlined = !can_be_stored || matches!(node.op, Op::Map(_) | Op::Gather { .. } | Op::Concat { .. });
        // Nothing before the product is made from it.
        let may_stop = can_be_stored && is_late && id < self.product;
        let source = (can_be_inlined && !may_stop).then(|| {
            let own = if node.op == Op::Given { Source::Product } else { Source::Positions };
            node.inputs.iter().fold(own, |source, &input| source.max(self.visit(graph, input, depth + node.depth())))
        });
        let source = source.filter(|&source| source != Source::Memory || !can_be_stored || node.numel() >= self.scores);
        self.sources.insert(id, source);
        source.unwrap_or(Source::Memory)
    }

    /// `None` if the node is loaded.
    pub fn source(&self, id: NodeId) -> Option<Source> {
        self.sources.get(&id).copied().flatten()
    }

    /// The stored nodes that these load.
    pub fn captures(&self, graph: &Builder, results: &[NodeId]) -> NodeIds {
        let (mut seen, mut next) = (results.to_vec(), 0);
        while let Some(&id) = seen.get(next) {
            for &input in graph[id].inputs.iter().filter(|_| self.source(id).is_some()) {
                if !seen.contains(&input) {
                    seen.push(input);
                }
            }
            next += 1;
        }
        let mut captures: NodeIds = seen.into_iter().filter(|&id| self.source(id).is_none()).collect();
        captures.sort_unstable();
        captures.dedup();
        captures
    }
}
