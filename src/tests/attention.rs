//! Attention's generated kernels: run by the interpreter against the decomposition in `f64`, and planned at real sizes.

use super::{
    interpreted::{cuda, is_alone, noise, webgpu},
    *,
};
use crate::{
    ir::{
        flash::Flash,
        gpu::{Matrices, Team},
        op::Routine,
        plan::Call,
    },
    runtime::{Mode, with_mode},
};
use DType::{BF16, F16, F32, F64};

type Alter = fn(&mut Target, &mut Choices);

/// Without cuDNN, which would take the plain cases.
fn nvidia<const ARCHITECTURE: u32, const SHARED_KIB: usize>(target: &mut Target, choices: &mut Choices) {
    cuda(target, choices);
    *target = rules::target(ARCHITECTURE, 2, SHARED_KIB << 10, 1 << 20, &Rules { cudnn: 0, fp8: false });
}

fn vulkan<const SUBGROUP: usize>(target: &mut Target, choices: &mut Choices) {
    webgpu::<SUBGROUP>(target, choices);
    target.kernel_tensors = 14;
    target.gpu.iter_mut().for_each(|gpu| gpu.shared_bytes = 32 << 10);
}

fn cooperative<const SIZE: usize, const SUBGROUP: usize>(target: &mut Target, choices: &mut Choices) {
    vulkan::<SUBGROUP>(target, choices);
    target.gpu.iter_mut().for_each(|gpu| gpu.matrices = Some(Matrices { size: SIZE, subgroup: SUBGROUP }));
}

#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    /// Of the queries, and of the keys; likewise the lengths.
    heads: [usize; 2],
    lengths: [usize; 2],
    /// Of a query, and of a value.
    features: [usize; 2],
}

const SMALL: Sizes = Sizes { batch: 1, heads: [1, 1], lengths: [70, 70], features: [16, 16] };

fn positions(length: usize) -> Tensor {
    Tensor::from_data((0..length as i64).collect(), [length])
}

/// Each sequence has fewer keys than the one before, and the last has none.
fn padding(Sizes { batch, lengths: [_, keys], .. }: Sizes) -> Tensor {
    let lengths: Vec<i64> = (0..batch).rev().map(|at| (at * keys / batch) as i64).collect();
    positions(keys).lt(Tensor::from_data(lengths, [batch, 1, 1, 1]))
}

fn attend(sizes: Sizes, [dtype, wide]: [DType; 2], options: &AttentionOptions) -> Vec<Tensor> {
    let Sizes { batch, heads, lengths, features } = sizes;
    let operand = |side: usize, width: usize, factor: f64| {
        let x = (noise(&[batch, lengths[side], heads[side], features[width]]) * factor)
            .sin()
            .to_dtype(dtype)
            .to_dtype(wide);
        realize(&[&x]);
        x.transpose(1, 2)
    };
    let leaves = [operand(0, 0, 1.0), operand(1, 0, 2.0), operand(1, 1, 3.0)].map(|x| x.with_grad());
    manual_seed(7);
    let output = scaled_dot_product_attention(&leaves[0], &leaves[1], &leaves[2], options.clone().enable_gqa(true));
    output.backward_with(&operand(0, 1, 4.0));
    [output.detach()].into_iter().chain(leaves.iter().filter_map(Tensor::grad)).collect()
}

fn flashes(plan: &Plan) -> Vec<(Flash, &Call)> {
    plan.calls()
        .filter_map(|call| if let Routine::Flash(flash) = call.routine { Some((flash, call)) } else { None })
        .collect()
}

#[track_caller]
fn check(gpus: &[(Alter, DType)], sizes: Sizes, options: impl Fn() -> AttentionOptions) {
    for (at, &(gpu, dtype)) in gpus.iter().enumerate() {
        let expected: Vec<Vec<f32>> = attend(sizes, [dtype, F64], &options()).iter().map(Tensor::to_vec).collect();
        let results = attend(sizes, [dtype; 2], &options());
        let results: Vec<&Tensor> = results.iter().collect();
        with_mode(Mode::Altered(gpu), || {
            assert_eq!(flashes(&explain(&results).plans[0].1).len(), 2, "on GPU {at}");
            realize(&results);
        });
        let tolerance = match dtype {
            F32 => 3e-6,
            F16 => 2e-3,
            _ => 2e-2,
        };
        for (part, (actual, expected)) in results.iter().map(|result| result.to_vec()).zip(&expected).enumerate() {
            let scale = expected.iter().fold(0f32, |scale, x| scale.max(x.abs()));
            let wrong =
                actual.iter().zip(expected).find(|(a, b)| (*a - *b).is_nan() || (*a - *b).abs() > tolerance * scale);
            assert_eq!(wrong, None, "part {part} on GPU {at}, whose greatest is {scale}");
        }
    }
}

const HOPPER: (Alter, DType) = (nvidia::<90, 227>, BF16);
const AMPERE: (Alter, DType) = (nvidia::<86, 99>, F16);
const VULKAN: (Alter, DType) = (vulkan::<32>, F32);

