//! What should fuse. Each rule takes a node or a merge of two groups, and says whether the plan would be the faster for it.

use super::{
    groups::{Groups, Merge, SEARCHED_GROUPS},
    inlined::{Demand, Inlined, PHILOX_OPS, beneath_views, can_be_stored},
};
use crate::{
    ir::{
        kernel::EPILOGUE_VALUES,
        op::MapOp,
        tensor::{Graph, Node, NodeId, NodeIds, Op},
    },
    target::Target,
};
use rustc_hash::FxHashSet;

/// A node of up to this many ops is redone by each user.
const CHEAP_OPS: usize = 30;
const INLINE_OPS: usize = 128;
const INLINE_READS: usize = 16;
const UNROLLED_OPS: usize = 4 * INLINE_OPS;
/// A tensor this many times smaller than another costs nothing beside it.
const NEGLIGIBLE: usize = 64;
/// A value that is broadcast, and that follows a reduction, is finished by that kernel if it takes more ops than this.
const BROADCAST_OPS: usize = 2;
/// A function is stored if it is used this many times over, and on this many launches' worth of elements.
const SPREAD: usize = 32;
/// Not storing a node of this size is worth a few small kernels.
const LARGE_BYTES: usize = 16 << 20;
/// Where sizes vary, a sum of over twice so many terms is cut after every so many.
const SUMMED_AT_ONCE: usize = 3;
const KERNEL_VALUES: usize = 400;
const KERNEL_ARGUMENTS: usize = 64;

/// By node so far: what its users get, and whether it is a root.
type Known<'a> = (&'a [Inlined], &'a [bool]);

/// `largest_bytes` is the size of the graph's largest node.
pub(super) fn is_worth_inlining(
    graph: &Graph,
    id: NodeId,
    inlined: &Inlined,
    demand: Demand,
    largest_bytes: usize,
    target: &Target,
) -> bool {
    let node = &graph[id];
    inlined.reads.len() <= INLINE_READS
        && !belongs_with_its_reduction(graph, node, inlined, demand)
        && is_cheap_to_redo(inlined, demand)
        && !is_a_function_spread_wide(node, inlined, demand, target)
        && (demand.users == 1
            || reads_little_more_than_itself(graph, node, inlined, largest_bytes)
            || would_only_add_a_launch(node, inlined, demand, target))
}

/// A root that is only ever rounded is stored so by its own kernel, and not rounded again for each row that reads it.
pub(super) fn narrows_a_root(graph: &Graph, id: NodeId, demands: &[Demand], is_root: &[bool]) -> bool {
    let (node, demand) = (&graph[id], demands[id]);
    let source = (node.op == Op::Map(MapOp::Cast)).then(|| beneath_views(graph, node.inputs[0]));
    source.is_some_and(|at| {
        let is_made_there = matches!((graph[at].op, demand.repeated), (Op::RowReduce(_), _) | (Op::Map(_), true));
        let is_alike = graph[at].numel() == node.numel() && node.dtype.is_half() && node.bytes() < graph[at].bytes();
        is_root[at] && demands[at].users == 1 && is_made_there && is_alike && node.numel() > 1
    })
}

/// A gate for each channel of each image, say, would be computed again for each pixel of a large tensor.
fn is_a_function_spread_wide(node: &Node, inlined: &Inlined, demand: Demand, target: &Target) -> bool {
    use MapOp::*;
    let is_wide = demand.points >= (SPREAD * node.numel()).max(SPREAD * target.launch_cost);
    let is_function = matches!(node.op, Op::Map(Div | Exp | Log | Sigmoid | Tanh | Erf)) && node.dtype.is_float();
    is_function && is_wide && node.numel() > 1 && inlined.reductions.is_empty() && target.gpu.is_some()
}

/// What is read only by slices, as a recurrent cell's gates are, cannot share a kernel with its users once it is stored.
fn would_only_add_a_launch(node: &Node, inlined: &Inlined, demand: Demand, target: &Target) -> bool {
    !demand.whole && inlined.reads.len() <= 2 && node.numel() <= target.launch_cost
}

/// The kernel of a reduction can finish a value once for each row. Inlined, a broadcast one is redone for each element,
/// and a pick from each row keeps all the rows alive until its user runs.
fn belongs_with_its_reduction(graph: &Graph, node: &Node, inlined: &Inlined, demand: Demand) -> bool {
    let fits_its_kernel = |reduced: &Node| [reduced.numel(), graph[reduced.inputs[0]].numel()].contains(&node.numel());
    let is_broadcast = demand.repeated && inlined.ops > BROADCAST_OPS;
    let picks =
        matches!(node.op, Op::Gather { .. }) && inlined.reads.iter().any(|&id| graph[id].numel() > node.numel());
    (is_broadcast || picks) && inlined.reductions.iter().any(|&reduction| fits_its_kernel(&graph[reduction]))
}

