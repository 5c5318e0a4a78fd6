//! Optimizers against their formulas in `f64`.

use crate::support::*;
use oxyfuse::prelude::*;

const START: [f64; 2] = [1.0, -2.0];

/// Steps on `Σ sin(w)`.
fn descend(optimizer: &mut impl Optimizer, steps: usize) -> Tensor {
    let weight = optimizer.parameters().remove(0);
    for _ in 0..steps {
        optimizer.zero_grad();
        weight.tensor().sin().sum().backward();
        optimizer.step();
    }
    weight.tensor()
}

fn weights() -> Vec<Param> {
    vec![Param::new(if has_f64() { vector(&START) } else { vector(&START.map(|start| start as f32)) })]
}

/// For the dtype of the weights.
fn tolerance() -> f64 {
    if has_f64() { 1e-12 } else { 1e-5 }
}

/// Twenty steps of `rule(weight, state, step)`.
fn expected(rule: impl Fn(f64, &mut [f64; 2], i32) -> f64) -> [f64; 2] {
    START.map(|start| {
        let mut state = [0.0; 2];
        (1..=20).fold(start, |weight, step| rule(weight, &mut state, step))
    })
}

fn adam_direction(gradient: f64, [m, v]: &mut [f64; 2], step: i32) -> f64 {
    (*m, *v) = (0.9 * *m + 0.1 * gradient, 0.999 * *v + 0.001 * gradient * gradient);
    *m / (1.0 - 0.9f64.powi(step)) / ((*v / (1.0 - 0.999f64.powi(step))).sqrt() + 1e-8)
}

#[test]
fn adam_decays_through_the_gradient_and_adamw_beside_it() {
    let adam = expected(|w, state, step| w - 0.1 * adam_direction(w.cos() + 0.3 * w, state, step));
    assert_close(&descend(&mut Adam::new(weights(), 0.1).weight_decay(0.3), 20), &adam, tolerance());
    let adamw = expected(|w, state, step| w * (1.0 - 0.1 * 0.01) - 0.1 * adam_direction(w.cos(), state, step));
    assert_close(&descend(&mut AdamW::new(weights(), 0.1), 20), &adamw, tolerance());
}

#[test]
fn sgd_with_nesterov_momentum_in_a_group() {
    let nesterov = expected(|w, [velocity, _], _| {
        let gradient = w.cos() + 0.2 * w;
        *velocity = 0.9 * *velocity + gradient;
        w - 0.05 * (gradient + 0.9 * *velocity)
    });
    let group = ParamGroup::new(weights()).lr_scale(0.5).weight_decay(0.2);
    assert_close(
        &descend(&mut Sgd::new(Vec::new(), 0.1).momentum(0.9).nesterov(true).group(group), 20),
        &nesterov,
        tolerance(),
    );
}

#[test]
fn a_loaded_optimizer_goes_on_as_the_saved_one_does() {
    let mut first = AdamW::new(weights(), 0.1);
    let halfway = descend(&mut first, 10);
    let mut second = AdamW::new(vec![Param::new(halfway)], 5.0);
    second.load_state_dict(&first.state_dict()).unwrap();
    assert_same(&descend(&mut second, 10), &descend(&mut first, 10), 0.0);
    assert!(
        Sgd::new(weights(), 0.1).load_state_dict(&first.state_dict()).unwrap_err().to_string().contains("0.exp_avg")
    );
}

#[test]
fn clipping_scales_only_a_norm_that_is_too_large() {
    let parameters = [3f32, 4.0].map(|slope| {
        let parameter = Param::new(vector(&[0f32]));
        parameter.set_grad(Some(vector(&[slope])));
        parameter
    });
    assert_close(&clip_grad_norm(&parameters, 10.0), &[5.0], 0.0);
    assert_close(&clip_grad_norm(&parameters, 1.0), &[5.0], 0.0);
    assert_close(&Tensor::cat(&parameters.map(|parameter| parameter.grad().unwrap()), 0), &[0.6, 0.8], 1e-6);
}

#[test]
fn an_optimizer_of_ones_own_needs_only_an_update() {
    struct Sign(Vec<Param>, f64);
    impl Optimizer for Sign {
        fn update(&mut self) {
            self.0.iter().for_each(|weight| weight.set(weight.tensor() - self.1 * weight.grad().unwrap().sign()));
        }
        fn parameters(&self) -> Vec<Param> {
            self.0.clone()
        }
        fn lr(&self) -> f64 {
            self.1
        }
        fn set_lr(&mut self, lr: f64) {
            self.1 = lr;
        }
        fn state_dict(&self) -> StateDict {
            StateDict::new()
        }
        fn load_state_dict(&mut self, _: &StateDict) -> Result<()> {
            Ok(())
        }
    }
    assert_close(
        &descend(&mut Sign(weights(), 0.01), 20),
        &expected(|w, _, _| w - 0.01 * w.cos().signum()),
        tolerance(),
    );
}

#[test]
fn lbfgs_takes_pytorchs_steps_and_its_line_search_crosses_a_valley() {
    let x = Param::new(vector(&[-0.5f32, 0.3, 0.8]));
    let mut optimizer = Lbfgs::new(x.parameters(), 0.5).max_iter(4).history_size(3);
    for _ in 0..2 {
        optimizer.step(|| (x.tensor().cosh() * vector(&[1f32, 2.0, 3.0])).sum() + (x.tensor().sum() - 2.0).square());
    }
    assert_same(&x.tensor(), &op_reference()["lbfgs"], 1e-4);

    let [a, b] = [-1.2f32, 1.0].map(|start| Param::new(vector(&[start])));
    let mut optimizer = Lbfgs::new(vec![a.clone(), b.clone()], 1.0).strong_wolfe(true).max_iter(60);
    let first = optimizer.step(|| (1.0 - a.tensor()).square() + (b.tensor() - a.tensor().square()).square() * 100.0);
    assert_close(&Tensor::cat(&[a.tensor(), b.tensor(), vector(&[first as f32])], 0), &[1.0, 1.0, 24.2], 1e-3);
}

#[test]
fn the_first_step_has_the_plan_of_the_later_ones() {
    alone(FUSED, || {
        let (model, x) = (Linear::new(16, 8).to(Device::best()), Tensor::randn([4, 16]).to(Device::best()));
        realize(&[&x]);
        model.parameters().iter().for_each(|weight| realize(&[&weight.tensor()]));
        let mut optimizer = AdamW::new(model.parameters(), 1e-3);
        let plans = [(); 3].map(|()| {
            optimizer.zero_grad();
            model.forward(&x).square().sum().backward();
            optimizer.step();
            Device::best().stats().plans_built
        });
        assert_eq!(plans, [plans[0]; 3]);
    });
}
