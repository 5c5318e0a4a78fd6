//! What each IR must satisfy, as its `verify`, which gives the first fault in words. Each takes about linear time.

/// Returns the message as a fault, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod kernel;
mod loops;
mod plan;
mod tensor;

use super::op::MapOp;
use crate::dtype::DType;

type Verdict = Result<(), String>;

/// A half is held as an `f32`, so either may stand for the other.
fn agree(a: DType, b: DType) -> bool {
    a.computed_in() == b.computed_in()
}

fn map_types(op: MapOp, operands: &[DType], result: DType) -> Verdict {
    use MapOp::*;
    let like_result = |operands: &[DType]| operands.iter().all(|&operand| agree(operand, result));
    let fits = match op {
        Cast => operands.len() == 1,
        Encode(_) => operands == [DType::F32] && result == DType::U8,
        Neg | Abs | Not | Floor | Ceil | Trunc | Round => operands.len() == 1 && like_result(operands),
        Sqrt | Rsqrt | Exp | QuickExp | Exp2 | Expm1 | Log | Log2 | Log10 | Log1p | Sin | Cos | Tan | Asin | Acos
        | Atan | Sinh | Cosh | Tanh | Sigmoid | Erf | QuickErf => {
            operands.len() == 1 && like_result(operands) && result.is_float()
        }
        Add | Sub | Mul | Div | Rem | Pow | Atan2 | Max | Min => operands.len() == 2 && like_result(operands),
        And | Or | Xor | Shl | Shr => operands.len() == 2 && like_result(operands) && !result.is_float(),
        Eq | Ne | Lt | Le => matches!(*operands, [a, b] if agree(a, b)) && result == DType::Bool,
        Select => matches!(*operands, [DType::Bool, _, _]) && like_result(&operands[1..]),
    };
    ensure!(fits, "{op} cannot make {result} of {operands:?}");
    Ok(())
}

/// Checks that every element of a strided view is among the `length` of its memory.
fn view_within(shape: &[usize], strides: &[i64], offset: i64, length: usize) -> Verdict {
    ensure!(shape.len() == strides.len(), "the shape {shape:?} has the strides {strides:?}");
    let reaches = shape.iter().zip(strides).map(|(&size, stride)| (size as i64 - 1) * stride);
    let (least, most) = reaches.fold((offset, offset), |(low, high), reach| (low + reach.min(0), high + reach.max(0)));
    ensure!(
        shape.contains(&0) || (least >= 0 && most < length as i64),
        "the view reaches elements {least} to {most} of {length}"
    );
    Ok(())
}
