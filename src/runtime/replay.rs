//! Replays a repeated plan as one captured graph, whose addresses are fixed.
//!
//! Inputs that keep their addresses, as state updated in place does, are read where they are. The few that move, such
//! as a batch, are copied to a static buffer that the capture owns. Outputs are written to such buffers too: if the
//! value from the last run is still held, it is first copied away and its storage re-pointed.

use super::{compiled::Compiled, machine::Machine, trace::Trace};
use crate::{
    backend::{Captured, Post},
    error::Result,
    memory::{Address, Block, Storage},
};
use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

/// A shorter plan starts as quickly without a graph.
const FEWEST_STEPS: usize = 4;
const STAGED_INPUTS: usize = 16;
/// Staging may copy this many bytes, or a sixteenth of what the plan moves.
const STAGED_BYTES: usize = 1 << 20;
const REMEMBERED_RUNS: usize = 8;
const CAPTURES_PER_PLAN: usize = 4;
const CAPTURES_PER_DEVICE: usize = 64;
/// Static buffers may hold this many bytes, and four times those of the largest capture.
const HOME_BYTES: usize = 256 << 20;
/// A capture holds its memory while other plans run. If that is more, the plan must come again within so many runs.
const LARGE_ARENA: usize = 256 << 20;
const RARE_RUNS: u64 = 16;

/// By input: its address, or `None` if it is staged.
type Pattern = Vec<Option<Address>>;

#[derive(Default)]
pub(super) struct Replays {
    /// The latest first; likewise `history`.
    captures: VecDeque<Capture>,
    history: VecDeque<Pattern>,
    /// Runs to sit out before the next capture. It grows each time that one is evicted, so a full cache cannot thrash.
    penalty: usize,
    evictions: u32,
    /// Among the device's runs.
    last_run: u64,
}

struct Capture {
    graph: Box<dyn Captured>,
    pattern: Pattern,
    /// By input, then by output.
    buffers: Vec<Option<StaticBuffer>>,
    arena: Arc<Block>,
}

struct StaticBuffer {
    block: Arc<Block>,
    bytes: usize,
    tenant: Weak<Storage>,
}

/// Each output's storage, and the promise of the early one.
type Replayed = (Vec<Arc<Storage>>, Option<Post>);

/// Runs the plan as a graph, unless it has not been seen to repeat. `all` has this plan's captures and then the other
/// plans', which share the `arena`. `run` counts the device's runs.
pub(super) fn try_replay<'a>(
    machine: &'static Machine,
    compiled: &Compiled,
    trace: &Trace,
    mut all: impl Iterator<Item = &'a mut Replays>,
    arena: &mut Weak<Block>,
    run: u64,
) -> Result<Option<Replayed>> {
    let Some(replays) = all.next().filter(|_| compiled.plan.steps.len() >= FEWEST_STEPS) else { return Ok(None) };
    if run - std::mem::replace(&mut replays.last_run, run) > RARE_RUNS && compiled.plan.arena_bytes > LARGE_ARENA {
        replays.history.clear();
    }
    let addresses: Vec<Address> = (0..trace.input_count()).map(|input| trace.input(input).storage.address()).collect();
    let matches =
        |capture: &Capture| capture.pattern.iter().zip(&addresses).all(|(at, now)| at.is_none_or(|at| at == *now));
    let found = replays.captures.iter().position(matches);
    let capture = match found.and_then(|at| replays.captures.remove(at)) {
        Some(capture) => capture,
        None => {
            let moved: usize = compiled.plan.steps.iter().map(|step| step.bytes).sum();
            let pattern = replays.observe(&addresses, trace, STAGED_BYTES.max(moved / 16));
            // Large steps hide their launches, and one of many sizes must come often to repay the timing of its algorithms.
            let may_pay =
                !(compiled.plan.is_dynamic && compiled.plan.is_chain()) || replays.history.len() == REMEMBERED_RUNS;
            let pattern = pattern.filter(|_| may_pay && compiled.plan.may_be_captured());
            let Some((pattern, _alone)) = pattern.zip(machine.compiling.try_write()) else {
                // This plan's arena would lie beside theirs.
                if arena.upgrade().is_some_and(|arena| (LARGE_ARENA..compiled.plan.arena_bytes).contains(&arena.bytes))
                {
                    all.filter(|other| !other.captures.is_empty()).for_each(Replays::evict);
                }
                return Ok(None);
            };
            let capture = Capture::new(machine, compiled, trace, pattern, arena.upgrade())?;
            *arena = Arc::downgrade(&capture.arena);
            capture.make_room(all);
            capture
        }
    };
    replays.captures.push_front(capture);
    replays.captures.truncate(CAPTURES_PER_PLAN);
    compiled.upload_scalars(machine, trace, &replays.captures[0].arena)?;
    replays.captures[0].launch(machine, trace, compiled.plan.outputs.iter().map(|output| output.donor)).map(Some)
}

impl Replays {
    pub fn clear(&mut self) {
        self.captures.clear();
    }

    fn evict(&mut self) {
        self.captures.clear();
        self.evictions = (self.evictions + 1).min(10);
        self.penalty = 2 << self.evictions;
    }

