//! The CPU: fused kernels and routines, each over tiles that fit the cache.

mod attention;
mod convolution;
mod element;
mod fused;
mod heap;
mod math;
mod matmul;
mod matrix;
mod panels;
mod parallel;
#[cfg(test)]
mod replay;
mod rows;
pub(crate) mod rules;
#[cfg(test)]
pub(crate) mod scalar;
mod scratch;
mod simd;
#[cfg(test)]
mod tests;

use super::{Backend, Bindings, Captured, Executable, FAULT_ENTRIES, Fault, Readied};
use crate::{
    error::Result,
    ir::{
        loops::Launches,
        op::Routine,
        plan::{Plan, Work},
    },
    memory::{Address, Allocator},
    target::Target,
};
use fused::Program;
use rustc_hash::FxHashMap;
use std::{
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) struct Cpu {
    faults: Vec<Fault>,
}

impl Cpu {
    pub fn new() -> Cpu {
        Cpu { faults: (0..FAULT_ENTRIES).map(|_| Fault::default()).collect() }
    }
}

#[cfg(test)]
thread_local! {
    /// The calls that this thread's test has the CPU turn down.
    pub(crate) static REFUSES: std::cell::Cell<fn(&crate::ir::plan::Call) -> bool> = const { std::cell::Cell::new(|_| false) };
}

#[cfg(test)]
fn refusals(plan: &Plan) -> Vec<crate::ir::plan::Refusal> {
    let calls = plan.calls().filter(|call| REFUSES.get()(call));
    calls
        .map(|call| crate::ir::plan::Refusal { call: call.signature(), reason: "the test says so".to_owned() })
        .collect()
}

fn pointer<T>(address: Address) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Backend for Cpu {
    fn name(&self) -> String {
        format!("CPU with {} threads", rayon::current_num_threads())
    }

    fn target(&self) -> Target {
        rules::TARGET
    }

    fn allocator(&self) -> Box<dyn Allocator> {
        Box::<heap::Heap>::default()
    }

    fn faults(&self) -> &[Fault] {
        &self.faults
    }

    /// Replay gains a CPU nothing. The unit tests have it behave as a GPU does, to find faults without one.
    fn is_synchronous(&self) -> bool {
        !cfg!(test)
    }

    fn upload(&self, bytes: &[u8], to: Address) -> Result<()> {
        self.copy(bytes.as_ptr().expose_provenance() as Address, to, bytes.len())
    }

    fn download(&self, from: Address, into: &mut [u8]) -> Result<()> {
        self.copy(from, into.as_mut_ptr().expose_provenance() as Address, into.len())
    }

    fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the runtime passes two live, distinct blocks of at least this size.
        unsafe { ptr::copy_nonoverlapping(pointer::<u8>(from), pointer(to), bytes) };
        Ok(())
    }

    fn compile(
        &'static self,
        plan: &Arc<Plan>,
        #[cfg_attr(not(test), expect(unused_variables))] launches: Launches,
    ) -> Result<Readied> {
        #[cfg(test)]
        if let refusals @ [_, ..] = &refusals(plan)[..] {
            return Ok(Readied::Refused(refusals.to_vec()));
        }
        // An unrolled loop has the same few kernels many times.
        let mut distinct: FxHashMap<_, Arc<Program>> = FxHashMap::default();
        let programs = plan.steps.iter().map(|step| match &step.work {
            Work::Kernel(kernel, items) => {
                let extents: Vec<usize> = items.iter().map(|item| item.extent).collect();
                Some(distinct.entry((kernel, extents)).or_insert_with(|| Program::new(kernel, items).into()).clone())
            }
            Work::Call(_) => None,
        });
        Ok(Readied::Executable(Box::new(Compiled {
            plan: plan.clone(),
            programs: programs.collect(),
            faults: &self.faults,
            #[cfg(test)]
            launches: Arc::new(launches),
        })))
    }

    fn kernels_compiled(&self) -> u64 {
        0
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn pace(&self, mark: u64) -> Result<u64> {
        Ok(mark)
    }

    fn time(&self, launch: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        launch().map(|()| start.elapsed())
    }
}

#[derive(Clone)]
struct Compiled {
    plan: Arc<Plan>,
    programs: Arc<[Option<Arc<Program>>]>,
    faults: &'static [Fault],
    /// Those of a plan that a test has made for a GPU.
    #[cfg(test)]
    launches: Arc<Launches>,
}

impl Executable for Compiled {
    fn host_bytes(&self) -> usize {
        let share = |program: &Arc<Program>| (size_of::<Program>() + program.host_bytes()) / Arc::strong_count(program);
        size_of_val(&*self.programs) + self.programs.iter().flatten().map(share).sum::<usize>()
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    fn launch(&self, step: usize, bindings: &Bindings) -> Result<()> {
        #[cfg(test)]
        if let Some(launches) = self.launches.steps.get(step).filter(|launches| !launches.is_empty()) {
            let interpret = |launch: &crate::ir::loops::Launch| {
                let loops = &self.launches.kernels[launch.kernel];
                super::interpret::run(loops, launch, bindings, &self.plan.buffer_sizes, self.faults)
            };
            let failed = |reason| crate::error::Error::Backend { device: crate::device::Device::Cpu, reason };
            return launches.iter().try_for_each(interpret).map_err(failed);
        }
        match (&self.plan.steps[step].work, &self.programs[step]) {
            (Work::Kernel(_, items), Some(program)) => fused::run(program, items, bindings, self.faults),
            (Work::Kernel(..), None) => unreachable!("each kernel has a program"),
            (Work::Call(call), _) => match call.routine {
                Routine::Matmul { .. } => matmul::run(call, bindings),
                Routine::Attention(attention) => attention::forward(attention, call, bindings),
                Routine::AttentionGrad(attention) => attention::backward(attention, call, bindings),
                Routine::Flash(_) => unreachable!("no target takes it yet"),
                Routine::Convolution(convolution, part) => convolution::run(convolution, part, call, bindings),
                Routine::Scan(combiner) => rows::scan(combiner, call, bindings),
                Routine::Argsort { descending } => rows::argsort(descending, call, bindings),
                Routine::Custom(_) => unreachable!("the CPU runs a custom kernel's closure instead"),
            },
        }
        Ok(())
    }

    #[cfg(test)]
    fn capture(&self, bindings: &Bindings) -> Result<Box<dyn Captured>> {
        Ok(Box::new(replay::Shuffled { compiled: self.clone(), bindings: bindings.clone() }))
    }

    #[cfg(not(test))]
    fn capture(&self, _: &Bindings) -> Result<Box<dyn Captured>> {
        unreachable!("a synchronous device captures nothing")
    }
}
