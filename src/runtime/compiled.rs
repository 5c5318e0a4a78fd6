//! A plan that is ready to run on any trace with its key: where its memory is, and how its steps are launched.

use super::{
    build::Built, lineage::Lineage, machine::Machine, profile, savepoint::Savepoint, specialize::Variant, trace::Trace,
};
use crate::{
    backend::{Bindings, Executable},
    error::Result,
    graph::{Computed, Program, Source, Value, Verdict},
    ir::plan::{Allocation, Output, Plan, Work},
    layout,
    memory::{ALIGNMENT, Address, Block, Storage, start_in_one_buffer},
};
use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
};

/// All that compiling needs of a trace, which it outlives.
pub(super) struct Draft {
    pub program: Program,
    order: Vec<usize>,
    starts: Vec<Option<u64>>,
    scalars: usize,
    edges: Box<[(u32, u32)]>,
    indexes: bool,
}

pub(super) struct Compiled {
    pub plan: Arc<Plan>,
    pub executable: Box<dyn Executable>,
    /// Set if the plan is dynamic.
    pub variant: Option<Variant>,
    pub lineage: Arc<Lineage>,
    /// If it checks indices, on a device that is synchronous.
    savepoint: Option<Savepoint>,
    /// It has been found in the cache.
    pub is_reused: AtomicBool,
    /// The place in the trace of each of the program's nodes.
    order: Vec<usize>,
    /// The start of each slice, until it is seen to vary.
    starts: Vec<Option<u64>>,
    scalars: usize,
    /// Where the scalar arguments and the back end's scratch are in the arena, which starts with the temporaries.
    scalars_at: usize,
    scratch_at: usize,
}

/// The memory of one run that is not replayed.
pub(super) struct Bound {
    pub outputs: Vec<Arc<Storage>>,
    bindings: Bindings,
    _arena: Arc<Block>,
}

impl Draft {
    /// `earlier` is a plan for the same key that no longer fits.
    pub fn new(trace: &Trace, earlier: Option<&Compiled>) -> Draft {
        let now = trace.starts.iter().map(|&scalar| Some(trace.scalars[scalar]));
        let starts: Vec<Option<u64>> = match earlier {
            Some(earlier) => now.zip(&earlier.starts).map(|(now, &earlier)| now.filter(|_| now == earlier)).collect(),
            None => now.collect(),
        };
        let (program, order) =
            trace.program(|scalar| trace.starts.binary_search(&scalar).is_ok_and(|at| starts[at].is_none()));
        let (edges, indexes) = (trace.edges_in(&order), !trace.indexing.is_empty());
        Draft { program, order, starts, scalars: trace.scalars.len(), edges, indexes }
    }
}

impl Compiled {
    pub fn new(machine: &Machine, draft: Draft, Built { plan, executable, variant }: Built) -> Compiled {
        let Draft { program, order, starts, scalars, edges, indexes } = draft;
        let scalars = if plan.allocations.iter().any(|allocation| matches!(allocation, Allocation::Scalar(_))) {
            scalars
        } else {
            0
        };
        let scalar_bytes = (8 * scalars).next_multiple_of(ALIGNMENT);
        let binding_bytes = machine.backend.target().binding_bytes;
        let scalars_at = start_in_one_buffer(plan.arena_bytes, scalar_bytes, binding_bytes);
        let scratch_at = start_in_one_buffer(scalars_at + scalar_bytes, executable.scratch_bytes(), binding_bytes);
        let outputs = plan.outputs.iter().map(|output| order[output.node]).collect();
        let savepoint = (indexes && machine.backend.is_synchronous()).then(|| {
            let inputs: Vec<_> =
                program.nodes.iter().filter(|node| matches!(node.source, Source::Input { .. })).collect();
            Savepoint::new(&plan, |input| inputs[input].bytes())
        });
        let lineage = Arc::new(Lineage { edges, outputs });
        let is_reused = AtomicBool::new(false);
        Compiled {
            plan,
            executable,
            variant,
            lineage,
            savepoint,
            is_reused,
            order,
            starts,
            scalars,
            scalars_at,
            scratch_at,
        }
    }

    /// About how much of the host's memory it holds.
    pub fn host_bytes(&self) -> usize {
        /// For a step's several small blocks, and the allocator's share of each.
        const STEP_BYTES: usize = 256;
        fn bytes<T>(items: &Vec<T>) -> usize {
            items.capacity() * size_of::<T>()
        }
        let Plan { steps, allocations, buffer_sizes, outputs, .. } = &*self.plan;
        let each = steps.iter().map(|step| {
            let work = match &step.work {
                Work::Kernel(kernel, items) => {
                    let arguments: usize = items.iter().map(|item| bytes(&item.arguments)).sum();
                    (bytes(&kernel.values) + bytes(&kernel.stores)) / Arc::strong_count(kernel)
                        + bytes(items)
                        + arguments
                }
                Work::Call(call) => {
                    let region = call.region.as_ref().map_or(0, |region| bytes(&region.kernel.values));
                    size_of_val(&**call) + bytes(&call.inputs) + bytes(&call.outputs) + region
                }
            };
            STEP_BYTES + work + bytes(&step.after) + bytes(&step.origins)
        });
        let plan = each.sum::<usize>() + bytes(steps) + bytes(allocations) + bytes(buffer_sizes) + bytes(outputs);
        let own = size_of::<Compiled>() + bytes(&self.order) + bytes(&self.starts) + size_of_val(&*self.lineage.edges);
        own + plan + self.executable.host_bytes()
    }

