//! Gives each buffer its memory, writing over inputs and temporaries where that is safe, and orders the steps by it.

mod arena;
mod borrow;
mod signal;

pub(super) use signal::find_signal;

use super::fuse::{Buffer, Role};
use crate::{
    ir::{
        index::{Index, Var},
        kernel::{Definition, Domain, Effect, Instr, Kernel, Store, Uniformity},
        plan::{Allocation, Item, Output, Plan, Step, Work},
        tensor::Stored,
    },
    target::Target,
};
use arena::{Arena, Life};
use borrow::lodge;
use std::collections::VecDeque;

/// On a GPU, temporaries that total less than this share no memory, so that independent kernels can overlap.
const UNSHARED_BYTES: usize = 32 << 20;
/// Past this many steps, each simply waits for the one before.
const OVERLAPPED_STEPS: usize = 4096;
/// Likewise if the mean step moves this much. Such steps fill a GPU, and side by side they push each other out of L2.
const OVERLAPPED_BYTES: usize = 16 << 20;

pub(super) fn plan(mut steps: Vec<Step>, buffers: &[Buffer], results: &[Stored], target: &Target) -> Plan {
    let owners = overwrite_in_place(&mut steps, buffers);

    let mut allocations: Vec<Option<Allocation>> = (buffers.iter())
        .map(|buffer| match buffer.role {
            Role::Input { index, .. } => Some(Allocation::Input(index)),
            Role::Scalar(index) => Some(Allocation::Scalar(index)),
            Role::Output(_) | Role::Temporary => None,
        })
        .collect();
    let output = |result: &Stored| Output {
        node: result.recorded,
        strides: result.strides.clone(),
        bytes: result.bytes,
        donor: None,
        slab_offset: None,
    };
    let mut outputs: Vec<Output> = results.iter().map(output).collect();
    for (buffer, &owner) in buffers.iter().zip(&owners) {
        if let Role::Output(index) = buffer.role
            && let Allocation::Input(donor) = *allocations[owner].get_or_insert(Allocation::Output(index))
        {
            outputs[index].donor = Some(donor);
        }
    }

    let accesses =
        |step: &Step| step.work.accesses().iter().map(|(slice, write)| (owners[slice.buffer], *write)).collect();
    let accesses: Vec<Vec<(usize, bool)>> = steps.iter().map(accesses).collect();
    let last_use = last_uses(&accesses, buffers.len());
    let temporaries = (0..buffers.len()).filter(|&id| owners[id] == id && allocations[id].is_none());
    let share = !target.overlaps_steps || temporaries.map(|id| buffers[id].bytes).sum::<usize>() > UNSHARED_BYTES;

    let mut lodgers = vec![Vec::new(); buffers.len()];
    if share && target.binding_bytes == usize::MAX {
        let mut lives = vec![None; buffers.len()];
        for (step, accesses) in accesses.iter().enumerate().rev() {
            accesses.iter().for_each(|&(buffer, _)| lives[buffer] = Some([step, last_use[buffer]]));
        }
        lodgers = lodge(&mut allocations, &mut outputs, (buffers, results), &lives);
    }

    let mut is_new = vec![true; buffers.len()];
    let mut lives: Vec<Life> = Vec::new();
    for (step, accesses) in accesses.iter().enumerate() {
        let new =
            accesses.iter().filter(|access| allocations[access.0].is_none() && std::mem::take(&mut is_new[access.0]));
        lives.extend(new.map(|&(id, _)| (buffers[id].bytes, [step, if share { last_use[id] } else { usize::MAX }])));
    }
    let (mut offsets, mut arena) = (arena::offsets(&lives, target.binding_bytes).into_iter(), Arena::default());
    let mut history = vec![History::default(); buffers.len()];
    for (id, (step, accesses)) in steps.iter_mut().zip(&accesses).enumerate() {
        for &(buffer, written) in accesses {
            if allocations[buffer].is_none() {
                let offset = offsets.next().expect("each temporary has a life");
                let earlier = arena.take(buffer, offset, buffers[buffer].bytes);
                allocations[buffer] = Some(Allocation::Arena(offset));
                step.after.extend(earlier.into_iter().flat_map(|earlier| history[earlier].users()));
            }
            step.after.extend(lodgers[buffer].drain(..).flat_map(|lodger| history[lodger].users()));
            step.after.extend(history[buffer].access(id, written));
        }
    }
    drop_implied_waits(&mut steps);

    let allocations = owners.iter().map(|&owner| allocations[owner].expect("each buffer is used by a step")).collect();
    let buffer_sizes = buffers.iter().map(|buffer| buffer.bytes).collect();
    Plan {
        steps,
        allocations,
        buffer_sizes,
        outputs,
        arena_bytes: arena.bytes(),
        signal: None,
        is_dynamic: false,
        unrolled: 0,
        refusals: Vec::new(),
    }
}

fn last_uses(accesses: &[Vec<(usize, bool)>], buffers: usize) -> Vec<usize> {
    let mut last_use = vec![0; buffers];
    for (step, accesses) in accesses.iter().enumerate() {
        accesses.iter().for_each(|&(buffer, _)| last_use[buffer] = step);
    }
    last_use
}

/// The steps that have used a buffer since it was last written.
#[derive(Clone, Default)]
struct History {
    writer: Option<usize>,
    readers: Vec<usize>,
}

impl History {
    fn users(&self) -> Vec<usize> {
        self.readers.iter().copied().chain(self.writer).collect()
    }

