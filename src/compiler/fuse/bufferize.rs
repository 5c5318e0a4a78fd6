//! Turns groups into work on numbered buffers, none of which has a place in memory yet.

use super::{
    lower::Lowering,
    partition::{Group, Sweep},
};
use crate::ir::{
    plan::{Call, Item, Operand, Slice, Step, Work},
    tensor::{Graph, NodeId, Op},
};
use rustc_hash::{FxHashMap, FxHashSet};

pub(in crate::compiler) struct Buffer {
    pub role: Role,
    pub bytes: usize,
    /// Several stages each write a part.
    pub joined: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::compiler) enum Role {
    Input { index: usize, released: bool },
    Scalar(usize),
    Temporary,
    Output(usize),
}

struct Builder<'a> {
    graph: &'a Graph,
    released: &'a [bool],
    /// By the node that owns the memory.
    outputs: FxHashMap<NodeId, usize>,
    numbers: FxHashMap<NodeId, usize>,
    buffers: Vec<Buffer>,
}

/// A step for each group, whose `after` so far lists only the steps whose results it reads.
pub(super) fn bufferize(
    graph: &Graph,
    is_root: &[bool],
    groups: &[Group],
    released: &[bool],
) -> (Vec<Step>, Vec<Buffer>) {
    let outputs = graph.outputs.iter().enumerate().map(|(index, result)| (graph[result.node].alias.0, index)).collect();
    let mut builder = Builder { graph, released, outputs, numbers: FxHashMap::default(), buffers: Vec::new() };
    // Last to first, so that a stage is lowered after all that might read it from memory.
    let mut in_memory: FxHashSet<NodeId> = graph.outputs.iter().map(|result| result.node).collect();
    let steps = groups.iter().rev().map(|group| match group.sweep {
        Some(sweep) => builder.kernel(group, sweep, is_root, &mut in_memory),
        None => builder.call(group, &mut in_memory),
    });
    let mut steps: Vec<Step> = steps.collect();
    steps.reverse();
    (steps, builder.buffers)
}

impl Builder<'_> {
    fn kernel(&mut self, group: &Group, sweep: Sweep, is_root: &[bool], in_memory: &mut FxHashSet<NodeId>) -> Step {
        let graph = self.graph;
        let mut lowering = Lowering::new(graph, is_root, sweep.domain, sweep.extent);
        for &stage in &group.stages {
            let home = graph[stage].alias.0;
            lowering.stage(stage, home != stage || in_memory.contains(&stage));
            in_memory.insert(home);
        }
        in_memory.extend(lowering.arguments.iter().map(|argument| argument.node));

        let touched = lowering.arguments.iter().map(|argument| &graph[argument.node]);
        let touched = touched.filter(|node| !matches!(node.op, Op::Scalar(_)));
        let bytes = touched.map(|node| node.numel().min(sweep.elements()) * node.dtype.size()).sum();
        let arguments = lowering.arguments.iter().map(|argument| self.slice(argument.node, argument.offset)).collect();
        let work = Work::Kernel(lowering.kernel, vec![Item { extent: sweep.extent, arguments }]);
        Step { work, after: group.needs.clone(), origins: lowering.origins, bytes }
    }

    fn call(&mut self, group: &Group, in_memory: &mut FxHashSet<NodeId>) -> Step {
        let (graph, id) = (self.graph, group.stages[0]);
        let Op::Call(routine) = graph[id].op else { unreachable!("only a call has no sweep") };
        let mut bytes = 0;
        let mut operand = |id: NodeId| {
            let node = &graph[id];
            let (base, offset) = node.strided.expect("a call's operands are windows");
            in_memory.insert(base);
            bytes += node.bytes().min(graph[base].bytes());
            let (shape, strides) = (node.shape.clone(), node.strides.clone());
            Operand { slice: self.slice(base, offset), shape, strides, dtype: node.dtype }
        };
        let inputs = graph[id].inputs.iter().map(|&input| operand(input)).collect();
        let outputs = graph.results[&id].iter().map(|&output| operand(output)).collect();
        let work = Work::Call(Call { routine, inputs, outputs });
        Step { work, after: group.needs.clone(), origins: vec![graph[id].origin], bytes }
    }

    fn slice(&mut self, id: NodeId, offset: i64) -> Slice {
        let (owner, start) = self.graph[id].alias;
        let node = &self.graph[owner];
        let buffer = *self.numbers.entry(owner).or_insert_with(|| {
            let role = match node.op {
                Op::Input(index) => Role::Input { index, released: self.released[index] },
                Op::Scalar(index) => Role::Scalar(index),
                _ => self.outputs.get(&owner).map_or(Role::Temporary, |&index| Role::Output(index)),
            };
            let bytes = if let Role::Scalar(_) = role { 8 } else { node.bytes() };
            self.buffers.push(Buffer { role, bytes, joined: node.op == Op::InPlaceConcat });
            self.buffers.len() - 1
        });
        Slice { buffer, offset: (start + offset) as usize * node.dtype.size() }
    }
}
