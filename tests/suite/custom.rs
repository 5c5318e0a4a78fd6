//! Derivatives and kernels that the user writes.

use crate::support::*;
use oxyfuse::prelude::*;

/// `a · b + row`, with the number of each element's row.
fn multiply_add() -> CustomKernel {
    let on_the_cpu = |inputs: &[&[f32]], output: &mut [f32], shapes: &[&[usize]]| {
        for (i, result) in output.iter_mut().enumerate() {
            *result = inputs[0][i] * inputs[1][i] + (i / shapes[2][1]) as f32;
        }
    };
    let source = "__device__ void compute(const float* a, const float* b, float* output, long long i) {
        output[i] = a[i] * b[i] + (float)(i / shapes[2][1]);
    }";
    // SAFETY: the tests that get as far as running it give it two matrices in the output's shape.
    unsafe { CustomKernel::new("multiply_add", on_the_cpu).cuda(source) }
        .wgsl("fn compute(i: u32) -> f32 { return input0(i) * input1(i) + f32(i / shapes[2][1]); }")
}

#[test]
fn a_custom_derivative_replaces_that_of_the_ops() {
    let (x, other) = (vector(&[0.4f32, 1.7]).with_grad(), vector(&[1f32, 1.0]).with_grad());
    let y = (x.round() * &other).with_derivative(&[&x], |gradient, _, _| vec![gradient.clone()]);
    (&y * 3.0).sum().backward();
    assert_eq!((y.to_vec(), x.grad().unwrap().to_vec()), (vec![0.0, 2.0], vec![3.0, 3.0]));
    assert!(other.grad().is_none());
}

#[test]
fn a_custom_derivative_is_differentiated_again_through_its_inputs_and_output() {
    let f = |x: &[Tensor]| {
        let rule = |g: &Tensor, x: &[Tensor], y: &Tensor| vec![g * y * &x[1], g * y * &x[0]];
        no_grad(|| (&x[0] * &x[1]).exp()).with_derivative(&[&x[0], &x[1]], rule)
    };
    let inputs = [noise(&[3], 1), noise(&[3], 2)];
    check_gradients(&inputs, f);
    check_gradients(&inputs, |x| Tensor::cat(&grad(&f(x), &[&x[0], &x[1]]), 0));
}

#[test]
fn a_rule_that_gives_the_wrong_gradients_is_named_by_its_line() {
    let x = vector(&[1f32, 2.0]).with_grad();
    let failure = |rule: fn(&Tensor, &[Tensor], &Tensor) -> Vec<Tensor>| {
        let panic = std::panic::catch_unwind(|| x.with_derivative(&[&x], rule).sum().backward()).unwrap_err();
        *panic.downcast::<String>().unwrap()
    };
    assert!(failure(|_, _, _| Vec::new()).ends_with("gave 0 gradients for 1 inputs"));
    let message = failure(|g, _, _| vec![g.sum()]);
    assert!(message.contains("the rule at tests/suite/custom.rs:") && message.contains("gave [] on"), "{message}");
}

#[test]
fn a_custom_kernel_reads_views_and_pending_values_in_every_step() {
    let (kernel, [rows, columns]) = (multiply_add(), [263, 101]);
    let a = noise(&[columns, rows], 1).to_dtype(DType::F32).to(Device::best()).t();
    let row = Tensor::arange(0, rows, 1).to(Device::best()).unsqueeze(1);
    for step in 0..10 {
        let b = &a + step;
        assert_same(&(kernel.apply(&[&a, &b], [rows, columns]) * 2.0), &((&a * &b + &row) * 2.0), 1e-5);
    }
}

#[test]
fn a_custom_kernel_has_a_derivative_only_when_it_is_given_one() {
    let (a, b) = (tensor(&[1.0, 2.0], [2, 1]).with_grad(), tensor(&[5.0, 7.0], [2, 1]));
    let y = multiply_add().apply(&[&a, &b], [2, 1]);
    let refusal = std::panic::catch_unwind(|| y.sum().backward()).unwrap_err().downcast::<String>().unwrap();
    assert!(refusal.contains("has no derivative. Call `with_derivative`"), "{refusal}");
    y.with_derivative(&[&a, &b], |g, x, _| vec![g * &x[1], g * &x[0]]).sum().backward();
    assert_eq!((y.to_vec(), a.grad().unwrap().to_vec()), (vec![5.0, 15.0], vec![5.0, 7.0]));
}

#[test]
fn a_custom_kernel_refuses_another_dtype_and_a_device_that_it_has_no_source_for() {
    let (x, copy) =
        (vector(&[1i32]), CustomKernel::new("copy", |x: &[&[i32]], y: &mut [i32], _| y.copy_from_slice(x[0])));
    let message = panic_of(|| multiply_add().apply(&[&x, &x], [1, 1]));
    assert_eq!(message, "multiply_add: input 0 is i32, but the kernel takes f32. Cast it with `to_dtype`");
    assert_eq!(copy.apply(&[&x.to(Device::Cpu)], [1]).to_data::<i32>(), [1]);
    if x.device() != Device::Cpu {
        assert!(panic_of(|| copy.apply(&[&x], [1])).contains("the inputs to the CPU"));
    }
}
