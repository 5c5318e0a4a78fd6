//! The commonest arithmetic on shapes, done directly. Any other op on values of the host goes through the CPU's tensors.

use super::{
    call::{Call, axis},
    datum::{Host, MOST_ON_HOST, integer},
    ops,
};
use crate::{DType, dtype::Number, layout};
use std::sync::Arc;

/// `None` for what is not done here. All the inputs are on the host.
pub(super) fn evaluate(c: &Call) -> Option<Arc<Host>> {
    let input = |at: usize| c.given(at)?.host().map(|host| &**host);
    let x = input(0)?;
    let same = |shape: &[usize]| {
        (layout::numel(shape) == x.numbers.len()).then(|| Host::new(x.dtype, shape, x.numbers.iter().copied()))
    };
    let pair = |dtype: DType, f: fn(i128, i128) -> Option<i128>| {
        map([x, input(1).filter(|other| other.dtype == x.dtype)?], dtype, |pair| match pair {
            [Number::Int(a), Number::Int(b)] => f(a, b).map(Number::Int),
            _ => None,
        })
    };
    match c.node.kind {
        "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" => same(&ops::reshaped(c, &x.shape)),
        "Cast" => map([x], c.dtype("to")?, |[x]| x.to_f64().is_finite().then_some(x)),
        "Add" => pair(x.dtype, i128::checked_add),
        "Sub" => pair(x.dtype, i128::checked_sub),
        "Mul" => pair(x.dtype, i128::checked_mul),
        "Div" => pair(x.dtype, i128::checked_div),
        "Equal" => pair(DType::Bool, |a, b| Some((a == b).into())),
        "Where" => {
            let [yes, no] = [input(1)?, input(2)?];
            map([x, yes, no], yes.dtype, |[is, yes, no]| Some(if is == Number::Int(0) { no } else { yes }))
        }
        "ConstantOfShape" => {
            let (shape, (number, dtype)) = (c.sizes(0), ops::fill(c));
            let count = layout::numel(&shape);
            (count <= MOST_ON_HOST && shape.len() <= 1).then(|| Host::new(dtype, &shape, vec![number; count]))
        }
        "Gather" if x.shape.len() == 1 && c.axis(0, 1) == 0 => {
            let index = input(1)?;
            let picked = index.numbers.iter().map(|&at| x.numbers[axis(integer(at), x.numbers.len())]);
            Some(Host::new(x.dtype, &index.shape, picked))
        }
        "Slice" if x.shape.len() == 1 => {
            let [(_, start, step, len)] = ops::slices(c, &x.shape)[..] else { return None };
            Some(Host::new(x.dtype, &[len], (0..len as i64).map(|at| x.numbers[(start + at * step) as usize])))
        }
        "Concat" if x.shape.len() == 1 && c.axis(0, 1) == 0 => {
            let part = |at| input(at).filter(|part| part.shape.len() == 1 && part.dtype == x.dtype);
            let parts: Vec<&Host> = (0..c.inputs.len()).map(part).collect::<Option<_>>()?;
            let len = parts.iter().map(|part| part.numbers.len()).sum();
            let numbers = parts.iter().flat_map(|part| part.numbers.iter().copied());
            (len <= MOST_ON_HOST).then(|| Host::new(x.dtype, &[len], numbers))
        }
        _ => None,
    }
}

/// Of operands that each have the result's shape or one element.
fn map<const N: usize>(
    operands: [&Host; N],
    dtype: DType,
    f: impl Fn([Number; N]) -> Option<Number>,
) -> Option<Arc<Host>> {
    let widest = operands.into_iter().max_by_key(|operand| (operand.numbers.len() != 1, operand.shape.len()))?;
    let fits = |x: &&Host| x.shape == widest.shape || (x.numbers.len() == 1 && x.shape.len() <= widest.shape.len());
    operands.iter().all(fits).then_some(())?;
    let numbers = (0..widest.numbers.len()).map(|at| f(operands.map(|x| x.numbers[at % x.numbers.len()])));
    Some(Host::new(dtype, &widest.shape, numbers.collect::<Option<Vec<_>>>()?))
}
