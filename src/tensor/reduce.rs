//! Reductions. Each comes in three forms: over everything, over `dims`, and over `dims` with those kept at size one.

use super::{Dim, Dims, PadMode, Tensor, pad};
use crate::{
    dtype::DType,
    graph::Value,
    ir::op::{Axes, Combiner, MapOp},
    layout::{self, Sizes},
    origin::{enter, require},
};

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident, $dim:ident, $keepdim:ident: $over:ident($dims:path);)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Tensor {
            let _op = enter(stringify!($name));
            self.$over(self.all_axes()).view(&[])
        }

        #[doc = concat!("[`", stringify!($name), "`](Tensor::", stringify!($name), ") along `dims`, which are dropped.")]
        #[track_caller]
        pub fn $dim(&self, dims: impl $dims) -> Tensor {
            let (_op, axes) = (enter(stringify!($dim)), self.axes(dims));
            self.$over(axes).without(axes)
        }

        #[doc = concat!("[`", stringify!($name), "`](Tensor::", stringify!($name), ") along `dims`, which stay with size one.")]
        #[track_caller]
        pub fn $keepdim(&self, dims: impl $dims) -> Tensor {
            let _op = enter(stringify!($keepdim));
            self.$over(self.axes(dims))
        }
    )+};
}

impl Tensor {
    reductions! {
        /// The sum. Integers and bools are summed in 64 bits.
        sum, sum_dim, sum_keepdim: sum_over(Dims);
        /// The product. Integers and bools are multiplied in 64 bits.
        prod, prod_dim, prod_keepdim: prod_over(Dims);
        /// The mean of floats. That of no elements is NaN.
        mean, mean_dim, mean_keepdim: mean_over(Dims);
        /// The greatest element, or NaN if there is one. Equal ones share the gradient.
        max, max_dim, max_keepdim: max_over(Dims);
        /// The least element, or NaN if there is one. Equal ones share the gradient.
        min, min_dim, min_keepdim: min_over(Dims);
        /// `log(Σ eˣ)`, without overflow.
        logsumexp, logsumexp_dim, logsumexp_keepdim: logsumexp_over(Dims);
        /// Whether any element is nonzero.
        any, any_dim, any_keepdim: any_over(Dims);
        /// Whether every element is nonzero.
        all, all_dim, all_keepdim: all_over(Dims);
        /// The row-major position of the first greatest element, or of the first NaN.
        argmax, argmax_dim, argmax_keepdim: argmax_over(Dim);
        /// The row-major position of the first least element, or of the first NaN.
        argmin, argmin_dim, argmin_keepdim: argmin_over(Dim);
    }

    /// Drops dimensions of size one.
    #[track_caller]
    pub(super) fn without(&self, axes: Axes) -> Tensor {
        self.view(&(0..self.ndim()).filter(|&dim| !axes.contains(dim)).map(|dim| self.shape()[dim]).collect::<Sizes>())
    }

    /// In the dtype of its sums and products.
    #[track_caller]
    pub(super) fn accumulable(&self) -> Tensor {
        match self.dtype() {
            dtype if dtype.is_float() => self.autocast_up(),
            DType::U16 | DType::U32 | DType::U64 => self.to_dtype(DType::U64),
            _ => self.to_dtype(DType::I64),
        }
    }

    #[track_caller]
    pub(super) fn sum_over(&self, axes: Axes) -> Tensor {
        let (x, shape) = (self.accumulable(), Sizes::from_slice(self.shape()));
        Tensor::record(x.value.reduce(Combiner::Sum, axes)).linear(&x, move |g| g.broadcast(&shape)).done()
    }

    /// Undoes a broadcast from `shape`, or completes one to it.
    #[track_caller]
    pub(super) fn sum_to(&self, shape: &[usize]) -> Tensor {
        let common = layout::broadcast(self.shape(), shape).expect("a gradient broadcasts with its operand");
        let added = common.len() - shape.len();
        let axes = (0..common.len()).filter(|&dim| dim < added || shape[dim - added] != common[dim]);
        self.broadcast(&common).sum_over(axes.collect()).view(shape)
    }

