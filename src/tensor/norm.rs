//! Normalisation.

use super::{
    Dim, Dims, Shape, Tensor,
    arguments::{lit, sealed::Operand},
    composite::{composition, expand},
    modes::no_grad,
    promote::{common_shape, floating},
};
use crate::{
    graph::Composite,
    ir::op::Axes,
    layout,
    origin::{enter, fail, require},
};

/// How a variance is found.
#[derive(Clone, Copy)]
enum Passes {
    /// From the distances to a typical element. That loses some bits of an `f32`, and a half has sixteen to spare.
    One,
    Two,
}

impl Tensor {
    /// The mean, by a factor that is compiled in.
    #[track_caller]
    fn average(&self, axes: Axes) -> Tensor {
        self.sum_over(axes) * lit((axes.extent(self.shape()) as f64).recip())
    }

    /// The mean, the distances from it, and their mean square. However often these are recorded, the compiler finds that
    /// it has them already.
    #[track_caller]
    fn moments(&self, axes: Axes, passes: Passes) -> [Tensor; 3] {
        if let Passes::Two = passes {
            let mean = self.average(axes);
            let centred = self - &mean;
            let variance = (&centred * &centred).average(axes);
            return [mean, centred, variance];
        }
        let guess = self.detach().typical(axes);
        let distances = self - &guess;
        let (error, square) = (distances.average(axes), (&distances * &distances).average(axes));
        let mean = guess + &error;
        [mean.clone(), self - mean, (square - &error * &error).clamp_min(lit(0.0))]
    }

    /// The median of three elements that are far apart, so that no single outlier is chosen.
    #[track_caller]
    fn typical(&self, axes: Axes) -> Tensor {
        let [a, b, c] = [1, 2, 3].map(|quarter| {
            let reduced = (0..self.ndim()).filter(|&dim| axes.contains(dim));
            reduced.fold(self.clone(), |x, dim| x.narrow(dim, self.shape()[dim] * quarter / 4, 1))
        });
        a.minimum(&b).maximum(a.maximum(&b).minimum(c))
    }

    /// Statistics down the columns cost a trip through memory for each pass.
    fn passes_down_columns(&self) -> Passes {
        if self.dtype().is_half() && self.numel() > 0 { Passes::One } else { Passes::Two }
    }

    /// `(x - mean) / √(variance + eps)` over `axes`, for `f32` or `f64`.
    #[track_caller]
    fn standardized(&self, axes: Axes, eps: &Tensor, passes: Passes) -> Tensor {
        let rule = move |g: &Tensor, [x, eps]: &[Tensor; 2]| x.standardized_grad(g, axes, eps, passes);
        no_grad(|| self.standardized_with_scale(axes, eps, passes).0).recorder().wrt(self, [self, eps], rule).done()
    }

    #[track_caller]
    fn standardized_with_scale(&self, axes: Axes, eps: &Tensor, passes: Passes) -> (Tensor, Tensor) {
        let [_, centred, variance] = self.moments(axes, passes);
        let scale = (variance + eps).rsqrt();
        (centred * &scale, scale)
    }

    #[track_caller]
    fn standardized_grad(&self, g: &Tensor, axes: Axes, eps: &Tensor, passes: Passes) -> Tensor {
        let (y, scale) = self.standardized_with_scale(axes, eps, passes);
        (g - g.average(axes) - &y * (g * &y).average(axes)) * scale
    }

    /// `x / √(mean(x²) + eps)` over `axes`.
    #[track_caller]
    fn over_rms(&self, axes: Axes, eps: &Tensor) -> Tensor {
        self * (self.square().average(axes) + eps).rsqrt()
    }

    /// A run-time number in the dtype that this tensor is computed in.
    #[track_caller]
    pub(super) fn as_wide(&self, number: f64) -> Tensor {
        self.adopt(number.argument(), self.dtype().computed_in())
    }

    #[track_caller]
    fn affine(self, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Tensor {
        let scaled = weight.into_iter().fold(self, |y, weight| y * weight);
        bias.into_iter().fold(scaled, |y, bias| y + bias)
    }

    /// The last dimensions, after checking that they and each parameter have these sizes.
    #[track_caller]
    fn last_axes(&self, sizes: &[usize], parameters: [Option<&Tensor>; 2]) -> Axes {
        self.require_float();
        require!(
            !sizes.is_empty() && self.shape().ends_with(sizes),
            "the input {:?} does not end in {sizes:?}",
            self.shape()
        );
        for (name, parameter) in ["weight", "bias"].into_iter().zip(parameters) {
            let Some(parameter) = parameter else { continue };
            self.require_same_device(parameter);
            require!(parameter.shape() == sizes, "the {name} must be {sizes:?}, not {:?}", parameter.shape());
        }
        (self.ndim() - sizes.len()..self.ndim()).collect()
    }

    /// Panics unless this is `[batch, channels, ..]` and each vector has an element for each channel.
    #[track_caller]
    pub(crate) fn require_per_channel<'a>(&self, vectors: impl Iterator<Item = &'a Tensor>) {
        self.require_float();
        let channels = match *self.shape() {
            [_, channels, ..] => channels,
            // PyTorch lets an empty vector stand for no samples of no channels.
            [0] => 0,
            _ => fail!("the input is {:?}, not [batch, channels, ..]", self.shape()),
        };
        for vector in vectors {
            self.require_same_device(vector);
            vector.require_float();
            require!(
                *vector.shape() == [channels],
                "the input {:?} has {channels} channels, but a parameter or statistic is {:?}",
                self.shape(),
                vector.shape()
            );
        }
    }

