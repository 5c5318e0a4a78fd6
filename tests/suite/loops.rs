//! `scan`, and the gradients of weights that every step of a loop uses.

use crate::support::*;
use oxyfuse::prelude::*;

fn running_sums(x: &Tensor, options: ScanOptions) -> (Tensor, Tensor) {
    let ([last], [sums]) = scan([Tensor::zeros_like(&x.select(0, 0))], [x], options, |[sum], [x]| {
        let sum = sum + x + 100;
        ([sum.clone()], [sum])
    });
    (last, sums)
}

#[test]
fn padding_changes_nothing_in_either_direction() {
    let x = tensor(&[1.0, 10.0, f32::NAN, 2.0, 20.0, f32::NAN, 3.0, f32::NAN, f32::NAN], [3, 3]).with_grad();
    let options = ScanOptions::new().lengths(&vector(&[3u8, 2, 0]));
    let (last, sums) = running_sums(&x, options.clone());
    assert_eq!(last.to_vec(), [306.0, 230.0, 0.0]);
    assert_eq!(sums.to_vec(), [101.0, 110.0, 0.0, 203.0, 230.0, 0.0, 306.0, 0.0, 0.0]);
    let (last, sums) = running_sums(&x, options.reverse(true));
    assert_eq!(sums.to_vec(), [306.0, 230.0, 0.0, 205.0, 120.0, 0.0, 103.0, 0.0, 0.0]);
    (sums.sum() + last.sum()).backward();
    assert_eq!(x.grad().unwrap().to_vec(), [2.0, 2.0, 0.0, 3.0, 3.0, 0.0, 4.0, 0.0, 0.0]);
}

#[test]
fn mistakes_in_a_scan_are_named() {
    let (x, options) = (tensor(&[0.0; 6], [3, 2]), ScanOptions::new);
    let lengths = |lengths: &[i64]| options().lengths(&vector(lengths));
    assert!(panic_of(|| scan([], [&x, &x.t()], options(), |[], _| ([], []))).contains("differ in length"));
    assert!(panic_of(|| scan([x.sum()], [&x], options(), |_, x| (x, []))).contains("a state of [] became [2]"));
    assert!(panic_of(|| scan([], [&x], lengths(&[1, 4]), |[], x| ([], x))).contains("from 1 to 4, past 0 to 3"));
    assert!(panic_of(|| scan([], [&x], lengths(&[1]), |[], x| ([], x))).contains("must start with [3, 1]"));
    let too_long = running_sums(&x, options().lengths(&(vector(&[1i64, 3]) + 1))).1;
    assert!(matches!(too_long.try_to_data::<f32>(), Err(Error::IndexOutOfRange { .. })));
}

#[test]
fn weights_that_each_step_uses_get_the_sum_of_their_gradients() {
    let recurrence = |x: &[Tensor]| {
        let [inputs, weight, bias] = [&x[0], &x[1], &x[2]];
        let transposed = weight.t();
        // The batch shrinks, and the weight is used in three ways.
        (0..5).fold(inputs.select(0, 0), |h, time| {
            let h = h.narrow(0, 0, 3 - time / 3);
            let products = linear(&h, weight, Some(bias)) + h.matmul(weight) + h.matmul(&transposed);
            (products * bias + inputs.select(0, time).narrow(0, 0, h.size(0))).tanh()
        })
    };
    let inputs = [noise(&[5, 3, 2], 0), noise(&[2, 2], 1), noise(&[2], 2)];
    check_gradients(&inputs, recurrence);
    check_gradients(&inputs, |x| grad(&recurrence(x), &[&x[1]]).remove(0));
}
