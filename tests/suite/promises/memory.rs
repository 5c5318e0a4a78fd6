//! Long loops hold no more memory than short ones. `SUITE_STEPS=100000` runs each for that many steps.

use super::*;

/// The process's resident bytes, where the system tells them.
pub(super) fn resident_bytes() -> usize {
    if !cfg!(target_os = "linux") {
        return 0;
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    size.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// After `settling` steps, some more (or `SUITE_STEPS`) need no more memory, plans or kernels. Gives all the steps.
fn assert_flat(settling: usize, mut step: impl FnMut(usize)) -> usize {
    // A sanitizer is slow and its own memory grows, so it gets the loop's kernels and nothing is measured.
    if std::env::var_os("SUITE_SANITIZER").is_some() {
        let steps = (settling / 10).max(400);
        (0..steps).for_each(step);
        return steps;
    }
    let device = Device::best();
    let end =
        settling + std::env::var("SUITE_STEPS").map_or(settling.min(SEVERAL_BUDGETS), |steps| steps.parse().unwrap());
    let [before, after] = [0..settling, settling..end].map(|steps| {
        let (mut in_use, mut resident) = (0, 0);
        for at in steps {
            step(at);
            in_use = in_use.max(device.stats().bytes_in_use);
            resident = resident.max(if at % 50 == 0 { resident_bytes() } else { 0 });
        }
        let stats = device.stats();
        ([in_use, stats.peak_bytes, stats.plans_built as usize, stats.kernels_compiled as usize], resident)
    });
    let report = format!("([bytes in use, peak, plans, kernels], resident bytes) went from {before:?} to {after:?}");
    println!("{report}");
    // The host's allocator and a GPU's driver keep pools of their own, which settle slowly.
    let slack = if device == Device::Cpu { 2 << 20 } else { 16 << 20 };
    assert!(after.0.iter().zip(before.0).all(|(&after, before)| after <= before), "{report}");
    assert!(after.1 <= before.1 + slack, "{report}");
    end
}

/// Trains, and shows each loss to `note` before its step.
fn assert_training_is_flat(mut note: impl FnMut(&Tensor)) -> usize {
    let model = classifier(16, 1).to(Device::best());
    let mut optimizer = adam(&model);
    // A software adapter takes ten times as long over a step.
    assert_flat(if matches!(Device::best(), Device::Wgpu(_)) { 200 } else { 1000 }, |step| {
        note(&backward(&model, &mut optimizer, batch(16, step, Device::best())));
        let _ = clip_grad_norm(&model.parameters(), 1.0);
        optimizer.set_lr(1e-2 / (1.0 + step as f64 / 1000.0));
        optimizer.step();
    })
}

/// Guessing would give ln 4.
fn assert_learnt(total: f64, steps: usize) {
    assert!(total > 0.0 && total / (steps as f64) < 1.0, "the losses of {steps} steps add up to {total}");
}

#[test]
fn training_that_reads_each_loss_is_flat() {
    alone(FUSED, || {
        let mut total = 0.0;
        let steps = assert_training_is_flat(|loss| total += loss.item());
        assert_learnt(total, steps);
    });
}

#[test]
fn training_with_a_running_loss_that_is_read_at_the_end_is_flat() {
    alone(FUSED, || {
        let mut total = Tensor::scalar(0.0).to(Device::best());
        let steps = assert_training_is_flat(|loss| total += loss.detach());
        assert_learnt(total.item(), steps);
    });
}

#[test]
fn training_with_running_losses_that_are_not_detached_is_flat() {
    alone(FUSED, || {
        let [mut total, mut average] = [(); 2].map(|()| Tensor::scalar(0.0).to(Device::best()));
        let steps = assert_training_is_flat(|loss| {
            total += loss * 16.0;
            average = &average * 0.99 + loss * 0.01;
        });
        assert_learnt(total.item() / 16.0, steps);
        assert_learnt(average.item(), 1);
    });
}

/// Work starts only when the budget of pending values is spent, so memory is a sawtooth, and must settle over several.
const SEVERAL_BUDGETS: usize = 6000;

#[test]
fn a_forward_loop_that_never_reads_is_flat() {
    alone(FUSED, || {
        let (model, device) = (classifier(16, 1).to(Device::best()), Device::best());
        // Batch norm is in training, so its statistics are a second chain that nothing reads.
        let loss =
            || no_grad(|| Some(batch(16, 0, device)).map(|(x, y)| cross_entropy(&model.forward(&x), &y)).unwrap());
        let (each, mut total) = (loss().item(), Tensor::scalar(0.0).to(device));
        // A GPU also captures each of these long plans, and again when their inputs have moved.
        let settling = if device == Device::Cpu { SEVERAL_BUDGETS } else { 3 * SEVERAL_BUDGETS };
        let steps = assert_flat(settling, |_| total += loss());
        // The sum is in `f32`, whose every addition may round the same way.
        assert_close(&(total / steps), &[each], steps as f64 * f64::from(f32::EPSILON));
        assert_eq!(model.state_dict()["2.num_batches_tracked"].to_data::<i64>(), [steps as i64 + 1]);
    });
}

#[test]
fn a_forward_loop_whose_results_are_dropped_is_flat() {
    alone(FUSED, || {
        let model = classifier(16, 1).to(Device::best());
        model.eval();
        assert_flat(SEVERAL_BUDGETS, |step| drop(model.forward(&batch(16, step, Device::best()).0)));
    });
}

fn assert_peak_is_within(mebibytes: usize) {
    let peak = Device::best().stats().peak_bytes >> 20;
    assert!(peak <= mebibytes, "the peak is {peak} MiB");
}

#[test]
fn rows_that_are_collected_unread_do_not_keep_every_batchs_output() {
    alone(FUSED, || {
        // Each output takes 4 MiB, and 4 KiB of it is kept.
        let (model, first) = (Linear::new(2, 1024).to(Device::best()), vector(&[0i64]));
        let input = |at: usize| Tensor::full([1024, 2], at as f64 / 100.0).to(Device::best());
        let first_row = |at: usize| {
            let output = no_grad(|| model.forward(&input(at)));
            if at.is_multiple_of(2) { output.slice(0) } else { output.index_select(0, &first).squeeze(0) }.tanh()
        };
        for is_held in [true, false] {
            let mut rows: Vec<Tensor> = (0..60).map(first_row).collect();
            let all = Tensor::stack(&rows, 0);
            rows.retain(|_| is_held);
            realize(&[&all]);
            assert_peak_is_within(100);
            [40, 41].into_iter().for_each(|at| assert_same(&all.slice(at), &first_row(at), 1e-6));
        }
    });
}

/// Each step makes 4 MiB of new weights, and `keep` makes 64 KiB of them.
fn assert_old_weights_are_not_kept(mebibytes: usize, keep: impl Fn(&Tensor) -> Tensor) {
    let weight = Param::new(Tensor::zeros([1024, 1024]).to(Device::best()));
    let (mut optimizer, mut kept) = (Sgd::new(vec![weight.clone()], 1.0), Vec::new());
    // From before the loop, and pending throughout.
    let _scale = Tensor::ones([1 << 13]).to(Device::best()).exp();
    for _ in 0..120 {
        kept.push(keep(&weight.tensor().detach()));
        weight.set_grad(Some(Tensor::full([1024, 1024], -1.0).to(Device::best())));
        optimizer.step();
    }
    assert_peak_is_within(mebibytes);
    [0, 50, 119].into_iter().for_each(|step| assert_close(&kept[step], &[step as f64; 16 << 10], 0.0));
}

#[test]
fn outputs_that_are_kept_unread_do_not_keep_each_steps_weights() {
    alone(FUSED, || assert_old_weights_are_not_kept(256 + 64 + 32, |weight| weight.reshape((64, -1)).mean_dim(0)));
}

#[test]
fn slices_that_are_kept_unread_do_not_keep_each_steps_weights() {
    alone(FUSED, || assert_old_weights_are_not_kept(32, |weight| weight.slice(..16)));
}
