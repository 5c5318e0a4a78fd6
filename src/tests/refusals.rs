//! What happens when a library turns a call down.

use super::*;
use crate::{backend::cpu::hooks::REFUSES, ir::op::Routine};

#[test]
fn only_the_refused_call_is_decomposed_and_explain_says_so() {
    let (image, weights) = (Tensor::randn([1, 4, 9, 9]), [3, 2].map(|side| Tensor::randn([4, 4, side, side])));
    realize(&[&image, &weights[0], &weights[1]]);
    let convolve = |x: &Tensor, weight| conv2d(x, weight, None, ConvOptions::new());
    let network = || convolve(&convolve(&image, &weights[0]), &weights[1]);
    let expected = convolve(&image, &weights[0]);
    realize(&[&expected]);
    let expected = convolve(&expected, &weights[1]);
    realize(&[&expected]);

    REFUSES.set(|call| matches!(call.routine, Routine::Convolution(..)) && call.inputs[1].shape[2] == 2);
    let (refused, result) = (Device::Cpu.stats().calls_refused, network());
    realize(&[&result]);
    assert!((result - expected).abs().max().item() < 1e-4);
    assert_eq!(Device::Cpu.stats().calls_refused, refused + 1);

    let again = network();
    let text = explain(&[&again]).to_string();
    assert_eq!((text.matches(". convolution").count(), text.matches(". matmul").count()), (1, 1), "{text}");
    assert!(text.contains("[1, 4, 7, 7], [4, 4, 2, 2] was refused: the test says so"), "{text}");
}

#[test]
fn a_refused_call_with_no_decomposition_is_an_error_in_the_librarys_words() {
    REFUSES.set(|call| matches!(call.routine, Routine::Matmul { .. }));
    let product = linear(&input(&[5, 23]), &input(&[7, 23]), Some(&input(&[7])));
    let message = product.try_to_data::<f32>().unwrap_err().to_string();
    assert!(message.contains("matmul f32[5, 23] × [23, 7] was refused: the test says so"), "{message}");
}
