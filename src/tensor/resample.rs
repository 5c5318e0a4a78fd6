//! Resizing: interpolation and adaptive pooling. Along each dimension it is a sparse matrix, applied as a gather.

use super::{Dims, MaxPoolOptions, Tensor, arguments::checked, max_pool2d, window::PerAxis};
use crate::{
    dtype::DType,
    ir::op::{Axes, MapOp},
    layout::resized,
    origin::{enter, require},
};

/// How [`interpolate`] finds a value between the input's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum InterpolateMode {
    /// The element at or before the position, in any number of spatial dimensions.
    #[default]
    Nearest,
    /// In one spatial dimension.
    Linear,
    /// In two spatial dimensions.
    Bilinear,
    /// In two spatial dimensions. It may overshoot.
    Bicubic,
    /// In three spatial dimensions.
    Trilinear,
    /// The element whose centre is nearest, as in Pillow, in any number of spatial dimensions.
    NearestExact,
    /// The mean over each cell, as in adaptive pooling, in any number of spatial dimensions.
    Area,
}

/// The keyword arguments of [`interpolate`], which needs either a size or a scale factor.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct InterpolateOptions {
    size: Option<PerAxis>,
    scale_factors: Option<Vec<f64>>,
    mode: InterpolateMode,
    align_corners: bool,
    antialias: bool,
}

impl InterpolateOptions {
    /// In the mode `Nearest`.
    pub fn new() -> InterpolateOptions {
        InterpolateOptions::default()
    }

    /// The result's spatial sizes: one number, or one for each dimension.
    pub fn size(self, size: impl Dims) -> InterpolateOptions {
        InterpolateOptions { size: Some(PerAxis::new(size)), ..self }
    }

    /// Each spatial size is multiplied by this, and rounded down.
    pub fn scale_factor(self, factor: f64) -> InterpolateOptions {
        self.scale_factors(&[factor])
    }

    /// A [`scale_factor`](InterpolateOptions::scale_factor) for each spatial dimension.
    pub fn scale_factors(self, factors: &[f64]) -> InterpolateOptions {
        InterpolateOptions { scale_factors: Some(factors.to_vec()), ..self }
    }

    /// How values between the input's are found.
    pub fn mode(self, mode: InterpolateMode) -> InterpolateOptions {
        InterpolateOptions { mode, ..self }
    }

    /// Whether the centres of the corner elements line up, in place of their outer edges. Only for the linear and
    /// cubic modes.
    pub fn align_corners(self, align_corners: bool) -> InterpolateOptions {
        InterpolateOptions { align_corners, ..self }
    }

    /// Whether shrinking widens the filter to cover all the input, as in Pillow. Only for `Bilinear` and `Bicubic`.
    pub fn antialias(self, antialias: bool) -> InterpolateOptions {
        InterpolateOptions { antialias, ..self }
    }
}

/// Resizes the spatial dimensions of `[batch, channels, ..]`.
#[track_caller]
pub fn interpolate(input: &Tensor, options: InterpolateOptions) -> Tensor {
    let (_op, shape) = (enter("interpolate"), input.shape());
    let InterpolateOptions { size, scale_factors, mode, align_corners, antialias } = options;
    let axes = match mode {
        InterpolateMode::Nearest | InterpolateMode::NearestExact | InterpolateMode::Area => shape.len().max(3) - 2,
        InterpolateMode::Linear => 1,
        InterpolateMode::Bilinear | InterpolateMode::Bicubic => 2,
        InterpolateMode::Trilinear => 3,
    };
    require!(shape.len() == axes + 2, "{mode:?} takes [batch, channels] and {axes} more dimensions, not {shape:?}");
    require!(size.is_some() != scale_factors.is_some(), "give either `size` or `scale_factor`");
    let mut x = input.clone();
    let picks = matches!(mode, InterpolateMode::Nearest | InterpolateMode::NearestExact);
    require!(
        !align_corners || !(picks || mode == InterpolateMode::Area),
        "`align_corners` has no meaning in the mode {mode:?}"
    );
    require!(
        !antialias || matches!(mode, InterpolateMode::Bilinear | InterpolateMode::Bicubic),
        "the mode {mode:?} has no `antialias`"
    );
    if !picks {
        input.require_float();
        x = x.widened();
    }
    let factors = scale_factors.unwrap_or_default();
    require!(
        size.is_some() || ([1, axes].contains(&factors.len()) && factors.iter().all(|factor| factor.is_finite())),
        "the scale factors {factors:?} must be one finite number, or one for each of the {axes} spatial dimensions"
    );
    let factor = |at: usize| factors.get(at).or(factors.first()).copied();
    let sizes = match size {
        Some(size) => size.get("size", axes, 1),
        None => (0..axes).map(|at| (shape[2 + at] as f64 * factor(at).unwrap_or(1.0)) as usize).collect(),
    };
    require!(
        !shape[2..].contains(&0) && !sizes.contains(&0),
        "{shape:?} cannot be resized to {sizes:?}: a size is zero"
    );
    checked(&[&shape[..2], &sizes[..]].concat());

    for (at, &to) in sizes.iter().enumerate().rev() {
        let (dim, from) = (2 + at, shape[2 + at]);
        let step = match factor(at) {
            _ if align_corners => (from - 1) as f64 / (to - 1).max(1) as f64,
            Some(factor) => factor.recip(),
            None => from as f64 / to as f64,
        };
        let row = |i: usize| match mode {
            InterpolateMode::Area => cell_mean(i, from, to),
            _ if antialias => smoothed(mode, step, i, from),
            _ => taps(mode, align_corners, step, i, from),
        };
        x = match mode {
            _ if to == from && (antialias || mode != InterpolateMode::Bicubic) => x,
            InterpolateMode::Nearest if to % from == 0 && (0..to).all(|i| row(i)[0].0 == i / (to / from)) => {
                let copies = x.unsqueeze(dim + 1);
                copies.broadcast(&resized(copies.shape(), dim + 1, to / from)).flatten(dim, dim + 1)
            }
            _ => x.resampled(dim, (0..to).map(row).collect()),
        };
    }
    x.to_dtype(input.dtype())
}

