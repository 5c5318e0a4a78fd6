//! What flows between nodes. Small values that do not depend on the inputs' elements, such as shapes, stay on the host.

use super::begun::{Begun, Pattern};
use crate::{
    Buffer, DType, Device, Element, Tensor,
    dtype::{Number, sealed::Element as _, with_element},
    graph::{Op, Value},
    layout::{self, Sizes},
    origin::fail,
    tensor::arguments::checked,
};
use parking_lot::Mutex;
use std::{borrow::Cow, rc::Rc, sync::Arc};

/// The most elements that a value on the host has.
pub(super) const MOST_ON_HOST: usize = 64;

#[derive(Clone)]
pub(super) enum Datum {
    Host(Arc<Host>),
    Tensor(Tensor),
    /// State that a node may update.
    Buffer(Buffer),
    Begun(Rc<Begun>),
    Sequence(Rc<Vec<Tensor>>),
}

/// Where a model runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    pub device: Device,
    /// What stands for the file's floats, if the model has been cast.
    pub float: Option<DType>,
}

impl Place {
    pub const HOST: Place = Place { device: Device::Cpu, float: None };

    pub fn dtype(self, in_file: DType) -> DType {
        self.float.filter(|_| in_file.is_float()).unwrap_or(in_file)
    }

    /// A finite number stays finite in a model that was cast: a mask's `f32::MIN` is often multiplied by zero.
    fn number(self, number: Number) -> Number {
        let most = match self.float {
            Some(DType::F16) => half::f16::MAX.to_f64(),
            Some(DType::BF16) => half::bf16::MAX.to_f64(),
            _ => return number,
        };
        match number {
            Number::Float(x) if x.is_finite() => Number::Float(x.clamp(-most, most)),
            _ => number,
        }
    }

    pub fn full(self, shape: &[usize], number: Number, in_file: DType) -> Tensor {
        let dtype = self.dtype(in_file);
        let bits = self.number(number).to_bits(dtype);
        Tensor::new(Value::leaf(Op::Scalar(bits), &checked(shape), dtype, self.device))
    }
}

pub(super) struct Host {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub numbers: Vec<Number>,
    /// So that a constant is uploaded once.
    uploaded: Mutex<Option<(Place, Tensor)>>,
}

impl Host {
    /// The numbers are rounded or wrapped to the dtype.
    pub fn new(dtype: DType, shape: &[usize], numbers: impl IntoIterator<Item = Number>) -> Arc<Host> {
        let fit = |number: Number| Number::from_bits(number.to_bits(dtype), dtype);
        let numbers = numbers.into_iter().map(fit).collect();
        Arc::new(Host { dtype, shape: shape.to_vec(), numbers, uploaded: Mutex::new(None) })
    }

    pub fn integers(shape: &[usize], integers: impl IntoIterator<Item = i64>) -> Arc<Host> {
        Host::new(DType::I64, shape, integers.into_iter().map(|integer| Number::Int(integer.into())))
    }

    pub fn cast(&self, dtype: DType, place: Place) -> Arc<Host> {
        Host::new(dtype, &self.shape, self.numbers.iter().map(|&number| place.number(number)))
    }

    /// Floats count only if they are one object, since zeros of two signs are equal.
    pub fn is_same(self: &Arc<Host>, other: &Arc<Host>) -> bool {
        let is_equal = || (self.dtype, &self.shape, &self.numbers) == (other.dtype, &other.shape, &other.numbers);
        Arc::ptr_eq(self, other) || (!self.dtype.is_float() && is_equal())
    }

    /// This waits for the tensor.
    pub fn read(tensor: &Tensor) -> Arc<Host> {
        let numbers: Vec<Number> =
            with_element!(tensor.dtype(), T => read::<T>(tensor).into_iter().map(T::number).collect());
        Host::new(tensor.dtype(), tensor.shape(), numbers)
    }

    fn tensor(&self, place: Place) -> Tensor {
        if let [number] = self.numbers[..] {
            return place.full(&self.shape, number, self.dtype);
        }
        if let Some((_, tensor)) = self.uploaded.lock().as_ref().filter(|(known, _)| *known == place) {
            return tensor.clone();
        }
        let (dtype, wide) = (place.dtype(self.dtype), place.dtype(self.dtype).computed_in());
        let bytes = |&number: &Number| place.number(number).to_bits(wide).to_le_bytes().into_iter().take(wide.size());
        let bytes: Vec<u8> = self.numbers.iter().flat_map(bytes).collect();
        let tensor = Tensor::from_bytes(&bytes, &self.shape, wide).to(place.device);
        let tensor = tensor.to_dtype(dtype);
        *self.uploaded.lock() = Some((place, tensor.clone()));
        tensor
    }
}

/// The elements, for an op that needs them on the host.
pub(super) fn read<T: Element>(tensor: &Tensor) -> Vec<T> {
    tensor.try_to_data().unwrap_or_else(|error| fail!("{error}"))
}

pub(super) fn integer(number: Number) -> i64 {
    match number {
        Number::Int(integer) => integer.min(i64::MAX.into()) as i64,
        Number::Float(float) => float as i64,
    }
}

impl Datum {
    pub fn tensor(&self, place: Place) -> Tensor {
        match self {
            Datum::Host(host) => host.tensor(place),
            Datum::Tensor(tensor) => tensor.clone(),
            Datum::Begun(begun) => begun.tensor(),
            Datum::Buffer(buffer) => buffer.tensor(),
            Datum::Sequence(_) => fail!("a sequence stands where a tensor must"),
        }
    }

    pub fn host(&self) -> Option<&Arc<Host>> {
        if let Datum::Host(host) = self { Some(host) } else { None }
    }

    pub fn pattern(&self) -> Option<&Pattern> {
        self.begun().map(|begun| &begun.pattern)
    }

    pub fn begun(&self) -> Option<&Rc<Begun>> {
        if let Datum::Begun(begun) = self { Some(begun) } else { None }
    }

    pub fn shape(&self) -> Sizes {
        match self {
            Datum::Host(host) => layout::copied(&host.shape),
            Datum::Begun(begun) => layout::copied(&begun.shape),
            Datum::Tensor(tensor) => layout::copied(tensor.shape()),
            _ => layout::copied(self.tensor(Place::HOST).shape()),
        }
    }

    /// A value that is not on the host is computed and waited for.
    pub fn numbers(&self) -> Cow<'_, [Number]> {
        const MOST: usize = 1 << 20;
        let read = || match self.tensor(Place::HOST) {
            tensor if tensor.numel() > MOST => fail!("{:?} is too many sizes or settings", tensor.shape()),
            tensor => Host::read(&tensor),
        };
        self.host().map_or_else(|| read().numbers.clone().into(), |host| host.numbers[..].into())
    }

    /// The only element.
    pub fn number(&self) -> Number {
        match self.numbers()[..] {
            [number] => number,
            _ => fail!("{:?} stands where one number must", self.shape()),
        }
    }
}
