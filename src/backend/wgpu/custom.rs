//! A user's kernel: their function for one element, in a launch that calls it for each and stores what it gives.

use super::{
    dispatch::{Dispatch, THREADS, buffer, entry_point, start},
    expression::{cast, from_bits, to_bits, type_name},
    memory::{self, Access},
};
use crate::{
    ir::plan::{Call, Operand},
    layout::{self, MAX_RANK},
};
use std::fmt::Write;

pub(super) fn dispatch(call: &Call, foreign: &'static str) -> Dispatch {
    let operands: Vec<&Operand> = call.inputs.iter().chain(&call.outputs).collect();
    let (output, dtype, elements) = (call.inputs.len(), call.outputs[0].dtype, layout::numel(&call.outputs[0].shape));
    let starts: String = (0..operands.len()).map(|n| format!(", start{n}: i32")).collect();
    let mut source = format!(
        "struct Parameters {{ zero: u32, elements: i32{starts} }}\n@group(0) @binding(0) var<uniform> parameters: Parameters;\n"
    );
    for n in 0..output {
        let element = from_bits(&format!("load{n}(i32(i))"), dtype);
        source += &memory::declare(n, n + 1, &format!("parameters.start{n}"), dtype, Access::Load);
        let _ = writeln!(source, "fn input{n}(i: u32) -> {} {{ return {element}; }}", type_name(dtype));
    }
    source += &memory::declare(output, output + 1, &format!("parameters.start{output}"), dtype, Access::Store);
    // A source that does not ask for the sizes is compiled once for them all.
    if foreign.contains("shapes") {
        let row = |operand: &&Operand| {
            let sizes: String =
                (0..MAX_RANK).map(|dim| format!("{}u, ", operand.shape.get(dim).unwrap_or(&0))).collect();
            format!("array({sizes}), ")
        };
        let _ = writeln!(source, "const shapes = array({});", operands.iter().map(row).collect::<String>());
    }
    // The user's register may hold more than the dtype does.
    let result = to_bits(&cast("compute(u32(index))", dtype, dtype), dtype);
    let _ = writeln!(
        source,
        "{}  let index = group * {THREADS} + thread;\n  if index < parameters.elements {{ store{output}(index, {result}); }}\n}}",
        entry_point(THREADS)
    );
    Dispatch {
        source: source.into(),
        foreign: Some(foreign),
        parameters: [0, elements as u32].into_iter().chain(operands.iter().copied().map(start)).collect(),
        bindings: operands.into_iter().map(buffer).collect(),
        groups: elements.div_ceil(THREADS),
    }
}
