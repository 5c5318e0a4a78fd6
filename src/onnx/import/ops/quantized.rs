//! Quantised ops. Their integer sums are exact.

use super::{
    Operator,
    convolution::{self, convolve},
    many, one,
    products::transposed_if,
};
use crate::{
    DType, Tensor, layout, linear,
    onnx::import::call::{Call, bounded},
    origin::require,
};

const QUANTIZE: &str = "axis block_size output_dtype=dtype precision=dtype saturate";
const DEQUANTIZE: &str = "axis block_size output_dtype=dtype";

pub(super) const OPS: &[Operator] = &[
    one("QuantizeLinear", QUANTIZE, quantize),
    one("com.microsoft.QuantizeLinear", QUANTIZE, quantize),
    one("DequantizeLinear", DEQUANTIZE, dequantize),
    one("com.microsoft.DequantizeLinear", DEQUANTIZE, dequantize),
    many("DynamicQuantizeLinear", "", |c| quantize_dynamically(&c.x(0)).into()),
    one("MatMulInteger", "", |c| product(&centred(c, 0, 2, 1), &centred(c, 1, 3, 0))),
    one("QLinearMatMul", "", |c| {
        let scale = float(c, 1, 1) * float(c, 4, 0) / float(c, 6, 1);
        saturated(&(product(&centred(c, 0, 2, 1), &centred(c, 3, 5, 0)).to_dtype(DType::F32) * scale), &c.x(7))
    }),
    one("ConvInteger", convolution::ATTRIBUTES, |c| convolution_sums(c, [0, 2], [1, 3])),
    one("QLinearConv", convolution::ATTRIBUTES, quantized_convolution),
    one("com.microsoft.QLinearAdd", "", |c| saturated(&((real(c, 0) + real(c, 3)) / c.x(6)), &zero(c, 7))),
    one("com.microsoft.QLinearMul", "", |c| saturated(&(real(c, 0) * real(c, 3) / c.x(6)), &zero(c, 7))),
    one("com.microsoft.QLinearSigmoid", "", |c| requantized(c, &real(c, 0).sigmoid())),
    one("com.microsoft.QLinearLeakyRelu", "alpha", |c| requantized(c, &real(c, 0).leaky_relu(c.float("alpha", 0.01)))),
    one("com.microsoft.QLinearGlobalAveragePool", "channels_last=0", |c| {
        requantized(c, &real(c, 0).mean_keepdim(Vec::from_iter(2..c.x(0).ndim())))
    }),
    one("com.microsoft.QLinearConcat", "axis", |c| {
        let parts = Vec::from_iter((2..c.inputs.len()).step_by(3).map(|input| real(c, input)));
        saturated(&(Tensor::cat(&parts, c.int("axis", 0)) / c.x(0)), &c.x(1))
    }),
    one("com.microsoft.QGemm", "alpha transA transB", quantized_gemm),
    one("com.microsoft.MatMulNBits", "K N bits=2|4|8 block_size accuracy_level", packed_product).lacking(&[4], &[]),
];

/// `f32` holds any sum of this many products of two 8-bit differences.
const EXACT_TERMS: usize = 256;

/// An input as `f32`. A vector is along the dimension that has `trailing` after it.
fn float(c: &Call, input: usize, trailing: usize) -> Tensor {
    let x = c.x(input).to_dtype(DType::F32);
    match *x.shape() {
        [1] => x.squeeze(0),
        [len] => x.reshape([vec![len], vec![1; trailing]].concat()),
        _ => x,
    }
}

/// An input less its zero point, as `f32`.
fn centred(c: &Call, input: usize, zero: usize, trailing: usize) -> Tensor {
    let x = c.x(input);
    require!(x.dtype().size() == 1, "input {input} is {}, not of 8 bits", x.dtype());
    c.given(zero).into_iter().fold(x.to_dtype(DType::F32), |x, _| x - float(c, zero, trailing))
}

/// An input that is followed by its scale and zero point.
fn real(c: &Call, input: usize) -> Tensor {
    centred(c, input, input + 2, 0) * float(c, input + 1, 0)
}

fn zero(c: &Call, input: usize) -> Tensor {
    c.optional(input).unwrap_or_else(|| c.full(&[], 0, c.x(0).dtype()))
}

fn saturated(x: &Tensor, zero: &Tensor) -> Tensor {
    let (least, most) = zero.dtype().extremes();
    (x.widened().round() + zero.to_dtype(DType::F32)).clamp(least.to_f64(), most.to_f64()).to_dtype(zero.dtype())
}

/// The result of an op with one operand.
fn requantized(c: &Call, y: &Tensor) -> Tensor {
    saturated(&(y / c.x(3)), &zero(c, 4))
}

/// As `i32`, by matmuls in `f32`, which are far faster than those in integers.
fn product(a: &Tensor, b: &Tensor) -> Tensor {
    let (terms, along) = (a.size(-1), b.ndim().max(2) - 2);
    if terms <= EXACT_TERMS || terms != b.size(along) {
        return a.matmul(b).to_dtype(DType::I32);
    }
    bounded(&[terms]);
    let parts = a.split(EXACT_TERMS, -1).into_iter().zip(b.split(EXACT_TERMS, along));
    parts.map(|(a, b)| a.matmul(&b).to_dtype(DType::I32)).reduce(|sum, part| sum + part).expect("there are terms")
}

/// Each list has the places of an operand, its scale and its zero point.
pub(super) fn scaled_product(c: &Call, a: [usize; 3], b: [usize; 3]) -> Tensor {
    let sums = product(&centred(c, a[0], a[2], 1), &centred(c, b[0], b[2], 0)).to_dtype(DType::F32);
    (sums * (float(c, a[1], 1) * float(c, b[1], 0))).to_dtype(c.x(b[1]).dtype())
}

