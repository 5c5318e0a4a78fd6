//! Takes a loop over time, and gives its body's nodes for each time. So a step fuses with the next, and a gradient's loop
//! finds the values that the forward one has made.

use super::Legalizer;
use crate::{
    graph::{Body, Interned},
    ir::tensor::{NodeId, NodeIds, View},
    layout,
};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(super) struct Loops {
    /// By body and operands, and then by result: its node at each time, or only the last of a state.
    results: FxHashMap<(Interned<Body>, NodeIds), Vec<Vec<NodeId>>>,
    /// The nodes that are stacked over time, by their stack, and the other way round.
    parts: FxHashMap<NodeId, Vec<NodeId>>,
    stacks: FxHashMap<Vec<NodeId>, NodeId>,
    /// What some loop reads in each of its steps.
    pub invariants: FxHashSet<NodeId>,
}

impl Legalizer<'_> {
    pub(super) fn time_loop(
        &mut self,
        body: Interned<Body>,
        result: usize,
        inputs: &[NodeId],
        shape: &[usize],
    ) -> NodeId {
        let key = (body, NodeIds::from_slice(inputs));
        if !self.loops.results.contains_key(&key) {
            let results = self.unroll(&body, inputs);
            self.loops.results.insert(key.clone(), results);
        }
        let parts = self.loops.results[&key][result].clone();
        if result < body.states {
            return parts[0];
        }
        self.loops.stacks.get(&parts).copied().unwrap_or_else(|| {
            let one = layout::resized(shape, 0, 1);
            let rows: Vec<NodeId> = parts.iter().map(|&part| self.graph.reshape(part, &one)).collect();
            let stack = self.concat(0, &rows, shape);
            self.loops.stacks.insert(parts.clone(), stack);
            self.loops.parts.insert(stack, parts);
            stack
        })
    }

    fn unroll(&mut self, body: &Body, inputs: &[NodeId]) -> Vec<Vec<NodeId>> {
        let (variables, captures) = inputs.split_at(body.states + body.slices);
        let (mut nodes, times) = (variables.to_vec(), self.graph[variables[body.states]].shape[0]);
        nodes.resize(variables.len() + body.steps.len(), NodeId::MAX);
        nodes.extend(captures);
        self.loops.invariants.extend(captures);
        let mut results = vec![vec![NodeId::MAX; times]; body.results.len()];
        for count in 0..times {
            let time = if body.is_reversed { times - 1 - count } else { count };
            for at in body.states..variables.len() {
                nodes[at] = self.at_time(variables[at], time);
            }
            for (at, step) in (variables.len()..).zip(&body.steps) {
                let inputs: NodeIds = step.inputs.iter().map(|&input| nodes[input]).collect();
                nodes[at] = self.op(step.op, &inputs, &step.shape, step.dtype);
            }
            for (at, (result, &place)) in results.iter_mut().zip(&body.results).enumerate() {
                result[if at < body.states { 0 } else { time }] = nodes[place];
            }
            (0..body.states).for_each(|at| nodes[at] = results[at][0]);
        }
        results
    }

    fn at_time(&mut self, stack: NodeId, time: usize) -> NodeId {
        if let Some(parts) = self.loops.parts.get(&stack) {
            return parts[time];
        }
        let shape = layout::resized(&self.graph[stack].shape, 0, 1);
        let slice = self.graph.view(View::Slice { dim: 0, start: time as i64, step: 1 }, &[stack], &shape);
        self.graph.reshape(slice, &shape[1..])
    }
}
