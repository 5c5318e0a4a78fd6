//! Brings an op's operands to one dtype, device and shape, by PyTorch's rules.

use super::{Operand, Tensor, arguments::Argument};
use crate::{
    dtype::{Category, DType, Number},
    graph::Value,
    layout::{self, Sizes},
    origin::fail,
};
use smallvec::SmallVec;

/// Within a category of dtypes, tensors with dimensions outrank 0-d ones, and those outrank numbers.
pub(super) fn result_type(arguments: &[Argument]) -> DType {
    let mut ranks: [Option<DType>; 3] = [None; 3];
    for argument in arguments {
        let (rank, dtype) = match argument {
            Argument::Tensor(tensor) => (usize::from(tensor.ndim() == 0), tensor.dtype()),
            Argument::Number(number) => (2, number.default_dtype()),
            Argument::Literal(_) => (2, DType::F32),
        };
        ranks[rank] = Some(ranks[rank].map_or(dtype, |earlier| earlier.promote(dtype)));
    }
    let outranking = |higher: DType, lower: DType| if lower.category() > higher.category() { lower } else { higher };
    ranks.into_iter().flatten().reduce(outranking).expect("an op has operands")
}

/// The dtype of an op that gives floats whatever it is given.
pub(super) fn floating(dtype: DType) -> DType {
    if dtype.category() == Category::Float { dtype } else { DType::F32 }
}

/// The shape that the tensors broadcast to. They must be on one device.
#[track_caller]
pub(super) fn common_shape(tensors: &[&Tensor]) -> Sizes {
    let mut shape = layout::copied(tensors[0].shape());
    for tensor in &tensors[1..] {
        tensors[0].require_same_device(tensor);
        let Some(wider) = layout::broadcast(&shape, tensor.shape()) else {
            let mut sizes = shape.iter().rev().zip(tensor.shape().iter().rev());
            let (a, b) = sizes.find(|(a, b)| a != b && **a != 1 && **b != 1).unwrap_or((&0, &0));
            fail!(
                "{shape:?} and {:?} do not broadcast: aligned from the right, the sizes {a} and {b} differ and neither is 1",
                tensor.shape()
            )
        };
        shape = wider;
    }
    shape
}

impl Tensor {
    /// Both as floats of one dtype and shape. A number goes to the other's device.
    #[track_caller]
    pub(crate) fn alike(a: impl Operand, b: impl Operand) -> [Tensor; 2] {
        let arguments = [a.argument(), b.argument()];
        let dtype = floating(result_type(&arguments));
        let host = match &arguments {
            [Argument::Tensor(tensor), _] | [_, Argument::Tensor(tensor)] => tensor.clone(),
            _ => Tensor::scalar(0),
        };
        let tensors = arguments.map(|argument| host.adopt(argument, dtype));
        let shape = common_shape(&tensors.each_ref());
        tensors.map(|tensor| tensor.broadcast(&shape))
    }

    /// The argument as a tensor of `dtype` on this tensor's device.
    #[track_caller]
    pub(super) fn adopt(&self, argument: Argument, dtype: DType) -> Tensor {
        match argument {
            Argument::Tensor(tensor) => tensor.into_dtype(dtype),
            Argument::Number(number) => Tensor::new(Value::scalar(number, &[], dtype, self.device())),
            Argument::Literal(number) => Tensor::new(Value::constant(Number::Float(number), &[], dtype, self.device())),
        }
    }

    /// The arguments, checked to broadcast, in the dtype that their op is computed in; and the dtype of its result,
    /// which `result` finds from their common one.
    #[track_caller]
    pub(super) fn computable<const N: usize>(
        &self,
        arguments: [Argument; N],
        result: fn(DType) -> DType,
    ) -> ([Tensor; N], DType) {
        let dtype = result(result_type(&arguments));
        let tensors = arguments.map(|argument| self.adopt(argument, dtype.computed_in()));
        common_shape(&tensors.each_ref());
        (tensors, dtype)
    }

    /// The arguments in their common dtype, checked to broadcast with each other and with this tensor.
    #[track_caller]
    pub(super) fn promoted<const N: usize>(&self, arguments: [Argument; N]) -> [Tensor; N] {
        self.all_as(result_type(&arguments), arguments)
    }

    /// Likewise, but not as 8-bit floats, among which a large number or an infinity might become the greatest finite one.
    #[track_caller]
    pub(super) fn comparable(&self, arguments: [Argument; 2]) -> [Tensor; 2] {
        let dtype = result_type(&arguments);
        self.all_as(if dtype.fp8().is_some() { DType::F32 } else { dtype }, arguments)
    }

    #[track_caller]
    fn all_as<const N: usize>(&self, dtype: DType, arguments: [Argument; N]) -> [Tensor; N] {
        let tensors = arguments.map(|argument| self.adopt(argument, dtype));
        common_shape(&[self].into_iter().chain(&tensors).collect::<SmallVec<[&Tensor; 4]>>());
        tensors
    }
}
