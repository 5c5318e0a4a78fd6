//! Finds ONNX's large ops among the recorded primitives, and spells out in those what has no ONNX op.

use super::draft::{float, int, ints, text};
use crate::{
    DType,
    dtype::Number,
    graph::{Attention, Composite, Inputs, Op, Value},
    ir::op::{Axes, Combiner, Convolution, ConvolutionPart, MapOp},
    layout,
    onnx::proto::Attribute,
};
use smallvec::smallvec;

/// One node that gives a value, but for its dtype and its dimensions of size one.
pub(super) struct Large {
    pub op: &'static str,
    /// The node takes them all in the dtype of the first.
    pub operands: Vec<Value>,
    /// A last input.
    pub axes: Option<Axes>,
    pub attributes: Vec<Attribute>,
    pub needs_reshape: bool,
}

fn large(op: &'static str, operands: &[&Value], attributes: Vec<Attribute>) -> Option<Large> {
    Some(Large {
        op,
        operands: operands.iter().copied().cloned().collect(),
        axes: None,
        attributes,
        needs_reshape: false,
    })
}

/// Along the last dimension, with zeros for a row that is all hidden.
static GUARDED_SOFTMAX: Composite = Composite {
    name: "guarded softmax",
    expand: |x| {
        let weights = softmax(&x[0]);
        weights.binary(MapOp::Ne, &weights).select(&weights.literal(0), &weights)
    },
};

fn softmax(x: &Value) -> Value {
    let axes = Axes::one(x.rank() - 1);
    let exp = (x - x.reduce(Combiner::Max, axes)).unary(MapOp::QuickExp);
    &exp * (1.0 / exp.reduce(Combiner::Sum, axes))
}

/// The number of a fill.
pub(super) fn fill(value: &Value) -> Option<Number> {
    let (Op::Constant(bits) | Op::Scalar(bits)) = value.pending_op()? else { return None };
    Some(Number::from_bits(bits, value.dtype))
}

fn is_fill_of(value: &Value, number: f64) -> bool {
    value.rank() == 0 && fill(value).is_some_and(|own| own.to_f64() == number)
}

fn operands(value: &Value, op: MapOp) -> Option<Inputs> {
    value.pending().filter(|(own, _)| *own == Op::Map(op)).map(|(_, inputs)| inputs)
}

fn reduced(value: &Value, by: Combiner) -> Option<(Value, Axes)> {
    match value.pending()? {
        (Op::Reduce { combiner, axes }, inputs) if combiner == by => Some((inputs[0].clone(), axes)),
        _ => None,
    }
}

fn is_same(a: &Value, b: &Value) -> bool {
    a.sequence == b.sequence
}

pub(super) fn recognize(value: &Value) -> Option<Large> {
    let (op, x) = value.pending()?;
    match op {
        Op::Map(MapOp::Ne) if is_same(&x[0], &x[1]) && x[0].dtype.is_float() => large("IsNaN", &[&x[0]], vec![]),
        _ if !value.dtype.is_float() => None,
        Op::Composite(composite) => composite_op(composite.name, &x),
        Op::Convolution(settings, part) => convolution(settings, part, &x, value),
        Op::Map(MapOp::Max) if is_fill_of(&x[1], 0.0) => large("Relu", &[&x[0]], vec![]),
        Op::Map(MapOp::Add) => biased(&x[0], &x[1]),
        Op::Map(MapOp::Mul) => {
            let inverse = operands(&x[1], MapOp::Div).filter(|quotient| is_fill_of(&quotient[0], 1.0))?;
            normalized("Softmax", &operands(&x[0], MapOp::QuickExp)?[0], &inverse[1])
        }
        Op::Map(MapOp::Sub) => normalized("LogSoftmax", &x[0], &operands(&x[1], MapOp::Log)?[0]),
        Op::Map(MapOp::Div) => {
            let (terms, axes) = reduced(&x[0], Combiner::Sum).filter(|_| x[0].origin == value.origin)?;
            is_fill_of(&x[1], axes.extent(&terms.shape) as f64).then_some(())?;
            let mean = || Some(Large { axes: Some(axes), ..large("ReduceMean", &[&terms], vec![])? });
            pool("AveragePool", &terms, axes, false).or_else(mean)
        }
        Op::Reduce { combiner: Combiner::Max, axes } => match operands(&x[0], MapOp::Select) {
            Some(choice) if is_coverage(&choice[0]) && is_fill_of(&choice[2], f64::NEG_INFINITY) => {
                pool("MaxPool", &choice[1], axes, true).filter(|_| choice[0].origin == choice[1].origin)
            }
            _ => pool("MaxPool", &x[0], axes, false),
        },
        _ => None,
    }
}

