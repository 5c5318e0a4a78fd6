//! Functions without parameters, as layers for a [`Sequential`](super::Sequential).

use crate::{Dim, Forward, Module, Tensor, Visitor, nn::hooks::Hooks};
use std::fmt;

macro_rules! activations {
    ($($layer:ident $op:ident),+) => {$(
        #[doc = concat!("[`Tensor::", stringify!($op), "`] as a layer.")]
        #[derive(Debug, Default, Module)]
        pub struct $layer;

        impl $layer {
            #[doc = concat!("The same as writing `", stringify!($layer), "`.")]
            pub fn new() -> $layer {
                $layer
            }
        }

        impl Forward for $layer {
            fn forward(&self, x: &Tensor) -> Tensor {
                Hooks::of(self.hook_key()).apply(x.$op())
            }
        }
    )+};
}

activations!(Relu relu, Gelu gelu, GeluTanh gelu_tanh, Silu silu, Sigmoid sigmoid, Tanh tanh, Mish mish);
activations!(Softplus softplus, LogSigmoid logsigmoid, Hardsigmoid hardsigmoid, Hardswish hardswish, Identity clone);
activations!(Crelu crelu, Screlu screlu, SqrRelu sqr_relu);

macro_rules! activations_with_arguments {
    ($($layer:ident $op:ident($($argument:ident: $given:ty => $kept:ty = $value:expr),+);)+) => {$(
        #[doc = concat!("[`Tensor::", stringify!($op), "`] as a layer.")]
        #[derive(Debug, Module)]
        pub struct $layer {
            $($argument: $kept,)+
        }

        impl $layer {
            #[doc = concat!("With the arguments of [`Tensor::", stringify!($op), "`].")]
            pub fn new($($argument: $given),+) -> $layer {
                $(let $argument = $value;)+
                $layer { $($argument),+ }
            }
        }

        impl Forward for $layer {
            fn forward(&self, x: &Tensor) -> Tensor {
                Hooks::of(self.hook_key()).apply(x.$op($(self.$argument),+))
            }
        }
    )+};
}

activations_with_arguments! {
    Softmax softmax(dim: impl Dim => i64 = dim.signed());
    LogSoftmax log_softmax(dim: impl Dim => i64 = dim.signed());
    Glu glu(dim: impl Dim => i64 = dim.signed());
    LeakyRelu leaky_relu(negative_slope: impl crate::Scalar => f64 = negative_slope.to_number().to_f64());
    Elu elu(alpha: impl crate::Scalar => f64 = alpha.to_number().to_f64());
    Hardtanh hardtanh(
        min: impl crate::Scalar => f64 = min.to_number().to_f64(),
        max: impl crate::Scalar => f64 = max.to_number().to_f64()
    );
}

/// [`Tensor::flatten`] as a layer.
#[derive(Debug, Module)]
pub struct Flatten {
    start: i64,
    end: i64,
}

impl Flatten {
    /// Merges every dimension but the first.
    pub fn new() -> Flatten {
        Flatten { start: 1, end: -1 }
    }

    /// The first dimension that is merged.
    #[must_use]
    pub fn start_dim(self, dim: impl Dim) -> Flatten {
        Flatten { start: dim.signed(), ..self }
    }

    /// The last dimension that is merged.
    #[must_use]
    pub fn end_dim(self, dim: impl Dim) -> Flatten {
        Flatten { end: dim.signed(), ..self }
    }
}

impl Default for Flatten {
    fn default() -> Flatten {
        Flatten::new()
    }
}

impl Forward for Flatten {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(x.flatten(self.start, self.end))
    }
}

/// A closure as a layer. Parameters that it captures are not found, so they are neither trained nor saved.
pub struct Lambda(Box<dyn Fn(&Tensor) -> Tensor + Send + Sync>);

impl Lambda {
    /// The layer that calls `function`.
    pub fn new(function: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Lambda {
        Lambda(Box::new(function))
    }
}

impl Module for Lambda {
    fn visit(&self, _: &mut Visitor<'_>) {}
}

impl Forward for Lambda {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(self.0(x))
    }
}

impl fmt::Debug for Lambda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lambda")
    }
}
