//! Casts, moves between devices, and reads.

use super::Tensor;
use crate::{
    device::Device,
    dtype::{DType, Element, Number, with_element},
    error::{Error, OrPanic, Result},
    graph::Value,
    origin::{enter, require},
    runtime::{self, Explanation},
};

impl Tensor {
    #[track_caller]
    pub(super) fn upload<T: Element>(data: &[T], shape: &[usize], device: Device) -> Tensor {
        let integers = data.iter().map_while(|element| match element.number() {
            Number::Int(integer) if T::DTYPE.is_integer() => Some(integer.min(i64::MAX.into()) as i64),
            _ => None,
        });
        let range = integers.map(|integer| (integer, integer)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        Tensor::new(runtime::upload(bytemuck::cast_slice(data), shape, T::DTYPE, range, device))
    }

    /// The same value on another device. This computes it, and waits for it. One that has failed, by a bad index or
    /// because its file could not give it, is an error there too.
    ///
    /// # Panics
    /// If the device cannot be used: see [`Device::check`].
    #[track_caller]
    pub fn to(&self, device: Device) -> Tensor {
        let (_op, home) = (enter("to"), self.device());
        if device == home {
            return self.clone();
        }
        device.check().or_panic();
        let moved = match self.value.pending_op().filter(|op| op.is_fill()) {
            Some(fill) => Ok(Tensor::new(Value::leaf(fill, self.shape(), self.dtype(), device))),
            None if home == Device::Cpu && self.dtype().is_float() && self.numel() > 0 => {
                runtime::send(&self.value, device).inspect_err(runtime::abandon_step).map(Tensor::untracked)
            }
            None if self.dtype().is_float() => self
                .try_to_bytes()
                .map(|bytes| Tensor::new(runtime::upload(&bytes, self.shape(), self.dtype(), None, device))),
            None => {
                with_element!(self.dtype(), T => self.try_to_data::<T>().map(|data| Tensor::upload(&data, self.shape(), device)))
            }
        };
        let moved = match moved {
            Err(error) if error.is_fault() || matches!(error, Error::File { .. }) => {
                Tensor::new(Value::settled(Err(error), self.value.shape.clone(), self.dtype(), device))
            }
            moved => moved.or_panic(),
        };
        moved.recorder().linear(self, move |g| g.to(home)).done()
    }

    /// The elements in another dtype. Floats round to the nearest, and toward zero if the target is an integer.
    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> Tensor {
        if dtype == self.dtype() {
            return self.clone();
        }
        let _op = enter("to_dtype");
        let cast = match self.value.pending_op() {
            // Zeros stay a fill, which `to` need not copy.
            Some(zeros @ crate::graph::Op::Constant(0)) => Value::leaf(zeros, self.shape(), dtype, self.device()),
            _ => self.value.cast(dtype),
        };
        Tensor::record(cast).through(self).done()
    }

    /// `to_dtype`, which clones no handle if there is nothing to do.
    #[track_caller]
    pub(super) fn into_dtype(self, dtype: DType) -> Tensor {
        if dtype == self.dtype() { self } else { self.to_dtype(dtype) }
    }

    /// Halves as `f32`, for a composition that must round only once.
    #[track_caller]
    pub(crate) fn widened(&self) -> Tensor {
        self.to_dtype(self.dtype().computed_in())
    }

    /// The only element. Like all reads, this waits for the value.
    #[track_caller]
    pub fn item(&self) -> f64 {
        let _op = enter("item");
        require!(self.numel() == 1, "{:?} is not one element. Reduce it first, or use `to_vec`", self.shape());
        use crate::dtype::sealed::Element;
        with_element!(self.dtype(), T => self.to_data::<T>()[0].number().to_f64())
    }

    /// The elements in row-major order, as `f32`.
    #[track_caller]
    pub fn to_vec(&self) -> Vec<f32> {
        self.to_data()
    }

    /// The elements in row-major order, converted as [`to_dtype`](Tensor::to_dtype) would.
    #[track_caller]
    pub fn to_data<T: Element>(&self) -> Vec<T> {
        self.try_to_data().or_panic()
    }

    /// Gives what the other reads panic with: no memory, an index out of range, an integer division by zero, a device that failed.
    #[track_caller]
    pub fn try_to_data<T: Element>(&self) -> Result<Vec<T>> {
        let _op = enter("to_data");
        if T::DTYPE == DType::F64 && self.dtype() != DType::F64 && !self.device().has_f64() {
            let on_cpu = with_element!(self.dtype(), Own => Tensor::upload(&self.try_to_data::<Own>()?, self.shape(), Device::Cpu));
            return on_cpu.try_to_data();
        }
        read(&self.value.cast(T::DTYPE)).map(T::from_raw)
    }

    /// The elements as they lie in a row-major tensor of this dtype.
    #[track_caller]
    pub(crate) fn try_to_bytes(&self) -> Result<Vec<u8>> {
        let _op = enter("to_data");
        read(&self.value)
    }
}

fn read<T: bytemuck::Pod>(value: &Value) -> Result<Vec<T>> {
    let raw = bytemuck::try_zeroed_vec(value.bytes() / size_of::<T>());
    let mut raw = raw.map_err(|()| runtime::out_of_host_memory(value.bytes()))?;
    runtime::read(value, bytemuck::cast_slice_mut(&mut raw)).inspect_err(runtime::abandon_step)?;
    Ok(raw)
}

fn values(tensors: &[&Tensor]) -> Vec<Value> {
    tensors.iter().map(|tensor| tensor.value.clone()).collect()
}

/// Starts computing these, without waiting. It is never needed for a right result.
///
/// # Panics
/// If there is no memory for them.
#[track_caller]
pub fn realize(tensors: &[&Tensor]) {
    runtime::realize(&values(tensors)).inspect_err(runtime::abandon_step).or_panic();
}

/// The kernels that computing these now would run, with the ops and source lines in each. Nothing is run.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let x = Tensor::from_vec(vec![1.0; 4096], [64, 64]);
/// let plan = explain(&[&(x.tanh() * 2.0).softmax(-1)]);
/// println!("{plan}");
/// # if std::env::var_os("OXYFUSE_EAGER").is_none() {
/// assert_eq!(plan.launches(), 1);
/// # }
/// ```
#[track_caller]
pub fn explain(tensors: &[&Tensor]) -> Explanation {
    Explanation::of(&values(tensors)).or_panic()
}
