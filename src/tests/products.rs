//! The template of products: its kernels in the interpreter, against the CPU's own.

use super::{
    interpreted::{cuda, dynamic, webgpu},
    *,
};
use crate::{
    ir::{
        gpu::{Matrices, Team},
        loops::Loops,
    },
    runtime::{Mode, with_mode},
    target::{Factors, Filters, Heads, Libraries, Support},
};

/// Takes every product as it is.
pub(super) struct Templates;

impl Libraries for Templates {
    fn matmul(&self, _: Factors) -> Support {
        Support::Generated(1)
    }

    fn attention(&self, _: Heads) -> bool {
        false
    }

    fn convolution(&self, _: Filters<'_>) -> Support {
        Support::Generated(1)
    }

    fn scan_piece(&self, _: usize, _: usize) -> Option<usize> {
        None
    }
}

/// With matrices of a size other than zero, its subgroups have twice as many threads.
fn gpu<const MULTIPROCESSORS: usize, const KIB: usize, const SIZE: usize>(target: &mut Target, choices: &mut Choices) {
    webgpu::<8>(target, choices);
    let gpu = target.gpu.as_mut().unwrap();
    (gpu.multiprocessors, gpu.shared_bytes) = (MULTIPROCESSORS, KIB << 10);
    gpu.matrices = (SIZE > 0).then_some(Matrices { size: SIZE, subgroup: 2 * SIZE });
    target.libraries = &Templates;
}

pub(super) type Alter = fn(&mut Target, &mut Choices);

pub(super) const BASELINE: Alter = gpu::<4, 16, 0>;
pub(super) const LARGE: Alter = gpu::<4, 48, 16>;
const SMALL_MATRICES: Alter = gpu::<4, 16, 8>;
pub(super) const DYNAMIC: Alter = |target, choices| (LARGE(target, choices), dynamic(choices)).0;

fn with_tensor_cores<const WARPGROUPS: bool>(target: &mut Target, choices: &mut Choices) {
    cuda(target, choices);
    target.gpu.as_mut().unwrap().tensor_cores = Some(if WARPGROUPS { Team::Warpgroup } else { Team::Subgroup });
    target.libraries = &Templates;
}

pub(super) const HOPPER: Alter = with_tensor_cores::<true>;
pub(super) const AMPERE: Alter = with_tensor_cores::<false>;

/// Small whole numbers, whose sums are exact in any order.
pub(super) fn whole(shape: &[usize], dtype: DType) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(shape.iter().fold(0, |seed, &size| 31 * seed + size as u64));
    let numbers = (0..shape.iter().product()).map(|_| rng.i8(-2..=2).into()).collect();
    let tensor = Tensor::from_vec(numbers, shape).to_dtype(dtype);
    realize(&[&tensor]);
    tensor
}

/// Gives the text of the kernels.
#[track_caller]
pub(super) fn assert_exact(gpu: Alter, case: impl Fn() -> Vec<Tensor>) -> String {
    let (expected, actual, mut target) = (case(), case(), H200);
    gpu(&mut target, &mut Choices::default());
    let results: Vec<&Tensor> = actual.iter().collect();
    let text = with_mode(Mode::Altered(gpu), || {
        let kernels = launches(&explain(&results).plans[0].1, &target).kernels;
        realize(&results);
        kernels.iter().map(Loops::to_string).collect()
    });
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let expected = expected.to_data::<f64>();
        let wrong = actual.to_data::<f64>().iter().zip(expected).position(|(a, b)| *a != b);
        assert_eq!(wrong, None, "result {at}, {}{:?}", actual.dtype(), actual.shape());
    }
    text
}

/// Bit `side` of `layout` transposes that operand in memory.
pub(super) fn product([m, k, n]: [usize; 3], layout: usize, dtype: DType) -> Tensor {
    let [a, b] = [(0, [m, k]), (1, [k, n])].map(|(side, [rows, columns])| match layout >> side & 1 {
        0 => whole(&[rows, columns], dtype),
        _ => whole(&[columns, rows], dtype).t(),
    });
    a.matmul(&b)
}

#[test]
fn matmuls_are_right_in_every_layout_alignment_and_dtype() {
    use DType::*;
    let gpus = [(BASELINE, F32), (BASELINE, F16), (LARGE, BF16), (LARGE, F64), (LARGE, F16), (SMALL_MATRICES, F16)];
    for (gpu, dtype) in gpus {
        let sizes = [[32, 64, 32], [12, 20, 36], [33, 19, 6]];
        let text = assert_exact(gpu, || (0..12).map(|case| product(sizes[case / 4], case % 4, dtype)).collect());
        assert_eq!(text.contains("load_fragment"), dtype == F16 && gpu as usize != BASELINE as usize);
    }
}

