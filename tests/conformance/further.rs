//! Maps the second corpus's cases onto the API.

use crate::{
    args::{Args, Malformed, both, with},
    structured::{avg_pool, convolution, interpolation, max_pool, mode, transposed},
};
use oxyfuse::prelude::*;

fn unknown(word: &str) -> ! {
    Malformed::raise(format!("`{word}` is unknown"))
}

pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    let (x, other, dim) = (|| args.tensor("input"), || args.tensor("other"), || args.int("dim"));
    let optional = |name: &str| args.optional(name, Args::tensor);
    let kept = |y: Tensor| if args.bool("keepdim") && x().ndim() > 0 { y.unsqueeze(dim()) } else { y };
    let output = match op {
        "asinh" => x().asinh(),
        "acosh" => x().acosh(),
        "atanh" => x().atanh(),
        "erfc" => x().erfc(),
        "erfinv" => x().erfinv(),
        "lgamma" => x().lgamma(),
        "digamma" => x().digamma(),
        "sinc" => x().sinc(),
        "i0" => x().i0(),
        "logit" => x().logit(args.optional("eps", Args::float)),
        "frac" => x().frac(),
        "hypot" => x().hypot(other()),
        "xlogy" => x().xlogy(other()),
        "copysign" => x().copysign(other()),
        "isclose" => {
            let is_close = x().isclose(other(), args.float("rtol"), args.float("atol"));
            let are_nan = x().isnan().logical_and(other().isnan());
            if args.bool("equal_nan") { is_close.logical_or(are_nan) } else { is_close }
        }
        "cummax" => return both(x().cummax(dim())),
        "cummin" => return both(x().cummin(dim())),
        "logcumsumexp" => x().logcumsumexp(dim()),
        "median" => return Some(<[Tensor; 2]>::from(x().median_dim(dim())).map(kept).into()),
        "kthvalue" => return Some(<[Tensor; 2]>::from(x().kthvalue(args.size("k"), dim())).map(kept).into()),
        "quantile" => quantile(args, kept),
        "searchsorted" => args.tensor("sorted_sequence").searchsorted(x(), args.bool("right")),
        "bucketize" => x().bucketize(args.tensor("boundaries"), args.bool("right")),
        "unique" => return Some(<[Tensor; 3]>::from(x().unique()).into()),
        "bincount" => x().bincount(optional("weights"), args.size("minlength")),
        "isin" => args.tensor("elements").isin(args.tensor("test_elements")),
        "count_nonzero" => match args.optional("dim", Args::ints).filter(|dims| !dims.is_empty()) {
            Some(dims) => x().count_nonzero_dim(dims),
            None => x().count_nonzero(),
        },
        "cdist" => args.tensor("x1").cdist(args.tensor("x2"), args.float("p")),
        "scatter_reduce" => {
            let reduction = match args.str("reduce") {
                "sum" => ScatterReduction::Sum,
                "prod" => ScatterReduction::Prod,
                "mean" => ScatterReduction::Mean,
                "amax" => ScatterReduction::Amax,
                "amin" => ScatterReduction::Amin,
                other => unknown(other),
            };
            x().scatter_reduce(dim(), args.tensor("index"), args.tensor("src"), reduction, args.bool("include_self"))
        }
        "index_put" if args.bool("accumulate") => x().slice_add(args.tensors("indices"), args.tensor("values")),
        "index_put" => x().slice_assign(args.tensors("indices"), args.tensor("values")),
        "masked_scatter" => x().masked_scatter(args.tensor("mask"), args.tensor("source")),
        "take_along_dim" => match args.optional("dim", Args::int) {
            Some(dim) => x().take_along_dim(args.tensor("indices"), dim),
            None => x().flatten(0, -1).take_along_dim(&args.tensor("indices").flatten(0, -1), 0),
        },
        "diag" => x().diag(args.int("diagonal")),
        "diag_embed" => x().diag_embed(args.int("offset"), args.int("dim1"), args.int("dim2")),
        "trace" => x().trace(),
        "kron" => x().kron(other()),
        "cross" => x().cross(other(), dim()),
        "diff" => x().diff(args.size("n"), dim()),
        "movedim" => x().movedim(args.ints("source"), args.ints("destination")),
        "unflatten" => x().unflatten(dim(), args.ints("sizes")),
        "rot90" => x().rot90(args.int("k"), args.ints("dims")),
        "meshgrid" => {
            let is_swapped = args.str("indexing") == "xy" && args.tensors("tensors").len() > 1;
            let swapped = |grid: Tensor| if is_swapped { grid.transpose(0, 1) } else { grid };
            return Some(Tensor::meshgrid(args.tensors("tensors")).into_iter().map(swapped).collect());
        }
        "conv3d" => conv3d(x(), args.tensor("weight"), optional("bias"), convolution(args)),
        "conv_transpose3d" => conv_transpose3d(x(), args.tensor("weight"), optional("bias"), transposed(args)),
        "max_pool3d" => max_pool3d(x(), args.ints("kernel_size"), max_pool(args)),
        "avg_pool3d" => {
            let divisor = args.optional("divisor_override", Args::int);
            avg_pool3d(x(), args.ints("kernel_size"), with(avg_pool(args), divisor, AvgPoolOptions::divisor_override))
        }
        "instance_norm" => instance_norm(x(), optional("weight"), optional("bias"), args.float("eps")),
        "prelu" => x().prelu(args.tensor("weight")),
        "pixel_shuffle" => pixel_shuffle(x(), args.size("upscale_factor")),
        "pixel_unshuffle" => pixel_unshuffle(x(), args.size("downscale_factor")),
        "im2col" => {
            let options = ConvOptions::new().stride(args.ints("stride")).dilation(args.ints("dilation"));
            unfold(x(), args.ints("kernel_size"), options.padding(args.ints("padding")))
        }
        "grid_sample" => {
            let padding = match args.str("padding_mode") {
                "zeros" => GridPadding::Zeros,
                "border" => GridPadding::Border,
                "reflection" => GridPadding::Reflection,
                other => unknown(other),
            };
            let options = GridSampleOptions::new().mode(mode(args)).padding_mode(padding);
            grid_sample(x(), args.tensor("grid"), options.align_corners(args.bool("align_corners")))
        }
        "resize" => interpolate(x(), interpolation(args).antialias(args.bool("antialias"))),
        "ctc_loss" => {
            let loss = CtcLoss::new().blank(args.size("blank")).zero_infinity(args.bool("zero_infinity"));
            let [targets, times, labels] = ["targets", "input_lengths", "target_lengths"].map(|name| args.tensor(name));
            loss.reduction(reduction(args)).forward(&x().log_softmax(-1), targets, times, labels)
        }
        "margin_ranking_loss" => {
            let loss = MarginRankingLoss::new().margin(args.float("margin")).reduction(reduction(args));
            loss.forward(args.tensor("input1"), args.tensor("input2"), args.tensor("target"))
        }
        "solve" => x().solve(other()),
        "inv" => x().inv(),
        "pinv" => x().pinv(),
        "det" => x().det(),
        "slogdet" => return both(x().slogdet()),
        "svdvals" => x().svdvals(),
        "cholesky" if args.bool("upper") => x().t().cholesky().t(),
        "cholesky" => x().cholesky(),
        "matrix_exp" => x().matrix_exp(),
        "fft" => Tensor::complex(x(), &Tensor::zeros_like(x())).fft(fft_options(args)),
        "rfft" => x().rfft(fft_options(args)),
        _ => return None,
    };
    Some(vec![output])
}

