//! Arithmetic, logic, casts and activations.

use super::{Operator, data, datum, one, patterns};
use crate::{
    DType, Tensor,
    dtype::{Number, with_element},
    onnx::import::{
        call::Call,
        datum::{Datum, read},
    },
    origin::{fail, require},
};

pub(super) const OPS: &[Operator] = &[
    datum("Add", "", patterns::add),
    one("Sub", "", |c| c.x(0) - c.x(1)),
    datum("Mul", "", |c| patterns::scaled(c, |a, b| a * b, false)),
    datum("Div", "", |c| patterns::scaled(c, divide, true)),
    one("Mod", "fmod", modulo),
    one("Pow", "", power),
    one("Sum", "", |c| folded(c, |a, b| a + b)),
    one("Mean", "", |c| folded(c, |a, b| a + b) / c.inputs.len()),
    one("Max", "", |c| folded(c, |a, b| a.maximum(b))),
    one("Min", "", |c| folded(c, |a, b| a.minimum(b))),
    one("Clip", "min max", clip),
    one("Neg", "", |c| -c.x(0)),
    one("Abs", "", |c| c.x(0).abs()),
    one("Sign", "", |c| c.x(0).sign()),
    one("Floor", "", |c| c.x(0).floor()),
    one("Ceil", "", |c| c.x(0).ceil()),
    one("Round", "", |c| c.x(0).round()),
    one("Reciprocal", "", |c| c.x(0).reciprocal()),
    one("Sqrt", "", |c| c.x(0).sqrt()),
    datum("Exp", "", patterns::exp),
    one("Expm1", "", |c| c.x(0).expm1()),
    one("Log", "", patterns::log),
    one("Log1p", "", |c| c.x(0).log1p()),
    one("Erf", "", |c| c.x(0).erf()),
    one("Sin", "", |c| c.x(0).sin()),
    one("Cos", "", |c| c.x(0).cos()),
    one("Tan", "", |c| c.x(0).tan()),
    one("Asin", "", |c| c.x(0).asin()),
    one("Acos", "", |c| c.x(0).acos()),
    one("Atan", "", |c| c.x(0).atan()),
    one("Sinh", "", |c| c.x(0).sinh()),
    one("Cosh", "", |c| c.x(0).cosh()),
    one("Tanh", "", |c| c.x(0).tanh()),
    one("Asinh", "", |c| c.x(0).asinh()),
    one("Acosh", "", |c| c.x(0).acosh()),
    one("Atanh", "", |c| c.x(0).atanh()),
    one("Equal", "", |c| c.x(0).eq(c.x(1))),
    one("Less", "", |c| c.x(0).lt(c.x(1))),
    one("LessOrEqual", "", |c| c.x(0).le(c.x(1))),
    one("Greater", "", |c| c.x(0).gt(c.x(1))),
    one("GreaterOrEqual", "", |c| c.x(0).ge(c.x(1))),
    datum("IsNaN", "", patterns::is_nan),
    one("IsInf", "detect_negative detect_positive", is_infinite),
    datum("Where", "", patterns::select),
    one("Not", "", |c| c.x(0).logical_not()),
    one("And", "", |c| c.x(0).logical_and(c.x(1))),
    one("Or", "", |c| c.x(0).logical_or(c.x(1))),
    one("Xor", "", |c| c.x(0).logical_xor(c.x(1))),
    one("BitwiseNot", "", |c| c.x(0).bitwise_not()),
    one("BitwiseAnd", "", |c| c.x(0).bitwise_and(c.x(1))),
    one("BitwiseOr", "", |c| c.x(0).bitwise_or(c.x(1))),
    one("BitwiseXor", "", |c| c.x(0).bitwise_xor(c.x(1))),
    one("BitShift", "direction=LEFT|RIGHT", shift),
    // The last two attributes are for float8.
    datum("Cast", "to=dtype saturate round_mode", |c| patterns::cast(c, c.place.dtype(target(c)))),
    data("CastLike", "saturate round_mode", cast_like),
    one("BitCast", "to=dtype", bit_cast),
    one("Relu", "", |c| c.x(0).relu()),
    one("Sigmoid", "", |c| c.x(0).sigmoid()),
    one("Softplus", "", |c| c.x(0).softplus()),
    one("Softsign", "", |c| activated(c, "Softsign")),
    one("Mish", "", |c| c.x(0).mish()),
    one("HardSwish", "", |c| c.x(0).hardswish()),
    one("HardSigmoid", "alpha beta", |c| activated(c, "HardSigmoid")),
    one("LeakyRelu", "alpha", |c| activated(c, "LeakyRelu")),
    one("ThresholdedRelu", "alpha", |c| activated(c, "ThresholdedRelu")),
    one("Elu", "alpha", |c| activated(c, "Elu")),
    one("Selu", "alpha gamma", |c| rounded(c, |x| x.elu(c.float("alpha", 1.673_263_2)) * c.float("gamma", 1.050_701))),
    one("Celu", "alpha", |c| rounded(c, |x| celu(&x, c.float("alpha", 1.0)))),
    one("PRelu", "", |c| c.x(0).lt(0).if_else(c.x(0) * c.x(1), c.x(0))),
    one("Shrink", "bias lambd", |c| rounded(c, |x| shrink(&x, c.float("bias", 0.0), c.float("lambd", 0.5)))),
    one("Gelu", "approximate=none|tanh", |c| gelu(c, &c.x(0))),
    one("GeGLU", "approximate=none|tanh", |c| rounded(c, |x| gelu(c, &x) * gated(c))),
    one("Swish", "alpha", |c| rounded(c, |x| swish(&x, c.float("alpha", 1.0)))),
    one("SwiGLU", "alpha", |c| rounded(c, |x| swish(&x, c.float("alpha", 1.0)) * gated(c))),
];

