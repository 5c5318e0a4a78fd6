//! One device's back end, memory and plan cache, behind the lock that orders its work.

use super::{
    faults,
    mode::Mode,
    pending, profile,
    replay::{self, Replays},
    trace::{Key, Trace},
};
use crate::{
    Device, Error, Result, Stats,
    backend::{self, Backend, Bindings, Executable, Post},
    graph::{Computed, Node, Op, Value},
    layout,
    memory::{ALIGNMENT, Address, Block, Pool, Storage, start_in_one_buffer},
    plan::{Capabilities, Families, Output, Plan, Site},
};
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use std::{
    num::NonZero,
    sync::{Arc, LazyLock, Weak},
};

const CACHED_PLANS: NonZero<usize> = NonZero::new(512).unwrap();

pub(super) struct Engine {
    pub backend: Box<dyn Backend>,
    pub pool: Pool,
    state: Mutex<Cache>,
}

pub(super) struct Cache {
    pub plans: LruCache<Key, Entry, FxBuildHasher>,
    /// The block that captured graphs share for their temporaries, and lend to other plans.
    pub arena: Weak<Block>,
    /// The sequence of the value that the latest replay sends ahead.
    pub posted: Option<(u64, Post)>,
    families: Families,
    stats: Stats,
}

pub(super) struct Entry {
    pub plan: Arc<Plan>,
    pub executable: Box<dyn Executable>,
    pub replays: Replays,
    /// The place in the trace of each of the program's nodes.
    order: Vec<usize>,
    /// The start of each slice, until it is seen to vary.
    starts: Vec<Option<u64>>,
    slots: usize,
    /// Where the slots and the back end's scratch are in the arena, which starts with the temporaries.
    slots_at: usize,
    scratch_at: usize,
}

impl Engine {
    /// Opens the device on first use. A failure is remembered too.
    pub fn of(device: Device) -> Result<&'static Engine> {
        static CPU: LazyLock<Result<Engine>> = LazyLock::new(|| Engine::open(Device::Cpu));
        static OTHERS: Mutex<Vec<(Device, Result<&'static Engine>)>> = Mutex::new(Vec::new());
        if device == Device::Cpu {
            return CPU.as_ref().map_err(Error::clone);
        }
        let mut others = OTHERS.lock();
        if let Some((_, opened)) = others.iter().find(|(known, _)| *known == device) {
            return opened.clone();
        }
        let opened = Engine::open(device).map(|engine| &*Box::leak(Box::new(engine)));
        others.push((device, opened.clone()));
        opened
    }

    fn open(device: Device) -> Result<Engine> {
        let backend = backend::open(device)?;
        let plans = LruCache::with_hasher(CACHED_PLANS, FxBuildHasher);
        let state = Mutex::new(Cache {
            plans,
            arena: Weak::new(),
            posted: None,
            families: Families::new(),
            stats: Stats::default(),
        });
        Ok(Engine { pool: Pool::new(device, backend.allocator()), backend, state })
    }

    pub fn stats(&self) -> Stats {
        self.pool.add_to(Stats { kernels_compiled: self.backend.kernels_compiled(), ..self.state.lock().stats })
    }

    pub fn capabilities(&self) -> Capabilities {
        Mode::current().apply(self.backend.capabilities())
    }

    pub fn upload(&'static self, bytes: &[u8]) -> Result<Arc<Storage>> {
        let block = self.pool.allocate(bytes.len()).or_else(|_| {
            self.state.lock().drop_captures();
            self.pool.allocate(bytes.len())
        })?;
        self.backend.upload(bytes, block.address)?;
        Ok(Storage::new(block))
    }

    /// Looks at what computing these would involve.
    pub fn inspect<R>(&self, roots: &[Value], candidates: &[Weak<Node>], look: impl FnOnce(&Trace) -> R) -> Result<R> {
        self.exclusively(|| Trace::new(roots.iter(), candidates).map(|trace| look(&trace)))
    }

    /// No storage moves, and no plan starts, while `body` runs.
    pub fn exclusively<R>(&self, body: impl FnOnce() -> R) -> R {
        let _lock = self.state.lock();
        body()
    }

