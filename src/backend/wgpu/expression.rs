//! Types, constants and maps in WGSL. The functions that they call are in `kernels-wgsl`.

use crate::{
    dtype::DType::{self, *},
    ir::{loops::register, op::MapOp},
};

/// The type of a register. A 64-bit integer is two words on every adapter.
pub(crate) fn type_name(dtype: DType) -> String {
    if matches!(dtype, I64 | U64) { "vec2u".to_owned() } else { register(dtype).to_string() }
}

/// The type of an element's bits. Those of a narrow one are the lowest of a word, and the others are zero.
pub(super) fn bits_type(dtype: DType) -> &'static str {
    if dtype.size() == 8 { "vec2u" } else { "u32" }
}

/// The type of a vector of so many bytes, which is held as it lies in memory.
pub(super) fn vector_type(bytes: usize) -> &'static str {
    ["u32", "vec2u", "vec4u"][bytes / 8]
}

pub(super) fn vector(lanes: &[String], dtype: DType) -> String {
    let shifted = |(at, lane): (usize, &String)| match at * 8 * dtype.size() {
        0 => to_bits(lane, dtype),
        shift => format!("({} << {shift}u)", to_bits(lane, dtype)),
    };
    let word = |lanes: &[String]| Vec::from_iter(lanes.iter().enumerate().map(shifted)).join(" | ");
    let words: Vec<String> = lanes.chunks(4 / dtype.size()).map(word).collect();
    format!("{}({})", vector_type(4 * words.len()), words.join(", "))
}

pub(super) fn lane(vector: &str, lane: usize, dtype: DType) -> String {
    let (size, byte) = (dtype.size(), lane * dtype.size());
    let word = if size == 1 { vector.to_owned() } else { format!("{vector}[{}]", byte / 4) };
    let bits = if size == 4 { word } else { format!("(({word} >> {}u) & {}u)", byte % 4 * 8, (1 << (8 * size)) - 1) };
    from_bits(&bits, dtype)
}

pub(super) fn from_bits(bits: &str, dtype: DType) -> String {
    match dtype {
        Bool => format!("({bits} != 0u)"),
        U8 | U16 | U32 | U64 | I64 => bits.to_owned(),
        I8 | I16 | I32 => wrapped(bits, dtype),
        F16 => format!("f16_value({bits})"),
        BF16 => format!("bitcast<f32>({bits} << 16u)"),
        F32 => format!("bitcast<f32>({bits})"),
        F64 => format!("f64_value({bits})"),
        F8E4M3 | F8E5M2 => unreachable!("a kernel has their bytes"),
    }
}

pub(super) fn to_bits(value: &str, dtype: DType) -> String {
    match dtype {
        Bool | I32 => format!("u32({value})"),
        U8 | U16 | U32 | U64 | I64 => value.to_owned(),
        I8 => wrapped(value, U8),
        I16 => wrapped(value, U16),
        F16 => format!("f16_bits({value})"),
        BF16 => format!("(bitcast<u32>({value}) >> 16u)"),
        F32 => format!("bitcast<u32>({value})"),
        F64 => format!("words_f64({value})"),
        F8E4M3 | F8E5M2 => unreachable!("a kernel has their bytes"),
    }
}

/// The register that a constant's or a scalar argument's two words stand for.
pub(super) fn from_words(words: &str, dtype: DType) -> String {
    from_bits(&if dtype.size() == 8 { words.to_owned() } else { format!("{words}.x") }, register(dtype))
}

pub(super) fn constant(bits: u64, dtype: DType) -> String {
    // WGSL refuses a constant that is not finite, and a driver takes `x * 0` for zero.
    let hidden = if dtype.is_float() { " ^ parameters.zero" } else { "" };
    from_words(&format!("vec2u({:#x}u{hidden}, {:#x}u)", bits as u32, bits >> 32), dtype)
}

