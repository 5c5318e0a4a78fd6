//! Takes the fusion roots, and gives what each reads and is read by. Each starts as a group of its own.
//!
//! A group is one kernel, or a call and its epilogue. An in-place concat is a group too, with no work: its readers need it and it needs its
//! parts, which takes far fewer edges than from each reader to each part.

use super::lower::{Lowering, domain_node};
use crate::ir::{
    index::Index,
    kernel::Domain,
    tensor::{Graph, NodeId, NodeIds, Op},
};
use smallvec::{SmallVec, smallvec};

/// How far a search through the groups goes. Roots further apart than this stay apart.
pub(super) const SEARCHED_GROUPS: usize = 48;

/// What a kernel ranges over.
#[derive(Clone, Copy)]
pub(super) struct SizedDomain {
    pub kind: Domain,
    pub extent: usize,
    pub reduces_rows: bool,
}

pub(super) struct Root {
    /// Nodes and addresses, as functions of the position in the root's own domain.
    pub reads: Vec<(NodeId, Index)>,
    /// The nodes whose memory it needs, in order.
    pub sources: NodeIds,
    /// Of its kernel, if it were alone.
    pub values: usize,
    pub producers: NodeIds,
    /// In order.
    pub consumers: NodeIds,
    /// The last root that dwarfs it, and reads it or what small roots make of it.
    pub larger_consumer: Option<NodeId>,
    pub is_output: bool,
    /// The first root of its group, which names the group. That one's remaining fields are the group's.
    pub leader: NodeId,
    /// In order.
    pub members: NodeIds,
    /// `None` unless it is a kernel. A call with an epilogue has none either.
    pub domain: Option<SizedDomain>,
    /// The place in the graph at which its memory is counted. None of its needs has a later one.
    pub moment: usize,
}

pub(super) struct Groups<'a> {
    pub graph: &'a Graph,
    /// The roots, in order.
    pub ids: Vec<NodeId>,
    /// Roots after this one are yet to be grouped.
    pub latest: NodeId,
    roots: Vec<Root>,
    /// By node: its place among the roots.
    places: Vec<usize>,
}

/// Two groups as one.
pub(super) struct Merge {
    /// The earlier first.
    pub leaders: [NodeId; 2],
    pub domain: SizedDomain,
    /// In order; likewise `reads`.
    pub members: NodeIds,
    pub reads: SmallVec<[NodeId; 16]>,
}

impl SizedDomain {
    fn of(graph: &Graph, id: NodeId) -> SizedDomain {
        let (node, over) = (&graph[id], domain_node(graph, id));
        let rows = |chunks| (Domain::Rows { columns: over.shape[1], chunks }, over.shape[0]);
        let (kind, extent) = match node.op {
            Op::RowReduce(_) => rows(None),
            Op::SplitReduce(_) => rows(Some(node.shape[0])),
            _ => (Domain::Flat, over.numel()),
        };
        SizedDomain { kind, extent, reduces_rows: matches!(node.op, Op::RowReduce(_)) }
    }

    pub fn elements(self) -> usize {
        self.extent * self.kind.columns().unwrap_or(1)
    }

    /// Whether `other` has no more than one element for each row of this.
    pub fn dwarfs(self, other: SizedDomain) -> bool {
        self.reduces_rows && other.elements() <= self.extent
    }
}

impl Merge {
    pub fn has(&self, id: NodeId) -> bool {
        self.members.binary_search(&id).is_ok()
    }
}

impl std::ops::Index<NodeId> for Groups<'_> {
    type Output = Root;

    fn index(&self, id: NodeId) -> &Root {
        &self.roots[self.places[id]]
    }
}

impl std::ops::IndexMut<NodeId> for Groups<'_> {
    fn index_mut(&mut self, id: NodeId) -> &mut Root {
        &mut self.roots[self.places[id]]
    }
}