#[test]
fn the_largest_tiles_are_right() {
    let text = assert_exact(gpu::<1, 48, 16>, || {
        vec![product([128, 120, 128], 2, DType::F16), product([120, 72, 256], 1, DType::F16)]
    });
    assert!(text.contains("s0 = shared [18432]") && text.contains("loops: 256 threads"), "{text}");
    for gpu in [gpu::<1, 48, 0>, gpu::<1, 16, 0>] {
        let text = assert_exact(gpu, || vec![product([124, 20, 128], 0, DType::F32)]);
        assert_eq!(text.matches("fma(").count(), 8 * 8 * 4, "a thread has 8 × 8 sums, and loops over fours of terms");
    }
}

#[test]
fn long_sums_are_added_in_parts_before_the_bias_and_the_epilogue() {
    for (dtype, [m, k, n]) in [(DType::F32, [3, 700, 4]), (DType::F32, [9, 400, 9]), (DType::F16, [8, 1400, 12])] {
        let text = assert_exact(gpu::<32, 48, 16>, || {
            let [x, weight, bias] = [&[m, k][..], &[n, k], &[n]].map(|shape| whole(shape, dtype));
            vec![linear(&x, &weight, Some(&bias)).relu()]
        });
        assert_eq!(text.matches("loops:").count(), 2, "{m} × {k} × {n}");
    }
}

#[test]
fn batches_slices_and_sizes_that_vary_are_right() {
    for (gpu, dtype) in [(BASELINE, DType::F32), (LARGE, DType::F16), (DYNAMIC, DType::F32), (DYNAMIC, DType::F16)] {
        assert_exact(gpu, || {
            let (a, b) = (whole(&[2, 9, 24], dtype), whole(&[2, 16, 8], dtype));
            let shifted = [4, 8, 3].map(|start| a.narrow(2, start, 16).matmul(&b));
            [&shifted[..], &[whole(&[5, 16], dtype).matmul(&b)]].concat()
        });
    }
}

#[test]
fn convolutions_and_their_gradients_are_right() {
    let options = ConvOptions::new;
    let cases = [
        ([2, 8, 5, 4], [16, 8, 3, 2], options().padding(1)),
        ([1, 6, 7, 6], [10, 3, 2, 3], options().stride([2, 3]).padding([1, 2]).dilation([2, 1]).groups(2)),
        ([1, 8, 6, 6], [24, 4, 3, 3], options().stride(2).padding(1).groups(2)),
        ([2, 4, 4, 4], [4, 1, 3, 3], options().padding(1).groups(4)),
    ];
    for (gpu, dtype) in [(BASELINE, DType::F32), (SMALL_MATRICES, DType::F16)] {
        for (images, filters, options) in &cases {
            assert_exact(gpu, || {
                let [x, weight] = [images, filters].map(|shape| whole(shape, dtype).with_grad());
                let y = conv2d(&x, &weight, Some(&whole(&filters[..1], dtype)), options.clone()).relu();
                y.backward_with(&whole(y.shape(), dtype));
                vec![y.detach(), x.grad().unwrap() * 2.0, weight.grad().unwrap() + 1.0]
            });
        }
    }
}

#[test]
fn an_epilogue_keeps_every_rounding_and_stores_several_results() {
    for (gpu, dtype) in [(BASELINE, DType::BF16), (LARGE, DType::F16)] {
        for n in [12, 10] {
            let text = assert_exact(gpu, || {
                // The sums have more digits than a half.
                let (x, weight) = (whole(&[20, 16], DType::F32) * 127.0, whole(&[n, 16], DType::F32) * 5.0 + 1.0);
                let [x, weight] = [x, weight].map(|operand| operand.to_dtype(dtype));
                realize(&[&x, &weight]);
                let product = linear(&x, &weight, None);
                let sum = product.relu().to_dtype(DType::F32) + whole(&[20, 1], DType::F32);
                vec![sum.gt(3.0), sum, product]
            });
            assert_eq!(text.matches("loops:").count(), 1);
        }
    }
}

#[test]
fn tensor_cores_take_every_layout_with_a_bias_an_epilogue_and_parts() {
    for (gpu, dtype) in [(HOPPER, DType::BF16), (AMPERE, DType::F16)] {
        let text =
            assert_exact(gpu, || (0..4).map(|layout| product([72, 40 + 56 * layout, 80], layout, dtype)).collect());
        assert_eq!(text.matches("multiply by").count(), 4);
        assert_exact(gpu, || {
            let [x, weight, bias] = [&[130, 16][..], &[136, 16], &[136]].map(|shape| whole(shape, dtype));
            let sum = linear(&x, &weight, Some(&bias)).relu().to_dtype(DType::F32) + whole(&[130, 1], DType::F32);
            vec![sum, product([16, 1536, 8], 2, dtype)]
        });
    }
}

