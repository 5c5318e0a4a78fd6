//! The CPU: fused kernels and routines, each over tiles that fit the cache.

mod convolution;
mod depthwise;
mod element;
mod flash;
mod fused;
mod heap;
#[cfg(test)]
pub(crate) mod hooks;
mod math;
mod matmul;
mod matrix;
#[cfg(feature = "linalg")]
mod numerics;
mod packed;
mod panels;
mod parallel;
mod prefetch;
mod product;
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
mod transpose;
mod winograd;

use super::{Backend, Bindings, Captured, Executable, FAULT_ENTRIES, Fault, Readied};
use crate::{
    error::Result,
    ir::{
        launch::Launches,
        op::Routine,
        plan::{Plan, Work},
    },
    memory::{Address, Allocator},
    target::Target,
};
use flash::Scorers;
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

    fn show(&self, from: Address, bytes: usize, look: &mut dyn FnMut(&[u8])) {
        // SAFETY: the runtime passes a live block of at least this size, whose value it holds.
        look(unsafe { std::slice::from_raw_parts(pointer::<u8>(from), bytes) });
    }

    fn download(&self, from: Address, into: &mut [u8]) -> Result<()> {
        self.copy(from, into.as_mut_ptr().expose_provenance() as Address, into.len())
    }

    fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the runtime passes two live, distinct blocks of at least this size.
        unsafe { ptr::copy_nonoverlapping(pointer::<u8>(from), pointer(to), bytes) };
        Ok(())
    }

    fn clear(&self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: the runtime passes a live block of at least this size.
        unsafe { pointer::<u8>(at).write_bytes(0, bytes) };
        Ok(())
    }

    fn compile(
        &'static self,
        plan: &Arc<Plan>,
        #[cfg_attr(not(test), expect(unused_variables))] launches: Launches,
    ) -> Result<Readied> {
        let compiled = Compiled::new(plan, &self.faults);
        #[cfg(test)]
        return Ok(hooks::ready(compiled, launches));
        #[cfg(not(test))]
        Ok(Readied::Executable(Box::new(compiled)))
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

struct Compiled {
    plan: Arc<Plan>,
    /// By step.
    code: Vec<Code>,
    faults: &'static [Fault],
}

enum Code {
    Kernel(Arc<Program>),
    Flash(Box<Scorers>),
    /// The routine needs none.
    None,
}

impl Compiled {
    fn new(plan: &Arc<Plan>, faults: &'static [Fault]) -> Compiled {
        // An unrolled loop has the same few kernels many times.
        let mut distinct: FxHashMap<_, Arc<Program>> = FxHashMap::default();
        let code = plan.steps.iter().map(|step| match &step.work {
            Work::Kernel(kernel, items) => {
                let extents: Vec<usize> = items.iter().map(|item| item.extent).collect();
                let program = distinct.entry((kernel, extents)).or_insert_with(|| Program::new(kernel, items).into());
                Code::Kernel(program.clone())
            }
            Work::Call(call) if matches!(call.routine, Routine::Flash(_)) => Code::Flash(Scorers::new(call).into()),
            Work::Call(_) => Code::None,
        });
        Compiled { plan: plan.clone(), code: code.collect(), faults }
    }
}

impl Executable for Compiled {
    fn host_bytes(&self) -> usize {
        let bytes = |code: &Code| match code {
            Code::Kernel(program) => (size_of::<Program>() + program.host_bytes()) / Arc::strong_count(program),
            Code::Flash(scorers) => scorers.host_bytes(),
            Code::None => 0,
        };
        size_of_val(&*self.code) + self.code.iter().map(bytes).sum::<usize>()
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    fn launch(&self, step: usize, bindings: &Bindings) -> Result<()> {
        match (&self.plan.steps[step].work, &self.code[step]) {
            (Work::Kernel(_, items), Code::Kernel(program)) => fused::run(program, items, bindings, self.faults),
            (Work::Kernel(..), _) => unreachable!("each kernel has a program"),
            (Work::Call(call), code) => match (call.routine, code) {
                (Routine::Matmul { .. }, _) => matmul::run(call, bindings),
                (Routine::Attention(_) | Routine::AttentionGrad(_), _) => unreachable!("the CPU has no library"),
                (Routine::Flash(flash), Code::Flash(scorers)) => {
                    flash::run(flash, call, scorers, bindings, self.faults)
                }
                (Routine::Flash(_), _) => unreachable!("each has its scorers"),
                (Routine::GroupedMatmul(grouping), _) => matmul::run_grouped(grouping, call, bindings),
                (Routine::PackedMatmul { packing, is_backward }, _) => {
                    packed::run(packing, is_backward, call, bindings)
                }
                (Routine::Convolution(convolution, part), _) if depthwise::takes(convolution, part, call) => {
                    depthwise::run(convolution, part, call, bindings)
                }
                (Routine::Convolution(convolution, part), _) => convolution::run(convolution, part, call, bindings),
                (Routine::Scan(combiner), _) => rows::scan(combiner, call, bindings),
                (Routine::Argsort { descending }, _) => rows::argsort(descending, call, bindings),
                (Routine::Select { rank }, _) => rows::select(rank, call, bindings),
                #[cfg(feature = "linalg")]
                (Routine::Solver(solver), _) => numerics::solve(solver, call, bindings),
                #[cfg(feature = "linalg")]
                (Routine::Fourier(fourier), _) => numerics::transform(fourier, call, bindings),
                #[cfg(not(feature = "linalg"))]
                (Routine::Solver(_) | Routine::Fourier(_), _) => unreachable!("none is planned without the feature"),
                (Routine::Generated(_) | Routine::KeptBits | Routine::ScaledMatmul(_) | Routine::Transpose, _) => {
                    unreachable!("only a GPU has it")
                }
                (Routine::Custom(_), _) => unreachable!("the CPU runs a custom kernel's closure instead"),
            },
        }
        Ok(())
    }

    fn capture(&self, _: &Bindings) -> Result<Box<dyn Captured>> {
        unreachable!("a synchronous device captures nothing")
    }
}
