//! Reductions that are composed of the basic ones: variances, norms, and extremes with their positions.

use super::{
    Dim, Dims, Tensor,
    arguments::{lit, sealed::Integers},
    modes::no_grad,
};
use crate::{
    dtype::Scalar,
    ir::op::Axes,
    origin::{enter, require},
};

/// The keyword arguments of [`Tensor::var_with`] and [`Tensor::std_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct VarOptions {
    dims: Option<Integers>,
    correction: f64,
    keepdim: bool,
}

impl VarOptions {
    /// Over all dimensions, which are dropped, with a correction of one.
    pub fn new() -> VarOptions {
        VarOptions { dims: None, correction: 1.0, keepdim: false }
    }

    /// The dimensions to reduce.
    pub fn dim(self, dims: impl Dims) -> VarOptions {
        VarOptions { dims: Some(dims.integers()), ..self }
    }

    /// What is taken from the number of elements before dividing by it: zero for a whole population.
    pub fn correction(self, correction: impl Scalar) -> VarOptions {
        VarOptions { correction: correction.to_number().to_f64(), ..self }
    }

    /// Whether the reduced dimensions stay, with size one.
    pub fn keepdim(self, keepdim: bool) -> VarOptions {
        VarOptions { keepdim, ..self }
    }
}

impl Default for VarOptions {
    fn default() -> VarOptions {
        VarOptions::new()
    }
}

macro_rules! spreads {
    ($($(#[$doc:meta])* $name:ident, $dim:ident, $keepdim:ident, $with:ident: $finish:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            let _op = enter(stringify!($name));
            self.$with(VarOptions::new())
        }

        #[doc = concat!("[`", stringify!($name), "`](Tensor::", stringify!($name), ") along `dims`, which are dropped.")]
        #[track_caller]
        pub fn $dim(&self, dims: impl Dims) -> Tensor {
            let _op = enter(stringify!($dim));
            self.$with(VarOptions::new().dim(dims))
        }

        #[doc = concat!("[`", stringify!($name), "`](Tensor::", stringify!($name), ") along `dims`, which stay with size one.")]
        #[track_caller]
        pub fn $keepdim(&self, dims: impl Dims) -> Tensor {
            let _op = enter(stringify!($keepdim));
            self.$with(VarOptions::new().dim(dims).keepdim(true))
        }

        #[doc = concat!("[`", stringify!($name), "`](Tensor::", stringify!($name), ") with another correction.")]
        #[track_caller]
        pub fn $with(&self, options: VarOptions) -> Tensor {
            let _op = enter(stringify!($with));
            let axes = match &options.dims {
                Some(dims) => self.axes(&dims[..]),
                None => self.all_axes(),
            };
            let spread = self.variance_over(axes, options.correction).$finish().to_dtype(self.dtype());
            if options.keepdim { spread } else { spread.without(axes) }
        }
    )+};
}

macro_rules! extremes {
    ($($(#[$doc:meta])* $name:ident, $keepdim:ident: $position:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, dim: impl Dim) -> (Tensor, Tensor) {
            let (_op, axes) = (enter(stringify!($name)), self.axes(dim));
            let (values, positions) = self.$keepdim(dim);
            (values.without(axes), positions.without(axes))
        }

        #[doc = concat!("[`", stringify!($name), "`](Tensor::", stringify!($name), "), where `dim` stays with size one.")]
        #[track_caller]
        pub fn $keepdim(&self, dim: impl Dim) -> (Tensor, Tensor) {
            let (_op, positions) = (enter(stringify!($keepdim)), self.$position(dim));
            (self.gather(dim, &positions), positions)
        }
    )+};
}

impl Tensor {
    spreads! {
        /// The variance of a sample: the squared distances from the mean, summed and divided by `n - 1`.
        var, var_dim, var_keepdim, var_with: clone;
        /// The square root of [`var`](Tensor::var). Where it is zero, so is its gradient.
        std, std_dim, std_keepdim, std_with: flat_sqrt;
    }

