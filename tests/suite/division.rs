//! An integer divisor of zero is an error that names the op and the caller's line.

use crate::support::*;
use oxyfuse::{Error, prelude::*};

type Division = fn(&Tensor, &Tensor) -> Tensor;

/// Each with its line, and what it makes of `[7, -7, 7]` and `[2, 2, -2]`.
const DIVISIONS: [(&str, Division, u32, [i64; 3]); 4] = [
    ("div_floor", |a, b| a.div_floor(b), line!(), [3, -4, -4]),
    ("div_trunc", |a, b| a.div_trunc(b), line!(), [3, -3, -3]),
    ("remainder", |a, b| a.remainder(b), line!(), [1, 1, -1]),
    ("fmod", |a, b| a.fmod(b), line!(), [1, -1, 1]),
];

#[test]
fn a_zero_that_the_host_sees_panics_at_the_line() {
    let (x, bytes) = (vector(&[7i64, 8]), vector(&[7u8, 8]));
    let message = |op: &str, dtype: &str| format!("{op}: integer division by zero: the divisor is 0 as {dtype}");
    assert_eq!(panic_of(|| x.div_floor(0)), message("div_floor", "i64"));
    assert_eq!(panic_of(|| x.div_trunc(vector(&[0i64, 3]))), message("div_trunc", "i64"));
    assert_eq!(panic_of(|| x.remainder(Tensor::zeros_like(&x))), message("remainder", "i64"));
    assert_eq!(panic_of(|| bytes.fmod(256)), message("fmod", "u8"));
}

#[test]
fn a_zero_on_the_device_fails_all_that_is_made_from_it_and_nothing_else() {
    use DType::*;
    alone(FUSED, || {
        let x = vector(&[7i64, -7, 7]);
        for (name, divide, line, expected) in DIVISIONS {
            let computed = [U8, I16, I32, U64].map(|dtype| (dtype, (vector(&[2i64, 1, 3]) - 1).to_dtype(dtype)));
            let others = [
                (I64, vector(&[-1i64, 0, 1])),
                (I64, x.sum() - 7),
                (I64, vector(&[2i64, 1]).unsqueeze(1) - 1),
                (U8, vector(&[256i64]).squeeze(0)),
            ];
            for (dtype, divisor) in computed.into_iter().chain(others) {
                let (bad, sound) = (divide(&x.to_dtype(dtype), &divisor), divide(&x, &vector(&[2i64, 2, -2])));
                realize(&[&bad, &sound]);
                for failed in [&bad.sum(), &bad, &bad.to(Device::Cpu), &bad.mul(0)] {
                    realize(&[failed]);
                    let error = failed.try_to_data::<i64>().unwrap_err();
                    let Error::DivisionByZero { op, location, .. } = error else { panic!("{error}") };
                    assert_eq!((op, location.file(), location.line()), (name, file!(), line));
                }
                assert_eq!(sound.to_data::<i64>(), expected);
            }
        }
    });
}

#[test]
fn a_step_that_divides_by_zero_gives_the_error() {
    alone(FUSED, || {
        let weight = Param::new(vector(&[1.0f32, 2.0]));
        let mut optimizer = Sgd::new(vec![weight.clone()], 1.0);
        (weight.tensor() * vector(&[4i64, 4]).div_floor(vector(&[2i64, 1]) - 1)).sum().backward();
        let outcome = optimizer.try_step().and_then(|()| weight.tensor().try_to_data::<f32>());
        assert!(matches!(outcome, Err(Error::DivisionByZero { .. })), "{outcome:?}");
    });
}

#[test]
fn floats_and_empty_tensors_may_be_divided_by_zero() {
    let x = vector(&[7i64]);
    assert_eq!([(&x / 0).item(), x.div_floor(0.0).item(), x.div_trunc(0.0).item()], [f64::INFINITY; 3]);
    assert!(x.fmod(0.0).item().is_nan() && x.remainder(0.0).item().is_nan());
    assert_eq!(x.slice(..0).fmod(0).shape(), [0]);
}

#[test]
fn a_divisor_that_is_known_not_to_be_zero_is_not_checked_and_a_check_adds_no_kernel() {
    alone(FUSED, || {
        let x = vector(&[7i64, -7, 7]);
        let has_check = |y: Tensor| explain(&[&y]).graph().to_string().to_lowercase().contains("gather");
        assert!(!has_check(x.div_floor(3) + x.div_trunc(-3) + x.remainder(3) + x.fmod(3)));
        for (_, divide, ..) in DIVISIONS {
            assert!(!has_check(divide(&x, &vector(&[1i64, 2, 3]))) && has_check(divide(&x, &x)));
            assert_eq!(explain(&[&divide(&x, &(&x + 1))]).launches(), 1);
        }
    });
}
