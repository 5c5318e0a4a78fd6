//! Resampling: along each axis by a table of taps, and at a grid of points.

use super::{Operator, elementwise::rounded, one, windows::spatial};
use crate::{
    DType, Tensor, layout,
    onnx::import::call::{Call, axes, bounded},
    origin::require,
};

pub(super) const OPS: &[Operator] = &[
    one(
        "Resize",
        "antialias axes cubic_coeff_a exclude_outside extrapolation_value mode=nearest|linear|cubic \
         keep_aspect_ratio_policy=stretch|not_larger|not_smaller \
         nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil \
         coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|\
         tf_half_pixel_for_nn|tf_crop_and_resize",
        resize,
    ),
    one("Upsample", "mode=nearest|linear scales", resize),
    one(
        "GridSample",
        "align_corners mode=nearest|linear|cubic|bilinear|bicubic padding_mode=zeros|border|reflection",
        |c| rounded(c, |x| sample(c, &x)),
    ),
    one("AffineGrid", "align_corners", affine_grid),
];

/// One axis of a resize.
struct Stretch {
    dim: usize,
    from: usize,
    to: usize,
    scale: f64,
    /// The shares of the input at which a crop starts and ends.
    region: [f64; 2],
}

fn resize(c: &Call) -> Tensor {
    let (x, is_early) = (c.x(0), c.node.opset < 11);
    let dims = c.ints("axes").map_or_else(|| (0..x.ndim()).collect(), |own| axes(own, x.ndim()));
    let sizes: Vec<f64> = dims.iter().map(|&dim| x.shape()[dim] as f64).collect();
    let given = c.floats("scales").map(<[f64]>::to_vec).or_else(|| c.reals(if is_early { 1 } else { 2 }));
    let (wanted, policy) = (c.reals(3).unwrap_or_default(), c.text("keep_aspect_ratio_policy", "stretch"));
    let mut scales =
        given.filter(|own| !own.is_empty()).unwrap_or(wanted.iter().zip(&sizes).map(|(a, b)| a / b).collect());
    let fits = scales.len() == dims.len() && scales.iter().all(|&scale| scale > 0.0 && scale.is_finite());
    require!(fits && [0, dims.len()].contains(&wanted.len()), "the scales {scales:?} do not fit {:?}", x.shape());
    if policy != "stretch" && !wanted.is_empty() {
        let common = scales.iter().copied().reduce(if policy == "not_larger" { f64::min } else { f64::max });
        scales.fill(common.unwrap_or(1.0));
    }
    let region = c.given(1).filter(|_| transformation(c) == "tf_crop_and_resize").and_then(|_| c.reals(1));
    let stretch = |at: usize| {
        let (size, scale) = (sizes[at], scales[at]);
        // In `f32`, as a scale of 0.7 is a little less than that.
        let to = if wanted.is_empty() { f64::from(size as f32 * scale as f32) } else { (size * scale).round() };
        let end = |at: usize, default| region.as_ref().and_then(|region| region.get(at)).copied().unwrap_or(default);
        let region = [end(at, 0.0), end(dims.len() + at, 1.0)];
        Stretch { dim: dims[at], from: size as usize, to: to as usize, scale, region }
    };
    let stretches = (0..dims.len()).map(stretch).filter(|own| own.scale != 1.0 || own.region != [0.0, 1.0]);
    let is_nearest = c.text("mode", "nearest") == "nearest";
    let wide = if is_nearest || x.dtype().is_float() { x.widened() } else { x.to_dtype(DType::F32) };
    stretches.fold(wide, |x, stretch| stretch.apply(c, &x)).to_dtype(x.dtype())
}

fn transformation<'a>(c: &'a Call) -> &'a str {
    c.text("coordinate_transformation_mode", if c.node.opset < 11 { "asymmetric" } else { "half_pixel" })
}

/// Keys' cubic kernel.
fn cubic(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        x if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x if x < 2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}

