//! Convolutions, and the sum of image patches.

use super::{
    Operator, many, one,
    windows::{Windows, halves, padded, spatial},
};
use crate::{
    ConvOptions, ConvTransposeOptions, Tensor, conv_transpose1d, conv_transpose2d, conv_transpose3d, conv1d, conv2d,
    conv3d, layout,
    onnx::import::call::{Call, dims},
    origin::{fail, require},
};

pub(super) const ATTRIBUTES: &str =
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape pads strides";

pub(super) const OPS: &[Operator] = &[
    one("Conv", ATTRIBUTES, |c| convolve(c, &c.x(0), &c.x(1), c.optional(2).as_ref())),
    one(
        "ConvTranspose",
        "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape pads strides output_padding output_shape",
        transposed,
    ),
    many("CausalConvWithState", "activation=none|silu|swish dilation", causal),
    one("Col2Im", "dilations pads strides", patches_to_image),
];

fn kernel(weight: &Tensor) -> Vec<i64> {
    spatial(weight).iter().map(|&size| size as i64).collect()
}

fn groups(c: &Call) -> usize {
    c.ints("group").map_or(1, |_| c.positive("group"))
}

pub(super) fn convolve(c: &Call, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let windows = Windows::over(c, x, kernel(weight));
    let options = ConvOptions::new().stride(&windows.strides).dilation(&windows.dilations).groups(groups(c));
    let (x, options) = match windows.even_pads() {
        Some(pads) => (x.clone(), options.padding(pads)),
        None => (padded(x, &windows.pads, None), options),
    };
    match windows.sizes.len() {
        1 => conv1d(&x, weight, bias, options),
        2 => conv2d(&x, weight, bias, options),
        3 => conv3d(&x, weight, bias, options),
        axes => fail!("{axes} spatial axes are unsupported"),
    }
}

fn transposed(c: &Call) -> Tensor {
    let (x, weight) = (c.x(0), c.x(1));
    let mut windows = Windows::given(c, spatial(&x), kernel(&weight));
    let (axes, mode) = (windows.sizes.len(), c.text("auto_pad", "NOTSET"));
    let last = |name: &str| {
        let own = c.ints(name)?;
        let fits = own.len() >= axes && own.iter().all(|size| (0..1 << 36).contains(size));
        require!(fits, "the {name} {own:?} must be {axes} sizes");
        Some(&own[own.len() - axes..])
    };
    for axis in 0..axes {
        let (size, stride) = (windows.sizes[axis], windows.strides[axis]);
        let extra = last("output_padding").map_or(0, |extra| extra[axis]);
        let wanted = last("output_shape").map(|sizes| sizes[axis]).or(mode.starts_with("SAME").then(|| size * stride));
        if let Some(wanted) = wanted {
            let total = stride * (size - 1) + extra + windows.span(axis) - wanted;
            windows.pads[axis] = if total < 0 { [0, total] } else { halves(total, mode == "SAME_UPPER") };
        }
        windows.pads[axis][1] -= extra;
    }
    // The op takes even padding. What is left is cut off or added afterwards.
    let even: Vec<i64> = windows.pads.iter().map(|&[before, after]| before.min(after).max(0)).collect();
    let rest: Vec<[i64; 2]> = windows.pads.iter().zip(&even).map(|(pair, even)| pair.map(|own| even - own)).collect();
    let options = ConvTransposeOptions::new().stride(&windows.strides).dilation(&windows.dilations);
    let options = options.groups(groups(c)).padding(even);
    let y = match axes {
        1 => conv_transpose1d(&x, &weight, None, options),
        2 => conv_transpose2d(&x, &weight, None, options),
        3 => conv_transpose3d(&x, &weight, None, options),
        _ => fail!("{axes} spatial axes are unsupported"),
    };
    let along_channels = layout::resized(&vec![1; axes + 1], 0, y.shape()[1]);
    c.optional(2).into_iter().fold(padded(&y, &rest, None), |y, bias| y + bias.reshape(&along_channels[..]))
}

fn causal(c: &Call) -> Vec<Tensor> {
    let (x, weight, dilation) = (c.x(0), c.x(1), c.ints("dilation").map_or(1, |_| c.positive("dilation")));
    let ([batch, channels, len], [_, _, taps]) = (dims(&x), dims(&weight));
    let history = taps.saturating_sub(1).saturating_mul(dilation);
    let past = c.optional(3).unwrap_or_else(|| c.full(&[batch, channels, history], 0, x.dtype()));
    require!(past.shape() == [batch, channels, history], "the state {:?} must hold {history} samples", past.shape());
    let whole = Tensor::cat(&[&past, &x], 2);
    let (options, bias) = (ConvOptions::new().dilation(dilation).groups(channels), c.optional(2).map(|b| b.widened()));
    let y = if len == 0 { x.clone() } else { conv1d(&whole.widened(), &weight.widened(), bias.as_ref(), options) };
    let y = if c.text("activation", "none") == "none" { y } else { y.silu() };
    vec![y.to_dtype(x.dtype()), whole.narrow(2, len, history)]
}

fn patches_to_image(c: &Call) -> Tensor {
    let (x, sizes) = (c.x(0), c.sizes(1));
    let ([batch, rows, patches], windows) = (dims(&x), Windows::given(c, &sizes, c.integers(2).unwrap_or_default()));
    // Each element's pixel, counted from one. The padding goes to a spare pixel before them.
    let pixels = layout::numel(&sizes);
    let targets = windows.cut(&padded(&(c.positions(pixels, 0) + 1).reshape(&sizes), &windows.pads, None));
    let taps = targets.size(-1);
    let channels = rows / taps;
    let terms = x.reshape([batch, channels, taps, patches]).t().flatten(2, 3);
    let sums = c.full(&[batch, channels, pixels + 1], 0, x.dtype()).index_add(2, &targets.flatten(0, -1), &terms);
    sums.narrow(2, 1, pixels).unflatten(2, sizes)
}
