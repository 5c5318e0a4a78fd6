//! A whole model against PyTorch, from the file that `scripts/gpt_reference.py` writes.

use crate::support::*;
use oxyfuse::{
    models::{Gpt2, Gpt2Config},
    prelude::*,
};

fn setup() -> (Gpt2, StateDict, Tensor, Tensor) {
    let (reference, device) = (load_tensors("tests/fixtures/gpt.safetensors").unwrap(), Device::best());
    let model = Gpt2::new(Gpt2Config::new().layers(2).heads(2).width(16).context(12).vocab(23)).to(device);
    let weights =
        reference.iter().filter_map(|(name, value)| Some((name.strip_prefix("weight.")?.to_owned(), value.clone())));
    model.load_state_dict(&weights.collect()).unwrap();
    let (ids, targets) = (reference["ids"].to(device), reference["targets"].to(device));
    (model, reference, ids, targets)
}

fn check_first_step(precision: DType, logits_tolerance: f64, gradient_tolerance: f64) {
    let (model, reference, ids, targets) = setup();
    let logits = autocast(precision, || model.forward(&ids));
    autocast(precision, || cross_entropy(&logits.flatten(0, 1), &targets)).backward();
    assert_eq!(logits.dtype(), precision);
    assert_same(&logits, &reference["logits"], logits_tolerance);
    assert_eq!(model.parameters().len(), reference.keys().filter(|name| name.starts_with("grad.")).count());
    for (name, parameter) in model.named_parameters() {
        assert_same(&parameter.grad().unwrap(), &reference[&format!("grad.{name}")], gradient_tolerance);
    }
}

fn check_ten_steps(precision: DType, reads_first: bool, tolerance: f64) {
    let (model, reference, ids, targets) = setup();
    let vectors = model.parameters().into_iter().filter(|parameter| parameter.tensor().ndim() == 1).collect();
    let optimizer = AdamW::new(model.parameters(), 1e-2).betas(0.9, 0.99).weight_decay(0.1);
    let mut optimizer = optimizer.group(ParamGroup::new(vectors).weight_decay(0.0));
    let (mut losses, mut norms) = (Vec::new(), Vec::new());
    for _ in 0..10 {
        let loss = autocast(precision, || cross_entropy(&model.forward(&ids).flatten(0, 1), &targets));
        assert!(!reads_first || loss.item() > 0.0);
        optimizer.zero_grad();
        loss.backward();
        norms.push(clip_grad_norm(&model.parameters(), 1.0));
        optimizer.step();
        losses.push(loss);
    }
    assert_same(&Tensor::stack(&losses, 0), &reference["losses"], tolerance);
    assert_same(&Tensor::stack(&norms, 0), &reference["norms"], 10.0 * tolerance);
}

#[test]
fn logits_and_gradients_are_pytorchs() {
    check_first_step(DType::F32, 1e-5, 1e-6);
}

#[test]
fn ten_losses_are_pytorchs() {
    check_ten_steps(DType::F32, false, 1e-5);
}

#[test]
fn ten_losses_are_pytorchs_when_each_is_read_before_its_backward() {
    check_ten_steps(DType::F32, true, 1e-5);
}

#[test]
fn ten_losses_are_pytorchs_in_eager_mode() {
    alone(&[("OXYFUSE_EAGER", "1")], || {
        check_ten_steps(DType::F32, false, 1e-5);
        assert_eq!(Device::best().stats().graph_replays, 0);
    });
}

#[test]
fn half_precision_stays_near_pytorchs_f64() {
    check_first_step(DType::BF16, 4e-2, 4e-3);
    check_first_step(DType::F16, 5e-3, 5e-4);
    check_ten_steps(DType::BF16, false, 1e-2);
}
