//! Types, constants and maps in CUDA C. The helpers that they call are in `kernels-cuda/prelude.cu`.

use crate::{
    dtype::DType::{self, *},
    ir::{loops::register, op::MapOp},
};

pub(super) fn from_word(word: &str, dtype: DType) -> String {
    match register(dtype) {
        F32 => format!("__uint_as_float((u32){word})"),
        F64 => format!("__longlong_as_double((i64){word})"),
        integer => format!("({integer}){word}"),
    }
}

/// The op on operands of `source`, rounded or wrapped to `target`.
pub(super) fn map(op: MapOp, operands: &[String], source: DType, target: DType) -> String {
    let (a, b) = (&operands[0], &operands[operands.len().min(2) - 1]);
    let infix = |sign: &str| format!("({a} {sign} {b})");
    let call = |function: &str| format!("{function}({})", operands.join(", "));
    // Signed overflow is undefined in C.
    let unsigned = if source.size() == 8 { U64 } else { U32 };
    let wrapping = |sign: &str| format!("(({unsigned}){a} {sign} ({unsigned}){b})");
    let libm = |name: &str| call(&format!("{name}{}", if source == F64 { "" } else { "f" }));
    let exact = match op {
        MapOp::Cast if target == Bool => format!("({a} != 0)"),
        MapOp::Cast if source.is_float() && target.is_integer() && target != U64 => format!("(i64){a}"),
        MapOp::Cast => a.clone(),
        MapOp::Encode(_) => call(&op.to_string()),
        MapOp::Select => format!("({a} ? {b} : {})", operands[2]),
        MapOp::Eq => infix("=="),
        MapOp::Ne => infix("!="),
        MapOp::Lt => infix("<"),
        MapOp::Le => infix("<="),
        MapOp::Max => call("greater"),
        MapOp::Min => call("lesser"),
        MapOp::And => infix("&"),
        MapOp::Or => infix("|"),
        MapOp::Xor => infix("^"),
        MapOp::Not if source == Bool => format!("!{a}"),
        MapOp::Not => format!("~{a}"),
        MapOp::Shl => call("shift_left"),
        MapOp::Shr => call("shift_right"),

        MapOp::Neg if !source.is_float() => format!("(0 - ({unsigned}){a})"),
        MapOp::Abs if !source.is_float() => format!("({a} < 0 ? 0 - ({unsigned}){a} : ({unsigned}){a})"),
        MapOp::Add if !source.is_float() => wrapping("+"),
        MapOp::Sub if !source.is_float() => wrapping("-"),
        MapOp::Mul if !source.is_float() => wrapping("*"),
        MapOp::Div if !source.is_float() => call("quotient"),
        MapOp::Rem if !source.is_float() => call("rest"),
        MapOp::Pow if !source.is_float() => call("power"),

        MapOp::Neg => format!("-({a})"),
        MapOp::Add => infix("+"),
        MapOp::Sub => infix("-"),
        MapOp::Mul => infix("*"),
        MapOp::Div => infix("/"),
        MapOp::Abs => libm("fabs"),
        MapOp::Rem => libm("fmod"),
        MapOp::Round => libm("rint"),
        MapOp::Floor
        | MapOp::Ceil
        | MapOp::Trunc
        | MapOp::Sqrt
        | MapOp::Rsqrt
        | MapOp::Exp
        | MapOp::QuickExp
        | MapOp::Exp2
        | MapOp::Expm1
        | MapOp::Log
        | MapOp::Log2
        | MapOp::Log10
        | MapOp::Log1p
        | MapOp::Sin
        | MapOp::Cos
        | MapOp::Tan
        | MapOp::Asin
        | MapOp::Acos
        | MapOp::Atan
        | MapOp::Sinh
        | MapOp::Cosh
        | MapOp::Tanh
        | MapOp::Sigmoid
        | MapOp::Erf
        | MapOp::QuickErf
        | MapOp::Pow
        | MapOp::Atan2 => libm(&format!("{op:?}").to_lowercase()),
    };
    match register(target) {
        _ if target.is_half() => format!("round_{target}((f32){exact})"),
        wide if wide == target => format!("({target}){exact}"),
        wide => format!("({wide})({target}){exact}"),
    }
}
