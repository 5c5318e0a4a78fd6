//! Maps the cases of the ops on single elements onto the API.

use crate::args::{Args, Malformed, number, operand};
use oxyfuse::prelude::*;

pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    unary(op, args).or_else(|| binary(op, args)).or_else(|| with_keywords(op, args)).map(|output| vec![output])
}

fn unary(op: &str, args: &Args) -> Option<Tensor> {
    macro_rules! by_name {
        ($($name:ident),+) => {
            match op {
                $(stringify!($name) => Some(args.tensor("input").$name()),)+
                _ => None,
            }
        };
    }
    by_name! {
        logical_not, bitwise_not, neg, sign, floor, ceil, trunc, isnan, isinf, isfinite, abs, round, reciprocal,
        square, sqrt, rsqrt, exp, exp2, expm1, log, log2, log10, log1p, sin, cos, tan, asin, acos, atan, sinh, cosh,
        tanh, erf, sigmoid, relu, mish, silu, hardswish, logsigmoid, hardsigmoid
    }
}

fn binary(op: &str, args: &Args) -> Option<Tensor> {
    macro_rules! by_name {
        ($($name:ident),+) => {
            match op {
                $(stringify!($name) => Some(operand!(args, "other", |y| args.tensor("input").$name(y))),)+
                _ => None,
            }
        };
    }
    by_name! {
        mul, remainder, fmod, maximum, minimum, atan2, logaddexp, eq, ne, lt, le, gt, ge, logical_and, logical_or,
        logical_xor, bitwise_and, bitwise_or, bitwise_xor, bitwise_left_shift, bitwise_right_shift
    }
}

fn with_keywords(op: &str, args: &Args) -> Option<Tensor> {
    let (x, left) = (|| args.tensor("input"), || args.as_tensor("input", "other"));
    let is_plain = || args.float("alpha") == 1.0;
    Some(match op {
        "add" if is_plain() => operand!(args, "other", |y| x() + y),
        "sub" if is_plain() => operand!(args, "other", |y| left() - y),
        "add" => operand!(args, "other", |y| number!(args, "alpha", |alpha| x().add_scaled(y, alpha))),
        "sub" => operand!(args, "other", |y| number!(args, "alpha", |alpha| left().sub_scaled(y, alpha))),
        "div" => match args.optional("rounding_mode", Args::str) {
            None => operand!(args, "other", |y| left() / y),
            Some("trunc") => operand!(args, "other", |y| left().div_trunc(y)),
            Some("floor") => operand!(args, "other", |y| left().div_floor(y)),
            Some(other) => Malformed::raise(format!("the rounding mode `{other}` is unknown")),
        },
        "pow" => operand!(args, "exponent", |y| args.as_tensor("input", "exponent").pow(y)),
        "clamp" if args.value("max").is_null() => operand!(args, "min", |min| x().clamp_min(min)),
        "clamp" if args.value("min").is_null() => operand!(args, "max", |max| x().clamp_max(max)),
        "clamp" => operand!(args, "min", |min| operand!(args, "max", |max| x().clamp(min, max))),
        "lerp" => operand!(args, "weight", |weight| x().lerp(args.tensor("end"), weight)),
        "where" => {
            operand!(args, "input", |yes| operand!(args, "other", |no| args.tensor("condition").if_else(yes, no)))
        }
        "masked_fill" => operand!(args, "value", |value| x().masked_fill(args.tensor("mask"), value)),
        "nan_to_num" => x().nan_to_num(args.float("nan"), args.float("posinf"), args.float("neginf")),
        "to" => x().to_dtype(args.dtype("dtype")),
        "leaky_relu" => x().leaky_relu(args.float("negative_slope")),
        "elu" => x().elu(args.float("alpha")),
        "gelu" if args.str("approximate") == "tanh" => x().gelu_tanh(),
        "gelu" => x().gelu(),
        "softplus" => x().softplus_with(args.float("beta"), args.float("threshold")),
        "hardtanh" => x().hardtanh(args.float("min_val"), args.float("max_val")),
        _ => return None,
    })
}