impl<'a> Groups<'a> {
    pub fn new(graph: &'a Graph, is_root: &[bool]) -> Groups<'a> {
        let ids: Vec<NodeId> =
            (0..is_root.len()).filter(|&id| is_root[id] && producer(graph, id) == Some(id)).collect();
        let mut places = vec![usize::MAX; is_root.len()];
        ids.iter().enumerate().for_each(|(place, &id)| places[id] = place);
        let mut lowering = Lowering::new(graph, is_root);
        let roots = ids.iter().map(|&id| describe(graph, id, &mut lowering)).collect();
        let mut groups = Groups { graph, ids: ids.clone(), latest: 0, roots, places };
        for &id in &ids {
            groups[id].producers.clone().into_iter().for_each(|producer| groups[producer].consumers.push(id));
        }
        for output in graph.outputs.iter().filter(|output| groups.places[output.node] != usize::MAX).collect::<Vec<_>>()
        {
            groups[output.node].is_output = true;
        }
        ids.iter().rev().for_each(|&id| groups.note_larger_consumers(id));
        groups
    }

    /// Called on the roots from the last to the first.
    fn note_larger_consumers(&mut self, id: NodeId) {
        let consumers = [Some(id), self[id].larger_consumer].map(|id| id.zip(id.and_then(|id| self.likely_domain(id))));
        for producer in self[id].producers.clone() {
            let is_concat = self.graph[producer].op == Op::InPlaceConcat;
            let root = &mut self[producer];
            // A concat only passes it on to its parts.
            let is_dwarfed_by = |theirs: SizedDomain| match root.domain {
                Some(own) => theirs.dwarfs(own),
                None => is_concat && theirs.reduces_rows,
            };
            let larger = consumers.into_iter().flatten().find(|&(_, theirs)| is_dwarfed_by(theirs));
            root.larger_consumer = root.larger_consumer.max(larger.map(|(consumer, _)| consumer));
        }
    }

    /// A map over rows that have just been reduced is likely to join that kernel.
    pub fn likely_domain(&self, id: NodeId) -> Option<SizedDomain> {
        let own = self[id].domain?;
        let mut earlier = self[id].producers.iter().filter_map(|&producer| self[producer].domain);
        earlier
            .find(|rows| own.kind == Domain::Flat && rows.reduces_rows && rows.elements() == own.extent)
            .or(Some(own))
    }

    /// The other groups whose results this one reads, in order.
    pub fn needs(&self, leader: NodeId) -> SmallVec<[NodeId; 8]> {
        let producers = self[leader].members.iter().flat_map(|&member| &self[member].producers);
        let mut needs: SmallVec<_> = producers.map(|&id| self[id].leader).filter(|&id| id != leader).collect();
        needs.sort_unstable();
        needs.dedup();
        needs
    }

    /// The groups so far that read this one's results, with repeats, and perhaps itself.
    pub fn followers(&self, leader: NodeId) -> impl Iterator<Item = NodeId> {
        let consumers = |&member: &NodeId| self[member].consumers.iter().take_while(|&&id| id <= self.latest);
        self[leader].members.iter().flat_map(consumers).map(|&id| self[id].leader)
    }

    pub fn propose(&self, leaders: [NodeId; 2], domain: SizedDomain) -> Merge {
        let mut members: NodeIds = leaders.iter().flat_map(|&leader| &self[leader].members).copied().collect();
        members.sort_unstable();
        let mut reads: SmallVec<_> = members.iter().flat_map(|&member| &self[member].sources).copied().collect();
        reads.sort_unstable();
        reads.dedup();
        Merge { leaders, domain, members, reads }
    }

    pub fn merge(&mut self, Merge { leaders: [first, second], domain, members, .. }: Merge) {
        members.iter().for_each(|&member| self[member].leader = first);
        self[second].members.clear();
        (self[first].members, self[first].domain) = (members, self[first].domain.and(Some(domain)));
    }
}

/// The root after which a stored node's memory holds it.
fn producer(graph: &Graph, id: NodeId) -> Option<NodeId> {
    match graph[id].op {
        Op::Input(_) | Op::Scalar(_) => None,
        Op::Result => Some(graph[id].inputs[0]),
        _ => Some(id),
    }
}

fn describe(graph: &Graph, id: NodeId, lowering: &mut Lowering<'_>) -> Root {
    let node = &graph[id];
    let (mut reads, mut values, mut domain) = (Vec::new(), 0, None);
    let mut sources: NodeIds = match node.op {
        Op::Call(_) => node.inputs.iter().filter_map(|&input| Some(graph[input].strided?.0)).collect(),
        Op::InPlaceConcat => node.inputs.clone(),
        _ => {
            (reads, values) = lowering.reads_alone(id);
            domain = Some(SizedDomain::of(graph, id));
            let base = matches!(node.op, Op::Scatter { .. } | Op::Assign).then(|| node.inputs[0]);
            reads.iter().map(|(source, _)| *source).chain(base).collect()
        }
    };
    sources.sort_unstable();
    sources.dedup();
    let mut producers: NodeIds = sources.iter().filter_map(|&source| producer(graph, source)).collect();
    producers.sort_unstable();
    producers.dedup();
    let (consumers, members) = (NodeIds::new(), smallvec![id]);
    Root {
        reads,
        sources,
        values,
        producers,
        consumers,
        larger_consumer: None,
        is_output: false,
        leader: id,
        members,
        domain,
        moment: id,
    }
}
