//! Convolutions and their transposes.

use super::{Dims, Tensor, arguments::checked, matmul::require_alike, modes::Modes, window::PerAxis};
use crate::{
    ir::op::{Convolution, ConvolutionPart},
    layout::Sizes,
    origin::{enter, require},
};

/// The keyword arguments of [`conv2d`] and its kin. A size is one number, or one for each spatial dimension.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvOptions {
    pub(super) stride: PerAxis,
    /// `None` keeps the size.
    pub(super) padding: Option<PerAxis>,
    pub(super) dilation: PerAxis,
    pub(super) groups: usize,
}

impl ConvOptions {
    /// A stride and a dilation of one, no padding, and one group.
    pub fn new() -> ConvOptions {
        ConvOptions { stride: PerAxis::new(1), padding: Some(PerAxis::new(0)), dilation: PerAxis::new(1), groups: 1 }
    }

    /// The step from one window to the next.
    pub fn stride(self, stride: impl Dims) -> ConvOptions {
        ConvOptions { stride: PerAxis::new(stride), ..self }
    }

    /// The zeros added at both ends. None, the default, is PyTorch's `"valid"`.
    pub fn padding(self, padding: impl Dims) -> ConvOptions {
        ConvOptions { padding: Some(PerAxis::new(padding)), ..self }
    }

    /// The padding that keeps the input's size, with an odd zero at the end. The stride must be one.
    pub fn padding_same(self) -> ConvOptions {
        ConvOptions { padding: None, ..self }
    }

    /// The step from one element of a window to the next.
    pub fn dilation(self, dilation: impl Dims) -> ConvOptions {
        ConvOptions { dilation: PerAxis::new(dilation), ..self }
    }

    /// Cuts the input's and the result's channels into this many groups, each convolved alone.
    pub fn groups(self, groups: usize) -> ConvOptions {
        ConvOptions { groups, ..self }
    }

    #[track_caller]
    pub(crate) fn dilations(&self, axes: usize) -> Sizes {
        self.dilation.get("dilation", axes, 1)
    }
}

impl Default for ConvOptions {
    fn default() -> ConvOptions {
        ConvOptions::new()
    }
}

/// The keyword arguments of [`conv_transpose2d`] and its kin: those of the convolution that is transposed.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConvTransposeOptions {
    pub(super) forward: ConvOptions,
    pub(super) output_padding: Option<PerAxis>,
}

impl ConvTransposeOptions {
    /// A stride and a dilation of one, no padding, and one group.
    pub fn new() -> ConvTransposeOptions {
        ConvTransposeOptions::default()
    }

    /// The step in the result from one element of the input to the next.
    pub fn stride(self, stride: impl Dims) -> ConvTransposeOptions {
        ConvTransposeOptions { forward: self.forward.stride(stride), ..self }
    }

    /// What is cut from both ends of the result.
    pub fn padding(self, padding: impl Dims) -> ConvTransposeOptions {
        ConvTransposeOptions { forward: self.forward.padding(padding), ..self }
    }

    /// What is added to the result's size, at the end. It must be less than the stride or the dilation.
    pub fn output_padding(self, padding: impl Dims) -> ConvTransposeOptions {
        ConvTransposeOptions { output_padding: Some(PerAxis::new(padding)), ..self }
    }

    /// The step in the result from one element of the kernel to the next.
    pub fn dilation(self, dilation: impl Dims) -> ConvTransposeOptions {
        ConvTransposeOptions { forward: self.forward.dilation(dilation), ..self }
    }

    /// Cuts the input's and the result's channels into this many groups, each convolved alone.
    pub fn groups(self, groups: usize) -> ConvTransposeOptions {
        ConvTransposeOptions { forward: self.forward.groups(groups), ..self }
    }
}

/// Slides a weight of `[outputs, inputs / groups, size]` over `[batch, inputs, length]`, whose batch may be left out.
#[track_caller]
pub fn conv1d(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
    let _op = enter("conv1d");
    Problem::new(input, weight, 1, &options).forward(bias, options.padding.is_none())
}

