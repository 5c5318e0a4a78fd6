//! Changes of colour. A factor is a number, or a tensor that broadcasts to the images.

use super::{pixels, to_float};
use crate::{
    AvgPoolOptions, DType, Operand, Tensor, avg_pool2d,
    origin::{enter, require},
};

/// A number for each channel, made on the device.
#[track_caller]
fn per_channel(images: &Tensor, numbers: &[f64]) -> Tensor {
    let channel = Tensor::positions(numbers.len(), images.device()).reshape((-1, 1, 1));
    let zeros = Tensor::zeros_like(&channel).to_dtype(images.dtype());
    numbers.iter().enumerate().fold(zeros, |all, (at, &number)| all.masked_fill(&channel.eq(at), number))
}

/// `(x - mean) / std`, with a number for each channel: torchvision's `Normalize`.
#[track_caller]
pub fn standardize(images: &Tensor, mean: impl AsRef<[f64]>, std: impl AsRef<[f64]>) -> Tensor {
    let (_op, x, [mean, std]) = (enter("standardize"), to_float(images), [mean.as_ref(), std.as_ref()]);
    require!(
        [mean.len(), std.len()] == [x.size(-3); 2],
        "{mean:?} and {std:?} are not for the channels of {:?}",
        x.shape()
    );
    (&x - per_channel(&x, mean)) / per_channel(&x, std)
}

#[track_caller]
fn in_colour(images: &Tensor) -> (Tensor, bool) {
    let x = to_float(images);
    require!([1, 3].contains(&x.size(-3)), "{:?} has neither one channel nor three", x.shape());
    (x, images.size(-3) == 3)
}

/// The luma of ITU-R 601, in one channel.
#[track_caller]
pub fn grayscale(images: &Tensor) -> Tensor {
    let (_op, (x, has_colour)) = (enter("grayscale"), in_colour(images));
    if has_colour { x.narrow(-3, 0, 1) * 0.2989 + x.narrow(-3, 1, 1) * 0.587 + x.narrow(-3, 2, 1) * 0.114 } else { x }
}

/// From `plain` at a factor of zero to `x` at one, and beyond.
#[track_caller]
fn blend(plain: Tensor, x: &Tensor, factor: impl Operand) -> Tensor {
    ((x - &plain) * factor + plain).clamp(0, 1)
}

/// Black at a factor of zero.
#[track_caller]
pub fn adjust_brightness(images: &Tensor, factor: impl Operand) -> Tensor {
    let _op = enter("adjust_brightness");
    (to_float(images) * factor).clamp(0, 1)
}

/// The mean grey at a factor of zero.
#[track_caller]
pub fn adjust_contrast(images: &Tensor, factor: impl Operand) -> Tensor {
    let _op = enter("adjust_contrast");
    blend(grayscale(images).mean_keepdim((-2, -1)), &to_float(images), factor)
}

/// Grey at a factor of zero.
#[track_caller]
pub fn adjust_saturation(images: &Tensor, factor: impl Operand) -> Tensor {
    let _op = enter("adjust_saturation");
    blend(grayscale(images), &to_float(images), factor)
}

/// Blurred at a factor of zero, but for the outermost pixels.
#[track_caller]
pub fn adjust_sharpness(images: &Tensor, factor: impl Operand) -> Tensor {
    let (_op, x) = (enter("adjust_sharpness"), to_float(images));
    let means = avg_pool2d(&x.flatten(0, -3), 3, AvgPoolOptions::new().stride(1).padding(1)).reshape(x.shape());
    let [rows, columns] = pixels(&x);
    let is_inner = rows
        .gt(0)
        .logical_and(rows.lt(x.size(-2) as i64 - 1))
        .logical_and(columns.gt(0).logical_and(columns.lt(x.size(-1) as i64 - 1)));
    blend(is_inner.if_else((means * 9.0 + &x * 4.0) / 13.0, &x), &x, factor)
}

/// Turns each hue by this share of the colour wheel.
#[track_caller]
pub fn adjust_hue(images: &Tensor, turn: impl Operand) -> Tensor {
    let (_op, (x, has_colour)) = (enter("adjust_hue"), in_colour(images));
    if !has_colour {
        return x;
    }
    let [red, green, blue] = [0, 1, 2].map(|channel| x.narrow(-3, channel, 1));
    let value = red.maximum(&green).maximum(&blue);
    let chroma = &value - red.minimum(&green).minimum(&blue);
    let share = |a: &Tensor, b: &Tensor| (a - b) / chroma.masked_fill(&chroma.eq(0), 1);
    let sixths = value
        .eq(&red)
        .if_else(share(&green, &blue), value.eq(&green).if_else(share(&blue, &red) + 2.0, share(&red, &green) + 4.0));
    let place = ((sixths / 6.0 + turn) * 6.0 + per_channel(&x, &[5.0, 3.0, 1.0])).remainder(6.0);
    value - chroma * place.minimum(4.0 - &place).clamp(0, 1)
}

/// Keeps so many of each value's eight bits.
#[track_caller]
pub fn posterize(images: &Tensor, bits: u32) -> Tensor {
    let (_op, step) = (enter("posterize"), f64::from(256 >> bits.min(8)));
    ((to_float(images) * 255.0).round() / step).floor() * step / 255.0
}

/// Inverts each value from the threshold on.
#[track_caller]
pub fn solarize(images: &Tensor, threshold: f64) -> Tensor {
    let (_op, x) = (enter("solarize"), to_float(images));
    x.ge(threshold).if_else(1.0 - &x, &x)
}

/// Stretches each channel to reach zero and one.
#[track_caller]
pub fn autocontrast(images: &Tensor) -> Tensor {
    let (_op, x) = (enter("autocontrast"), to_float(images));
    let (least, most) = (x.min_keepdim((-2, -1)), x.max_keepdim((-2, -1)));
    least.eq(&most).if_else(&x, (&x - &least) / (&most - &least))
}

/// Spreads each channel's 256 levels so that they are about equally common.
#[track_caller]
pub fn equalize(images: &Tensor) -> Tensor {
    let (_op, x) = (enter("equalize"), to_float(images));
    let levels = (x.nan_to_num(0.0, None, None).clamp(0, 1) * 255.0).round().to_dtype(DType::I32).flatten(-2, -1);
    let none = Tensor::zeros_like(&levels.narrow(-1, 0, 1)).repeat_interleave(256, -1);
    let counts = none.scatter_add(-1, &levels, &Tensor::ones_like(&levels));
    // As in Pillow, the brightest level does not count.
    let step = levels.lt(levels.max_keepdim(-1)).sum_keepdim(-1).div_floor(255);
    let table = (counts.cumsum(-1) - counts + step.div_floor(2)).div_floor(step.maximum(1)).minimum(255);
    (step.eq(0).if_else(&levels, table.gather(-1, &levels)).to_dtype(x.dtype()) / 255.0).reshape(x.shape())
}
