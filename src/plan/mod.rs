//! From a traced graph to kernels and memory. Pure: a device is only a [`Capabilities`] value.
//!
//! The passes, in order: `keep` picks what to store, `import` turns nodes into canonical terms, `stages` picks the
//! terms that are not inlined, `group` fuses stages, `lower` writes each group's kernel, `pack` joins kernels that
//! have one body, and `place` assigns memory and finds what each step must wait for.

mod arena;
mod group;
mod import;
mod index;
mod keep;
mod kernel;
mod library;
#[cfg(feature = "cuda")]
mod locality;
mod lodge;
mod lower;
mod matmul;
mod pack;
mod place;
mod program;
mod ragged;
mod reduce;
mod stages;
mod tasks;
mod terms;

pub(crate) use index::{Atom, Index, Var};
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use kernel::Pass;
pub(crate) use kernel::{Class, Domain, Effect, Instr, Kernel, Reg, Store};
#[cfg(feature = "cuda")]
pub(crate) use locality::Locality;
pub(crate) use program::{Program, Recorded, Source};
pub(crate) use ragged::{Families, Variant};

use crate::{
    DType,
    graph::{Attention, Convolution, ConvolutionPart, Fold},
    layout::{Sizes, Strides},
    origin::Origin,
};
use rustc_hash::FxHashSet;

/// All that the planner knows of a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// Off, each primitive is a kernel of its own.
    pub fuse: bool,
    /// `None` on a CPU, whose results must not depend on its number of cores.
    pub multiprocessors: Option<usize>,
    /// The longest row that stays in registers between its reductions.
    pub resident_row: usize,
    /// What a GPU's cache keeps of one step for the next, if its kernels can make use of that.
    pub cache_bytes: usize,
    /// The most tensors that one kernel can read and write: at least five.
    pub kernel_tensors: usize,
    /// A longer block is several buffers of this length, and nothing may lie across two.
    pub buffer_bytes: usize,
    pub f64: bool,
    /// It has tensor cores.
    pub half_matmul: bool,
    pub matmul_bias: bool,
    pub attention: bool,
    /// The fused attention gradient takes a number of keys that is no multiple of 128.
    pub ragged_attention_grad: bool,
    pub convolution: bool,
    /// A bit for each length at which a reduction may be unrolled, which makes a kernel for that length alone.
    pub unrolled: u64,
    /// The program's sizes are known to vary.
    pub ragged: bool,
}

impl Capabilities {
    pub const CPU: Capabilities = Capabilities {
        fuse: true,
        multiprocessors: None,
        resident_row: 16384,
        cache_bytes: usize::MAX,
        kernel_tensors: usize::MAX,
        buffer_bytes: usize::MAX,
        f64: true,
        half_matmul: false,
        matmul_bias: true,
        attention: true,
        ragged_attention_grad: true,
        convolution: true,
        unrolled: u64::MAX,
        ragged: false,
    };

    pub fn is_gpu(self) -> bool {
        self.multiprocessors.is_some()
    }

    /// What to try when a library refuses a call, in turn. The last has only the calls that are never refused.
    pub fn fallbacks(self) -> [Capabilities; 2] {
        let decomposed = Capabilities { attention: false, convolution: false, ..self };
        [decomposed, Capabilities { half_matmul: false, matmul_bias: false, ..decomposed }]
    }
}

pub(crate) struct Plan {
    /// In an order in which they can run.
    pub steps: Vec<Step>,
    /// Where each storage of a [`Place`] is.
    pub sites: Vec<Site>,
    #[cfg_attr(not(any(test, feature = "cuda", feature = "wgpu")), expect(dead_code, reason = "only GPUs ask"))]
    pub storage_bytes: Vec<usize>,
    pub outputs: Vec<Output>,
    pub arena_bytes: usize,
    pub early_output: Option<EarlyOutput>,
    /// Set if its program's sizes are known to vary.
    pub ragged: Option<Variant>,
    /// A bit for each length at which it unrolls a reduction.
    unrolled: u64,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA's kernels take hints"))]
    cache_bytes: usize,
}

/// A single `f32`, such as a loss, that is ready in the first half of a chain of steps.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA sends it ahead"))]
pub(crate) struct EarlyOutput {
    pub node: usize,
    pub step: usize,
    pub place: Place,
}

pub(crate) struct Step {
    pub work: Work,
    /// The earlier steps that must have finished. Any order that respects these gives the same result.
    pub after: Vec<usize>,
    /// The user's ops that have a part in this step.
    pub origins: Vec<Origin>,
    /// Read and written.
    pub bytes: usize,
}

pub(crate) enum Work {
    /// One launch, which runs the kernel once for each member.
    Kernel(Kernel, Vec<Member>),
    Call(Call),
}

#[derive(Clone)]
pub(crate) struct Member {
    /// The number of elements in a flat domain, of rows in a grid.
    pub extent: usize,
    pub arguments: Vec<Place>,
}

