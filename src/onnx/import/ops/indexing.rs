//! Slices, gathers and scatters.

use super::{Operator, many, one};
use crate::{
    By, DType, Ellipsis, ScatterReduction, Tensor, embedding, layout,
    onnx::import::{
        call::{Call, axis, bounded, dims},
        datum::{Host, integer},
    },
    origin::{fail, require},
};

pub(super) const OPS: &[Operator] = &[
    one("Slice", "starts ends axes", slice),
    one("Gather", "axis", gather),
    one("GatherElements", "axis", gather_elements),
    one("GatherND", "batch_dims", gather_nd),
    one("Scatter", "axis", scatter_elements),
    one("ScatterElements", "axis reduction=none|add|mul|max|min|mean", scatter_elements),
    one("ScatterND", "reduction=none|add|mul|max|min|mean", scatter_nd),
    one("TensorScatter", "axis mode=linear|circular", update_cache),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequence),
    one("NonZero", "", |c| c.x(0).nonzero().t()),
    one("Compress", "axis", compress),
    many("Unique", "axis sorted", unique),
];

/// Each sliced axis with its start, step and length.
pub(crate) fn slices(c: &Call, shape: &[usize]) -> Vec<(usize, i64, i64, usize)> {
    let [starts, ends] = [("starts", 1), ("ends", 2)].map(|(name, input)| c.setting(name, input).unwrap_or_default());
    let along = c.setting("axes", 3).unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = c.integers(4).unwrap_or_else(|| vec![1; starts.len()]);
    let agree = [&ends, &along, &steps].iter().all(|list| list.len() == starts.len());
    require!(agree && !steps.contains(&0), "{starts:?}, {ends:?}, {along:?} and {steps:?} are no slices");
    let one = |at: usize| {
        let dim = axis(along[at], shape.len());
        let size = shape[dim] as i64;
        let step = steps[at].clamp(-size - 1, size + 1);
        let [start, end] = [starts[at], ends[at]].map(|own| if own < 0 { own + size } else { own });
        let (start, reach) = match step > 0 {
            true => (start.clamp(0, size), end.clamp(0, size) - start.clamp(0, size)),
            false => (start.max(0).min(size - 1), start.max(0).min(size - 1) - end.max(-1).min(size - 1)),
        };
        (dim, start, step, (reach.max(0) as usize).div_ceil(step.unsigned_abs() as usize))
    };
    (0..starts.len()).map(one).collect()
}

fn slice(c: &Call) -> Tensor {
    let x = c.x(0);
    slices(c, x.shape()).into_iter().fold(x, |x, (dim, start, step, len)| {
        if step == 1 || len <= 1 {
            return x.narrow(dim, start.max(0) as usize, len);
        }
        let reach = (len as i64 - 1) * step;
        let part = x.narrow(dim, start.min(start + reach) as usize, reach.unsigned_abs() as usize + 1);
        part.transpose(dim, -1).slice((Ellipsis, (..).by(step))).transpose(dim, -1)
    })
}

/// With the negative ones counted from the end.
fn wrapped(index: &Tensor, size: usize) -> Tensor {
    require!(index.dtype().is_integer(), "an index must be an integer, not {}", index.dtype());
    match index.value.known_range() {
        Some((least, _)) if least >= 0 => index.clone(),
        _ => index.lt(0).if_else(index.to_dtype(DType::I64) + size, index),
    }
}

fn gather(c: &Call) -> Tensor {
    let x = c.x(0);
    let dim = c.axis(0, x.ndim());
    let (size, shape) = (x.shape()[dim], [&x.shape()[..dim], &c.datum(1).shape(), &x.shape()[dim + 1..]].concat());
    match c.known(1) {
        Some(only) => x.narrow(dim, axis(integer(only), size), 1).reshape(shape),
        None if dim == 0 && x.ndim() == 2 => embedding(&wrapped(&c.x(1), size), &x),
        None => x.index_select(dim, &wrapped(&c.x(1), size).flatten(0, -1)).reshape(shape),
    }
}

fn gather_elements(c: &Call) -> Tensor {
    let x = c.x(0);
    let dim = c.axis(0, x.ndim());
    x.gather(dim, &wrapped(&c.x(1), x.shape()[dim]))
}

/// `x` as a matrix whose rows the index's tuples name, and the row of each tuple.
fn rows(c: &Call, x: &Tensor, index: &Tensor, batch_dims: usize) -> (Tensor, Tensor) {
    let (tuples, depth) = (&index.shape()[..index.ndim().max(1) - 1], index.size(-1));
    let fits = batch_dims <= tuples.len() && batch_dims + depth <= x.ndim();
    let fits = fits && tuples[..batch_dims] == x.shape()[..batch_dims];
    require!(fits, "the index {:?} does not fit {:?}", index.shape(), x.shape());
    let (outer, inner) = x.shape().split_at(batch_dims + depth);
    let batch = [&outer[..batch_dims], &vec![1; tuples.len() - batch_dims]].concat();
    let mut row = c.positions(layout::numel(&batch), 0).reshape(batch).expand(tuples);
    for (at, &size) in outer[batch_dims..].iter().enumerate() {
        // A look-up in a range checks each coordinate, which the sum would hide.
        let own = c.positions(size, 0).index_select(0, &wrapped(&index.select(-1, at), size).flatten(0, -1));
        row = row * size + own.reshape(tuples);
    }
    (x.reshape([layout::numel(outer), layout::numel(inner)]), row)
}

