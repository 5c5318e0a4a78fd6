//! Fourier transforms, windows and mel filters.

use super::{Operator, one, windows::padded};
use crate::{
    DType, FftOptions, Tensor,
    onnx::import::call::{Call, axis, bounded, dims},
    origin::require,
};
use std::f64::consts::TAU;

pub(super) const OPS: &[Operator] = &[
    one("DFT", "axis inverse onesided", |c| exactly(c, transform)),
    one("STFT", "onesided", |c| exactly(c, short_time)),
    one("HannWindow", "output_datatype=dtype periodic", |c| window(c, [0.5, 0.5, 0.0])),
    one("BlackmanWindow", "output_datatype=dtype periodic", |c| window(c, [0.42, 0.5, 0.08])),
    one("HammingWindow", "output_datatype=dtype periodic alpha beta", |c| {
        let (alpha, beta) = if c.node.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
        window(c, [c.float("alpha", alpha), c.float("beta", beta), 0.0])
    }),
    one("MelWeightMatrix", "output_datatype=dtype", mel),
];

/// In `f64` where the device has it: in `f32` a small bin would carry the rounding of the largest.
fn exactly(c: &Call, transform: fn(&Call, &Tensor) -> Tensor) -> Tensor {
    let x = c.x(0);
    transform(c, &if x.device().has_f64() { x.to_dtype(DType::F64) } else { x.widened() }).to_dtype(x.dtype())
}

/// Along the dimension before the last, which has one real or the two parts of a complex number.
fn fourier(x: &Tensor, len: Option<usize>, is_inverse: bool, is_one_sided: bool) -> Tensor {
    require!([1, 2].contains(&x.size(-1)), "{:?} is neither real nor complex", x.shape());
    let options = len.into_iter().fold(FftOptions::new(), FftOptions::n);
    let complex = || padded(x, &[[0, 2 - x.size(-1) as i64]], None);
    match (is_inverse, is_one_sided) {
        (true, true) => complex().irfft(options).unsqueeze(-1),
        (true, false) => complex().ifft(options),
        (false, true) if x.size(-1) == 1 => x.squeeze(-1).rfft(options),
        (false, true) => complex().fft(options).narrow(-2, 0, len.unwrap_or(x.size(-2)) / 2 + 1),
        (false, false) => complex().fft(options),
    }
}

fn transform(c: &Call, x: &Tensor) -> Tensor {
    let dim = axis(c.integer(2).unwrap_or(c.int("axis", if c.node.opset < 20 { 1 } else { -2 })), x.ndim());
    require!(dim + 1 < x.ndim(), "the last axis cannot be transformed");
    fourier(&x.movedim(dim, -2), c.given(1).map(|_| c.count(1)), c.flag("inverse"), c.flag("onesided")).movedim(-2, dim)
}

fn short_time(c: &Call, x: &Tensor) -> Tensor {
    // PyTorch's exporter gives a real signal no last dimension.
    let x = &if x.ndim() == 2 { x.unsqueeze(2) } else { x.clone() };
    let ([_, samples, _], window) = (dims(x), c.optional(2));
    let len = c.given(3).map(|_| c.count(3)).or(window.as_ref().map(Tensor::numel)).unwrap_or(samples);
    let frames = window.into_iter().fold(x.unfold(1, len, c.count(1)), |frames, window| frames * window);
    fourier(&frames.t(), None, false, c.int("onesided", 1) != 0)
}

/// From numbers that the host has computed in `f64`.
fn table(c: &Call, numbers: Vec<f64>, shape: &[usize]) -> Tensor {
    let dtype = c.place.dtype(c.dtype("output_datatype").unwrap_or(DType::F32));
    Tensor::from_data(numbers, shape).to_dtype(dtype).to(c.place.device)
}

fn window(c: &Call, [constant, first, second]: [f64; 3]) -> Tensor {
    let len = bounded(&[c.count(0)]);
    let step = TAU / (len as f64 - if c.int("periodic", 1) != 0 { 0.0 } else { 1.0 });
    let at = |at: usize| constant - first * (step * at as f64).cos() + second * (2.0 * step * at as f64).cos();
    table(c, (0..len).map(at).collect(), &[len])
}

/// The standard puts each triangle's corners on whole bins.
fn mel(c: &Call) -> Tensor {
    let (filters, len) = (c.count(0), c.count(1));
    let [rate, low, high] = [2, 3, 4].map(|input| c.datum(input).number().to_f64());
    let [low, high] = [low, high].map(|hertz| 2595.0 * (1.0 + hertz / 700.0).log10());
    let corner = |at: usize| {
        let mel = low + at as f64 * (high - low) / (filters as f64 + 2.0);
        ((len as f64 + 1.0) * 700.0 * (10f64.powf(mel / 2595.0) - 1.0) / rate).floor()
    };
    let weight = |place: usize| {
        let (bin, [left, centre, right]) = ((place / filters) as f64, [0, 1, 2].map(|at| corner(place % filters + at)));
        let slope = if bin < centre { (bin - left) / (centre - left) } else { (right - bin) / (right - centre) };
        if bin == centre { 1.0 } else { slope.max(0.0) }
    };
    let shape = [len / 2 + 1, filters];
    table(c, (0..bounded(&shape)).map(weight).collect(), &shape)
}