/// The positions among `size` that element `i` of the result is made of, with their weights.
fn taps(mode: InterpolateMode, align_corners: bool, step: f64, i: usize, size: usize) -> Row {
    let centre = if align_corners { step * i as f64 } else { step * (i as f64 + 0.5) - 0.5 };
    let around = |centre: f64, offsets: &[f64], weight: fn(f64) -> f64| {
        let positions = offsets.iter().map(|offset| centre.floor() + offset);
        positions.map(|position| ((position as usize).min(size - 1), weight((position - centre).abs()))).collect()
    };
    match mode {
        // In `f32`, as PyTorch rounds it.
        InterpolateMode::Nearest => vec![(((i as f32 * step as f32) as usize).min(size - 1), 1.0)],
        InterpolateMode::NearestExact => vec![((((i as f32 + 0.5) * step as f32) as usize).min(size - 1), 1.0)],
        InterpolateMode::Bicubic => around(centre, &[-1.0, 0.0, 1.0, 2.0], |d| cubic(-0.75, d)),
        _ => around(centre.max(0.0), &[0.0, 1.0], |d| 1.0 - d),
    }
}

/// Keys's kernel, at a distance of up to two.
fn cubic(a: f64, d: f64) -> f64 {
    if d <= 1.0 { ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0 } else { a * (((d - 5.0) * d + 8.0) * d - 4.0) }
}

/// [`taps`] under a filter that is stretched by the step.
fn smoothed(mode: InterpolateMode, step: f64, i: usize, size: usize) -> Row {
    let (centre, stretch, is_cubic) = (step * (i as f64 + 0.5), step.max(1.0), mode == InterpolateMode::Bicubic);
    let reach = if is_cubic { 2.0 } else { 1.0 };
    let weight = |position: usize| match ((position as f64 + 0.5 - centre) / stretch).abs().min(reach) {
        distance if is_cubic => cubic(-0.5, distance),
        distance => 1.0 - distance,
    };
    let [first, end] = [-reach, reach].map(|side| ((centre + side * stretch + 0.5) as usize).min(size));
    let total: f64 = (first..end).map(weight).sum();
    (first..end).map(|position| (position, if total == 0.0 { 0.0 } else { weight(position) / total })).collect()
}

/// Cell `i` of `to` that cover `from` elements.
fn cell_mean(i: usize, from: usize, to: usize) -> Row {
    let range = i * from / to..((i + 1) * from).div_ceil(to);
    range.clone().map(|position| (position, (range.len() as f64).recip())).collect()
}

/// The means over a grid of `size` cells that covers `[batch, channels, height, width]`, whose batch may be left out.
#[track_caller]
pub fn adaptive_avg_pool2d(input: &Tensor, size: impl Dims) -> Tensor {
    let _op = enter("adaptive_avg_pool2d");
    input.require_spatial(2);
    input.require_float();
    let (sizes, (leading, own)) = (PerAxis::new(size).get("size", 2, 0), input.shape().split_at(input.ndim() - 2));
    require!(!own.contains(&0), "the input {:?} has no pixels", input.shape());
    checked(&[leading, &sizes[..]].concat());
    if own.iter().zip(&sizes).all(|(&from, &to)| from.is_multiple_of(to)) {
        let cells = input.view(&[leading, &[sizes[0], own[0] / sizes[0], sizes[1], own[1] / sizes[1]]].concat());
        let within: Axes = [leading.len() + 1, leading.len() + 3].into_iter().collect();
        return cells.mean_over(within).without(within);
    }
    let pooled = (0..2).rev().fold(input.widened(), |x, at| {
        x.resampled(leading.len() + at, (0..sizes[at]).map(|i| cell_mean(i, own[at], sizes[at])).collect())
    });
    pooled.to_dtype(input.dtype())
}