    #[track_caller]
    pub(super) fn mean_over(&self, axes: Axes) -> Tensor {
        self.require_float();
        (self.widened().sum_over(axes) / axes.extent(self.shape())).to_dtype(self.dtype())
    }

    #[track_caller]
    fn prod_over(&self, axes: Axes) -> Tensor {
        let x = self.accumulable();
        let recorder = Tensor::record(x.value.reduce(Combiner::Prod, axes));
        recorder.wrt(&x, [&x], move |g, [x]| g * x.widened().product_of_the_others(axes)).done()
    }

    /// The product of those before each element times that of those after it. This divides by nothing, so it and its
    /// own derivatives are exact at zeros.
    #[track_caller]
    fn product_of_the_others(&self, axes: Axes) -> Tensor {
        let (kept, reduced): (Sizes, Sizes) = (0..self.ndim()).partition(|&dim| !axes.contains(dim));
        let (order, len) = ([kept, reduced].concat(), axes.extent(self.shape()));
        let moved = self.permute(&order);
        let rows = moved.view(&[self.numel() / len.max(1), len]);
        let before = |rows: &Tensor| pad(rows, (1, 0), PadMode::Constant(1.0)).narrow(1, 0, len).cumprod(1);
        (before(&rows) * before(&rows.flip(1)).flip(1)).view(moved.shape()).permute(&*layout::inverse(&order))
    }

    #[track_caller]
    pub(super) fn max_over(&self, axes: Axes) -> Tensor {
        self.extreme_over(Combiner::Max, axes)
    }

    #[track_caller]
    pub(super) fn min_over(&self, axes: Axes) -> Tensor {
        self.extreme_over(Combiner::Min, axes)
    }

    #[track_caller]
    fn extreme_over(&self, combiner: Combiner, axes: Axes) -> Tensor {
        require!(axes.extent(self.shape()) > 0, "{:?} has no elements to choose from", self.shape());
        let shared = move |g: &Tensor, y: &Tensor, [x]: &[Tensor; 1]| {
            let chosen = x.eq(y).either(&x.isnan());
            (g.widened() / chosen.sum_over(axes)).only_where(&chosen)
        };
        Tensor::record(self.value.reduce(combiner, axes)).wrt_result(self, [self], shared).done()
    }

    #[track_caller]
    fn logsumexp_over(&self, axes: Axes) -> Tensor {
        let input = self.floating();
        let (x, shift) = (input.widened(), Tensor::new(input.value.widened().stable_shift(axes)));
        ((x - &shift).exp().sum_over(axes).log() + shift).to_dtype(input.autocast_up_dtype())
    }

    #[track_caller]
    fn any_over(&self, axes: Axes) -> Tensor {
        Tensor::new(self.value.cast(DType::Bool).reduce(Combiner::Max, axes))
    }

    #[track_caller]
    fn all_over(&self, axes: Axes) -> Tensor {
        Tensor::new(self.value.cast(DType::Bool).reduce(Combiner::Min, axes))
    }

    #[track_caller]
    fn argmax_over(&self, axes: Axes) -> Tensor {
        self.first_position_of(&self.detach().max_over(axes), axes)
    }

    #[track_caller]
    fn argmin_over(&self, axes: Axes) -> Tensor {
        self.first_position_of(&self.detach().min_over(axes), axes)
    }

    #[track_caller]
    fn first_position_of(&self, extreme: &Tensor, axes: Axes) -> Tensor {
        let x = &self.value;
        let sizes: Sizes = (0..x.rank()).map(|dim| if axes.contains(dim) { x.shape[dim] } else { 1 }).collect();
        let positions = Value::leaf(crate::graph::Op::Iota, &sizes, DType::I64, x.device);
        let chosen = x.binary(MapOp::Eq, &extreme.value).binary(MapOp::Or, &x.binary(MapOp::Ne, x));
        Tensor::new(chosen.select(&positions, &positions.literal(i64::MAX)).reduce(Combiner::Min, axes))
    }
}
