//! Takes the groups, and gives their leaders in an order in which they can run.

use super::{
    budget::{Budget, Life, UNTOUCHED, peak},
    groups::Groups,
};
use crate::ir::tensor::NodeId;

/// Each group runs where its first root was recorded, so that what it reads there is still cached, and its other needs
/// move up with it. If that takes too much memory, each runs at the moment for which the budget counted it.
pub(super) fn order(groups: &Groups<'_>, budget: &Budget) -> Vec<NodeId> {
    let mut leaders: Vec<NodeId> = groups.ids.iter().copied().filter(|&id| groups[id].leader == id).collect();
    let soonest = after_their_needs(groups, &leaders);
    let bytes = if budget.is_ample() { 0 } else { peak_of(groups, &soonest, budget) };
    if bytes <= budget.limit {
        return soonest;
    }
    leaders.sort_by_key(|&leader| groups[leader].moment);
    let counted = after_their_needs(groups, &leaders);
    if peak_of(groups, &counted, budget) < bytes { counted } else { soonest }
}

fn after_their_needs(groups: &Groups<'_>, leaders: &[NodeId]) -> Vec<NodeId> {
    let mut is_opened = vec![false; groups.graph.nodes.len()];
    // Each with whether its needs are placed.
    let mut stack: Vec<(NodeId, bool)> = leaders.iter().rev().map(|&leader| (leader, false)).collect();
    let mut order = Vec::with_capacity(leaders.len());
    while let Some((leader, is_ready)) = stack.pop() {
        if is_ready {
            order.push(leader);
        } else if !std::mem::replace(&mut is_opened[leader], true) {
            stack.push((leader, true));
            stack.extend(groups.needs(leader).into_iter().rev().map(|need| (need, false)));
        }
    }
    order
}

/// Of the temporaries that pass from one group to another.
fn peak_of(groups: &Groups<'_>, order: &[NodeId], budget: &Budget) -> usize {
    let graph = groups.graph;
    let mut lives: Vec<Life> = vec![UNTOUCHED; graph.nodes.len()];
    for (place, &leader) in order.iter().enumerate() {
        for &member in &groups[leader].members {
            let results = graph.results.get(&member).into_iter().flatten();
            for written in results.filter_map(|&result| Some(graph[result].strided?.0)).chain([member]) {
                let life = &mut lives[graph[written].alias.0];
                life.start = life.start.min(place);
            }
            for &source in &groups[member].sources {
                let life = &mut lives[graph[source].alias.0];
                life.end = if life.start < place { place + 1 } else { life.end };
            }
        }
    }
    peak(lives.into_iter().enumerate().map(|(owner, life)| (budget.bytes(owner), life)))
}