impl Stretch {
    /// Where an output lies in the input.
    fn source(&self, c: &Call, at: usize) -> f64 {
        let (at, from, [start, end]) = (at as f64, self.from as f64, self.region);
        let (exact, centred) = (from * self.scale, (at + 0.5) / self.scale - 0.5);
        match transformation(c) {
            "asymmetric" => at / self.scale,
            "tf_half_pixel_for_nn" => centred + 0.5,
            "half_pixel_symmetric" => centred + from / 2.0 * (1.0 - self.to as f64 / exact),
            "pytorch_half_pixel" | "align_corners" if self.to == 1 => 0.0,
            "align_corners" => at * (from - 1.0) / (self.to as f64 - 1.0),
            "tf_crop_and_resize" if self.to == 1 => (start + end) / 2.0 * (from - 1.0),
            "tf_crop_and_resize" => (start + at * (end - start) / (self.to as f64 - 1.0)) * (from - 1.0),
            _ => centred,
        }
    }

    fn apply(&self, c: &Call, x: &Tensor) -> Tensor {
        require!(self.from > 0, "an empty axis cannot be resized");
        let sources: Vec<f64> = (0..bounded(&[self.to])).map(|at| self.source(c, at)).collect();
        let y = match c.text("mode", "nearest") {
            "nearest" => self.nearest(c, x, &sources),
            mode => self.filtered(c, x, &sources, mode == "cubic"),
        };
        if transformation(c) != "tf_crop_and_resize" {
            return y;
        }
        let is_inside = sources.iter().map(|source| (0.0..=self.from as f64 - 1.0).contains(source)).collect();
        let outside = c.full(&[], c.float("extrapolation_value", 0.0), y.dtype());
        c.upload(is_inside, &layout::resized(&vec![1; x.ndim()], self.dim, self.to)).if_else(y, outside)
    }

    fn nearest(&self, c: &Call, x: &Tensor, sources: &[f64]) -> Tensor {
        let early = if self.scale < 1.0 { "ceil" } else { "floor" };
        let round = match c.text("nearest_mode", if c.node.opset < 11 { early } else { "round_prefer_floor" }) {
            "floor" => f64::floor,
            "ceil" => f64::ceil,
            "round_prefer_ceil" => |x: f64| (x + 0.5).floor(),
            _ => |x: f64| (x - 0.5).ceil(),
        };
        // In `f32`, so that a source which is whole but for the rounding of its scale counts as whole.
        let picks = sources.iter().map(|&source| (round((source as f32).into()) as i64).clamp(0, self.from as i64 - 1));
        let (picks, times) = (picks.collect::<Vec<_>>(), self.to / self.from);
        if times > 0 && times * self.from == self.to && (0..self.to).all(|at| picks[at] == (at / times) as i64) {
            return x.repeat_interleave(times, self.dim);
        }
        x.index_select(self.dim, &c.upload(picks, &[self.to]))
    }

    fn filtered(&self, c: &Call, x: &Tensor, sources: &[f64], is_cubic: bool) -> Tensor {
        /// Up to this many taps are added as maps, which fuse in any layout.
        const UNROLLED: usize = 4;
        let (squeeze, a) =
            (if c.flag("antialias") { self.scale.min(1.0) } else { 1.0 }, c.float("cubic_coeff_a", -0.75));
        let reach = (if is_cubic { 2.0 } else { 1.0 } / squeeze).ceil();
        let (taps, excludes) = ((2.0 * reach) as usize, c.flag("exclude_outside"));
        let len = bounded(&[taps, self.to]);
        let (mut picks, mut weights) = (vec![0; len], vec![0.0; len]);
        for (at, &source) in sources.iter().enumerate() {
            let places = || (0..taps).map(|tap| (tap * self.to + at, source.floor() - reach + 1.0 + tap as f64));
            for (place, pick) in places() {
                let distance = (pick - source) * squeeze;
                let weight = if is_cubic { cubic(distance, a) } else { (1.0 - distance.abs()).max(0.0) };
                picks[place] = (pick as i64).clamp(0, self.from as i64 - 1);
                weights[place] = if excludes && picks[place] as f64 != pick { 0.0 } else { weight };
            }
            let sum: f64 = places().map(|(place, _)| weights[place]).sum();
            places().filter(|_| sum != 0.0).for_each(|(place, _)| weights[place] /= sum);
        }
        let along = [vec![taps, self.to], vec![1; x.ndim() - 1 - self.dim]].concat();
        let picks = c.upload(picks, &[taps, self.to]);
        let weights = Tensor::from_data(weights, along).to_dtype(x.dtype()).to(x.device());
        let term = |tap: usize| x.index_select(self.dim, &picks.select(0, tap)) * weights.select(0, tap);
        if taps <= UNROLLED {
            return (1..taps).fold(term(0), |sum, tap| sum + term(tap));
        }
        (x.index_select(self.dim, &picks.flatten(0, 1)).unflatten(self.dim, [taps, self.to]) * weights)
            .sum_dim(self.dim)
    }
}

