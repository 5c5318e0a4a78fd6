//! Linear layers in 8-bit floats. Each operand is scaled so that its largest element is the format's greatest.

use super::Tensor;
use crate::{
    dtype::DType,
    graph::{Composite, Op, SCALED_MATMUL, Value},
    ir::op::{Axes, Combiner, MapOp},
    layout,
};

/// With a smaller side, the casts take longer than the faster product saves. Unit tests reach it with small models.
const LEAST_SIDE: usize = if cfg!(test) { 32 } else { 1024 };
const WIDTH_MULTIPLE: usize = 16;
/// Stands in for the largest of a tensor of zeros.
const LEAST_MAGNITUDE: f64 = 1e-25;
/// Gradients need range more than precision.
const GRADIENT: DType = DType::F8E5M2;

/// `(x, greatest)`. By rows first, which fuses with a norm or a loss that makes them.
static SCALE: Composite = Composite {
    name: "scale",
    expand: |x| {
        let of_rows = x[0].widened().unary(MapOp::Abs).reduce(Combiner::Max, Axes::one(1));
        let largest = of_rows.reduce(Combiner::Max, Axes::one(0)).reshape(&[]);
        largest.binary(MapOp::Max, &largest.literal(LEAST_MAGNITUDE)) / &x[1]
    },
};

/// `(x, scale)`
static SCALED: Composite = Composite { name: "scaled", expand: |x| x[0].widened() * (1.0 / &x[1]) };

pub(super) fn pays(rows: usize, [outputs, inputs]: [usize; 2]) -> bool {
    rows.min(outputs).min(inputs) >= LEAST_SIDE
        && [outputs, inputs].iter().all(|side| side.is_multiple_of(WIDTH_MULTIPLE))
}

#[track_caller]
pub(super) fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    product([x, weight], [DType::F8E4M3; 2], bias, x.dtype())
}

/// `a · bᵀ + bias`. The gradients round the same operands again, and the compiler merges that with the first time.
#[track_caller]
fn product([a, b]: [&Tensor; 2], formats @ [of_a, of_b]: [DType; 2], bias: Option<&Tensor>, dtype: DType) -> Tensor {
    let [(left, left_scale), (right, right_scale)] = [rounded(&a.value, formats[0]), rounded(&b.value, formats[1])];
    let operands = [left, right, left_scale * right_scale].into_iter().chain(bias.map(|bias| bias.value.cast(dtype)));
    let (shape, dtypes) = (layout::copied(&[a.shape()[0], b.shape()[0]]), [a.dtype(), b.dtype()]);
    let recorder = Tensor::record(Value::record(Op::Composite(&SCALED_MATMUL), operands.collect(), shape, dtype))
        .wrt(b, [a], move |g, [a]| product([&g.t(), &a.t()], [GRADIENT, of_a], None, dtypes[1]))
        .wrt(a, [b], move |g, [b]| product([g, &b.t()], [GRADIENT, of_b], None, dtypes[0]));
    bias.into_iter().fold(recorder, |recorder, bias| recorder.through(bias)).done()
}

/// A matrix in 8 bits, and what to multiply that by.
fn rounded(x: &Value, dtype: DType) -> (Value, Value) {
    if let Some(Op::Permute(_)) = x.pending_op()
        && let Some(source) = x.unclaimed_inputs()
    {
        let (elements, scale) = rounded(&source[0], dtype);
        return (elements.t(), scale);
    }
    let greatest = x.literal(dtype.fp8().expect("it has 8 bits").greatest());
    let scale = Value::record(
        Op::Composite(&SCALE),
        [x.clone(), greatest].into_iter().collect(),
        layout::copied(&[]),
        DType::F32,
    );
    (
        Value::record(Op::Composite(&SCALED), [x.clone(), scale.clone()].into_iter().collect(), x.shape.clone(), dtype),
        scale,
    )
}
