//! Takes steps in which long independent chains follow one another, as a recurrent layer's two directions do, and gives an
//! order in which they advance together.
//!
//! One after the other, the second would reuse the memory of the first, and so wait for all of it.

use super::dependencies::History;
use crate::{
    compiler::fuse::{Buffer, peak_of_temporaries},
    ir::plan::Step,
};

/// A step lags if it could have run so many moments before one that it follows.
const LAG: usize = 32;
/// One in so many steps must lag, and the temporaries may grow by that share.
const SHARE: usize = 4;
/// Small temporaries are given back all at once, at the start of a round of so many steps. Its first few steps wait for some
/// that are just past, which holds nothing up, and no other chain then has to wait to take that memory over.
const ROUND: usize = 64;
const CHAINS: usize = 4;
const SMALL_BYTES: usize = 1 << 20;

/// Gives whether it changed the order.
pub(super) fn interleave(steps: &mut Vec<Step>, buffers: &[Buffer]) -> bool {
    if steps.len() < SHARE * LAG {
        return false;
    }
    let (moments, mut latest) = (moments(steps, buffers.len()), 0);
    let lags = |&&moment: &&usize| {
        latest = latest.max(moment);
        moment + LAG <= latest
    };
    if SHARE * moments.iter().filter(lags).count() < steps.len() {
        return false;
    }
    let mut order: Vec<usize> = (0..steps.len()).collect();
    let before = peak_of(steps, &order, buffers);
    order.sort_by_key(|&id| moments[id]);
    if peak_of(steps, &order, buffers) > before + before / SHARE {
        return false;
    }
    let mut old: Vec<Option<Step>> = steps.drain(..).map(Some).collect();
    steps.extend(order.into_iter().filter_map(|id| old[id].take()));
    true
}

/// The step after which the memory of an interleaved temporary is free.
pub(super) fn release(bytes: usize, last_use: usize) -> usize {
    if bytes <= SMALL_BYTES { (last_use + 2 * CHAINS).next_multiple_of(ROUND) } else { last_use }
}

pub(super) fn start_rounds(steps: &mut [Step]) {
    for start in (ROUND..steps.len()).step_by(ROUND) {
        steps[start..].iter_mut().take(CHAINS).for_each(|step| step.after.extend(start - 2 * CHAINS..start - CHAINS));
    }
}

/// By step: the length of its longest chain of needs. One that has none runs just before its first user.
fn moments(steps: &[Step], buffers: usize) -> Vec<usize> {
    let (mut histories, mut moments) = (vec![History::default(); buffers], Vec::new());
    let mut first_uses = vec![usize::MAX; steps.len()];
    for (id, step) in steps.iter().enumerate() {
        let mut needs = Vec::new();
        for (slice, is_written) in step.work.accesses() {
            histories[slice.buffer].access(id, is_written, &mut needs);
        }
        needs.retain(|&need| need != id);
        moments.push(needs.iter().map(|&need| moments[need] + 1).max().unwrap_or(0));
        needs.iter().for_each(|&need| first_uses[need] = first_uses[need].min(moments[id]));
    }
    let delayed = |(moment, first_use)| if moment == 0 && first_use != usize::MAX { first_use - 1 } else { moment };
    moments.into_iter().zip(first_uses).map(delayed).collect()
}

fn peak_of(steps: &[Step], order: &[usize], buffers: &[Buffer]) -> usize {
    let used = |&id: &usize| steps[id].work.accesses().into_iter().map(|(slice, _)| slice.buffer);
    peak_of_temporaries(buffers, order.iter().map(used))
}
