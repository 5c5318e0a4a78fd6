//! Ops that tell or change a shape, join, split or pad.

use super::{Operator, datum, many, one, patterns, windows::padded};
use crate::{
    Tensor,
    layout::{self, Sizes},
    onnx::import::{
        call::{Call, axes, bounded, dims, size},
        datum::{Datum, Host},
    },
    origin::{fail, require},
};

pub(super) const OPS: &[Operator] = &[
    datum("Shape", "start end", shape).unfolded(),
    datum("Size", "", |c| Datum::Host(Host::integers(&[], [layout::numel(&c.datum(0).shape()) as i64]))).unfolded(),
    datum("Reshape", "allowzero", reshape),
    datum("Flatten", "axis", reshape),
    datum("Squeeze", "axes", reshape),
    datum("Unsqueeze", "axes", reshape),
    datum("Transpose", "perm", transpose),
    one("Expand", "", expand),
    one("Tile", "", |c| c.x(0).repeat(c.sizes(1))),
    one("Concat", "axis", |c| Tensor::cat(&c.all(), c.int("axis", 0))),
    many("Split", "axis split num_outputs", split),
    one("Pad", "mode=constant|reflect|edge|wrap pads value", pad),
    one("CenterCropPad", "axes", center_crop_pad),
    one("DepthToSpace", "blocksize mode=DCR|CRD", depth_to_space),
    one("SpaceToDepth", "blocksize mode=DCR|CRD", space_to_depth),
    one("Trilu", "upper", triangle),
];

fn shape(c: &Call) -> Datum {
    let shape = c.datum(0).shape();
    let rank = shape.len() as i64;
    let within = |at: i64| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize;
    let sizes = shape.get(within(c.int("start", 0))..within(c.int("end", rank))).unwrap_or_default();
    Datum::Host(Host::integers(&[sizes.len()], sizes.iter().map(|&size| size as i64)))
}

/// The result's shape for an op that leaves the elements in their order.
pub(crate) fn reshaped(c: &Call, shape: &[usize]) -> Sizes {
    let rank = shape.len();
    match (c.node.kind, c.setting("axes", 1)) {
        ("Flatten", _) => {
            let axis = if c.int("axis", 1) == rank as i64 { rank } else { c.axis(1, rank) };
            layout::copied(&[layout::numel(&shape[..axis]), layout::numel(&shape[axis..])])
        }
        ("Squeeze", None) => shape.iter().copied().filter(|&size| size != 1).collect(),
        ("Squeeze", Some(gone)) => {
            let gone = axes(&gone, rank);
            require!(gone.iter().all(|&dim| shape[dim] == 1), "the axes {gone:?} of {shape:?} are not all of size 1");
            (0..rank).filter(|dim| !gone.contains(dim)).map(|dim| shape[dim]).collect()
        }
        ("Unsqueeze", Some(new)) => {
            require!(rank + new.len() <= layout::MAX_RANK, "{} dimensions are too many", rank + new.len());
            let (mut new, mut shape) = (axes(&new, rank + new.len()), layout::copied(shape));
            new.sort_unstable();
            require!(new.is_sorted_by(|a, b| a < b), "the axes {new:?} repeat");
            new.iter().for_each(|&dim| shape.insert(dim, 1));
            shape
        }
        ("Reshape", Some(wanted)) => {
            let misfit = || -> ! { fail!("{shape:?} cannot become {wanted:?}") };
            let given = |(dim, &own): (usize, &i64)| match own {
                0 if !c.flag("allowzero") => *shape.get(dim).unwrap_or_else(|| misfit()),
                -1 => 1,
                _ => size(own),
            };
            let mut sizes: Sizes = wanted.iter().enumerate().map(given).collect();
            if sizes.len() > layout::MAX_RANK || !layout::is_addressable(&sizes) {
                misfit();
            }
            if let Some(free) = wanted.iter().position(|&own| own == -1) {
                sizes[free] = layout::numel(shape).checked_div(layout::numel(&sizes)).unwrap_or_else(|| misfit());
            }
            if layout::numel(&sizes) == layout::numel(shape) { sizes } else { misfit() }
        }
        _ => fail!("input 1 is missing"),
    }
}

fn reshape(c: &Call) -> Datum {
    patterns::reshape(c, &reshaped(c, &c.datum(0).shape()))
}

fn transpose(c: &Call) -> Datum {
    match c.ints("perm") {
        Some(order) => patterns::permute(c, order),
        None => patterns::permute(c, &Vec::from_iter((0..c.datum(0).shape().len() as i64).rev())),
    }
}

