//! What large models train with: 8-bit floats, and a head whose logits are never whole.

use crate::support::*;
use oxyfuse::prelude::*;

const FORMATS: [DType; 2] = [DType::F8E4M3, DType::F8E5M2];

/// By code, from the formats' definitions.
fn numbers(dtype: DType) -> Vec<f32> {
    let of = |code: u8| match (dtype, i32::from(code >> 3 & 15), f32::from(code & 7)) {
        (DType::F8E5M2, ..) => half::f16::from_bits(u16::from(code) << 8).to_f32(),
        _ if code & 127 == 127 => f32::NAN,
        (_, 0, mantissa) => (mantissa / 512.0).copysign(127.5 - f32::from(code)),
        (_, exponent, mantissa) => ((8.0 + mantissa) * 2f32.powi(exponent - 10)).copysign(127.5 - f32::from(code)),
    };
    (0..=255).map(of).collect()
}

fn bits(numbers: &[f32]) -> Vec<u32> {
    numbers.iter().map(|number| if number.is_nan() { u32::MAX } else { number.to_bits() }).collect()
}

#[test]
fn casts_to_eight_bits_round_to_the_nearest_and_ties_to_even() {
    for (dtype, beyond) in FORMATS.into_iter().zip([448.0, f32::INFINITY]) {
        let all = numbers(dtype);
        let finite: Vec<f32> = all[..128].iter().copied().filter(|number| number.is_finite()).collect();
        let mut cases = vec![
            (1e30, beyond),
            (f32::INFINITY, beyond),
            (61439.0, beyond.min(57344.0)),
            (61440.0, beyond),
            (1e-30, 0.0),
        ];
        for (code, pair) in finite.windows(2).enumerate() {
            let tie = pair[0].midpoint(pair[1]);
            cases.extend([(tie.next_down(), pair[0]), (tie, pair[code % 2]), (tie.next_up(), pair[1])]);
            cases.extend([pair[1].next_down(), pair[1], pair[1].next_up()].map(|near| (near, pair[1])));
        }
        let signed = cases.iter().flat_map(|&(given, wanted)| [(given, wanted), (-given, -wanted)]);
        let (given, wanted): (Vec<f32>, Vec<f32>) = signed.chain([(f32::NAN, f32::NAN), (0.0, 0.0)]).unzip();
        let rounded = vector(&given).to_dtype(dtype);
        assert_eq!(bits(&rounded.to_vec()), bits(&wanted), "{dtype}");
        realize(&[&rounded]);
        assert_eq!(bits(&rounded.to(Device::Cpu).to_vec()), bits(&wanted), "{dtype}");
        for (given, wanted) in [(0.3, 0.3125), (-1e30, -f64::from(beyond))] {
            assert_eq!(Tensor::full_like(&rounded.narrow(0, 0, 1), given).item(), wanted);
        }
    }
}

#[test]
fn eight_bit_floats_are_saved_as_their_codes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("codes.safetensors");
    for (dtype, name) in FORMATS.into_iter().zip(["F8_E4M3", "F8_E5M2"]) {
        let header = format!(r#"{{"x": {{"dtype": "{name}", "shape": [256], "data_offsets": [0, 256]}}}}"#);
        let codes: Vec<u8> = (0..=255).collect();
        std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &codes].concat()).unwrap();
        let x = load_tensors(&path).unwrap()["x"].to(Device::best());
        assert_eq!((x.dtype(), bits(&x.to_vec())), (dtype, bits(&numbers(dtype))));
        save_tensors(&StateDict::from([("x".to_owned(), x)]), &path).unwrap();
        assert!(std::fs::read(&path).unwrap().ends_with(&codes));
    }
}

#[test]
fn ops_on_eight_bit_floats_are_computed_wide_and_rounded() {
    let ops: [fn(&Tensor) -> Tensor; 9] = [
        |x| x * x,
        |x| x.exp(),
        |x| x.sum_dim(0),
        |x| x.max_dim(1),
        |x| x.matmul(&x.t()),
        |x| Tensor::cat(&[x.t(), x.t().flip(0)], 1),
        |x| x.gt(0).if_else(x, 0.5),
        |x| x.index_select(0, &vector(&[3i64, 0])),
        |x| x.cumsum(1),
    ];
    for (dtype, op) in FORMATS.into_iter().flat_map(|dtype| ops.map(|op| (dtype, op))) {
        let x = noise(&[5, 6], 1).to_dtype(DType::F32).to(Device::best()).to_dtype(dtype);
        assert_same(&op(&x), &op(&x.to_dtype(DType::F32)).to_dtype(dtype), 0.0);
    }
}

