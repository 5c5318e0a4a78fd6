//! Picks the stages: the nodes that are computed once, as opposed to inlined wherever they are used.
//!
//! A stage need not reach memory. If all that read it land in its kernel, it stays in a register.

use crate::{
    compiler::choices::Choices,
    ir::{
        op::MapOp,
        tensor::{Graph, MAX_DEPTH, Node, NodeId, Op, View},
    },
    target::Target,
};
use rustc_hash::FxHashSet;

/// A node of up to this many ops is redone by each user.
const CHEAP_OPS: usize = 30;
const INLINE_OPS: usize = 128;
const INLINE_READS: usize = 16;
const PHILOX_OPS: usize = 16;
/// A function that reduces its argument in software.
const SLOW_OPS: usize = 32;
/// Reading inputs this many times smaller than the plan's largest node again costs less than tying their readers together.
const NEGLIGIBLE: usize = 64;
/// A value that is broadcast, and that follows a reduction, is finished by that kernel if it takes more ops than this.
const BROADCAST_OPS: usize = 2;
/// Not storing a node of this size is worth a few small kernels.
const LARGE_BYTES: usize = 16 << 20;
/// Where sizes vary, a long sum is cut after every so many graph.
const SUMMED_AT_ONCE: usize = 3;

/// What inlining a node costs.
#[derive(Clone, Default)]
struct Cost {
    ops: usize,
    depth: usize,
    reads: Vec<NodeId>,
    /// The row reductions whose kernels compute some of the reads.
    reductions: Vec<NodeId>,
    /// An inlined node that is read through overlapping windows, and so is smaller than what is made of it.
    unfolded: Option<NodeId>,
}

#[derive(Clone, Copy, Default)]
struct Demand {
    users: usize,
    /// Some user reads an element more than once.
    repeated: bool,
}

/// For each node, whether it is a stage or an input, and the stages that must have a kernel to themselves. Graph that no
/// result needs are neither.
pub(super) fn choose(graph: &Graph, target: &Target, choices: &Choices) -> (Vec<bool>, FxHashSet<NodeId>) {
    let (mut is_root, demands) = demands(graph);
    let alone = if choices.baseline.is_some() { cuts_in_sums(graph, &demands) } else { FxHashSet::default() };
    alone.iter().for_each(|&id| is_root[id] = true);
    while !stage_by_cost(graph, &demands, target, choices, &mut is_root) {}
    (is_root, alone)
}

/// A recurrent weight's gradient has a node for each time step. Summed whole, it would be a kernel for each length.
fn cuts_in_sums(graph: &Graph, demands: &[Demand]) -> FxHashSet<NodeId> {
    let mut additions = vec![0usize; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        if node.op == Op::Map(MapOp::Add) && demands[id].users == 1 {
            additions[id] = 1 + node.inputs.iter().map(|&input| additions[input]).max().unwrap_or(0);
        }
    }
    (0..additions.len()).filter(|&id| additions[id] > 0 && additions[id].is_multiple_of(SUMMED_AT_ONCE)).collect()
}