    /// Records an access, and gives the steps that it must wait for.
    fn access(&mut self, step: usize, written: bool) -> Vec<usize> {
        if written {
            std::mem::replace(self, History { writer: Some(step), readers: Vec::new() }).users()
        } else {
            self.readers.push(step);
            self.writer.into_iter().collect()
        }
    }
}

/// Keeps only the waits that no other implies: each edge of a captured graph has a cost.
fn drop_implied_waits(steps: &mut [Step]) {
    let moved = steps.iter().map(|step| step.bytes).fold(0, usize::saturating_add);
    if steps.len() > OVERLAPPED_STEPS || moved > steps.len() * OVERLAPPED_BYTES {
        steps.iter_mut().enumerate().for_each(|(id, step)| step.after = id.checked_sub(1).into_iter().collect());
        return;
    }
    let mut ancestors: Vec<Vec<u64>> = Vec::new();
    for (id, step) in steps.iter_mut().enumerate() {
        let mut reached = vec![0u64; id / 64 + 1];
        reached[id / 64] |= 1 << (id % 64);
        step.after.sort_unstable_by(|a, b| b.cmp(a));
        step.after.retain(|&earlier| {
            let is_new = reached[earlier / 64] >> (earlier % 64) & 1 == 0;
            if is_new {
                reached.iter_mut().zip(&ancestors[earlier]).for_each(|(own, theirs)| *own |= theirs);
            }
            is_new
        });
        ancestors.push(reached);
    }
}

/// For each buffer, the one whose memory it uses: perhaps itself. Copies that this makes idle are removed.
fn overwrite_in_place(steps: &mut Vec<Step>, buffers: &[Buffer]) -> Vec<usize> {
    let accesses = |step: &Step| step.work.accesses().iter().map(|(slice, write)| (slice.buffer, *write)).collect();
    let accesses: Vec<Vec<(usize, bool)>> = steps.iter().map(accesses).collect();
    let last_use = last_uses(&accesses, buffers.len());
    let mut owners: Vec<usize> = (0..buffers.len()).collect();
    let (mut written, mut taken) = (vec![false; buffers.len()], vec![false; buffers.len()]);
    for (id, (step, accesses)) in steps.iter_mut().zip(&accesses).enumerate() {
        if let Work::Kernel(kernel, items) = &mut step.work {
            let dies_here = |buffer: usize| {
                matches!(buffers[buffer].role, Role::Temporary | Role::Input { released: true, .. })
                    && last_use[buffer] == id
                    && accesses.iter().filter(|access| access.0 == buffer).count() == 1
            };
            let sources: Vec<Vec<usize>> = kernel.stores.iter().map(|store| overwritable(kernel, store)).collect();
            items.retain(|Item { arguments, .. }| {
                let mut overwrote = false;
                for (store, sources) in kernel.stores.iter().zip(&sources) {
                    let target = arguments[store.argument].buffer;
                    let free = sources.iter().map(|&argument| arguments[argument]).filter(|source| {
                        let fits = source.offset == 0 && buffers[source.buffer].bytes == buffers[target].bytes;
                        fits && !taken[source.buffer] && dies_here(source.buffer)
                    });
                    // State that is written over its own old value keeps its address, as replay needs.
                    let best = free.min_by_key(|source| buffers[owners[source.buffer]].role == Role::Temporary);
                    if let Some(source) = best.filter(|_| !written[target] && !buffers[target].joined) {
                        (owners[target], taken[source.buffer], overwrote) = (owners[source.buffer], true, true);
                    }
                }
                !(overwrote && kernel.values.len() == 1 && kernel.stores.len() == 1)
            });
        }
        accesses.iter().filter(|access| access.1).for_each(|access| written[access.0] = true);
    }
    steps.retain(|step| !matches!(&step.work, Work::Kernel(_, items) if items.is_empty()));
    owners
}

/// The arguments behind a store's value that are read only at the store's address, the nearest first.
fn overwritable(kernel: &Kernel, store: &Store) -> Vec<usize> {
    if !matches!(store.effect, Effect::Element | Effect::Row) {
        return Vec::new();
    }
    let read_elsewhere = |wanted: usize| {
        kernel.values.iter().any(|value| match &value.instr {
            Instr::Load { argument, address } if *argument == wanted && *address != store.address => {
                !is_early_pick(kernel, value, address, store)
            }
            _ => false,
        })
    };
    let (mut arguments, mut seen) = (Vec::new(), vec![false; kernel.values.len()]);
    let mut queue = VecDeque::from([store.value]);
    while let Some(reg) = queue.pop_front() {
        match kernel.values[reg].instr {
            _ if std::mem::replace(&mut seen[reg], true) => {}
            Instr::Load { argument, .. } => arguments.push(argument),
            ref instr => queue.extend(instr.operands()),
        }
    }
    let size = kernel.arguments[store.argument].size();
    arguments.retain(|&argument| kernel.arguments[argument].size() == size && !read_elsewhere(argument));
    arguments
}

/// Whether a load is made once for the row, from the part that the row stores, before a reduction that all its threads
/// wait for.
fn is_early_pick(kernel: &Kernel, load: &Definition, address: &Index, store: &Store) -> bool {
    let Domain::Rows { columns, .. } = kernel.domain else { return false };
    let back_to_start = Index::var(Var::Column, columns) + store.address.clone() * -1;
    (load.uniformity, load.phase) == (Uniformity::Row, 0)
        && kernel.reduces_rows()
        && !back_to_start.uses(Var::Column)
        && (address.clone() + back_to_start).is_within(columns as i64)
}
