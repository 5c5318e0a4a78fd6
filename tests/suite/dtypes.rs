//! All thirteen dtypes through each family of ops, and their promotion.

use crate::support::*;
use oxyfuse::prelude::{DType::*, *};

const ALL: [DType; 13] = [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64];

fn on_device() -> impl Iterator<Item = DType> {
    ALL.into_iter().filter(|&dtype| dtype != F64 || has_f64())
}

/// Cast on the CPU, so that the device's kernels are only those under test.
fn numbers(data: &[i64], dtype: DType) -> Tensor {
    Tensor::from_data(data.to_vec(), [data.len()]).to_dtype(dtype).to(Device::best())
}

/// Computes all the results in one plan, and checks each one's dtype and elements.
#[track_caller]
fn assert_all(dtype: DType, cases: &[(Tensor, DType, &[i64])]) {
    realize(&cases.iter().map(|case| &case.0).collect::<Vec<_>>());
    for (at, (actual, expected_dtype, expected)) in cases.iter().enumerate() {
        let actual = (actual.dtype(), actual.to(Device::Cpu).to_data::<f64>());
        assert_eq!(actual, (*expected_dtype, expected.iter().map(|&x| x as f64).collect()), "case {at} in {dtype}");
    }
}

#[test]
fn promotion_is_pytorchs_and_for_wide_unsigned_types_numpys() {
    let table = [
        [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64],
        [U8, U8, U16, U32, U64, I16, I16, I32, I64, F16, BF16, F32, F64],
        [U16, U16, U16, U32, U64, I32, I32, I32, I64, F16, BF16, F32, F64],
        [U32, U32, U32, U32, U64, I64, I64, I64, I64, F16, BF16, F32, F64],
        [U64, U64, U64, U64, U64, F64, F64, F64, F64, F16, BF16, F32, F64],
        [I8, I16, I32, I64, F64, I8, I16, I32, I64, F16, BF16, F32, F64],
        [I16, I16, I32, I64, F64, I16, I16, I32, I64, F16, BF16, F32, F64],
        [I32, I32, I32, I64, F64, I32, I32, I32, I64, F16, BF16, F32, F64],
        [I64, I64, I64, I64, F64, I64, I64, I64, I64, F16, BF16, F32, F64],
        [F16, F16, F16, F16, F16, F16, F16, F16, F16, F16, F32, F32, F64],
        [BF16, BF16, BF16, BF16, BF16, BF16, BF16, BF16, BF16, F32, BF16, F32, F64],
        [F32, F32, F32, F32, F32, F32, F32, F32, F32, F32, F32, F32, F64],
        [F64; 13],
    ];
    let one = |dtype| Tensor::ones([1]).to_dtype(dtype);
    for (left, row) in ALL.into_iter().zip(table) {
        let products = ALL.map(|right| one(left) * one(right));
        assert_eq!(products.each_ref().map(Tensor::dtype), row, "{left}");
        assert_eq!(products.each_ref().map(Tensor::item), [1.0; 13], "{left}");
    }
}

#[test]
fn numbers_and_0d_tensors_raise_only_the_category() {
    let (one, scalar) = (|dtype| Tensor::ones([1]).to_dtype(dtype), |dtype| Tensor::ones([]).to_dtype(dtype));
    let results = [one(U16) + 1, one(U64) + 0.5, one(Bool) + 1, one(F16) * scalar(F64), one(I8) + scalar(U32)];
    assert_eq!(results.map(|result| result.dtype()), [U16, F32, I64, F16, I8]);
    assert_eq!([one(I32) * scalar(F64), one(U32) / one(U32)].map(|result| result.dtype()), [F64, F32]);
}