/// Slides a weight of `[outputs, inputs / groups, height, width]` over `[batch, inputs, height, width]`, whose batch
/// may be left out. As in PyTorch, the kernel is not flipped.
///
/// It follows [`autocast`](crate::autocast) and [`allow_tf32`](crate::allow_tf32), and on CUDA runs in cuDNN if that is
/// installed.
#[track_caller]
pub fn conv2d(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
    let _op = enter("conv2d");
    Problem::new(input, weight, 2, &options).forward(bias, options.padding.is_none())
}

/// The transpose of [`conv1d`], with a weight of `[inputs, outputs / groups, size]`.
#[track_caller]
pub fn conv_transpose1d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvTransposeOptions,
) -> Tensor {
    let _op = enter("conv_transpose1d");
    Problem::new(input, weight, 1, &options.forward).transposed(bias, options.output_padding)
}

/// The transpose of [`conv2d`], with a weight of `[inputs, outputs / groups, height, width]`.
#[track_caller]
pub fn conv_transpose2d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvTransposeOptions,
) -> Tensor {
    let _op = enter("conv_transpose2d");
    Problem::new(input, weight, 2, &options.forward).transposed(bias, options.output_padding)
}

/// A user's operands, and the same with a batch and two spatial dimensions.
struct Problem<'a> {
    input: &'a Tensor,
    weight: &'a Tensor,
    x: Tensor,
    w: Tensor,
    axes: usize,
    convolution: Convolution,
}

/// A number for the height and one for the width. One spatial dimension is a width, under a height of one.
#[track_caller]
fn pair(numbers: &PerAxis, name: &str, axes: usize, least: u32) -> [u32; 2] {
    let numbers = numbers.get(name, axes, least.into());
    [if axes == 2 { numbers[0] as u32 } else { least }, numbers[axes - 1] as u32]
}

