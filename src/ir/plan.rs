//! The plan: steps, the buffers that they work on, and what each must wait for.

use super::{kernel::Kernel, op::Routine};
use crate::{
    dtype::DType,
    layout::{Sizes, Strides},
    origin::Origin,
};
use std::{fmt, sync::Arc};

pub(crate) struct Plan {
    /// In an order in which they can run.
    pub steps: Vec<Step>,
    /// By buffer: where it is.
    pub allocations: Vec<Allocation>,
    /// By buffer: its bytes.
    pub buffer_sizes: Vec<usize>,
    pub outputs: Vec<Output>,
    pub arena_bytes: usize,
    pub signal: Option<Signal>,
    /// Its program's sizes are known to vary.
    pub is_dynamic: bool,
    pub unrolled: Unrolled,
    /// The calls that it decomposes because a library turned them down.
    pub refusals: Vec<Refusal>,
    /// In order.
    pub joins: Vec<Join>,
}

/// A library's matmul whose next step could be its epilogue. Its operands stay in memory until that step has run.
#[derive(Clone, Copy)]
pub(crate) struct Join {
    pub step: usize,
    /// The one by which the next step reads the product.
    pub argument: usize,
    /// Something after those two needs the product.
    pub keeps_result: bool,
}

/// The counts that a plan's kernels spell out, a bit for each.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unrolled {
    /// Of the terms of a reduction.
    pub terms: u64,
    /// Of the parts of a concatenation that is a choice among them.
    pub parts: u8,
}

/// A single `f32`, such as a loss, that is ready in the first half of a chain of steps.
#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub node: usize,
    pub step: usize,
    pub slice: Slice,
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
    /// One launch, which runs the kernel once for each item.
    Kernel(Arc<Kernel>, Vec<Item>),
    Call(Box<Call>),
}

#[derive(Clone)]
pub(crate) struct Item {
    /// The number of elements in a flat domain, or of rows.
    pub extent: usize,
    pub arguments: Vec<Slice>,
}

/// Work that a library or a hand-written kernel does.
pub(crate) struct Call {
    pub routine: Routine,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// Only a routine that the compiler schedules, or that the CPU runs, has one.
    pub region: Option<Region>,
}

/// Maps that run inside a call, on values that never reach memory. The routine says what those are.
pub(crate) struct Region {
    /// With no reduction. Attention's is of rows and columns.
    ///
    /// A product's is its epilogue, which is flat and stores all that the call writes, so the call has no outputs. It
    /// loads the result's element from its first argument, and its positions go through the result's memory.
    pub kernel: Kernel,
    /// Its extent.
    pub rows: usize,
    /// Of what the call gives it.
    pub shape: Sizes,
    /// `None` for what the call gives the region, or takes from it, at each row-major position.
    pub arguments: Vec<Option<Slice>>,
}

/// What tells one call from another, wherever its operands are.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Signature {
    pub routine: Routine,
    pub operands: Vec<(DType, Sizes)>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub call: Signature,
    /// In the library's words.
    pub reason: String,
}

#[derive(Clone)]
pub(crate) struct Operand {
    pub slice: Slice,
    pub shape: Sizes,
    pub strides: Strides,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slice {
    pub buffer: usize,
    /// In bytes.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allocation {
    Input(usize),
    /// One of the 8-byte scalar arguments.
    Scalar(usize),
    /// An output that has no donor.
    Output(usize),
    /// A byte offset into the memory that temporaries share.
    Arena(usize),
    /// A temporary in the memory of an output that is written only after it has died. In the slab it may pass the end.
    Borrowed {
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
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.steps.iter().filter_map(|step| step.work.call())
    }

    /// A solver may wait for the device, which a captured graph cannot.
    pub fn may_be_captured(&self) -> bool {
        !self.calls().any(|call| matches!(call.routine, Routine::Solver(_)))
    }

    /// Whether each step waits for the one before.
    pub fn is_chain(&self) -> bool {
        self.steps.iter().enumerate().skip(1).all(|(id, step)| step.after == [id - 1])
    }
}

impl Work {
    pub fn call(&self) -> Option<&Call> {
        if let Work::Call(call) = self { Some(call) } else { None }
    }