pub(super) fn dynamic_product(c: &Call) -> Tensor {
    let [a, scale, zero] = quantize_dynamically(&c.x(0));
    let sums = product(&(a.to_dtype(DType::F32) - zero), &centred(c, 1, 3, 0));
    (sums.to_dtype(DType::F32) * (scale * float(c, 2, 0))).to_dtype(c.x(0).dtype())
}

/// Without a scale for the result, that is `f32`.
fn quantized_gemm(c: &Call) -> Tensor {
    let a = transposed_if(c, "transA", centred(c, 0, 2, 0));
    let b = transposed_if(c, "transB", centred(c, 3, 5, c.flag("transB").into()));
    let sums = c.optional(6).into_iter().fold(product(&a, &b), |sums, bias| sums + bias).to_dtype(DType::F32);
    let y = sums * (float(c, 1, 0) * float(c, 4, 0) * c.float("alpha", 1.0));
    c.optional(7).map_or(y.clone(), |scale| saturated(&(y / scale), &zero(c, 8)))
}

fn convolution_sums(c: &Call, [x, x_zero]: [usize; 2], [weight, weight_zero]: [usize; 2]) -> Tensor {
    let (x, weight) = (centred(c, x, x_zero, 0), centred(c, weight, weight_zero, c.x(weight).ndim().max(1) - 1));
    let dtype = if weight.numel() / weight.size(0).max(1) <= EXACT_TERMS { DType::F32 } else { DType::I32 };
    // A library may sum transformed tiles, which is not exact.
    convolve(c, &x.to_dtype(dtype), &weight.to_dtype(dtype), None).round().to_dtype(DType::I32)
}

fn quantized_convolution(c: &Call) -> Tensor {
    let sums = convolution_sums(c, [0, 2], [3, 5]);
    let axes = sums.ndim() - 2;
    let bias = c.optional(8).map(|bias| bias.reshape([vec![bias.numel()], vec![1; axes]].concat()));
    let sums = bias.into_iter().fold(sums, |sums, bias| sums + bias).to_dtype(DType::F32);
    saturated(&(sums * (float(c, 1, 0) * float(c, 4, axes) / float(c, 6, 0))), &c.x(7))
}

/// A scale or a zero point, made to broadcast to `x`.
fn spread(c: &Call, x: &Tensor, given: &Tensor) -> Tensor {
    if given.numel() == 1 {
        return given.reshape([0; 0]);
    }
    let dim = c.axis(1, x.ndim());
    match c.flag("block_size") {
        true => given.repeat_interleave(c.positive("block_size"), dim).narrow(dim, 0, x.size(dim)),
        false => given.reshape(&layout::resized(&vec![1; x.ndim()], dim, x.size(dim))[..]),
    }
}

fn quantize(c: &Call) -> Tensor {
    let (x, scale) = (c.x(0), c.x(1));
    let zero = c.optional(2).unwrap_or_else(|| c.full(&[], 0, c.dtype("output_dtype").unwrap_or(DType::U8)));
    let precision = c.dtype("precision").unwrap_or(scale.dtype());
    saturated(&(x.to_dtype(precision) / spread(c, &x, &scale).to_dtype(precision)), &spread(c, &x, &zero))
}

fn dequantize(c: &Call) -> Tensor {
    let (x, scale) = (c.x(0), c.x(1));
    let [zero, wide] = [zero(c, 2), scale.clone()].map(|given| spread(c, &x, &given).to_dtype(DType::F32));
    ((x.to_dtype(DType::F32) - zero) * wide).to_dtype(c.place.dtype(c.dtype("output_dtype").unwrap_or(scale.dtype())))
}

/// The `u8`s, their scale and their zero point.
fn quantize_dynamically(x: &Tensor) -> [Tensor; 3] {
    let x = x.to_dtype(DType::F32);
    let (least, most) = (x.min().clamp_max(0), x.max().clamp_min(0));
    let scale = most.eq(&least).if_else(1, (&most - &least) / 255);
    let zero = (-least / &scale).clamp(0, 255).round().to_dtype(DType::U8);
    [saturated(&(x / &scale), &zero), scale, zero]
}

fn packed_product(c: &Call) -> Tensor {
    let [inputs, outputs, block] = ["K", "N", "block_size"].map(|name| c.positive(name));
    let (x, bits, blocks) = (c.x(0), c.int("bits", 4), inputs.div_ceil(block));
    // Each row's first `len` numbers, from the low bits of each byte on.
    let unpacked = |bytes: Tensor, len: usize| {
        let fields = bytes.reshape([outputs as i64, -1, 1]).to_dtype(DType::I32);
        let shifts = (c.positions(8 / bits as usize, 0) * bits).to_dtype(DType::I32);
        fields.bitwise_right_shift(shifts).bitwise_and((1 << bits) - 1).flatten(1, 2).narrow(1, 0, len)
    };
    let zeros = match c.optional(3) {
        Some(zeros) if zeros.dtype() == DType::U8 => unpacked(zeros, blocks).unsqueeze(2),
        Some(zeros) => zeros.reshape([outputs, blocks, 1]),
        None => c.full(&[], 1 << (bits - 1), DType::I32),
    };
    let levels = unpacked(c.x(1), blocks * block).unflatten(1, [blocks, block]) - zeros;
    let weight = (levels * c.x(2).reshape([outputs, blocks, 1])).flatten(1, 2).narrow(1, 0, inputs);
    linear(&x, &weight.to_dtype(x.dtype()), c.optional(5).as_ref())
}
