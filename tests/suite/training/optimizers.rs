//! Optimizers, the loss scaler and schedules, over twenty steps: against PyTorch, or else against their formulas.

use super::{REFERENCE, classifier, flat, sectors};
use crate::support::*;
use oxyfuse::prelude::*;
use std::ops::Range;

const LR: f64 = 0.02;

type Maker = fn(Vec<Param>) -> Box<dyn Optimizer>;

macro_rules! makers {
    ($parameters:ident; $($name:literal: $optimizer:expr;)+) => {
        &[$(($name, |$parameters| Box::new($optimizer))),+]
    };
}

const PYTORCHS: &[(&str, Maker)] = makers! { own;
    "sgd": Sgd::new(own, LR);
    "sgd_momentum": Sgd::new(own, LR).momentum(0.8).dampening(0.3).weight_decay(0.1);
    "sgd_nesterov": Sgd::new(own, LR).momentum(0.8).nesterov(true);
    "adam": Adam::new(own, LR).weight_decay(0.1);
    "adam_amsgrad": Adam::new(own, LR).betas(0.8, 0.7).eps(1e-3).amsgrad(true);
    "adamw": AdamW::new(own, LR);
    "radam": RAdam::new(own, LR).weight_decay(0.1);
    "radam_decoupled": RAdam::new(own, LR).betas(0.8, 0.9).weight_decay(0.1).decoupled_weight_decay(true);
    "rmsprop": RmsProp::new(own, LR);
    "rmsprop_centered": RmsProp::new(own, LR).alpha(0.9).momentum(0.5).centered(true).weight_decay(0.1);
    "adagrad": Adagrad::new(own, LR);
    "adagrad_decayed": Adagrad::new(own, LR).lr_decay(0.1).initial_accumulator_value(0.5).weight_decay(0.1);
    "adadelta": Adadelta::new(own, LR).rho(0.8).eps(1e-2).weight_decay(0.1);
};

const MUONS: &[(&str, Maker)] = makers! { own;
    "muon": Muon::new(own, LR);
    "muon_matched": Muon::new(own, LR).nesterov(false).ns_steps(3).match_rms_adamw(true);
};

const OTHERS: &[(&str, Maker)] = makers! { own;
    "lion": Lion::new(own, LR).weight_decay(0.1);
    "nnue": AdamW::new(own, LR).bias_correction(false).grad_scale(0.5).clamp_weights(-0.7, 0.8);
    "ranger": Ranger::new(own, LR);
    "ema": Ema::new(Lookahead::new(Sgd::new(own, LR)).k(4).alpha(0.8), 0.9);
};

fn all() -> impl Iterator<Item = &'static (&'static str, Maker)> {
    [PYTORCHS, MUONS, OTHERS].into_iter().flatten()
}

fn start() -> Vec<f64> {
    (0..12).map(|at| f64::from(at).cos()).collect()
}

/// A tall matrix and a wide one.
fn weights(dtype: DType, device: Device) -> Vec<Param> {
    [[4, 3], [2, 6]].map(|shape| Param::new(Tensor::from_data(start(), shape).to_dtype(dtype).to(device))).to_vec()
}

fn objective(parameters: &[Param], step: usize) -> Tensor {
    let each = parameters.iter().map(Param::tensor).map(|w| (3.0 * &w + step).sin().sum() + w.square().sum());
    each.reduce(|a, b| a + b).unwrap()
}

fn values(optimizer: &impl Optimizer) -> Tensor {
    flat(optimizer.parameters().iter().map(Param::tensor))
}

fn descend(optimizer: &mut impl Optimizer, steps: Range<usize>) -> Tensor {
    for step in steps {
        optimizer.zero_grad();
        objective(&optimizer.parameters(), step).backward();
        optimizer.step();
    }
    values(optimizer)
}

/// In `f64` on the CPU, and in `f32` on the device.
fn check(make: Maker, expected: &Tensor) {
    assert_same(&descend(&mut make(weights(DType::F64, Device::Cpu)), 0..20), expected, 1e-10);
    assert_same(&descend(&mut make(weights(DType::F32, Device::best())), 0..20), expected, 2e-5);
}

#[test]
fn twenty_steps_are_pytorchs() {
    for (name, make) in PYTORCHS {
        println!("{name}");
        check(*make, &REFERENCE[&format!("optimizer.{name}")]);
    }
}

