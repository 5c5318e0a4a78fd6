//! What a template is given: a call without its buffers.

use super::code::{Code, Word};
use crate::{
    dtype::DType,
    ir::{
        kernel::Kernel,
        loops::{Argument, Expr, Memory, Statement},
        op::Routine,
        plan::{Allocation, Call, Item, Operand, Plan, Slice},
    },
};

/// All that a template depends on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CallTask<'a> {
    pub routine: Routine,
    pub inputs: Vec<Tensor<'a>>,
    pub outputs: Vec<Tensor<'a>>,
    /// Of its first result, which an epilogue may leave unstored.
    pub shape: &'a [usize],
    pub region: Option<&'a Kernel>,
    /// By argument of the region. `None` for what it is given, and for what the template takes from it.
    pub captures: Vec<Option<Pointer>>,
    pub is_dynamic: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tensor<'a> {
    pub shape: &'a [usize],
    pub strides: &'a [i64],
    pub pointer: Pointer,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pointer {
    pub argument: Argument,
    /// The greatest power of two, up to 16, that its address in bytes is a multiple of.
    pub alignment: usize,
    word: Word,
}

impl<'a> CallTask<'a> {
    /// The item has the call's slices.
    pub fn new(call: &'a Call, plan: &Plan) -> (CallTask<'a>, Item) {
        let mut arguments = Vec::new();
        let mut pointer = |slice: Slice, dtype: DType| {
            let is_scalar = matches!(plan.allocations[slice.buffer], Allocation::Scalar(_));
            let alignment = 1 << (slice.offset | 16).trailing_zeros();
            arguments.push(slice);
            Pointer {
                argument: Argument { dtype, is_scalar },
                alignment,
                word: Word::Argument { item: 0, argument: arguments.len() - 1 },
            }
        };
        let [inputs, outputs] = [&call.inputs, &call.outputs].map(|operands| {
            let tensor = |Operand { slice, shape, strides, dtype }: &'a Operand| Tensor {
                shape,
                strides,
                pointer: pointer(*slice, *dtype),
            };
            operands.iter().map(tensor).collect()
        });
        let captures = call.region.iter().flat_map(|region| region.arguments.iter().zip(&region.kernel.arguments));
        let captures = captures.map(|(slice, &dtype)| Some(pointer((*slice)?, dtype))).collect();
        let (routine, region) = (call.routine, call.region.as_ref().map(|region| &region.kernel));
        (
            CallTask { routine, inputs, outputs, shape: call.shape(), region, captures, is_dynamic: plan.is_dynamic },
            Item { extent: 1, arguments },
        )
    }
}

impl Tensor<'_> {
    pub fn dtype(&self) -> DType {
        self.pointer.argument.dtype
    }

    /// How far its elements are from the first, at most.
    pub fn reach(&self) -> i64 {
        self.shape.iter().zip(self.strides).map(|(&size, stride)| (size as i64 - 1) * stride.abs()).sum()
    }
}

impl Pointer {
    /// To memory that the launches of one step pass values in.
    pub fn scratch(dtype: DType, elements: usize) -> Pointer {
        let argument = Argument { dtype, is_scalar: false };
        Pointer { argument, alignment: 16, word: Word::Scratch(elements * dtype.size()) }
    }

    /// Makes it one of a kernel's arguments, so that a kernel binds only what it uses.
    pub fn bind(self, code: &mut Code) -> Memory {
        let (argument, parameter) = (code.loops.arguments.len(), Expr::from(code.words.len()));
        code.loops.arguments.push(self.argument);
        code.words.push(self.word);
        code.loops.body.push(Statement::Bind { argument, parameter });
        Memory::Argument(argument)
    }
}