fn composite_op(name: &str, x: &[Value]) -> Option<Large> {
    // A half goes through a norm in `f32`, whose weights may be of either dtype.
    let wide = || x[0].widened();
    match (name, x) {
        ("gelu", [x]) => large("Gelu", &[x], vec![]),
        ("gelu_tanh", [x]) => large("Gelu", &[x], vec![text("approximate", "tanh")]),
        ("linear", _) => large("Gemm", &Vec::from_iter(x), vec![int("transB", 1)]),
        ("layer_norm", [_, eps, weights @ ..]) => {
            let attributes = vec![int("axis", -(weights[0].rank() as i64)), float("epsilon", fill(eps)?.to_f64())];
            large("LayerNormalization", &Vec::from_iter([&wide()].into_iter().chain(weights)), attributes)
        }
        ("batch_norm", [_, mean, variance, eps, weight, bias]) => {
            let attributes = vec![float("epsilon", fill(eps)?.to_f64())];
            large("BatchNormalization", &[&wide(), weight, bias, mean, variance], attributes)
        }
        _ => None,
    }
}

/// If `shifted` is a value less its maximum along one axis, and `sum` is that of its exponentials.
fn normalized(op: &'static str, shifted: &Value, sum: &Value) -> Option<Large> {
    let (difference, (exp, axes)) = (operands(shifted, MapOp::Sub)?, reduced(sum, Combiner::Sum)?);
    let (x, own) = reduced(&difference[1], Combiner::Max)?;
    let fits = own == axes && is_same(&x, &difference[0]) && is_same(&operands(&exp, MapOp::QuickExp)?[0], shifted);
    let [axis] = Vec::from_iter(axes.iter())[..] else { return None };
    large(op, &[&x], vec![int("axis", axis as i64)]).filter(|_| fits)
}

fn convolution(settings: Convolution, part: ConvolutionPart, x: &[Value], result: &Value) -> Option<Large> {
    let (weight, pair) = (&x[1].shape, |pair: [u32; 2]| pair.map(i64::from));
    let mut attributes = vec![
        ints("kernel_shape", weight[2..].iter().map(|&size| size as i64)),
        ints("strides", pair(settings.stride)),
        ints("dilations", pair(settings.dilation)),
        ints("pads", pair(settings.padding).repeat(2)),
        int("group", settings.groups.into()),
    ];
    let extra = [0, 1].map(|axis| {
        let window = settings.window(axis, weight);
        let least = (x[0].shape[2 + axis] - 1) * window.stride + window.span();
        (result.shape[2 + axis] + 2 * window.padding) as i64 - least as i64
    });
    match part {
        ConvolutionPart::Output => large("Conv", &[&x[0], &x[1]], attributes),
        ConvolutionPart::InputGrad => {
            attributes.push(ints("output_padding", extra));
            large("ConvTranspose", &[&x[0], &x[1]], attributes)
        }
        ConvolutionPart::WeightGrad => None,
    }
}

fn biased(y: &Value, bias: &Value) -> Option<Large> {
    let (Op::Convolution(..), (Op::Reshape, vector)) = (y.pending_op()?, bias.pending()?) else { return None };
    let fits = *bias.shape == [y.shape[1], 1, 1] && vector[0].rank() == 1 && bias.dtype == y.dtype;
    let mut node = recognize(y).filter(|_| fits)?;
    node.operands.push(vector[0].clone());
    Some(node)
}

/// Whether it says which elements of some windows are not padding.
fn is_coverage(value: &Value) -> bool {
    match value.pending() {
        Some((Op::Map(MapOp::And) | Op::Unfold { .. } | Op::Slice { .. }, inputs)) => inputs.iter().all(is_coverage),
        other => other.is_some_and(|(op, _)| op == Op::Constant(1)),
    }
}

/// If these are windows along all spatial axes, reduced within each. Unless it `is_masked`, the padding counts as zeros.
fn pool(op: &'static str, windows: &Value, axes: Axes, is_masked: bool) -> Option<Large> {
    let count = axes.iter().count();
    (windows.rank() == 2 + 2 * count && axes == (0..count).map(|axis| 3 + 2 * axis).collect()).then_some(())?;
    let (mut x, mut overhangs) = (windows.clone(), false);
    let [mut kernel, mut strides, mut dilations, mut pads] = [const { Vec::new() }; 4];
    for own in 2..2 + count {
        let (Op::Unfold { dim, step, dilation }, inputs) = x.pending()? else { return None };
        let (steps, len) = (x.shape[own] as i64 - 1, x.shape[own + 1] as i64);
        let (source, pad) = match inputs[0].pending() {
            Some((Op::Slice { dim: along, start: start @ ..0, step: 1 }, inner))
                if along == dim && inputs[0].shape[own] as i64 == inner[0].shape[own] as i64 - start =>
            {
                (inner[0].clone(), -start)
            }
            _ => (inputs[0].clone(), 0),
        };
        let room = source.shape[own] as i64 + 2 * pad - ((len - 1) * dilation + 1);
        let is_whole = usize::from(dim) == own && step > 0 && dilation > 0 && pad < len && room >= 0;
        (is_whole && steps >= room / step && steps <= (room + step - 1) / step).then_some(())?;
        overhangs |= steps > room / step;
        [(&mut kernel, len), (&mut strides, step), (&mut dilations, dilation), (&mut pads, pad)]
            .into_iter()
            .for_each(|(list, own)| list.push(own));
        x = source;
    }
    let has_zeros = overhangs || (op == "MaxPool" && pads.iter().any(|&pad| pad > 0));
    let mut attributes = vec![
        ints("kernel_shape", kernel),
        ints("strides", strides),
        ints("dilations", dilations),
        ints("pads", pads.repeat(2)),
        int("ceil_mode", overhangs.into()),
    ];
    attributes.extend((op == "AveragePool").then(|| int("count_include_pad", 1)));
    Some(Large { needs_reshape: true, ..large(op, &[&x], attributes).filter(|_| is_masked || !has_zeros)? })
}