/// A 32-bit integer or a bool, cut to an integer type of up to 32 bits.
fn wrapped(value: &str, dtype: DType) -> String {
    let spare = 32 - 8 * dtype.size();
    match dtype {
        I32 | U32 => format!("{dtype}({value})"),
        I8 | I16 => format!("(i32(u32({value}) << {spare}u) >> {spare}u)"),
        _ => format!("(u32({value}) & {}u)", u32::MAX >> spare),
    }
}

/// Shader compilers fuse and reorder float arithmetic as they like. Behind the fence a value has the same bits in
/// every kernel that redoes it, so it equals its own maximum.
fn rounded(value: &str, dtype: DType) -> String {
    format!("{}_{dtype}({value})", if dtype.is_half() { "round" } else { "fence" })
}

/// The op on operands of `source`, rounded or wrapped to `target`.
pub(super) fn map(op: MapOp, operands: &[String], source: DType, target: DType) -> String {
    let (a, b) = (&operands[0], &operands[operands.len().min(2) - 1]);
    let exact = match (op, source) {
        (MapOp::Cast, _) => return cast(a, source, target),
        (MapOp::Select, _) if target.is_half() => format!("select({}, {b}, {a})", operands[2]),
        (MapOp::Select, _) => return format!("select({}, {b}, {a})", operands[2]),
        (_, Bool) => return on_bools(op, a, b),
        (_, I64 | U64) => return on_pairs(op, operands, source),
        _ if source.is_float() => on_floats(op, operands, register(source)),
        _ => on_words(op, operands, register(source)),
    };
    match target {
        Bool | I32 | U32 => exact,
        F32 | F64 if matches!(op, MapOp::Max | MapOp::Min) => exact,
        _ if target.is_float() => rounded(&exact, target),
        _ => wrapped(&exact, target),
    }
}

fn call(op: MapOp, operands: &[String], dtype: DType) -> String {
    format!("{}_{dtype}({})", format!("{op:?}").to_lowercase(), operands.join(", "))
}

fn built_in(op: MapOp, operands: &[String]) -> String {
    format!("{}({})", format!("{op:?}").to_lowercase(), operands.join(", "))
}

fn infix(sign: &str, operands: &[String]) -> String {
    format!("({} {sign} {})", operands[0], operands[1])
}

fn on_bools(op: MapOp, a: &str, b: &str) -> String {
    match op {
        MapOp::Not => format!("!{a}"),
        MapOp::Add | MapOp::Max | MapOp::Or => format!("({a} | {b})"),
        MapOp::Mul | MapOp::Min | MapOp::And => format!("({a} & {b})"),
        MapOp::Ne | MapOp::Xor => format!("({a} != {b})"),
        MapOp::Eq => format!("({a} == {b})"),
        MapOp::Lt => format!("(!{a} & {b})"),
        MapOp::Le => format!("(!{a} | {b})"),
        _ => unreachable!("{op:?} is not defined on bool"),
    }
}

fn on_words(op: MapOp, operands: &[String], dtype: DType) -> String {
    match op {
        MapOp::Neg => format!("({dtype}() - {})", operands[0]),
        MapOp::Not => format!("(~{})", operands[0]),
        MapOp::Add => infix("+", operands),
        MapOp::Sub => infix("-", operands),
        MapOp::Mul => infix("*", operands),
        MapOp::And => infix("&", operands),
        MapOp::Or => infix("|", operands),
        MapOp::Xor => infix("^", operands),
        MapOp::Eq => infix("==", operands),
        MapOp::Ne => infix("!=", operands),
        MapOp::Lt => infix("<", operands),
        MapOp::Le => infix("<=", operands),
        MapOp::Abs | MapOp::Max | MapOp::Min => built_in(op, operands),
        MapOp::Div | MapOp::Rem | MapOp::Pow | MapOp::Shl | MapOp::Shr => call(op, operands, dtype),
        _ => unreachable!("{op:?} is not defined on integers"),
    }
}

