//! What shader languages lack or leave open, and so a back end must supply: the device gives what the CPU gives.

use crate::support::*;
use oxyfuse::prelude::*;

type Unary = fn(&Tensor) -> Tensor;
type Binary = fn(&Tensor, &Tensor) -> Tensor;

const INTEGERS: [DType; 8] = {
    use DType::*;
    [U8, U16, U32, U64, I8, I16, I32, I64]
};

/// What `f` gives on the device, and on the CPU.
fn on_both(inputs: &[&Tensor], f: impl Fn(&[Tensor]) -> Vec<Tensor>) -> impl Iterator<Item = (Tensor, Tensor)> {
    let [actual, expected] = [Device::best(), Device::Cpu].map(|device| {
        let results = f(&inputs.iter().map(|input| input.to(device)).collect::<Vec<_>>());
        realize(&results.iter().collect::<Vec<_>>());
        results
    });
    actual.into_iter().map(|result| result.to(Device::Cpu)).zip(expected)
}

#[track_caller]
fn assert_exact(inputs: &[&Tensor], f: impl Fn(&[Tensor]) -> Vec<Tensor>) {
    for (which, (actual, expected)) in on_both(inputs, f).enumerate() {
        if expected.dtype().is_float() {
            assert_same(&actual, &expected, 0.0);
        } else {
            assert!(actual.to_data::<i64>() == expected.to_data::<i64>(), "result {which} of {}", inputs[0].dtype());
        }
    }
}

#[track_caller]
fn assert_relatively_close(inputs: &[&Tensor], tolerance: f64, f: impl Fn(&[Tensor]) -> Vec<Tensor>) {
    for (which, (actual, expected)) in on_both(inputs, f).enumerate() {
        for (at, (a, b)) in actual.to_data::<f64>().into_iter().zip(expected.to_data::<f64>()).enumerate() {
            let is_close = b.is_finite() && (a - b).abs() <= tolerance * b.abs() + 1e-37;
            assert!(is_close || a == b || (a.is_nan() && b.is_nan()), "result {which} at {at} is {a:e}, not {b:e}");
        }
    }
}

/// Both signs of each, then NaN.
fn floats(sizes: &[f64], dtype: DType) -> Tensor {
    let numbers: Vec<f64> = sizes.iter().flat_map(|&size| [size, -size]).chain([f64::NAN]).collect();
    Tensor::from_data(numbers.clone(), [numbers.len()]).to_dtype(dtype)
}

fn float_dtypes() -> impl Iterator<Item = (DType, f64)> {
    [(DType::F32, 4e-6)].into_iter().chain(has_f64().then_some((DType::F64, 1e-13)))
}

#[test]
fn functions_of_one_float_hold_over_all_magnitudes() {
    #[rustfmt::skip]
    let functions: [Unary; 21] = {
        use Tensor as T;
        [
            T::sqrt, T::rsqrt, T::exp, T::exp2, T::expm1, T::log, T::log2, T::log10, T::log1p, T::sin, T::cos, T::tan,
            T::asin, T::acos, T::atan, T::sinh, T::cosh, T::tanh, T::sigmoid, T::erf, T::round,
        ]
    };
    let sizes = [0.0, 1e-30, 1e-6, 0.01, 0.3, 0.45, 0.5, 0.74, 0.999, 1.0, 1.001, 2.5, 5.0, 19.0, 25.0, 1e4, 3e9, 1e30];
    for (dtype, tolerance) in float_dtypes() {
        let x = floats(&[&sizes[..], &[f64::INFINITY]].concat(), dtype);
        assert_relatively_close(&[&x], tolerance, |x| functions.iter().map(|f| f(&x[0])).collect());
    }
}

#[test]
fn functions_of_two_floats_hold_at_special_values() {
    let functions: [Binary; 8] = [
        |a, b| a.pow(b),
        |a, b| a.atan2(b),
        |a, b| a.fmod(b),
        |a, b| a / b,
        |a, b| a.maximum(b),
        |a, b| a.ne(b),
        |a, b| a.le(b),
        |a, b| (a - a) + b * 0.0,
    ];
    for (dtype, tolerance) in float_dtypes() {
        let x = floats(&[0.0, 0.3, 1.0, 2.0, 3.0, 17.0, f64::INFINITY], dtype);
        assert_relatively_close(&[&x.unsqueeze(1), &x], tolerance, |x| functions.map(|f| f(&x[0], &x[1])).to_vec());
    }
}

#[test]
fn integers_keep_all_their_bits() {
    let sizes = [0, 1, 2, 7, 31, 32, 33, 63, 64, 200, 40_000, (1 << 31) + 5, 1 << 32, 0x1234_5678_9abc_def1, i64::MAX];
    let numbers: Vec<i64> = sizes.into_iter().flat_map(|size| [size, -size]).chain([i64::MIN]).collect();
    for dtype in INTEGERS {
        let x = Tensor::from_data(numbers.clone(), [numbers.len()]).to_dtype(dtype);
        assert_exact(&[&x.unsqueeze(1), &x], |x| {
            let (a, b) = (&x[0], &x[1]);
            let shifts = [a.bitwise_left_shift(b), a.bitwise_right_shift(b)];
            let c = &b.masked_fill(&b.eq(0), 1);
            let others = [a + b, a - b, a * b, a.fmod(c), a.remainder(c), a.pow(b), a.minimum(b), a.lt(b), a.le(b)];
            [&shifts[..], &others, &[b.abs(), b.cumsum(0), b.argsort(0), b.to_dtype(DType::F32)]].concat()
        });
    }
}