#[test]
fn muon_is_pytorchs_up_to_its_rounding_in_bf16() {
    for (name, make) in MUONS {
        let found = descend(&mut make(weights(DType::F32, Device::best())), 0..20);
        assert_same(&found, &REFERENCE[&format!("optimizer.{name}")], 2e-3);
    }
}

/// Twenty steps of `rule(weight, gradient, state, step)`, with the step from one and the last of the state starting at
/// the weight. Gives the weights and that last state.
fn by_formula(rule: impl Fn(f64, f64, &mut [f64; 4], i32) -> f64) -> [Tensor; 2] {
    let each = [start(), start()].concat().into_iter().map(|start| {
        let mut state = [0.0, 0.0, start, start];
        let slope = |w: f64, step: i32| 3.0 * (3.0 * w + f64::from(step - 1)).cos() + 2.0 * w;
        ((1..=20).fold(start, |w, step| rule(w, slope(w, step), &mut state, step)), state[3])
    });
    <[Vec<f64>; 2]>::from(each.unzip()).map(|numbers| Tensor::from_data(numbers, [24]))
}

fn look_ahead(fast: f64, slow: &mut f64, is_due: bool, alpha: f64) -> f64 {
    if !is_due {
        return fast;
    }
    *slow += alpha * (fast - *slow);
    *slow
}

#[test]
fn lion_and_adams_options_follow_their_formulas() {
    let [lion, _] = by_formula(|w, g, [m, ..], _| {
        let direction = (0.9 * *m + 0.1 * g).signum();
        *m = 0.99 * *m + 0.01 * g;
        w * (1.0 - LR * 0.1) - LR * direction
    });
    check(OTHERS[0].1, &lion);
    let [nnue, _] = by_formula(|w, g, [m, v, ..], _| {
        (*m, *v) = (0.9 * *m + 0.1 * 0.5 * g, 0.999 * *v + 0.001 * (0.5 * g).powi(2));
        (w * (1.0 - LR * 0.01) - LR * *m / (v.sqrt() + 1e-8)).clamp(-0.7, 0.8)
    });
    check(OTHERS[1].1, &nnue);
}

#[test]
fn ranger_is_radam_under_lookahead() {
    let [ranger, _] = by_formula(|w, g, [m, v, slow, _], step| {
        (*m, *v) = (0.9 * *m + 0.1 * g, 0.999 * *v + 0.001 * g * g);
        let (filled, limit) = (1.0 - 0.999f64.powi(step), 1999.0);
        let rho = limit - 2.0 * f64::from(step) * (1.0 - filled) / filled;
        let rectified = ((rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho)).sqrt();
        let factor = if rho > 5.0 { rectified * filled.sqrt() / (v.sqrt() + 1e-8) } else { 1.0 };
        look_ahead(w - LR * factor * *m / (1.0 - 0.9f64.powi(step)), slow, step % 6 == 0, 0.5)
    });
    check(OTHERS[2].1, &ranger);
}

#[test]
fn an_ema_averages_and_lends_its_averages() {
    let [expected, averages] = by_formula(|w, g, [.., slow, average], step| {
        let next = look_ahead(w - LR * g, slow, step % 4 == 0, 0.8);
        *average = 0.9 * *average + 0.1 * next;
        next
    });
    check(OTHERS[3].1, &expected);
    let mut ema = Ema::new(Lookahead::new(Sgd::new(weights(DType::F32, Device::best()), LR)).k(4).alpha(0.8), 0.9);
    let trained = descend(&mut ema, 0..20);
    assert_same(&ema.with_averages(|| values(&ema)), &averages, 1e-5);
    assert_same(&values(&ema), &trained, 0.0);
}

#[test]
fn each_optimizer_goes_on_from_its_state_dict_on_any_device() {
    for (name, make) in all() {
        let (mut first, mut second) =
            (make(weights(DType::F32, Device::best())), make(weights(DType::F32, Device::Cpu)));
        let _ = descend(&mut first, 0..9);
        first.parameters().iter().zip(second.parameters()).for_each(|(a, b)| b.set(a.tensor().to(Device::Cpu)));
        second.load_state_dict(&first.state_dict()).unwrap();
        let rounding = if name.starts_with("muon") { 2e-3 } else { 2e-5 };
        let tolerance = if Device::best() == Device::Cpu { 0.0 } else { rounding };
        assert_same(&descend(&mut second, 9..14), &descend(&mut first, 9..14), tolerance);
        assert!(second.load_state_dict(&StateDict::new()).is_err(), "{name}");
    }
}

