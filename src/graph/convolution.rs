//! Convolution as windows and a matmul, for where no library computes it whole. Results are channels-last.

use super::{Op, Value};
use crate::ir::op::{Convolution, ConvolutionPart};
use smallvec::smallvec;

impl Convolution {
    pub fn record(self, part: ConvolutionPart, [a, b]: [&Value; 2], shape: &[usize]) -> Value {
        if a.numel() == 0 || b.numel() == 0 {
            return Value::constant(0, shape, a.dtype, a.device);
        }
        Value::record(Op::Convolution(self, part), smallvec![a.clone(), b.clone()], shape.into(), a.dtype)
    }

    pub fn decompose(self, part: ConvolutionPart, [a, b]: [&Value; 2], shape: &[usize]) -> Value {
        let [input, weight, output] = part.in_roles([&*a.shape, &*b.shape], shape);
        let (groups, dtype) = (self.groups as usize, a.dtype);
        let (batch, height, width) = (output[0], output[2], output[3]);
        let (pixels, filters, taps) = (batch * height * width, weight[0] / groups, weight[1] * weight[2] * weight[3]);
        let [down, across] = [0, 1].map(|axis| self.window(axis, weight));

        // A matrix for each group: `[pixels, taps]`, `[filters, taps]` and `[pixels, filters]`.
        let of_input = |x: &Value| {
            let windows = x.permute(&[0, 2, 3, 1]).windows(2, across, width).windows(1, down, height);
            let grouped = windows.regrouped(5, 1, &[groups, weight[1]]);
            grouped.permute(&[5, 0, 1, 3, 2, 4, 6]).reshape(&[groups, pixels, taps])
        };
        let of_weight = |w: &Value| w.permute(&[0, 2, 3, 1]).reshape(&[groups, filters, taps]);
        let of_output = |y: &Value| y.permute(&[0, 2, 3, 1]).reshape(&[pixels, groups, filters]).permute(&[1, 0, 2]);
        let channels_last = match part {
            ConvolutionPart::Output => {
                let product = of_input(a).matmul(&of_weight(b).t(), None, dtype, self.tf32);
                product.permute(&[1, 0, 2]).reshape(&[batch, height, width, weight[0]])
            }
            ConvolutionPart::InputGrad => {
                let product = of_output(a).matmul(&of_weight(b), None, dtype.computed_in(), self.tf32);
                let windows = product.reshape(&[groups, batch, height, width, weight[2], weight[3], weight[1]]);
                let windows = windows.permute(&[1, 2, 4, 3, 5, 0, 6]);
                let sums = windows.overlap_add(3, across, input[3]).overlap_add(1, down, input[2]);
                sums.regrouped(3, 2, &[input[1]]).cast(dtype)
            }
            ConvolutionPart::WeightGrad => {
                // Sharing the forward pass's windows would keep many times the input's bytes alive until now.
                let x = if weight[2] * weight[3] > 1 { a.after(&b.signal()) } else { a.clone() };
                let product = of_output(b).t().matmul(&of_input(&x), None, dtype, self.tf32);
                product.reshape(&[weight[0], weight[2], weight[3], weight[1]])
            }
        };
        channels_last.permute(&[0, 3, 1, 2])
    }
}
