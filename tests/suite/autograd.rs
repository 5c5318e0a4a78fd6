//! Checkpoints, and finding the op that makes a NaN.

use crate::support::*;
use oxyfuse::{
    models::{Gpt2, Gpt2Config},
    prelude::*,
};

/// The gradients of a GPT from one seed, as one vector.
fn gpt_gradients(config: Gpt2Config, [batch, time]: [usize; 2]) -> Vec<f64> {
    manual_seed(1);
    let model = Gpt2::new(config.vocab(23).context(time)).to(Device::best());
    let ids = Tensor::randint(0, 23, [batch, time]).to(Device::best());
    cross_entropy(&model.forward(&ids).flatten(0, 1), &ids.flatten(0, 1)).backward();
    let gradients: Vec<Tensor> = model.parameters().iter().map(|parameter| parameter.grad().unwrap()).collect();
    realize(&gradients.iter().collect::<Vec<_>>());
    gradients.iter().flat_map(|gradient| gradient.to(Device::Cpu).to_data::<f64>()).collect()
}

#[test]
fn checkpoints_cut_a_gpts_peak_memory_by_a_third_and_keep_its_gradients() {
    alone(&[("OXYFUSE_EAGER", "0")], || {
        let (config, peak) =
            (Gpt2Config::new().layers(8).heads(2).width(32).dropout(0.1), || Device::best().stats().peak_bytes);
        // The libraries take their workspaces at the first matmul.
        drop(tensor(&[1.0; 4096], [64, 64]).matmul(&tensor(&[1.0; 4096], [64, 64])).to_vec());
        let before = Device::best().stats().bytes_in_use;
        let (redone, lower) = (gpt_gradients(config.checkpoint(true), [32, 128]), peak() - before);
        let (kept, higher) = (gpt_gradients(config, [32, 128]), peak() - before);
        // Either run's memory may outlast it, so the second is credited with all that the first took.
        assert!(3 * lower <= 2 * (higher - lower), "{lower} bytes with checkpoints, and {higher} without");
        assert_close(&Tensor::from_data(redone, [kept.len()]), &kept, 1e-6);
    });
}

#[test]
fn a_checkpoint_repeats_its_dropout_mask_in_every_step() {
    let identity = Tensor::eye(64).to(Device::best());
    let mut masks = Vec::new();
    for _ in 0..10 {
        let x = tensor(&[1.0; 4096], [64, 64]).with_grad();
        let y = checkpoint(|| dropout(&x.matmul(&identity), 0.5, true).matmul(&identity));
        y.sum().backward();
        realize(&[&y, &x.grad().unwrap()]);
        assert_eq!(x.grad().unwrap().to_vec(), y.to_vec());
        assert!(!masks.contains(&y.to_vec()));
        masks.push(y.to_vec());
    }
}

#[test]
fn a_checkpoint_updates_running_statistics_once() {
    let (norm, x) = (BatchNorm2d::new(1).to(Device::best()), tensor(&[2.0, 4.0, 9.0], [3, 1, 1, 1]));
    checkpoint(|| norm.forward(&x).exp()).sum().backward();
    realize(&[&norm.weight.grad().unwrap()]);
    assert_close(&norm.running_mean.tensor(), &[0.5], 1e-6);
    assert_eq!(norm.state_dict()["num_batches_tracked"].item(), 1.0);
}

#[test]
fn checkpoints_nest_and_have_second_derivatives() {
    let f = |x: &[Tensor]| checkpoint(|| checkpoint(|| x[0].matmul(&x[1]).tanh()).matmul(&x[1]).sin() * &x[0]);
    let inputs = [noise(&[2, 3], 1), noise(&[3, 3], 2)];
    check_gradients(&inputs, f);
    check_gradients(&inputs, |x| grad(&f(x), &[&x[0]]).remove(0));
}

#[test]
fn an_anomaly_names_the_op_and_line_that_first_made_a_nan() {
    let x = vector(&[1f32, -1.0]);
    let (body, line) = (|| (x.exp() - 1.0).log().sin().sum(), line!());
    let message = *std::panic::catch_unwind(|| detect_anomaly(body)).unwrap_err().downcast::<String>().unwrap();
    assert!(message.starts_with(&format!("detect_anomaly: log at tests/suite/autograd.rs:{line}:")), "{message}");
    assert!(message.ends_with("made a NaN"));
    assert!(body().item().is_nan(), "it is off again after the panic");
}

#[test]
fn an_anomaly_in_a_gradient_names_the_forward_op() {
    let x = vector(&[0f32, 4.0]).with_grad();
    let (y, line) = ((x.sqrt() * 0.0).sum(), line!());
    let message = panic_of(|| detect_anomaly(|| y.backward()));
    assert!(
        message.starts_with(&format!("detect_anomaly: sqrt.backward at tests/suite/autograd.rs:{line}:")),
        "{message}"
    );
}

#[test]
fn a_nan_that_an_op_masks_is_no_anomaly() {
    let x = vector(&[0f32, f32::NEG_INFINITY]).with_grad();
    detect_anomaly(|| x.logaddexp(&x).exp().sum().backward());
    assert_close(&x.grad().unwrap(), &[2.0, 0.0], 1e-6);
}
