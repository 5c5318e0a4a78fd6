//! Picks the stages: the terms that are computed once, as opposed to inlined wherever they are used.
//!
//! A stage need not reach memory. If all that read it land in its kernel, it stays in a register.

use super::{
    Capabilities,
    import::Stored,
    terms::{Id, Kind, MAX_DEPTH, Term, Terms},
};
use crate::graph::{MapOp, Op};
use rustc_hash::FxHashSet;

/// A term of up to this many ops is redone by each user.
const CHEAP_OPS: usize = 30;
const INLINE_OPS: usize = 128;
const INLINE_READS: usize = 16;
const PHILOX_OPS: usize = 16;
/// A function that reduces its argument in software.
const SLOW_OPS: usize = 32;
/// Reading inputs this many times smaller than the plan's largest term again costs less than tying their readers together.
const NEGLIGIBLE: usize = 64;
/// A value that is broadcast, and that follows a reduction, is finished by that kernel if it takes more ops than this.
const BROADCAST_OPS: usize = 2;
/// Not storing a term of this size is worth a few small kernels.
const LARGE_BYTES: usize = 16 << 20;
/// Where sizes vary, a long sum is cut after every so many terms.
const SUMMED_AT_ONCE: usize = 3;

/// What inlining a term costs.
#[derive(Clone, Default)]
struct Cost {
    ops: usize,
    depth: usize,
    reads: Vec<Id>,
    /// The row reductions whose kernels compute some of the reads.
    reductions: Vec<Id>,
    /// An inlined term that is read through overlapping windows, and so is smaller than what is made of it.
    unfolded: Option<Id>,
}

#[derive(Clone, Copy, Default)]
struct Demand {
    users: usize,
    /// Some user reads an element more than once.
    repeated: bool,
}

/// For each term, whether it is a stage or an input, and the stages that must have a kernel to themselves. Terms that no
/// result needs are neither.
pub(super) fn choose(terms: &Terms, results: &[Stored], capabilities: Capabilities) -> (Vec<bool>, FxHashSet<Id>) {
    let (mut staged, demands) = demands(terms, results);
    let alone = if capabilities.ragged { cuts_in_sums(terms, &demands) } else { FxHashSet::default() };
    alone.iter().for_each(|&id| staged[id] = true);
    while !stage_by_cost(terms, &demands, capabilities, &mut staged) {}
    (staged, alone)
}

/// A recurrent weight's gradient has a term for each time step. Summed whole, it would be a kernel for each length.
fn cuts_in_sums(terms: &Terms, demands: &[Demand]) -> FxHashSet<Id> {
    let mut additions = vec![0usize; terms.list.len()];
    for (id, term) in terms.list.iter().enumerate() {
        if term.kind == Kind::Op(Op::Map(MapOp::Add)) && demands[id].users == 1 {
            additions[id] = 1 + term.inputs.iter().map(|&input| additions[input]).max().unwrap_or(0);
        }
    }
    (0..additions.len()).filter(|&id| additions[id] > 0 && additions[id].is_multiple_of(SUMMED_AT_ONCE)).collect()
}

