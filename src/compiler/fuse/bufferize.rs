//! Takes the groups in order, and gives their steps on numbered buffers, none of which has a place in memory yet.

use super::{
    budget::{UNTOUCHED, peak},
    groups::{Groups, SizedDomain},
    lower::{Argument, Lowering},
};
use crate::ir::{
    op::Routine,
    plan::{Call, Item, Operand, Region, Slice, Step, Work},
    tensor::{Graph, NodeId, Op},
};
use rustc_hash::FxHashMap;

pub(in crate::compiler) struct Buffer {
    pub role: Role,
    pub bytes: usize,
    /// It holds an in-place concat, so several steps may each write a part.
    pub has_parts: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::compiler) enum Role {
    Input { index: usize, released: bool },
    Scalar(usize),
    Temporary,
    Output(usize),
}

/// The most bytes that they take at once, given the buffers that are used at each moment.
pub(in crate::compiler) fn peak_of_temporaries(
    buffers: &[Buffer],
    moments: impl Iterator<Item = impl Iterator<Item = usize>>,
) -> usize {
    let mut lives = vec![UNTOUCHED; buffers.len()];
    for (moment, used) in moments.enumerate() {
        used.for_each(|at| lives[at] = lives[at].start.min(moment)..moment + 1);
    }
    let temporaries = buffers.iter().zip(lives).filter(|(buffer, _)| buffer.role == Role::Temporary);
    peak(temporaries.map(|(buffer, life)| (buffer.bytes, life)))
}

struct Builder<'a> {
    graph: &'a Graph,
    released: &'a [bool],
    /// By the node that owns the memory.
    outputs: FxHashMap<NodeId, usize>,
    /// Likewise: its buffer.
    numbers: Vec<Option<usize>>,
    /// By node: it is an output, or a later step reads it.
    in_memory: Vec<bool>,
    buffers: Vec<Buffer>,
}

/// A step for each of these groups that has work.
pub(super) fn bufferize(
    groups: &Groups<'_>,
    order: &[NodeId],
    is_root: &[bool],
    released: &[bool],
) -> (Vec<Step>, Vec<Buffer>) {
    let graph = groups.graph;
    let outputs = graph.outputs.iter().enumerate().map(|(index, output)| (graph[output.node].alias.0, index)).collect();
    let (numbers, mut in_memory) = (vec![None; graph.nodes.len()], vec![false; graph.nodes.len()]);
    graph.outputs.iter().for_each(|output| in_memory[output.node] = true);
    let mut builder = Builder { graph, released, outputs, numbers, in_memory, buffers: Vec::new() };
    let mut lowering = Lowering::new(graph, is_root);
    // Last to first, so that a root is lowered after all that might read it from memory.
    let steps = order.iter().rev().filter_map(|&leader| match (groups[leader].domain, graph[leader].op) {
        (Some(domain), _) => Some(builder.kernel(&mut lowering, &groups[leader].members, domain)),
        (None, Op::Call(routine)) => Some(builder.call(&mut lowering, &groups[leader].members, routine)),
        (None, _) => None,
    });
    let mut steps: Vec<Step> = steps.collect();
    steps.reverse();
    (steps, builder.buffers)
}