/// The taps along one axis for points from -1 to 1: each one's index, and its weight.
fn grid_taps(c: &Call, points: &Tensor, size: usize) -> Vec<(Tensor, Tensor)> {
    let (last, padding) = (size as f64 - 1.0, c.text("padding_mode", "zeros"));
    let (least, span) = if c.flag("align_corners") { (0.0, last) } else { (-0.5, last + 1.0) };
    let inside = |at: &Tensor| match padding {
        "reflection" if span > 0.0 => (least + span - ((at - least).remainder(2.0 * span) - span).abs()).clamp(0, last),
        _ => at.clamp(0, last),
    };
    let at = (points + 1) / 2 * span + least;
    let tap = |pick: Tensor, weight: Tensor| {
        let within = inside(&pick);
        let weight = if padding == "zeros" { within.eq(pick).if_else(weight, 0) } else { weight };
        (within.nan_to_num(0.0, None, None).to_dtype(DType::I64), weight)
    };
    let (floor, at) = match c.text("mode", "linear") {
        "cubic" | "bicubic" => {
            let near = |x: Tensor| (&x * 1.25 - 2.25) * &x * &x + 1;
            let far = |x: Tensor| (((&x - 5) * &x + 8) * &x - 4) * -0.75;
            let part = &at - at.floor();
            let weights = [far(&part + 1), near(part.clone()), near(1.0 - &part), far(2.0 - &part)];
            return (-1..).zip(weights).map(|(step, weight)| tap(at.floor() + step, weight)).collect();
        }
        mode => {
            let at = if padding == "zeros" { at } else { inside(&at) };
            if mode == "nearest" {
                return vec![tap(at.round(), Tensor::ones_like(&at))];
            }
            (at.floor(), at)
        }
    };
    vec![tap(floor.clone(), &floor + 1 - &at), tap(&floor + 1, at - floor)]
}

fn sample(c: &Call, x: &Tensor) -> Tensor {
    let (sizes, grid) = (spatial(x), c.x(1).widened());
    let fits = sizes.len() <= 3 && grid.ndim() == x.ndim() && grid.size(-1) == sizes.len();
    require!(fits && grid.size(0) == x.size(0), "the grid {:?} does not fit {:?}", grid.shape(), x.shape());
    let (points, pixels) = (grid.flatten(1, -2).unsqueeze(1), x.flatten(2, -1));
    let mut taps = vec![(c.full(&[], 0, DType::I64), c.full(&[], 1, grid.dtype()))];
    for (axis, &size) in sizes.iter().enumerate() {
        let along = grid_taps(c, &points.select(-1, sizes.len() - 1 - axis), size);
        let pairs = taps.iter().flat_map(|outer| along.iter().map(move |inner| (outer, inner)));
        taps = pairs.map(|(outer, inner)| (&outer.0 * size + &inner.0, &outer.1 * &inner.1)).collect();
    }
    let shape = [x.size(0), x.size(1), points.size(2)];
    let terms = taps.into_iter().map(|(index, weight)| pixels.gather(2, &index.expand(shape)) * weight);
    terms.reduce(|sum, term| sum + term).expect("there are taps").unflatten(2, &grid.shape()[1..grid.ndim() - 1])
}

fn affine_grid(c: &Call) -> Tensor {
    let (theta, shape) = (c.x(0).widened(), c.sizes(1));
    require!([4, 5].contains(&shape.len()), "{shape:?} is not the size of images or volumes");
    let sizes = &shape[2..];
    let coordinate = |axis: usize| {
        let (size, at) = (sizes[axis] as f64, c.positions(sizes[axis], sizes.len() - 1 - axis).to_dtype(theta.dtype()));
        if c.flag("align_corners") { at * 2 / (size - 1.0).max(1.0) - 1 } else { (at * 2 + 1) / size - 1 }
    };
    let columns = (0..sizes.len()).rev().map(coordinate).chain([c.full(&[], 1, theta.dtype())]);
    let points = Tensor::stack(&columns.map(|column| column.expand(sizes)).collect::<Vec<_>>(), -1);
    points.flatten(0, -2).matmul(&theta.t()).unflatten(1, sizes).to_dtype(c.x(0).dtype())
}
