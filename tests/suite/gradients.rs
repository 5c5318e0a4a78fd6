//! First and second derivatives against finite differences, and the rules of the tape.

use crate::support::*;
use oxyfuse::prelude::*;

/// Checks the derivatives of `f`, and those of a function of its gradients.
#[track_caller]
fn check(shapes: &[&[usize]], f: impl Fn(&[Tensor]) -> Tensor) {
    let inputs: Vec<Tensor> = shapes.iter().zip(1..).map(|(shape, seed)| noise(shape, seed)).collect();
    check_gradients(&inputs, &f);
    check_gradients(&inputs, |x| {
        let slopes = grad(&f(x).sin(), &x.iter().collect::<Vec<_>>());
        Tensor::cat(&slopes.iter().map(|slope| slope.reshape(-1)).collect::<Vec<_>>(), 0)
    });
}

fn indices(data: &[i64], shape: &[usize], like: &Tensor) -> Tensor {
    Tensor::from_data(data.to_vec(), shape).to(like.device())
}

#[test]
fn unary_ops() {
    let anywhere: [fn(&Tensor) -> Tensor; 12] = [
        Tensor::exp,
        Tensor::sin,
        Tensor::cos,
        Tensor::tanh,
        Tensor::sigmoid,
        Tensor::erf,
        Tensor::abs,
        Tensor::relu,
        Tensor::gelu,
        Tensor::gelu_tanh,
        Tensor::silu,
        Tensor::square,
    ];
    let positive: [fn(&Tensor) -> Tensor; 4] = [Tensor::log, Tensor::sqrt, Tensor::rsqrt, Tensor::reciprocal];
    check(&[&[5]], |x| Tensor::stack(&anywhere.map(|op| op(&x[0])), 0));
    check(&[&[5]], |x| Tensor::stack(&positive.map(|op| op(&(&x[0] + 1.5))), 0));
}

#[test]
fn binary_ops_that_broadcast() {
    check(&[&[2, 1, 3], &[4, 1]], |x| (&x[0] + &x[1]) * &x[0] - &x[1] / (&x[0] + 2.0));
    check(&[&[3], &[2, 3]], |x| (&x[0] + 2.0).pow(&x[1]) + x[1].pow(3) + (&x[1] + 2.0).pow(1.7));
    check(&[&[6], &[6]], |x| x[0].maximum(&x[1]) * x[0].minimum(0.1) + x[1].clamp(-0.4, &x[0] + 0.8));
    check(&[&[6], &[]], |x| x[0].gt(0).if_else(&x[0] * &x[1], &x[1]) + x[0].remainder(&x[1] * 0.1 + 0.4));
}

#[test]
fn views() {
    check(&[&[2, 3, 4]], |x| x[0].permute((2, 0, 1)).reshape((4, 6)).flip(1).slice((1.., ..4)).t());
    check(&[&[3, 1]], |x| x[0].expand((2, 3, 4)) * x[0].slice(1));
    check(&[&[2, 7]], |x| x[0].chunk(3, 1).iter().fold(x[0].narrow(1, 2, 1), |product, part| product * part.sum()));
    check(&[&[2, 3], &[2, 1]], |x| Tensor::cat(&[&x[0], &x[1], &x[0], &x[1], &x[1], &x[0]], 1));
    check(&[&[3, 4], &[2]], |x| x[0].slice_assign((1.., 1..3), &x[1]) * &x[0]);
}

#[test]
fn reductions() {
    check(&[&[3, 4, 2]], |x| x[0].sum_dim((0, 2)) * x[0].mean() + x[0].max_dim(0).min_dim(1));
    check(&[&[3, 4]], |x| x[0].prod_dim(0) + x[0].logsumexp_keepdim(1));
    check(&[&[3, 4]], |x| x[0].softmax(0) + x[0].log_softmax(1));
}

#[test]
fn indexing() {
    check(&[&[4, 3]], |x| embedding(&indices(&[2, 0, 2, 2], &[2, 2], &x[0]), &x[0]));
    check(&[&[3, 4]], |x| x[0].gather(1, &indices(&[3, 3, 0, 1], &[2, 2], &x[0])));
}

#[test]
fn matmuls() {
    check(&[&[2, 1, 3, 4], &[2, 4, 2]], |x| x[0].matmul(&x[1]));
    check(&[&[4], &[3, 4]], |x| x[0].matmul(&x[1].t()).matmul(&x[1]).matmul(&x[0]));
    check(&[&[2, 3, 4], &[5, 4], &[5]], |x| linear(&x[0], &x[1], Some(&x[2])));
}

#[test]
fn layer_norm_and_losses() {
    check(&[&[3, 5], &[5], &[5]], |x| layer_norm(&x[0], [5], Some(&x[1]), Some(&x[2]), 1e-5));
    check(&[&[4, 3]], |x| cross_entropy(&x[0], &indices(&[2, -100, 0, 1], &[4], &x[0])));
    check(&[&[4], &[4]], |x| mse_loss(&x[0], &x[1]));
}

#[test]
fn attention() {
    let attend = |x: &[Tensor], options| scaled_dot_product_attention(&x[0], &x[1], &x[2], options);
    check(&[&[1, 2, 3, 2], &[1, 2, 3, 2], &[1, 2, 3, 2]], |x| attend(x, AttentionOptions::new().causal(true)));
    check(&[&[2, 2], &[4, 2], &[4, 3]], |x| attend(x, AttentionOptions::new().causal_offset(1)));
    check(&[&[2, 2], &[3, 2], &[3, 2], &[2, 3]], |x| attend(x, AttentionOptions::new().mask(&x[3])));
    check(&[&[3, 2]], |x| scaled_dot_product_attention(&x[0], &x[0], &x[0], AttentionOptions::new()));
}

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
    x.to(Device::best()).to_dtype(DType::F64).square().sum().backward();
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
