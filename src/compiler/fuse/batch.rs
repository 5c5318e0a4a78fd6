//! Joins kernels that have the same body into one launch: casts of weights, finishers, norms, updates.
//!
//! Joining moves work, which lengthens lifetimes. So it is done only at the two ends of a plan, where that is bounded:
//! kernels that read inputs alone move up, and the kernels that follow the last library call move down.

use super::bufferize::{Buffer, Role};
use crate::{
    ir::{
        kernel::{Domain, Kernel},
        plan::{Item, Step, Work},
    },
    target::Target,
};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The 8-byte parameters that one launch can take, less a few for its own use.
const LAUNCH_WORDS: usize = 496;
/// Moving kernels down may keep alive as many bytes as the plan's inputs have, and this many more.
const SLACK_BYTES: usize = 64 << 20;

/// The steps in their new order. Their `after` is left empty.
pub(super) fn batch(steps: Vec<Step>, buffers: &[Buffer], target: &Target) -> Vec<Step> {
    let heights = tail_heights(&steps, buffers, target);
    let mut packs: Vec<Vec<usize>> = Vec::new();
    let mut open: FxHashMap<(&Kernel, Option<usize>), usize> = FxHashMap::default();
    for (id, step) in steps.iter().enumerate() {
        let pack = match &step.work {
            Work::Kernel(kernel, _) if packs_well(kernel) && (heights[id].is_some() || is_head(step, buffers)) => {
                *open.entry((kernel, heights[id])).or_insert(packs.len())
            }
            _ => packs.len(),
        };
        packs.resize_with(packs.len().max(pack + 1), Vec::new);
        packs[pack].push(id);
    }
    packs.sort_by_key(|pack| heights[pack[0]].map(Reverse));

    let mut steps: Vec<Option<Step>> = steps.into_iter().map(Some).collect();
    packs.iter().flat_map(|pack| join(pack.iter().filter_map(|&id| steps[id].take()).collect())).collect()
}

fn packs_well(kernel: &Kernel) -> bool {
    !matches!(kernel.domain, Domain::Rows { chunks: Some(_), .. })
}

/// The host may be waiting for it, as it does for a loss.
fn gives_a_number(step: &Step, buffers: &[Buffer]) -> bool {
    let mut written =
        step.work.accesses().into_iter().filter(|access| access.1).map(|(slice, _)| &buffers[slice.buffer]);
    written.any(|buffer| matches!(buffer.role, Role::Output(_)) && buffer.bytes == size_of::<f32>())
}

/// Reads only inputs, and writes no more than it reads.
fn is_head(step: &Step, buffers: &[Buffer]) -> bool {
    let bytes = |written: bool| -> usize {
        let accesses = step.work.accesses().into_iter().filter(|access| access.1 == written);
        accesses.map(|(slice, _)| buffers[slice.buffer].bytes).sum()
    };
    step.after.is_empty() && bytes(true) <= bytes(false)
}

/// For each step of the tail, the longest chain of steps that follows it. Steps of one height are independent.
fn tail_heights(steps: &[Step], buffers: &[Buffer], target: &Target) -> Vec<Option<usize>> {
    let inputs = buffers.iter().filter(|buffer| matches!(buffer.role, Role::Input { .. }));
    let mut room = inputs.map(|buffer| buffer.bytes).sum::<usize>() + SLACK_BYTES;
    let mut counted = vec![false; buffers.len()];
    let mut heights = vec![Some(0); steps.len()];
    let last_call = steps.iter().rposition(|step| matches!(step.work, Work::Call(_))).unwrap_or(0);
    for (id, step) in steps.iter().enumerate().rev() {
        let reads = step.work.accesses().into_iter().filter(|access| !access.1).map(|(slice, _)| slice.buffer);
        let held: Vec<usize> = reads.filter(|&at| buffers[at].role == Role::Temporary && !counted[at]).collect();
        // A CPU's threads do better with a scatter each than with a part of every row, and by now memory is past its peak.
        let is_free = !target.atomic_scatters
            && id > last_call
            && matches!(&step.work, Work::Kernel(kernel, _) if kernel.scatters());
        let bytes: usize = if is_free { 0 } else { held.iter().map(|&at| buffers[at].bytes).sum() };
        let can_join = matches!(&step.work, Work::Kernel(kernel, _) if packs_well(kernel));
        if heights[id].is_some() && can_join && bytes <= room && !(2 * id < last_call && gives_a_number(step, buffers))
        {
            room -= bytes;
            held.into_iter().for_each(|at| counted[at] = true);
        } else {
            heights[id] = None;
        }
        for &earlier in &step.after {
            heights[earlier] = heights[earlier].zip(heights[id]).map(|(own, later)| own.max(later + 1));
        }
    }
    heights
}

/// As few launches as hold all these steps' items.
fn join(mut steps: Vec<Step>) -> Vec<Step> {
    let items = steps.iter().filter_map(|step| match &step.work {
        Work::Kernel(_, items) => Some(items[0].clone()),
        Work::Call(_) => None,
    });
    let items: Vec<Item> = items.collect();
    let capacity = match items.len() {
        0 | 1 => 1,
        _ => {
            let own = Item::shared(&items).into_iter().filter(|shared| !shared).count();
            (LAUNCH_WORDS - (items[0].arguments.len() - own)) / (own + 2)
        }
    };
    // The first item's kernel stands for all, and was simplified for sizes up to its own: it must be the largest.
    steps.sort_by_key(|step| match &step.work {
        Work::Kernel(_, items) => Reverse(items[0].extent),
        Work::Call(_) => Reverse(0),
    });
    let mut launches: Vec<Step> = Vec::new();
    for step in steps {
        match (launches.last_mut(), step.work) {
            (Some(Step { work: Work::Kernel(_, items), origins, bytes, .. }), Work::Kernel(_, more))
                if items.len() < capacity =>
            {
                items.extend(more);
                *bytes += step.bytes;
                for origin in step.origins {
                    if !origins.contains(&origin) {
                        origins.push(origin);
                    }
                }
            }
            (_, work) => launches.push(Step { work, after: Vec::new(), ..step }),
        }
    }
    launches
}