#[test]
fn arithmetic_and_comparisons() {
    for dtype in on_device().skip(1) {
        let (a, b) = (numbers(&[7, 2, 9, 4], dtype), numbers(&[2, 2, 1, 3], dtype));
        let cases: [(Tensor, DType, &[i64]); 8] = [
            (&a * &b + &a - &b, dtype, &[19, 4, 17, 13]),
            (a.div_floor(&b) + a.div_trunc(&b), dtype, &[6, 2, 18, 2]),
            (a.remainder(&b) + a.fmod(4), dtype, &[4, 2, 1, 1]),
            (a.square().clamp(5, 50), dtype, &[49, 5, 50, 16]),
            (a.minimum(&b * 2).abs() + a.sign(), dtype, &[5, 3, 3, 5]),
            (a.gt(4).if_else(&a, &b), dtype, &[7, 2, 9, 3]),
            (a.eq(&b), Bool, &[0, 1, 0, 0]),
            (a.le(&b * 2), Bool, &[0, 1, 0, 1]),
        ];
        assert_all(dtype, &cases);
    }
}

#[test]
fn reductions_and_matmul() {
    for dtype in on_device().skip(1) {
        let x = numbers(&[3, 1, 2, 0, 5, 4], dtype).reshape((2, 3));
        let total = match dtype {
            U16 | U32 | U64 => U64,
            _ if dtype.is_float() => dtype,
            _ => I64,
        };
        let cases: [(Tensor, DType, &[i64]); 8] = [
            (x.sum_dim(1), total, &[6, 9]),
            (x.prod_dim(1), total, &[6, 0]),
            (x.max_dim(1) - x.min_dim(1), dtype, &[2, 5]),
            (x.argmax_dim(1), I64, &[0, 1]),
            (x.all_dim(1), Bool, &[1, 0]),
            (x.cumsum(1), total, &[3, 4, 6, 0, 5, 9]),
            (x.sort(1).0, dtype, &[1, 2, 3, 0, 4, 5]),
            (x.matmul(&x.t()), dtype, &[14, 13, 13, 41]),
        ];
        assert_all(dtype, &cases);
    }
}

#[test]
fn every_dtype_is_indexed_and_every_integer_indexes() {
    for dtype in on_device().skip(1) {
        let index_dtype = if dtype.is_float() { I64 } else { dtype };
        let (x, index) = (numbers(&[10, 20, 30], dtype), numbers(&[2, 0, 2], index_dtype));
        let cases: [(Tensor, DType, &[i64]); 3] = [
            (x.index_select(0, &index), dtype, &[30, 10, 30]),
            (x.scatter(0, &index.slice(..2), &x), dtype, &[20, 20, 10]),
            (x.index_add(0, &index, &x), dtype, &[30, 20, 70]),
        ];
        assert_all(dtype, &cases);
    }
}

#[test]
fn bools_add_as_or_and_multiply_as_and() {
    let (a, b, index) = (numbers(&[1, 1, 0, 0], Bool), numbers(&[1, 0, 1, 0], Bool), numbers(&[3, 3, 0, 1], I64));
    let cases: [(Tensor, DType, &[i64]); 9] = [
        (&a + &b, Bool, &[1, 1, 1, 0]),
        (&a * &b, Bool, &[1, 0, 0, 0]),
        (a.bitwise_xor(&b).bitwise_not(), Bool, &[1, 0, 0, 1]),
        (a.gt(&b), Bool, &[0, 1, 0, 0]),
        (a.sum(), I64, &[2]),
        (b.argmin(), I64, &[1]),
        (a.reshape((2, 2)).matmul(&b.reshape((2, 2))), Bool, &[1, 0, 0, 0]),
        (b.gather(0, &index), Bool, &[0, 0, 1, 0]),
        (b.scatter_add(0, &index, &a), Bool, &[1, 0, 1, 1]),
    ];
    assert_all(Bool, &cases);
}

