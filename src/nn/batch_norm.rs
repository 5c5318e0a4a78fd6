//! Batch normalisation, whose running statistics are buffers.

use crate::{
    Buffer, Forward, Mode, Module, Param, Tensor,
    nn::hooks::Hooks,
    origin::{enter, fail, require},
};

/// The keyword arguments of [`batch_norm`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BatchNormOptions {
    training: bool,
    momentum: f64,
    eps: f64,
}

impl BatchNormOptions {
    /// Not in training, with a momentum of 0.1 and an `eps` of 1e-5.
    pub fn new() -> BatchNormOptions {
        BatchNormOptions { training: false, momentum: 0.1, eps: 1e-5 }
    }

    /// Whether the batch's own statistics are used, and update the running ones.
    pub fn training(self, training: bool) -> BatchNormOptions {
        BatchNormOptions { training, ..self }
    }

    /// The batch's share in the new running statistics.
    pub fn momentum(self, momentum: f64) -> BatchNormOptions {
        BatchNormOptions { momentum, ..self }
    }

    /// What is added to the variance.
    pub fn eps(self, eps: f64) -> BatchNormOptions {
        BatchNormOptions { eps, ..self }
    }
}

impl Default for BatchNormOptions {
    fn default() -> BatchNormOptions {
        BatchNormOptions::new()
    }
}

/// Standardises each channel of `[batch, channels, ..]`, then scales it by `weight` and adds `bias`.
///
/// In training it uses the batch's mean and variance, and moves the running ones toward them. Otherwise it uses the
/// running ones. The result has the input's dtype.
#[track_caller]
pub fn batch_norm(
    input: &Tensor,
    running_mean: Option<&Buffer>,
    running_var: Option<&Buffer>,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    options: BatchNormOptions,
) -> Tensor {
    let _op = enter("batch_norm");
    let running = match (running_mean, running_var) {
        (Some(mean), Some(var)) => Some([mean, var]),
        (None, None) if options.training => None,
        (None, None) => fail!("outside training it needs the running mean and variance"),
        _ => fail!("give both the running mean and the running variance, or neither"),
    };
    let old = running.map(|buffers| buffers.map(Buffer::tensor));
    input.require_per_channel(old.iter().flatten().chain(weight).chain(bias));
    if let Some(statistics) = old.as_ref().filter(|_| !options.training) {
        return input.normalized_by(statistics, weight, bias, options.eps);
    }
    let standard = input.standardized_over_batch(options.eps);
    if let Some(buffers) = running.filter(|_| input.numel() > 0) {
        for (buffer, new) in buffers.into_iter().zip(input.batch_statistics()) {
            let old = buffer.tensor();
            buffer.set((old.widened() * (1.0 - options.momentum) + new * options.momentum).to_dtype(old.dtype()));
        }
    }
    standard.affine_per_channel(weight, bias).to_dtype(input.dtype())
}

macro_rules! layer {
    ($name:ident, $ranks:expr, $shapes:literal) => {
        #[doc = concat!("[`batch_norm`] of ", $shapes, ", with parameters and running statistics of its own.")]
        #[derive(Debug, Module)]
        #[non_exhaustive]
        pub struct $name {
            /// `[channels]`, starting at one.
            pub weight: Param,
            /// `[channels]`, starting at zero.
            pub bias: Param,
            /// `[channels]`, starting at zero.
            pub running_mean: Buffer,
            /// `[channels]`, starting at one.
            pub running_var: Buffer,
            num_batches_tracked: Buffer,
            mode: Mode,
            #[module(skip)]
            options: BatchNormOptions,
        }

        impl $name {
            /// With a momentum of 0.1 and an `eps` of 1e-5.
            #[track_caller]
            pub fn new(channels: usize) -> $name {
                $name {
                    weight: Param::new(Tensor::ones([channels])),
                    bias: Param::new(Tensor::zeros([channels])),
                    running_mean: Buffer::new(Tensor::zeros([channels])),
                    running_var: Buffer::new(Tensor::ones([channels])),
                    // Files from before PyTorch 0.4.1, and from other libraries, have no count.
                    num_batches_tracked: Buffer::new(Tensor::scalar(0)).optional(),
                    mode: Mode::new(),
                    options: BatchNormOptions::new(),
                }
            }

            /// The batch's share in the new running statistics.
            #[must_use]
            pub fn momentum(self, momentum: f64) -> $name {
                $name { options: self.options.momentum(momentum), ..self }
            }

            /// What is added to the variance.
            #[must_use]
            pub fn eps(self, eps: f64) -> $name {
                $name { options: self.options.eps(eps), ..self }
            }
        }

        impl Forward for $name {
            fn forward(&self, x: &Tensor) -> Tensor {
                let (_op, options) = (enter("batch_norm"), self.options.training(self.mode.is_training()));
                require!($ranks.contains(&x.ndim()), "the input is {:?}, not {}", x.shape(), $shapes.replace('`', ""));
                let (weight, bias) = (self.weight.tensor(), self.bias.tensor());
                let (mean, var) = (&self.running_mean, &self.running_var);
                let y = batch_norm(x, Some(mean), Some(var), Some(&weight), Some(&bias), options);
                if options.training {
                    self.num_batches_tracked.set(self.num_batches_tracked.tensor() + 1);
                }
                Hooks::of(self.hook_key()).apply(y)
            }
        }
    };
}

layer!(BatchNorm1d, [2, 3], "`[batch, channels]` or `[batch, channels, length]`");
layer!(BatchNorm2d, [4], "`[batch, channels, height, width]`");
layer!(BatchNorm3d, [5], "`[batch, channels, depth, height, width]`");
