//! What replay must not change. Each loop has matmuls enough to be captured.

use crate::{
    ir::plan::Allocation,
    prelude::*,
    runtime::{Mode, with_mode},
};

/// `16 · x`, in four matmuls.
fn times_sixteen(x: &Tensor) -> Tensor {
    let two = Tensor::from_vec(vec![2.0, 0.0, 0.0, 2.0], [2, 2]).to(x.device());
    (0..4).fold(x.expand((2, 2)), |x, _| x.matmul(&two)).mean_dim(0)
}

fn pair(a: f32, b: f32) -> Tensor {
    Tensor::from_vec(vec![a, b], [2]).to(Device::best())
}

#[test]
fn gradients_that_share_a_block_with_activations_are_right_and_can_be_held() {
    let weights: Vec<Tensor> = (0..20).map(|_| (super::input(&[1 << 20]) + 0.9).with_grad()).collect();
    realize(&weights.iter().collect::<Vec<_>>());
    let record = |step: i32| {
        let x = Tensor::full([2, 1 << 20], 0.1 * f64::from(step));
        let y = weights.iter().fold(x, |x, weight| (x * weight).tanh().flip(1));
        let gradients = grad(&y, &weights.iter().collect::<Vec<_>>());
        let gradients: Vec<Tensor> = gradients.iter().map(Tensor::detach).collect();
        (gradients.iter().map(Tensor::max).reduce(|a, b| a + b).unwrap(), gradients)
    };
    let run = |step: i32| {
        let (total, gradients) = record(step);
        (total.item(), gradients[7].clone())
    };
    let (total, _gradients) = record(0);
    let plan = &explain(&[&total]).plans[0].1;
    assert!(plan.outputs.iter().any(|output| output.slab_offset.is_some()));
    assert!(plan.allocations.iter().any(|site| matches!(site, Allocation::Borrowed { .. })));

    let results: Vec<(f64, Tensor)> = (1..=4).map(run).collect();
    for step in [1, 3] {
        let (expected, (total, gradient)) = (with_mode(Mode::Eager, || run(step)), &results[step as usize - 1]);
        assert!((total - expected.0).abs() < 1e-5 && (gradient - expected.1).abs().max().item() < 1e-6);
    }
}

#[test]
fn replay_leaves_held_tensors_alone() {
    let replays = Device::best().stats().graph_replays;
    let results = (0..12u8).map(|step| times_sixteen(&pair(step.into(), 1.0)).sum()).inspect(|sum| realize(&[sum]));
    let results: Vec<Tensor> = results.collect();
    assert!(Device::best().stats().graph_replays >= replays + 10);
    assert_eq!(
        results.iter().map(Tensor::item).collect::<Vec<_>>(),
        (1..=12).map(|step| 16.0 * f64::from(step)).collect::<Vec<_>>()
    );
}

#[test]
fn a_replayed_plan_takes_new_scalars() {
    let x = pair(1.0, 2.0);
    for step in 0..12u8 {
        assert_eq!((times_sixteen(&x) * f32::from(step)).to_vec(), [16.0 * f32::from(step), 32.0 * f32::from(step)]);
    }
}

#[test]
fn a_replayed_plan_follows_a_moving_slice() {
    let data = Tensor::arange(0.0, 24.0, 1.0).to(Device::best());
    for start in 0..22u8 {
        let expected = [16.0 * f32::from(start), 16.0 * f32::from(start + 1)];
        assert_eq!(times_sixteen(&data.narrow(0, start.into(), 2)).to_vec(), expected);
    }
}

#[test]
fn a_plans_output_can_be_its_next_input() {
    let mut history = vec![pair(1.0, 2.0)];
    for step in 0..12 {
        let next = times_sixteen(&history[history.len() - 1]).flip(0) / 8.0;
        if step % 5 != 4 {
            history.pop();
        }
        realize(&[&next]);
        history.push(next);
    }
    let history: Vec<Vec<f32>> = history.iter().map(Tensor::to_vec).collect();
    assert_eq!(history, [[16.0, 32.0], [1024.0, 512.0], [4096.0, 8192.0]]);
}

#[test]
fn two_models_of_one_shape_take_turns_without_mixing() {
    let weights = [1.0, 3.0].map(|start| Param::new(pair(start, -start)));
    let mut optimizers = weights.clone().map(|weight| Sgd::new(vec![weight], 1.0 / 64.0));
    for _ in 0..12 {
        for (weight, optimizer) in weights.iter().zip(&mut optimizers) {
            optimizer.zero_grad();
            times_sixteen(&weight.tensor()).sum().backward();
            optimizer.step();
        }
    }
    assert_eq!(weights.map(|weight| weight.tensor().to_vec()), [[-2.0, -4.0], [0.0, -6.0]]);
}

#[test]
fn a_large_capture_does_not_hold_its_memory_beside_a_larger_plans() {
    if !super::interpreted::is_alone() {
        return;
    }
    let (device, weight) = (Device::Cpu, super::input(&[2, 2]));
    let run = |rows: usize| {
        let wide =
            super::input(&[rows, 2]).matmul(&weight.repeat([1, 1 << 13])).flip(0).matmul(&weight.repeat([1 << 13, 1]));
        assert_eq!(wide.matmul(&weight).sum().item(), 0.0);
        device.stats()
    };
    let [rows, more] = [2100, 2200];
    let replays = [(); 3].map(|()| run(rows).graph_replays);
    assert!(replays[2] > replays[0]);
    assert!(run(more).peak_bytes < ((2 * more) << 16) * 9 / 8);

    // Nor is it captured again while it is rare.
    for _ in 0..8 {
        (0..20).for_each(|_| realize(&[&(&weight + 1.0)]));
        assert_eq!(run(rows).graph_replays, replays[2]);
    }
}
