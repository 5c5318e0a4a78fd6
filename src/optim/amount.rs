//! The numbers of an update that depend on how many steps came before.
//!
//! The host knows that count, unless a [`GradScaler`](super::GradScaler) skips steps: then only the device does, and the
//! same formulas run there.

use crate::{DType, Device, Tensor, graph::Value};
use std::ops;

#[derive(Clone)]
pub(super) enum Amount {
    Known(f64),
    OnDevice(Tensor),
}

use Amount::{Known, OnDevice};

impl Amount {
    pub fn into_tensor(self, dtype: DType, device: Device) -> Tensor {
        match self {
            Known(number) => Tensor::new(Value::scalar(number, &[], dtype, device)),
            OnDevice(tensor) => tensor,
        }
    }

    fn map(&self, known: impl FnOnce(f64) -> f64, on_device: impl FnOnce(&Tensor) -> Tensor) -> Amount {
        match self {
            Known(number) => Known(known(*number)),
            OnDevice(tensor) => OnDevice(on_device(tensor)),
        }
    }

    /// `1 - betaˣ`: the share of its full weight that a running average has after this many steps.
    pub fn filled(&self, beta: f64) -> Amount {
        self.map(|x| 1.0 - beta.powf(x), |x| -(x * beta.ln()).expm1())
    }

    pub fn sqrt(&self) -> Amount {
        self.map(f64::sqrt, Tensor::sqrt)
    }

    pub fn at_least(&self, least: f64) -> Amount {
        self.map(|x| x.max(least), |x| x.maximum(least))
    }

    /// One if this is above the threshold, and otherwise zero.
    pub fn exceeds(&self, threshold: f64) -> Amount {
        self.map(|x| f64::from(x > threshold), |x| x.gt(threshold).to_dtype(x.dtype()))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $sign:tt),+) => {$(
        impl ops::$name for Amount {
            type Output = Amount;
            fn $method(self, other: Amount) -> Amount {
                match (self, other) {
                    (Known(a), Known(b)) => Known(a $sign b),
                    (Known(a), OnDevice(b)) => OnDevice(a $sign b),
                    (OnDevice(a), Known(b)) => OnDevice(a $sign b),
                    (OnDevice(a), OnDevice(b)) => OnDevice(a $sign b),
                }
            }
        }
        impl ops::$name<f64> for Amount {
            type Output = Amount;
            fn $method(self, other: f64) -> Amount {
                self $sign Known(other)
            }
        }
        impl ops::$name<Amount> for f64 {
            type Output = Amount;
            fn $method(self, other: Amount) -> Amount {
                Known(self) $sign other
            }
        }
    )+};
}

operators!(Add add +, Sub sub -, Mul mul *, Div div /);
