//! Normalisation.

use super::{
    Shape, Tensor,
    arguments::{lit, sealed::Operand},
    modes::no_grad,
};
use crate::{
    graph::Axes,
    origin::{enter, require},
};

impl Tensor {
    /// `(x - mean) / √(variance + eps)` over `axes`, for `f32` or `f64`.
    #[track_caller]
    pub(super) fn standardized(&self, axes: Axes, eps: f64) -> Tensor {
        let eps = self.adopt(eps.argument(), self.dtype());
        let share = (axes.extent(self.shape()) as f64).recip();
        let mean = move |x: &Tensor| x.sum_over(axes) * lit(share);
        // The derivative records these again, tracked, and the planner finds that it has them already.
        let parts = move |x: &Tensor, eps: &Tensor| {
            let centred = x - mean(x);
            let scale = (mean(&(&centred * &centred)) + eps).rsqrt();
            (centred * &scale, scale)
        };
        let rule = move |g: &Tensor, [x, eps]: &[Tensor; 2]| {
            let (y, scale) = parts(x, eps);
            (g - mean(g) - &y * mean(&(g * &y))) * scale
        };
        no_grad(|| parts(self, &eps).0).recorder().wrt(self, [self, &eps], rule).done()
    }
}

/// Standardises over the last dimensions, which have `normalized_shape`, then scales by `weight` and adds `bias`.
#[track_caller]
pub fn layer_norm(
    input: &Tensor,
    normalized_shape: impl Shape,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    eps: f64,
) -> Tensor {
    let (_op, sizes) = (enter("layer_norm"), normalized_shape.sizes());
    input.require_float();
    require!(
        !sizes.is_empty() && input.shape().ends_with(sizes),
        "the input {:?} does not end in {sizes:?}",
        input.shape()
    );
    for parameter in weight.into_iter().chain(bias) {
        input.require_same_device(parameter);
        require!(parameter.shape() == sizes, "the weight and the bias must be {sizes:?}, not {:?}", parameter.shape());
    }
    let y = input.widened().standardized((input.ndim() - sizes.len()..input.ndim()).collect(), eps);
    let y = weight.map_or(y.clone(), |weight| &y * weight);
    bias.map_or(y.clone(), |bias| &y + bias).to_dtype(input.autocast_up_dtype())
}