#[test]
fn frozen_parameters_stay_and_gradients_clip_by_value() {
    for (name, make) in all() {
        let parameters = weights(DType::F32, Device::best());
        let before = parameters[0].tensor().to_vec();
        parameters[0].set_requires_grad(false);
        let after = descend(&mut make(parameters), 0..7).to_vec();
        assert!(after[..12] == before && after[12..] != before, "{name}");
    }
    let parameter = Param::new(vector(&[0f32; 3]));
    parameter.set_grad(Some(vector(&[-3f32, 0.5, 2.0])));
    clip_grad_value(std::slice::from_ref(&parameter), 1.0);
    assert_close(&parameter.grad().unwrap(), &[-1.0, 0.5, 1.0], 0.0);
}

/// Steps 0, 1 and 9 overflow.
fn scaled(optimizer: &mut impl Optimizer, scaler: &mut GradScaler, steps: Range<usize>) -> Vec<Tensor> {
    let step = |step: usize| {
        optimizer.zero_grad();
        let factor = if [0, 1, 9].contains(&step) { f64::INFINITY } else { 1.0 };
        scaler.scale(&(objective(&optimizer.parameters(), step) * factor)).backward();
        scaler.step(optimizer);
        scaler.update();
        scaler.state_dict()["scale"].clone()
    };
    steps.map(step).collect()
}

#[test]
fn the_scaler_skips_and_rescales_as_pytorchs_does() {
    let makers: &[(&str, Maker)] = makers!(own; "adam": Adam::new(own, LR); "radam": RAdam::new(own, LR););
    for (name, make) in makers {
        let (mut first, mut scaler) = (make(weights(DType::F32, Device::best())), GradScaler::new().growth_interval(3));
        let mut scales = scaled(&mut first, &mut scaler, 0..8);
        let (mut second, mut resumed) = (make(first.parameters()), GradScaler::new().growth_interval(3));
        second.load_state_dict(&first.state_dict()).unwrap();
        resumed.load_state_dict(&scaler.state_dict()).unwrap();
        scales.extend(scaled(&mut second, &mut resumed, 8..20));
        assert_same(&flat(scales), &REFERENCE["scales"], 0.0);
        assert_same(&values(&second), &REFERENCE[&format!("optimizer.scaled_{name}")], 2e-5);
        assert_eq!(second.state_dict()["1.step"].item(), 17.0);
    }
}

#[test]
fn a_skipped_step_leaves_no_trace_in_any_optimizer() {
    for (name, make) in all() {
        println!("{name}");
        let [mut skipping, mut plain] = [(); 2].map(|()| make(weights(DType::F32, Device::best())));
        scaled(&mut skipping, &mut GradScaler::new(), 0..12);
        let _ = descend(&mut plain, 2..9);
        assert_same(
            &values(&skipping),
            &descend(&mut plain, 10..12),
            if name.starts_with("muon") { 2e-3 } else { 2e-5 },
        );
    }
}

#[test]
fn the_scaler_starts_from_the_scale_that_it_is_given() {
    let (mut optimizer, mut scaler) =
        (Sgd::new(weights(DType::F32, Device::best()), LR), GradScaler::new().init_scale(8.0));
    // The first two steps overflow.
    assert_close(&flat(scaled(&mut optimizer, &mut scaler, 0..3)), &[4.0, 2.0, 2.0], 0.0);
    for scale in [0.0, -1.0, 1e39, f64::NAN] {
        assert!(panic_of(|| GradScaler::new().init_scale(scale)).contains("is not a positive number"));
    }
}

#[test]
fn the_scaler_says_when_a_call_is_out_of_order() {
    let (mut optimizer, mut scaler) = (Sgd::new(weights(DType::F32, Device::best()), LR), GradScaler::new());
    assert!(panic_of(|| scaler.update()).contains("no `step`"));
    scaler.scale(&objective(&optimizer.parameters(), 0)).backward();
    scaler.unscale(&optimizer);
    assert!(panic_of(|| scaler.unscale(&optimizer)).contains("unscaled already"));
    scaler.step(&mut optimizer);
    assert!(panic_of(|| scaler.step(&mut optimizer)).contains("Call `update`"));
}

