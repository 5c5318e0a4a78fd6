//! Ops that make a tensor from a shape or a few numbers, and the random ones.

use super::{Operator, data, one};
use crate::{
    DType, Tensor,
    dtype::Number,
    onnx::import::{
        call::{Call, dims, size},
        datum::Datum,
        graph::Attribute,
    },
    origin::{fail, require},
};

pub(super) const OPS: &[Operator] = &[
    one("ConstantOfShape", "value", |c| c.place.full(&c.sizes(0), fill(c).0, fill(c).1)),
    one("Range", "stash_type", range),
    one("EyeLike", "dtype=dtype k", eye),
    one("OneHot", "axis", one_hot),
    // The numbers come from `manual_seed`, whatever `seed` says.
    one("RandomNormal", "dtype=dtype mean scale seed shape", normal).unfolded(),
    one("RandomNormalLike", "dtype=dtype mean scale seed", normal).unfolded(),
    one("RandomUniform", "dtype=dtype high low seed shape", uniform).unfolded(),
    one("RandomUniformLike", "dtype=dtype high low seed", uniform).unfolded(),
    one("Bernoulli", "dtype=dtype seed", |c| c.x(0).bernoulli().to_dtype(dtype_like(c))).unfolded(),
    one("Multinomial", "dtype=dtype sample_size seed", multinomial).unfolded(),
    data("Dropout", "ratio seed", dropout),
];

/// What a `ConstantOfShape` is filled with.
pub(crate) fn fill(c: &Call) -> (Number, DType) {
    match c.attribute("value") {
        None => (Number::Float(0.0), DType::F32),
        Some(Attribute::Tensor(value)) if value.numbers.len() == 1 => (value.numbers[0], value.dtype),
        Some(_) => fail!("the value must be a tensor of one element"),
    }
}

fn range(c: &Call) -> Tensor {
    let ([start, limit, step], dtype) = ([0, 1, 2].map(|input| c.datum(input).number()), c.x(0).dtype());
    require!(step.to_f64() != 0.0, "the step is zero");
    if let [Number::Int(start), Number::Int(limit), Number::Int(step)] = [start, limit, step] {
        let len = ((limit - start + step - step.signum()) / step).clamp(0, i64::MAX.into());
        return (c.positions(len as usize, 0) * step as i64 + start as i64).to_dtype(dtype);
    }
    let [start, limit, step] = [start, limit, step].map(Number::to_f64);
    // In the range's own precision, where 0.3 / 0.1 may be whole.
    let steps =
        if dtype == DType::F64 { (limit - start) / step } else { ((limit - start) as f32 / step as f32).into() };
    (c.positions(steps.ceil() as usize, 0).to_dtype(dtype.computed_in()) * step + start).to_dtype(dtype)
}

fn dtype_like(c: &Call) -> DType {
    c.place.dtype(c.dtype("dtype").or(c.optional(0).map(|x| x.dtype())).unwrap_or(DType::F32))
}

fn eye(c: &Call) -> Tensor {
    let [rows, columns] = dims(&c.x(0));
    (c.positions(columns, 0) - c.positions(rows, 1)).eq(c.int("k", 0)).to_dtype(dtype_like(c))
}

fn one_hot(c: &Call) -> Tensor {
    let (index, depth, values) = (c.x(0).to_dtype(DType::I64), c.count(1), c.x(2));
    let axis = c.axis(-1, index.ndim() + 1);
    let classes = c.positions(depth, index.ndim() - axis);
    let index = index.lt(0).if_else(&index + depth, &index).unsqueeze(axis);
    index.eq(classes).if_else(values.select(0, 1), values.select(0, 0))
}

/// Zeros with the shape of the result, in the dtype that it is computed in.
fn template(c: &Call) -> Tensor {
    let shape = c.ints("shape").map_or_else(|| c.datum(0).shape(), |own| own.iter().copied().map(size).collect());
    c.full(&shape, 0, dtype_like(c).computed_in())
}

fn normal(c: &Call) -> Tensor {
    (Tensor::randn_like(&template(c)) * c.float("scale", 1.0) + c.float("mean", 0.0)).to_dtype(dtype_like(c))
}

fn uniform(c: &Call) -> Tensor {
    let (low, high) = (c.float("low", 0.0), c.float("high", 1.0));
    (Tensor::rand_like(&template(c)) * (high - low) + low).to_dtype(dtype_like(c))
}

fn multinomial(c: &Call) -> Tensor {
    let samples = c.x(0).softmax(-1).multinomial(size(c.int("sample_size", 1)), true);
    samples.to_dtype(c.dtype("dtype").unwrap_or(DType::I32))
}

fn dropout(c: &Call) -> Vec<Datum> {
    let (x, is_on) = (c.x(0), c.is_training || c.integer(2).is_some_and(|on| on != 0));
    let ratio = if is_on { c.real(1).unwrap_or(c.float("ratio", 0.5)) } else { 0.0 };
    if ratio == 0.0 {
        return vec![c.datum(0).clone(), Datum::Tensor(c.full(x.shape(), 1, DType::Bool))];
    }
    let gains = crate::dropout(&Tensor::ones_like(&x), ratio, true);
    [&x * &gains, gains.ne(0)].map(Datum::Tensor).into()
}
