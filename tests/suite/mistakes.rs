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
    alone(FUSED, || {
        let (table, index) = (ones(&[4, 8]), vector(&[1i64, 2]) * 1_000_000);
        let (rows, line) = (embedding(&index.slice(..1), &table), line!());
        let message = rows.try_to_data::<f32>().unwrap_err().to_string();
        assert!(message.starts_with(&format!("embedding at tests/suite/mistakes.rs:{line}:")), "{message}");
        assert!(message.ends_with("index 1000000 is out of range for a dimension of size 4"));
        assert_eq!(table.sum().item(), 32.0);
    });
}

/// The call panics at this line, with a message that starts so.
macro_rules! refuses {
    ($call:expr, $start:expr) => {
        let message = panic_of(|| $call);
        assert!(message.starts_with($start), "{message}");
    };
}

#[test]
fn a_composition_blames_its_own_name_and_the_callers_line_for_a_broadcast() {
    let (a, b) = (ones(&[2, 3]), ones(&[4]));
    refuses!(a.atan2(&b), "atan2: [2, 3] and [4] do not broadcast");
    refuses!(a.lerp(&a, &b), "lerp: [2, 3] and [4] do not broadcast");
    refuses!(a.div_floor(&b), "div_floor: [2, 3] and [4] do not broadcast");
    refuses!(a.logical_and(&b), "logical_and: [2, 3] and [4] do not broadcast");
    refuses!(a.masked_select(&b.gt(0)), "masked_select: [2, 3] and [4] do not broadcast");
    refuses!(cosine_similarity(&a, &b, 0, 1e-8), "cosine_similarity: [2, 3] and [4] do not broadcast");
    refuses!(HuberLoss::new().delta(2.0).forward(&a, &b), "huber_loss: [2, 3] and [4] do not broadcast");
    refuses!(binary_cross_entropy(&a, &b), "binary_cross_entropy: the input is [2, 3] but the target is [4]");
}

#[test]
fn products_of_the_wrong_sizes() {
    let (a, batch) = (ones(&[2, 3]), ones(&[4, 2, 2]));
    refuses!(batch.bmm(&a), "bmm: [4, 2, 2] × [2, 3]: both must be [batch, rows, columns]");
    refuses!(batch.matmul(&ones(&[3, 2, 2])), "matmul: [4, 2, 2] × [3, 2, 2]: the leading dimensions do not broadcast");
    refuses!(a.addmm(&a, &a), "addmm: [2, 3] × [2, 3]: these must be [m, k] and [k, n]");
    refuses!(a.addmm(&a, &a.t()), "addmm: [2, 3] does not broadcast to the product's [2, 2]");
    refuses!(a.outer(&a), "outer: [2, 3] and [2, 3] must both be vectors");
    refuses!(Tensor::einsum("ij,jk", &[&a, &a]), "einsum: `j` has size 2 in [2, 3], but 3 before that");
    refuses!(Tensor::einsum("ijk", &[&a]), "einsum: `ijk` does not name each dimension of [2, 3]");
    refuses!(Tensor::einsum("ij->k", &[&a]), "einsum: the output has `k`, which no operand has");
    refuses!(Tensor::einsum("ij,j", &[&a]), "einsum: `ij,j` names 2 operands, but there are 1");
    refuses!(Tensor::einsum("i.j", &[&a]), "einsum: `i.j` may have only the letters");
}

#[test]
fn dtypes_that_an_op_does_not_take() {
    let (x, whole) = (ones(&[2]), vector(&[0i64, 1]));
    refuses!(x.bitwise_and(&whole), "bitwise_and: the operands have the common dtype f32");
    refuses!(x.gt(0).bitwise_left_shift(x.gt(0)), "bitwise_left_shift: the operands have the common dtype bool");
    refuses!(whole.add_scaled(&whole, 0.5), "add_scaled: i64 cannot be scaled by 0.5");
    refuses!(whole.std(), "std: needs a float tensor, not i64");
    refuses!(whole.mish(), "mish: needs a float tensor, not i64");
    refuses!(x.scatter(0, &whole, &whole), "scatter: one operand is f32 and another i64");
    refuses!(one_hot(&x, 3), "one_hot: an index must be an integer tensor, not f32");
    refuses!(nll_loss(&ones(&[2, 3]), &x), "nll_loss: the targets must be integers, not f32");
}

#[test]
fn no_op_moves_an_operand_between_devices() {
    let (here, index, home) = (ones(&[2, 2]), vector(&[0i64, 1]), Tensor::ones([2, 2]));
    if here.device() == Device::Cpu {
        return;
    }
    refuses!(here.matmul(&home), "matmul: one operand is on");
    refuses!(here.logaddexp(&home), "logaddexp: one operand is on");
    refuses!(here.logical_or(&home), "logical_or: one operand is on");
    refuses!(here.index_add(0, &index, &home), "index_add: one operand is on");
    refuses!(home.index_select(0, &index), "index_select: one operand is on");
    refuses!(Tensor::einsum("ij,jk", &[&here, &home]), "einsum: one operand is on");
    refuses!(BatchNorm2d::new(1).forward(&here.reshape((1, 1, 2, 2))), "batch_norm: one operand is on");
    refuses!(Conv2d::new(1, 1, 1).forward(&here.reshape((1, 1, 2, 2))), "conv2d: one operand is on");
}

#[test]
fn shapes_that_an_op_does_not_take() {
    let (x, images, index) = (ones(&[2, 3]), ones(&[1, 2, 1, 1]), vector(&[0i64, 3]));
    refuses!(x.select(1, 3), "select: position 3 is outside dimension 1 of [2, 3]");
    refuses!(x.split_with_sizes([1, 1], 1), "split_with_sizes: the sizes [1, 1] do not add up to dimension 1");
    refuses!(x.repeat(2), "repeat: [2] needs a count for each dimension of [2, 3]");
    refuses!(x.diagonal(0, 1, -1), "diagonal: dimension 1 of [2, 3] is named twice");
    refuses!(x.glu(1), "glu: dimension 1 of [2, 3] is odd");
    refuses!(pad(&x, (3, 0), PadMode::Reflect), "pad: Reflect padding of 3 needs 4 elements");
    refuses!(pad(&x, (1, 1, 1), PadMode::Reflect), "pad: [1, 1, 1] must be a pair for each");
    refuses!(x.scatter(1, &index.reshape((2, 1)), 0.0), "scatter: index 3 is out of range for a dimension of size 3");
    refuses!(one_hot(&index, 3), "one_hot: index 3 is out of range");
    refuses!(group_norm(&x, 2, None, None, 1e-5), "group_norm: 2 groups do not divide the channels of [2, 3]");
    let (norm, conv) = (BatchNorm2d::new(2).to(x.device()), Conv2d::new(3, 1, 1).to(x.device()));
    refuses!(norm.forward(&images), "batch_norm: training needs more than one value for each channel");
    refuses!(norm.forward(&x), "batch_norm: the input is [2, 3], not [batch, channels, height, width]");
    refuses!(conv.forward(&images), "conv2d: the input [1, 2, 1, 1] has 2 channels, but the weight [1, 3, 1, 1]");
    refuses!(max_pool2d(&images, 2, MaxPoolOptions::new()), "max_pool2d: a kernel of [2, 2]");
}