/// Whether the choice is final. A stage that is added behind terms that were costed changes what those read.
fn stage_by_cost(terms: &Terms, demands: &[Demand], capabilities: Capabilities, staged: &mut [bool]) -> bool {
    let (mut is_final, counts_tensors) = (true, capabilities.kernel_tensors < usize::MAX);
    let mut costs = vec![Cost::default(); terms.list.len()];
    let largest = terms.list.iter().filter(|term| !term.is_view()).map(Term::bytes).max().unwrap_or(0);
    let read = |id| Cost { ops: 1, reads: vec![id], ..Cost::default() };
    for (id, term) in terms.list.iter().enumerate().filter(|(id, _)| demands[*id].users > 0) {
        if let Kind::SerialReduce(_) = term.kind {
            let source = &terms[term.inputs[0]];
            if source.shape[1] * costs[term.inputs[0]].ops > 4 * INLINE_OPS {
                if costs[term.inputs[0]].unfolded.is_some_and(|smaller| stage(staged, smaller)) {
                    return false;
                }
                if stage_small_sources(terms, &term.inputs, [term.numel(), PHILOX_OPS], &costs, staged) {
                    return false;
                }
                let computed = beneath_views(terms, term.inputs[0]);
                is_final &= staged[computed] || terms[computed].window.is_none() || !counts_tensors;
                staged[computed] |= terms[computed].window.is_some();
                costs[term.inputs[0]] = read(computed);
            }
        }
        let mut cost = inline_cost(terms, id, &costs, staged);
        // A stage's own result takes one of its kernel's tensors.
        while tensors_read(terms, &cost) >= capabilities.kernel_tensors
            && let Some(&input) = term.inputs.iter().max_by_key(|&&input| tensors_read(terms, &costs[input]))
            && tensors_read(terms, &costs[input]) > 1
        {
            let computed = beneath_views(terms, input);
            is_final &= !stage(staged, computed);
            costs[input] = read(computed);
            cost = inline_cost(terms, id, &costs, staged);
        }
        if term.window == Some((id, 0)) && !staged[id] {
            staged[id] = !capabilities.fuse || !inlines(terms, term, &cost, demands[id], largest / NEGLIGIBLE);
            let smaller = cost.unfolded.filter(|&source| terms[source].bytes() < term.bytes());
            // It may be cheap to redo once what is broadcast into it is stored. On a GPU that would cost launches.
            let is_large = term.bytes() >= LARGE_BYTES && demands[id].users > 1 && !capabilities.is_gpu();
            let broadcast = [term.numel() / NEGLIGIBLE, BROADCAST_OPS + 1];
            if staged[id]
                && (smaller.is_some_and(|smaller| stage(staged, smaller))
                    || (is_large && stage_small_sources(terms, &term.inputs, broadcast, &costs, staged)))
            {
                staged[id] = false;
                return false;
            }
            // The narrow form has the same elements in fewer bytes.
            if let Some(narrow) = widened(terms, term).filter(|&narrow| staged[id] && stage(staged, narrow)) {
                (costs[narrow], staged[id]) = (read(narrow), false);
                cost = inline_cost(terms, id, &costs, staged);
            }
        }
        if staged[id] {
            let own = matches!(term.kind, Kind::RowReduce(_)).then_some(id);
            let joined = cost.reductions.iter().copied().find(|&other| terms[other].numel() == term.numel());
            cost = Cost { reductions: own.or(joined).into_iter().collect(), ..read(id) };
        }
        costs[id] = cost;
    }
    is_final
}

/// Stages the terms that are inlined in these with fewer than `elements` and at least `ops`, if there are any.
fn stage_small_sources(
    terms: &Terms,
    inputs: &[Id],
    [elements, ops]: [usize; 2],
    costs: &[Cost],
    staged: &mut [bool],
) -> bool {
    let (mut open, mut seen, mut found) = (inputs.to_vec(), FxHashSet::default(), false);
    while let Some(id) = open.pop() {
        let term = &terms[id];
        if staged[id] || costs[id].ops < ops || !seen.insert(id) {
            continue;
        }
        if term.window == Some((id, 0)) && term.numel() < elements {
            found |= stage(staged, id);
        } else {
            open.extend(&term.inputs);
        }
    }
    found
}

/// Whether the term was not a stage before.
fn stage(staged: &mut [bool], id: Id) -> bool {
    !std::mem::replace(&mut staged[id], true)
}

/// The computed term that this one casts to a wider dtype.
fn widened(terms: &Terms, term: &Term) -> Option<Id> {
    let source = *term.inputs.first().filter(|_| term.kind == Kind::Op(Op::Map(MapOp::Cast)))?;
    (terms[source].window == Some((source, 0)) && terms[source].bytes() < term.bytes()).then_some(source)
}

fn tensors_read(terms: &Terms, cost: &Cost) -> usize {
    cost.reads.iter().filter(|&&id| !matches!(terms[id].kind, Kind::Slot(_))).count()
}