    /// Every slice that is touched, and whether it is written.
    pub fn accesses(&self) -> Vec<(Slice, bool)> {
        match self {
            Work::Kernel(kernel, items) => {
                let slices = items.iter().flat_map(|item| item.arguments.iter().enumerate());
                slices.map(|(argument, &slice)| (slice, kernel.writes(argument))).collect()
            }
            Work::Call(call) => {
                let reads = call.inputs.iter().map(|operand| (operand.slice, false));
                let writes = call.outputs.iter().map(|operand| (operand.slice, true));
                let of_region = call.region.iter().flat_map(|Region { kernel, arguments, .. }| {
                    arguments.iter().enumerate().filter_map(|(at, &slice)| Some((slice?, kernel.writes(at))))
                });
                reads.chain(writes).chain(of_region).collect()
            }
        }
    }
}

impl Call {
    /// Of its first result.
    pub fn shape(&self) -> &[usize] {
        let of_epilogue = || self.region.as_ref().map(|region| &region.shape);
        self.outputs.first().map(|output| &output.shape).or_else(of_epilogue).expect("a call writes something")
    }

    /// The matrix that a matmul adds to, if its result may be written over that.
    pub fn addend(&self) -> Option<Slice> {
        let addend = self.inputs.get(2).filter(|_| matches!(self.routine, Routine::Matmul { .. }))?;
        (addend.shape == self.outputs[0].shape).then_some(addend.slice)
    }

    pub fn signature(&self) -> Signature {
        let operands = self.inputs.iter().map(|operand| (operand.dtype, operand.shape.clone()));
        Signature { routine: self.routine, operands: operands.collect() }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((dtype, a), (_, b)) = (&self.operands[0], self.operands.get(1).unwrap_or(&self.operands[0]));
        match self.routine {
            Routine::Generated(of) => Signature { routine: of.routine(), operands: self.operands.clone() }.fmt(f),
            Routine::Matmul { .. } => write!(f, "matmul {dtype}{a:?} × {b:?}"),
            Routine::ScaledMatmul(_) => write!(f, "matmul f8{a:?} × {b:?}"),
            Routine::Transpose => write!(f, "transpose {a:?}"),
            Routine::GroupedMatmul(_) => write!(f, "grouped matmul {dtype}{a:?} × {b:?}"),
            Routine::PackedMatmul { packing, .. } => write!(f, "quantised matmul {dtype}{a:?} × {packing}"),
            Routine::Attention(_) => write!(f, "attention {dtype}{a:?}"),
            Routine::AttentionGrad(_) => write!(f, "attention gradient {dtype}{a:?}"),
            Routine::Flash(flash) if flash.is_gradient => write!(f, "flash attention gradient {dtype}{a:?}"),
            Routine::Flash(_) => write!(f, "flash attention {dtype}{a:?}"),
            Routine::Convolution(_, part) => write!(f, "convolution {part:?} {dtype}{a:?}, {b:?}"),
            Routine::KeptBits => f.write_str("dropout mask"),
            Routine::Custom(_) => write!(f, "custom {dtype}{a:?}"),
            Routine::Scan(_) => write!(f, "scan {dtype}{a:?}"),
            Routine::Argsort { .. } => write!(f, "sort {dtype}{a:?}"),
            Routine::Select { .. } => write!(f, "selection {dtype}{a:?}"),
            Routine::Solver(_) | Routine::Fourier(_) => write!(f, "{} {dtype}{a:?}", self.routine),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} was refused: {}", self.call, self.reason)
    }
}

impl Item {
    /// For each argument, whether all items pass the same slice.
    pub fn shared(items: &[Item]) -> Vec<bool> {
        let first = items[0].arguments.iter().enumerate();
        first.map(|(at, slice)| items.iter().all(|item| item.arguments[at] == *slice)).collect()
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