fn on_pairs(op: MapOp, operands: &[String], dtype: DType) -> String {
    let (a, b) = (&operands[0], &operands[operands.len() - 1]);
    match op {
        MapOp::Abs if dtype == U64 => a.clone(),
        MapOp::Not | MapOp::And | MapOp::Or | MapOp::Xor => on_words(op, operands, U32),
        MapOp::Eq => format!("all({a} == {b})"),
        MapOp::Ne => format!("any({a} != {b})"),
        MapOp::Le => format!("!lt_{dtype}({b}, {a})"),
        MapOp::Max => format!("select({a}, {b}, lt_{dtype}({a}, {b}))"),
        MapOp::Min => format!("select({b}, {a}, lt_{dtype}({a}, {b}))"),
        MapOp::Neg | MapOp::Add | MapOp::Sub | MapOp::Mul | MapOp::Shl => call(op, operands, U64),
        MapOp::Abs | MapOp::Lt | MapOp::Div | MapOp::Rem | MapOp::Pow | MapOp::Shr => call(op, operands, dtype),
        _ => unreachable!("{op:?} is not defined on integers"),
    }
}

fn on_floats(op: MapOp, operands: &[String], dtype: DType) -> String {
    match op {
        MapOp::Neg => format!("-{}", operands[0]),
        MapOp::Add => infix("+", operands),
        // A driver takes `x - x` for zero.
        MapOp::Sub if operands[0] == operands[1] => format!("({0} - fence_{dtype}({0}))", operands[0]),
        MapOp::Sub => infix("-", operands),
        MapOp::Mul => infix("*", operands),
        MapOp::Ne => format!("!{}", call(MapOp::Eq, operands, dtype)),
        MapOp::Abs => built_in(op, operands),
        MapOp::Floor | MapOp::Ceil | MapOp::Trunc | MapOp::Round if dtype == F32 => built_in(op, operands),
        MapOp::Floor
        | MapOp::Ceil
        | MapOp::Trunc
        | MapOp::Round
        | MapOp::Sqrt
        | MapOp::Rsqrt
        | MapOp::Exp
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
        | MapOp::Div
        | MapOp::Rem
        | MapOp::Pow
        | MapOp::Atan2
        | MapOp::Max
        | MapOp::Min
        | MapOp::Eq
        | MapOp::Lt
        | MapOp::Le => call(op, operands, dtype),
        MapOp::QuickExp => call(MapOp::Exp, operands, dtype),
        MapOp::QuickErf => call(MapOp::Erf, operands, dtype),
        MapOp::Encode(_) => unreachable!("the compiler spells it out"),
        MapOp::Cast | MapOp::Select | MapOp::Not | MapOp::And | MapOp::Or | MapOp::Xor | MapOp::Shl | MapOp::Shr => {
            unreachable!("{op:?} is no function of floats")
        }
    }
}

pub(super) fn cast(value: &str, source: DType, target: DType) -> String {
    let (from, to) = (register(source), register(target));
    match (from, to) {
        (F32 | F64, Bool) => format!("(magnitude_{from}({value}) != 0u)"),
        (I64 | U64, Bool) => format!("any({value} != vec2u())"),
        (_, Bool) => format!("bool({value})"),
        (Bool, _) => cast(&format!("u32({value})"), U32, target),
        (I64 | U64, F32 | F64) => rounded(&format!("{to}_from_{from}({value})"), target),
        (_, F32 | F64) => rounded(&format!("{to}({value})"), target),
        (F32 | F64, I64 | U64) => format!("{to}_from_{from}({value})"),
        (F32 | F64, _) => wrapped(&format!("i64_from_{from}({value}).x"), target),
        (I64 | U64, I64 | U64) => value.to_owned(),
        (I64 | U64, _) => wrapped(&format!("{value}.x"), target),
        (I32, I64 | U64) => format!("i64_from_i32({value})"),
        (_, I64 | U64) => format!("vec2u({value}, 0u)"),
        _ => wrapped(value, target),
    }
}
