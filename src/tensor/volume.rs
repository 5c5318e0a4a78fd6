//! Convolutions in three dimensions, as those in two whose channels also hold a window of the depth.

use super::{
    ConvOptions, ConvTransposeOptions, Tensor, arguments::checked, conv_transpose2d, conv2d, matmul::require_alike,
    window::PerAxis,
};
use crate::{
    ir::op::Window,
    origin::{enter, fail, require},
};

/// The input with a batch, the depth's window, and the options of the other two dimensions.
#[track_caller]
fn split(input: &Tensor, weight: &Tensor, options: &ConvOptions) -> (Tensor, Window, ConvOptions) {
    input.require_spatial(3);
    let &[_, _, len @ (1..), _, _] = weight.shape() else {
        fail!("the weight is {:?}, but it must have 5 dimensions and a kernel", weight.shape())
    };
    let (strides, dilations) = (options.stride.get("stride", 3, 1), options.dilation.get("dilation", 3, 1));
    let mut planes = options.clone().stride(&strides[1..]).dilation(&dilations[1..]);
    let mut window = Window { len, stride: strides[0], padding: (len - 1) * dilations[0] / 2, dilation: dilations[0] };
    match &options.padding {
        Some(padding) => {
            let paddings = padding.get("padding", 3, 0);
            (window.padding, planes) = (paddings[0], planes.padding(&paddings[1..]));
        }
        None => {
            require!(window.stride == 1, "`padding_same` needs a stride of 1, not {}", window.stride);
        }
    }
    let x = input.autocast_down();
    (if x.ndim() == 4 { x.unsqueeze(0) } else { x.into_owned() }, window, planes)
}

#[track_caller]
fn require_channels(input: &Tensor, weight: &Tensor, channels: usize) {
    let (own, shape) = (input.size(-4), input.shape());
    require!(
        own == channels,
        "the input {shape:?} has {own} channels, but the weight {:?} takes {channels}",
        weight.shape()
    );
}

/// Slides a weight of `[outputs, inputs / groups, depth, height, width]` over `[batch, inputs, depth, height, width]`, whose
/// batch may be left out.
#[track_caller]
pub fn conv3d(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
    let (_op, (x, window, planes)) = (enter("conv3d"), split(input, weight, &options));
    require_channels(input, weight, weight.size(1).saturating_mul(options.groups));
    let depth = if options.padding.is_some() { window.count(x.size(2)) } else { x.size(2) };
    require!(
        depth > 0,
        "the weight {:?} is deeper than the input {:?} with its padding",
        weight.shape(),
        input.shape()
    );
    // A window's planes are a group's channels, with those of one plane side by side.
    let channels_last = x.permute((0, 2, 3, 4, 1)).stored().permute((0, 4, 1, 2, 3));
    let windows = channels_last.windows(2, window, depth).unflatten(1, (options.groups, weight.size(1)));
    let slabs = windows.permute([0, 3, 1, 4, 2, 5, 6]).flatten(2, 4).flatten(0, 1);
    let y = conv2d(&slabs, &weight.transpose(1, 2).flatten(1, 2), bias, planes)
        .unflatten(0, (x.size(0), depth))
        .transpose(1, 2);
    y.view(&y.shape()[5 - input.ndim()..])
}

/// The transpose of [`conv3d`], with a weight of `[inputs, outputs / groups, depth, height, width]`.
#[track_caller]
pub fn conv_transpose3d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvTransposeOptions,
) -> Tensor {
    let (_op, (x, window, forward)) = (enter("conv_transpose3d"), split(input, weight, &options.forward));
    require_channels(input, weight, weight.size(0));
    let extras = options.output_padding.unwrap_or(PerAxis::new(0)).get("output padding", 3, 0);
    require!(
        extras[0] < window.stride.max(window.dilation),
        "the output padding {} must be less than the stride or the dilation",
        extras[0]
    );
    let whole = x.size(2).checked_sub(1).map_or(0, |steps| steps * window.stride + window.span() + extras[0]);
    require!(
        whole > 2 * window.padding,
        "a padding of {} leaves nothing of the input {:?}",
        window.padding,
        input.shape()
    );
    let planes = ConvTransposeOptions { forward, output_padding: Some(PerAxis::new(&extras[1..])) };
    let slabs = conv_transpose2d(&x.transpose(1, 2).flatten(0, 1), &weight.flatten(1, 2), None, planes);
    let slabs = slabs.unflatten(1, (slabs.size(1) / window.len, window.len)).unflatten(0, (x.size(0), x.size(2)));
    checked(&[slabs.size(0), slabs.size(2), whole, slabs.size(4), slabs.size(5)]);
    let mut y = slabs.transpose(1, 2).overlap_add(2, window, whole - 2 * window.padding);
    if let Some(bias) = bias.map(Tensor::autocast_down) {
        require_alike(&y, &bias);
        require!(bias.shape() == [y.size(1)], "the bias is {:?}, but it must be [{}]", bias.shape(), y.size(1));
        y += bias.view(&[bias.numel(), 1, 1, 1]);
    }
    y.view(&y.shape()[5 - input.ndim()..])
}

/// The windows that [`conv2d`] would see, each as a column: from `[batch, channels, height, width]`, whose batch may be left
/// out, to `[batch, channels · kernel, windows]`. It takes the options' stride, padding and dilation.
#[track_caller]
pub fn unfold(input: &Tensor, kernel: impl super::Dims, options: ConvOptions) -> Tensor {
    let (_op, mut x) = (enter("unfold"), input.clone());
    input.require_spatial(2);
    let Some(padding) = &options.padding else { fail!("give the padding as a number") };
    let (lens, paddings) = (PerAxis::new(kernel).get("kernel", 2, 1), padding.get("padding", 2, 0));
    let (strides, dilations) = (options.stride.get("stride", 2, 1), options.dilation.get("dilation", 2, 1));
    for at in [1, 0] {
        let window = Window { len: lens[at], stride: strides[at], padding: paddings[at], dilation: dilations[at] };
        let dim = input.ndim() - 2 + at;
        let count = window.count(input.shape()[dim]);
        require!(count > 0, "a kernel of {lens:?} does not fit in {:?} with padding {paddings:?}", input.shape());
        x = x.windows(dim, window, count);
    }
    x.movedim((-3, -1), (-4, -3)).flatten(-2, -1).flatten(-4, -2)
}
