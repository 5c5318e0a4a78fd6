//! Matmul and the three directions of convolution, which differ only in where their matrices' elements are.

use super::{
    adapter::Hardware,
    dispatch::{Binding, Dispatch, THREADS, buffer, start, written},
    tiling::{Sizes, Tile, Tiling},
};
use crate::{
    ir::op::{Convolution, ConvolutionPart},
    ir::plan::{Call, Operand},
};
use bytemuck::{Pod, Zeroable};

const PRODUCT: &str = include_str!("../../../kernels-wgsl/product.wgsl");
const MATRICES: &str = include_str!("../../../kernels-wgsl/matrices.wgsl");
const CONVOLUTION: &str = include_str!("../../../kernels-wgsl/convolution.wgsl");
const TILES: &str = include_str!("../../../kernels-wgsl/tiles.wgsl");
const DIRECT: &str = include_str!("../../../kernels-wgsl/direct.wgsl");
const PARTS: &str = include_str!("../../../kernels-wgsl/parts.wgsl");

/// From this many multiply-adds on, a convolution gets a pipeline of its own, in which its divisions are by constants.
const SPECIALISED_WORK: usize = 1 << 22;
/// More parts than this are added by this many threads together.
const SHARES: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    m: u32,
    n: u32,
    k: u32,
    batches: u32,
    parts: u32,
    part_length: u32,
    a_start: u32,
    b_start: u32,
    bias_start: u32,
    has_bias: u32,
    c_batch_stride: u32,
    c_row_stride: u32,
    /// The `Operands` of `matrices.wgsl` or `convolution.wgsl`.
    operands: [u32; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Geometry {
    input: [u32; 2],
    output: [u32; 2],
    window: [u32; 2],
    stride: [u32; 2],
    padding: [u32; 2],
    dilation: [u32; 2],
    channels: u32,
    filters: u32,
    groups: u32,
    unused: u32,
}

/// How an operand lies in memory.
#[derive(Clone, Copy)]
struct Grain {
    /// Neighbours in memory differ in k, as opposed to m or n.
    along_k: bool,
    /// Each four of them are aligned, and all inside or all outside.
    vectors: bool,
}

struct Product {
    sizes: Sizes,
    /// Which of the call's inputs A and B are.
    inputs: [usize; 2],
    grains: [Grain; 2],
    /// The result's strides by batch and by row.
    result_strides: [usize; 2],
    /// The source that gives the operands' addresses, and its parameters.
    addresses: String,
    operands: [u32; 16],
}

/// Dynamic sizes choose among fewer pipelines; likewise in `convolution`.
pub(super) fn matmul(call: &Call, hardware: Hardware, is_dynamic: bool) -> Vec<Dispatch> {
    let (a, b, rank) = (&call.inputs[0], &call.inputs[1], call.inputs[0].shape.len());
    let batches = if rank > 2 { a.shape[0] } else { 1 };
    let sizes = Sizes { batches, m: a.shape[rank - 2], n: b.shape[rank - 1], k: a.shape[rank - 1] };
    let mut operands = [0; 16];
    let grains = [0, 1].map(|at| {
        let operand = &call.inputs[at];
        let (lead, is_row_major) =
            Operand::leading_dimension(&operand.shape, &operand.strides).expect("the compiler passes matrices");
        let (batch, lead) = (if batches > 1 { operand.strides[0] as u32 } else { 0 }, lead as u32);
        operands[4 * at..][..3].copy_from_slice(&[batch, lead, lead]);
        let length = operand.shape[rank - if is_row_major { 1 } else { 2 }] as u32;
        let vectors = [start(operand), batch, lead, length].iter().all(|number| number % 4 == 0);
        Grain { along_k: is_row_major == (at == 0), vectors }
    });
    let result_strides = [sizes.m * sizes.n, sizes.n];
    Product { sizes, inputs: [0, 1], grains, result_strides, addresses: MATRICES.to_owned(), operands }
        .dispatches(call, hardware, is_dynamic)
}

pub(super) fn convolution(
    call: &Call,
    options: Convolution,
    part: ConvolutionPart,
    hardware: Hardware,
    is_dynamic: bool,
) -> Vec<Dispatch> {
    let [input, weight, output] = part.in_roles([&call.inputs[0].shape, &call.inputs[1].shape], &call.outputs[0].shape);
    let groups = options.groups as usize;
    let (channels, filters, window) = (weight[1], weight[0] / groups, weight[2] * weight[3]);
    let pixels = |shape: &[usize]| shape[0] * shape[2] * shape[3];
    let (taps, grain) = (window * channels, |along_k, run: usize| Grain { along_k, vectors: run.is_multiple_of(4) });
    let (name, [m, n, k], grains, result_strides) = match part {
        ConvolutionPart::Output => {
            let grains = [grain(true, channels), grain(true, taps)];
            ("OUTPUT", [pixels(output), filters, taps], grains, [filters, groups * filters])
        }
        ConvolutionPart::InputGrad => {
            let grains = [grain(true, filters), grain(false, channels)];
            ("INPUT_GRAD", [pixels(input), channels, window * filters], grains, [channels, groups * channels])
        }
        ConvolutionPart::WeightGrad => {
            let grains = [grain(false, filters), grain(false, channels)];
            ("WEIGHT_GRAD", [filters, taps, pixels(output)], grains, [filters * taps, taps])
        }
    };
    let plane = |shape: &[usize]| [shape[2] as u32, shape[3] as u32];
    let operands: [u32; 16] = bytemuck::cast(Geometry {
        input: plane(input),
        output: plane(output),
        window: plane(weight),
        stride: options.stride,
        padding: options.padding,
        dilation: options.dilation,
        channels: channels as u32,
        filters: filters as u32,
        groups: options.groups,
        unused: 0,
    });
    let geometry = if is_dynamic || groups * m * n * k < SPECIALISED_WORK {
        "parameters.operands".to_owned()
    } else {
        let pairs: String = operands[..12].chunks(2).map(|pair| format!("vec2u({}, {}), ", pair[0], pair[1])).collect();
        format!("Operands({pairs}{channels}, {filters}, {groups})")
    };
    let addresses = format!("const PART = {name};\nfn geometry() -> Operands {{ return {geometry}; }}\n{CONVOLUTION}");
    let sizes = Sizes { batches: groups, m, n, k };
    let inputs = if part == ConvolutionPart::WeightGrad { [1, 0] } else { [0, 1] };
    Product { sizes, inputs, grains, result_strides, addresses, operands }.dispatches(call, hardware, is_dynamic)
}

impl Product {
    fn dispatches(self, call: &Call, hardware: Hardware, is_dynamic: bool) -> Vec<Dispatch> {
        let ([a, b], bias, result) = (self.inputs.map(|at| &call.inputs[at]), call.inputs.get(2), &call.outputs[0]);
        let (sizes, element_bytes) = (self.sizes, result.dtype.size());
        let Tiling { tile, parts, part_length, groups } = Tiling::new(sizes, element_bytes, hardware, is_dynamic);
        let parameters = Parameters {
            m: sizes.m as u32,
            n: sizes.n as u32,
            k: sizes.k as u32,
            batches: sizes.batches as u32,
            parts: parts as u32,
            part_length: part_length as u32,
            a_start: start(a),
            b_start: start(b),
            bias_start: bias.map_or(0, start),
            has_bias: bias.is_some().into(),
            c_batch_stride: self.result_strides[0] as u32,
            c_row_stride: self.result_strides[1] as u32,
            operands: self.operands,
        };

        let real = format!("alias Real = {};", result.dtype);
        let result_grain = Grain { along_k: false, vectors: sizes.n.is_multiple_of(4) };
        // A binding holds whole vectors of `f32`, but perhaps not of `f64`.
        let all_aligned = self.grains.iter().chain([&result_grain]).all(|grain| grain.vectors);
        let has_vectors = tile.is_some() && element_bytes == 4 && (all_aligned || !is_dynamic);
        let mut settings = String::new();
        for (name, grain) in ["A", "B", "C"].into_iter().zip(self.grains.into_iter().chain([result_grain])) {
            let (along_k, vectors) = (grain.along_k, grain.vectors && has_vectors);
            let unit = if vectors { "Four" } else { "Real" };
            settings += &format!(
                "const {name}_ALONG_K = {along_k};\nconst {name}_VECTORS = {vectors};\nalias {name}Unit = {unit};\n"
            );
        }
        if let Some(tile @ Tile { m, n, k, each: [down, across] }) = tile {
            let (skew, unit) =
                (tile.skew(element_bytes, hardware), if result_grain.vectors && has_vectors { "" } else { ".x" });
            settings += &format!(
                "const TILE_M = {m}u;\nconst TILE_N = {n}u;\nconst TILE_K = {k}u;\nconst EACH_M = {down}u;\n\
                 const EACH_N = {across}u;\nconst SKEW = {skew}u;\nfn store_unit(at: u32, sums: Four) {{ c[at] = sums{unit}; }}"
            );
        }
        let source: [&str; 5] =
            [&real, &settings, PRODUCT, &self.addresses, if tile.is_some() { TILES } else { DIRECT }];
        let target = if parts > 1 { Binding::Scratch(parts * sizes.outputs() * element_bytes) } else { buffer(result) };
        let multiply =
            written(&source, &parameters, vec![buffer(a), buffer(b), target, buffer(bias.unwrap_or(b))], groups);
        if parts == 1 {
            return vec![multiply];
        }
        let shares = if parts > SHARES { SHARES } else { 1 };
        let source = [&real, &format!("const SHARES = {shares}u;"), PARTS];
        let (counts, groups) = ([sizes.outputs() as u32, parts as u32], (sizes.outputs() * shares).div_ceil(THREADS));
        vec![multiply, written(&source, &counts, vec![target, buffer(result)], groups)]
    }
}
