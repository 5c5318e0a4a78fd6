//! Takes the fusion roots, and gives the groups of them that share a kernel.
//!
//! Each root in turn tries to join those that it reads (vertical fusion), and those that read what it reads (horizontal).
//! Before that it tries to join a generated product whose result it reads, as a part of its epilogue.

use super::{
    budget::{Budget, Life},
    cost,
    groups::{Groups, Merge},
    inline::Roots,
    legal,
    lower::domain_node,
};
use crate::{
    compiler::choices::Choices,
    ir::{
        index::Index,
        op::Routine,
        tensor::{Graph, NodeId, NodeIds, Op},
    },
    target::Target,
};
use rustc_hash::FxHashMap;

/// How many of a node's latest readers a new one tries to join.
const SIBLINGS: usize = 4;

pub(super) fn partition<'a>(
    graph: &'a Graph,
    (roots, released): (&Roots, &[bool]),
    target: &Target,
    choices: &Choices,
    budget: &mut Budget,
) -> Groups<'a> {
    let can_join = |id: &NodeId| !choices.eager && legal::shares_kernels(graph[*id].op) && !roots.alone.contains(id);
    // With sizes that vary, each epilogue would be compiled for several tiles.
    let is_product = |call: &NodeId| matches!(graph[*call].op, Op::Call(Routine::Generated(_)));
    let has_epilogues = choices.baseline.is_none() && graph.results.keys().any(is_product);
    let join_a_product = |groups: &mut Groups<'_>, id: NodeId, budget: &mut Budget| {
        let own = groups[id].leader;
        let needs = if has_epilogues { groups.needs(own) } else { Default::default() };
        needs
            .into_iter()
            .rev()
            .filter(is_product)
            .any(|call| try_epilogue(groups, [call, own], released, target, budget))
    };
    let mut groups = Groups::new(graph, &roots.is_root);
    let mut readers: FxHashMap<(NodeId, Index), NodeIds> = FxHashMap::default();
    let (mut candidates, mut refused) = (Vec::new(), Vec::new());
    for id in groups.ids.clone().into_iter().filter(can_join) {
        groups.latest = id;
        if join_a_product(&mut groups, id, budget) {
            continue;
        }
        candidates.extend(groups[id].producers.iter().rev());
        let elements = domain_node(graph, id).numel();
        for read in groups[id].reads.iter().filter(|read| cost::is_worth_sharing(&graph[id], elements, &graph[read.0]))
        {
            let earlier = readers.entry(read.clone()).or_default();
            candidates.extend(earlier.iter().rev().take(SIBLINGS));
            earlier.push(id);
        }
        refused.clear();
        for candidate in candidates.drain(..).filter(can_join) {
            let (own, other) = (groups[id].leader, groups[candidate].leader);
            if own == other || refused.contains(&other) {
                continue;
            }
            match try_merge(&mut groups, [own.min(other), own.max(other)], target, budget) {
                true => refused.clear(),
                false => refused.push(other),
            }
        }
        // It may have given a group a reason to.
        if groups[id].leader != id {
            join_a_product(&mut groups, id, budget);
        }
    }
    groups
}

fn try_merge(groups: &mut Groups<'_>, leaders: [NodeId; 2], target: &Target, budget: &mut Budget) -> bool {
    let domains = groups[leaders[0]].domain.zip(groups[leaders[1]].domain);
    let Some(domain) = domains.and_then(|(a, b)| legal::common_domain(a, b, target)) else { return false };
    let merge = groups.propose(leaders, domain);
    let is_made = cost::is_short_enough(groups, &merge)
        && legal::may_merge(groups, &merge, target)
        && !cost::would_delay_a_count(groups, &merge)
        && (budget.is_ample() || try_to_meet(groups, &merge, budget));
    if is_made {
        groups.merge(merge);
    }
    is_made
}

fn try_epilogue(
    groups: &mut Groups<'_>,
    leaders @ [call, own]: [NodeId; 2],
    released: &[bool],
    target: &Target,
    budget: &mut Budget,
) -> bool {
    let Some(domain) = groups[own].domain.filter(|_| call < own) else { return false };
    let merge = groups.propose(leaders, domain);
    let is_made = cost::is_worth_an_epilogue(groups, &merge)
        && !cost::would_lose_a_donation(groups, &merge, released)
        && legal::may_be_an_epilogue(groups, &merge, target)
        && (budget.is_ample() || try_to_meet(groups, &merge, budget));
    if is_made {
        groups.merge(merge);
    }
    is_made
}

/// Moves both groups to the first moment at which they can run as one, if there is memory for that. What follows from
/// the earlier one by then moves with it.
fn try_to_meet(groups: &mut Groups<'_>, merge: &Merge, budget: &mut Budget) -> bool {
    let [a, b] = merge.leaders.map(|leader| groups[leader].moment);
    let needs = merge.leaders.iter().flat_map(|&leader| groups.needs(leader)).filter(|&need| !merge.has(need));
    let moment = needs.map(|need| groups[need].moment).fold(a.min(b), usize::max);

    let (mut moved, mut next) = (merge.leaders.to_vec(), 0);
    while let Some(&group) = moved.get(next) {
        for follower in groups.followers(group) {
            if groups[follower].moment < moment && !moved.contains(&follower) {
                moved.push(follower);
            }
        }
        next += 1;
    }
    let mut lives: FxHashMap<NodeId, Life> = FxHashMap::default();
    for &leader in &moved {
        for &member in &groups[leader].members {
            let owner = |id: NodeId| groups.graph[id].alias.0;
            for source in groups[member].sources.iter().map(|&source| owner(source)) {
                let life = lives.entry(source).or_insert_with(|| budget.life(source));
                life.end = life.end.max(moment + 1);
            }
            let life = lives.entry(owner(member)).or_insert_with(|| budget.life(owner(member)));
            // Other roots may write to the same memory, and stay where they are.
            let start = if groups[member].domain.is_some() && owner(member) == member { moment } else { life.start };
            *life = start.min(moment)..life.end.max(moment + 1);
        }
    }
    for &member in merge.members.iter().filter(|&&member| groups.graph[member].alias.0 == member) {
        if groups[member].consumers.iter().all(|&consumer| merge.has(consumer)) {
            let unstored = groups.graph.results.get(&member).map_or(member, |results| results[0]);
            lives.insert(unstored, moment..moment);
        }
    }
    lives.retain(|&owner, life| budget.bytes(owner) > 0 && *life != budget.life(owner));
    let is_granted = budget.try_change(lives.into_iter().collect(), a.min(b)..a.max(b).max(moment) + 1);
    if is_granted {
        moved.into_iter().for_each(|leader| groups[leader].moment = moment);
    }
    is_granted
}