/// Whether the choice is final. A stage that is added behind nodes that were costed changes what those read.
fn stage_by_cost(graph: &Graph, demands: &[Demand], target: &Target, choices: &Choices, is_root: &mut [bool]) -> bool {
    let (mut is_final, counts_tensors) = (true, target.kernel_tensors < usize::MAX);
    let mut costs = vec![Cost::default(); graph.nodes.len()];
    let largest = graph.nodes.iter().filter(|node| !node.is_view()).map(Node::bytes).max().unwrap_or(0);
    let read = |id| Cost { ops: 1, reads: vec![id], ..Cost::default() };
    for (id, node) in graph.nodes.iter().enumerate().filter(|(id, _)| demands[*id].users > 0) {
        if let Op::SerialReduce(_) = node.op {
            let source = &graph[node.inputs[0]];
            if source.shape[1] * costs[node.inputs[0]].ops > 4 * INLINE_OPS {
                if costs[node.inputs[0]].unfolded.is_some_and(|smaller| stage(is_root, smaller)) {
                    return false;
                }
                if stage_small_sources(graph, &node.inputs, [node.numel(), PHILOX_OPS], &costs, is_root) {
                    return false;
                }
                let computed = beneath_views(graph, node.inputs[0]);
                is_final &= is_root[computed] || graph[computed].strided.is_none() || !counts_tensors;
                is_root[computed] |= graph[computed].strided.is_some();
                costs[node.inputs[0]] = read(computed);
            }
        }
        let mut cost = inline_cost(graph, id, &costs, is_root);
        // A stage's own result takes one of its kernel's tensors.
        while tensors_read(graph, &cost) >= target.kernel_tensors
            && let Some(&input) = node.inputs.iter().max_by_key(|&&input| tensors_read(graph, &costs[input]))
            && tensors_read(graph, &costs[input]) > 1
        {
            let computed = beneath_views(graph, input);
            is_final &= !stage(is_root, computed);
            costs[input] = read(computed);
            cost = inline_cost(graph, id, &costs, is_root);
        }
        if node.strided == Some((id, 0)) && !is_root[id] {
            is_root[id] = choices.eager || !inlines(graph, node, &cost, demands[id], largest / NEGLIGIBLE);
            let smaller = cost.unfolded.filter(|&source| graph[source].bytes() < node.bytes());
            // It may be cheap to redo once what is broadcast into it is stored. That takes more launches.
            let is_large = node.bytes() >= LARGE_BYTES && demands[id].users > 1 && target.launch_cost == 0;
            let broadcast = [node.numel() / NEGLIGIBLE, BROADCAST_OPS + 1];
            if is_root[id]
                && (smaller.is_some_and(|smaller| stage(is_root, smaller))
                    || (is_large && stage_small_sources(graph, &node.inputs, broadcast, &costs, is_root)))
            {
                is_root[id] = false;
                return false;
            }
            // The narrow form has the same elements in fewer bytes.
            if let Some(narrow) = widened(graph, node).filter(|&narrow| is_root[id] && stage(is_root, narrow)) {
                (costs[narrow], is_root[id]) = (read(narrow), false);
                cost = inline_cost(graph, id, &costs, is_root);
            }
        }
        if is_root[id] {
            let own = matches!(node.op, Op::RowReduce(_)).then_some(id);
            let joined = cost.reductions.iter().copied().find(|&other| graph[other].numel() == node.numel());
            cost = Cost { reductions: own.or(joined).into_iter().collect(), ..read(id) };
        }
        costs[id] = cost;
    }
    is_final
}

/// Stages the nodes that are inlined in these with fewer than `elements` and at least `ops`, if there are any.
fn stage_small_sources(
    graph: &Graph,
    inputs: &[NodeId],
    [elements, ops]: [usize; 2],
    costs: &[Cost],
    is_root: &mut [bool],
) -> bool {
    let (mut open, mut seen, mut found) = (inputs.to_vec(), FxHashSet::default(), false);
    while let Some(id) = open.pop() {
        let node = &graph[id];
        if is_root[id] || costs[id].ops < ops || !seen.insert(id) {
            continue;
        }
        if node.strided == Some((id, 0)) && node.numel() < elements {
            found |= stage(is_root, id);
        } else {
            open.extend(&node.inputs);
        }
    }
    found
}

/// Whether the node was not a stage before.
fn stage(is_root: &mut [bool], id: NodeId) -> bool {
    !std::mem::replace(&mut is_root[id], true)
}

/// The computed node that this one casts to a wider dtype.
fn widened(graph: &Graph, node: &Node) -> Option<NodeId> {
    let source = *node.inputs.first().filter(|_| node.op == Op::Map(MapOp::Cast))?;
    (graph[source].strided == Some((source, 0)) && graph[source].bytes() < node.bytes()).then_some(source)
}

fn tensors_read(graph: &Graph, cost: &Cost) -> usize {
    cost.reads.iter().filter(|&&id| !matches!(graph[id].op, Op::Scalar(_))).count()
}

