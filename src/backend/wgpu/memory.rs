//! A tensor's binding, and the function or two through which a kernel reads or writes its elements' bits.
//!
//! WGSL addresses nothing smaller than a word. A thread that has a whole word of narrow elements writes it plainly, and
//! one that has only a part writes it with atomics.

use super::expression::{bits_type, vector_type};
use crate::dtype::DType::{self, *};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// `load{n}(index)`
    Load,
    /// That, and `load_four{n}(index)` for an aligned index.
    LoadFours,
    /// Those, and `load_eight{n}(index)`, for elements of two bytes.
    LoadEights,
    /// `store{n}(index, bits)`, for an element that no other thread writes.
    Store,
    /// `store_four{n}(index, vector)`
    StoreFours,
    /// `store{n}(index, bits)`, of which one wins.
    Scatter,
    /// `store{n}(index, bits)`, which adds.
    Add { float_atomics: bool },
    /// `store{n}(index, bits)`, which keeps the greater `f32`.
    Max,
}

/// Declares argument `n`, whose first element is at `start`.
pub(super) fn declare(n: usize, binding: usize, start: &str, dtype: DType, access: Access) -> String {
    let (size, bits) = (dtype.size(), bits_type(dtype));
    let function =
        |signature: String, body: &str| format!("fn {signature} {{\n  let at = u32({start} + index);\n  {body}\n}}\n");
    let load = |body: &str| function(format!("load{n}(index: i32) -> {bits}"), &format!("return {body};"));
    let store = |body: &str| function(format!("store{n}(index: i32, bits: {bits})"), body);
    let (per_word, mask) = (4 / size.min(4), u32::MAX >> (32 - 8 * size.min(4)));
    let shift = format!("(at % {per_word}u * {}u)", 8 * size);
    let part_of = |word: &str| if size < 4 { format!("({word} >> {shift}) & {mask}u") } else { word.to_owned() };
    let word = format!("a{n}[at / {per_word}u]");
    // Retries until no other thread has come between the read and the write.
    let exchange = |new: &str| {
        store(&format!(
            "var old = atomicLoad(&{word});\n  loop {{\n    let seen = atomicCompareExchangeWeak(&{word}, old, {new});\n    \
             if seen.exchanged {{ break; }}\n    old = seen.old_value;\n  }}"
        ))
    };
    let four = vector_type(4 * size.min(4));
    let load_four = |body: &str| function(format!("load_four{n}(index: i32) -> {four}"), &format!("return {body};"));

    let (unit, functions) = match (access, dtype) {
        (Access::Load, _) => (bits, load(&part_of(&word))),
        (Access::LoadFours, _) => {
            let vector = format!("a{n}[at / 4u]");
            let word = if size == 1 { word } else { format!("{vector}[at % 4u / {per_word}u]") };
            (four, load(&part_of(&word)) + &load_four(&vector))
        }
        (Access::LoadEights, _) => {
            let eight = function(format!("load_eight{n}(index: i32) -> vec4u"), &format!("return a{n}[at / 8u];"));
            let half = load_four(&format!("select(a{n}[at / 8u].xy, a{n}[at / 8u].zw, at % 8u != 0u)"));
            ("vec4u", load(&part_of(&format!("a{n}[at / 8u][at % 8u / 2u]"))) + &half + &eight)
        }
        (Access::StoreFours, _) => {
            (four, function(format!("store_four{n}(index: i32, vector: {four})"), &format!("a{n}[at / 4u] = vector;")))
        }
        (Access::Store | Access::Scatter, _) if size >= 4 => (bits, store(&format!("{word} = bits;"))),
        (Access::Store, _) => {
            let body = format!("atomicAnd(&{word}, ~({mask}u << {shift}));\n  atomicOr(&{word}, bits << {shift});");
            ("atomic<u32>", store(&body))
        }
        (Access::Scatter, _) => {
            ("atomic<u32>", exchange(&format!("(old & ~({mask}u << {shift})) | (bits << {shift})")))
        }
        (Access::Max, _) => {
            // In the order of the numbers, with every NaN last.
            let key = |x: &str| {
                format!("select(select({x} | 0x80000000u, ~{x}, {x} >= 0x80000000u), ~0u, ({x} << 1u) > 0xff000000u)")
            };
            ("atomic<u32>", exchange(&format!("select(old, bits, {} > {})", key("bits"), key("old"))))
        }
        (Access::Add { float_atomics: true }, F32) => {
            ("atomic<f32>", store(&format!("atomicAdd(&{word}, bitcast<f32>(bits));")))
        }
        (Access::Add { .. }, F32) => ("atomic<u32>", exchange("bitcast<u32>(bitcast<f32>(old) + bitcast<f32>(bits))")),
        (Access::Add { .. }, F64) => ("atomic<u64>", exchange("bitcast<u64>(bitcast<f64>(old) + f64_value(bits))")),
        // Each thread passes on its own carry, so the sum is right once all have finished.
        (Access::Add { .. }, I64 | U64) => {
            let low = format!("let old = atomicAdd(&a{n}[2u * at], bits.x);");
            let high = format!("atomicAdd(&a{n}[2u * at + 1u], bits.y + u32(old + bits.x < old));");
            ("atomic<u32>", store(&format!("{low}\n  {high}")))
        }
        (Access::Add { .. }, _) => ("atomic<u32>", store(&format!("atomicAdd(&{word}, bits);"))),
    };
    format!("@group(0) @binding({binding}) var<storage, read_write> a{n}: array<{unit}>;\n{functions}")
}
