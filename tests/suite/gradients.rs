//! The rules of the tape.

use crate::support::*;
use oxyfuse::prelude::*;

#[test]
fn gradients_accumulate_and_reach_an_intermediate_that_asks() {
    let x = vector(&[1f32, 2.0]).with_grad();
    let middle = (&x * 3.0).with_grad();
    middle.square().sum().backward();
    x.sum().backward();
    assert_eq!((middle.grad().unwrap().to_vec(), x.grad().unwrap().to_vec()), (vec![6.0, 12.0], vec![19.0, 37.0]));
}

#[test]
fn a_gradient_goes_back_across_a_move_and_a_cast() {
    let x = Tensor::from_vec(vec![1.0, 2.0], [2]).with_grad();
    x.to(Device::best()).to_dtype(if has_f64() { DType::F64 } else { DType::F16 }).square().sum().backward();
    let gradient = x.grad().unwrap();
    assert_eq!((gradient.device(), gradient.dtype(), gradient.to_vec()), (Device::Cpu, DType::F32, vec![2.0, 4.0]));
}

#[test]
fn grad_gives_zeros_for_an_unused_input_and_frees_nothing() {
    let [x, unused] = [2f32, 5.0].map(|value| vector(&[value]).with_grad());
    let y = x.pow(3);
    assert_eq!(grad(&y, &[&x, &unused]).iter().map(Tensor::item).collect::<Vec<_>>(), [12.0, 0.0]);
    assert!(x.grad().is_none());
    y.backward();
    assert_eq!(x.grad().unwrap().item(), 12.0);
}

#[test]
fn modes_nest_and_are_restored_by_a_panic() {
    let x = tensor(&[1.0; 4], [2, 2]).with_grad();
    assert!(std::panic::catch_unwind(|| no_grad(|| autocast(DType::BF16, || x.reshape(3)))).is_err());
    assert_eq!((x.matmul(&x).requires_grad(), x.matmul(&x).dtype()), (true, DType::F32));
    assert!(!no_grad(|| x.exp()).requires_grad());
    autocast(DType::BF16, || {
        assert_eq!((x.matmul(&x).dtype(), x.matmul(&x).softmax(0).dtype()), (DType::BF16, DType::F32));
        assert_eq!(autocast(DType::F32, || x.matmul(&x)).dtype(), DType::F32);
    });
}
