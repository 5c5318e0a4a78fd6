//! Fuses stages into kernels. A stage joins those that it reads, and those that read what it reads.

use super::lower::{Lowering, swept};
use crate::{
    compiler::choices::Choices,
    ir::{
        index::{Index, Var},
        kernel::Domain,
        tensor::{Graph, NodeId, Op},
    },
    target::Target,
};
use rustc_hash::{FxHashMap, FxHashSet};

const KERNEL_VALUES: usize = 400;
const KERNEL_ARGUMENTS: usize = 64;
/// How far the search for a cycle goes. Stages further apart than this stay apart.
const SEARCHED_GROUPS: usize = 48;
/// How many of a node's latest readers a new one tries to join.
const SIBLINGS: usize = 4;

pub(super) struct Group {
    /// In order.
    pub stages: Vec<NodeId>,
    /// `None` for a call.
    pub sweep: Option<Sweep>,
    /// The groups whose results it needs, by their places in the list.
    pub needs: Vec<usize>,
}

/// What a kernel ranges over.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    pub domain: Domain,
    pub extent: usize,
    reduces_rows: bool,
}

#[derive(Default)]
struct Stage {
    sweep: Option<Sweep>,
    /// Graph and addresses, as functions of the position in the stage's own sweep.
    reads: Vec<(NodeId, Index)>,
    values: usize,
    producers: Vec<NodeId>,
    /// Those that grouping has reached.
    consumers: Vec<NodeId>,
    /// The last stage that dwarfs it, and reads it or what small stages make of it.
    larger_consumer: Option<NodeId>,
    /// The first stage of its group. That one's `members` and `sweep` are the group's.
    leader: NodeId,
    members: Vec<NodeId>,
}

struct Grouper<'a> {
    graph: &'a Graph,
    target: &'a Target,
    stages: Vec<Stage>,
}

/// The groups, in an order in which they can run and which is as near to the recorded one as that allows.
pub(super) fn partition(
    graph: &Graph,
    is_root: &[bool],
    alone: &FxHashSet<NodeId>,
    target: &Target,
    choices: &Choices,
) -> Vec<Group> {
    let can_join = |id: NodeId| shares_kernels(graph[id].op) && !alone.contains(&id);
    let mut grouper = Grouper { graph, target, stages: graph.nodes.iter().map(|_| Stage::default()).collect() };
    let mut readers: FxHashMap<(NodeId, Index), Vec<NodeId>> = FxHashMap::default();
    let stages = || (0..is_root.len()).filter(|&id| is_root[id] && *graph.producers(id) == [id]);
    stages().for_each(|id| grouper.describe(id, is_root));
    stages().rev().for_each(|id| grouper.tell_producers(id));
    for id in stages() {
        grouper.connect(id);
        let stage = &grouper.stages[id];
        if choices.eager || !can_join(id) {
            continue;
        }
        let mut candidates: Vec<NodeId> = stage.producers.iter().rev().copied().collect();
        // A plain copy is often free, if it is alone.
        if graph[id].op != Op::Copy {
            let elements = swept(graph, id).numel();
            for read in stage.reads.iter().filter(|(node, _)| elements > 1 && 2 * graph[*node].numel() > elements) {
                let earlier = readers.entry(read.clone()).or_default();
                candidates.extend(earlier.iter().rev().take(SIBLINGS));
                earlier.push(id);
            }
        }
        for candidate in candidates.into_iter().filter(|&candidate| can_join(candidate)) {
            grouper.try_merge(grouper.stages[candidate].leader, grouper.stages[id].leader);
        }
    }
    grouper.in_order()
}

fn shares_kernels(op: Op) -> bool {
    !matches!(op, Op::Call(_) | Op::Scatter { .. } | Op::Assign)
}

impl Sweep {
    pub fn elements(self) -> usize {
        match self.domain {
            Domain::Flat => self.extent,
            Domain::Rows { columns, .. } => self.extent * columns,
        }
    }

    /// Whether `other` has no more than one element for each row of this.
    fn dwarfs(self, other: Sweep) -> bool {
        self.reduces_rows && other.elements() <= self.extent
    }

