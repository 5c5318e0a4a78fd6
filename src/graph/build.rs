//! Recording primitives. Arguments are trusted, and no pending node that has inputs is ever empty.

use super::{Composite, Inputs, Op, Value};
use crate::{
    device::Device,
    dtype::{DType, Number, sealed::Scalar},
    ir::op::{Axes, Combiner, MapOp, Merge, Permutation},
    layout::{self, Sizes, resized},
};
use smallvec::smallvec;

impl Value {
    pub fn leaf(op: Op, shape: &[usize], dtype: DType, device: Device) -> Value {
        Value::new(op, Inputs::new(), layout::copied(shape), dtype, device)
    }

    /// A fill that is compiled into kernels: only for numbers that the library itself spells out.
    pub fn constant(number: impl Scalar, shape: &[usize], dtype: DType, device: Device) -> Value {
        Value::leaf(Op::Constant(number.to_number().to_bits(dtype)), shape, dtype, device)
    }

    /// A fill whose number may change from step to step.
    pub fn scalar(number: impl Scalar, shape: &[usize], dtype: DType, device: Device) -> Value {
        Value::leaf(Op::Scalar(number.to_number().to_bits(dtype)), shape, dtype, device)
    }

    /// A constant to combine with this value.
    pub fn literal(&self, number: impl Scalar) -> Value {
        Value::constant(number, &[], self.dtype.computed_in(), self.device)
    }

    /// Quicker than `collect`.
    #[inline]
    pub fn inputs(operands: &[&Value]) -> Inputs {
        let mut inputs = Inputs::with_capacity(operands.len());
        operands.iter().for_each(|&operand| inputs.push(operand.clone()));
        inputs
    }

    pub fn record(op: Op, inputs: Inputs, shape: Sizes, dtype: DType) -> Value {
        let device = inputs[0].device;
        if layout::is_empty(&shape) {
            return Value::constant(0, &shape, dtype, device);
        }
        Value::new(op, inputs, shape, dtype, device)
    }

    fn derive(&self, op: Op, shape: Sizes) -> Value {
        if layout::is_empty(&self.shape) {
            return Value::constant(0, &shape, self.dtype, self.device);
        }
        Value::record(op, Value::inputs(&[self]), shape, self.dtype)
    }

    /// `0..size` along `dim`, in a shape of `rank` dimensions that broadcasts along the others.
    pub fn positions(size: usize, dim: usize, rank: usize, device: Device) -> Value {
        Value::leaf(Op::Iota, &resized(&[1; layout::MAX_RANK][..rank], dim, size), DType::I64, device)
    }

    fn elementwise(op: Op, operands: &[&Value], dtype: DType) -> Value {
        let mut shape = layout::copied(&operands[0].shape);
        for operand in operands[1..].iter().filter(|operand| operand.rank() > 0 && operand.shape != operands[0].shape) {
            shape = layout::broadcast(&shape, &operand.shape).expect("the tensor layer checks that operands broadcast");
        }
        Value::record(op, Value::inputs(operands), shape, dtype)
    }

    pub fn map(op: MapOp, operands: &[&Value], dtype: DType) -> Value {
        Value::elementwise(Op::Map(op), operands, dtype)
    }

    /// The result has the first operand's dtype.
    pub fn composite_map(composite: &'static Composite, operands: &[&Value]) -> Value {
        Value::elementwise(Op::Composite(composite), operands, operands[0].dtype)
    }

    pub fn unary(&self, op: MapOp) -> Value {
        Value::map(op, &[self], self.dtype)
    }

    pub fn binary(&self, op: MapOp, other: &Value) -> Value {
        Value::map(op, &[self, other], if op.is_comparison() { DType::Bool } else { self.dtype })
    }

    pub fn select(&self, yes: &Value, no: &Value) -> Value {
        Value::map(MapOp::Select, &[self, yes, no], yes.dtype)
    }

    pub fn cast(&self, dtype: DType) -> Value {
        if dtype == self.dtype { self.clone() } else { Value::map(MapOp::Cast, &[self], dtype) }
    }

    /// Halves as `f32`.
    pub fn widened(&self) -> Value {
        self.cast(self.dtype.computed_in())
    }

    pub fn reshape(&self, shape: &[usize]) -> Value {
        if *self.shape == *shape { self.clone() } else { self.derive(Op::Reshape, layout::copied(shape)) }
    }

    pub fn expand(&self, shape: &[usize]) -> Value {
        if *self.shape == *shape { self.clone() } else { self.derive(Op::Expand, layout::copied(shape)) }
    }

    pub fn permute(&self, order: &[usize]) -> Value {
        if order.is_sorted() {
            return self.clone();
        }
        self.derive(Op::Permute(Permutation::new(order)), layout::from_fn(order.len(), |at| self.shape[order[at]]))
    }

    /// Swaps the last two dimensions.
    pub fn t(&self) -> Value {
        let mut order = layout::from_fn(self.rank(), |dim| dim);
        order.swap(self.rank() - 2, self.rank() - 1);
        self.permute(&order)
    }

    /// Elements outside the source are zero, so this also pads.
    pub fn slice(&self, dim: usize, start: i64, step: i64, len: usize) -> Value {
        if (start, step, len) == (0, 1, self.shape[dim]) {
            return self.clone();
        }
        let (least, most) = crate::ir::op::slice_starts(self.shape[dim], step, len);
        self.derive(Op::Slice { dim: dim as u8, start: start.clamp(least, most), step }, resized(&self.shape, dim, len))
    }

