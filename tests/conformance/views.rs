//! Maps the cases of views, padding and indexing onto the API.

use crate::args::{Args, Malformed, operand};
use oxyfuse::prelude::*;

pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    let (x, dim, index) = (|| args.tensor("input"), || args.int("dim"), || args.tensor("index"));
    let output = match op {
        "reshape" => x().reshape(args.ints("shape")),
        "permute" => x().permute(args.ints("dims")),
        "transpose" => x().transpose(args.int("dim0"), args.int("dim1")),
        "squeeze" if args.value("dim").is_null() => x().squeeze_all(),
        "squeeze" => x().squeeze(args.ints("dim")),
        "unsqueeze" => x().unsqueeze(dim()),
        "flatten" => x().flatten(args.int("start_dim"), args.int("end_dim")),
        "expand" => x().expand(args.ints("size")),
        "narrow" if args.int("start") < 0 => {
            let start = x().size(dim()).wrapping_add_signed(args.int("start") as isize);
            x().narrow(dim(), start, args.size("length"))
        }
        "narrow" => x().narrow(dim(), args.size("start"), args.size("length")),
        "select" => x().select(dim(), args.int("index")),
        "split" => return Some(x().split(args.size("split_size"), dim())),
        "split_with_sizes" => return Some(x().split_with_sizes(args.sizes("split_sizes"), dim())),
        "chunk" => return Some(x().chunk(args.size("chunks"), dim())),
        "unbind" => return Some(x().unbind(dim())),
        "cat" => Tensor::cat(args.tensors("tensors"), dim()),
        "stack" => Tensor::stack(args.tensors("tensors"), dim()),
        "repeat" => x().repeat(args.ints("repeats")),
        "repeat_interleave" => {
            let (x, dim) = if args.value("dim").is_null() { (x().flatten(0, -1), 0) } else { (x().clone(), dim()) };
            match args.is_tensor("repeats") {
                true => x.repeat_interleave_by(args.tensor("repeats"), dim),
                false => x.repeat_interleave(args.size("repeats"), dim),
            }
        }
        "flip" => x().flip(args.ints("dims")),
        "roll" if args.value("dims").is_null() => x().flatten(0, -1).roll(args.ints("shifts"), 0).reshape(x().shape()),
        "roll" => x().roll(args.ints("shifts"), args.ints("dims")),
        "tril" => x().tril(args.int("diagonal")),
        "triu" => x().triu(args.int("diagonal")),
        "diagonal" => x().diagonal(args.int("offset"), args.int("dim1"), args.int("dim2")),
        "pad" => pad(x(), args.ints("pad"), pad_mode(args)),
        "index_select" => x().index_select(dim(), index()),
        "gather" => x().gather(dim(), index()),
        "scatter" => operand!(args, "src", |source| x().scatter(dim(), index(), source)),
        "scatter_add" => x().scatter_add(dim(), index(), args.tensor("src")),
        "index_add" if args.int("alpha") == 1 => x().index_add(dim(), index(), args.tensor("source")),
        "index_add" => x().index_add_scaled(dim(), index(), args.tensor("source"), args.int("alpha")),
        "one_hot" if args.int("num_classes") == -1 => one_hot(x(), None),
        "one_hot" => one_hot(x(), args.size("num_classes")),
        _ => return None,
    };
    Some(vec![output])
}

fn pad_mode(args: &Args) -> PadMode {
    match args.str("mode") {
        "constant" => PadMode::Constant(args.optional("value", Args::float).unwrap_or(0.0)),
        "reflect" => PadMode::Reflect,
        "replicate" => PadMode::Replicate,
        "circular" => PadMode::Circular,
        other => Malformed::raise(format!("the mode `{other}` is unknown")),
    }
}
