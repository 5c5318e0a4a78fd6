//! A mistake names the op, the cause and the caller's line, and spoils nothing.

use crate::support::*;
use oxyfuse::prelude::*;

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape).to(Device::best())
}

#[test]
fn shapes_that_do_not_broadcast() {
    let (a, b) = (ones(&[2, 3]), ones(&[4]));
    let message = panic_of(|| &a + &b);
    assert_eq!(
        message,
        "add: [2, 3] and [4] do not broadcast: aligned from the right, the sizes 3 and 4 differ and neither is 1"
    );
    assert!(panic_of(|| a.maximum(&b)).starts_with("maximum: [2, 3] and [4]"));
    assert!(panic_of(|| mse_loss(&a, &b)).starts_with("mse_loss: [2, 3] and [4]"));
}

#[test]
fn a_matmul_of_the_wrong_sizes_suggests_the_mend() {
    let (x, weight) = (ones(&[32, 784]), ones(&[512, 784]));
    let message = panic_of(|| x.matmul(&weight));
    assert_eq!(
        message,
        "matmul: [32, 784] × [512, 784]: the inner sizes 784 and 512 differ. Did you mean `.t()` on the right?"
    );
}

#[test]
fn a_layer_blames_the_line_that_called_the_model() {
    let (model, x) = (Sequential::new().add(Relu).add(Linear::new(4, 2)), Tensor::ones([3]));
    assert_eq!(
        panic_of(|| model.forward(&x)),
        "linear: the input is [3], but the weight [2, 4] takes a last dimension of 4"
    );
}

#[test]
fn wrong_dtypes() {
    let (x, integers) = (ones(&[2, 2]), vector(&[0i64, 1]));
    assert!(panic_of(|| x.matmul(&integers)).starts_with("matmul: one operand is f32 and another i64"));
    assert!(panic_of(|| integers.mean()).starts_with("mean: needs a float tensor, not i64"));
    assert!(panic_of(|| x.index_select(0, &x.slice(0))).contains("must be an integer tensor, not f32"));
    assert!(panic_of(|| x.if_else(1, 0)).contains("the condition is f32, not bool"));
}

#[test]
fn wrong_devices() {
    let x = Tensor::ones([2]);
    assert!(panic_of(|| x.to(Device::Cuda(99))).starts_with("cuda:99 is unavailable"));
    let (device, y) = (Device::best(), ones(&[2]));
    if device != Device::Cpu {
        let message = panic_of(|| &x * &y);
        assert_eq!(message, format!("mul: one operand is on cpu and another on {device}. Move one with `.to(device)`"));
    }
}

#[test]
fn an_unusable_device_in_the_environment_is_not_passed_over() {
    alone(&[("OXYFUSE_DEVICE", "cuda:99")], || {
        let message = panic_of(|| Device::best().to_string());
        assert!(message.starts_with("OXYFUSE_DEVICE: cuda:99 is unavailable"));
    });
}

#[test]
fn wrong_views() {
    let x = ones(&[2, 3]);
    assert_eq!(panic_of(|| x.reshape((4, -1))), "reshape: the 6 elements of [2, 3] do not fill [4, -1]");
    assert_eq!(panic_of(|| x.sum_dim(2)), "sum_dim: dimension 2 is out of range for [2, 3]: use -2..=1");
    assert_eq!(panic_of(|| x.slice((0, 3))), "slice: position 3 is outside dimension 1 of [2, 3]");
    assert!(panic_of(|| x.narrow(1, 2, 2)).starts_with("narrow: "));
    assert!(panic_of(|| Tensor::cat(&[&x, &x.t()], 0)).starts_with("cat: [2, 3] and [3, 2]"));
    assert!(panic_of(|| Tensor::from_vec(vec![1.0], [2])).starts_with("from_vec: [2] has 2 elements"));
    assert!(panic_of(|| Tensor::zeros([usize::MAX, 2])).contains("more than 2^48 elements"));
    assert!(panic_of(|| x.item()).starts_with("item: [2, 3] is not one element"));
}

#[test]
fn a_backward_that_would_drop_a_gradient() {
    let (x, untracked) = (ones(&[]).with_grad(), ones(&[]));
    assert!(panic_of(|| untracked.backward()).contains("depends on nothing that is tracked"));
    let y = x.exp();
    y.backward();
    assert!(panic_of(|| y.backward()).contains("an earlier `backward` has freed what exp at tests/suite/mistakes.rs"));
}

#[test]
fn a_bad_label_from_the_host_panics_at_once() {
    let (logits, targets) = (ones(&[2, 3]), vector(&[0i64, 3]));
    assert_eq!(panic_of(|| cross_entropy(&logits, &targets)), "cross_entropy: target 3 is out of range for 3 classes");
    assert_eq!(
        panic_of(|| embedding(&targets, &logits)),
        "embedding: index 3 is out of range for a dimension of size 2"
    );
}

#[test]
fn a_bad_index_from_the_device_is_an_error_at_the_next_read() {
    alone(&[("OXYFUSE_EAGER", "0")], || {
        let (table, index) = (ones(&[4, 8]), vector(&[1i64, 2]) * 1_000_000);
        let (rows, line) = (embedding(&index.slice(..1), &table), line!());
        let message = rows.try_to_data::<f32>().unwrap_err().to_string();
        assert!(message.starts_with(&format!("embedding at tests/suite/mistakes.rs:{line}:")), "{message}");
        assert!(message.ends_with("index 1000000 is out of range for a dimension of size 4"));
        assert_eq!(table.sum().item(), 32.0);
    });
}