    /// Replaces `dim` by `[windows, len]`. Elements outside the source are zero.
    pub fn unfold(&self, dim: usize, [windows, len]: [usize; 2], step: i64, dilation: i64) -> Value {
        let mut shape = resized(&self.shape, dim, windows);
        shape.insert(dim + 1, len);
        self.derive(Op::Unfold { dim: dim as u8, step, dilation }, shape)
    }

    pub fn contiguous(&self) -> Value {
        self.derive(Op::Contiguous, self.shape.clone())
    }

    /// Halves are accumulated in `f32` and rounded once.
    pub fn reduce(&self, combiner: Combiner, axes: Axes) -> Value {
        let shape: Sizes = (0..self.rank()).map(|dim| if axes.contains(dim) { 1 } else { self.shape[dim] }).collect();
        match axes.extent(&self.shape) {
            0 => Value::constant(combiner.identity(self.dtype), &shape, self.dtype, self.device),
            1 => self.clone(),
            _ => self.widened().derive(Op::Reduce { combiner, axes }, shape).cast(self.dtype),
        }
    }

    /// The maximum along `axes`, or zero where it is infinite: a shift that keeps `exp` finite and makes no NaN.
    pub fn stable_shift(&self, axes: Axes) -> Value {
        let max = self.reduce(Combiner::Max, axes);
        max.unary(MapOp::Abs).binary(MapOp::Eq, &max.literal(f64::INFINITY)).select(&max.literal(0), &max)
    }

    /// For a divisor that is a sum of no weights, as that of a query which sees no key.
    pub fn one_if_zero(&self) -> Value {
        self.binary(MapOp::Eq, &self.literal(0)).select(&self.literal(1), self)
    }

    pub fn gather(&self, dim: usize, index: &Value) -> Value {
        let inputs = smallvec![self.clone(), index.clone()];
        Value::record(Op::Gather { dim: dim as u8 }, inputs, index.shape.clone(), self.dtype)
    }

    pub fn scatter(&self, dim: usize, index: &Value, source: &Value, merge: Merge) -> Value {
        if source.numel() == 0 {
            return self.clone();
        }
        // Atomic addition exists only for types of four bytes or more.
        let dtype = match self.dtype {
            dtype if merge == Merge::Replace || dtype.size() >= 4 => dtype,
            dtype if dtype.is_float() => DType::F32,
            _ => DType::I32,
        };
        let inputs = smallvec![self.cast(dtype), index.clone(), source.cast(dtype)];
        Value::record(Op::Scatter { dim: dim as u8, merge }, inputs, self.shape.clone(), dtype).cast(self.dtype)
    }

    /// This value with the box that begins at `starts` replaced by `source`.
    pub fn assign(&self, starts: &[usize], source: &Value) -> Value {
        if source.shape == self.shape {
            return source.clone();
        }
        if source.numel() == 0 {
            return self.clone();
        }
        let mut inputs: Inputs = smallvec![self.clone(), source.clone()];
        let partial = (0..self.rank()).filter(|&dim| source.shape[dim] < self.shape[dim]);
        partial.for_each(|dim| inputs.push(Value::scalar(starts[dim], &[], DType::I64, self.device)));
        Value::record(Op::Assign, inputs, self.shape.clone(), self.dtype)
    }

    pub fn concat(parts: &[Value], dim: usize) -> Value {
        let shape = resized(&parts[0].shape, dim, parts.iter().map(|part| part.shape[dim]).sum());
        let inputs: Inputs = parts.iter().filter(|part| part.shape[dim] > 0).cloned().collect();
        match &*inputs {
            [] => parts[0].clone(),
            [only] => only.clone(),
            _ => Value::record(Op::Concat { dim: dim as u8 }, inputs, shape, parts[0].dtype),
        }
    }

    /// Both operands have the same leading dimensions. The bias has the result's dtype, and its last size or its shape.
    pub fn matmul(&self, other: &Value, bias: Option<&Value>, dtype: DType, tf32: bool) -> Value {
        let (rank, inner) = (self.rank(), self.shape[self.rank() - 1]);
        let shape = resized(&self.shape, rank - 1, other.shape[rank - 1]);
        if inner == 0 {
            return bias.map_or_else(|| Value::constant(0, &shape, dtype, self.device), |bias| bias.expand(&shape));
        }
        if rank > 3 {
            let batch = layout::numel(&shape[..rank - 2]);
            let [a, b] = [self, other].map(|x| x.reshape(&[batch, x.shape[rank - 2], x.shape[rank - 1]]));
            return a.matmul(&b, bias, dtype, tf32).reshape(&shape);
        }
        Value::record(Op::Matmul { tf32 }, [self, other].into_iter().chain(bias).cloned().collect(), shape, dtype)
    }
}

/// Arithmetic for composites and expansions. A number on the right is a constant.
macro_rules! operators {
    ($($name:ident $method:ident),+) => {$(
        operators!(@each $name $method: Value, &Value);
    )+};
    (@each $name:ident $method:ident: $($left:ty),+) => {$(
        impl std::ops::$name<&Value> for $left {
            type Output = Value;
            fn $method(self, other: &Value) -> Value {
                self.binary(MapOp::$name, other)
            }
        }
        impl std::ops::$name<Value> for $left {
            type Output = Value;
            fn $method(self, other: Value) -> Value {
                self.binary(MapOp::$name, &other)
            }
        }
        impl std::ops::$name<f64> for $left {
            type Output = Value;
            fn $method(self, other: f64) -> Value {
                self.binary(MapOp::$name, &self.literal(Number::Float(other)))
            }
        }
        impl std::ops::$name<$left> for f64 {
            type Output = Value;
            fn $method(self, other: $left) -> Value {
                Value::map(MapOp::$name, &[&other.literal(self), &other], other.dtype)
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);