/// Work that a library or a hand-written kernel does.
pub(crate) struct Call {
    pub routine: Routine,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Routine {
    /// `(a, b, bias?) -> c`, on batches of matrices that are each row-major or column-major; `c` is row-major.
    Matmul {
        tf32: bool,
    },
    /// `(q, k, v) -> (output, stats)`
    Attention(Attention),
    /// `(q, k, v, stats, output, output's gradient) -> the gradients of (q, k, v)`
    AttentionGrad(Attention),
    /// The part's two operands to its result, all channels-last.
    Convolution(Convolution, ConvolutionPart),
    /// From a row-major matrix to another; likewise `Argsort`.
    Scan(Fold),
    Argsort {
        descending: bool,
    },
    /// A user's source, on row-major operands.
    Custom(&'static str),
}

pub(crate) struct Operand {
    pub place: Place,
    pub shape: Sizes,
    pub strides: Strides,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub storage: usize,
    /// In bytes.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    Input(usize),
    /// One of the 8-byte run-time scalars.
    Slot(usize),
    /// An output that has no donor.
    Output(usize),
    /// A byte offset into the memory that temporaries share.
    Arena(usize),
    /// A temporary in the memory of an output that is written only after it has died. In the slab it may pass the end.
    Lodged {
        output: usize,
        offset: usize,
    },
}

pub(crate) struct Output {
    /// Its place in the program.
    pub node: usize,
    pub strides: Strides,
    pub bytes: usize,
    /// The input whose storage this takes over.
    pub donor: Option<usize>,
    /// Where it starts in the one block that several outputs share, if it is among them.
    pub slab_offset: Option<usize>,
}

impl Plan {
    pub fn new(program: &Program, capabilities: Capabilities) -> Plan {
        let kept = keep::decide(program);
        let (terms, results) = import::import(program, &kept.stored, capabilities);
        let (staged, alone) = stages::choose(&terms, &results, capabilities);
        let groups = group::fuse(&terms, &staged, &alone, capabilities);
        let (tasks, storages) = tasks::build(&terms, &staged, &groups, &results, &kept.released);
        let plan = place::place(pack::pack(tasks, &storages, capabilities), &storages, &results, capabilities);
        Plan { early_output: plan.find_early_output(program), unrolled: reduce::unrolled_lengths(&terms), ..plan }
    }

    /// Whether each step waits for the one before.
    pub fn is_chain(&self) -> bool {
        self.steps.iter().enumerate().skip(1).all(|(id, step)| step.after == [id - 1])
    }

    fn find_early_output(&self, program: &Program) -> Option<EarlyOutput> {
        if !self.is_chain() {
            return None;
        }
        let mut seen = FxHashSet::default();
        let mut early = None;
        // From the end, as only a storage's last writer leaves the output in it.
        for (step, Step { work, .. }) in self.steps.iter().enumerate().rev() {
            for (place, _) in work.accesses().into_iter().filter(|access| access.1) {
                let Site::Output(output) = self.sites[place.storage] else { continue };
                let node = self.outputs[output].node;
                let is_number = program.nodes[node].dtype == DType::F32 && program.nodes[node].numel() == 1;
                if seen.insert(output) && is_number && 2 * step < self.steps.len() {
                    early = early.or(Some(EarlyOutput { node, step, place }));
                }
            }
        }
        early
    }
}

impl Work {
    /// Every place that is touched, and whether it is written.
    pub fn accesses(&self) -> Vec<(Place, bool)> {
        match self {
            Work::Kernel(kernel, members) => {
                let places = members.iter().flat_map(|member| member.arguments.iter().enumerate());
                places.map(|(argument, &place)| (place, kernel.writes(argument))).collect()
            }
            Work::Call(call) => {
                let reads = call.inputs.iter().map(|operand| (operand.place, false));
                reads.chain(call.outputs.iter().map(|operand| (operand.place, true))).collect()
            }
        }
    }
}

impl Member {
    /// For each argument, whether all members pass the same place.
    pub fn shared(members: &[Member]) -> Vec<bool> {
        let first = members[0].arguments.iter().enumerate();
        first.map(|(at, place)| members.iter().all(|member| member.arguments[at] == *place)).collect()
    }
}

impl Operand {
    /// The distance between the rows of a matrix that is row-major, or else between its columns, and which it is.
    pub fn leading_dimension(shape: &[usize], strides: &[i64]) -> Option<(i64, bool)> {
        let lines = |outer: usize, inner: usize| {
            let length = shape[inner] as i64;
            let distance = if shape[outer] == 1 { length } else { strides[outer] };
            ((length == 1 || strides[inner] == 1) && distance >= length).then_some(distance)
        };
        let (row, column) = (shape.len() - 2, shape.len() - 1);
        lines(row, column).map(|distance| (distance, true)).or(lines(column, row).map(|distance| (distance, false)))
    }
}