#[test]
fn floats_on_tensor_cores_lose_no_precision_and_keep_their_infinities() {
    let one: Alter = |target, choices| (HOPPER(target, choices), target.gpu.as_mut().unwrap().multiprocessors = 1).0;
    let ([m, k, n], infinity) = ([128, 136, 121], f32::INFINITY);
    let mut a = (interpreted::noise(&[m, k]) + 2.0).to_vec();
    let mut b = (interpreted::noise(&[k, n]) + 2.0).to_vec();
    // Infinities meet each other, a zero, and a number that is one term. The greatest float is no infinity.
    (a[0], b[0], b[1], b[2]) = (infinity, -infinity, 0.0, 1024.0);
    (a[k], b[3]) = (f32::MAX, 0.5);
    let [a, b] = [Tensor::from_vec(a, [m, k]), Tensor::from_vec(b, [k, n])];
    let exact = a.to_dtype(DType::F64).matmul(&b.to_dtype(DType::F64)).to_dtype(DType::F32).to_vec();
    let [a_t, b_t] = [&a, &b].map(|x| Tensor::from_vec(x.t().to_vec(), x.t().shape()).t());
    for product in [a.matmul(&b), a_t.matmul(&b_t)] {
        let mut target = H200;
        one(&mut target, &mut Choices::default());
        assert!(
            launches(&plan_for(&program_of(&[&product]), &target), &target).kernels[0].to_string().contains("multiply")
        );
        for (at, (actual, exact)) in
            with_mode(Mode::Altered(one), || product.to_vec()).into_iter().zip(&exact).enumerate()
        {
            let is_right =
                actual == *exact || (actual.is_nan() && exact.is_nan()) || (actual / exact - 1.0).abs() < 1e-6;
            assert!(is_right, "at {at}: {actual} is not {exact}");
        }
    }
}

#[test]
fn grouped_matmuls_and_their_gradients_are_right() {
    let gpus = [(BASELINE, DType::F32), (DYNAMIC, DType::F16), (HOPPER, DType::BF16), (gpu::<64, 48, 0>, DType::F32)];
    // The last case of each has rows after its last group.
    let cases: [(&[i64], [usize; 3]); 3] =
        [(&[3, 3, 141], [141, 16, 8]), (&[0, 9], [9, 5, 7]), (&[2, 11], [20, 136, 8])];
    for (gpu, dtype) in gpus {
        for (ends, [rows, k, n]) in cases {
            assert_exact(gpu, || {
                let [x, matrices] = [&[rows, k][..], &[ends.len(), n, k]].map(|shape| whole(shape, dtype).with_grad());
                let y = grouped_matmul(&x, &matrices.transpose(1, 2), &Tensor::from_data(ends.to_vec(), [ends.len()]));
                y.backward_with(&whole(y.shape(), dtype));
                vec![y.detach().relu(), x.grad().unwrap(), matrices.grad().unwrap()]
            });
        }
    }
}

#[test]
fn depthwise_convolutions_and_their_gradients_are_right() {
    let options = ConvOptions::new;
    let cases = [
        ([2, 8, 7, 7], [3, 3], options().padding(1)),
        ([1, 4, 9, 13], [5, 5], options().padding(2).stride(2)),
        ([2, 3, 6, 10], [2, 4], options().padding([1, 3]).stride([3, 2]).dilation(2)),
        ([1, 12, 1, 5], [1, 9], options().padding([0, 8])),
    ];
    for (gpu, dtype) in [(BASELINE, DType::F32), (DYNAMIC, DType::F16), (HOPPER, DType::BF16)] {
        for (images, [height, width], options) in &cases {
            let text = assert_exact(gpu, || {
                let filters = [images[1], 1, *height, *width];
                let [x, weight] = [images, &filters].map(|shape| whole(shape, dtype).with_grad());
                let y =
                    conv2d(&x, &weight, Some(&whole(&filters[..1], dtype)), options.clone().groups(images[1])).relu();
                y.backward_with(&whole(y.shape(), dtype));
                vec![y.detach(), x.grad().unwrap() * 2.0, weight.grad().unwrap() + 1.0]
            });
            assert!(text.contains("fma("));
        }
    }
}

#[test]
fn few_long_sums_take_one_launch() {
    for [m, k, n] in [[13, 260, 21], [64, 256, 32], [3, 900, 8]] {
        let text = assert_exact(HOPPER, || {
            let [x, weight, bias] = [&[m, k][..], &[n, k], &[n]].map(|shape| whole(shape, DType::F32));
            vec![linear(&x, &weight, Some(&bias)).relu()]
        });
        assert!(text.matches("loops:").count() == 1 && text.contains("shuffle"));
    }
    let text = assert_exact(HOPPER, || {
        let [x, weight] = [[1, 32, 3, 4], [10, 32, 3, 3]].map(|shape| whole(&shape, DType::F32));
        vec![conv2d(&x, &weight, None, ConvOptions::new().padding(1))]
    });
    assert!(text.contains("shuffle"));
}

#[test]
fn a_bad_index_in_an_epilogue_is_reported() {
    let rows = whole(&[6, 16], DType::F32).index_select(0, &Tensor::arange(0, 7, 1));
    let sum = product([7, 8, 16], 0, DType::F32) + rows;
    let error = with_mode(Mode::Altered(BASELINE), || sum.try_to_data::<f32>());
    assert!(matches!(error, Err(Error::IndexOutOfRange { index: 6, size: 6, .. })), "{error:?}");
}