/// The terms that must be stages whatever they cost, and how each term is used.
fn demands(terms: &Terms, results: &[Stored]) -> (Vec<bool>, Vec<Demand>) {
    let mut staged = vec![false; terms.list.len()];
    let mut demands = vec![Demand::default(); terms.list.len()];
    for result in results.iter().filter(|result| result.bytes > 0) {
        staged[result.term] = true;
        demands[result.term].users += 1;
    }
    for (id, term) in terms.list.iter().enumerate().rev() {
        let demand = demands[id];
        if demand.users == 0 {
            continue;
        }
        staged[id] |= match term.kind {
            Kind::Op(op) => matches!(op, Op::Scatter { .. } | Op::Assign),
            Kind::Slot(_) | Kind::SerialReduce(_) | Kind::Window => false,
            _ => true,
        };
        let passed_on = if term.is_view() { demand } else { Demand { users: 1, repeated: false } };
        for (at, &input) in term.inputs.iter().enumerate() {
            if term.inputs.len() > 3 || !term.inputs[..at].contains(&input) {
                let repeats = matches!(term.kind, Kind::Op(_)) && terms[input].numel() < term.numel();
                demands[input].users += passed_on.users;
                demands[input].repeated |= passed_on.repeated || repeats;
            }
            if let (Kind::Call(_), Some((base, _))) = (term.kind, terms[input].window) {
                staged[base] = true;
            }
        }
    }
    (staged, demands)
}

fn beneath_views(terms: &Terms, mut id: Id) -> Id {
    while terms[id].is_view() {
        id = terms[id].inputs[0];
    }
    id
}

fn inline_cost(terms: &Terms, id: Id, costs: &[Cost], staged: &[bool]) -> Cost {
    let term = &terms[id];
    let mut cost = Cost::default();
    for input in term.inputs.iter().map(|&input| &costs[input]) {
        cost.ops += input.ops;
        cost.depth = cost.depth.max(input.depth);
        cost.reads.extend(&input.reads);
        cost.reductions.extend(&input.reductions);
        cost.unfolded = cost.unfolded.or(input.unfolded);
    }
    cost.depth += term.depth();
    match term.kind {
        Kind::Slot(_) => cost.reads.push(id),
        Kind::Op(Op::Constant(_)) => {}
        Kind::Op(Op::Map(MapOp::Sin | MapOp::Cos | MapOp::Tan | MapOp::Pow | MapOp::Atan2)) => cost.ops += SLOW_OPS,
        Kind::Op(Op::Random) => cost.ops += PHILOX_OPS,
        Kind::Op(Op::Unfold { .. }) => {
            let source = beneath_views(terms, id);
            let is_inlined = !staged[source] && terms[source].window.is_some();
            cost.unfolded = cost.unfolded.or((is_inlined && terms[source].numel() < term.numel()).then_some(source));
        }
        Kind::SerialReduce(_) => cost.ops = (cost.ops + 1) * terms[term.inputs[0]].shape[1],
        _ => cost.ops += usize::from(!term.is_view()),
    }
    cost.reads.sort_unstable();
    cost.reads.dedup();
    cost.reductions.sort_unstable();
    cost.reductions.dedup();
    cost
}

fn inlines(terms: &Terms, term: &Term, cost: &Cost, demand: Demand, negligible_bytes: usize) -> bool {
    if cost.depth > MAX_DEPTH || cost.reads.len() > INLINE_READS {
        return false;
    }
    let fits_its_kernel = |reduced: &Term| [reduced.numel(), terms[reduced.inputs[0]].numel()].contains(&term.numel());
    let reads = || cost.reads.iter().map(|&id| &terms[id]);
    let follows_reduction = || cost.reductions.iter().any(|&reduction| fits_its_kernel(&terms[reduction]));
    // Inlined, a pick from each row would keep all the rows alive until its user runs.
    let picks = matches!(term.kind, Kind::Op(Op::Gather { .. })) && reads().any(|read| read.numel() > term.numel());
    if (picks || (demand.repeated && cost.ops > BROADCAST_OPS)) && follows_reduction() {
        return false;
    }
    if demand.users == 1 {
        return cost.ops <= if demand.repeated { CHEAP_OPS } else { INLINE_OPS };
    }
    // Redoing it must not read, and so keep alive, much more than storing it would.
    let sources = reads().filter(|source| !matches!(source.kind, Kind::Slot(_)));
    let bytes: usize = sources.map(|source| source.numel().min(term.numel()) * source.dtype.size()).sum();
    let spare =
        if reads().all(|read| matches!(read.kind, Kind::Input(_) | Kind::Slot(_))) { negligible_bytes } else { 0 };
    cost.ops <= CHEAP_OPS && bytes <= (term.bytes() + term.bytes() / 4 + 64).max(spare)
}
