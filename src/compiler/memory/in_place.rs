//! Takes the steps, and gives for each buffer the one whose memory it is written over: perhaps itself.

use crate::{
    compiler::fuse::{Buffer, Role},
    ir::{
        index::{Index, Var},
        kernel::{Definition, Domain, Effect, Instr, Kernel, Store, Uniformity},
        plan::{Item, Slice, Step, Work},
    },
};
use std::collections::VecDeque;

/// Copies that this makes idle are removed.
pub(super) fn overwrite_in_place(steps: &mut Vec<Step>, buffers: &[Buffer]) -> Vec<usize> {
    let accesses: Vec<Vec<(Slice, bool)>> = steps.iter().map(|step| step.work.accesses()).collect();
    // By buffer: the last step that touches it, and whether that does so through several arguments.
    let mut last_uses = vec![None; buffers.len()];
    let mut reads = vec![0; buffers.len()];
    for (id, accesses) in accesses.iter().enumerate() {
        for &(slice, is_written) in accesses {
            reads[slice.buffer] += usize::from(!is_written);
            last_uses[slice.buffer] = Some((id, last_uses[slice.buffer].is_some_and(|(last, _)| last == id)));
        }
    }
    let mut owners: Vec<usize> = (0..buffers.len()).collect();
    let (mut written, mut taken) = (vec![false; buffers.len()], vec![false; buffers.len()]);
    for (id, (step, accesses)) in steps.iter_mut().zip(&accesses).enumerate() {
        let dies_here = |buffer: usize| {
            matches!(buffers[buffer].role, Role::Temporary | Role::Input { released: true, .. })
                && last_uses[buffer] == Some((id, false))
        };
        if let Work::Kernel(kernel, items) = &mut step.work
            && accesses.iter().any(|(slice, _)| dies_here(slice.buffer))
        {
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
                    // An accumulator keeps its own too, and so lies in its output's memory all along.
                    let best = free.min_by_key(|&Slice { buffer, .. }| {
                        let is_accumulator = owners[buffer] != buffer && reads[buffer] == 1;
                        (buffers[owners[buffer]].role == Role::Temporary, !is_accumulator)
                    });
                    if let Some(source) = best.filter(|_| !written[target] && !buffers[target].has_parts) {
                        (owners[target], taken[source.buffer], overwrote) = (owners[source.buffer], true, true);
                    }
                }
                !(overwrote && kernel.values.len() == 1 && kernel.stores.len() == 1)
            });
        }
        // Not over an input, as a call is timed on its own memory before the plan runs.
        if let Some((source, target)) = step.work.call().and_then(|call| Some((call.addend()?, call.outputs[0].slice)))
            && (source.offset, buffers[source.buffer].bytes) == (0, buffers[target.buffer].bytes)
            && buffers[owners[source.buffer]].role == Role::Temporary
            && dies_here(source.buffer)
            && !taken[source.buffer]
        {
            (owners[target.buffer], taken[source.buffer]) = (owners[source.buffer], true);
        }
        accesses.iter().filter(|access| access.1).for_each(|access| written[access.0.buffer] = true);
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
