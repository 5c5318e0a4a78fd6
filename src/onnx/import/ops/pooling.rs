//! Pools.

use super::{
    Operator,
    elementwise::rounded,
    many, one,
    windows::{Windows, padded, spatial},
};
use crate::{
    AvgPoolOptions, DType, MaxPoolOptions, Tensor, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d,
    onnx::import::{
        call::Call,
        datum::Place,
        graph::{Attribute, Node},
    },
};

pub(super) const OPS: &[Operator] = &[
    many(
        "MaxPool",
        "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode dilations kernel_shape pads strides storage_order",
        max,
    ),
    one(
        "AveragePool",
        "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode dilations kernel_shape pads strides count_include_pad",
        |c| rounded(c, |x| average(c, &x)),
    )
    .refusing(disputed),
    one("LpPool", "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode dilations kernel_shape pads strides p", |c| {
        rounded(c, |x| Pool::new(c, &x).cut(&x, None).vector_norm_dim(c.int("p", 2) as f64, -1))
    }),
    one("GlobalAveragePool", "", |c| c.x(0).mean_keepdim(global(c))),
    one("GlobalMaxPool", "", |c| c.x(0).max_keepdim(global(c))),
    one("GlobalLpPool", "p", |c| c.x(0).vector_norm_keepdim(c.int("p", 2) as f64, global(c))),
    one("MaxUnpool", "kernel_shape pads strides", unpool),
];

/// The standard's reference divides by a whole window there, and onnxruntime does not.
fn disputed(node: &Node) -> Option<&'static str> {
    let is_above = |name: &str, least: i64| {
        let is_above = |value: &Attribute| matches!(value, Attribute::Ints(all) if all.iter().any(|&own| own > least));
        node.attributes.iter().any(|(own, value)| own == name && is_above(value))
    };
    (is_above("ceil_mode", 0) && is_above("count_include_pad", 0) && is_above("dilations", 1))
        .then_some("ceil_mode, count_include_pad and dilations together")
}

fn global(c: &Call) -> Vec<usize> {
    (2..2 + spatial(&c.x(0)).len()).collect()
}

struct Pool {
    windows: Windows,
    /// What `ceil_mode` adds after the padding.
    overhang: Vec<[i64; 2]>,
}

impl Pool {
    fn new(c: &Call, x: &Tensor) -> Pool {
        let windows = Windows::over(c, x, c.ints("kernel_shape").unwrap_or_default().to_vec());
        let rounds_up = c.flag("ceil_mode") && c.text("auto_pad", "NOTSET") == "NOTSET";
        let overhang = |axis: usize| {
            let ([before, after], size, stride) = (windows.pads[axis], windows.sizes[axis], windows.strides[axis]);
            let room = before + size + after - windows.span(axis);
            let last = (room + stride - 1).div_euclid(stride) * stride;
            // No window starts in the padding at the end.
            let last = if last >= before + size { last - stride } else { last };
            [0, if rounds_up { last - room } else { 0 }]
        };
        Pool { overhang: (0..windows.sizes.len()).map(overhang).collect(), windows }
    }

    fn cut(&self, x: &Tensor, value: Option<Tensor>) -> Tensor {
        self.windows.cut(&padded(&padded(x, &self.windows.pads, value.clone()), &self.overhang, value))
    }

    /// The padding, if the tensor ops' own pools can do this one. Their gradients are faster.
    fn plain(&self) -> Option<Vec<i64>> {
        let Windows { kernel, dilations, .. } = &self.windows;
        let is_plain = kernel.len() <= 2 && dilations.iter().all(|&own| own == 1);
        let fits = |pads: &Vec<i64>| pads.iter().zip(kernel).all(|(pad, len)| 2 * pad <= *len);
        self.windows.even_pads().filter(|pads| is_plain && fits(pads) && self.overhang.iter().all(|own| own[1] == 0))
    }
}

fn max(c: &Call) -> Vec<Tensor> {
    let x = c.x(0);
    let (pool, sizes) = (Pool::new(c, &x), spatial(&x));
    if let Some(pads) = pool.plain().filter(|_| !c.wants(1)) {
        let (kernel, options) =
            (&pool.windows.kernel, MaxPoolOptions::new().stride(&pool.windows.strides).padding(pads));
        return vec![if sizes.len() == 1 { max_pool1d(&x, kernel, options) } else { max_pool2d(&x, kernel, options) }];
    }
    let least = Place { float: None, ..c.place }.full(&[], x.dtype().extremes().0, x.dtype());
    let windows = pool.cut(&x, Some(least));
    if !c.wants(1) {
        return vec![windows.max_dim(-1)];
    }
    let places = match c.flag("storage_order") {
        false => c.positions(x.numel(), 0).reshape(x.shape()),
        true => {
            let order: Vec<usize> = (0..2).chain((2..x.ndim()).rev()).collect();
            c.positions(x.numel(), 0).reshape(x.permute(&order).shape()).permute(order)
        }
    };
    let (places, greatest) = (pool.cut(&places, Some(c.full(&[], -1, DType::I64))), windows.max_keepdim(-1));
    let is_chosen = windows.eq(&greatest).logical_or(windows.isnan()).logical_and(places.ge(0));
    let first = is_chosen.to_dtype(DType::I32).argmax_keepdim(-1);
    vec![windows.gather(-1, &first).squeeze(-1), places.gather(-1, &first).squeeze(-1)]
}

fn average(c: &Call, x: &Tensor) -> Tensor {
    let (pool, counts_pads) = (Pool::new(c, x), c.flag("count_include_pad"));
    if let Some(pads) = pool.plain() {
        let options = AvgPoolOptions::new().stride(&pool.windows.strides).padding(pads).count_include_pad(counts_pads);
        let kernel = &pool.windows.kernel;
        return if kernel.len() == 1 { avg_pool1d(x, kernel, options) } else { avg_pool2d(x, kernel, options) };
    }
    let ones = |shape| c.full(shape, 1, x.dtype());
    let counted = padded(&ones(spatial(x)), &pool.windows.pads, counts_pads.then(|| ones(&[])));
    pool.cut(x, None).sum_dim(-1) / pool.windows.cut(&padded(&counted, &pool.overhang, None)).sum_dim(-1)
}

fn unpool(c: &Call) -> Tensor {
    let x = c.x(0);
    let windows = Windows::given(c, spatial(&x), c.ints("kernel_shape").unwrap_or_default().to_vec());
    let size = |axis: usize| {
        let [before, after] = windows.pads[axis];
        ((windows.sizes[axis] - 1) * windows.strides[axis] + windows.kernel[axis] - before - after).max(0) as usize
    };
    let least = x.shape()[..2].iter().copied().chain((0..windows.sizes.len()).map(size));
    let shape = c.given(2).map_or(least.collect(), |_| c.sizes(2));
    c.full(&shape, 0, x.dtype()).flatten(0, -1).scatter(0, &c.x(1).flatten(0, -1), x.flatten(0, -1)).reshape(shape)
}