/// What is computed once even when inlined is bounded only to keep kernels short.
fn is_cheap_to_redo(inlined: &Inlined, demand: Demand) -> bool {
    inlined.ops <= if demand.users == 1 && !demand.repeated { INLINE_OPS } else { CHEAP_OPS }
}

/// Each user reads the sources in the node's place. Reading small inputs again costs less than tying the users together.
fn reads_little_more_than_itself(graph: &Graph, node: &Node, inlined: &Inlined, largest_bytes: usize) -> bool {
    let sources = || inlined.reads.iter().map(|&id| &graph[id]).filter(|source| !matches!(source.op, Op::Scalar(_)));
    let bytes: usize = sources().map(|source| source.numel().min(node.numel()) * source.dtype.size()).sum();
    // Slices keep all of their sources alive, so there what is widened is counted as it could be stored.
    let narrow = source_of_cast(graph, node).filter(|_| sources().all(|source| source.numel() > node.numel()));
    let own = narrow.map_or(node.bytes(), |source| node.bytes().min(graph[source].bytes()));
    bytes <= own + own / 4 + 64
        || (bytes <= largest_bytes / NEGLIGIBLE && sources().all(|source| matches!(source.op, Op::Input(_))))
}

/// A serial reduction has a copy of its operand's ops for each element. If those are too many, this gives what to store:
/// the smallest things that would help.
pub(super) fn roots_before_unrolling(graph: &Graph, id: NodeId, inlined: &[Inlined], is_root: &[bool]) -> NodeIds {
    let node = &graph[id];
    let is_too_long = |operand: NodeId| graph[operand].shape[1] * inlined[operand].ops > UNROLLED_OPS;
    if !matches!(node.op, Op::SerialReduce(_)) || !is_too_long(node.inputs[0]) {
        return NodeIds::new();
    }
    let is_new = |&source: &NodeId| !is_root[source] && can_be_stored(graph, source);
    let mut roots: NodeIds = inlined[node.inputs[0]].unfolded.into_iter().filter(is_new).collect();
    if roots.is_empty() {
        roots = small_costly_sources(graph, node, [node.numel(), PHILOX_OPS], (inlined, is_root));
    }
    if roots.is_empty() {
        roots.extend(Some(beneath_views(graph, node.inputs[0])).filter(is_new));
    }
    roots
}

/// For a node that is about to be a root: those inlined in it that have fewer bytes, and after which it might be inlined.
pub(super) fn smaller_roots(
    graph: &Graph,
    id: NodeId,
    inlined: &Inlined,
    demand: Demand,
    known @ (_, is_root): Known<'_>,
    target: &Target,
) -> NodeIds {
    let node = &graph[id];
    let is_smaller = |&source: &NodeId| !is_root[source] && graph[source].bytes() < node.bytes();
    let mut roots: NodeIds = inlined.unfolded.into_iter().filter(is_smaller).collect();
    if roots.is_empty() && is_worth_small_kernels(node, demand, target) {
        roots = small_costly_sources(graph, node, [node.numel() / NEGLIGIBLE, BROADCAST_OPS + 1], known);
    }
    if roots.is_empty() {
        roots.extend(source_of_cast(graph, node).filter(is_smaller));
    }
    roots
}

/// It may be cheap to redo once what is broadcast into it is stored, but that takes more launches.
fn is_worth_small_kernels(node: &Node, demand: Demand, target: &Target) -> bool {
    node.bytes() >= LARGE_BYTES && demand.users > 1 && target.launch_cost == 0
}

fn source_of_cast(graph: &Graph, node: &Node) -> Option<NodeId> {
    node.inputs.first().copied().filter(|&source| node.op == Op::Map(MapOp::Cast) && can_be_stored(graph, source))
}

/// The last nodes inlined in this one that have fewer than `elements` and at least `ops`.
fn small_costly_sources(graph: &Graph, node: &Node, [elements, ops]: [usize; 2], known: Known<'_>) -> NodeIds {
    let (inlined, is_root) = known;
    let (mut open, mut seen, mut found) = (node.inputs.to_vec(), FxHashSet::default(), NodeIds::new());
    while let Some(id) = open.pop() {
        if is_root[id] || inlined[id].ops < ops || !seen.insert(id) {
            continue;
        }
        if can_be_stored(graph, id) && graph[id].numel() < elements {
            found.push(id);
        } else {
            open.extend(&graph[id].inputs);
        }
    }
    found
}

