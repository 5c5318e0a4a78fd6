//! Constructors. All build on the CPU, apart from the `_like` ones.

use super::{Shape, Tensor, arguments::checked};
use crate::{
    device::Device,
    dtype::{DType, Element, Number, Scalar, sealed, with_element},
    graph::Value,
    ir::op::MapOp,
    layout,
    origin::{enter, fail, require},
    runtime,
};

impl Tensor {
    /// `0..count` in `i64`, made on the device.
    #[track_caller]
    pub(crate) fn positions(count: usize, device: Device) -> Tensor {
        Tensor::new(Value::positions(count, 0, 1, device))
    }

    #[track_caller]
    pub(super) fn constant(number: impl Scalar, shape: &[usize], dtype: DType, device: Device) -> Tensor {
        Tensor::new(Value::constant(number, &checked(shape), dtype, device))
    }

    /// In `f32`.
    #[track_caller]
    pub fn zeros(shape: impl Shape) -> Tensor {
        let _op = enter("zeros");
        Tensor::constant(0, shape.sizes(), DType::F32, Device::Cpu)
    }

    /// In `f32`.
    #[track_caller]
    pub fn ones(shape: impl Shape) -> Tensor {
        let _op = enter("ones");
        Tensor::constant(1, shape.sizes(), DType::F32, Device::Cpu)
    }

    /// In `f32`, or `i64` for an integer.
    #[track_caller]
    pub fn full(shape: impl Shape, value: impl Scalar) -> Tensor {
        let _op = enter("full");
        Tensor::new(Value::scalar(value, &checked(shape.sizes()), value.to_number().default_dtype(), Device::Cpu))
    }

    /// A 0-d tensor in `f32`, or `i64` for an integer.
    #[track_caller]
    pub fn scalar(value: impl Scalar) -> Tensor {
        Tensor::full([], value)
    }

    /// With the shape, dtype and device of `other`.
    #[track_caller]
    pub fn zeros_like(other: &Tensor) -> Tensor {
        let _op = enter("zeros_like");
        Tensor::constant(0, other.shape(), other.dtype(), other.device())
    }

    /// With the shape, dtype and device of `other`.
    #[track_caller]
    pub fn ones_like(other: &Tensor) -> Tensor {
        let _op = enter("ones_like");
        Tensor::constant(1, other.shape(), other.dtype(), other.device())
    }

    /// `start`, `start + step` and so on, up to but without `end`. In `i64` if all three are integers, else `f32`.
    #[track_caller]
    pub fn arange(start: impl Scalar, end: impl Scalar, step: impl Scalar) -> Tensor {
        let _op = enter("arange");
        let [start, end, step] = [start.to_number(), end.to_number(), step.to_number()];
        let steps = (end.to_f64() - start.to_f64()) / step.to_f64();
        require!(steps.is_finite() && steps >= 0.0, "a step of {step} does not lead from {start} to {end}");
        let (len, dtype, wide) = match [start, end, step] {
            [Number::Int(start), Number::Int(end), Number::Int(step)] => {
                (end.abs_diff(start).div_ceil(step.unsigned_abs()) as usize, DType::I64, DType::I64)
            }
            _ => (steps.ceil() as usize, DType::F32, DType::F64),
        };
        let number = |number| Value::scalar(number, &[], wide, Device::Cpu);
        let positions = Value::positions(checked(&[len])[0], 0, 1, Device::Cpu);
        Tensor::new((positions.cast(wide) * number(step) + number(start)).cast(dtype))
    }

    /// `n` evenly spaced points in `f32`, both ends included. One point is `start`.
    #[track_caller]
    pub fn linspace(start: impl Scalar, end: impl Scalar, n: usize) -> Tensor {
        let _op = enter("linspace");
        let number = |number: f64| Value::scalar(number, &[], DType::F64, Device::Cpu);
        let positions = Value::positions(checked(&[n])[0], 0, 1, Device::Cpu).cast(DType::F64);
        let share = positions / number(n.max(2) as f64 - 1.0);
        let points = (1.0 - &share) * number(start.to_number().to_f64()) + share * number(end.to_number().to_f64());
        Tensor::new(points.cast(DType::F32))
    }

    /// [`from_data`](Tensor::from_data) of a copy of the slice.
    #[track_caller]
    pub fn from_slice<T: Element>(data: &[T], shape: impl Shape) -> Tensor {
        let _op = enter("from_slice");
        Tensor::from_data(data.to_vec(), shape)
    }

    /// The `n × n` identity in `f32`.
    #[track_caller]
    pub fn eye(n: usize) -> Tensor {
        let _op = enter("eye");
        let [row, column] = [0, 1].map(|dim| Value::positions(checked(&[n, n])[dim], dim, 2, Device::Cpu));
        Tensor::new(row.binary(MapOp::Eq, &column).cast(DType::F32))
    }

    /// `[indices.len(), classes]` in `f32`, with a one in each row.
    #[track_caller]
    pub fn one_hot(indices: &[usize], classes: usize) -> Tensor {
        let _op = enter("one_hot");
        if let Some(index) = indices.iter().find(|&&index| index >= classes) {
            fail!("index {index} is out of range for {classes} classes");
        }
        checked(&[indices.len(), classes]);
        let indices = Tensor::from_data(indices.iter().map(|&index| index as i64).collect(), [indices.len(), 1]);
        Tensor::new(indices.value.binary(MapOp::Eq, &Value::positions(classes, 1, 2, Device::Cpu)).cast(DType::F32))
    }

    /// From row-major `f32` elements.
    #[track_caller]
    pub fn from_vec(data: Vec<f32>, shape: impl Shape) -> Tensor {
        let _op = enter("from_vec");
        Tensor::from_data(data, shape)
    }

    /// From row-major elements of any dtype.
    #[track_caller]
    pub fn from_data<T: Element>(data: Vec<T>, shape: impl Shape) -> Tensor {
        let _op = enter("from_data");
        let shape = checked(shape.sizes());
        let needed = layout::numel(&shape);
        require!(data.len() == needed, "{shape:?} has {needed} elements, but {} were given", data.len());
        Tensor::upload(&data, &shape, Device::Cpu)
    }

    /// From row-major bytes that fill the shape. They need not be aligned.
    #[track_caller]
    pub(crate) fn from_bytes(bytes: &[u8], shape: &[usize], dtype: DType) -> Tensor {
        if dtype.is_float() {
            return Tensor::new(runtime::upload(bytes, shape, dtype, None, Device::Cpu));
        }
        with_element!(dtype, T => {
            let elements = <T as sealed::Element>::from_raw(bytemuck::pod_collect_to_vec(bytes));
            Tensor::upload(&elements, shape, Device::Cpu)
        })
    }
}
