//! Maxima and means over sliding windows.

use super::{Dims, Tensor, arguments::lit, modes::Modes, window::PerAxis};
use crate::{
    dtype::{DType, Scalar},
    graph::{Op, Value},
    ir::op::{Axes, Combiner, MapOp, Window},
    layout::{self, Sizes},
    origin::{enter, require},
};

#[derive(Clone, Debug)]
struct Geometry {
    stride: Option<PerAxis>,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
}

impl Default for Geometry {
    fn default() -> Geometry {
        Geometry { stride: None, padding: PerAxis::new(0), dilation: PerAxis::new(1), ceil_mode: false }
    }
}

/// The keyword arguments of [`max_pool2d`] and its kin. A size is one number, or one for each dimension.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MaxPoolOptions {
    geometry: Geometry,
}

/// The keyword arguments of [`avg_pool2d`] and its kin. A size is one number, or one for each dimension.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AvgPoolOptions {
    geometry: Geometry,
    skips_padding: bool,
    divisor: Option<f64>,
}

macro_rules! geometry_builders {
    ($($options:ident),+) => {$(
        impl $options {
            /// Windows side by side, with no padding.
            pub fn new() -> $options {
                $options::default()
            }

            /// The step from one window to the next: by default, the kernel's size.
            pub fn stride(mut self, stride: impl Dims) -> $options {
                self.geometry.stride = Some(PerAxis::new(stride));
                self
            }

            /// Added at both ends. It may be at most half the kernel's size.
            pub fn padding(mut self, padding: impl Dims) -> $options {
                self.geometry.padding = PerAxis::new(padding);
                self
            }

            /// Whether a last window that passes the end is kept.
            pub fn ceil_mode(mut self, ceil_mode: bool) -> $options {
                self.geometry.ceil_mode = ceil_mode;
                self
            }
        }
    )+};
}

geometry_builders!(MaxPoolOptions, AvgPoolOptions);

impl MaxPoolOptions {
    /// The step from one element of a window to the next.
    pub fn dilation(mut self, dilation: impl Dims) -> MaxPoolOptions {
        self.geometry.dilation = PerAxis::new(dilation);
        self
    }
}

impl AvgPoolOptions {
    /// Whether the padding's zeros count toward the mean, as they do by default.
    pub fn count_include_pad(self, included: bool) -> AvgPoolOptions {
        AvgPoolOptions { skips_padding: !included, ..self }
    }

    /// What each window's sum is divided by, in place of its number of elements.
    pub fn divisor_override(self, divisor: impl Scalar) -> AvgPoolOptions {
        AvgPoolOptions { divisor: Some(divisor.to_number().to_f64()), ..self }
    }
}

/// The greatest of each window of `[batch, channels, length]` or `[channels, length]`. The first gets the gradient.
#[track_caller]
pub fn max_pool1d(input: &Tensor, kernel: impl Dims, options: MaxPoolOptions) -> Tensor {
    let _op = enter("max_pool1d");
    Pooling::new(input, 1, PerAxis::new(kernel), &options.geometry).max(input)
}

/// The greatest of each window of `[batch, channels, height, width]`, whose batch may be left out. The first in
/// row-major order gets the gradient.
#[track_caller]
pub fn max_pool2d(input: &Tensor, kernel: impl Dims, options: MaxPoolOptions) -> Tensor {
    let _op = enter("max_pool2d");
    Pooling::new(input, 2, PerAxis::new(kernel), &options.geometry).max(input)
}

/// The mean of each window of `[batch, channels, length]` or `[channels, length]`.
#[track_caller]
pub fn avg_pool1d(input: &Tensor, kernel: impl Dims, options: AvgPoolOptions) -> Tensor {
    let _op = enter("avg_pool1d");
    Pooling::new(input, 1, PerAxis::new(kernel), &options.geometry).mean(input, &options)
}

/// The mean of each window of `[batch, channels, height, width]`, whose batch may be left out.
#[track_caller]
pub fn avg_pool2d(input: &Tensor, kernel: impl Dims, options: AvgPoolOptions) -> Tensor {
    let _op = enter("avg_pool2d");
    Pooling::new(input, 2, PerAxis::new(kernel), &options.geometry).mean(input, &options)
}

/// [`max_pool2d`] of `[batch, channels, depth, height, width]`, whose batch may be left out.
#[track_caller]
pub fn max_pool3d(input: &Tensor, kernel: impl Dims, options: MaxPoolOptions) -> Tensor {
    let _op = enter("max_pool3d");
    Pooling::new(input, 3, PerAxis::new(kernel), &options.geometry).max(input)
}

/// [`avg_pool2d`] of `[batch, channels, depth, height, width]`, whose batch may be left out.
#[track_caller]
pub fn avg_pool3d(input: &Tensor, kernel: impl Dims, options: AvgPoolOptions) -> Tensor {
    let _op = enter("avg_pool3d");
    Pooling::new(input, 3, PerAxis::new(kernel), &options.geometry).mean(input, &options)
}

/// The windows along one spatial dimension.
#[derive(Clone, Copy)]
struct Axis {
    window: Window,
    size: usize,
    count: usize,
}

/// Each spatial dimension becomes `[count, len]`, after `leading` dimensions that stay.
struct Pooling {
    leading: usize,
    axes: Vec<Axis>,
}