#[test]
fn casts_of_floats_round_as_on_the_cpu() {
    let sizes =
        [0.0, 2e-8, 3e-8, 9e-8, 6e-5, 0.99, 1.000_488_281_25, 1.001_464_843_75, 127.5, 65_519.0, 65_520.0, 3e9, 5e18];
    let (halves, x) = ([DType::F16, DType::BF16, DType::Bool], floats(&sizes, DType::F32));
    assert_exact(&[&x], |x| halves.map(|dtype| x[0].to_dtype(dtype)).to_vec());
    assert_exact(&[&x.slice(..-1).abs()], |x| INTEGERS.map(|dtype| x[0].to_dtype(dtype)).to_vec());
    let every_half = Tensor::from_data((0..=u16::MAX).map(f16::from_bits).collect(), [1 << 16]);
    assert_exact(&[&every_half], |x| vec![x[0].to_dtype(DType::F32), -&x[0]]);
}

#[test]
fn narrow_elements_that_share_a_word_are_all_written() {
    let index = Tensor::from_data((0..4099i64).map(|at| at * 7 % 4099).collect(), [4099]);
    for dtype in [DType::Bool, DType::I8, DType::U16, DType::BF16] {
        let x = (noise(&[4099], 1) * 3.0 + 3.0).floor().to_dtype(dtype);
        assert_exact(&[&x, &index], |x| {
            let (x, index) = (&x[0], &x[1]);
            let parts: Vec<Tensor> = (0..6).map(|at| x.slice(at..at + 2049)).collect();
            let rows = x.slice(..4096).reshape((512, 8)).max_dim(1);
            vec![
                x.maximum(x.flip(0)),
                Tensor::cat(&parts, 0),
                x.scatter(0, index, x),
                x.slice_assign(1..6, x.slice(..5)),
                rows,
            ]
        });
    }
}

#[test]
fn scattered_sums_of_64_bit_integers_carry() {
    let terms = Tensor::from_data((0..3000i64).map(|at| (at - 1000) * 0x7654_3211).collect(), [3000]);
    let index = Tensor::from_data((0..3000i64).map(|at| at % 3).collect(), [3000]);
    assert_exact(&[&terms, &index], |x| vec![x[0].slice(..3).scatter_add(0, &x[1], &x[0])]);
}

#[test]
fn one_sum_can_have_more_tensors_than_a_kernel_can_bind() {
    let terms: Vec<Tensor> = (0..70).map(|seed| noise(&[33], seed).to_dtype(DType::F32)).collect();
    assert_exact(&terms.iter().collect::<Vec<_>>(), |x| {
        let products = x.chunks(7).map(|x| x[0].lt(&x[1]).if_else(&x[2] * &x[3] + &x[4], &x[5] - &x[6]));
        vec![products.reduce(|sum, next| sum + next).unwrap()]
    });
}

#[test]
fn products_of_every_proportion() {
    let whole = |shape: &[usize], seed| (noise(shape, seed) * 4.0).round().to_dtype(DType::F32);
    let shapes = [
        [1020, 48, 1016],
        [2045, 33, 62],
        [509, 70, 510],
        [4090, 20, 32],
        [30, 24, 4092],
        [24, 9000, 12],
        [3, 5000, 5],
    ];
    for [m, k, n] in shapes {
        let (a, b, bias) = (whole(&[m, k], 1), whole(&[k, n], 2), whole(&[n], 3));
        assert_exact(&[&a, &b, &a.t(), &b.t(), &bias], |x| {
            vec![x[0].matmul(&x[1]), linear(&x[2].t(), &x[3], Some(&x[4]))]
        });
    }
}

#[test]
fn a_seed_gives_the_cpus_dropout_mask() {
    alone(&[], || {
        assert_exact(&[&Tensor::ones([67, 131])], |x| {
            manual_seed(5);
            vec![dropout(&x[0], 0.3, true), dropout(&x[0], 0.5, true).t().slice(1..) + 1.0]
        });
    });
}

#[test]
fn the_best_device_is_never_software_that_imitates_a_gpu() {
    alone(&[("OXYFUSE_DEVICE", "")], || assert!(!Device::best().name().unwrap().contains("llvmpipe")));
}

#[test]
fn the_largest_numbers_divide() {
    let dividends = Tensor::from_vec(vec![1e38, f32::MAX, -3e30, 6.0, f32::INFINITY], [5, 1]);
    let divisors = Tensor::from_vec(vec![2e38, f32::MIN, 9e37, 8e37, 3.0, f32::INFINITY], [6]);
    assert_relatively_close(&[&dividends, &divisors], 2e-7, |x| vec![&x[0] / &x[1]]);
}
