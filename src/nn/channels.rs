//! Layers that treat each channel, or each sample, as a whole.

use crate::{
    Forward, Mode, Module, Param, Tensor, dropout, instance_norm,
    nn::hooks::Hooks,
    origin::{enter, require, require_fraction},
    pixel_shuffle,
};

/// [`Tensor::prelu`] with a weight of its own.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct PRelu {
    /// The slopes below zero, which start at a quarter.
    pub weight: Param,
}

impl PRelu {
    /// With one slope, or with one for each of so many channels.
    #[track_caller]
    pub fn new(slopes: usize) -> PRelu {
        PRelu { weight: Param::new(Tensor::full([slopes], 0.25)) }
    }
}

impl Forward for PRelu {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(x.prelu(&self.weight.tensor()))
    }
}

/// [`instance_norm`] of `[batch, channels, ..]`, with any number of spatial dimensions. It keeps no running statistics.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct InstanceNorm {
    /// `[channels]`, starting at one.
    pub weight: Option<Param>,
    /// `[channels]`, starting at zero.
    pub bias: Option<Param>,
    channels: usize,
    eps: f64,
}

impl InstanceNorm {
    /// With no parameters, and an `eps` of 1e-5.
    pub fn new(channels: usize) -> InstanceNorm {
        InstanceNorm { weight: None, bias: None, channels, eps: 1e-5 }
    }

    /// With a weight and a bias, or without. Call it before the layer is moved.
    #[must_use]
    pub fn affine(self, affine: bool) -> InstanceNorm {
        let [weight, bias] =
            [Tensor::ones, Tensor::zeros].map(|fill| affine.then(|| Param::new(fill([self.channels]))));
        InstanceNorm { weight, bias, ..self }
    }

    /// What is added to the variance.
    #[must_use]
    pub fn eps(self, eps: f64) -> InstanceNorm {
        InstanceNorm { eps, ..self }
    }
}

impl Forward for InstanceNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        let (_op, channels) = (enter("instance_norm"), self.channels);
        require!(x.shape().get(1) == Some(&channels), "the input is {:?}, not [batch, {channels}, ..]", x.shape());
        let [weight, bias] = [&self.weight, &self.bias].map(|own| own.as_ref().map(Param::tensor));
        Hooks::of(self.hook_key()).apply(instance_norm(x, weight.as_ref(), bias.as_ref(), self.eps))
    }
}

/// [`pixel_shuffle`] as a layer.
#[derive(Debug, Module)]
pub struct PixelShuffle {
    factor: usize,
}

impl PixelShuffle {
    /// Each side grows by this factor.
    pub fn new(factor: usize) -> PixelShuffle {
        PixelShuffle { factor }
    }
}

impl Forward for PixelShuffle {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(pixel_shuffle(x, self.factor))
    }
}

macro_rules! whole_dropouts {
    ($($(#[$doc:meta])* $name:ident $op:literal $dims:literal;)+) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $name {
            p: f64,
            mode: Mode,
        }

        impl $name {
            /// With this probability of dropping each.
            #[track_caller]
            pub fn new(p: f64) -> $name {
                let _op = enter(concat!(stringify!($name), "::new"));
                require_fraction("probability", p);
                $name { p, mode: Mode::new() }
            }
        }

        impl Forward for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                let _op = enter($op);
                require!(x.ndim() >= $dims, "the input {:?} has fewer than {} dimensions", x.shape(), $dims);
                let hooks = Hooks::of(self.hook_key());
                if !self.mode.is_training() {
                    return hooks.apply(x.clone());
                }
                let shape: Vec<usize> = (0..x.ndim()).map(|dim| if dim < $dims { x.size(dim) } else { 1 }).collect();
                let ones = Tensor::ones(shape).to(x.device()).to_dtype(x.dtype().computed_in());
                hooks.apply((x * dropout(&ones, self.p, true)).to_dtype(x.dtype()))
            }
        }
    )+};
}

whole_dropouts! {
    /// While training, zeroes whole channels of `[batch, channels, ..]`, and scales the others to keep the mean.
    Dropout2d "dropout2d" 2;
    /// While training, zeroes whole samples, and scales the others to keep the mean. Put it on a residual branch.
    StochasticDepth "stochastic_depth" 1;
}