const MULTIPLIERS: [(Alter, DType); 10] = [
    HOPPER,
    AMPERE,
    VULKAN,
    (nvidia::<90, 227>, F32),
    (nvidia::<86, 99>, F32),
    (nvidia::<75, 64>, F16),
    (vulkan::<1>, BF16),
    (cooperative::<16, 32>, F16),
    (cooperative::<16, 64>, F16),
    (cooperative::<8, 4>, F16),
];

#[test]
fn each_multiplier_gives_the_decompositions_results() {
    check(&MULTIPLIERS, Sizes { features: [20, 24], ..SMALL }, || AttentionOptions::new().causal(true));
}

#[test]
fn so_does_its_least_workgroup() {
    for lengths in [[70, 3], [3, 70]] {
        check(&MULTIPLIERS, Sizes { lengths, features: [8, 8], ..SMALL }, AttentionOptions::new);
    }
}

#[test]
fn wide_heads_are_summed_in_parts() {
    check(
        &[HOPPER, (nvidia::<86, 99>, F32), (cooperative::<16, 32>, F16), VULKAN],
        Sizes { lengths: [9, 40], features: [136, 72], ..SMALL },
        AttentionOptions::new,
    );
}

#[test]
fn grouped_heads_with_padding_and_blind_rows_agree() {
    let sizes = Sizes { batch: 2, heads: [2, 1], lengths: [33, 140], features: [8, 8] };
    check(&[HOPPER, VULKAN], sizes, || AttentionOptions::new().causal_offset(100).mask(&padding(sizes)));
}

#[test]
fn a_stored_mask_with_holes_agrees() {
    let sizes = Sizes { lengths: [20, 200], features: [8, 8], ..SMALL };
    let (query, key) = (positions(20).unsqueeze(1), positions(200));
    let sees = key.lt(64).logical_or(key.gt(query + 170));
    let bias = sees.if_else(0.0, f64::NEG_INFINITY).to_dtype(F32);
    realize(&[&sees, &bias]);
    check(&[HOPPER], sizes, || AttentionOptions::new().mask(&sees));
    check(&[VULKAN], sizes, || AttentionOptions::new().mask(&bias));
}

#[test]
fn decoding_splits_the_keys_and_agrees() {
    let sizes = Sizes { batch: 1, heads: [4, 2], lengths: [1, 400], features: [8, 8] };
    check(&[HOPPER, VULKAN], sizes, || AttentionOptions::new().causal_offset(150));
}

#[test]
fn dropout_has_the_decompositions_mask() {
    // The generator is the process's.
    if is_alone() {
        let sizes = Sizes { heads: [2, 1], lengths: [35, 67], features: [8, 8], ..SMALL };
        check(&[HOPPER, VULKAN], sizes, || AttentionOptions::new().dropout(0.3));
    }
}

fn plan_of(sizes: Sizes, dtype: DType, options: AttentionOptions, target: &Target) -> Plan {
    plan_for(&program(sizes, dtype, options), target)
}

/// Forward and backward at a size that is only planned.
fn program(sizes: Sizes, dtype: DType, options: AttentionOptions) -> Program {
    let Sizes { batch, heads, lengths, features } = sizes;
    let operand = |side: usize, width: usize| {
        let seed = input(&[features[width]]).to_dtype(dtype);
        Tensor::new(seed.expand([batch, heads[side], lengths[side], features[width]]).value.contiguous()).with_grad()
    };
    let leaves = [operand(0, 0), operand(1, 0), operand(1, 1)];
    let output = scaled_dot_product_attention(&leaves[0], &leaves[1], &leaves[2], options.enable_gqa(true));
    output.backward_with(&output.detach());
    let gradients: Vec<Tensor> = leaves.iter().filter_map(Tensor::grad).collect();
    program_of(&gradients.iter().collect::<Vec<_>>())
}

/// Each way to multiply, to hide tiles and to share out the keys.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(super) fn programs() -> [Program; 4] {
    let long = Sizes { batch: 2, heads: [4, 2], lengths: [1000, 1000], features: [64, 64] };
    let causal = || AttentionOptions::new().causal(true);
    [
        program(long, BF16, causal().mask(&padding(long)).dropout(0.1)),
        program(Sizes { features: [256, 256], ..long }, F16, causal().sliding_window(100).soft_cap(50.0)),
        program(long, F32, causal()),
        program(
            Sizes { lengths: [1, 4000], features: [128, 128], ..long },
            BF16,
            AttentionOptions::new().soft_cap(50.0),
        ),
    ]
}

#[test]
fn every_width_fits_every_card() {
    for (architecture, shared_kib) in CARDS {
        let target = rules::target(architecture, 100, shared_kib << 10, 1 << 20, &Rules { cudnn: 0, fp8: false });
        for (features, dtype) in [[8, 8], [64, 64], [80, 128], [192, 128], [256, 256]]
            .into_iter()
            .flat_map(|widths| [(widths, BF16), (widths, F32)])
        {
            let sizes = Sizes { lengths: [300, 300], features, ..SMALL };
            let plan = plan_of(sizes, dtype, AttentionOptions::new().causal(true).dropout(0.1), &target);
            assert_eq!(flashes(&plan).len(), 2, "sm_{architecture}, {dtype}, {features:?}");
            // This verifies them.
            launches(&plan, &target);
        }
    }
    assert_eq!(H200.gpu.and_then(|gpu| gpu.tensor_cores), Some(Team::Warpgroup));
}