#[test]
fn schedules_are_pytorchs() {
    let sequence = SequentialLr::new(LinearLr::new(0.1)).then(7, ExponentialLr::new(0.1, 0.5));
    let schedules: [(&str, Box<dyn Schedule>); 8] = [
        ("constant", Box::new(ConstantLr::new(0.1))),
        ("step", Box::new(StepLr::new(0.1, 6))),
        ("linear", Box::new(LinearLr::new(0.1).start_factor(1.0).end_factor(0.1).total_iters(15))),
        ("exponential", Box::new(ExponentialLr::new(0.1, 0.9))),
        ("cosine", Box::new(CosineAnnealingLr::new(0.1, 15).eta_min(0.01))),
        ("one_cycle", Box::new(OneCycleLr::new(0.1, 20))),
        ("sequence", Box::new(sequence.then(11, CosineAnnealingLr::new(0.1, 8)))),
        ("closure", Box::new(|step: usize| 0.1 / (1 + step) as f64)),
    ];
    let rates =
        |schedule: &dyn Schedule, steps| Tensor::from_data((0..steps).map(|at| schedule.lr(at)).collect(), [steps]);
    for (name, schedule) in schedules {
        assert_same(&rates(&schedule, 20), &REFERENCE[&format!("schedule.{name}")], 1e-15);
    }
    assert_close(&rates(&ExponentialLr::new(1.0, 0.5).warmup(4), 7), &[0.25, 0.5, 0.75, 1.0, 1.0, 0.5, 0.25], 0.0);
    assert_close(&rates(&0.5.warmup(0), 2), &[0.5; 2], 0.0);
    assert!((1..5).all(|steps| rates(&OneCycleLr::new(0.1, steps).pct_start(0.5), 6).isfinite().all().item() == 1.0));
}

/// After a warm-up, thirty steps build and compile nothing, and each is one graph on a device that replays.
fn assert_steady(name: &str, mut step: impl FnMut(usize)) {
    (0..10).for_each(&mut step);
    let before = Device::best().stats();
    (10..40).for_each(&mut step);
    let after = Device::best().stats();
    assert_eq!((after.plans_built, after.kernels_compiled), (before.plans_built, before.kernels_compiled), "{name}");
    assert!(
        after.graph_replays - before.graph_replays <= 30 && (after.launches - before.launches).is_multiple_of(30),
        "{name}"
    );
}

#[test]
fn a_steady_loop_builds_no_plans_whatever_its_rates_and_step_counts() {
    alone(&[], || {
        let schedule = OneCycleLr::new(LR, 40);
        for (name, make) in all() {
            let mut optimizer = make(weights(DType::F32, Device::best()));
            assert_steady(name, |step| {
                optimizer.set_lr(schedule.lr(step));
                optimizer.zero_grad();
                objective(&optimizer.parameters(), step).backward();
                optimizer.step();
            });
        }
        // Its kind of step changes at the sixth, and it restarts there too.
        let mut ranger = Ranger::new(weights(DType::F32, Device::best()), LR);
        let _ = descend(&mut ranger, 0..3);
        let before = Device::best().stats().plans_built;
        let _ = descend(&mut ranger, 3..14);
        assert_eq!(Device::best().stats().plans_built, before);
    });
}

#[test]
fn a_loop_with_a_loader_a_scaler_and_a_metric_is_steady() {
    alone(&[], || {
        let (device, model) = (Device::best(), classifier(0.1).to(Device::best()));
        let (mut optimizer, mut scaler) = (AdamW::new(model.parameters(), LR), GradScaler::new().growth_interval(2));
        let loader = DataLoader::new(sectors(64, 1), 16).shuffle(true).device(device);
        let (mut batches, mut hits) =
            (std::iter::repeat_with(|| loader.iter()).flatten(), Tensor::scalar(0.0).to(device));
        assert_steady("f16", |_| {
            let (x, y) = batches.next().unwrap();
            let logits = autocast(DType::F16, || model.forward(&x));
            hits += accuracy(&logits, &y);
            optimizer.zero_grad();
            scaler.scale(&cross_entropy(&logits.to_dtype(DType::F32), &y)).backward();
            scaler.unscale(&optimizer);
            let _ = clip_grad_norm(&model.parameters(), 1.0);
            scaler.step(&mut optimizer);
            scaler.update();
        });
        // The scale doubled until gradients overflowed, so some steps were skipped.
        assert!((10.0..40.0).contains(&optimizer.state_dict()["0.step"].item()));
        assert!(hits.item() / 40.0 > 0.5);
    });
}
