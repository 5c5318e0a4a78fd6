//! Maps the cases of convolution, pooling, resampling, scans and sorts onto the API.

use crate::args::{Args, Malformed, both, with};
use oxyfuse::prelude::*;

pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    let (x, dim) = (|| args.tensor("input"), || args.int("dim"));
    let (weight, bias) = (|| args.tensor("weight"), || args.optional("bias", Args::tensor));
    let output = match op {
        "cumsum" => x().cumsum(dim()),
        "cumprod" => x().cumprod(dim()),
        "argsort" if args.bool("descending") => x().argsort_descending(dim()),
        "argsort" => x().argsort(dim()),
        "sort" if args.bool("descending") => return both(x().sort_descending(dim())),
        "sort" => return both(x().sort(dim())),
        "topk" if args.bool("largest") => return both(x().topk(args.size("k"), dim())),
        "topk" => return both(x().topk_smallest(args.size("k"), dim())),
        "nonzero" => x().nonzero(),
        "masked_select" => x().masked_select(args.tensor("mask")),
        "embedding_bag" => embedding_bag(x(), weight(), bag(args)),
        "unfold" => x().unfold(args.int("dimension"), args.size("size"), args.size("step")),
        "max_pool1d" => max_pool1d(x(), args.ints("kernel_size"), max_pool(args)),
        "max_pool2d" => max_pool2d(x(), args.ints("kernel_size"), max_pool(args)),
        "avg_pool1d" => avg_pool1d(x(), args.ints("kernel_size"), avg_pool(args)),
        "avg_pool2d" => {
            let divisor = args.optional("divisor_override", Args::int);
            avg_pool2d(x(), args.ints("kernel_size"), with(avg_pool(args), divisor, AvgPoolOptions::divisor_override))
        }
        "adaptive_avg_pool2d" => adaptive_avg_pool2d(x(), args.ints("output_size")),
        "interpolate" => interpolate(x(), interpolation(args)),
        "conv1d" => conv1d(x(), weight(), bias(), convolution(args)),
        "conv2d" => conv2d(x(), weight(), bias(), convolution(args)),
        "conv_transpose1d" => conv_transpose1d(x(), weight(), bias(), transposed(args)),
        "conv_transpose2d" => conv_transpose2d(x(), weight(), bias(), transposed(args)),
        _ => return None,
    };
    Some(vec![output])
}

fn bag(args: &Args) -> EmbeddingBagOptions {
    let mode = match args.str("mode") {
        "sum" => EmbeddingBagMode::Sum,
        "mean" => EmbeddingBagMode::Mean,
        other => Malformed::raise(format!("the mode `{other}` is unknown")),
    };
    let options = EmbeddingBagOptions::new().mode(mode).include_last_offset(args.bool("include_last_offset"));
    let options = with(options, args.optional("offsets", Args::tensor), EmbeddingBagOptions::offsets);
    let options = with(options, args.optional("padding_idx", Args::int), EmbeddingBagOptions::padding_idx);
    with(options, args.optional("per_sample_weights", Args::tensor), EmbeddingBagOptions::per_sample_weights)
}

pub fn max_pool(args: &Args) -> MaxPoolOptions {
    let options = MaxPoolOptions::new().stride(args.ints("stride")).padding(args.ints("padding"));
    options.dilation(args.ints("dilation")).ceil_mode(args.bool("ceil_mode"))
}

pub fn avg_pool(args: &Args) -> AvgPoolOptions {
    let options = AvgPoolOptions::new().stride(args.ints("stride")).padding(args.ints("padding"));
    options.ceil_mode(args.bool("ceil_mode")).count_include_pad(args.bool("count_include_pad"))
}

pub fn mode(args: &Args) -> InterpolateMode {
    match args.str("mode") {
        "nearest" => InterpolateMode::Nearest,
        "linear" => InterpolateMode::Linear,
        "bilinear" => InterpolateMode::Bilinear,
        "bicubic" => InterpolateMode::Bicubic,
        "trilinear" => InterpolateMode::Trilinear,
        "nearest-exact" => InterpolateMode::NearestExact,
        "area" => InterpolateMode::Area,
        other => Malformed::raise(format!("the mode `{other}` is unknown")),
    }
}

pub fn interpolation(args: &Args) -> InterpolateOptions {
    let options =
        with(InterpolateOptions::new().mode(mode(args)), args.optional("size", Args::ints), InterpolateOptions::size);
    let options = with(options, args.optional("align_corners", Args::bool), InterpolateOptions::align_corners);
    with(options, args.optional("scale_factor", Args::floats).as_deref(), InterpolateOptions::scale_factors)
}

pub fn convolution(args: &Args) -> ConvOptions {
    let options =
        ConvOptions::new().stride(args.ints("stride")).dilation(args.ints("dilation")).groups(args.size("groups"));
    match args.value("padding").as_str() {
        Some("same") => options.padding_same(),
        Some("valid") => options,
        _ => options.padding(args.ints("padding")),
    }
}

pub fn transposed(args: &Args) -> ConvTransposeOptions {
    let options = ConvTransposeOptions::new().stride(args.ints("stride")).padding(args.ints("padding"));
    options.output_padding(args.ints("output_padding")).dilation(args.ints("dilation")).groups(args.size("groups"))
}
