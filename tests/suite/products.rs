//! Products in each dtype, layout and size of tile, on whole numbers, so that the device gives just what the CPU gives.

use crate::support::*;
use oxyfuse::prelude::*;

/// Within ±2.
fn whole(shape: &[usize], seed: u64, dtype: DType, device: Device) -> Tensor {
    (noise(shape, seed) * 2.0).round().to_dtype(dtype).to(device)
}

#[track_caller]
fn assert_as_on_the_cpu(case: &str, results: impl Fn(Device) -> Vec<Tensor>) {
    let [actual, expected] = [Device::best(), Device::Cpu].map(|device| {
        let results = results(device);
        realize(&results.iter().collect::<Vec<_>>());
        results
    });
    for (which, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let wrong = actual.to_data::<f32>().iter().zip(expected.to_data::<f32>()).position(|(a, b)| *a != b);
        assert_eq!(wrong, None, "result {which} of {case}");
    }
}

#[test]
fn a_layer_of_halves_and_its_gradients_are_exact() {
    let sizes = [[2048, 64, 1024], [1016, 72, 520], [68, 36, 44], [37, 50, 19], [16, 1000, 24]];
    for (dtype, [m, k, n]) in sizes.map(|size| (DType::F16, size)).into_iter().chain([(DType::BF16, sizes[2])]) {
        assert_as_on_the_cpu(&format!("{dtype}, {m} × {k} × {n}"), |device| {
            let [x, weight] = [(m, 1), (n, 2)].map(|(rows, seed)| whole(&[rows, k], seed, dtype, device).with_grad());
            let y = linear(&x, &weight, Some(&whole(&[n], 3, dtype, device))).relu();
            y.backward_with(&whole(&[m, n], 4, dtype, device));
            vec![y.detach(), x.grad().unwrap(), weight.grad().unwrap()]
        });
    }
}

#[test]
fn a_convolution_and_its_gradients_are_exact() {
    let cases = [
        ([4, 32, 14, 14], [64, 32, 3, 3], ConvOptions::new().padding(1)),
        ([2, 6, 9, 8], [10, 3, 2, 3], ConvOptions::new().stride([2, 3]).padding([1, 2]).dilation([2, 1]).groups(2)),
    ];
    // cuDNN may choose a transform, which is not exact.
    let tolerance = if matches!(Device::best(), Device::Cuda(_)) { 0.1 } else { 0.0 };
    for (dtype, (images, filters, options)) in
        [DType::F32, DType::F16].iter().flat_map(|&dtype| cases.iter().map(move |case| (dtype, case)))
    {
        let [actual, expected] = [Device::best(), Device::Cpu].map(|device| {
            let [x, weight] =
                [(images, 1), (filters, 2)].map(|(shape, seed)| whole(shape, seed, dtype, device).with_grad());
            let y = conv2d(&x, &weight, Some(&whole(&filters[..1], 3, dtype, device)), options.clone());
            y.backward_with(&whole(y.shape(), 4, dtype, device));
            [y.detach(), x.grad().unwrap(), weight.grad().unwrap()].map(|result| result.to(Device::Cpu))
        });
        actual.iter().zip(&expected).for_each(|(actual, expected)| assert_same(actual, expected, tolerance));
    }
}

#[test]
fn a_product_of_halves_keeps_subnormals_and_spreads_no_nan() {
    let device = Device::best();
    let tiny = (Tensor::ones([40, 24]) * 2f64.powi(-24)).to_dtype(DType::F16);
    let last_row_is_nan = tiny.masked_fill(&Tensor::arange(0, 40, 1).eq(39).unsqueeze(1), f64::NAN).to(device);
    let sums = last_row_is_nan.matmul(&Tensor::ones([24, 16]).to_dtype(DType::F16).to(device)).to_data::<f64>();
    assert!(sums[..39 * 16].iter().all(|&sum| sum == 24.0 * 2f64.powi(-24)), "{:e}", sums[0]);
    assert!(sums[39 * 16..].iter().all(|sum| sum.is_nan()));
}

#[test]
fn every_half_and_every_tie_between_two_rounds_as_on_the_cpu() {
    // Each f32 that has a half's digits and one more, and its two neighbours.
    let around = |at: u32| [-1, 0, 1].map(|by| f32::from_bits((((100 << 11) + at) << 12).wrapping_add_signed(by)));
    let numbers: Vec<f32> = (0..44 << 11).flat_map(around).flat_map(|size| [size, -size]).collect();
    assert_as_on_the_cpu("halves", |device| {
        let half = Tensor::from_vec(numbers.clone(), [numbers.len()]).to(device).to_dtype(DType::F16);
        realize(&[&half]);
        vec![half.to_dtype(DType::F32), half]
    });
}

/// A result and the gradients of its operands, which have these shapes.
fn with_gradients<const N: usize>(
    shapes: [&[usize]; N],
    dtype: DType,
    device: Device,
    f: impl Fn(&[Tensor; N]) -> Tensor,
) -> Vec<Tensor> {
    let mut seeds = 1..;
    let leaves = shapes.map(|shape| whole(shape, seeds.next().unwrap(), dtype, device).with_grad());
    let y = f(&leaves);
    y.backward_with(&whole(y.shape(), 0, dtype, device));
    leaves.iter().filter_map(Tensor::grad).chain([y.detach()]).collect()
}