fn gather_nd(c: &Call) -> Tensor {
    let (x, index, batch_dims) = (c.x(0), c.x(1), c.int("batch_dims", 0).clamp(0, 64) as usize);
    let (matrix, row) = rows(c, &x, &index, batch_dims);
    embedding(&row, &matrix).reshape([row.shape(), &x.shape()[batch_dims + index.size(-1)..]].concat())
}

fn scatter(c: &Call, x: &Tensor, dim: usize, index: &Tensor, updates: &Tensor) -> Tensor {
    let reduction = match c.text("reduction", "none") {
        "none" => return x.scatter(dim, index, updates),
        "add" => return x.scatter_add(dim, index, updates),
        "mul" => ScatterReduction::Prod,
        "max" => ScatterReduction::Amax,
        "min" => ScatterReduction::Amin,
        // The sum of narrow integers must not wrap before it is divided.
        _ if x.dtype().is_integer() && x.dtype().size() < 8 => {
            return scatter(c, &x.to_dtype(DType::I64), dim, index, &updates.to_dtype(DType::I64)).to_dtype(x.dtype());
        }
        _ => ScatterReduction::Mean,
    };
    x.scatter_reduce(dim, index, updates, reduction, true)
}

fn scatter_elements(c: &Call) -> Tensor {
    let x = c.x(0);
    let dim = c.axis(0, x.ndim());
    scatter(c, &x, dim, &wrapped(&c.x(1), x.shape()[dim]), &c.x(2))
}

fn scatter_nd(c: &Call) -> Tensor {
    let x = c.x(0);
    let (matrix, row) = rows(c, &x, &c.x(1), 0);
    let shape = [row.numel(), matrix.size(1)];
    scatter(c, &matrix, 0, &row.reshape([shape[0], 1]).expand(shape), &c.x(2).reshape(shape)).reshape(x.shape())
}

fn update_cache(c: &Call) -> Tensor {
    let (cache, update) = (c.x(0), c.x(1));
    let dim = c.axis(-2, cache.ndim());
    let at = c.positions(update.size(dim), cache.ndim() - 1 - dim);
    let per_sample = layout::resized(&vec![1; cache.ndim()], 0, cache.size(0));
    let at = c.optional(2).into_iter().fold(at, |at, starts| at + starts.reshape(&per_sample[..]));
    let at = if c.text("mode", "linear") == "circular" { at.remainder(cache.size(dim)) } else { at };
    cache.scatter(dim, &at.expand(update.shape()), &update)
}

/// `[time, batch, ..]` with the first `lengths` of each sample reversed.
pub(super) fn reversed(c: &Call, x: &Tensor, lengths: &Tensor) -> Tensor {
    let (time, [batch]) = (c.positions(x.size(0), 1), dims(lengths));
    let source = time.lt(lengths).if_else(lengths - &time - 1, &time);
    x.gather(0, &source.reshape([&[x.size(0), batch], &vec![1; x.ndim().max(2) - 2][..]].concat()).expand(x.shape()))
}

fn reverse_sequence(c: &Call) -> Tensor {
    let time = c.int("time_axis", 0);
    reversed(c, &c.x(0).transpose(0, time), &c.x(1)).transpose(0, time)
}

/// Without an `axis`, the op is on the flattened tensor.
fn along_axis(c: &Call) -> (Tensor, usize) {
    let x = c.x(0);
    if c.ints("axis").is_some() { (x.clone(), c.axis(0, x.ndim())) } else { (x.flatten(0, -1), 0) }
}

fn compress(c: &Call) -> Tensor {
    let (x, dim) = along_axis(c);
    x.index_select(dim, &c.x(1).nonzero().flatten(0, -1))
}

fn unique(c: &Call) -> Vec<Tensor> {
    use crate::dtype::Number;
    let (x, dim) = along_axis(c);
    let len = x.shape()[dim];
    let width = bounded(x.shape()).checked_div(len).unwrap_or(0);
    let host = Host::read(&x.movedim(dim, 0));
    let order = |a: &Number, b: &Number| match (a, b) {
        (Number::Int(a), Number::Int(b)) => a.cmp(b),
        _ => a.to_f64().partial_cmp(&b.to_f64()).unwrap_or_else(|| fail!("NaN is unsupported")),
    };
    let compare = |&a: &usize, &b: &usize| {
        let pairs = host.numbers[a * width..][..width].iter().zip(&host.numbers[b * width..]);
        pairs.map(|(a, b)| order(a, b)).find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
    };
    let mut sorted: Vec<usize> = (0..len).collect();
    sorted.sort_by(compare);
    let mut groups: Vec<&[usize]> = sorted.chunk_by(|a, b| compare(a, b).is_eq()).collect();
    if c.int("sorted", 1) == 0 {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; len];
    (0i64..).zip(&groups).for_each(|(at, group)| group.iter().for_each(|&member| inverse[member] = at));
    let each = |f: fn(&[usize]) -> usize| c.upload(groups.iter().map(|own| f(own) as i64).collect(), &[groups.len()]);
    let firsts = each(|group| group[0]);
    vec![x.index_select(dim, &firsts), firsts, c.upload(inverse, &[len]), each(<[usize]>::len)]
}