fn expand(c: &Call) -> Tensor {
    let (x, sizes) = (c.x(0), c.sizes(1));
    let shape = layout::broadcast(x.shape(), &sizes);
    x.expand(&shape.unwrap_or_else(|| fail!("{:?} and {sizes:?} do not broadcast", x.shape()))[..])
}

fn split(c: &Call) -> Vec<Tensor> {
    let (x, parts) = (c.x(0), c.node.outputs.len());
    let axis = c.axis(0, x.ndim());
    let (whole, each) = (x.shape()[axis], x.shape()[axis].div_ceil(parts));
    let sizes: Vec<usize> = match c.setting("split", 1) {
        Some(sizes) => sizes.into_iter().map(size).collect(),
        None => (0..parts).map(|part| whole.saturating_sub(part * each).min(each)).collect(),
    };
    x.split_with_sizes(sizes, axis)
}

fn pad(c: &Call) -> Tensor {
    let x = c.x(0);
    let amounts = c.setting("pads", 1).unwrap_or_default();
    let along = c.integers(3).map_or_else(|| (0..x.ndim()).collect(), |own| axes(&own, x.ndim()));
    require!(amounts.len() == 2 * along.len(), "{amounts:?} is not two pads for each of {} axes", along.len());
    require!(amounts.iter().all(|amount| amount.unsigned_abs() < 1 << 40), "the pads {amounts:?} are too large");
    let mut pads = vec![[0, 0]; x.ndim()];
    along.iter().enumerate().for_each(|(at, &dim)| pads[dim] = [amounts[at], amounts[along.len() + at]]);
    let mode = c.text("mode", "constant");
    if mode == "constant" {
        let is_zero = c.known(2).is_some_and(|number| number.to_f64() == 0.0);
        let value = c.floats("value").map(|_| c.full(&[], c.float("value", 0.0), x.dtype()));
        return padded(&x, &pads, value.or(c.optional(2).filter(|_| !is_zero).map(|value| value.reshape([0; 0]))));
    }
    let cuts: Vec<[i64; 2]> = pads.iter().map(|pair| pair.map(|amount| amount.min(0))).collect();
    let wider = pads.iter().map(|pair| pair.map(|amount| amount.max(0))).enumerate().filter(|(_, own)| *own != [0, 0]);
    wider.fold(padded(&x, &cuts, None), |x, (dim, [before, after])| {
        let len = x.shape()[dim] as i64;
        require!(len > 0, "an empty axis has nothing to pad with");
        let at = c.positions((before + len + after) as usize, 0) - before;
        let source = match mode {
            "wrap" => at.remainder(len),
            "reflect" if len > 1 => -(at.remainder(2 * len - 2) - (len - 1)).abs() + (len - 1),
            _ => at.clamp(0, len - 1),
        };
        x.index_select(dim, &source)
    })
}

fn center_crop_pad(c: &Call) -> Tensor {
    let x = c.x(0);
    let mut pads = vec![[0, 0]; x.ndim()];
    let along = c.ints("axes").map_or_else(|| (0..x.ndim()).collect(), |own| axes(own, x.ndim()));
    for (dim, size) in along.into_iter().zip(c.sizes(1)) {
        let gain = size as i64 - x.shape()[dim] as i64;
        pads[dim] = [gain / 2, gain - gain / 2];
    }
    padded(&x, &pads, None)
}

fn depth_to_space(c: &Call) -> Tensor {
    let (x, block) = (c.x(0), c.positive("blocksize"));
    let [batch, channels, height, width] = dims(&x);
    let depth = channels / bounded(&[block, block]);
    let blocks = match c.text("mode", "DCR") {
        "DCR" => x.reshape([batch, block, block, depth, height, width]).permute([0, 3, 4, 1, 5, 2]),
        _ => x.reshape([batch, depth, block, block, height, width]).permute([0, 1, 4, 2, 5, 3]),
    };
    blocks.flatten(4, 5).flatten(2, 3)
}

fn space_to_depth(c: &Call) -> Tensor {
    let (x, block) = (c.x(0), c.positive("blocksize"));
    let [batch, channels, height, width] = dims(&x);
    let order = if c.text("mode", "DCR") == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    x.reshape([batch, channels, height / block, block, width / block, block]).permute(order).flatten(1, 3)
}

fn triangle(c: &Call) -> Tensor {
    let diagonal = c.integer(1).unwrap_or(0);
    if c.int("upper", 1) != 0 { c.x(0).triu(diagonal) } else { c.x(0).tril(diagonal) }
}
