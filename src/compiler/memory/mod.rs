//! Takes steps on numbered buffers, and gives a plan: each buffer's memory, and what each step waits for.
//!
//! | Pass | Decides |
//! |---|---|
//! | `interleave` | Whether long independent chains of steps advance together |
//! | `in_place` | Which buffers are written over an input or a temporary that dies in the same kernel |
//! | `joins` | Which matmuls keep their operands for a step longer, so that the next could be their epilogue |
//! | `borrow` | Which temporaries lie in an output that is yet to be written |
//! | `arena` | Where the other temporaries lie |
//! | `dependencies` | What each step waits for |
//! | `signal` | Which output is sent ahead |

mod arena;
mod borrow;
mod dependencies;
mod in_place;
mod interleave;
mod joins;
mod signal;

pub(super) use signal::find_signal;

use super::fuse::{Buffer, Role};
use crate::{
    ir::{
        plan::{Allocation, Output, Plan, Step},
        tensor::Stored,
    },
    target::Target,
};
use arena::Life;

/// On a GPU, temporaries that total less than this share no memory, so that independent kernels can overlap.
const UNSHARED_BYTES: usize = 32 << 20;

pub(super) fn plan(mut steps: Vec<Step>, buffers: &[Buffer], stored: &[Stored], target: &Target) -> Plan {
    let may_overlap = dependencies::may_overlap(&steps);
    let is_interleaved = target.overlaps_steps && may_overlap && interleave::interleave(&mut steps, buffers);
    let owners = in_place::overwrite_in_place(&mut steps, buffers);
    let (mut allocations, mut outputs) = inputs_and_outputs(buffers, &owners, stored);

    let accesses =
        |step: &Step| step.work.accesses().iter().map(|(slice, write)| (owners[slice.buffer], *write)).collect();
    let mut accesses: Vec<Vec<(usize, bool)>> = steps.iter().map(accesses).collect();
    let mut joins = joins::hold_operands(&steps, &mut accesses, &allocations, target);
    // By buffer that owns memory: its first and last step.
    let mut lives: Vec<Option<[usize; 2]>> = vec![None; buffers.len()];
    let mut temporaries = Vec::new();
    for (step, accesses) in accesses.iter().enumerate() {
        for &(id, _) in accesses {
            temporaries.extend((lives[id].is_none() && allocations[id].is_none()).then_some(id));
            lives[id].get_or_insert([step; 2])[1] = step;
        }
    }
    joins::drop_unread_results(&mut joins, &accesses, &lives, &allocations);
    let bytes = temporaries.iter().map(|&id| buffers[id].bytes).fold(0, usize::saturating_add);
    let shares = !target.overlaps_steps || bytes > UNSHARED_BYTES;

    let mut borrowers = vec![Vec::new(); buffers.len()];
    if shares && target.binding_bytes == usize::MAX {
        borrowers = borrow::borrow(&mut allocations, &mut outputs, (buffers, stored), &lives);
        temporaries.retain(|&id| allocations[id].is_none());
    }
    let life = |&id: &usize| {
        let [first, last] = lives[id].expect("a step uses each temporary");
        let last = if is_interleaved { interleave::release(buffers[id].bytes, last) } else { last };
        (buffers[id].bytes, [first, if shares { last } else { usize::MAX }])
    };
    let (offsets, arena_bytes) =
        arena::lay_out(&temporaries.iter().map(life).collect::<Vec<Life>>(), target.binding_bytes);
    temporaries.iter().zip(offsets).for_each(|(&id, offset)| allocations[id] = Some(Allocation::Arena(offset)));

    let allocations: Vec<Allocation> =
        owners.iter().map(|&owner| allocations[owner].expect("each buffer is used by a step")).collect();
    if is_interleaved {
        interleave::start_rounds(&mut steps);
    }
    match may_overlap {
        true => dependencies::add_dependencies(&mut steps, &accesses, (buffers, &allocations), &borrowers),
        false => dependencies::chain(&mut steps),
    }
    let buffer_sizes = buffers.iter().map(|buffer| buffer.bytes).collect();
    Plan {
        steps,
        allocations,
        buffer_sizes,
        outputs,
        arena_bytes,
        signal: None,
        is_dynamic: false,
        unrolled: Default::default(),
        refusals: Vec::new(),
        joins,
    }
}

/// The allocations of the owners that are no temporaries, and the outputs with their donors.
fn inputs_and_outputs(
    buffers: &[Buffer],
    owners: &[usize],
    stored: &[Stored],
) -> (Vec<Option<Allocation>>, Vec<Output>) {
    let mut allocations: Vec<Option<Allocation>> = (buffers.iter())
        .map(|buffer| match buffer.role {
            Role::Input { index, .. } => Some(Allocation::Input(index)),
            Role::Scalar(index) => Some(Allocation::Scalar(index)),
            Role::Output(_) | Role::Temporary => None,
        })
        .collect();
    let output = |stored: &Stored| Output {
        node: stored.recorded,
        strides: stored.strides.clone(),
        bytes: stored.bytes,
        donor: None,
        slab_offset: None,
    };
    let mut outputs: Vec<Output> = stored.iter().map(output).collect();
    for (buffer, &owner) in buffers.iter().zip(owners) {
        if let Role::Output(index) = buffer.role
            && let Allocation::Input(donor) = *allocations[owner].get_or_insert(Allocation::Output(index))
        {
            outputs[index].donor = Some(donor);
        }
    }
    (allocations, outputs)
}