    /// Remembers a run. If an earlier one was much like it, gives the pattern that covers both.
    fn observe(&mut self, addresses: &[Address], trace: &Trace, staged_bytes: usize) -> Option<Pattern> {
        self.penalty = self.penalty.saturating_sub(1);
        let common = self.history.iter().filter(|_| self.penalty == 0).find_map(|earlier| {
            let common: Pattern = earlier.iter().zip(addresses).map(|(at, now)| at.filter(|at| at == now)).collect();
            let staged = || {
                (0..common.len()).filter(|&input| common[input].is_none()).map(|input| trace.input_value(input).bytes())
            };
            (staged().count() <= STAGED_INPUTS && staged().sum::<usize>() <= staged_bytes).then_some(common)
        });
        self.history.push_front(common.clone().unwrap_or_else(|| addresses.iter().copied().map(Some).collect()));
        self.history.truncate(REMEMBERED_RUNS);
        common
    }
}

impl Capture {
    fn new(
        machine: &'static Machine,
        compiled: &Compiled,
        trace: &Trace,
        pattern: Pattern,
        shared: Option<Arc<Block>>,
    ) -> Result<Capture> {
        let arena = compiled.arena(shared, |bytes| machine.pool.allocate(bytes))?;
        let staged =
            pattern.iter().enumerate().map(|(input, at)| at.is_none().then(|| trace.input_value(input).bytes()));
        let buffer = |block, bytes| StaticBuffer { block, bytes, tenant: Weak::new() };
        let staged =
            staged.map(|bytes| bytes.map(|bytes| Ok(buffer(machine.pool.allocate(bytes)?, bytes))).transpose());
        let fresh = compiled.fresh_outputs(machine)?.into_iter().zip(&compiled.plan.outputs);
        let fresh = fresh.map(|(block, output)| Ok(block.map(|block| buffer(block, output.bytes))));
        let buffers: Vec<Option<StaticBuffer>> = staged.chain(fresh).collect::<Result<_>>()?;

        let address_of = |place: usize| buffers[place].as_ref().map_or(0, |buffer| buffer.block.address);
        let input = |input: usize| pattern[input].unwrap_or_else(|| address_of(input));
        let bindings = compiled.bindings(&arena, input, |output| address_of(pattern.len() + output));
        machine.pool.make_room();
        Ok(Capture { graph: compiled.executable.capture(&bindings)?, pattern, buffers, arena })
    }

    fn home_bytes(&self) -> usize {
        self.buffers.iter().flatten().map(|buffer| buffer.bytes).sum()
    }

    /// Drops the captures that keep a smaller arena alive, and the least recently used ones past the limits.
    fn make_room<'a>(&self, others: impl Iterator<Item = &'a mut Replays>) {
        let (mut count, mut bytes, mut largest) = (1, self.home_bytes(), self.home_bytes());
        for replays in others {
            replays.captures.retain(|capture| Arc::ptr_eq(&capture.arena, &self.arena));
            for capture in &replays.captures {
                (count, bytes, largest) = (count + 1, bytes + capture.home_bytes(), largest.max(capture.home_bytes()));
            }
            if !replays.captures.is_empty() && (count > CAPTURES_PER_DEVICE || bytes > HOME_BYTES + 4 * largest) {
                replays.evict();
            }
        }
    }

    fn launch(
        &mut self,
        machine: &'static Machine,
        trace: &Trace,
        donors: impl Iterator<Item = Option<usize>>,
    ) -> Result<Replayed> {
        for (place, buffer) in
            self.buffers.iter_mut().enumerate().filter_map(|(place, buffer)| Some((place, buffer.as_mut()?)))
        {
            let is_own_input =
                |tenant: &Arc<Storage>| place < trace.input_count() && Arc::ptr_eq(&trace.input(place).storage, tenant);
            if let Some(tenant) = buffer
                .tenant
                .upgrade()
                .filter(|tenant| tenant.address() == buffer.block.address && !is_own_input(tenant))
            {
                let elsewhere = machine.pool.allocate(buffer.bytes)?;
                machine.backend.follow_collectives()?;
                machine.backend.copy(buffer.block.address, elsewhere.address, buffer.bytes)?;
                tenant.move_to(elsewhere);
            }
        }
        for (input, buffer) in self.buffers[..trace.input_count()].iter().enumerate() {
            let Some(buffer) = buffer else { continue };
            let address = trace.input(input).storage.address();
            if address != buffer.block.address {
                machine.backend.copy(address, buffer.block.address, buffer.bytes)?;
            }
        }
        let post = self.graph.launch()?;

        let outputs = donors.enumerate().map(|(output, donor)| {
            let buffer = &mut self.buffers[donor.unwrap_or(trace.input_count() + output)];
            match (buffer, donor) {
                (Some(buffer), _) => {
                    let storage = Storage::new(buffer.block.clone());
                    buffer.tenant = Arc::downgrade(&storage);
                    storage
                }
                (None, Some(donor)) => trace.input(donor).storage.clone(),
                (None, None) => unreachable!("an output without a donor has a static buffer"),
            }
        });
        Ok((outputs.collect(), post))
    }
}