    /// A vector with an element for each channel, so that it broadcasts with this tensor.
    #[track_caller]
    fn along_channels(&self, vector: &Tensor) -> Tensor {
        vector.widened().view(&layout::resized(&vec![1; self.ndim().max(2) - 1], 0, vector.numel()))
    }

    #[track_caller]
    pub(crate) fn affine_per_channel(self, weight: Option<&Tensor>, bias: Option<&Tensor>) -> Tensor {
        let [weight, bias] = [weight, bias].map(|vector| vector.map(|vector| self.along_channels(vector)));
        self.affine(weight.as_ref(), bias.as_ref())
    }

    /// With a given mean and variance for each channel.
    #[track_caller]
    pub(crate) fn normalized_by(
        &self,
        [mean, variance]: &[Tensor; 2],
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f64,
    ) -> Tensor {
        let eps = variance.as_wide(eps);
        let whole = weight.zip(bias).and_then(|(weight, bias)| {
            Tensor::composite(&BY_STATISTICS, &[self, mean, variance, &eps, weight, bias], self.shape(), self.dtype())
        });
        whole.unwrap_or_else(|| {
            self.standardized_by([mean, variance, &eps]).affine_per_channel(weight, bias).to_dtype(self.dtype())
        })
    }

    #[track_caller]
    fn standardized_by(&self, [mean, variance, eps]: [&Tensor; 3]) -> Tensor {
        (self.widened() - self.along_channels(mean)) * (self.along_channels(variance) + eps).rsqrt()
    }

    /// With each channel's own mean and variance.
    #[track_caller]
    pub(crate) fn standardized_over_batch(&self, eps: f64) -> Tensor {
        require!(
            self.batch_axes().extent(self.shape()) != 1,
            "training needs more than one value for each channel, and the input is {:?}. Did you mean to call `eval`?",
            self.shape()
        );
        let (eps, wide) = (self.as_wide(eps), self.dtype().computed_in());
        let rule = move |g: &Tensor, [x, eps]: &[Tensor; 2]| OVER_BATCH_GRAD.apply(&[x, eps, g], x.shape(), wide);
        OVER_BATCH.apply(&[&self.detach(), &eps], self.shape(), wide).recorder().wrt(self, [self, &eps], rule).done()
    }

    /// Each channel's mean and unbiased variance.
    #[track_caller]
    pub(crate) fn batch_statistics(&self) -> [Tensor; 2] {
        let (x, wide) = (self.detach(), self.dtype().computed_in());
        [&BATCH_MEAN, &BATCH_VARIANCE].map(|statistic| statistic.apply(&[&x], &x.shape()[1..2], wide))
    }

    fn batch_moments(&self) -> [Tensor; 3] {
        self.widened().moments(self.batch_axes(), self.passes_down_columns())
    }

    fn batch_axes(&self) -> Axes {
        (0..self.ndim()).filter(|&dim| dim != 1).collect()
    }
}

composition!(
    /// `(input, eps)`
    OVER_BATCH,
    "batch_norm",
    |x| x[0].widened().standardized(x[0].batch_axes(), &x[1], x[0].passes_down_columns())
);
composition!(
    /// `(input, eps, gradient)`
    OVER_BATCH_GRAD,
    "batch_norm gradient",
    |x| x[0].widened().standardized_grad(&x[2], x[0].batch_axes(), &x[1], x[0].passes_down_columns())
);
/// `(input, mean, variance, eps, weight, bias)`
static BY_STATISTICS: Composite = Composite {
    name: "batch_norm",
    expand: |x| expand(x, |x| x[0].standardized_by([&x[1], &x[2], &x[3]]).affine_per_channel(x.get(4), x.get(5))),
};
composition!(BATCH_MEAN, "batch mean", |x| x[0].batch_moments()[0].without(x[0].batch_axes()));
composition!(BATCH_VARIANCE, "batch variance", |x| {
    let count = x[0].batch_axes().extent(x[0].shape()) as f64;
    x[0].batch_moments()[2].without(x[0].batch_axes()) * lit(count / (count - 1.0))
});