    extremes! {
        /// `torch.max` with a `dim`: the first greatest elements, which get the whole gradient, and their positions.
        max_with_indices, max_with_indices_keepdim: argmax_keepdim;
        /// `torch.min` with a `dim`: the first least elements, which get the whole gradient, and their positions.
        min_with_indices, min_with_indices_keepdim: argmin_keepdim;
    }

    /// In `f32` or `f64`.
    #[track_caller]
    fn variance_over(&self, axes: Axes, correction: f64) -> Tensor {
        self.require_float();
        let x = self.widened();
        (&x - x.mean_over(axes)).square().sum_over(axes) / (axes.extent(self.shape()) as f64 - correction).max(0.0)
    }

    /// The square root, with a gradient of zero at zero.
    #[track_caller]
    fn flat_sqrt(&self) -> Tensor {
        let rule = |g: &Tensor, y: &Tensor, _: &[Tensor; 0]| g / (y.zeros_as_infinity() * lit(2.0));
        self.detach().sqrt().recorder().wrt_result(self, [], rule).done()
    }

    /// A divisor that gives zero in place of an infinity, in derivatives of every order.
    #[track_caller]
    pub(super) fn zeros_as_infinity(&self) -> Tensor {
        self.masked_fill(&self.eq(lit(0.0)), lit(f64::INFINITY))
    }

    /// `(Σ |x|ᵖ)^(1/p)` for `p = ord`. An order of ±∞ gives the greatest or least magnitude, and zero counts nonzeros.
    #[track_caller]
    pub fn vector_norm(&self, ord: f64) -> Tensor {
        let _op = enter("vector_norm");
        self.norm_over(ord, self.all_axes()).to_dtype(self.autocast_up_dtype()).view(&[])
    }

    /// [`vector_norm`](Tensor::vector_norm) along `dims`, which are dropped.
    #[track_caller]
    pub fn vector_norm_dim(&self, ord: f64, dims: impl Dims) -> Tensor {
        let (_op, axes) = (enter("vector_norm_dim"), self.axes(dims));
        self.norm_over(ord, axes).to_dtype(self.autocast_up_dtype()).without(axes)
    }

    /// [`vector_norm`](Tensor::vector_norm) along `dims`, which stay with size one.
    #[track_caller]
    pub fn vector_norm_keepdim(&self, ord: f64, dims: impl Dims) -> Tensor {
        let _op = enter("vector_norm_keepdim");
        self.norm_over(ord, self.axes(dims)).to_dtype(self.autocast_up_dtype())
    }

    /// In `f32` or `f64`.
    #[track_caller]
    pub(super) fn norm_over(&self, ord: f64, axes: Axes) -> Tensor {
        self.require_float();
        require!(!ord.is_nan(), "the order is NaN");
        require!(
            ord >= 0.0 || axes.extent(self.shape()) > 0,
            "{:?} has no elements, and so no norm of the negative order {ord}",
            self.shape()
        );
        let x = self.widened();
        match ord {
            f64::INFINITY => x.abs().max_over(axes),
            f64::NEG_INFINITY => x.abs().min_over(axes),
            0.0 => {
                let count = x.ne(lit(0.0)).sum_over(axes).to_dtype(x.dtype());
                count.recorder().linear(&x, Tensor::zeros_like).done()
            }
            1.0 => x.abs().sum_over(axes),
            2.0 => x.square().sum_over(axes).flat_sqrt(),
            _ => {
                let rule = move |g: &Tensor, norm: &Tensor, [x]: &[Tensor; 1]| {
                    let share = x.abs() / norm.zeros_as_infinity();
                    let is_flat = share.eq(lit(0.0));
                    (g * x.sign() * share.masked_fill(&is_flat, lit(1.0)).pow(ord - 1.0)).zero_where(&is_flat)
                };
                let norm = no_grad(|| x.abs().pow(ord).sum_over(axes).pow(ord.recip()));
                norm.recorder().wrt_result(&x, [&x], rule).done()
            }
        }
    }
}