impl<'a> Problem<'a> {
    #[track_caller]
    fn new(input: &'a Tensor, weight: &'a Tensor, axes: usize, options: &ConvOptions) -> Problem<'a> {
        input.require_spatial(axes);
        let (shape, groups) = (weight.shape(), options.groups);
        require!(shape.len() == axes + 2, "the weight is {shape:?}, but it must have {} dimensions", axes + 2);
        require!(!shape[2..].contains(&0), "the weight {shape:?} has an empty kernel");
        require!(
            (1..1 << 31).contains(&groups) && shape[0] % groups == 0,
            "{groups} groups do not divide the first dimension of the weight {shape:?}"
        );
        let (x, w) = (input.autocast_down(), weight.autocast_down());
        require_alike(&x, &w);
        require!(x.dtype() != crate::dtype::DType::Bool, "bool tensors cannot be convolved. Cast them first");
        let [x, w] = [x, w].map(|x| if axes == 1 { x.unsqueeze(-2) } else { x.into_owned() });
        let convolution = Convolution {
            stride: pair(&options.stride, "stride", axes, 1),
            padding: options.padding.as_ref().map_or([0; 2], |padding| pair(padding, "padding", axes, 0)),
            dilation: pair(&options.dilation, "dilation", axes, 1),
            groups: groups as u32,
            tf32: Modes::current().tf32,
        };
        Problem { input, weight, x: if x.ndim() == 3 { x.unsqueeze(0) } else { x }, w, axes, convolution }
    }

    #[track_caller]
    fn require_channels(&self, channels: usize) {
        require!(
            self.x.shape()[1] == channels,
            "the input {:?} has {} channels, but the weight {:?} in {} group(s) takes {channels}",
            self.input.shape(),
            self.x.shape()[1],
            self.weight.shape(),
            self.convolution.groups
        );
    }

    #[track_caller]
    fn forward(mut self, bias: Option<&Tensor>, same: bool) -> Tensor {
        self.require_channels(self.w.shape()[1] * self.convolution.groups as usize);
        let mut shape = [self.x.shape()[0], self.w.shape()[0], 0, 0];
        for axis in 0..2 {
            let (dim, window) = (2 + axis, self.convolution.window(axis, self.w.shape()));
            if same {
                require!(window.stride == 1, "`padding_same` needs a stride of 1, not {}", window.stride);
                require!(window.span() < 1 << 31, "the dilated kernel spans 2^31 elements or more");
                self.convolution.padding[axis] = ((window.span() - 1) / 2) as u32;
                self.x = self.x.shifted(dim, 0, self.x.shape()[dim] + (window.span() - 1) % 2);
            }
            shape[dim] = self.convolution.window(axis, self.w.shape()).count(self.x.shape()[dim]);
            require!(
                shape[dim] > 0,
                "the weight {:?} spans {} elements, more than the input {:?} has with its padding of {}",
                self.weight.shape(),
                window.span(),
                self.input.shape(),
                window.padding
            );
        }
        self.finish(convolve(self.convolution, ConvolutionPart::Output, [&self.x, &self.w], &checked(&shape)), bias)
    }

    #[track_caller]
    fn transposed(mut self, bias: Option<&Tensor>, output_padding: Option<PerAxis>) -> Tensor {
        self.require_channels(self.w.shape()[0]);
        let extra = pair(&output_padding.unwrap_or(PerAxis::new(0)), "output padding", self.axes, 0);
        let mut shape = [self.x.shape()[0], self.w.shape()[1] * self.convolution.groups as usize, 0, 0];
        for (axis, extra) in extra.into_iter().enumerate() {
            let (dim, window, extra) = (2 + axis, self.convolution.window(axis, self.w.shape()), extra as usize);
            require!(
                extra < window.stride.max(window.dilation),
                "the output padding {extra} must be less than the stride {} or the dilation {}",
                window.stride,
                window.dilation
            );
            let whole =
                self.x.shape()[dim].checked_sub(1).map_or(0, |steps| steps * window.stride + window.span() + extra);
            require!(
                whole > 2 * window.padding,
                "a padding of {} leaves nothing of the input {:?} and the weight {:?}",
                window.padding,
                self.input.shape(),
                self.weight.shape()
            );
            shape[dim] = whole - 2 * window.padding;
            // Output padding of a stride or more makes room for more windows than there are.
            self.x = self.x.shifted(dim, 0, window.count(shape[dim]));
        }
        self.finish(convolve(self.convolution, ConvolutionPart::InputGrad, [&self.x, &self.w], &checked(&shape)), bias)
    }

    /// Adds the bias, and drops the dimensions that the user's input did not have.
    #[track_caller]
    fn finish(&self, mut y: Tensor, bias: Option<&Tensor>) -> Tensor {
        let &[batch, channels, height, width] = y.shape() else { unreachable!("a convolution has four dimensions") };
        if let Some(bias) = bias.map(Tensor::autocast_down) {
            require_alike(&y, &bias);
            require!(
                *bias.shape() == [channels],
                "the bias is {:?}, but the weight {:?} needs [{channels}]",
                bias.shape(),
                self.weight.shape()
            );
            y += bias.view(&[channels, 1, 1]);
        }
        let shape: &[usize] =
            if self.axes == 1 { &[batch, channels, width] } else { &[batch, channels, height, width] };
        y.view(&shape[shape.len() - self.input.ndim()..])
    }
}

/// One part of a convolution. Its derivatives are the other two, so they go to any order.
#[track_caller]
fn convolve(convolution: Convolution, part: ConvolutionPart, [a, b]: [&Tensor; 2], shape: &[usize]) -> Tensor {
    use ConvolutionPart::{InputGrad, Output, WeightGrad};
    let [a_shape, b_shape] = [a, b].map(|operand| Sizes::from_slice(operand.shape()));
    let by_a = move |g: &Tensor, [b]: &[Tensor; 1]| match part {
        Output => convolve(convolution, InputGrad, [g, b], &a_shape),
        InputGrad => convolve(convolution, Output, [g, b], &a_shape),
        WeightGrad => convolve(convolution, InputGrad, [b, g], &a_shape),
    };
    let by_b = move |g: &Tensor, [a]: &[Tensor; 1]| match part {
        Output => convolve(convolution, WeightGrad, [a, g], &b_shape),
        InputGrad => convolve(convolution, WeightGrad, [g, a], &b_shape),
        WeightGrad => convolve(convolution, Output, [a, g], &b_shape),
    };
    Tensor::record(convolution.record(part, [&a.value, &b.value], shape)).wrt(a, [b], by_a).wrt(b, [a], by_b).done()
}