#[test]
fn the_greatest_eight_bit_float_is_finite() {
    let x = vector(&[448f32, -448.0, f32::NAN]).to_dtype(DType::F8E4M3);
    assert_eq!([x.isfinite(), x.isinf(), x.lt(500)].map(|x| x.to_vec()), [[1.0, 1.0, 0.0], [0.0; 3], [1.0, 1.0, 0.0]]);
    assert_eq!(x.nan_to_num(0.0, 0.0, 0.0).to_vec(), [448.0, -448.0, 0.0]);
}

fn drawn<const RANK: usize>(shape: [usize; RANK]) -> Tensor {
    let x = Tensor::randn_like(&Tensor::zeros(shape).to(Device::best()));
    realize(&[&x]);
    x
}

fn relative_error(found: &Tensor, wanted: &Tensor) -> f64 {
    let [found, wanted] = [found, wanted].map(|x| x.detach().to_dtype(DType::F32));
    ((found - &wanted).square().sum() / wanted.square().sum()).sqrt().item()
}

#[test]
fn a_large_layer_multiplies_its_rounded_operands() {
    let rounded = |x: &Tensor, dtype: DType, greatest: f64| {
        let x = x.detach().to_dtype(DType::F32);
        let scale = x.abs().max() / greatest;
        (x * scale.reciprocal()).to_dtype(dtype).to_dtype(DType::F32) * scale
    };
    let (x, weight) = (drawn([1030, 1024]).to_dtype(DType::BF16).with_grad(), (drawn([1040, 1024]) * 0.02).with_grad());
    let (bias, incoming) = (drawn([1040]).with_grad(), (drawn([1030, 1040]) * 1e-9).to_dtype(DType::BF16));
    let y = autocast(DType::F8E4M3, || linear(&x, &weight, Some(&bias)));
    y.backward_with(&incoming);
    let ([a, b], g) =
        ([&x, &weight].map(|x| rounded(x, DType::F8E4M3, 448.0)), rounded(&incoming, DType::F8E5M2, 57344.0));
    let found = [y.clone(), x.grad().unwrap(), weight.grad().unwrap()];
    // A result in bf16 is off by about 0.2%, and one from operands that were not rounded by over 3%.
    for (found, wanted) in found.iter().zip([a.matmul(&b.t()) + &bias, g.matmul(&b), g.t().matmul(&a)]) {
        assert!(relative_error(found, &wanted) < 4e-3, "{}", relative_error(found, &wanted));
    }
    assert_eq!(found.map(|x| x.dtype()), [DType::BF16, DType::BF16, DType::F32]);
    assert!(relative_error(&bias.grad().unwrap(), &incoming.to_dtype(DType::F32).sum_dim(0)) < 1e-5);
    assert!(relative_error(&y, &autocast(DType::BF16, || linear(&x, &weight, Some(&bias)))) > 1e-2);
}

#[test]
fn a_small_layer_stays_in_bf16() {
    let (x, weight) = (drawn([1024, 64]), drawn([1024, 64]));
    let [narrow, half] = [DType::F8E4M3, DType::BF16].map(|dtype| autocast(dtype, || linear(&x, &weight, None)));
    assert_same(&narrow, &half, 0.0);
}

#[test]
fn a_head_has_the_same_gradients_without_its_logits() {
    let is_cuda = matches!(Device::best(), Device::Cuda(_));
    let ([rows, classes], dtype) = match Device::best() {
        Device::Cuda(_) => ([9000, 128_001], DType::BF16),
        // An adapter need not bind over 128 MiB.
        Device::Wgpu(_) => ([1100, 3_001], DType::F32),
        _ => ([1100, 32_001], DType::F32),
    };
    let (x, weight) = (drawn([rows, 32]), drawn([classes, 32]) * 0.2);
    let y = (Tensor::rand([rows]) * classes).to_dtype(DType::I64).to(Device::best());
    let run = |holds_logits: bool| {
        let (x, weight) = (x.with_grad(), weight.with_grad());
        let logits = autocast(dtype, || linear(&x, &weight, None));
        let loss = autocast(dtype, || cross_entropy(&logits, &y));
        let _held = holds_logits.then_some(logits);
        loss.backward();
        let all = [loss, x.grad().unwrap(), weight.grad().unwrap()];
        let products = explain(&all.each_ref()).to_string().matches(". matmul").count();
        realize(&all.each_ref());
        (products, all)
    };
    let ((whole_products, whole), (products, cut)) = (run(true), run(false));
    assert!(whole_products == 3 && (products == 9 || matches!(Device::best(), Device::Wgpu(_))), "{products}");
    for (cut, whole) in cut.iter().zip(&whole) {
        assert!(relative_error(cut, whole) < if is_cuda { 2e-3 } else { 1e-5 }, "{}", relative_error(cut, whole));
    }
}