    pub fn fits(&self, trace: &Trace) -> bool {
        self.starts
            .iter()
            .zip(&trace.starts)
            .all(|(start, &scalar)| start.is_none_or(|start| start == trace.scalars[scalar]))
    }

    pub fn value<'a>(&self, trace: &'a Trace, node: usize) -> &'a Value {
        trace.value(self.order[node])
    }

    /// The values that a run writes, and those that it overwrites.
    pub fn written<'a>(&self, trace: &'a Trace) -> impl Iterator<Item = &'a Value> {
        let donors = self.plan.outputs.iter().filter_map(|output| Some(trace.input_value(output.donor?)));
        self.lineage.outputs.iter().map(|&place| trace.value(place)).chain(donors)
    }

    /// A block for each output that has no donor.
    pub fn fresh_outputs(&self, machine: &'static Machine) -> Result<Vec<Option<Arc<Block>>>> {
        let outputs = &self.plan.outputs;
        let slab_bytes = outputs.iter().filter_map(|output| Some(output.slab_offset? + output.bytes)).max();
        let slab = slab_bytes.map(|bytes| machine.pool.allocate(bytes)).transpose()?;
        let block = |output: &Output| match slab.as_ref().zip(output.slab_offset) {
            Some((slab, offset)) => Ok(slab.part(offset, output.bytes)),
            None => machine.pool.allocate(output.bytes),
        };
        outputs.iter().map(|output| output.donor.is_none().then(|| block(output)).transpose()).collect()
    }

    /// A block for a run's temporaries, its scalar arguments and the back end's scratch: the `shared` one if it fits.
    pub fn arena(
        &self,
        shared: Option<Arc<Block>>,
        new: impl FnOnce(usize) -> Result<Arc<Block>>,
    ) -> Result<Arc<Block>> {
        let bytes = self.scratch_at + self.executable.scratch_bytes();
        shared.filter(|arena| arena.bytes >= bytes).map_or_else(|| new(bytes), Ok)
    }

    pub fn upload_scalars(&self, machine: &Machine, trace: &Trace, arena: &Block) -> Result<()> {
        let scalars = bytemuck::cast_slice(&trace.scalars[..self.scalars]);
        machine.backend.upload(scalars, arena.address + self.scalars_at as Address)
    }

    pub fn bindings(
        &self,
        arena: &Block,
        input: impl Fn(usize) -> Address,
        output: impl Fn(usize) -> Address,
    ) -> Bindings {
        let buffers = self.plan.allocations.iter().map(|allocation| match *allocation {
            Allocation::Input(index) => input(index),
            Allocation::Output(index) => output(index),
            Allocation::Borrowed { output: index, offset } => output(index) + offset as Address,
            Allocation::Scalar(index) => arena.address + (self.scalars_at + 8 * index) as Address,
            Allocation::Arena(offset) => arena.address + offset as Address,
        });
        Bindings { buffers: buffers.collect(), scratch: arena.address + self.scratch_at as Address }
    }

    /// Gets all the memory before the first launch, so that a lack of it changes nothing.
    pub fn bind(&self, machine: &'static Machine, trace: &Trace, shared: Option<Arc<Block>>) -> Result<Bound> {
        let fresh = self.fresh_outputs(machine)?.into_iter().map(|block| block.map(Storage::new));
        let donated = self.plan.outputs.iter().map(|output| Some(trace.input(output.donor?).storage.clone()));
        let outputs: Vec<Arc<Storage>> = fresh.zip(donated).filter_map(|(fresh, donated)| fresh.or(donated)).collect();
        let arena = self.arena(shared, |bytes| machine.pool.lend(bytes))?;
        let bindings =
            self.bindings(&arena, |input| trace.input(input).storage.address(), |output| outputs[output].address());
        self.upload_scalars(machine, trace, &arena)?;
        Ok(Bound { outputs, bindings, _arena: arena })
    }

    pub fn launch(&self, machine: &Machine, bound: &Bound, steps: Range<usize>) -> Result<()> {
        for index in steps {
            let mut launch = || self.executable.launch(index, &bound.bindings);
            match profile::is_on() {
                true => profile::add(&self.plan.steps[index], machine.backend.time(&mut launch)?),
                false => launch()?,
            }
        }
        Ok(())
    }

    /// Says whether the plan ran. If it `is_faulty` while it can still be called off, all is left as it was.
    pub fn launch_unless(
        &self,
        is_faulty: impl Fn() -> bool,
        machine: &Machine,
        bound: &Bound,
        trace: &Trace,
    ) -> Result<bool> {
        let (backend, mut next) = (&*machine.backend, 0);
        if let Some(savepoint) = &self.savepoint {
            let saved = savepoint.save(backend, trace)?;
            self.launch(machine, bound, 0..savepoint.steps)?;
            if is_faulty() {
                return savepoint.restore(backend, trace, &saved).map(|()| false);
            }
            next = savepoint.steps;
        }
        self.launch(machine, bound, next..self.plan.steps.len()).map(|()| true)
    }

    /// Gives the outputs their storages.
    pub fn publish(&self, trace: &Trace, storages: Vec<Arc<Storage>>, verdict: Option<&Arc<Verdict>>) {
        for ((output, storage), number) in self.plan.outputs.iter().zip(storages).zip(0..) {
            let check = verdict.map(|verdict| (verdict.clone(), number));
            let computed = Computed { storage, strides: layout::copied(&output.strides), range: None, check };
            self.value(trace, output.node).settle(Ok(computed));
        }
        trace.note_passed_over();
    }

    pub fn fresh_bytes(&self) -> usize {
        self.plan.outputs.iter().filter(|output| output.donor.is_none()).map(|output| output.bytes).sum()
    }
}