/// A matmul that keeps all its leading dimensions, as ONNX's does.
fn product(a: &Value, b: &Value) -> Value {
    let shape = layout::resized(&a.shape, a.rank() - 1, b.shape[b.rank() - 1]);
    Value::record(Op::Matmul { tf32: false }, smallvec![a.clone(), b.clone()], shape, a.dtype)
}

/// In the order that runtimes know, and fuse.
pub(super) fn attention(settings: Attention, inputs: &[Value]) -> Value {
    let q = inputs[0].widened();
    let [k, v] = [&inputs[1], &inputs[2]].map(|x| match (&*x.shape, q.shape[1]) {
        (&[batch, shared, time, width], heads) if shared != heads => {
            let spread = x.regrouped(2, 0, &[1]).expand(&[batch, shared, heads / shared, time, width]);
            spread.regrouped(1, 2, &[heads]).widened()
        }
        _ => x.widened(),
    });
    let (scores, extras) = (settings.score(&product(&q, &k.t()), inputs), settings.extras(inputs));
    let weights = match extras.masks[0].is_some() || extras.sequences.is_some() || extras.change.is_some() {
        true => Value::composite_map(&GUARDED_SOFTMAX, &[&scores]),
        false => softmax(&scores),
    };
    let weights = settings
        .dropped(inputs)
        .into_iter()
        .fold(weights, |weights, (dropped, gain)| dropped.select(&weights.literal(0), &(&weights * gain)));
    product(&weights, &v)
}

/// ONNX's shapes cannot depend on the groups' sizes, so each row meets every matrix and keeps one product.
pub(super) fn grouped_matmul([x, matrices, ends]: [&Value; 3]) -> Value {
    let (groups, rows) = (matrices.shape[0], x.shape[0]);
    let (row, ends) = (Value::positions(rows, 1, 3, x.device), ends.reshape(&[groups, 1, 1]));
    let is_own = ends.slice(0, -1, 1, groups).binary(MapOp::Le, &row).binary(MapOp::And, &row.binary(MapOp::Lt, &ends));
    let all = product(&x.regrouped(0, 0, &[1]).expand(&[groups, rows, x.shape[1]]), matrices);
    is_own.select(&all, &Value::constant(0, &[], all.dtype, x.device)).reduce(Combiner::Sum, Axes::one(0)).regrouped(
        0,
        1,
        &[],
    )
}

/// A map that ONNX lacks, in those that it has. The operands are all of one dtype.
pub(super) fn spelled_out(op: MapOp, x: &[Value]) -> Option<Value> {
    use {MapOp::*, std::f64::consts};
    let (a, number) = (&x[0], |number: f64| x[0].literal(number));
    let is_negative = |x: &Value| x.binary(Lt, &number(0.0));
    Some(match op {
        Trunc if a.dtype.is_float() => is_negative(a).select(&a.unary(Ceil), &a.unary(Floor)),
        Floor | Ceil | Trunc | Round if !a.dtype.is_float() => a.clone(),
        Rsqrt => 1.0 / a.unary(Sqrt),
        Exp2 => number(2.0).binary(Pow, a),
        Log2 => a.unary(Log) * consts::LOG2_E,
        Log10 => a.unary(Log) * consts::LOG10_E,
        // These two keep their precision near zero.
        Expm1 => (a * 0.5).unary(Tanh) * (a.unary(Exp) + 1.0),
        Log1p => {
            let (log, rounded) = ((a + 1.0).unary(Log), a + 1.0 - 1.0);
            let scaled = rounded.binary(Eq, a).select(&log, &(&log * (a / &rounded)));
            rounded.binary(Eq, &number(0.0)).select(a, &scaled)
        }
        Atan2 => {
            let is_level = a.binary(Eq, &number(0.0));
            let angle = is_level.select(a, &(a / &x[1]).unary(Atan));
            // A reciprocal shows the sign of a zero.
            let is_below = |x: &Value| is_negative(x).binary(Or, &is_negative(&(1.0 / x)));
            let turn = is_below(a).select(&number(-consts::PI), &number(consts::PI));
            is_below(&x[1]).select(&(&angle + turn), &angle)
        }
        Ne => a.binary(Eq, &x[1]).unary(Not),
        Select if x[1].dtype == DType::Bool => a.binary(And, &x[1]).binary(Or, &a.unary(Not).binary(And, &x[2])),
        _ => return None,
    })
}
