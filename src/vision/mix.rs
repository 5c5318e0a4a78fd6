//! Mixing each image of a batch with the one before it, and their labels likewise.

use super::{pixels, to_float};
use crate::{
    Tensor,
    distributions::{Beta, Distribution},
    one_hot,
    origin::{enter, require},
};

/// The images as floats, the labels as probabilities, and the share that each keeps of its own.
#[track_caller]
fn prepare(images: &Tensor, labels: &Tensor, classes: usize, alpha: f64) -> (Tensor, Tensor, f64) {
    let x = to_float(images);
    let labels = if labels.dtype().is_float() { labels.clone() } else { one_hot(labels, classes).to_dtype(x.dtype()) };
    require!(
        x.ndim() == 4 && labels.shape() == [x.size(0), classes],
        "{:?} is no batch of images with a label for each",
        x.shape()
    );
    (x, labels, Beta::new(alpha, alpha).sample(&[]).item())
}

#[track_caller]
fn mixed(x: &Tensor, own: f64) -> Tensor {
    x * own + x.roll(1, 0) * (1.0 - own)
}

/// Blends the images, by one share from `Beta(alpha, alpha)` (Zhang and others, 2018). The labels are classes or probabilities,
/// and become `[batch, classes]` probabilities, which [`cross_entropy`](crate::cross_entropy) takes.
#[track_caller]
pub fn mixup(images: &Tensor, labels: &Tensor, classes: usize, alpha: f64) -> (Tensor, Tensor) {
    let (_op, (x, labels, own)) = (enter("mixup"), prepare(images, labels, classes, alpha));
    (mixed(&x, own), mixed(&labels, own))
}

/// Likewise, but pastes in one box (Yun and others, 2019). The labels mix by its area.
#[track_caller]
pub fn cutmix(images: &Tensor, labels: &Tensor, classes: usize, alpha: f64) -> (Tensor, Tensor) {
    let (_op, (x, labels, own)) = (enter("cutmix"), prepare(images, labels, classes, alpha));
    let [(in_rows, height), (in_columns, width)] = [(0, -2), (1, -1)].map(|(axis, dim)| {
        let size = x.size(dim) as i64;
        let (centre, reach) =
            (Tensor::randint(0, size, []).item() as i64, (0.5 * (1.0 - own).sqrt() * size as f64) as i64);
        let (place, start, end) = (&pixels(&x)[axis], (centre - reach).max(0), (centre + reach).min(size));
        (place.ge(start).logical_and(place.lt(end)), (end - start) as f64 / size as f64)
    });
    (in_rows.logical_and(in_columns).if_else(x.roll(1, 0), &x), mixed(&labels, 1.0 - height * width))
}