/// A formula of the first input, which a half goes through in `f32`.
pub(super) fn rounded(c: &Call, formula: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    let x = c.x(0);
    formula(x.widened()).to_dtype(x.dtype())
}

/// By the name that recurrent and fused ops give it. It takes the parameters that it has from the two lists.
pub(super) fn activation<'a>(
    name: &'a str,
    alphas: &mut dyn Iterator<Item = f64>,
    betas: &mut dyn Iterator<Item = f64>,
) -> impl Fn(&Tensor) -> Tensor + use<'a> {
    let (alpha, beta) = match name {
        "LeakyRelu" => (alphas.next().unwrap_or(0.01), 0.0),
        "ThresholdedRelu" | "Elu" => (alphas.next().unwrap_or(1.0), 0.0),
        "HardSigmoid" => (alphas.next().unwrap_or(0.2), betas.next().unwrap_or(0.5)),
        "Affine" | "ScaledTanh" => (alphas.next().unwrap_or(1.0), betas.next().unwrap_or(0.0)),
        _ => (0.0, 0.0),
    };
    move |x| match name {
        "Relu" => x.relu(),
        "Tanh" => x.tanh(),
        "Sigmoid" => x.sigmoid(),
        "Softplus" => x.softplus(),
        "Softsign" => x / (x.abs() + 1),
        "LeakyRelu" => x.leaky_relu(alpha),
        "ThresholdedRelu" => x.gt(alpha).if_else(x, 0),
        "Elu" => x.elu(alpha),
        "HardSigmoid" => (x * alpha + beta).clamp(0, 1),
        "Affine" => x * alpha + beta,
        "ScaledTanh" => (x * beta).tanh() * alpha,
        _ => fail!("the activation {name} is unsupported"),
    }
}

fn activated(c: &Call, name: &str) -> Tensor {
    let [mut alphas, mut betas] = ["alpha", "beta"].map(|name| c.floats(name).into_iter().flatten().copied());
    rounded(c, |x| activation(name, &mut alphas, &mut betas)(&x))
}

fn folded(c: &Call, combine: fn(Tensor, Tensor) -> Tensor) -> Tensor {
    (1..c.inputs.len()).map(|input| c.x(input)).fold(c.x(0), combine)
}

fn divide(a: &Tensor, b: &Tensor) -> Tensor {
    if a.dtype().is_float() { a / b } else { a.div_trunc(b) }
}