#[test]
fn grouped_matmuls_are_exact_over_several_tiles() {
    for (dtype, is_transposed) in [(DType::BF16, true), (DType::F16, false), (DType::F32, true)] {
        assert_as_on_the_cpu(&format!("{dtype}"), |device| {
            let ends = Tensor::from_data(vec![131i64, 131, 400, 409], [4]).to(device);
            with_gradients([&[450, 264], &[4, 264, 264]], dtype, device, |[x, matrices]| {
                grouped_matmul(x, &if is_transposed { matrices.transpose(1, 2) } else { matrices.clone() }, &ends)
            })
        });
    }
}

#[test]
fn depthwise_and_small_convolutions_and_skinny_matmuls_are_exact() {
    for (dtype, size, stride) in [(DType::BF16, 5, 2), (DType::F32, 3, 1)] {
        assert_as_on_the_cpu(&format!("{dtype} by {size}"), |device| {
            let options = ConvOptions::new().padding(size / 2).stride(stride).groups(72);
            with_gradients([&[9, 72, 30, 27], &[72, 1, size, size]], dtype, device, |[x, filters]| {
                conv2d(x, filters, None, options.clone())
            })
        });
    }
    assert_as_on_the_cpu("few outputs", |device| {
        let whole = |shape: &[usize]| whole(shape, shape.len() as u64, DType::F32, device);
        let convolved = |side, channels| {
            conv2d(
                &whole(&[1, channels, side, side]),
                &whole(&[68, channels, 3, 3]),
                None,
                ConvOptions::new().padding(1),
            )
        };
        vec![
            convolved(9, 96).relu(),
            convolved(47, 8),
            linear(&whole(&[30, 1540]), &whole(&[390, 1540]), Some(&whole(&[390]))),
        ]
    });
}

#[test]
fn a_large_layer_in_f32_keeps_all_its_digits() {
    let ([m, k, n], device) = ([390, 2051, 380], Device::best());
    let results = |dtype, device| {
        // Terms of one sign show any rounding that leans one way.
        let [x, weight, gradient] = [[m, k], [n, k], [m, n]].map(|shape| {
            let numbers = noise(&shape, 7).to_dtype(DType::F32).to(Device::Cpu) + 1.0;
            Tensor::from_vec(numbers.to_vec(), shape).to_dtype(dtype).to(device).with_grad()
        });
        let y = linear(&x, &weight, None);
        y.backward_with(&gradient);
        [y.detach(), x.grad().unwrap(), weight.grad().unwrap()]
            .map(|result| result.to(Device::Cpu).to_dtype(DType::F64))
    };
    for (actual, exact) in results(DType::F32, device).iter().zip(results(DType::F64, Device::Cpu)) {
        let errors = actual / exact - 1.0;
        let [worst, bias] = [errors.abs().max(), errors.mean().abs()].map(|error| error.item());
        assert!(worst < 4e-6 && bias < 2e-7, "{worst} at worst, and {bias} in the mean");
    }
}

#[test]
fn groups_that_fill_a_gpu_are_exact_and_keep_their_nans() {
    for (dtype, is_transposed) in [(DType::BF16, true), (DType::F16, false)] {
        let results = |device, has_nan: bool| {
            let ends = Tensor::from_data(vec![131i64, 131, 1411, 1420, 2000, 2064, 3001, 4090], [8]).to(device);
            let is_nan = Tensor::arange(0, 4100, 1).eq(if has_nan { 1411 } else { -1 }).unsqueeze(1).to(device);
            with_gradients([&[4100, 536], &[8, 536, 536]], dtype, device, |[x, matrices]| {
                let matrices = if is_transposed { matrices.transpose(1, 2) } else { matrices.clone() };
                grouped_matmul(&x.masked_fill(&is_nan, f64::NAN), &matrices, &ends)
            })
        };
        assert_as_on_the_cpu(&format!("{dtype}"), |device| results(device, false));
        let is_spoilt = results(Device::best(), true)[1].isnan().flatten(1, 2).any_dim(1);
        assert_eq!(is_spoilt.to_data::<bool>(), Vec::from_iter((0..8).map(|group| group == 3)));
    }
}

#[test]
fn a_replayed_network_of_halves_is_exact_when_generated_matmuls_replace_the_librarys() {
    alone(&[("SUITE_RIVALS_WIN", "1")], || {
        for (dtype, [m, k, n]) in [(DType::BF16, [8200, 264, 2056]), (DType::F16, [16384, 192, 1024])] {
            assert_as_on_the_cpu(&format!("{dtype}, {m} × {k} × {n}"), |device| {
                // Mostly zeros, so that every sum is exact.
                let sparse = |shape: &[usize], seed| (noise(shape, seed) * 0.52).round().to_dtype(dtype).to(device);
                let (x, gradient) = (whole(&[m, k], 1, dtype, device), whole(&[m, k], 2, dtype, device));
                let weights = [sparse(&[n, k], 3), sparse(&[n], 4), sparse(&[n, k], 5), sparse(&[k, n], 6)];
                let step = |_| {
                    let [x, up, bias, gate, down] =
                        [&x, &weights[0], &weights[1], &weights[2], &weights[3]].map(|x| x.detach().with_grad());
                    let gates = linear(&x, &gate, None).detach().unflatten(1, (-1, 2, 4));
                    let gates = (&gates + gates.flip(2)).sign().flatten(1, 3);
                    let y = linear(&(linear(&x, &up, Some(&bias)).relu() * gates), &down, None);
                    y.backward_with(&gradient);
                    let results = [y.detach(), x.grad().unwrap(), bias.grad().unwrap(), up.grad().unwrap()];
                    realize(&results.each_ref());
                    results.to_vec()
                };
                // The steps from the third on are replayed.
                (0..if matches!(device, Device::Cuda(_)) { 5 } else { 1 }).map(step).reduce(|_, last| last).unwrap()
            });
        }
    });
}