/// A recurrent weight's gradient has a term for each time step. Summed whole, it would be a kernel for each length.
pub(super) fn cuts_in_sums(graph: &Graph, demands: &[Demand]) -> FxHashSet<NodeId> {
    let mut additions = vec![0usize; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        if node.op == Op::Map(MapOp::Add) && demands[id].users == 1 {
            additions[id] = 1 + node.inputs.iter().map(|&input| additions[input]).max().unwrap_or(0);
        }
    }
    // By node: the additions of the whole sum that it is in.
    let mut whole = additions.clone();
    for (id, node) in graph.nodes.iter().enumerate().rev().filter(|&(id, _)| additions[id] > 0) {
        node.inputs.iter().filter(|&&input| additions[input] > 0).for_each(|&input| whole[input] = whole[id]);
    }
    (0..whole.len())
        .filter(|&id| whole[id] > 2 * SUMMED_AT_ONCE && additions[id].is_multiple_of(SUMMED_AT_ONCE))
        .collect()
}

/// Whether a root with this many elements gains by sharing its read of `source` with another. A broadcast source is
/// cached anyway, and a plain copy is often free if it is alone.
pub(super) fn is_worth_sharing(root: &Node, elements: usize, source: &Node) -> bool {
    root.op != Op::Copy && elements > 1 && 2 * source.numel() > elements
}

/// A longer kernel runs out of registers, and is slow to compile.
pub(super) fn is_short_enough(groups: &Groups<'_>, merge: &Merge) -> bool {
    merge.members.iter().map(|&member| groups[member].values).sum::<usize>() <= KERNEL_VALUES
        && merge.reads.len() + merge.members.len() <= KERNEL_ARGUMENTS
}

/// Maps that a product takes over can no longer stay in the registers of a reduction that reads them. So one of them must
/// be stored in any case, or they must take the result's place in memory and be no larger.
pub(super) fn is_worth_an_epilogue(groups: &Groups<'_>, merge: &Merge) -> bool {
    let (graph, [call, other]) = (groups.graph, merge.leaders);
    let is_stored = |&id: &NodeId| {
        let is_read_by_a_call = groups[id].consumers.iter().any(|&consumer| groups[consumer].domain.is_none());
        groups[id].is_output || is_read_by_a_call || graph[id].op == Op::Part
    };
    let added_bytes: usize = groups[other].members.iter().map(|&id| graph[id].bytes()).sum();
    let replaces_the_result = groups[call].consumers.iter().all(|&consumer| merge.has(consumer))
        && added_bytes <= graph[graph.results[&call][0]].bytes();
    let computing = merge.members.iter().filter(|&&member| graph[member].op != Op::Part);
    computing.map(|&member| groups[member].values).sum::<usize>() <= EPILOGUE_VALUES
        && (replaces_the_result || groups[other].members.iter().any(is_stored))
}

/// An epilogue writes over nothing, and runs too early to. An update in a kernel of its own keeps its state's address.
pub(super) fn would_lose_a_donation(groups: &Groups<'_>, merge: &Merge, released: &[bool]) -> bool {
    let members = &groups[merge.leaders[1]].members;
    let is_donor = |&id: &NodeId| {
        matches!(groups.graph[id].op, Op::Input(index) if released[index])
            && groups.graph[id].numel() == merge.domain.extent
    };
    members.iter().any(|&id| groups[id].is_output) && members.iter().flat_map(|&id| &groups[id].sources).any(is_donor)
}

/// Whether merging would make a small result that a larger kernel is yet to read wait for some other large kernel.
/// That would part those two: the count of a mean loss must not wait for the loss, or its gradient is a second pass.
pub(super) fn would_delay_a_count(groups: &Groups<'_>, merge: &Merge) -> bool {
    let is_large = |id: NodeId| groups.likely_domain(id).is_some_and(|own| own.dwarfs(merge.domain));
    let is_awaited = |&member: &NodeId| {
        groups[member].larger_consumer.is_some_and(|id| Some(&id) > merge.members.last() && is_large(id))
    };
    let delays = |awaited: NodeId, other: NodeId| {
        // The large kernels that a group waits for, directly or through small ones, apart from through `awaited`.
        let large_needs = |group: NodeId| {
            let (mut found, mut next) = (groups.needs(group), 0);
            while let Some(&id) = found.get(next).filter(|_| next < SEARCHED_GROUPS) {
                if !is_large(id) && id != awaited && groups[id].producers.len() <= KERNEL_ARGUMENTS {
                    found.extend(groups.needs(id));
                }
                next += 1;
            }
            found.retain(|id| is_large(*id));
            found
        };
        groups[awaited].members.iter().any(is_awaited) && !groups.needs(awaited).contains(&other) && {
            let anyway = large_needs(awaited);
            large_needs(other).iter().any(|id| !anyway.contains(id))
        }
    };
    let [first, second] = merge.leaders;
    delays(first, second) || delays(second, first)
}