    fn merge(self, other: Sweep, resident_row: usize) -> Option<Sweep> {
        match (self.domain, other.domain) {
            (Domain::Rows { .. }, Domain::Flat) => other.merge(self, resident_row),
            (Domain::Flat, _) => (self.extent == other.elements()
                || (other.reduces_rows && self.extent == other.extent))
                .then_some(other),
            (Domain::Rows { columns, chunks }, Domain::Rows { columns: other_columns, chunks: other_chunks }) => {
                let (chunks, reduces_rows) = (chunks.or(other_chunks), self.reduces_rows || other.reduces_rows);
                let fits = !(reduces_rows && chunks.is_some()) || columns <= resident_row;
                let merged = Sweep { domain: Domain::Rows { columns, chunks }, extent: self.extent, reduces_rows };
                (fits && (self.extent, columns) == (other.extent, other_columns)).then_some(merged)
            }
        }
    }
}

impl Grouper<'_> {
    fn describe(&mut self, id: NodeId, is_root: &[bool]) {
        let (graph, node) = (self.graph, &self.graph[id]);
        let mut stage = Stage { leader: id, members: vec![id], ..Stage::default() };
        let mut sources: Vec<NodeId> = Vec::new();
        if let Op::Call(_) = node.op {
            sources.extend(node.inputs.iter().filter_map(|&input| Some(graph[input].strided?.0)));
        } else {
            let swept = swept(graph, id);
            let mut alone = Lowering::new(graph, is_root, Domain::Flat, swept.numel());
            alone.stage(id, false);
            (stage.reads, stage.values) = (alone.reads().collect(), alone.kernel.values.len());
            sources.extend(stage.reads.iter().map(|(source, _)| source));
            if !shares_kernels(node.op) {
                sources.push(node.inputs[0]);
            }
            let grid = |chunks| (Domain::Rows { columns: swept.shape[1], chunks }, swept.shape[0]);
            let (domain, extent) = match node.op {
                Op::RowReduce(_) => grid(None),
                Op::SplitReduce(_) => grid(Some(node.shape[0])),
                _ => (Domain::Flat, swept.numel()),
            };
            stage.sweep = Some(Sweep { domain, extent, reduces_rows: matches!(node.op, Op::RowReduce(_)) });
        }
        stage.producers = sources.into_iter().flat_map(|source| graph.producers(source)).collect();
        stage.producers.sort_unstable();
        stage.producers.dedup();
        self.stages[id] = stage;
    }

    /// Called on the stages from the last to the first.
    fn tell_producers(&mut self, id: NodeId) {
        for producer in self.stages[id].producers.clone() {
            let mut consumers = [Some(id), self.stages[id].larger_consumer].into_iter().flatten();
            let sweeps = |consumer: &NodeId| self.likely_sweep(*consumer).zip(self.stages[producer].sweep);
            let larger = consumers.find(|consumer| sweeps(consumer).is_some_and(|(theirs, own)| theirs.dwarfs(own)));
            self.stages[producer].larger_consumer = self.stages[producer].larger_consumer.max(larger);
        }
    }

    /// A map over rows that have just been reduced is likely to join that kernel.
    fn likely_sweep(&self, id: NodeId) -> Option<Sweep> {
        let own = self.stages[id].sweep?;
        let mut earlier = self.stages[id].producers.iter().filter_map(|&producer| self.stages[producer].sweep);
        earlier
            .find(|rows| own.domain == Domain::Flat && rows.reduces_rows && rows.elements() == own.extent)
            .or(Some(own))
    }

    fn connect(&mut self, id: NodeId) {
        for producer in self.stages[id].producers.clone() {
            self.stages[producer].consumers.push(id);
        }
    }

    fn try_merge(&mut self, a: NodeId, b: NodeId) {
        let (first, second) = (a.min(b), a.max(b));
        let sweeps = self.stages[first].sweep.zip(self.stages[second].sweep).filter(|_| first != second);
        let Some(sweep) = sweeps.and_then(|(a, b)| a.merge(b, self.target.resident_row)) else { return };
        let mut members = [&self.stages[first].members[..], &self.stages[second].members[..]].concat();
        members.sort_unstable();
        if self.fits(&members)
            && members.iter().all(|&reader| self.reads_in_registers(reader, &members, sweep))
            && !self.holds_up(first, second, sweep, &members)
            && !self.holds_up(second, first, sweep, &members)
            && !self.reaches_indirectly(first, second)
            && !self.reaches_indirectly(second, first)
        {
            members.iter().for_each(|&member| self.stages[member].leader = first);
            self.stages[second].members.clear();
            (self.stages[first].members, self.stages[first].sweep) = (members, Some(sweep));
        }
    }

    fn fits(&self, members: &[NodeId]) -> bool {
        let stages = || members.iter().map(|&member| &self.stages[member]);
        let read: FxHashSet<NodeId> = stages().flat_map(|stage| stage.reads.iter().map(|(node, _)| *node)).collect();
        let is_outside = |node: &&NodeId| !matches!(self.graph[**node].op, Op::Scalar(_)) && !members.contains(node);
        stages().map(|stage| stage.values).sum::<usize>() <= KERNEL_VALUES
            && read.iter().filter(is_outside).count() + members.len() <= self.target.kernel_tensors
            && read.len() + members.len() <= KERNEL_ARGUMENTS
    }

    /// Whether all that `reader` takes from the other members is what its own thread or row has computed.
    fn reads_in_registers(&self, reader: NodeId, members: &[NodeId], sweep: Sweep) -> bool {
        let elements = swept(self.graph, reader).numel();
        let position = Index::var(Var::Column, elements);
        self.stages[reader].reads.iter().all(|(source, address)| {
            let node = &self.graph[*source];
            match node.op {
                Op::InPlaceConcat => !node.inputs.iter().any(|piece| members.contains(piece)),
                _ if !members.contains(source) => true,
                Op::SplitReduce(_) => false,
                _ if node.numel() == elements => *address == position,
                _ => elements == sweep.elements() && *address == position.div((elements / sweep.extent) as i64),
            }
        })
    }

    /// Whether merging would make a small result that a larger kernel is yet to read wait for some other large kernel.
    /// That would part those two: the count of a mean loss must not wait for the loss, or its gradient is a second pass.
    fn holds_up(&self, awaited: NodeId, other: NodeId, sweep: Sweep, members: &[NodeId]) -> bool {
        let is_large = |id: NodeId| self.likely_sweep(id).is_some_and(|own| own.dwarfs(sweep));
        let is_awaited = |&member: &NodeId| {
            self.stages[member].larger_consumer.is_some_and(|id| Some(&id) > members.last() && is_large(id))
        };
        // The large kernels that a group waits for, directly or through small ones, apart from through `awaited`.
        let large_needs = |group: NodeId| {
            let (mut found, mut next) = (self.needs(group), 0);
            while let Some(&id) = found.get(next).filter(|_| next < SEARCHED_GROUPS) {
                found.extend(if is_large(id) || id == awaited { Vec::new() } else { self.needs(id) });
                next += 1;
            }
            found.retain(|&id| is_large(id));
            found
        };
        self.stages[awaited].members.iter().any(is_awaited) && !self.needs(awaited).contains(&other) && {
            let anyway = large_needs(awaited);
            large_needs(other).iter().any(|id| !anyway.contains(id))
        }
    }

    /// Whether `to` needs `from` by way of a third group, or the search gave up.
    fn reaches_indirectly(&self, from: NodeId, to: NodeId) -> bool {
        let (mut seen, mut frontier) = (vec![from], vec![from]);
        while let Some(group) = frontier.pop() {
            for &consumer in self.stages[group].members.iter().flat_map(|&member| &self.stages[member].consumers) {
                let next = self.stages[consumer].leader;
                if (next == to && group != from) || seen.len() > SEARCHED_GROUPS {
                    return true;
                }
                if next != to && !seen.contains(&next) {
                    seen.push(next);
                    frontier.push(next);
                }
            }
        }
        false
    }

    fn needs(&self, leader: NodeId) -> Vec<NodeId> {
        let producers = self.stages[leader].members.iter().flat_map(|&member| &self.stages[member].producers);
        let mut needs: Vec<NodeId> = producers.map(|&id| self.stages[id].leader).filter(|&id| id != leader).collect();
        needs.sort_unstable();
        needs.dedup();
        needs
    }

    fn in_order(&self) -> Vec<Group> {
        let mut places: Vec<Option<usize>> = vec![None; self.stages.len()];
        let mut stack: Vec<NodeId> =
            (0..places.len()).rev().filter(|&id| !self.stages[id].members.is_empty()).collect();
        let mut groups = Vec::new();
        while let Some(leader) = stack.pop() {
            if places[leader].is_some() {
                continue;
            }
            let (stage, needed) = (&self.stages[leader], self.needs(leader));
            if let Some(needs) = needed.iter().map(|&id| places[id]).collect() {
                places[leader] = Some(groups.len());
                groups.push(Group { stages: stage.members.clone(), sweep: stage.sweep, needs });
            } else {
                stack.push(leader);
                stack.extend(needed.into_iter().rev());
            }
        }
        groups
    }
}