    /// Starts one plan, and returns when the device is at most two plans behind.
    pub fn start<'a>(&'static self, roots: impl Iterator<Item = &'a Value>, candidates: &[Weak<Node>]) -> Result<()> {
        self.run(&mut self.state.lock(), roots, candidates)?;
        self.backend.pace()
    }

    /// The error that this thread's finished kernels have met, if any.
    pub fn take_fault(&self) -> Result<()> {
        faults::take(self.backend.faults(), faults::own_entry())
    }

    pub fn read(&'static self, value: &Value, into: &mut [u8]) -> Result<()> {
        let holder = self.compute_row_major(value)?;
        let computed = holder.computed().expect("it was just computed");
        let post = self.state.lock().posted.filter(|(sequence, _)| *sequence == holder.sequence);
        if let Some(bits) = post.and_then(|(_, post)| self.backend.receive(post)) {
            into.copy_from_slice(&bits.to_le_bytes());
        } else {
            self.backend.wait()?;
            self.exclusively(|| self.backend.download(computed.storage.address(), into))?;
        }
        self.take_fault()?;
        computed.checked_by.map_or(Ok(()), |entry| faults::take(self.backend.faults(), entry))
    }

    /// A value with the same elements, row-major in memory. They stay there while the value is held.
    fn compute_row_major(&'static self, value: &Value) -> Result<Value> {
        let mut cache = self.state.lock();
        let mut value = value.peel(|op| op == Op::Reshape);
        loop {
            if value.pending_op().is_some_and(Op::is_view) {
                value = value.contiguous();
            }
            self.run(&mut cache, [&value].into_iter(), &[])?;
            let computed = value.computed().expect("a root that is no view is stored");
            if value.numel() == 0
                || layout::same_strides(&value.shape, &computed.strides, &layout::row_major(&value.shape))
            {
                return Ok(value);
            }
            value = value.contiguous();
        }
    }

    fn run<'a>(
        &'static self,
        cache: &mut Cache,
        roots: impl Iterator<Item = &'a Value>,
        candidates: &[Weak<Node>],
    ) -> Result<()> {
        let trace = Trace::new(roots, candidates)?;
        if !trace.has_roots() {
            return Ok(());
        }
        let key = trace.key(Mode::current() as u64);
        // Out of the cache while it runs, so that making room can drop every other entry's captures.
        let (key, mut entry) = match cache.plans.pop_entry(&key) {
            Some((key, entry)) if entry.fits(&trace) && !cache.has_settled(&entry.plan) => (key, entry),
            stale => {
                cache.stats.plans_built += 1;
                self.pool.make_room();
                (key, self.build(&mut cache.families, &trace, stale.map(|(_, entry)| entry.starts))?)
            }
        };
        let result = self.launch(cache, &mut entry, &trace, true).or_else(|error| {
            let Error::OutOfMemory { .. } = error else { return Err(error) };
            cache.drop_captures();
            entry.replays.clear();
            self.launch(cache, &mut entry, &trace, false)
        });
        let result = result.map(|storages| entry.publish(&trace, storages)).map_err(|error| blame(error, &trace));
        cache.plans.put(key, entry);
        result
    }

    fn build(
        &'static self,
        families: &mut Families,
        trace: &Trace,
        earlier_starts: Option<Vec<Option<u64>>>,
    ) -> Result<Entry> {
        let now = trace.starts.iter().map(|&slot| Some(trace.slots[slot]));
        let starts: Vec<Option<u64>> = match earlier_starts {
            Some(earlier) => now.zip(earlier).map(|(now, earlier)| now.filter(|_| now == earlier)).collect(),
            None => now.collect(),
        };
        let (program, order) =
            trace.program(|slot| trace.starts.binary_search(&slot).is_ok_and(|at| starts[at].is_none()));
        let mut compile = |capabilities| {
            let plan = Arc::new(match Mode::current() {
                Mode::Fitted => Plan::new(&program, capabilities),
                _ => families.plan(&program, capabilities),
            });
            self.backend.compile(&plan).map(|executable| (plan, executable))
        };
        let (best, fallbacks) = (compile(self.capabilities()), self.capabilities().fallbacks());
        let (plan, executable) = fallbacks.into_iter().fold(best, |tried, next| tried.or_else(|_| compile(next)))?;
        let slots = if plan.sites.iter().any(|site| matches!(site, Site::Slot(_))) { trace.slots.len() } else { 0 };
        let (slot_bytes, buffer_bytes) = ((8 * slots).next_multiple_of(ALIGNMENT), self.capabilities().buffer_bytes);
        let slots_at = start_in_one_buffer(plan.arena_bytes, slot_bytes, buffer_bytes);
        let scratch_at = start_in_one_buffer(slots_at + slot_bytes, executable.scratch_bytes(), buffer_bytes);
        Ok(Entry { plan, executable, replays: Replays::default(), order, starts, slots, slots_at, scratch_at })
    }

    /// Gives each output's storage. All memory is had before the first launch, so a lack of it changes nothing.
    fn launch(
        &'static self,
        cache: &mut Cache,
        entry: &mut Entry,
        trace: &Trace,
        replay: bool,
    ) -> Result<Vec<Arc<Storage>>> {
        let steps = entry.plan.steps.len();
        let replay = replay && Mode::current() != Mode::Eager && !profile::is_on();
        let replayed = if replay { replay::try_replay(self, cache, entry, trace)? } else { None };
        cache.stats.graph_replays += u64::from(replayed.is_some());
        let storages = match replayed {
            Some(storages) => storages,
            None => self.launch_steps(cache, entry, trace)?,
        };
        cache.stats.launches += steps as u64;
        Ok(storages)
    }

    fn launch_steps(&'static self, cache: &Cache, entry: &Entry, trace: &Trace) -> Result<Vec<Arc<Storage>>> {
        let arena = self.arena_for(cache, entry)?;
        let fresh = self.fresh_outputs(&entry.plan)?.into_iter().map(|block| block.map(Storage::new));
        let donated = entry.plan.outputs.iter().map(|output| Some(trace.input(output.donor?).storage.clone()));
        let outputs: Vec<Arc<Storage>> = fresh.zip(donated).filter_map(|(fresh, donated)| fresh.or(donated)).collect();
        let bindings =
            entry.bind(&arena, |input| trace.input(input).storage.address(), |output| outputs[output].address());
        self.upload_slots(entry, trace, &arena)?;
        for (index, step) in entry.plan.steps.iter().enumerate() {
            let mut launch = || entry.executable.launch(index, &bindings);
            if profile::is_on() { profile::add(step, self.backend.time(&mut launch)?) } else { launch()? }
        }
        Ok(outputs)
    }

    /// A block for each output that has no donor.
    pub fn fresh_outputs(&'static self, plan: &Plan) -> Result<Vec<Option<Arc<Block>>>> {
        let slab_bytes = plan.outputs.iter().filter_map(|output| Some(output.slab_offset? + output.bytes)).max();
        let slab = slab_bytes.map(|bytes| self.pool.allocate(bytes)).transpose()?;
        let block = |output: &Output| match slab.as_ref().zip(output.slab_offset) {
            Some((slab, offset)) => Ok(slab.part(offset, output.bytes)),
            None => self.pool.allocate(output.bytes),
        };
        plan.outputs.iter().map(|output| output.donor.is_none().then(|| block(output)).transpose()).collect()
    }

    /// A block for a run's temporaries, then its slots, then the back end's scratch.
    pub fn arena_for(&'static self, cache: &Cache, entry: &Entry) -> Result<Arc<Block>> {
        let bytes = entry.scratch_at + entry.executable.scratch_bytes();
        cache.arena.upgrade().filter(|arena| arena.bytes >= bytes).map_or_else(|| self.pool.allocate(bytes), Ok)
    }

    pub fn upload_slots(&self, entry: &Entry, trace: &Trace, arena: &Block) -> Result<()> {
        self.backend
            .upload(bytemuck::cast_slice(&trace.slots[..entry.slots]), arena.address + entry.slots_at as Address)
    }
}

