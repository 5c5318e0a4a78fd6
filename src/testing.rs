//! Checks for your own tests.

use crate::{DType, Device, Tensor};

/// Panics unless the two have one shape and dtype, and are as close as `torch.testing.assert_close` asks for that dtype.
///
/// They may be on different devices.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor) {
    let (rtol, atol) = match expected.dtype() {
        DType::F16 => (1e-3, 1e-5),
        DType::BF16 => (1.6e-2, 1e-5),
        DType::F32 => (1.3e-6, 1e-5),
        DType::F64 => (1e-7, 1e-7),
        _ => (0.0, 0.0),
    };
    assert_close_within(actual, expected, rtol, atol);
}

/// The same, with the tolerances of [`Tensor::isclose`].
///
/// ```should_panic
/// use oxyfuse::{Tensor, testing::assert_close_within};
///
/// // 1 of 2 elements differ. The first is at [1]: 2.5, and not 2
/// assert_close_within(&Tensor::from_vec(vec![1.0, 2.5], [2]), &Tensor::from_vec(vec![1.0, 2.0], [2]), 0.1, 0.0);
/// ```
#[track_caller]
pub fn assert_close_within(actual: &Tensor, expected: &Tensor, rtol: f64, atol: f64) {
    let [actual, expected] = [actual, expected].map(|x| x.detach().to(Device::Cpu));
    let [found, wanted] = [&actual, &expected].map(|x| format!("{}{:?}", x.dtype(), x.shape()));
    assert!(found == wanted, "the tensor is {found}, and not {wanted}");
    let differs = actual.isclose(&expected, rtol, atol).logical_not();
    let places = differs.nonzero();
    if places.size(0) > 0 {
        let [found, wanted] = [&actual, &expected].map(|x| x.index_mask(&differs).select(0, 0).item());
        let (count, first) = (places.size(0), places.select(0, 0).to_data::<i64>());
        panic!("{count} of {} elements differ. The first is at {first:?}: {found}, and not {wanted}", actual.numel());
    }
}