impl Pooling {
    #[track_caller]
    fn new(input: &Tensor, axes: usize, kernel: PerAxis, geometry: &Geometry) -> Pooling {
        input.require_spatial(axes);
        let (shape, leading) = (input.shape(), input.ndim() - axes);
        require!(!shape[leading - 1..].contains(&0), "the input {shape:?} may be empty only in its batch");
        let lens = kernel.get("kernel", axes, 1);
        let strides = geometry.stride.as_ref().unwrap_or(&kernel).get("stride", axes, 1);
        let (paddings, dilations) =
            (geometry.padding.get("padding", axes, 0), geometry.dilation.get("dilation", axes, 1));
        let mut pooling = Pooling { leading, axes: Vec::new() };
        for (at, &size) in shape[leading..].iter().enumerate() {
            let window = Window { len: lens[at], stride: strides[at], padding: paddings[at], dilation: dilations[at] };
            require!(
                2 * window.padding <= window.len,
                "the padding {paddings:?} is more than half the kernel {lens:?}"
            );
            let mut count = window.count(if geometry.ceil_mode { size + window.stride - 1 } else { size });
            // No window starts in the padding at the end.
            if geometry.ceil_mode {
                count = count.min((size + window.padding).div_ceil(window.stride));
            }
            require!(
                count > 0,
                "a kernel of {lens:?} with dilation {dilations:?} does not fit in {shape:?} with padding {paddings:?}"
            );
            pooling.axes.push(Axis { window, size, count });
        }
        pooling
    }

    /// The dimensions that run along a window.
    fn within(&self) -> Axes {
        (0..self.axes.len()).map(|at| self.leading + 2 * at + 1).collect()
    }

    #[track_caller]
    fn windows(&self, input: &Tensor) -> Tensor {
        let axes = self.axes.iter().enumerate().rev();
        axes.fold(input.clone(), |x, (at, axis)| x.windows(self.leading + at, axis.window, axis.count))
    }

    /// Which elements of the windows lie in the input, perhaps with its padding. `None` if all do.
    fn coverage(&self, input: &Tensor, with_padding: bool) -> Option<Value> {
        let along = self.axes.iter().enumerate().filter_map(|(at, &Axis { mut window, mut size, count })| {
            if with_padding {
                (size, window.padding) = (size + 2 * window.padding, 0);
            }
            (window.padding > 0 || count > window.count(size)).then(|| {
                let shape = layout::resized(&vec![1; 2 * (self.axes.len() - at) - 1], 0, size);
                Value::constant(1, &shape, DType::Bool, input.device()).windows(0, window, count)
            })
        });
        along.reduce(|a, b| a.binary(MapOp::And, &b))
    }

    #[track_caller]
    fn max(self, input: &Tensor) -> Tensor {
        let (within, real) = (self.within(), self.coverage(input, false));
        let mut windows = self.windows(&input.detach()).value;
        if let Some(real) = &real {
            windows = real.select(&windows, &windows.literal(Combiner::Max.identity(windows.dtype)));
        }
        let greatest = windows.reduce(Combiner::Max, within);
        if !(input.requires_grad() && Modes::current().records_grad) {
            return Tensor::new(greatest).without(within);
        }

        // Found now, so that the gradient needs a byte for each window and not the input.
        let sizes: Sizes =
            (0..windows.rank()).map(|dim| if within.contains(dim) { windows.shape[dim] } else { 1 }).collect();
        let dtype = if layout::numel(&sizes) < 256 { DType::U8 } else { DType::I64 };
        let places = Value::leaf(Op::Iota, &sizes, DType::I64, input.device()).cast(dtype);
        let chosen = windows.binary(MapOp::Eq, &greatest).binary(MapOp::Or, &windows.binary(MapOp::Ne, &windows));
        let chosen = real.map_or(chosen.clone(), |real| chosen.binary(MapOp::And, &real));
        let first =
            chosen.select(&places, &places.literal(Combiner::Min.identity(dtype))).reduce(Combiner::Min, within);
        let rule = move |g: &Tensor, [first, places]: &[Tensor; 2]| {
            let axes = self.axes.iter().enumerate().rev();
            let spread = g.widened().only_where(&first.eq(places));
            axes.fold(spread, |g, (at, axis)| g.overlap_add(self.leading + 2 * at, axis.window, axis.size))
        };
        let saved = [first, places].map(Tensor::new);
        Tensor::record(greatest).wrt(input, saved.each_ref(), rule).done().without(within)
    }

    #[track_caller]
    fn mean(self, input: &Tensor, options: &AvgPoolOptions) -> Tensor {
        input.require_float();
        require!(options.divisor != Some(0.0), "the divisor must not be zero");
        let windows = self.windows(&input.widened());
        let sums = windows.sum_over(self.within());
        let means = match (options.divisor, self.coverage(input, !options.skips_padding)) {
            (None, Some(counted)) => {
                let shape = [&vec![1; self.leading][..], &windows.shape()[self.leading..]].concat();
                sums / Tensor::new(counted.cast(windows.dtype()).expand(&shape).reduce(Combiner::Sum, self.within()))
            }
            (None, None) => sums / lit(self.within().extent(windows.shape()) as f64),
            (Some(divisor), _) => sums / divisor,
        };
        means.without(self.within()).to_dtype(input.dtype())
    }
}
