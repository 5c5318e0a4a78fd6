//! Reading an image between its pixels, at places that a tensor holds.

use super::{InterpolateMode, Tensor, arguments::lit, matmul::require_alike};
use crate::{
    dtype::DType,
    origin::{enter, fail, require},
};

/// What [`grid_sample`] finds outside the image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest pixel.
    Border,
    /// The image, mirrored at its edges.
    Reflection,
}

/// The keyword arguments of [`grid_sample`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GridSampleOptions {
    mode: InterpolateMode,
    padding_mode: GridPadding,
    align_corners: bool,
}

impl Default for GridSampleOptions {
    fn default() -> GridSampleOptions {
        GridSampleOptions { mode: InterpolateMode::Bilinear, padding_mode: GridPadding::Zeros, align_corners: false }
    }
}

impl GridSampleOptions {
    /// Bilinear, with zeros outside.
    pub fn new() -> GridSampleOptions {
        GridSampleOptions::default()
    }

    /// `Bilinear`, `Nearest` or `Bicubic`.
    pub fn mode(self, mode: InterpolateMode) -> GridSampleOptions {
        GridSampleOptions { mode, ..self }
    }

    /// What lies outside the image.
    pub fn padding_mode(self, padding_mode: GridPadding) -> GridSampleOptions {
        GridSampleOptions { padding_mode, ..self }
    }

    /// Whether -1 and 1 are the centres of the outer pixels, in place of their outer edges.
    pub fn align_corners(self, align_corners: bool) -> GridSampleOptions {
        GridSampleOptions { align_corners, ..self }
    }

    /// A place among `size` pixels, brought inside as the padding says.
    fn padded(self, place: Tensor, size: usize) -> Tensor {
        let last = size as f64 - 1.0;
        let place = match (self.padding_mode, self.align_corners) {
            (GridPadding::Zeros, _) => return place,
            (GridPadding::Reflection, true) if size > 1 => reflected(&place, last),
            (GridPadding::Reflection, false) => reflected(&(place + lit(0.5)), size as f64) - lit(0.5),
            _ => place,
        };
        place.masked_fill(&place.ge(last), last).zero_where(&place.le(lit(0.0)))
    }

    /// The pixels along one side that a coordinate takes from, each with its weight.
    fn taps(self, coordinate: &Tensor, size: usize) -> Vec<(Tensor, Tensor)> {
        let place = match self.align_corners {
            true => (coordinate + lit(1.0)) * lit(0.5) * (size - 1),
            false => ((coordinate + lit(1.0)) * size - lit(1.0)) * lit(0.5),
        };
        let place = if self.mode == InterpolateMode::Bicubic { place } else { self.padded(place, size) };
        let below = place.detach().floor();
        let past = &place - &below;
        // Keys's kernel with a = -0.75.
        let near = |d: Tensor| (&d * lit(1.25) - lit(2.25)) * &d * &d + lit(1.0);
        let far = |d: Tensor| (((&d - lit(5.0)) * &d + lit(8.0)) * d - lit(4.0)) * lit(-0.75);
        match self.mode {
            InterpolateMode::Nearest => vec![(place.detach().round(), place.round() * lit(0.0) + lit(1.0))],
            InterpolateMode::Bilinear => vec![(below.clone(), past.complement()), (below + lit(1.0), past)],
            _ => {
                let weights = [
                    far(&past + lit(1.0)),
                    near(past.clone()),
                    near(past.complement()),
                    far(past.complement() + lit(1.0)),
                ];
                (-1..3).map(|offset| self.padded(&below + lit(offset.into()), size)).zip(weights).collect()
            }
        }
    }
}

/// Folded into `0..=span`.
fn reflected(place: &Tensor, span: f64) -> Tensor {
    let within = place.abs().fmod(2.0 * span);
    within.lt(span).if_else(&within, 2.0 * span - &within)
}

/// Reads `[batch, channels, height, width]` at the places in a `grid` of `[batch, rows, columns, 2]`, and gives
/// `[batch, channels, rows, columns]`. A place is its x and then its y, each from -1 to 1. Both operands get gradients.
#[track_caller]
pub fn grid_sample(input: &Tensor, grid: &Tensor, options: GridSampleOptions) -> Tensor {
    let (_op, mode) = (enter("grid_sample"), options.mode);
    let (&[batch, channels, height @ (1..), width @ (1..)], &[grids, rows, columns, 2]) = (input.shape(), grid.shape())
    else {
        fail!(
            "{:?} and {:?} must be [batch, channels, height, width] and [batch, rows, columns, 2]",
            input.shape(),
            grid.shape()
        )
    };
    require!(batch == grids, "the input has a batch of {batch}, and the grid of {grids}");
    require!(
        matches!(mode, InterpolateMode::Nearest | InterpolateMode::Bilinear | InterpolateMode::Bicubic),
        "the mode must be Nearest, Bilinear or Bicubic, not {mode:?}"
    );
    input.require_float();
    require_alike(&input.autocast_up(), &grid.autocast_up());
    // With a row for each pixel, one index serves all its channels. A last row of zeros stands for all that is outside.
    let outside = batch * height * width;
    let pixels = input.widened().permute((0, 2, 3, 1)).view(&[outside, channels]).stored();
    let pixels = pixels.shifted(0, 0, outside + 1).stored();

    let places = grid.widened().view(&[batch * rows * columns, 1, 2]);
    let image = Tensor::positions(batch, input.device()).view(&[batch, 1]).broadcast(&[batch, rows * columns]);
    let first_row = image.view(&[batch * rows * columns, 1]) * height;
    let [across, down] = [(0, width), (1, height)].map(|(axis, size)| {
        let taps = options.taps(&places.select(2, axis), size).into_iter().map(|(pixel, weight)| {
            let is_inside = pixel.ge(lit(0.0)).both(&pixel.lt(size));
            (pixel.only_where(&is_inside).to_dtype(DType::I64), is_inside, weight)
        });
        taps.collect::<Vec<_>>()
    });
    let terms = down.iter().flat_map(|row| across.iter().map(move |column| (row, column))).map(|(row, column)| {
        let index = row.1.both(&column.1).if_else((&first_row + &row.0) * width + &column.0, outside).stored();
        pixels.gathered(0, &index.broadcast(&[batch * rows * columns, channels])) * (&row.2 * &column.2).stored()
    });
    let sum = terms.reduce(|sum, term| sum + term).expect("each mode has a tap");
    // Each tap reads the gradient, which is turned to this order once.
    let sum = Tensor::record(sum.value.clone()).linear(&sum, Tensor::stored).done();
    sum.view(&[batch, rows, columns, channels]).permute((0, 3, 1, 2)).to_dtype(input.autocast_up_dtype())
}