/// The graph that must be stages whatever they cost, and how each node is used.
fn demands(graph: &Graph) -> (Vec<bool>, Vec<Demand>) {
    let mut is_root = vec![false; graph.nodes.len()];
    let mut demands = vec![Demand::default(); graph.nodes.len()];
    for result in graph.outputs.iter().filter(|result| result.bytes > 0) {
        is_root[result.node] = true;
        demands[result.node].users += 1;
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        let demand = demands[id];
        if demand.users == 0 {
            continue;
        }
        is_root[id] |= match node.op {
            Op::Scalar(_) | Op::Constant(_) | Op::Iota | Op::Random | Op::Map(_) | Op::View(_) | Op::Strided => false,
            Op::Gather { .. } | Op::Concat { .. } | Op::SerialReduce(_) => false,
            Op::Input(_) | Op::Scatter { .. } | Op::Assign | Op::RowReduce(_) | Op::SplitReduce(_) | Op::Copy => true,
            Op::Part | Op::InPlaceConcat | Op::Call(_) | Op::Result => true,
        };
        let passed_on = if node.is_view() { demand } else { Demand { users: 1, repeated: false } };
        for (at, &input) in node.inputs.iter().enumerate() {
            if node.inputs.len() > 3 || !node.inputs[..at].contains(&input) {
                let repeats =
                    !matches!(node.op, Op::SplitReduce(_) | Op::InPlaceConcat | Op::Call(_) | Op::Result | Op::Strided)
                        && graph[input].numel() < node.numel();
                demands[input].users += passed_on.users;
                demands[input].repeated |= passed_on.repeated || repeats;
            }
            if let (Op::Call(_), Some((base, _))) = (node.op, graph[input].strided) {
                is_root[base] = true;
            }
        }
    }
    (is_root, demands)
}

fn beneath_views(graph: &Graph, mut id: NodeId) -> NodeId {
    while graph[id].is_view() {
        id = graph[id].inputs[0];
    }
    id
}

fn inline_cost(graph: &Graph, id: NodeId, costs: &[Cost], is_root: &[bool]) -> Cost {
    let node = &graph[id];
    let mut cost = Cost::default();
    for input in node.inputs.iter().map(|&input| &costs[input]) {
        cost.ops += input.ops;
        cost.depth = cost.depth.max(input.depth);
        cost.reads.extend(&input.reads);
        cost.reductions.extend(&input.reductions);
        cost.unfolded = cost.unfolded.or(input.unfolded);
    }
    cost.depth += node.depth();
    match node.op {
        Op::Scalar(_) => cost.reads.push(id),
        Op::Constant(_) => {}
        Op::Map(MapOp::Sin | MapOp::Cos | MapOp::Tan | MapOp::Pow | MapOp::Atan2) => cost.ops += SLOW_OPS,
        Op::Random => cost.ops += PHILOX_OPS,
        Op::View(View::Unfold { .. }) => {
            let source = beneath_views(graph, id);
            let is_inlined = !is_root[source] && graph[source].strided.is_some();
            cost.unfolded = cost.unfolded.or((is_inlined && graph[source].numel() < node.numel()).then_some(source));
        }
        Op::SerialReduce(_) => cost.ops = (cost.ops + 1) * graph[node.inputs[0]].shape[1],
        _ => cost.ops += usize::from(!node.is_view()),
    }
    cost.reads.sort_unstable();
    cost.reads.dedup();
    cost.reductions.sort_unstable();
    cost.reductions.dedup();
    cost
}

fn inlines(graph: &Graph, node: &Node, cost: &Cost, demand: Demand, negligible_bytes: usize) -> bool {
    if cost.depth > MAX_DEPTH || cost.reads.len() > INLINE_READS {
        return false;
    }
    let fits_its_kernel = |reduced: &Node| [reduced.numel(), graph[reduced.inputs[0]].numel()].contains(&node.numel());
    let reads = || cost.reads.iter().map(|&id| &graph[id]);
    let follows_reduction = || cost.reductions.iter().any(|&reduction| fits_its_kernel(&graph[reduction]));
    // Inlined, a pick from each row would keep all the rows alive until its user runs.
    let picks = matches!(node.op, Op::Gather { .. }) && reads().any(|read| read.numel() > node.numel());
    if (picks || (demand.repeated && cost.ops > BROADCAST_OPS)) && follows_reduction() {
        return false;
    }
    if demand.users == 1 {
        return cost.ops <= if demand.repeated { CHEAP_OPS } else { INLINE_OPS };
    }
    // Redoing it must not read, and so keep alive, much more than storing it would.
    let sources = reads().filter(|source| !matches!(source.op, Op::Scalar(_)));
    let bytes: usize = sources.map(|source| source.numel().min(node.numel()) * source.dtype.size()).sum();
    let spare = if reads().all(|read| matches!(read.op, Op::Input(_) | Op::Scalar(_))) { negligible_bytes } else { 0 };
    cost.ops <= CHEAP_OPS && bytes <= (node.bytes() + node.bytes() / 4 + 64).max(spare)
}
