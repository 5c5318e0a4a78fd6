//! A case's arguments, by PyTorch's names, as Rust values.

use oxyfuse::prelude::*;
use serde_json::Value;
use std::collections::HashMap;

/// The payload of a panic that is the harness's or the corpus's fault, and so never counts as a rejection.
pub struct Malformed(pub String);

impl Malformed {
    pub fn raise(message: String) -> ! {
        std::panic::panic_any(Malformed(message))
    }
}

pub struct Args<'a> {
    values: &'a Value,
    /// On the device, and tracked if the case has their gradient.
    tensors: HashMap<&'a str, Vec<Tensor>>,
    device: Device,
}

/// The elements of a list, or anything else alone.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl<'a> Args<'a> {
    pub fn new(case: &'a Value, stored: &StateDict, device: Device, strided: bool) -> Args<'a> {
        let mut tensors = HashMap::new();
        for (name, value) in case["args"].as_object().expect("the arguments are an object") {
            let prepare = |key: &str| {
                let tensor = if strided { scattered(&stored[key]) } else { stored[key].to(device) };
                if case["grads"].get(name).is_some() { tensor.with_grad() } else { tensor }
            };
            let keys = items(value).iter().filter_map(|item| item.get("tensor")?.as_str());
            tensors.insert(name.as_str(), keys.map(prepare).collect());
        }
        Args { values: &case["args"], tensors, device }
    }

    pub fn value(&self, name: &str) -> &'a Value {
        self.values.get(name).unwrap_or_else(|| Malformed::raise(format!("there is no argument `{name}`")))
    }

    fn read<T>(&self, name: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> T {
        let value = self.value(name);
        convert(value).unwrap_or_else(|| Malformed::raise(format!("the harness cannot take {value} as `{name}`")))
    }

    /// `None` for a null, as in `args.optional("dim", Args::int)`.
    pub fn optional<'s, T>(&'s self, name: &str, read: impl FnOnce(&'s Self, &str) -> T) -> Option<T> {
        (!self.value(name).is_null()).then(|| read(self, name))
    }

    pub fn is_tensor(&self, name: &str) -> bool {
        self.value(name).get("tensor").is_some()
    }

    pub fn tensor(&self, name: &str) -> &Tensor {
        self.read(name, |_| self.tensors[name].first())
    }

    pub fn tensors(&self, name: &str) -> &[Tensor] {
        self.read(name, |_| Some(&self.tensors[name][..]))
    }

    /// A tensor, or a number as the 0-d tensor that stands for it where the API takes no number of its kind.
    pub fn as_tensor(&self, name: &str, beside: &str) -> Tensor {
        let number = match self.value(name) {
            _ if self.is_tensor(name) => return self.tensor(name).clone(),
            Value::Bool(truth) => Tensor::from_data(vec![*truth], []),
            value if value.is_i64() => Tensor::scalar(self.int(name)),
            _ if self.tensor(beside).dtype() == DType::F64 => Tensor::from_data(vec![self.float(name)], []),
            _ => Tensor::scalar(self.float(name)),
        };
        number.to(self.device)
    }

    pub fn bool(&self, name: &str) -> bool {
        self.read(name, Value::as_bool)
    }

    pub fn str(&self, name: &str) -> &'a str {
        self.read(name, Value::as_str)
    }

    pub fn int(&self, name: &str) -> i64 {
        self.read(name, Value::as_i64)
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.read(name, |value| items(value).iter().map(Value::as_i64).collect())
    }

    /// A negative one is rejected, as the API's types reject it.
    pub fn size(&self, name: &str) -> usize {
        self.int(name).try_into().expect("a usize is not negative")
    }

    /// A negative one is rejected, as the API's types reject it.
    pub fn sizes(&self, name: &str) -> Vec<usize> {
        self.ints(name).into_iter().map(|size| size.try_into().expect("a usize is not negative")).collect()
    }

    pub fn float(&self, name: &str) -> f64 {
        self.read(name, float)
    }

    pub fn floats(&self, name: &str) -> Vec<f64> {
        self.read(name, |value| items(value).iter().map(float).collect())
    }

    pub fn dtype(&self, name: &str) -> DType {
        use DType::*;
        let all = [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64];
        self.read(name, |value| all.into_iter().find(|dtype| value["dtype"] == dtype.to_string()))
    }
}

/// Evaluates the body with `$operand` as the argument, in whichever Rust type it has.
macro_rules! operand {
    ($args:expr, $name:expr, |$operand:ident| $body:expr) => {
        match $args.value($name) {
            value if value.is_boolean() || $args.is_tensor($name) => {
                let $operand = $args.as_tensor($name, $name);
                $body
            }
            _ => $crate::args::number!($args, $name, |$operand| $body),
        }
    };
}

/// Evaluates the body with `$number` as the argument, an `i64` or an `f64`.
macro_rules! number {
    ($args:expr, $name:expr, |$number:ident| $body:expr) => {
        if $args.value($name).is_i64() {
            let $number = $args.int($name);
            $body
        } else {
            let $number = $args.float($name);
            $body
        }
    };
}

pub(crate) use {number, operand};

/// Calls a builder method if there is a value for it.
pub fn with<O, T>(options: O, value: Option<T>, set: impl Fn(O, T) -> O) -> O {
    value.into_iter().fold(options, set)
}

pub fn both((values, positions): (Tensor, Tensor)) -> Option<Vec<Tensor>> {
    Some(vec![values, positions])
}

fn float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.get("float")?.as_str()?.parse().ok())
}

/// The same values on the CPU, stored with the dimensions reversed, at an offset, and with gaps between them.
fn scattered(x: &Tensor) -> Tensor {
    let reversed: Vec<usize> = (0..x.ndim()).rev().collect();
    let spaced = Tensor::stack(&[Tensor::zeros_like(x), x.clone()].map(|x| x.permute(&reversed)), -1);
    macro_rules! copied {
        ($($dtype:ident $element:ty),+) => {
            match x.dtype() {
                $(DType::$dtype => Tensor::from_data(spaced.to_data::<$element>(), spaced.shape()),)+
                other => Malformed::raise(format!("the harness does not know {other}")),
            }
        };
    }
    let stored = copied!(
        Bool bool, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64
    );
    stored.narrow(-1, 1, 1).reshape(&spaced.shape()[..x.ndim()]).permute(&reversed)
}
