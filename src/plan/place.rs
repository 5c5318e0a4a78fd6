//! Gives each storage its memory, writing over inputs and temporaries where that is safe, and orders the steps by it.

use super::{
    Capabilities, Class, Domain, Effect, Index, Instr, Kernel, Member, Output, Plan, Site, Step, Store, Var, Work,
    arena::{self, Arena, Life},
    import::Stored,
    kernel::Definition,
    lodge::lodge,
    tasks::{Role, Storage},
};
use std::collections::VecDeque;

/// On a GPU, temporaries that total less than this share no memory, so that independent kernels can overlap.
const UNSHARED_BYTES: usize = 32 << 20;
/// Past this many steps, each simply waits for the one before.
const OVERLAPPED_STEPS: usize = 4096;
/// Likewise if the mean step moves this much. Such steps fill a GPU, and side by side they push each other out of L2.
const OVERLAPPED_BYTES: usize = 16 << 20;

pub(super) fn place(mut steps: Vec<Step>, storages: &[Storage], results: &[Stored], device: Capabilities) -> Plan {
    let owners = overwrite_in_place(&mut steps, storages);

    let mut sites: Vec<Option<Site>> = (storages.iter())
        .map(|storage| match storage.role {
            Role::Input { index, .. } => Some(Site::Input(index)),
            Role::Slot(index) => Some(Site::Slot(index)),
            Role::Output(_) | Role::Temporary => None,
        })
        .collect();
    let output = |result: &Stored| Output {
        node: result.node,
        strides: result.strides.clone(),
        bytes: result.bytes,
        donor: None,
        slab_offset: None,
    };
    let mut outputs: Vec<Output> = results.iter().map(output).collect();
    for (storage, &owner) in storages.iter().zip(&owners) {
        if let Role::Output(index) = storage.role
            && let Site::Input(donor) = *sites[owner].get_or_insert(Site::Output(index))
        {
            outputs[index].donor = Some(donor);
        }
    }

    let accesses =
        |step: &Step| step.work.accesses().iter().map(|(place, write)| (owners[place.storage], *write)).collect();
    let accesses: Vec<Vec<(usize, bool)>> = steps.iter().map(accesses).collect();
    let last_use = last_uses(&accesses, storages.len());
    let temporaries = (0..storages.len()).filter(|&id| owners[id] == id && sites[id].is_none());
    let share = !device.is_gpu() || temporaries.map(|id| storages[id].bytes).sum::<usize>() > UNSHARED_BYTES;

    let mut lodgers = vec![Vec::new(); storages.len()];
    if share && device.buffer_bytes == usize::MAX {
        let mut lives = vec![None; storages.len()];
        for (step, accesses) in accesses.iter().enumerate().rev() {
            accesses.iter().for_each(|&(storage, _)| lives[storage] = Some([step, last_use[storage]]));
        }
        lodgers = lodge(&mut sites, &mut outputs, (storages, results), &lives);
    }

    let mut is_new = vec![true; storages.len()];
    let mut lives: Vec<Life> = Vec::new();
    for (step, accesses) in accesses.iter().enumerate() {
        let new = accesses.iter().filter(|access| sites[access.0].is_none() && std::mem::take(&mut is_new[access.0]));
        lives.extend(new.map(|&(id, _)| (storages[id].bytes, [step, if share { last_use[id] } else { usize::MAX }])));
    }
    let (mut offsets, mut arena) = (arena::offsets(&lives, device.buffer_bytes).into_iter(), Arena::default());
    let mut history = vec![History::default(); storages.len()];
    for (id, (step, accesses)) in steps.iter_mut().zip(&accesses).enumerate() {
        for &(storage, written) in accesses {
            if sites[storage].is_none() {
                let offset = offsets.next().expect("each temporary has a life");
                let earlier = arena.take(storage, offset, storages[storage].bytes);
                sites[storage] = Some(Site::Arena(offset));
                step.after.extend(earlier.into_iter().flat_map(|earlier| history[earlier].users()));
            }
            step.after.extend(lodgers[storage].drain(..).flat_map(|lodger| history[lodger].users()));
            step.after.extend(history[storage].access(id, written));
        }
    }
    drop_implied_waits(&mut steps);

    let sites = owners.iter().map(|&owner| sites[owner].expect("each storage is used by a step")).collect();
    let storage_bytes = storages.iter().map(|storage| storage.bytes).collect();
    Plan {
        steps,
        sites,
        storage_bytes,
        outputs,
        arena_bytes: arena.bytes(),
        early_output: None,
        ragged: None,
        unrolled: 0,
        cache_bytes: device.cache_bytes,
    }
}

fn last_uses(accesses: &[Vec<(usize, bool)>], storages: usize) -> Vec<usize> {
    let mut last_use = vec![0; storages];
    for (step, accesses) in accesses.iter().enumerate() {
        accesses.iter().for_each(|&(storage, _)| last_use[storage] = step);
    }
    last_use
}

/// The steps that have used a storage since it was last written.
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

/// For each storage, the one whose memory it uses: perhaps itself. Copies that this makes idle are removed.
fn overwrite_in_place(steps: &mut Vec<Step>, storages: &[Storage]) -> Vec<usize> {
    let accesses = |step: &Step| step.work.accesses().iter().map(|(place, write)| (place.storage, *write)).collect();
    let accesses: Vec<Vec<(usize, bool)>> = steps.iter().map(accesses).collect();
    let last_use = last_uses(&accesses, storages.len());
    let mut owners: Vec<usize> = (0..storages.len()).collect();
    let (mut written, mut taken) = (vec![false; storages.len()], vec![false; storages.len()]);
    for (id, (step, accesses)) in steps.iter_mut().zip(&accesses).enumerate() {
        if let Work::Kernel(kernel, members) = &mut step.work {
            let dies_here = |storage: usize| {
                matches!(storages[storage].role, Role::Temporary | Role::Input { released: true, .. })
                    && last_use[storage] == id
                    && accesses.iter().filter(|access| access.0 == storage).count() == 1
            };
            let sources: Vec<Vec<usize>> = kernel.stores.iter().map(|store| overwritable(kernel, store)).collect();
            members.retain(|Member { arguments, .. }| {
                let mut overwrote = false;
                for (store, sources) in kernel.stores.iter().zip(&sources) {
                    let target = arguments[store.argument].storage;
                    let free = sources.iter().map(|&argument| arguments[argument]).filter(|source| {
                        let fits = source.offset == 0 && storages[source.storage].bytes == storages[target].bytes;
                        fits && !taken[source.storage] && dies_here(source.storage)
                    });
                    // State that is written over its own old value keeps its address, as replay needs.
                    let best = free.min_by_key(|source| storages[owners[source.storage]].role == Role::Temporary);
                    if let Some(source) = best.filter(|_| !written[target] && !storages[target].joined) {
                        (owners[target], taken[source.storage], overwrote) = (owners[source.storage], true, true);
                    }
                }
                !(overwrote && kernel.values.len() == 1 && kernel.stores.len() == 1)
            });
        }
        accesses.iter().filter(|access| access.1).for_each(|access| written[access.0] = true);
    }
    steps.retain(|step| !matches!(&step.work, Work::Kernel(_, members) if members.is_empty()));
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
    let Domain::Grid { columns, .. } = kernel.domain else { return false };
    let back_to_start = Index::var(Var::Column, columns) + store.address.clone() * -1;
    (load.class, load.phase) == (Class::Row, 0)
        && kernel.reduces_rows()
        && !back_to_start.uses(Var::Column)
        && (address.clone() + back_to_start).is_within(columns as i64)
}