/// The means over `size` cells that cover `[batch, channels, length]`, whose batch may be left out.
#[track_caller]
pub fn adaptive_avg_pool1d(input: &Tensor, size: impl Dims) -> Tensor {
    let (_op, size) = (enter("adaptive_avg_pool1d"), PerAxis::new(size).get("size", 1, 0));
    input.require_spatial(1);
    adaptive_avg_pool2d(&input.unsqueeze(-2), (1, size[0])).squeeze(-2)
}

/// The greatest in each cell of [`adaptive_avg_pool2d`]'s grid. The first in row-major order gets the gradient.
#[track_caller]
pub fn adaptive_max_pool2d(input: &Tensor, size: impl Dims) -> Tensor {
    let (_op, sizes) = (enter("adaptive_max_pool2d"), PerAxis::new(size).get("size", 2, 1));
    input.require_spatial(2);
    let (mut x, mut kernel) = (input.clone(), [0; 2]);
    for (at, &to) in sizes.iter().enumerate() {
        let dim = input.ndim() - 2 + at;
        let from = input.shape()[dim];
        require!(from > 0, "the input {:?} has no pixels", input.shape());
        let cell = |i: usize| i * from / to..((i + 1) * from).div_ceil(to);
        let len = (0..to).map(|i| cell(i).len()).max().unwrap_or(1);
        if len * to != from {
            // The cells are laid side by side, and the shorter ones repeat their last element.
            let padded = (0..to).flat_map(|i| (0..len).map(move |k| (cell(i).start + k).min(cell(i).end - 1)));
            x = x.resampled(dim, padded.map(|position| vec![(position, 1.0)]).collect());
        }
        kernel[at] = len;
    }
    max_pool2d(&x, kernel, MaxPoolOptions::new())
}

/// The greatest in each of `size` cells that cover `[batch, channels, length]`, whose batch may be left out.
#[track_caller]
pub fn adaptive_max_pool1d(input: &Tensor, size: impl Dims) -> Tensor {
    let (_op, size) = (enter("adaptive_max_pool1d"), PerAxis::new(size).get("size", 1, 1));
    input.require_spatial(1);
    adaptive_max_pool2d(&input.unsqueeze(-2), (1, size[0])).squeeze(-2)
}

/// Positions and their weights.
type Row = Vec<(usize, f64)>;

impl Tensor {
    /// Element `i` along `dim` is the weighted sum that row `i` lists. The gradient is the same with the transpose.
    #[track_caller]
    fn resampled(&self, dim: usize, rows: Vec<Row>) -> Tensor {
        let (size, terms) = (self.shape()[dim], rows.iter().map(Vec::len).max().unwrap_or(0).max(1));
        let padded = rows.iter().flat_map(|row| (0..terms).map(|term| row.get(term).copied().unwrap_or((0, 0.0))));
        let (positions, weights): (Vec<i64>, Vec<f64>) = padded.map(|(at, weight)| (at as i64, weight)).unzip();
        let along = resized(&vec![1; self.ndim()], dim, positions.len());
        let index = Tensor::upload(&positions, &along, self.device()).value;
        let mut picked = self.value.gather(dim, &index.expand(&resized(self.shape(), dim, positions.len())));
        if terms > 1 || weights.iter().any(|&weight| weight != 1.0) {
            let weights = match self.dtype() {
                DType::F64 => Tensor::upload(&weights, &along, self.device()).value,
                _ => {
                    Tensor::upload(&weights.iter().map(|&w| w as f32).collect::<Vec<_>>(), &along, self.device()).value
                }
            };
            // A weight of zero must not turn an infinity into NaN.
            let weighted =
                weights.binary(MapOp::Eq, &weights.literal(0)).select(&weights, &(picked.widened() * &weights));
            picked = weighted.regrouped(dim, 1, &[rows.len(), terms]).sum_of_terms(dim + 1).cast(self.dtype());
        }
        let rule = move |g: &Tensor| {
            if rows.is_empty() {
                return Tensor::constant(0, &resized(g.shape(), dim, size), g.dtype(), g.device());
            }
            let mut columns = vec![Row::new(); size];
            for (i, row) in rows.iter().enumerate() {
                row.iter().for_each(|&(position, weight)| columns[position].push((i, weight)));
            }
            g.resampled(dim, columns)
        };
        Tensor::record(picked).linear(self, rule).done()
    }
}
