//! What a loop costs: plans, compiles, launches and memory. Each test has the device's totals to itself.

use crate::support::*;
use oxyfuse::prelude::*;

fn model() -> Sequential {
    Sequential::new()
        .add(Linear::new(64, 256))
        .add(Gelu)
        .add(Dropout::new(0.1))
        .add(Linear::new(256, 4))
        .to(Device::best())
}

fn loss_on(model: &Sequential, batch: usize) -> Tensor {
    let (x, y) = (Tensor::randn([batch, 64]), Tensor::from_data(vec![1i64; batch], [batch]));
    cross_entropy(&model.forward(&x.to(Device::best())), &y.to(Device::best()))
}

/// The device's totals after ten calls, and after a hundred more.
fn steady(mut step: impl FnMut(usize)) -> (Stats, Stats) {
    (0..10).for_each(&mut step);
    let before = Device::best().stats();
    (10..110).for_each(&mut step);
    (before, Device::best().stats())
}

#[test]
fn a_steady_step_is_one_graph_launch_with_no_plan_compile_or_allocation() {
    alone(FUSED, || {
        let (model, mut total) = (model(), Tensor::scalar(0.0).to(Device::best()));
        let mut optimizer = AdamW::new(model.parameters(), 1e-3);
        let (before, after) = steady(|step| {
            let loss = loss_on(&model, 32);
            optimizer.zero_grad();
            loss.backward();
            let _ = clip_grad_norm(&model.parameters(), 1.0);
            optimizer.set_lr(1e-2 / (1.0 + step as f64));
            total += &loss;
            optimizer.step();
        });
        let fixed = |stats: Stats| (stats.plans_built, stats.kernels_compiled, stats.allocations, stats.bytes_in_use);
        assert_eq!(fixed(after), fixed(before));
        assert_eq!(after.graph_replays - before.graph_replays, if Device::best() == Device::Cpu { 0 } else { 100 });
        assert!(total.item() < 110.0);
    });
}

#[test]
fn the_loss_of_a_large_step_is_the_same_whenever_it_is_read() {
    let scale = Param::new(tensor(&[1.0], [1]));
    // wgpu sends no loss ahead, and its adapter may be a slow software one.
    let rows = if matches!(Device::best(), Device::Wgpu(_)) { 1 << 12 } else { 1 << 18 };
    let (x, weight) = (Tensor::ones([rows, 16]).to(Device::best()), Param::new(Tensor::eye(16).to(Device::best())));
    let mut held = Vec::new();
    for step in 1..=8 {
        scale.set(tensor(&[step as f32], [1]));
        let loss = (0..4).fold(&x * scale.tensor(), |x, _| x.matmul(&weight.tensor())).square().mean();
        loss.backward();
        let mut optimizer = Sgd::new(vec![weight.clone(), scale.clone()], 0.0);
        optimizer.step();
        optimizer.zero_grad();
        assert!(step % 3 == 0 || loss.item() == f64::from(step * step));
        held.push(loss);
    }
    assert_eq!(held.iter().map(Tensor::item).collect::<Vec<_>>(), [1.0, 4.0, 9.0, 16.0, 25.0, 36.0, 49.0, 64.0]);
}

#[test]
fn accumulating_gradients_builds_no_new_plans() {
    alone(FUSED, || {
        let model = model();
        let mut optimizer = Sgd::new(model.parameters(), 1e-2);
        let (before, after) = steady(|_| {
            (0..3).for_each(|_| loss_on(&model, 32).backward());
            optimizer.step();
            optimizer.zero_grad();
        });
        assert_eq!((after.plans_built, after.peak_bytes), (before.plans_built, before.peak_bytes));
    });
}

#[test]
fn a_moving_slice_builds_no_new_plans() {
    alone(FUSED, || {
        let data = Tensor::arange(0.0, 800.0, 1.0).reshape((200, 4)).to(Device::best());
        let (before, after) = steady(|row| assert_eq!(data.narrow(0, row, 1).sum().item(), 16.0 * row as f64 + 6.0));
        assert_eq!(after.plans_built, before.plans_built);
    });
}

#[test]
fn a_loop_that_never_reads_runs_in_bounded_memory() {
    alone(FUSED, || {
        let mut total = Tensor::scalar(0.0).to(Device::best());
        for _ in 0..400 {
            total += vector(&vec![0.5f32; 1 << 20]).mean();
        }
        assert_eq!(total.item(), 200.0);
        assert!(Device::best().stats().peak_bytes < 400 << 20);
    });
}

#[test]
fn a_step_without_memory_has_not_happened() {
    alone(FUSED, || {
        let (model, device) = (model(), Device::best());
        let mut optimizer = AdamW::new(model.parameters(), 1e-3);
        let step = |optimizer: &mut AdamW, batch: usize| {
            optimizer.zero_grad();
            loss_on(&model, batch).backward();
            optimizer.try_step()
        };
        let state = |optimizer: &AdamW| {
            model.state_dict().values().chain(optimizer.state_dict().values()).map(Tensor::to_vec).collect::<Vec<_>>()
        };
        (0..4).for_each(|_| step(&mut optimizer, 8).unwrap());
        let before = state(&optimizer);
        device.set_memory_limit(Some(device.stats().bytes_in_use + (80 << 20)));
        let error = step(&mut optimizer, 100_000).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested > 80 << 20), "{error}");
        assert!(error.to_string().contains("at tests/suite/laziness.rs"), "{error}");
        assert_eq!(state(&optimizer), before);
        step(&mut optimizer, 8).unwrap();
        assert_ne!(state(&optimizer), before);
    });
}

#[test]
fn explain_shows_the_ops_their_lines_and_their_bytes() {
    alone(FUSED, || {
        let x = tensor(&[1.0; 2000], [20, 100]);
        let (y, line) = (x.exp().softmax(-1), line!());
        let launches = Device::best().stats().launches;
        let plan = explain(&[&y]);
        assert_eq!((plan.launches(), plan.bytes_moved(), Device::best().stats().launches), (1, 16_000, launches));
        let source = format!("tests/suite/laziness.rs:{line}: ");
        assert!(
            plan.to_string().contains("1. rows [20, 100]: 16.0 kB") && plan.to_string().contains(&source),
            "{plan}"
        );
        assert!(plan.graph().contains("= exp %0  f32[20, 100]"), "{}", plan.graph());
        assert_eq!(
            (plan.dot().matches("[label=").count(), plan.graph_dot().matches("[label=").count()),
            (1, plan.graph().lines().count())
        );
    });
}

#[test]
fn profile_times_each_kernel() {
    alone(FUSED, || {
        let x = tensor(&[1.0; 4096], [64, 64]);
        let table = profile(|| (0..3).map(|_| x.matmul(&x).tanh().sum().item()).sum::<f64>());
        assert!(!table.device_time().is_zero());
        let row =
            table.to_string().lines().find(|row| row.contains("matmul f32[64, 64] × [64, 64]")).unwrap().to_owned();
        assert_eq!(row.split_whitespace().nth(2), Some("3"), "{table}");
    });
}

#[test]
fn a_rayon_pool_that_builds_and_reads_tensors_does_not_deadlock() {
    use rayon::prelude::*;
    let x = Tensor::ones([512, 512]).to(Device::best());
    let sums: Vec<f64> = (0..16).into_par_iter().map(|k| (x.matmul(&x) + k).mean().item()).collect();
    assert_eq!(sums, (512..528).map(f64::from).collect::<Vec<_>>());
}
