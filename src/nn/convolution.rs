//! The convolution layer.

use crate::{
    ConvOptions, Dims, Forward, Module, Param, Tensor, conv2d,
    origin::{enter, require},
    tensor::PerAxis,
};

/// [`conv2d`] with a weight and a bias of its own. A size is one number, or the height's and the width's.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct Conv2d {
    /// `[outputs, inputs / groups, height, width]`
    pub weight: Param,
    /// `[outputs]`
    pub bias: Option<Param>,
    inputs: usize,
    #[module(skip)]
    options: ConvOptions,
}

impl Conv2d {
    /// With a bias, a stride of one and no padding. Both parameters start uniform within ±1/√(a filter's size).
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, kernel: impl Dims) -> Conv2d {
        let (_op, kernel) = (enter("Conv2d::new"), PerAxis::new(kernel).get("kernel", 2, 1));
        let shape = [outputs, inputs, kernel[0], kernel[1]];
        Conv2d { weight: Param::new(initial(&shape, &shape)), bias: None, inputs, options: ConvOptions::new() }
            .bias(true)
    }

    /// The step from one window to the next.
    #[must_use]
    pub fn stride(self, stride: impl Dims) -> Conv2d {
        Conv2d { options: self.options.stride(stride), ..self }
    }

    /// The zeros added at both ends.
    #[must_use]
    pub fn padding(self, padding: impl Dims) -> Conv2d {
        Conv2d { options: self.options.padding(padding), ..self }
    }

    /// The padding that keeps the input's size. The stride must be one.
    #[must_use]
    pub fn padding_same(self) -> Conv2d {
        Conv2d { options: self.options.padding_same(), ..self }
    }

    /// The step from one element of a window to the next.
    #[must_use]
    pub fn dilation(self, dilation: impl Dims) -> Conv2d {
        Conv2d { options: self.options.dilation(dilation), ..self }
    }

    /// Cuts the channels into groups, each convolved alone. If that changes the weight's shape, the parameters are new.
    #[must_use]
    #[track_caller]
    pub fn groups(mut self, groups: usize) -> Conv2d {
        let (_op, old, inputs) = (enter("Conv2d::groups"), self.weight.tensor(), self.inputs);
        let outputs = old.size(0);
        require!(
            groups > 0 && inputs % groups == 0 && outputs % groups == 0,
            "{groups} groups do not divide both {inputs} inputs and {outputs} outputs"
        );
        self.options = self.options.groups(groups);
        let shape = [outputs, inputs / groups, old.size(2), old.size(3)];
        if old.shape() == shape {
            return self;
        }
        self.weight = Param::new(initial(&shape, &shape).to(old.device()).to_dtype(old.dtype()));
        let has_bias = self.bias.take().is_some();
        self.bias(has_bias)
    }

    /// With a bias or without one.
    #[must_use]
    pub fn bias(self, present: bool) -> Conv2d {
        let weight = self.weight.tensor();
        let fresh =
            || Param::new(initial(&[weight.size(0)], weight.shape()).to(weight.device()).to_dtype(weight.dtype()));
        Conv2d { bias: present.then(|| self.bias.unwrap_or_else(fresh)), ..self }
    }
}

#[track_caller]
fn initial(shape: &[usize], weight: &[usize]) -> Tensor {
    let fan_in: f64 = weight[1..].iter().map(|&size| size as f64).product();
    let bound = if fan_in == 0.0 { 0.0 } else { fan_in.sqrt().recip() };
    Tensor::uniform(shape, -bound, bound)
}

impl Forward for Conv2d {
    fn forward(&self, x: &Tensor) -> Tensor {
        conv2d(x, &self.weight.tensor(), self.bias.as_ref().map(Param::tensor).as_ref(), self.options.clone())
    }
}
