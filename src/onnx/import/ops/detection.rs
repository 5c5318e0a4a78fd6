//! The ops of object detectors. Both wait for their boxes.

use super::{Operator, elementwise::rounded, one};
use crate::{
    Tensor,
    onnx::import::{
        call::{Call, bounded, dims, size},
        datum::read,
    },
    origin::require,
};

pub(super) const OPS: &[Operator] = &[
    one("NonMaxSuppression", "center_point_box", suppress),
    one(
        "RoiAlign",
        "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg output_height output_width \
         sampling_ratio spatial_scale",
        |c| rounded(c, |x| align(c, &x)),
    ),
];

/// A box as its least and greatest coordinate along each axis.
type Extent = [[f32; 2]; 2];

fn overlap(a: &Extent, b: &Extent) -> f32 {
    let area = |own: &Extent| (own[0][1] - own[0][0]) * (own[1][1] - own[1][0]);
    let [across, down] = [0, 1].map(|axis| (a[axis][1].min(b[axis][1]) - a[axis][0].max(b[axis][0])).max(0.0));
    across * down / (area(a) + area(b) - across * down)
}

fn suppress(c: &Call) -> Tensor {
    let (boxes, scores) = (c.x(0), c.x(1));
    let [batch, classes, count] = dims(&scores);
    require!(boxes.shape() == [batch, count, 4], "the boxes {:?} do not fit {:?}", boxes.shape(), scores.shape());
    bounded(scores.shape());
    let extent = |corners: &[f32]| {
        [0, 1].map(|axis| match (corners[axis], corners[axis + 2]) {
            (centre, len) if c.flag("center_point_box") => [centre - len / 2.0, centre + len / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let boxes: Vec<Extent> = read::<f32>(&boxes).chunks(4).map(extent).collect();
    let (most, limit, least) = (c.integer(2).unwrap_or(0), c.real(3).unwrap_or(0.0) as f32, c.real(4));
    let mut chosen = Vec::new();
    for (row, scores) in read::<f32>(&scores).chunks(count.max(1)).enumerate() {
        let (boxes, mut kept) = (&boxes[row / classes * count..], Vec::<usize>::new());
        let mut order: Vec<usize> = (0..count).filter(|&at| least.is_none_or(|own| scores[at] > own as f32)).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for at in order {
            if (kept.len() as i64) < most && !kept.iter().any(|&other| overlap(&boxes[at], &boxes[other]) > limit) {
                kept.push(at);
            }
        }
        chosen.extend(kept.into_iter().flat_map(|at| [row / classes, row % classes, at].map(|own| own as i64)));
    }
    let shape = [chosen.len() / 3, 3];
    c.upload(chosen, &shape)
}

/// An average of bilinear samples is separable, so each region is the image between two small matrices.
fn align(c: &Call, x: &Tensor) -> Tensor {
    let ([_, _, height, width], [regions, corners]) = (dims(x), dims(&c.x(1)));
    require!(corners == 4 && height > 0 && width > 0, "the regions {:?} do not fit {:?}", c.x(1).shape(), x.shape());
    let default = if c.node.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_centred = c.text("coordinate_transformation_mode", default) == "half_pixel";
    let (scale, ratio, boxes) = (c.float("spatial_scale", 1.0), size(c.int("sampling_ratio", 0)), c.reals(1));
    let matrices = |axis: usize, name: &str, len: usize| {
        let bins = size(c.int(name, 1));
        let mut weights = vec![0.0; bounded(&[regions, bins, len])];
        for (region, corners) in boxes.iter().flat_map(|boxes| boxes.chunks(4)).enumerate() {
            let [start, end] = [0, 2].map(|at| corners[axis + at] * scale - if is_centred { 0.5 } else { 0.0 });
            let step = if is_centred { end - start } else { (end - start).max(1.0) } / bins as f64;
            let samples = if ratio > 0 { ratio } else { step.ceil() as usize };
            bounded(&[regions, bins, samples]);
            for sample in 0..bins * samples {
                let at = start + (sample as f64 + 0.5) * step / samples as f64;
                if (-1.0..=len as f64).contains(&at) {
                    let (at, row) = (at.clamp(0.0, len as f64 - 1.0), (region * bins + sample / samples) * len);
                    weights[row + at as usize] += (1.0 - at.fract()) / samples as f64;
                    weights[row + at.ceil() as usize] += at.fract() / samples as f64;
                }
            }
        }
        Tensor::from_data(weights, [regions, bins, len]).to_dtype(x.dtype()).to(x.device())
    };
    let (down, across) = (matrices(1, "output_height", height), matrices(0, "output_width", width));
    // Image by image, as a copy of its image for each region would be too large.
    let (images, order) = c.x(2).sort(0);
    let (images, mut start, mut parts) = (read::<i64>(&images), 0, Vec::new());
    for run in images.chunk_by(i64::eq) {
        let [down, across] = [&down, &across].map(|all| all.index_select(0, &order.narrow(0, start, run.len())));
        let rows = Tensor::einsum("rih,chw->rciw", &[down, x.select(0, size(run[0]))]);
        parts.push(rows.matmul(&across.t().unsqueeze(1)));
        start += run.len();
    }
    parts.push(c.full(&[0, x.size(1), down.size(1), across.size(1)], 0, x.dtype()));
    Tensor::cat(&parts, 0).index_select(0, &order.argsort(0))
}
