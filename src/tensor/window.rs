//! Sliding windows, on which pooling and convolution are built.

use super::{
    Dim, Dims, Tensor,
    arguments::{checked, sealed::Integers},
};
use crate::{
    ir::op::Window,
    layout::{Sizes, resized},
    origin::{enter, require},
};

/// A kernel size, stride, padding or dilation as it was given: one number, or one for each spatial dimension.
#[derive(Clone, Debug)]
pub(crate) struct PerAxis(Integers);

impl PerAxis {
    pub fn new(numbers: impl Dims) -> PerAxis {
        PerAxis(numbers.integers())
    }

    /// A number for each of `axes` dimensions, none below `least`.
    #[track_caller]
    pub fn get(&self, name: &str, axes: usize, least: i64) -> Sizes {
        let numbers = &self.0;
        require!(
            numbers.len() == 1 || numbers.len() == axes,
            "the {name} {numbers:?} must be one number, or one for each of the {axes} spatial dimensions"
        );
        require!(
            numbers.iter().all(|number| (least..=i32::MAX.into()).contains(number)),
            "the {name} {numbers:?} must be at least {least} and below 2^31"
        );
        numbers.iter().cycle().take(axes).map(|&number| number as usize).collect()
    }
}

impl Tensor {
    /// Every run of `size` elements along `dim`, `step` apart. `dim` counts the runs, and a new last dimension holds each.
    #[track_caller]
    pub fn unfold(&self, dim: impl Dim, size: usize, step: usize) -> Tensor {
        let (_op, dim) = (enter("unfold"), self.axis(dim));
        let len = self.shape().get(dim).copied().unwrap_or(1);
        require!(step > 0, "the step must be at least 1");
        require!(size <= len, "a run of {size} does not fit in dimension {dim} of {:?}", self.shape());
        if self.ndim() == 0 {
            return self.view(&[1]).narrow(0, 0, size);
        }
        let count = (len - size) / step + 1;
        checked(&[&resized(self.shape(), dim, count)[..], &[size]].concat());
        let window = Window { len: size, stride: step.min(len.max(1)), padding: 0, dilation: 1 };
        let order: Sizes = (0..=self.ndim()).filter(|&other| other != dim + 1).chain([dim + 1]).collect();
        self.windows(dim, window, count).permute(&*order)
    }

    /// Replaces `dim` by `[count, len]`, with zeros outside this tensor.
    #[track_caller]
    pub(super) fn windows(&self, dim: usize, window: Window, count: usize) -> Tensor {
        let size = self.shape()[dim];
        let recorder = Tensor::record(self.value.windows(dim, window, count));
        recorder.linear(self, move |g| g.overlap_add(dim, window, size)).done()
    }

    /// The transpose of [`Tensor::windows`].
    #[track_caller]
    pub(super) fn overlap_add(&self, dim: usize, window: Window, size: usize) -> Tensor {
        let count = self.shape()[dim];
        let recorder = Tensor::record(self.value.overlap_add(dim, window, size));
        recorder.linear(self, move |g| g.windows(dim, window, count)).done()
    }

    /// Panics unless this is `[batch, channels, ..]` or `[channels, ..]` with `axes` spatial dimensions.
    #[track_caller]
    pub(super) fn require_spatial(&self, axes: usize) {
        let names = ["channels, length", "channels, height, width", "channels, depth, height, width"][axes - 1];
        require!(
            (axes + 1..=axes + 2).contains(&self.ndim()),
            "the input is {:?}, not [batch, {names}] or [{names}]",
            self.shape()
        );
    }
}
