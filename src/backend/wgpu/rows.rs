//! Scan and sort, on the hand-written kernels.

use super::{
    dispatch::{Binding, Dispatch, THREADS, buffer, start, written},
    expression::{bits_type, type_name},
};
use crate::{
    ir::op::Combiner,
    ir::plan::{Call, Operand},
};
use bytemuck::{Pod, Zeroable};

const SCAN: &str = include_str!("../../../kernels-wgsl/scan.wgsl");
const SORT: &str = include_str!("../../../kernels-wgsl/sort.wgsl");
const MERGE: &str = include_str!("../../../kernels-wgsl/merge.wgsl");

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    start: u32,
    rows: u32,
    length: u32,
    span: u32,
}

fn parameters(input: &Operand, span: usize) -> Parameters {
    Parameters { start: start(input), rows: input.shape[0] as u32, length: input.shape[1] as u32, span: span as u32 }
}

/// The threads of one workgroup that work on a row together.
fn span(input: &Operand) -> usize {
    input.shape[1].next_power_of_two().min(THREADS)
}

pub(super) fn scan(call: &Call, combiner: Combiner) -> Dispatch {
    let (input, span) = (&call.inputs[0], span(&call.inputs[0]));
    let combined = match (combiner, input.dtype.is_float()) {
        (Combiner::Sum, true) => "a + b",
        (Combiner::Prod, true) => "a * b",
        (Combiner::Sum, false) => "add_u64(a, b)",
        (Combiner::Prod, false) => "mul_u64(a, b)",
        (Combiner::Max | Combiner::Min, _) => unreachable!("only sums and products are scanned"),
    };
    let element = type_name(input.dtype);
    let settings =
        format!("alias Element = {element};\nfn combine(a: Element, b: Element) -> Element {{ return {combined}; }}");
    let groups = (input.shape[0] * span).div_ceil(THREADS);
    written(&[&settings, SCAN], &parameters(input, span), vec![buffer(input), buffer(&call.outputs[0])], groups)
}

pub(super) fn argsort(call: &Call, descending: bool) -> Vec<Dispatch> {
    let (input, run) = (&call.inputs[0], span(&call.inputs[0]));
    let (rows, length, dtype) = (input.shape[0], input.shape[1], input.dtype);
    let (element, flip) = (bits_type(dtype), if descending { "~" } else { "" });
    let settings =
        format!("alias Element = {element};\nfn key_of(bits: Element) -> vec2u {{ return {flip}key_{dtype}(bits); }}");
    let merges = (length.next_power_of_two() / run).ilog2();
    // Merges go to and fro between the result and scratch. This has the positions while so many are left.
    let positions =
        |left: u32| if left.is_multiple_of(2) { buffer(&call.outputs[0]) } else { Binding::Scratch(8 * rows * length) };

    let groups = (rows * length.next_multiple_of(run)).div_ceil(THREADS);
    let sort = written(&[&settings, SORT], &parameters(input, run), vec![buffer(input), positions(merges)], groups);
    let merge = |done: u32| {
        let buffers = vec![buffer(input), positions(merges - done), positions(merges - done - 1)];
        written(&[&settings, MERGE], &parameters(input, run << done), buffers, (rows * length).div_ceil(THREADS))
    };
    [sort].into_iter().chain((0..merges).map(merge)).collect()
}
