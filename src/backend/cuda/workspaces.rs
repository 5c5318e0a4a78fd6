//! Deals out the scratch memory that a plan's steps need.

use crate::{ir::plan::Plan, memory::ALIGNMENT};

/// Calls with small workspaces take turns on this many, so that they can overlap. Those with large ones share one more.
pub(super) const SMALL_WORKSPACES: usize = 3;
const SMALL_WORKSPACE_BYTES: usize = 4 << 20;
/// A plan of up to so many steps has no long chains to keep apart.
const FEW_STEPS: usize = 64;

/// A step's use of a workspace.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub number: usize,
    /// Its last user, if the graph is to have an edge from that.
    pub after: Option<usize>,
}

/// Takes the bytes that each step needs, and gives each one's workspace, and their sizes.
///
/// In a long plan a step prefers one whose last user it waits for in any case, so that independent chains stay so. In a short
/// one calls take turns, and keep even the edges that others imply: the driver then runs the graph 3% faster.
pub(super) fn deal(
    plan: &Plan,
    needs: impl Iterator<Item = usize>,
) -> (Vec<Option<Lease>>, [usize; SMALL_WORKSPACES + 1]) {
    let (mut sizes, mut last_users) = ([0; SMALL_WORKSPACES + 1], [None; SMALL_WORKSPACES + 1]);
    let (is_short, mut turn) = (plan.steps.len() <= FEW_STEPS, 0);
    // By step and by workspace: the last of its users that the step waits for, or is.
    let mut awaited: Vec<[Option<usize>; SMALL_WORKSPACES + 1]> = Vec::new();
    let each = plan.steps.iter().zip(needs).enumerate().map(|(index, (step, bytes))| {
        let mut own = std::array::from_fn(|at| step.after.iter().filter_map(|&earlier| awaited[earlier][at]).max());
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        turn += usize::from(step.work.call().is_some());
        let cost = |&at: &usize| (own[at] != last_users[at], last_users[at].is_none(), last_users[at]);
        let small = if is_short { Some(turn % SMALL_WORKSPACES) } else { (0..SMALL_WORKSPACES).min_by_key(cost) };
        let number = small.filter(|_| bytes <= SMALL_WORKSPACE_BYTES).unwrap_or(SMALL_WORKSPACES);
        let after = last_users[number].filter(|&last| is_short || own[number] != Some(last));
        let lease = (bytes > 0).then_some(Lease { number, after });
        if let Some(Lease { number: at, .. }) = lease {
            (sizes[at], last_users[at], own[at]) = (sizes[at].max(bytes), Some(index), Some(index));
        }
        awaited.push(own);
        lease
    });
    (each.collect(), sizes)
}
