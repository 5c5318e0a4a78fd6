//! The geometry that convolutions and pools share, and padding.

use crate::{By, DType, PadMode, Tensor, onnx::import::call::Call, origin::require, pad};

/// `pads` are for the last dimensions, and a negative one cuts. No `value` means zeros.
pub(super) fn padded(x: &Tensor, pads: &[[i64; 2]], value: Option<Tensor>) -> Tensor {
    let amounts: Vec<i64> = pads.iter().rev().flatten().copied().collect();
    // Widened first, as a cut may reach into what the other end gains.
    let [gains, cuts] = [i64::max, i64::min].map(|side| amounts.iter().map(|&own| side(own, 0)).collect::<Vec<_>>());
    let zeroed = |x: &Tensor| pad(&pad(x, &gains, PadMode::Constant(0.0)), &cuts, PadMode::Constant(0.0));
    match value.filter(|_| amounts.iter().any(|&amount| amount > 0)) {
        Some(value) => zeroed(&Tensor::ones_like(x).to_dtype(DType::Bool)).if_else(zeroed(x), value),
        None => zeroed(x),
    }
}

/// Each list has an entry for each spatial axis.
pub(super) struct Windows {
    pub sizes: Vec<i64>,
    pub kernel: Vec<i64>,
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub pads: Vec<[i64; 2]>,
}

impl Windows {
    /// The pads are those that are spelled out.
    pub fn given(c: &Call, sizes: &[usize], kernel: Vec<i64>) -> Windows {
        let axes = sizes.len();
        let checked = |name: &str, list: Vec<i64>, len: usize, least: i64| {
            let fits = list.len() == len && list.iter().all(|own| (least..1 << 24).contains(own));
            require!(fits, "the {name} {list:?} must be {len} numbers from {least} to 2^24");
            list
        };
        let list = |name, len, least| checked(name, c.ints(name).map_or(vec![least; len], <[i64]>::to_vec), len, least);
        require!(sizes.iter().all(|&size| size < 1 << 36), "the sizes {sizes:?} are too large");
        let pads = list("pads", 2 * axes, 0);
        Windows {
            sizes: sizes.iter().map(|&size| size as i64).collect(),
            kernel: checked("kernel", kernel, axes, 1),
            strides: list("strides", axes, 1),
            dilations: list("dilations", axes, 1),
            pads: (0..axes).map(|axis| [pads[axis], pads[axes + axis]]).collect(),
        }
    }

    /// Those that slide over `x`, with `auto_pad` applied.
    pub fn over(c: &Call, x: &Tensor, kernel: Vec<i64>) -> Windows {
        let mut windows = Windows::given(c, spatial(x), kernel);
        let mode = c.text("auto_pad", "NOTSET");
        for axis in (0..windows.pads.len()).filter(|_| mode != "NOTSET") {
            let (size, stride) = (windows.sizes[axis], windows.strides[axis]);
            let total = ((size + stride - 1) / stride - 1) * stride + windows.span(axis) - size;
            windows.pads[axis] = halves(if mode == "VALID" { 0 } else { total.max(0) }, mode == "SAME_UPPER");
        }
        windows
    }

    pub fn span(&self, axis: usize) -> i64 {
        (self.kernel[axis] - 1) * self.dilations[axis] + 1
    }

    /// The padding, if it is the same at both ends.
    pub fn even_pads(&self) -> Option<Vec<i64>> {
        self.pads.iter().map(|&[before, after]| (before == after).then_some(before)).collect()
    }

    /// `[.., windows along each axis, elements of a window]`, of a tensor that has been padded.
    pub fn cut(&self, x: &Tensor) -> Tensor {
        let first = x.ndim() - self.sizes.len();
        let cut = (0..self.sizes.len()).fold(x.clone(), |x, axis| {
            let spans = x.unfold(first + axis, self.span(axis) as usize, self.strides[axis] as usize);
            spans.slice((crate::Ellipsis, (..).by(self.dilations[axis])))
        });
        cut.flatten(x.ndim(), -1)
    }
}

/// The sizes after the batch and the channels.
pub(super) fn spatial(x: &Tensor) -> &[usize] {
    require!(x.ndim() >= 3, "{:?} is not [batch, channels, sizes..]", x.shape());
    &x.shape()[2..]
}

/// An odd element goes to the end if `upper`.
pub(super) fn halves(total: i64, upper: bool) -> [i64; 2] {
    let less = total.div_euclid(2);
    if upper { [less, total - less] } else { [total - less, less] }
}
