//! Takes tensor IR, and gives the fusion roots: the nodes that are computed once, and not inlined wherever they are used.
//!
//! A root need not reach memory. If all that read it land in its kernel, it stays in a register.

use super::{
    budget::Budget,
    cost,
    inlined::{Demand, Inlined, beneath_views, can_be_stored},
    legal,
};
use crate::{
    compiler::choices::Choices,
    ir::tensor::{Graph, Node, NodeId, NodeIds, Op, View},
    target::Target,
};
use rustc_hash::FxHashSet;
use std::{cell::OnceCell, collections::BTreeSet};

pub(super) struct Roots {
    /// By node: it is a root or an input. One that no output needs is neither.
    pub is_root: Vec<bool>,
    /// Those that must have a kernel to themselves.
    pub alone: FxHashSet<NodeId>,
}

struct Inliner<'a> {
    graph: &'a Graph,
    target: &'a Target,
    is_eager: bool,
    budget: &'a mut Budget,
    demands: Vec<Demand>,
    largest_bytes: usize,
    is_root: Vec<bool>,
    /// By node: what its users get.
    inlined: Vec<Inlined>,
}

pub(super) fn choose_roots(graph: &Graph, target: &Target, choices: &Choices, budget: &mut Budget) -> Roots {
    let (mut is_root, demands) = demands(graph);
    let alone = if choices.baseline.is_some() { cost::cuts_in_sums(graph, &demands) } else { FxHashSet::default() };
    alone.iter().for_each(|&id| is_root[id] = true);
    let largest_bytes = graph.nodes.iter().filter(|node| !node.is_view()).map(Node::bytes).max().unwrap_or(0);
    let inlined = vec![Inlined::default(); graph.nodes.len()];
    let mut inliner =
        Inliner { graph, target, is_eager: choices.eager, budget, demands, largest_bytes, is_root, inlined };
    inliner.run();
    Roots { is_root: inliner.is_root, alone }
}

impl Inliner<'_> {
    /// Goes through the nodes in order. A root that is added behind changes what its users read, so those are done again.
    fn run(&mut self) {
        let (graph, users, mut stale) = (self.graph, OnceCell::new(), BTreeSet::new());
        for latest in 0..graph.nodes.len() {
            let mut next = (self.demands[latest].users > 0).then_some(latest);
            while let Some(id) = next {
                match self.visit(id) {
                    Ok(inlined) if inlined == self.inlined[id] => {}
                    Ok(inlined) => {
                        self.inlined[id] = inlined;
                        if id < latest {
                            let users = &users.get_or_init(|| users_of(graph, &self.demands))[id];
                            stale.extend(users.iter().take_while(|&&user| user < latest));
                        }
                    }
                    Err(sources) => {
                        sources.iter().for_each(|&source| self.is_root[source] = true);
                        stale.extend(sources.into_iter().chain([id]));
                    }
                }
                next = stale.pop_first();
            }
        }
    }

    /// Decides whether the node is a root, and gives what its users get. Or else it gives the nodes that are inlined in
    /// it and must become roots first.
    fn visit(&mut self, id: NodeId) -> Result<Inlined, NodeIds> {
        let graph = self.graph;
        let first = |sources: NodeIds| if sources.is_empty() { Ok(()) } else { Err(sources) };
        first(cost::roots_before_unrolling(graph, id, &self.inlined, &self.is_root))?;
        let own = Inlined::of(graph, id, &self.inlined, &self.is_root);
        if !legal::has_bindings_for(graph, &own, self.target) {
            first(self.input_with_most_tensors(id).into_iter().collect())?;
        }
        if can_be_stored(graph, id) && !self.is_root[id] && !self.try_inline(id, &own) {
            let (demand, known) = (self.demands[id], (&*self.inlined, &*self.is_root));
            first(cost::smaller_roots(graph, id, &own, demand, known, self.target))?;
            self.is_root[id] = true;
        }
        if !self.is_root[id] {
            return Ok(own);
        }
        self.budget.store(id);
        Ok(own.into_load(graph, id))
    }

    fn try_inline(&mut self, id: NodeId, own: &Inlined) -> bool {
        let graph = self.graph;
        !self.is_eager
            && legal::can_be_lowered(own)
            && cost::is_worth_inlining(graph, id, own, self.demands[id], self.largest_bytes, self.target)
            && !cost::narrows_a_root(graph, id, &self.demands, &self.is_root)
            && self.budget.try_inline(id, own.reads.iter().map(|&read| graph[read].alias.0))
    }

    /// Unless each reads just one.
    fn input_with_most_tensors(&self, id: NodeId) -> Option<NodeId> {
        let tensors = |input: &&NodeId| self.inlined[**input].tensors(self.graph);
        let input = self.graph[id].inputs.iter().max_by_key(tensors).filter(|input| tensors(input) > 1)?;
        Some(beneath_views(self.graph, *input))
    }
}

/// By node: whether it is a root whatever that costs, and how it is used.
fn demands(graph: &Graph) -> (Vec<bool>, Vec<Demand>) {
    let mut is_root = vec![false; graph.nodes.len()];
    let mut demands = vec![Demand::default(); graph.nodes.len()];
    for output in graph.outputs.iter().filter(|output| output.bytes > 0) {
        is_root[output.node] = true;
        demands[output.node].users += 1;
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let demand = demands[id];
        if demand.users == 0 {
            continue;
        }
        is_root[id] |= !legal::can_be_inlined(node.op);
        let passed_on =
            if node.is_view() { demand } else { Demand { users: 1, repeated: false, whole: true, ..demand } };
        let points = if is_root[id] { 0 } else { demand.points }.max(if matches!(node.op, Op::Map(_)) {
            node.numel()
        } else {
            0
        });
        let is_slice = matches!(node.op, Op::View(View::Slice { .. }));
        let reads_each_once = matches!(
            node.op,
            Op::SplitReduce(_) | Op::InPlaceConcat | Op::Assign | Op::Call(_) | Op::Result | Op::Strided
        );
        for (at, &input) in node.inputs.iter().enumerate() {
            if node.inputs.len() > 3 || !node.inputs[..at].contains(&input) {
                demands[input].users += passed_on.users;
                demands[input].points = demands[input].points.max(points);
                demands[input].whole |= passed_on.whole && !is_slice;
                demands[input].repeated |=
                    passed_on.repeated || (!reads_each_once && graph[input].numel() < node.numel());
            }
            if let (Op::Call(_), Some((base, _))) = (node.op, graph[input].strided) {
                is_root[base] = true;
            }
        }
    }
    (is_root, demands)
}

/// By node, in order.
fn users_of(graph: &Graph, demands: &[Demand]) -> Vec<NodeIds> {
    let mut users = vec![NodeIds::new(); graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().filter(|(id, _)| demands[*id].users > 0) {
        node.inputs.iter().for_each(|&input| users[input].push(id));
    }
    users
}
