//! Changes of size and of place.

use super::{draw, pixels, to_float};
use crate::{
    DType, Dims, InterpolateMode, InterpolateOptions, PadMode, Tensor, interpolate,
    origin::{enter, require, require_fraction},
    pad,
    tensor::PerAxis,
};

#[track_caller]
fn sides(size: impl Dims) -> [usize; 2] {
    let size = PerAxis::new(size).get("size", 2, 1);
    [size[0], size[1]]
}

/// To a size, which is one number or the height and the width. It is bilinear and antialiased.
#[track_caller]
pub fn resize(images: &Tensor, size: impl Dims) -> Tensor {
    let (_op, x, size) = (enter("resize"), to_float(images), sides(size));
    let options = InterpolateOptions::new().size(size).mode(InterpolateMode::Bilinear).antialias(true);
    interpolate(&x.flatten(0, -3).unsqueeze(0), options).reshape([&x.shape()[..x.ndim() - 2], &size].concat())
}

/// Likewise, without stretching.
#[track_caller]
pub fn resize_shorter_side(images: &Tensor, side: usize) -> Tensor {
    let (_op, x) = (enter("resize_shorter_side"), to_float(images));
    resize(&x, [-2, -1].map(|dim| x.size(dim) * side / x.size(-2).min(x.size(-1)).max(1)))
}

/// The centre, with black where an image is smaller.
#[track_caller]
pub fn center_crop(images: &Tensor, size: impl Dims) -> Tensor {
    let (_op, x, [height, width]) = (enter("center_crop"), to_float(images), sides(size));
    let amounts = [(width, -1), (height, -2)].map(|(side, dim)| {
        let added = side as i64 - x.size(dim) as i64;
        let before = if added > 0 { added / 2 } else { (added as f64 / 2.0).round_ties_even() as i64 };
        [before, added - before]
    });
    pad(&x, amounts.concat(), PadMode::Constant(0.0))
}

/// A random part of each image, once it has this much black on every side.
#[track_caller]
pub fn random_crop(images: &Tensor, size: impl Dims, padding: usize) -> Tensor {
    let (_op, size) = (enter("random_crop"), sides(size));
    let mut x = pad(&to_float(images), [padding; 4], PadMode::Constant(0.0));
    require!(
        size[0] <= x.size(-2) && size[1] <= x.size(-1),
        "{size:?} does not fit in {:?} with its padding",
        images.shape()
    );
    for (dim, side, shape) in [(-2, size[0], (-1, 1)), (-1, size[1], (1, -1))] {
        let room = x.size(dim) - side;
        let start = draw(&x, 0.0, room as f64 + 1.0).to_dtype(DType::I64).minimum(room);
        x = x.take_along_dim(&(start + Tensor::positions(side, x.device()).reshape(shape)), dim);
    }
    x
}

/// Mirrors each image with a chance of one half. To mirror all, use `flip(-1)`.
#[track_caller]
pub fn random_horizontal_flip(images: &Tensor) -> Tensor {
    let (_op, x) = (enter("random_horizontal_flip"), to_float(images));
    draw(&x, 0.0, 1.0).lt(0.5).if_else(x.flip(-1), &x)
}

/// With a chance of `p`, zeroes a box of 2% to a third of each image (Zhong and others, 2017).
#[track_caller]
pub fn random_erasing(images: &Tensor, p: f64) -> Tensor {
    let (_op, x) = (enter("random_erasing"), to_float(images));
    require_fraction("probability", p);
    let (area, ratio) = (draw(&x, 0.02, 0.33) * (x.size(-2) * x.size(-1)), draw(&x, 0.3f64.ln(), 3.3f64.ln()).exp());
    let mut is_erased = draw(&x, 0.0, 1.0).lt(p);
    for ((place, square), dim) in pixels(&x).into_iter().zip([&area * &ratio, area / ratio]).zip([-2, -1]) {
        let side = square.sqrt().round().minimum(x.size(dim));
        let start = (draw(&x, 0.0, 1.0) * (x.size(dim) as f64 + 1.0 - &side)).floor();
        is_erased = is_erased.logical_and(place.ge(&start)).logical_and(place.lt(start + side));
    }
    x.masked_fill(&is_erased, 0)
}

/// Each pixel takes the nearest to `matrix · (x, y, 1)`, counted from the centre, or black. The entries are one for each image.
#[track_caller]
pub(super) fn warp(x: &Tensor, matrix: [[Tensor; 3]; 2]) -> Tensor {
    let ([rows, columns], [height, width]) = (pixels(x), [-2, -1].map(|dim| x.size(dim)));
    let [middle_row, middle_column] = [height, width].map(|side| (side as f64 - 1.0) / 2.0);
    let [across, down] = matrix.map(|[a, b, shift]| a * (&columns - middle_column) + b * (&rows - middle_row) + shift);
    let (column, row) = ((across + middle_column).round(), (down + middle_row).round());
    let is_inside = column.ge(0).logical_and(column.lt(width)).logical_and(row.ge(0)).logical_and(row.lt(height));
    let places = is_inside.if_else(row.to_dtype(DType::I64) * width + column.to_dtype(DType::I64), 0).flatten(-2, -1);
    is_inside.if_else(x.flatten(-2, -1).take_along_dim(&places, -1).reshape(x.shape()), 0)
}
