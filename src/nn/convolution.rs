//! The convolution layers.

use super::{init, reparameterized::Weighted};
use crate::{
    ConvOptions, ConvTransposeOptions, Dims, Forward, Module, PadMode, Param, Tensor, conv_transpose1d,
    conv_transpose2d, conv_transpose3d, conv1d, conv2d, conv3d,
    nn::hooks::Hooks,
    origin::{enter, require},
    pad,
    tensor::PerAxis,
};

/// A layer with all that convolutions and their transposes share. `$weight` gives the weight's first two sizes.
macro_rules! convolution {
    (
        $(#[$doc:meta])*
        $name:ident($axes:literal, $options:ident) { $($field:ident: $type:ty = $default:expr),* }
        $(#[$weight_doc:meta])*
        $weight:ident
    ) => {
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[non_exhaustive]
        pub struct $name {
            $(#[$weight_doc])*
            pub weight: Param,
            /// `[outputs]`
            pub bias: Option<Param>,
            channels: [usize; 2],
            #[module(skip)]
            options: $options,
            $(#[module(skip)] $field: $type,)*
        }

        impl $name {
            /// With a bias, a stride of one and no padding. Both parameters start as PyTorch's do: uniform within
            /// ±1/√n, where n is the size of one slice of the weight.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: impl Dims) -> $name {
                let _op = enter(concat!(stringify!($name), "::new"));
                let shape = [&$weight(inputs, outputs, 1)[..], &PerAxis::new(kernel).get("kernel", $axes, 1)].concat();
                let (weight, channels) = (initial(&shape, &shape), [inputs, outputs]);
                $name { weight, bias: None, channels, options: $options::new(), $($field: $default),* }.bias(true)
            }

            #[doc = concat!("See [`", stringify!($options), "::stride`].")]
            #[must_use]
            pub fn stride(self, stride: impl Dims) -> $name {
                $name { options: self.options.stride(stride), ..self }
            }

            #[doc = concat!("See [`", stringify!($options), "::padding`].")]
            #[must_use]
            pub fn padding(self, padding: impl Dims) -> $name {
                $name { options: self.options.padding(padding), ..self }
            }

            #[doc = concat!("See [`", stringify!($options), "::dilation`].")]
            #[must_use]
            pub fn dilation(self, dilation: impl Dims) -> $name {
                $name { options: self.options.dilation(dilation), ..self }
            }

            /// Cuts the channels into groups, each convolved alone. If that changes the weight's shape, the parameters
            /// are new.
            #[must_use]
            #[track_caller]
            pub fn groups(mut self, groups: usize) -> $name {
                let _op = enter(concat!(stringify!($name), "::groups"));
                let (old, [inputs, outputs]) = (self.weight.tensor(), self.channels);
                require!(
                    groups > 0 && inputs % groups == 0 && outputs % groups == 0,
                    "{groups} groups do not divide both {inputs} inputs and {outputs} outputs"
                );
                self.options = self.options.groups(groups);
                let shape = [&$weight(inputs, outputs, groups)[..], &old.shape()[2..]].concat();
                if old.shape() == shape {
                    return self;
                }
                self.weight = initial(&shape, &shape).to(old.device()).to_dtype(old.dtype());
                let has_bias = self.bias.take().is_some();
                self.bias(has_bias)
            }

            /// With a bias or without one.
            #[must_use]
            pub fn bias(self, present: bool) -> $name {
                let (weight, outputs) = (self.weight.tensor(), self.channels[1]);
                let fresh =
                    || initial(&[outputs], weight.shape()).to(weight.device()).to_dtype(weight.dtype());
                $name { bias: present.then(|| self.bias.unwrap_or_else(fresh)), ..self }
            }
        }

        impl Weighted for $name {
            const OUTPUTS: usize = $weight(0, 1, 1)[1];

            fn weight_and_bias(&self) -> (&Param, &Option<Param>) {
                (&self.weight, &self.bias)
            }

            fn forward_with_weight(&self, x: &Tensor, weight: &Tensor) -> Tensor {
                self.convolve(x, weight, self.bias.as_ref().map(Param::tensor).as_ref())
            }
        }

        impl Forward for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                Hooks::of(self.hook_key()).apply(self.forward_with_weight(x, &self.weight.tensor()))
            }
        }
    };
}

const fn forward_weight(inputs: usize, outputs: usize, groups: usize) -> [usize; 2] {
    [outputs, inputs / groups]
}

const fn transposed_weight(inputs: usize, outputs: usize, groups: usize) -> [usize; 2] {
    [inputs, outputs / groups]
}

#[track_caller]
fn initial(shape: &[usize], weight: &[usize]) -> Param {
    init::within(shape, weight[1..].iter().fold(1, |fan, &size| size.saturating_mul(fan)))
}

convolution! {
    /// [`conv1d`] with a weight and a bias of its own.
    Conv1d(1, ConvOptions) { causal: bool = false }
    /// `[outputs, inputs / groups, size]`
    forward_weight
}

convolution! {
    /// [`conv2d`] with a weight and a bias of its own. A size is one number, or the height's and the width's.
    Conv2d(2, ConvOptions) {}
    /// `[outputs, inputs / groups, height, width]`
    forward_weight
}

convolution! {
    /// [`conv_transpose1d`] with a weight and a bias of its own.
    ConvTranspose1d(1, ConvTransposeOptions) {}
    /// `[inputs, outputs / groups, size]`
    transposed_weight
}

convolution! {
    /// [`conv_transpose2d`] with a weight and a bias of its own. A size is one number, or the height's and the width's.
    ConvTranspose2d(2, ConvTransposeOptions) {}
    /// `[inputs, outputs / groups, height, width]`
    transposed_weight
}

convolution! {
    /// [`conv3d`] with a weight and a bias of its own.
    Conv3d(3, ConvOptions) {}
    /// `[outputs, inputs / groups, depth, height, width]`
    forward_weight
}

convolution! {
    /// [`conv_transpose3d`] with a weight and a bias of its own.
    ConvTranspose3d(3, ConvTransposeOptions) {}
    /// `[inputs, outputs / groups, depth, height, width]`
    transposed_weight
}

impl Conv1d {
    /// Whether all the padding goes in front, in place of any other, so that no output depends on a later input.
    #[must_use]
    pub fn causal(self, causal: bool) -> Conv1d {
        Conv1d { causal, ..self }
    }

    #[track_caller]
    fn convolve(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let _op = enter("conv1d");
        if !self.causal {
            return conv1d(x, weight, bias, self.options.clone());
        }
        let reach = (weight.size(2) - 1) * self.options.dilations(1)[0];
        conv1d(&pad(x, (reach, 0), PadMode::Constant(0.0)), weight, bias, self.options.clone().padding(0))
    }
}

macro_rules! convolve {
    ($($name:ident $function:ident),+) => {$(
        impl $name {
            #[track_caller]
            fn convolve(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
                $function(x, weight, bias, self.options.clone())
            }
        }
    )+};
}

convolve!(Conv2d conv2d, Conv3d conv3d);
convolve!(ConvTranspose1d conv_transpose1d, ConvTranspose2d conv_transpose2d, ConvTranspose3d conv_transpose3d);

macro_rules! paddings {
    ($($plain:ident $transposed:ident),+) => {$(
        impl $plain {
            /// The padding that keeps the input's size. The stride must be one.
            #[must_use]
            pub fn padding_same(self) -> $plain {
                $plain { options: self.options.padding_same(), ..self }
            }
        }

        impl $transposed {
            /// See [`ConvTransposeOptions::output_padding`].
            #[must_use]
            pub fn output_padding(self, padding: impl Dims) -> $transposed {
                $transposed { options: self.options.output_padding(padding), ..self }
            }
        }
    )+};
}

paddings!(Conv1d ConvTranspose1d, Conv2d ConvTranspose2d, Conv3d ConvTranspose3d);