/// Standardises over the last dimensions, which have `normalized_shape`, then scales by `weight` and adds `bias`.
#[track_caller]
pub fn layer_norm(
    input: &Tensor,
    normalized_shape: impl Shape,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
) -> Tensor {
    let (_op, axes) = (enter("layer_norm"), input.last_axes(normalized_shape.sizes(), [weight, bias]));
    let eps = input.as_wide(eps);
    let whole = weight.and_then(|weight| normalized_whole(&LAYER_NORM, &[input, &eps, weight], bias));
    let y = whole.unwrap_or_else(|| input.widened().standardized(axes, &eps, Passes::Two).affine(weight, bias));
    y.into_dtype(input.autocast_up_dtype())
}

/// Divides by `√(mean(x²) + eps)` over the last dimensions, which have `normalized_shape`, then scales by `weight`.
#[track_caller]
pub fn rms_norm(input: &Tensor, normalized_shape: impl Shape, weight: Option<&Tensor>, eps: f64) -> Tensor {
    let (_op, axes) = (enter("rms_norm"), input.last_axes(normalized_shape.sizes(), [weight, None]));
    let eps = input.as_wide(eps);
    let whole = weight.and_then(|weight| normalized_whole(&RMS_NORM, &[input, &eps, weight], None));
    let y = whole.unwrap_or_else(|| input.widened().over_rms(axes, &eps).affine(weight, None));
    y.into_dtype(input.autocast_up_dtype())
}

/// `(input, eps, weight, bias?)`; likewise `RMS_NORM`.
static LAYER_NORM: Composite = Composite {
    name: "layer_norm",
    expand: |x| {
        expand(x, |x| x[0].widened().standardized(weighted_axes(x), &x[1], Passes::Two).affine(x.get(2), x.get(3)))
    },
};

static RMS_NORM: Composite = Composite {
    name: "rms_norm",
    expand: |x| expand(x, |x| x[0].widened().over_rms(weighted_axes(x), &x[1]).affine(x.get(2), None)),
};

fn weighted_axes(operands: &[Tensor]) -> Axes {
    (operands[0].ndim() - operands[2].ndim()..operands[0].ndim()).collect()
}

#[track_caller]
fn normalized_whole(composite: &'static Composite, operands: &[&Tensor; 3], bias: Option<&Tensor>) -> Option<Tensor> {
    let all = [operands[0], operands[1], operands[2], bias.unwrap_or(operands[0])];
    Tensor::composite(composite, &all[..3 + usize::from(bias.is_some())], all[0].shape(), all[0].autocast_up_dtype())
}

/// Standardises each of `groups` runs of channels in each sample of `[batch, channels, ..]`. Then scales each channel by
/// `weight` and adds `bias`.
#[track_caller]
pub fn group_norm(input: &Tensor, groups: usize, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64) -> Tensor {
    let _op = enter("group_norm");
    let [batch, channels, spatial @ ..] = input.shape() else {
        fail!("the input is {:?}, not [batch, channels, ..]", input.shape())
    };
    input.require_per_channel(weight.into_iter().chain(bias));
    require!(groups > 0 && channels % groups == 0, "{groups} groups do not divide the channels of {:?}", input.shape());
    let grouped = input.widened().view(&[*batch, groups, channels / groups, layout::numel(spatial)]);
    let standard =
        grouped.standardized((2..4).collect(), &input.as_wide(eps), input.passes_down_columns()).view(input.shape());
    standard.affine_per_channel(weight, bias).to_dtype(input.autocast_up_dtype())
}

/// [`group_norm`] with a group for each channel.
#[track_caller]
pub fn instance_norm(input: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64) -> Tensor {
    let _op = enter("instance_norm");
    require!(input.ndim() > 2, "the input {:?} has no dimension after its batch and channels", input.shape());
    group_norm(input, input.shape()[1].max(1), weight, bias, eps)
}

/// Divides by the [`vector_norm`](Tensor::vector_norm) of order `p` along `dims`, or by `eps` if that is greater.
#[track_caller]
pub fn normalize(input: &Tensor, p: f64, dims: impl Dims, eps: f64) -> Tensor {
    let (_op, x) = (enter("normalize"), input.widened());
    (&x / x.norm_over(p, x.axes(dims)).clamp_min(eps)).to_dtype(input.autocast_up_dtype())
}

/// The cosine of the angle between the vectors along `dim`, which is dropped. The two broadcast, and a vector shorter
/// than `eps` counts as that long.
#[track_caller]
pub fn cosine_similarity(a: &Tensor, b: &Tensor, dim: impl Dim, eps: f64) -> Tensor {
    let (_op, shape) = (enter("cosine_similarity"), common_shape(&[a, b]));
    let dtype = floating(a.autocast_up_dtype().promote(b.autocast_up_dtype()));
    let [a, b] = [a, b].map(|x| x.to_dtype(dtype.computed_in()).broadcast(&shape));
    (normalize(&a, 2.0, dim, eps) * normalize(&b, 2.0, dim, eps)).sum_dim(dim).to_dtype(dtype)
}
