//! Layers that resize: pooling and upsampling. A size is one number, or one for each spatial dimension.

use crate::{
    AvgPoolOptions, Dims, Forward, InterpolateMode, InterpolateOptions, MaxPoolOptions, Module, Scalar, Tensor,
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_max_pool1d, adaptive_max_pool2d, avg_pool1d, avg_pool2d,
    avg_pool3d, interpolate, max_pool1d, max_pool2d, max_pool3d, nn::hooks::Hooks,
};

/// Builder methods that pass their argument on to the layer's options.
macro_rules! options {
    ($layer:ident, $options:ident: $($method:ident($argument:ty)),+) => {
        impl $layer {$(
            #[doc = concat!("See [`", stringify!($options), "::", stringify!($method), "`].")]
            #[must_use]
            pub fn $method(mut self, $method: $argument) -> $layer {
                self.options = self.options.$method($method);
                self
            }
        )+}
    };
}

macro_rules! pooling {
    ($($layer:ident $function:ident $options:ident: $($method:ident($argument:ty)),+;)+) => {$(
        #[doc = concat!("[`", stringify!($function), "`] as a layer.")]
        #[derive(Debug, Module)]
        pub struct $layer {
            kernel: Vec<i64>,
            #[module(skip)]
            options: $options,
        }

        impl $layer {
            /// With windows side by side, and no padding.
            pub fn new(kernel: impl Dims) -> $layer {
                $layer { kernel: kernel.integers().to_vec(), options: $options::new() }
            }
        }

        options!($layer, $options: stride(impl Dims), padding(impl Dims), ceil_mode(bool), $($method($argument)),+);

        impl Forward for $layer {
            fn forward(&self, x: &Tensor) -> Tensor {
                Hooks::of(self.hook_key()).apply($function(x, &self.kernel, self.options.clone()))
            }
        }
    )+};
}

pooling! {
    MaxPool1d max_pool1d MaxPoolOptions: dilation(impl Dims);
    MaxPool2d max_pool2d MaxPoolOptions: dilation(impl Dims);
    MaxPool3d max_pool3d MaxPoolOptions: dilation(impl Dims);
    AvgPool3d avg_pool3d AvgPoolOptions: count_include_pad(bool), divisor_override(impl Scalar);
    AvgPool1d avg_pool1d AvgPoolOptions: count_include_pad(bool);
    AvgPool2d avg_pool2d AvgPoolOptions: count_include_pad(bool), divisor_override(impl Scalar);
}

macro_rules! adaptive_pooling {
    ($($layer:ident $function:ident),+) => {$(
        #[doc = concat!("[`", stringify!($function), "`] as a layer.")]
        #[derive(Debug, Module)]
        pub struct $layer {
            size: Vec<i64>,
        }

        impl $layer {
            /// Gives this spatial size, whatever the input's is.
            pub fn new(size: impl Dims) -> $layer {
                $layer { size: size.integers().to_vec() }
            }
        }

        impl Forward for $layer {
            fn forward(&self, x: &Tensor) -> Tensor {
                Hooks::of(self.hook_key()).apply($function(x, &self.size))
            }
        }
    )+};
}

adaptive_pooling!(AdaptiveAvgPool1d adaptive_avg_pool1d, AdaptiveAvgPool2d adaptive_avg_pool2d);
adaptive_pooling!(AdaptiveMaxPool1d adaptive_max_pool1d, AdaptiveMaxPool2d adaptive_max_pool2d);

/// [`interpolate`] as a layer. It needs either a size or a scale factor.
#[derive(Debug, Default, Module)]
pub struct Upsample {
    #[module(skip)]
    options: InterpolateOptions,
}

impl Upsample {
    /// In the mode `Nearest`.
    pub fn new() -> Upsample {
        Upsample::default()
    }
}

options!(
    Upsample, InterpolateOptions:
    size(impl Dims), scale_factor(f64), scale_factors(&[f64]), mode(InterpolateMode), align_corners(bool)
);

impl Forward for Upsample {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(interpolate(x, self.options.clone()))
    }
}
