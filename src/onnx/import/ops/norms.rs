//! Normalisation.

use super::{Operator, elementwise::rounded, many, one, windows::padded};
use crate::{
    BatchNormOptions, Buffer, DType, Tensor, batch_norm, group_norm, instance_norm, layer_norm, layout,
    onnx::import::{
        call::{Call, axes},
        datum::Datum,
    },
    origin::require,
    rms_norm,
};

pub(super) const OPS: &[Operator] = &[
    many("BatchNormalization", "epsilon momentum spatial=1 training_mode", batch).lacking(&[], &[3, 4]),
    many("LayerNormalization", "axis epsilon stash_type", layer),
    one("RMSNormalization", "axis epsilon stash_type", rms),
    // onnxruntime's name for it, which it puts in the standard's domain.
    one("SimplifiedLayerNormalization", "axis epsilon stash_type", rms).lacking(&[], &[1]),
    one("InstanceNormalization", "epsilon", |c| instance_norm(&c.x(0), Some(&c.x(1)), Some(&c.x(2)), epsilon(c))),
    one("GroupNormalization", "epsilon num_groups stash_type", group),
    one("MeanVarianceNormalization", "axes epsilon", |c| rounded(c, |x| standardize(c, &x))),
    one("LpNormalization", "axis p=1|2", |c| rounded(c, |x| unit(c, &x))),
    one("LRN", "alpha beta bias size", |c| rounded(c, |x| local_response(c, &x))),
];

fn epsilon(c: &Call) -> f64 {
    c.float("epsilon", 1e-5)
}

/// Mean and biased variance.
fn moments(x: &Tensor, dims: &[usize]) -> [Tensor; 2] {
    let mean = x.mean_keepdim(dims);
    let variance = (x - &mean).square().mean_keepdim(dims);
    [mean, variance]
}

fn batch(c: &Call) -> Vec<Tensor> {
    let (x, weight, bias, momentum) = (c.x(0), c.x(1), c.x(2), c.float("momentum", 0.9));
    let training = c.is_training || c.flag("training_mode") || (c.node.opset < 14 && c.node.outputs.len() > 1);
    let before = [c.x(3), c.x(4)];
    // Only a model in training mode changes its own statistics.
    let [mean, variance] = [3, 4].map(|input| match c.datum(input) {
        Datum::Buffer(buffer) if c.is_training => buffer.clone(),
        _ => Buffer::new(c.x(input)),
    });
    let options = BatchNormOptions::new().training(training).momentum(1.0 - momentum).eps(epsilon(c));
    let mut outputs = vec![batch_norm(&x, Some(&mean), Some(&variance), Some(&weight), Some(&bias), options)];
    if c.wants(1) || c.wants(2) {
        let now = moments(&x.widened(), &(0..x.ndim()).filter(|&dim| dim != 1).collect::<Vec<_>>());
        let blend = |(old, now): (&Tensor, Tensor)| old * momentum + now.flatten(0, -1) * (1.0 - momentum);
        outputs.extend(before.iter().zip(now).map(blend).map(|own| own.to_dtype(before[0].dtype())));
    }
    outputs
}

/// A weight and a bias need only broadcast.
pub(super) fn layer_normalized(x: &Tensor, first: usize, weight: &Tensor, bias: Option<&Tensor>, eps: f64) -> Tensor {
    let sizes = &x.shape()[first..];
    if weight.shape() == sizes && bias.is_none_or(|bias| bias.shape() == sizes) {
        return layer_norm(x, sizes, Some(weight), bias, eps);
    }
    let scaled = layer_norm(&x.widened(), sizes, None, None, eps) * weight;
    bias.into_iter().fold(scaled, |y, bias| y + bias).to_dtype(x.dtype())
}

/// The mean and the reciprocal of the standard deviation.
pub(super) fn layer_statistics(x: &Tensor, first: usize, eps: f64) -> [Tensor; 2] {
    let [mean, variance] = moments(&x.widened(), &(first..x.ndim()).collect::<Vec<_>>());
    [mean, (variance + eps).rsqrt()]
}

fn layer(c: &Call) -> Vec<Tensor> {
    let x = c.x(0);
    let first = c.axis(-1, x.ndim());
    let mut outputs = vec![layer_normalized(&x, first, &c.x(1), c.optional(2).as_ref(), epsilon(c))];
    if c.wants(1) || c.wants(2) {
        let dtype = c.place.dtype(c.dtype("stash_type").unwrap_or(DType::F32));
        outputs.extend(layer_statistics(&x, first, epsilon(c)).map(|statistic| statistic.to_dtype(dtype)));
    }
    outputs
}

fn rms(c: &Call) -> Tensor {
    let (x, weight) = (c.x(0), c.x(1));
    let sizes = &x.shape()[c.axis(-1, x.ndim())..];
    let y = match weight.shape() == sizes {
        true => rms_norm(&x, sizes, Some(&weight), epsilon(c)),
        false => rms_norm(&x, sizes, None, epsilon(c)) * &weight,
    };
    y.to_dtype(weight.dtype())
}

fn group(c: &Call) -> Tensor {
    let (x, groups) = (c.x(0), c.positive("num_groups"));
    // Before opset 21 there is one weight for each group.
    let each = if c.node.opset < 21 { x.size(1) / groups } else { 1 };
    let [weight, bias] = [1, 2].map(|input| c.x(input).repeat_interleave(each, 0));
    group_norm(&x, groups, Some(&weight), Some(&bias), epsilon(c))
}

fn standardize(c: &Call, x: &Tensor) -> Tensor {
    let dims = axes(c.ints("axes").unwrap_or(&[0, 2, 3]), x.ndim());
    let [mean, variance] = moments(x, &if dims.is_empty() { (0..x.ndim()).collect() } else { dims });
    (x - mean) / (variance.sqrt() + c.float("epsilon", 1e-9))
}

fn unit(c: &Call, x: &Tensor) -> Tensor {
    let norm = x.vector_norm_keepdim(c.int("p", 2) as f64, c.int("axis", -1));
    x / norm.eq(0).if_else(1, &norm)
}

fn local_response(c: &Call, x: &Tensor) -> Tensor {
    let size = c.positive("size");
    require!(x.ndim() >= 2 && layout::is_addressable(&[x.numel(), size]), "{size} channels do not fit {:?}", x.shape());
    let mut pads = vec![[0, 0]; x.ndim()];
    pads[1] = [(size as i64 - 1) / 2, size as i64 / 2];
    let sums = padded(&x.square(), &pads, None).unfold(1, size, 1).sum_dim(-1);
    x / (sums * (c.float("alpha", 1e-4) / size as f64) + c.float("bias", 1.0)).pow(c.float("beta", 0.75))
}