fn fft_options(args: &Args) -> FftOptions {
    let norm = match args.optional("norm", Args::str) {
        None | Some("backward") => FftNorm::Backward,
        Some("forward") => FftNorm::Forward,
        Some("ortho") => FftNorm::Ortho,
        Some(other) => unknown(other),
    };
    with(FftOptions::new().dim(args.int("dim")).norm(norm), args.optional("n", Args::int), FftOptions::n)
}

fn quantile(args: &Args, kept: impl Fn(Tensor) -> Tensor) -> Tensor {
    let (x, q) = (args.tensor("input"), args.float("q"));
    let interpolation = match args.str("interpolation") {
        "linear" => QuantileInterpolation::Linear,
        "midpoint" => QuantileInterpolation::Midpoint,
        other => unknown(other),
    };
    match args.optional("dim", Args::int) {
        Some(dim) => kept(x.quantile(q, dim, interpolation)),
        None => {
            let rank = if args.bool("keepdim") { x.ndim() } else { 0 };
            x.flatten(0, -1).quantile(q, 0, interpolation).reshape(vec![1; rank])
        }
    }
}

fn reduction(args: &Args) -> Reduction {
    match args.str("reduction") {
        "mean" => Reduction::Mean,
        "sum" => Reduction::Sum,
        "none" => Reduction::None,
        other => unknown(other),
    }
}
