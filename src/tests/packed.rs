//! Products with quantised matrices: in every packing, on every kind of GPU in the interpreter, and with nothing unpacked.

use super::{
    products::{AMPERE, Alter, BASELINE, DYNAMIC, HOPPER, LARGE, assert_exact, whole},
    *,
};
use crate::{
    backend::cpu::rules::TARGET as CPU,
    ir::packing::{Packing, Zero},
    tensor::{Block, Packed},
};

/// Each number of bits, and each kind of offset with steps and without.
const PACKINGS: [Packing; 7] = [
    Packing::new(4, 64, false, Zero::Offset),
    Packing::new(6, 16, true, Zero::Middle),
    Packing::new(8, 32, false, Zero::Middle),
    Packing::new(3, 16, true, Zero::Offset),
    Packing::new(5, 32, true, Zero::Offset),
    Packing::new(7, 128, false, Zero::Code),
    Packing::new(2, 32, false, Zero::Code),
];

/// Its elements are whole numbers that a half holds exactly.
fn packed(packing: Packing, shape: [usize; 2], dtype: DType) -> Tensor {
    let fill = |row: usize, at: usize, block: &mut Block| {
        let mut rng = fastrand::Rng::with_seed((1000 * row + at) as u64);
        rng.fill(&mut block.codes);
        (block.scale, block.offset) = (if rng.bool() { f16::ONE } else { f16::NEG_ONE }, rng.i8(-2..=2).into());
        (block.zero, block.steps, block.offset_steps) =
            (rng.u8(..4), [0; 16].map(|_| rng.i8(-2..=2)), [0; 16].map(|_| rng.i8(..9).max(-9)));
    };
    Packed { dtype, ..Packed::new(packing, shape, Device::Cpu, fill, || unreachable!()).unwrap() }.tensor()
}

/// The product and its gradient.
fn both_ways(weight: &Tensor, rows: usize) -> Vec<Tensor> {
    let x = whole(&[rows, weight.size(1)], weight.dtype()).with_grad();
    let y = linear(&x, weight, Some(&whole(&[weight.size(0)], weight.dtype())));
    y.backward_with(&whole(y.shape(), y.dtype()));
    vec![y, x.grad().unwrap()]
}

#[test]
fn on_the_cpu_a_product_is_that_of_the_unpacked_matrix() {
    for (packing, rows) in PACKINGS.into_iter().flat_map(|packing| [1, 2, 3, 7, 9, 100].map(|rows| (packing, rows))) {
        let [weight, unpacked] = [(); 2].map(|()| packed(packing, [83, 530], DType::F32));
        realize(&[&unpacked]);
        for (ours, theirs) in both_ways(&weight, rows).into_iter().zip(both_ways(&unpacked, rows)) {
            assert!(ours.to_vec() == theirs.to_vec(), "{packing:?} with {rows} rows");
        }
    }
}

#[test]
fn activations_that_8_bits_hold_lose_nothing_by_being_rounded() {
    for (packing, rows) in PACKINGS.into_iter().flat_map(|packing| [1, 3].map(|rows| (packing, rows))) {
        // Each run has the greatest code, and so a scale of one.
        let is_large = Tensor::positions(544, Device::Cpu).remainder(32).lt(9);
        let x = is_large.if_else(Tensor::full([rows, 544], -127.0), whole(&[rows, 544], DType::F32));
        let [exact, rounded] = [false, true].map(|may_round| {
            linear(&x, &packed(Packing { may_round, ..packing }, [83, 544], DType::F32), None).to_vec()
        });
        assert!(exact == rounded, "{packing:?} with {rows} rows");
    }
}

#[test]
fn a_few_rows_are_multiplied_by_strips() {
    let gpus = [(BASELINE, DType::F32), (HOPPER, DType::BF16), (DYNAMIC, DType::F16)];
    for (at, packing) in PACKINGS.into_iter().enumerate() {
        let ((gpu, dtype), rows, columns) = (gpus[at % 3], [1, 3, 9][at / 3], if at == 1 { 2300 } else { 300 });
        let text = assert_exact(gpu, || vec![both_ways(&packed(packing, [20, columns], dtype), rows).remove(0).relu()]);
        assert!(text.contains("from_bits"), "{packing:?}");
    }
}

#[test]
fn tiles_are_unpacked_on_their_way_to_every_kind_of_core() {
    use DType::*;
    let cores: [(Alter, DType, &str); 5] = [
        (BASELINE, F32, "fma("),
        (LARGE, F16, "load_fragment"),
        (HOPPER, BF16, "multiply"),
        (AMPERE, F16, "multiply"),
        (DYNAMIC, BF16, "fma("),
    ];
    for (packing, (gpu, dtype, instruction)) in PACKINGS.into_iter().zip(cores.into_iter().cycle()) {
        let text = assert_exact(gpu, || both_ways(&packed(packing, [20, 70], dtype), 18));
        assert!(text.contains(instruction), "{packing:?}: {text}");
    }
}

/// A product by strips, by tiles and backwards in each dtype, and a look-up.
pub(super) fn every_kernel() -> Vec<Tensor> {
    let cases = [DType::F32, DType::F16, DType::BF16].into_iter().zip(PACKINGS);
    let products = cases.flat_map(|(dtype, packing)| {
        [2, 512].into_iter().flat_map(move |rows| both_ways(&packed(packing, [1024, 1024], dtype), rows))
    });
    products.chain([embedding(&labels(&[3]), &packed(PACKINGS[1], [1024, 1024], DType::F32))]).collect()
}

#[test]
fn no_weight_is_stored_unpacked() {
    let weight = packed(PACKINGS[0], [2048, 1024], DType::F32);
    for (rows, dtype) in [(1, DType::F32), (1, DType::BF16), (32, DType::F32), (32, DType::BF16)] {
        let x = embedding(&labels(&[rows]), &weight).with_grad();
        autocast(dtype, || linear(&x, &weight, None)).square().sum().backward();
        for target in [&H200, &CPU] {
            let plan = plan_for(&program_of(&[&x.grad().unwrap()]), target);
            let written = plan.arena_bytes + plan.outputs.iter().map(|output| output.bytes).sum::<usize>();
            assert!(written < weight.numel() / 2, "{plan}");
        }
    }
    assert!(every_kernel().iter().all(|result| !launches(&gpu_plan(&[result]), &H200).kernels.is_empty()));
}