#[test]
fn every_dtype_casts_to_every_other() {
    for source in on_device() {
        let x = numbers(&[0, 1, 100], source);
        let kept = |target| if source == Bool || target == Bool { &[0, 1, 1][..] } else { &[0, 1, 100] };
        assert_all(source, &on_device().map(|target| (x.to_dtype(target), target, kept(target))).collect::<Vec<_>>());
    }
}

#[test]
fn integers_wrap_and_keep_all_their_bits() {
    macro_rules! check {
        ($($integer:ty),+) => {$(
            let (data, half) = ([<$integer>::MAX, <$integer>::MIN, <$integer>::MAX / 3], <$integer>::BITS / 2);
            let x = vector(&data);
            let shifted = x.bitwise_left_shift(half as i64).bitwise_xor(x.bitwise_right_shift(half as i64));
            let results = [&x + 1, &x * &x - &x, x.div_trunc(7), shifted, x.bitwise_not().maximum(&x)];
            realize(&results.each_ref());
            let expected = [
                data.map(|x| x.wrapping_add(1)),
                data.map(|x| x.wrapping_mul(x).wrapping_sub(x)),
                data.map(|x| x / 7),
                data.map(|x| (x << half) ^ (x >> half)),
                data.map(|x| x.max(!x)),
            ];
            assert_eq!(results.map(|result| result.to_data::<$integer>()), expected);
            assert_eq!(x.argsort(0).to_data::<i64>(), [1, 2, 0]);
        )+};
    }
    check!(u8, u16, u32, u64, i8, i16, i32, i64);
}

#[test]
fn mixed_signs_compare_and_sum_by_value() {
    let (unsigned, signed) = (vector(&[u32::MAX, 1]), vector(&[-1i32, 1]));
    assert_eq!(unsigned.gt(&signed).to_data::<bool>(), [true, false]);
    assert_eq!((&unsigned + &signed).to_data::<i64>(), [4_294_967_294, 2]);
    assert_eq!(unsigned.sum().to_data::<u64>(), [1 << 32]);
    assert_eq!(vector(&[-7i8, 7]).div_floor(vector(&[2u8, 200])).to_data::<i16>(), [-4, 0]);
}

#[test]
fn floats_round_to_whole_numbers_at_every_magnitude() {
    let sizes = (0..64).flat_map(|power| [-0.75, -0.5, 0.0, 0.25, 0.5, 1.5].map(|rest| 2f64.powi(power) + rest));
    let sizes = sizes.chain([0.0, 1e-30, 0.5f64.next_down(), 0.5f64.next_up(), 1e30, f64::INFINITY]);
    let values: Vec<f64> = sizes.flat_map(|size| [size, -size]).chain([f64::NAN]).collect();
    for dtype in on_device().filter(|dtype| matches!(dtype, F32 | F64)) {
        let x = Tensor::from_data(values.clone(), [values.len()]).to_dtype(dtype);
        let (values, x) = (x.to_data::<f64>(), x.to(Device::best()));
        let check = |name: &str, result: Tensor, rule: fn(f64) -> f64| {
            for (&value, actual) in values.iter().zip(result.to_data::<f64>()) {
                let is_right = actual == rule(value) || actual.is_nan() && rule(value).is_nan();
                assert!(is_right, "{name} of {value} in {dtype} is {actual}");
            }
        };
        check("floor", x.floor(), f64::floor);
        check("ceil", x.ceil(), f64::ceil);
        check("trunc", x.trunc(), f64::trunc);
        check("round", x.round(), f64::round_ties_even);
        check("-1 to the power", (-Tensor::ones_like(&x)).pow(&x), |value| (-1f64).powf(value));
        let cast = x.clamp(-1e18, 1e18);
        let wanted = cast.to_data::<f64>().into_iter().map(|value| value as i64);
        let mut pairs = cast.to_dtype(I64).to_data::<i64>().into_iter().zip(wanted).take(values.len() - 1);
        assert_eq!(pairs.find(|(actual, wanted)| actual != wanted), None, "in {dtype}");
    }
}