impl Builder<'_> {
    fn kernel(&mut self, lowering: &mut Lowering<'_>, roots: &[NodeId], domain: SizedDomain) -> Step {
        let kernel =
            lowering.kernel(domain.kind, domain.extent, roots.iter().map(|&root| (root, self.is_stored(root))));
        let (arguments, bytes) = self.arguments(&lowering.arguments, domain.elements());
        let work = Work::Kernel(kernel.into(), vec![Item { extent: domain.extent, arguments }]);
        Step { work, after: Vec::new(), origins: lowering.origins.clone(), bytes }
    }

    /// Any earlier root that writes to the same memory is stored too.
    fn is_stored(&mut self, root: NodeId) -> bool {
        let owner = self.graph[root].alias.0;
        std::mem::replace(&mut self.in_memory[owner], true) || owner != root
    }

    /// Their slices, and the bytes that a kernel over so many elements moves.
    fn arguments(&mut self, arguments: &[Argument], elements: usize) -> (Vec<Slice>, usize) {
        arguments.iter().for_each(|argument| self.in_memory[argument.node] = true);
        let touched = arguments.iter().map(|argument| &self.graph[argument.node]);
        let touched = touched.filter(|node| !matches!(node.op, Op::Scalar(_)));
        let bytes = touched.map(|node| node.numel().min(elements) * node.dtype.size()).sum();
        (arguments.iter().map(|argument| self.slice(argument.node, argument.offset)).collect(), bytes)
    }

    /// Any members after the call are its epilogue.
    fn call(&mut self, lowering: &mut Lowering<'_>, members: &[NodeId], routine: Routine) -> Step {
        let (graph, id, roots) = (self.graph, members[0], &members[1..]);
        let epilogue = (!roots.is_empty()).then(|| self.epilogue(lowering, graph.results[&id][0], roots));
        let (epilogue, mut bytes) = epilogue.map_or((None, 0), |(region, bytes)| (Some(region), bytes));
        let mut origins = vec![graph[id].origin];
        if epilogue.is_some() {
            origins.extend(lowering.origins.iter().filter(|&&origin| origin != graph[id].origin));
        }
        let mut operand = |id: NodeId| {
            let node = &graph[id];
            let scalar = matches!(node.op, Op::Scalar(_)).then_some((id, 0));
            let (base, offset) = node.strided.or(scalar).expect("a call's operands are strided views or scalars");
            self.in_memory[base] = true;
            bytes += node.bytes().min(graph[base].bytes());
            let (shape, strides) = (node.shape.clone(), node.strides.clone());
            Operand { slice: self.slice(base, offset), shape, strides, dtype: node.dtype }
        };
        let own = graph[id].inputs.len() - graph.regions.get(&id).map_or(0, |region| region.captures);
        let inputs = graph[id].inputs[..own].iter().map(|&input| operand(input)).collect();
        let outputs = graph.results[&id].iter().filter(|_| epilogue.is_none()).map(|&output| operand(output)).collect();
        let region = graph.regions.contains_key(&id).then(|| self.region(lowering, id)).or(epilogue);
        let work = Work::Call(Box::new(Call { routine, inputs, outputs, region }));
        Step { work, after: Vec::new(), origins, bytes }
    }

    /// With the bytes that it moves.
    fn epilogue(&mut self, lowering: &mut Lowering<'_>, result: NodeId, roots: &[NodeId]) -> (Region, usize) {
        let (node, is_read_later) = (&self.graph[result], self.in_memory[result]);
        let kernel = lowering.epilogue((result, is_read_later), roots.iter().map(|&root| (root, self.is_stored(root))));
        let (slices, bytes) = self.arguments(&lowering.arguments[1..], node.numel());
        let arguments = [None].into_iter().chain(slices.into_iter().map(Some)).collect();
        (Region { kernel, rows: node.numel(), shape: node.shape.clone(), arguments }, bytes)
    }

    fn region(&mut self, lowering: &mut Lowering<'_>, call: NodeId) -> Region {
        let (graph, kernel) = (self.graph, lowering.region(call));
        let arguments = lowering.arguments.iter().map(|&Argument { node, offset, .. }| {
            (node != call && graph[node].op != Op::Given).then(|| {
                self.in_memory[node] = true;
                self.slice(node, offset)
            })
        });
        let shape = graph.regions[&call].shape.clone();
        Region { kernel, rows: shape[..shape.len() - 1].iter().product(), shape, arguments: arguments.collect() }
    }

    fn slice(&mut self, id: NodeId, offset: i64) -> Slice {
        let (owner, start) = self.graph[id].alias;
        let node = &self.graph[owner];
        let buffer = *self.numbers[owner].get_or_insert_with(|| {
            let role = match node.op {
                Op::Input(index) => Role::Input { index, released: self.released[index] },
                Op::Scalar(index) => Role::Scalar(index),
                _ => self.outputs.get(&owner).map_or(Role::Temporary, |&index| Role::Output(index)),
            };
            let bytes = if let Role::Scalar(_) = role { 8 } else { node.bytes() };
            self.buffers.push(Buffer { role, bytes, has_parts: node.op == Op::InPlaceConcat });
            self.buffers.len() - 1
        });
        Slice { buffer, offset: (start + offset) as usize * node.dtype.size() }
    }
}
