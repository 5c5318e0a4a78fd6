//! What may fuse. Each rule takes a node or a merge of two groups, and says whether the kernel would be right and within
//! the target's limits.

use super::{
    groups::{Groups, Merge, SEARCHED_GROUPS, SizedDomain},
    inlined::Inlined,
    lower::domain_node,
};
use crate::{
    ir::{
        index::{Index, Var},
        kernel::Domain,
        tensor::{Graph, MAX_DEPTH, NodeId, Op},
    },
    target::Target,
};

/// Whether any one element can be computed alone, wherever it is used.
pub(super) fn can_be_inlined(op: Op) -> bool {
    match op {
        Op::Scalar(_) | Op::Constant(_) | Op::Iota | Op::Random | Op::Map(_) | Op::View(_) | Op::Strided => true,
        Op::Gather { .. } | Op::Concat { .. } | Op::SerialReduce(_) | Op::Given => true,
        Op::Input(_) | Op::Scatter { .. } | Op::Assign | Op::RowReduce(_) | Op::SplitReduce(_) | Op::Copy => false,
        Op::Part | Op::InPlaceConcat | Op::Call(_) | Op::Result => false,
    }
}

/// Lowering recurses through inlined nodes.
pub(super) fn can_be_lowered(inlined: &Inlined) -> bool {
    inlined.depth <= MAX_DEPTH
}

/// The kernel's own result takes a binding too.
pub(super) fn has_bindings_for(graph: &Graph, inlined: &Inlined, target: &Target) -> bool {
    inlined.reads.len() < target.kernel_tensors || inlined.tensors(graph) < target.kernel_tensors
}

/// A call has no kernel, and a write into a base's memory must wait until all of the base is there.
pub(super) fn shares_kernels(op: Op) -> bool {
    !matches!(op, Op::Call(_) | Op::Scatter { .. } | Op::Assign | Op::InPlaceConcat)
}

/// A domain that serves both. A flat one fits rows if it has a point for each element, or for each row that is reduced.
pub(super) fn common_domain(a: SizedDomain, b: SizedDomain, target: &Target) -> Option<SizedDomain> {
    match (a.kind, b.kind) {
        (Domain::Rows { .. }, Domain::Flat) => common_domain(b, a, target),
        (Domain::Flat, _) => (a.extent == b.elements() || (b.reduces_rows && a.extent == b.extent)).then_some(b),
        (Domain::Rows { columns, chunks }, Domain::Rows { columns: other_columns, chunks: other_chunks }) => {
            let (chunks, reduces_rows) = (chunks.or(other_chunks), a.reduces_rows || b.reduces_rows);
            // Reducing both ways at once keeps a whole row of partial results in registers.
            let fits = !(reduces_rows && chunks.is_some()) || columns <= target.resident_row;
            let merged = SizedDomain { kind: Domain::Rows { columns, chunks }, extent: a.extent, reduces_rows };
            (fits && (a.extent, columns) == (b.extent, other_columns)).then_some(merged)
        }
    }
}

pub(super) fn may_merge(groups: &Groups<'_>, merge: &Merge, target: &Target) -> bool {
    let [first, second] = merge.leaders;
    has_bindings_for_all(groups, merge, target)
        && merge.members.iter().all(|&reader| reads_in_registers(groups, reader, merge))
        && (only_places(groups, second, first) || !might_reach_indirectly(groups, first, second))
        && !might_reach_indirectly(groups, second, first)
}

/// Whether a group only writes another's results to a concatenation, as one does that stacks the steps of a long loop. It
/// then needs no third group, so there is no way to search for.
fn only_places(groups: &Groups<'_>, group: NodeId, source: NodeId) -> bool {
    groups[group].members.iter().all(|&member| groups.graph[member].op == Op::Part)
        && groups.needs(group)[..] == [source]
}

/// The first member is a product. The others must be maps that read its result only where it is made.
pub(super) fn may_be_an_epilogue(groups: &Groups<'_>, merge: &Merge, target: &Target) -> bool {
    let (graph, [call, other], roots) = (groups.graph, merge.leaders, &merge.members[1..]);
    let (result, position) = (graph.results[&call][0], Index::var(Var::Column, merge.domain.extent));
    let reads = || roots.iter().flat_map(|&root| &groups[root].reads);
    // The operands have bindings of their own, and the result and each root may be stored.
    let is_loaded = |&&id: &&NodeId| {
        !matches!(graph[id].op, Op::Scalar(_)) && !merge.has(id) && id != result && reads().any(|read| read.0 == id)
    };
    let bindings = graph[call].inputs.len() + merge.reads.iter().filter(is_loaded).count() + merge.members.len();
    (merge.domain.kind, merge.domain.extent) == (Domain::Flat, graph[result].numel())
        && merge.domain.extent > 1
        && bindings <= target.kernel_tensors
        && reads().all(|(source, address)| *source != result || *address == position)
        && roots.iter().all(|&reader| reads_in_registers(groups, reader, merge))
        && (only_places(groups, other, call) || !might_reach_indirectly(groups, call, other))
}

/// Any member may turn out to be stored.
fn has_bindings_for_all(groups: &Groups<'_>, merge: &Merge, target: &Target) -> bool {
    let is_outside = |id: &&NodeId| !matches!(groups.graph[**id].op, Op::Scalar(_)) && !merge.has(**id);
    merge.reads.iter().filter(is_outside).count() + merge.members.len() <= target.kernel_tensors
}

/// Whether all that `reader` takes from the other members is what its own thread or row has computed.
fn reads_in_registers(groups: &Groups<'_>, reader: NodeId, merge: &Merge) -> bool {
    let (graph, domain) = (groups.graph, merge.domain);
    let elements = domain_node(graph, reader).numel();
    let position = || Index::var(Var::Column, elements);
    let mut inside = groups[reader].reads.iter().filter(|(source, _)| merge.has(*source));
    inside.all(|(source, address)| match &graph[*source] {
        node if matches!(node.op, Op::SplitReduce(_)) => false,
        node if node.numel() == elements => *address == position(),
        _ => elements == domain.elements() && *address == position().div((elements / domain.extent) as i64),
    })
}

/// Whether `to` needs `from` by way of a third group, which could then run neither before nor after the two. A search
/// that gives up says so too.
fn might_reach_indirectly(groups: &Groups<'_>, from: NodeId, to: NodeId) -> bool {
    let (mut seen, mut frontier) = (vec![from], vec![from]);
    while let Some(group) = frontier.pop() {
        for next in groups.followers(group) {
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
