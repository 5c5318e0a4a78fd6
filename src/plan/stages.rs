//! Picks the stages: the terms that are computed once, as opposed to inlined wherever they are used.
//!
//! A stage need not reach memory. If all that read it land in its kernel, it stays in a register.

use super::{
    Capabilities,
    import::Stored,
    terms::{Id, Kind, MAX_DEPTH, Term, Terms},
};
use crate::graph::{MapOp, Op};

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
const BROADCAST_OPS: usize = 3;

/// What inlining a term costs.
#[derive(Clone, Default)]
struct Cost {
    ops: usize,
    depth: usize,
    reads: Vec<Id>,
}

#[derive(Clone, Copy, Default)]
struct Demand {
    users: usize,
    /// Some user reads an element more than once.
    repeated: bool,
}

/// For each term, whether it is a stage or an input. Terms that no result needs are neither.
pub(super) fn choose(terms: &Terms, results: &[Stored], capabilities: Capabilities) -> Vec<bool> {
    let (mut staged, demands) = demands(terms, results);
    while !stage_by_cost(terms, &demands, capabilities, &mut staged) {}
    staged
}

/// Whether the choice is final. A stage that is added behind terms that were costed changes what those read.
fn stage_by_cost(terms: &Terms, demands: &[Demand], capabilities: Capabilities, staged: &mut [bool]) -> bool {
    let (mut is_final, counts_tensors) = (true, capabilities.kernel_tensors < usize::MAX);
    let mut costs = vec![Cost::default(); terms.list.len()];
    let largest = terms.list.iter().filter(|term| !term.is_view()).map(Term::bytes).max().unwrap_or(0);
    let read = |id| Cost { ops: 1, depth: 0, reads: vec![id] };
    for (id, term) in terms.list.iter().enumerate().filter(|(id, _)| demands[*id].users > 0) {
        if let Kind::SerialReduce(_) = term.kind {
            let source = &terms[term.inputs[0]];
            if source.shape[1] * costs[term.inputs[0]].ops > 4 * INLINE_OPS {
                let computed = beneath_views(terms, term.inputs[0]);
                is_final &= staged[computed] || terms[computed].window.is_none() || !counts_tensors;
                staged[computed] |= terms[computed].window.is_some();
                costs[term.inputs[0]] = read(computed);
            }
        }
        let mut cost = inline_cost(terms, id, &costs);
        // A stage's own result takes one of its kernel's tensors.
        while tensors_read(terms, &cost) >= capabilities.kernel_tensors
            && let Some(&input) = term.inputs.iter().max_by_key(|&&input| tensors_read(terms, &costs[input]))
            && tensors_read(terms, &costs[input]) > 1
        {
            let computed = beneath_views(terms, input);
            is_final &= std::mem::replace(&mut staged[computed], true);
            costs[input] = read(computed);
            cost = inline_cost(terms, id, &costs);
        }
        if term.window == Some((id, 0)) {
            staged[id] |= !capabilities.fuse || !inlines(terms, term, &cost, demands[id], largest / NEGLIGIBLE);
        }
        costs[id] = if staged[id] { read(id) } else { cost };
    }
    is_final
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

fn inline_cost(terms: &Terms, id: Id, costs: &[Cost]) -> Cost {
    let term = &terms[id];
    let mut cost = Cost::default();
    for input in term.inputs.iter().map(|&input| &costs[input]) {
        cost.ops += input.ops;
        cost.depth = cost.depth.max(input.depth);
        cost.reads.extend(&input.reads);
    }
    cost.depth += term.depth();
    match term.kind {
        Kind::Slot(_) => cost.reads.push(id),
        Kind::Op(Op::Constant(_)) => {}
        Kind::Op(Op::Map(MapOp::Sin | MapOp::Cos | MapOp::Tan | MapOp::Pow | MapOp::Atan2)) => cost.ops += SLOW_OPS,
        Kind::Op(Op::Random) => cost.ops += PHILOX_OPS,
        Kind::SerialReduce(_) => cost.ops = (cost.ops + 1) * terms[term.inputs[0]].shape[1],
        _ => cost.ops += usize::from(!term.is_view()),
    }
    cost.reads.sort_unstable();
    cost.reads.dedup();
    cost
}

fn inlines(terms: &Terms, term: &Term, cost: &Cost, demand: Demand, negligible_bytes: usize) -> bool {
    if cost.depth > MAX_DEPTH || cost.reads.len() > INLINE_READS {
        return false;
    }
    let fits_its_kernel = |reduced: &Term| [reduced.numel(), terms[reduced.inputs[0]].numel()].contains(&term.numel());
    let reads = || cost.reads.iter().map(|&id| &terms[id]);
    let follows_reduction = || reads().any(|read| matches!(read.kind, Kind::RowReduce(_)) && fits_its_kernel(read));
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
