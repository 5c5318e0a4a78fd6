//! One device's plans and their runs, behind the lock that orders its work.
//!
//! The lock is left while a plan compiles, and while a synchronous device runs one. Such a run claims the values that it
//! writes, all at once, and a trace that meets one waits. Whoever has a claim waits for nothing, so no two wait for ever.

use super::{
    build::{self, build},
    cache::Cache,
    compiled::{Compiled, Draft},
    faults::{Checks, Faults},
    key::Key,
    machine::Machine,
    misses::Miss,
    mode::Mode,
    pieces::{self, Pieces},
    profile, replay,
    specialize::Specializer,
    trace::Trace,
};
use crate::{
    backend::Post,
    compiler,
    device::{Device, Stats},
    error::{Error, Result},
    graph::{Node, Op, Program, Value},
    ir::plan::Plan,
    layout,
    memory::{Block, Storage},
};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, LazyLock, Weak, atomic::Ordering},
};

/// The host may be this many pieces ahead of the device, twice over.
const PIECES_AT_A_TIME: usize = 64;

/// What some values are computed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    Values,
    /// The roots are state, which must change all together or not at all.
    Step,
    /// It is part of a graph that was cut, so it is neither cut again nor captured.
    Piece,
}

thread_local! {
    /// The bytes that this thread's uploads and outputs have taken since it last set this.
    pub(super) static FRESH_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub(super) struct Engine {
    pub device: Device,
    pub machine: &'static Machine,
    pub faults: Faults,
    specializer: Mutex<Specializer>,
    state: Mutex<State>,
    /// Told when a compile or a claim ends.
    released: Condvar,
}

struct State {
    cache: Cache,
    /// The block that captured graphs share for their temporaries, and lend to other plans.
    arena: Weak<Block>,
    /// The sequence of the value that the latest replay sends ahead.
    posted: Option<(u64, Post)>,
    /// The hashes of the keys that are being compiled.
    compiling: Vec<u64>,
    /// How many runs have claims.
    running: usize,
    /// How many there have been.
    runs: u64,
    stats: Stats,
}

type Locked<'a> = MutexGuard<'a, State>;

/// Each of these once, in order.
pub(super) fn devices_of(all: impl Iterator<Item = Device>) -> Vec<Device> {
    let mut devices = Vec::new();
    for device in all {
        if !devices.contains(&device) {
            devices.push(device);
        }
    }
    devices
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
        let machine = Machine::open(device)?;
        let state = Mutex::new(State {
            cache: Cache::new(),
            arena: Weak::new(),
            posted: None,
            compiling: Vec::new(),
            running: 0,
            runs: 0,
            stats: Stats::default(),
        });
        let (faults, specializer) = (Faults::new(machine.backend.faults()), Mutex::new(Specializer::new()));
        Ok(Engine { device, machine, faults, specializer, state, released: Condvar::new() })
    }

    pub fn stats(&self) -> Stats {
        let (kernels_compiled, state) = (self.machine.backend.kernels_compiled(), self.state.lock());
        self.machine.pool.add_to(Stats { kernels_compiled, plan_cache_bytes: state.cache.bytes(), ..state.stats })
    }

    /// The plan that would compute these: the cached one if there is one.
    pub fn explain(&self, roots: &[Value]) -> Result<(Program, Arc<Plan>)> {
        let mut state = self.state.lock();
        let trace = self.trace(&mut state, roots, &[]);
        trace.check()?;
        let cached = state.cache.peek(&trace.key(Mode::current().tag()));
        let program = Draft::new(&trace, cached.as_deref()).program;
        let cached = cached.filter(|cached| cached.fits(&trace));
        drop((trace, state));
        let plan = cached.map(|cached| cached.plan.clone()).unwrap_or_else(|| {
            let (target, choices, _) = build::choose(self.machine, &self.specializer, &program);
            Arc::new(compiler::compile(&program, &target, &choices))
        });
        Ok((program, plan))
    }

    pub fn upload(&self, bytes: &[u8]) -> Result<Arc<Storage>> {
        let Machine { backend, pool, .. } = self.machine;
        let block = pool.allocate(bytes.len()).or_else(|_| {
            self.state.lock().cache.drop_captures();
            pool.allocate(bytes.len())
        })?;
        backend.upload(bytes, block.address)?;
        FRESH_BYTES.set(FRESH_BYTES.get() + bytes.len());
        Ok(Storage::new(block))
    }

    /// Looks at what computing these would involve.
    pub fn inspect<R>(&self, roots: &[Value], candidates: &[Weak<Node>], look: impl FnOnce(&Trace) -> R) -> R {
        look(&self.trace(&mut self.state.lock(), roots, candidates))
    }

    /// No storage moves, and no plan starts, while `body` runs.
    pub fn exclusively<R>(&self, body: impl FnOnce() -> R) -> R {
        let _lock = self.state.lock();
        body()
    }

    /// Starts those of the roots that are on this device, and returns when it is at most two plans behind.
    /// If any value that they or the candidates need has failed, nothing is started.
    pub fn start(&self, goal: Goal, roots: &[Value], candidates: &[Weak<Node>]) -> Result<()> {
        self.run(&mut self.state.lock(), goal, roots, candidates)?;
        self.pace()
    }

    fn pace(&self) -> Result<()> {
        let finished = self.machine.backend.pace(self.faults.latest())?;
        // A loop's latest run is always open, so it would never be seen to inherit a failure.
        if self.faults.close(finished) { self.wait() } else { Ok(()) }
    }

    /// Waits for all that has started, and so learns what has failed.
    pub fn wait(&self) -> Result<()> {
        let latest = self.faults.latest();
        self.machine.backend.wait()?;
        self.faults.close(latest);
        Ok(())
    }

    pub fn read(&self, value: &Value, into: &mut [u8]) -> Result<()> {
        let (backend, mut state) = (&self.machine.backend, self.state.lock());
        let holder = self.compute_row_major(&mut state, value)?;
        let post = state.posted.filter(|(sequence, _)| *sequence == holder.sequence);
        drop(state);
        // Every check that a posted value rests on has run by the time that it arrives.
        if let Some(bits) = post.and_then(|(_, post)| backend.receive(post)).filter(|_| self.faults.is_quiet()) {
            into.copy_from_slice(&bits.to_le_bytes());
        } else {
            self.wait()?;
            // Only replay moves a storage.
            let _lock = (!backend.is_synchronous()).then(|| self.state.lock());
            backend.download(holder.computed().expect("it was just computed").storage.address(), into)?;
        }
        holder.check()
    }

    /// Gives `look` a value's elements in row-major order, on a synchronous device.
    pub fn show(&self, value: &Value, look: &mut dyn FnMut(&[u8])) -> Result<()> {
        let holder = self.compute_row_major(&mut self.state.lock(), value)?;
        self.wait().and_then(|()| holder.check())?;
        self.machine.backend.show(
            holder.computed().expect("it was just computed").storage.address(),
            holder.bytes(),
            look,
        );
        Ok(())
    }

    /// A value with the same elements, row-major in memory. They stay there while the value is held.
    fn compute_row_major(&self, state: &mut Locked<'_>, value: &Value) -> Result<Value> {
        let mut value = value.peel(|op| op == Op::Reshape);
        loop {
            if value.pending_op().is_some_and(Op::is_view) {
                value = value.contiguous();
            }
            self.run(state, Goal::Values, std::slice::from_ref(&value), &[])?;
            let computed = value.computed().expect("a root that is no view is stored");
            if value.numel() == 0
                || layout::same_strides(&value.shape, &computed.strides, &layout::row_major(&value.shape))
            {
                return Ok(value);
            }
            value = value.contiguous();
        }
    }

    /// Waits until no other thread's run has a claim on it.
    fn trace(&self, state: &mut Locked<'_>, roots: &[Value], candidates: &[Weak<Node>]) -> Trace {
        loop {
            let trace = Trace::new(roots.iter().filter(|root| root.device == self.device), candidates);
            if state.running == 0 || !trace.meets_claim() {
                return trace;
            }
            drop(trace);
            self.released.wait(state);
        }
    }

    /// Does `work` without the lock, and `finish` with it again, even after a panic.
    fn unlocked<R>(&self, state: &mut Locked<'_>, work: impl FnOnce() -> R, finish: impl FnOnce(&mut State)) -> R {
        let result = MutexGuard::unlocked(state, || panic::catch_unwind(AssertUnwindSafe(work)));
        finish(state);
        self.released.notify_all();
        result.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    fn run(&self, state: &mut Locked<'_>, goal: Goal, roots: &[Value], candidates: &[Weak<Node>]) -> Result<()> {
        let (mut has_compiled, mut may_cut) = (false, goal != Goal::Piece);
        loop {
            let mut trace = self.trace(state, roots, candidates);
            trace.check()?;
            if !trace.has_roots() {
                return Ok(());
            }
            let key = trace.key(Mode::current().tag());
            let stale = match state.cache.get(&key) {
                Some(found) if found.fits(&trace) && (has_compiled || !self.has_settled(&found)) => {
                    found.is_reused.store(!has_compiled, Ordering::Relaxed);
                    return self.execute(state, goal, &found, &mut trace);
                }
                stale => stale,
            };
            if has_compiled {
                // Other threads have changed the graph meanwhile, and might again.
                let compiled = self.compile(Draft::new(&trace, stale.as_deref()))?;
                state.keep(key, compiled.clone());
                return self.execute(state, goal, &compiled, &mut trace);
            }
            let hash = key.hash();
            if state.compiling.contains(&hash) {
                drop(trace);
                self.released.wait(state);
                continue;
            }
            let (is_new, cuts) = (may_cut && stale.is_none(), Mode::current().cuts());
            let miss = (is_new && cuts.is_none()).then(|| Miss::of(&trace, &*self.machine.backend)).flatten();
            if is_new && cuts.unwrap_or_else(|| miss.is_some_and(|miss| miss.is_one_off(hash))) {
                let pieces = pieces::cut(&trace, goal == Goal::Step);
                drop(trace);
                // What a piece fails to compute is left to the last plan, which may need less memory, or give the error.
                let _ = self.run_pieces(state, &pieces);
                may_cut = false;
                continue;
            }
            let draft = Draft::new(&trace, stale.as_deref());
            drop(trace);
            state.compiling.push(hash);
            let finish = |state: &mut State| state.compiling.retain(|&other| other != hash);
            let compiled = self.unlocked(state, || self.compile(draft), finish)?;
            miss.inspect(|miss| miss.note_plan(&compiled));
            state.keep(key, compiled);
            has_compiled = true;
        }
    }

    fn run_pieces(&self, state: &mut Locked<'_>, pieces: &Pieces) -> Result<()> {
        pieces.ends.chunks(PIECES_AT_A_TIME).try_for_each(|ends| {
            ends.chunks(1).try_for_each(|end| self.run(state, Goal::Piece, &[], end))?;
            MutexGuard::unlocked(state, || self.pace())
        })
    }

    fn compile(&self, draft: Draft) -> Result<Arc<Compiled>> {
        self.machine.pool.make_room();
        let built = build(self.machine, &self.specializer, &draft.program)?;
        Ok(Arc::new(Compiled::new(self.machine, draft, built)))
    }

    fn has_settled(&self, compiled: &Compiled) -> bool {
        let settled = |variant| self.specializer.lock().has_settled(variant);
        compiled.variant.is_some_and(settled)
    }

    /// Runs the cache's latest plan.
    fn execute(&self, state: &mut Locked<'_>, goal: Goal, compiled: &Compiled, trace: &mut Trace) -> Result<()> {
        let checks = self.reserve_checks(trace)?;
        let replay = goal != Goal::Piece && Mode::current() != Mode::Eager && !profile::is_on();
        let launched = self.launch(state, compiled, trace, &checks, replay).or_else(|error| {
            let Error::OutOfMemory { .. } = error else { return Err(error) };
            state.cache.drop_captures();
            self.launch(state, compiled, trace, &checks, false)
        });
        let mut verdict = self.faults.open(checks, trace, &compiled.lineage);
        if self.machine.backend.is_synchronous() {
            self.faults.close(self.faults.latest());
            verdict.take_if(|verdict| !verdict.has_failures());
        }
        compiled.publish(trace, launched.map_err(|error| blame(error, trace))?, verdict.as_ref());
        state.stats.launches += compiled.plan.steps.len() as u64;
        FRESH_BYTES.set(FRESH_BYTES.get() + compiled.fresh_bytes());
        Ok(())
    }

    fn reserve_checks(&self, trace: &mut Trace) -> Result<Checks> {
        if trace.indexing.is_empty() {
            return Ok(Checks::default());
        }
        let (checks, used) = match self.faults.reserve(trace) {
            Some(reserved) => reserved,
            None => self.wait().and_then(|()| {
                let reason = "too many ops that index are running at once".to_owned();
                self.faults.reserve(trace).ok_or(Error::Backend { device: self.device, reason })
            })?,
        };
        self.machine.backend.watch_faults(used);
        Ok(checks)
    }

    /// Gives each output's storage.
    fn launch(
        &self,
        state: &mut Locked<'_>,
        compiled: &Compiled,
        trace: &Trace,
        checks: &Checks,
        replay: bool,
    ) -> Result<Vec<Arc<Storage>>> {
        if !self.machine.backend.is_synchronous() {
            let State { cache, arena, posted, stats, runs, .. } = &mut **state;
            *runs += 1;
            if replay
                && let Some((storages, post)) =
                    replay::try_replay(self.machine, compiled, trace, cache.replays(), arena, *runs)?
            {
                *posted = compiled.plan.signal.map(|signal| compiled.value(trace, signal.node).sequence).zip(post);
                stats.graph_replays += 1;
                return Ok(storages);
            }
            let bound = compiled.bind(self.machine, trace, arena.upgrade())?;
            return compiled.launch(self.machine, &bound, 0..compiled.plan.steps.len()).map(|()| bound.outputs);
        }
        let bound = compiled.bind(self.machine, trace, None)?;
        let claim = |is_on| compiled.written(trace).for_each(|value| value.is_claimed.store(is_on, Ordering::Relaxed));
        claim(true);
        state.running += 1;
        let finish = |state: &mut State| {
            claim(false);
            state.running -= 1;
        };
        let is_faulty = || !self.faults.reported(checks).is_empty();
        if self.unlocked(state, || compiled.launch_unless(is_faulty, self.machine, &bound, trace), finish)? {
            return Ok(bound.outputs);
        }
        let mut errors: Vec<_> = self.faults.reported(checks).into_iter().collect();
        errors.sort_by_key(|&(place, _)| trace.value(place).sequence);
        errors.iter().for_each(|(place, error)| trace.value(*place).settle(Err(error.clone())));
        Err(errors.swap_remove(0).1)
    }
}

impl State {
    fn keep(&mut self, key: Key, compiled: Arc<Compiled>) {
        self.stats.plans_built += 1;
        self.stats.calls_refused += compiled.plan.refusals.len() as u64;
        self.cache.put(key, compiled);
    }
}

fn blame(mut error: Error, trace: &Trace) -> Error {
    if let Error::OutOfMemory { needed_by: needed_by @ None, .. } = &mut error {
        *needed_by = trace.largest_pending().map(|value| format!("{} ({:?})", value.origin, value.shape));
    }
    error
}