fn modulo(c: &Call) -> Tensor {
    let (a, b) = (c.x(0), c.x(1));
    match (c.flag("fmod"), a.dtype().is_float()) {
        (true, _) => a.fmod(b),
        (false, false) => a.remainder(b),
        // A zero has the divisor's sign too.
        (false, true) => a.remainder(&b).copysign(b),
    }
}

fn power(c: &Call) -> Tensor {
    let x = c.x(0);
    let exponent = c.known(1).filter(|_| x.dtype().is_float() && c.datum(1).shape().len() <= x.ndim());
    exponent.map_or_else(|| x.pow(c.x(1)), |exponent| x.pow(exponent.to_f64())).to_dtype(x.dtype())
}

fn clip(c: &Call) -> Tensor {
    let x = c.x(0);
    let bound = |name, input| c.optional(input).or_else(|| Some(c.full(&[], *c.floats(name)?.first()?, x.dtype())));
    match (bound("min", 1), bound("max", 2)) {
        (Some(min), Some(max)) => x.clamp(min, max),
        (Some(min), None) => x.clamp_min(min),
        (None, Some(max)) => x.clamp_max(max),
        (None, None) => x,
    }
}

fn is_infinite(c: &Call) -> Tensor {
    let x = c.x(0);
    match ["detect_negative", "detect_positive"].map(|name| c.int(name, 1) != 0) {
        [true, true] => x.isinf(),
        [true, false] => x.eq(f64::NEG_INFINITY),
        [false, true] => x.eq(f64::INFINITY),
        [false, false] => c.full(x.shape(), 0, DType::Bool),
    }
}

fn shift(c: &Call) -> Tensor {
    let (x, by) = (c.x(0), c.x(1));
    let last = 8 * x.dtype().size() - 1;
    let is_within = by.ge(0).logical_and(by.le(last));
    let by = is_within.if_else(&by, last);
    match c.text("direction", "") {
        "LEFT" => is_within.if_else(x.bitwise_left_shift(by), 0),
        _ if x.dtype().is_unsigned() => is_within.if_else(x.bitwise_right_shift(by), 0),
        _ => x.bitwise_right_shift(by),
    }
}

fn target(c: &Call) -> DType {
    c.dtype("to").unwrap_or_else(|| fail!("the attribute to is missing"))
}

/// A number of the host stays there, whatever it is made like.
fn cast_like(c: &Call) -> Vec<Datum> {
    let dtype = c.datum(1).host().map_or_else(|| c.x(1).dtype(), |like| like.dtype);
    let is_plain = |number: &Number| dtype.is_float() || number.to_f64().is_finite();
    vec![match c.datum(0).host().filter(|host| host.numbers.iter().all(is_plain)) {
        Some(host) => Datum::Host(host.cast(dtype, c.place)),
        None => patterns::cast(c, c.place.dtype(dtype)),
    }]
}

/// No tensor op shows an element's bits, so they go through the host.
fn bit_cast(c: &Call) -> Tensor {
    let (x, dtype) = (c.x(0), target(c));
    require!(x.dtype().size() == dtype.size(), "{} and {dtype} differ in size", x.dtype());
    let cast =
        with_element!(x.dtype(), T => Tensor::from_bytes(bytemuck::cast_slice(&read::<T>(&x)), x.shape(), dtype));
    cast.to(c.place.device)
}

fn celu(x: &Tensor, alpha: f64) -> Tensor {
    x.gt(0).if_else(x, (x.clamp_max(0) / alpha).expm1() * alpha)
}

fn shrink(x: &Tensor, bias: f64, lambda: f64) -> Tensor {
    x.lt(-lambda).if_else(x + bias, x.gt(lambda).if_else(x - bias, 0))
}

fn gelu(c: &Call, x: &Tensor) -> Tensor {
    if c.text("approximate", "none") == "tanh" { x.gelu_tanh() } else { x.gelu() }
}

pub(super) fn swish(x: &Tensor, alpha: f64) -> Tensor {
    if alpha == 1.0 { x.silu() } else { x * (x * alpha).sigmoid() }
}

fn gated(c: &Call) -> Tensor {
    let (gate, value) = (c.x(0), c.x(1));
    require!(gate.shape() == value.shape(), "{:?} and {:?} must be one shape", gate.shape(), value.shape());
    value
}