fn blame(mut error: Error, trace: &Trace) -> Error {
    if let Error::OutOfMemory { needed_by, .. } = &mut error {
        *needed_by = trace.largest_pending().map(|value| format!("{} ({:?})", value.origin, value.shape));
    }
    error
}

impl Cache {
    fn has_settled(&mut self, plan: &Plan) -> bool {
        plan.ragged.is_some_and(|variant| self.families.has_settled(variant))
    }

    fn drop_captures(&mut self) {
        self.plans.iter_mut().for_each(|(_, entry)| entry.replays.clear());
    }
}

impl Entry {
    fn fits(&self, trace: &Trace) -> bool {
        self.starts.iter().zip(&trace.starts).all(|(start, &slot)| start.is_none_or(|start| start == trace.slots[slot]))
    }

    pub fn bind(&self, arena: &Block, input: impl Fn(usize) -> Address, output: impl Fn(usize) -> Address) -> Bindings {
        let storages = self.plan.sites.iter().map(|site| match *site {
            Site::Input(index) => input(index),
            Site::Output(index) => output(index),
            Site::Lodged { output: index, offset } => output(index) + offset as Address,
            Site::Slot(index) => arena.address + (self.slots_at + 8 * index) as Address,
            Site::Arena(offset) => arena.address + offset as Address,
        });
        Bindings { storages: storages.collect(), scratch: arena.address + self.scratch_at as Address }
    }

    pub fn value<'a>(&self, trace: &'a Trace, node: usize) -> &'a Value {
        trace.value(self.order[node])
    }

    fn publish(&self, trace: &Trace, storages: Vec<Arc<Storage>>) {
        let checked_by = trace.checks_indices.then(faults::own_entry);
        for (output, storage) in self.plan.outputs.iter().zip(storages) {
            let computed = Computed { storage, strides: output.strides.clone(), range: None, checked_by };
            let value = self.value(trace, output.node);
            debug_assert!(value.pending_op().is_some(), "a plan stores each value once");
            value.settle(Ok(computed));
        }
        trace.note_passed_over();
        let fresh = self.plan.outputs.iter().filter(|output| output.donor.is_none());
        pending::note_bytes(fresh.map(|output| output.bytes).sum());
    }
}
