//! Optimizers that divide each element's step by the size of its past gradients. Their weight decay is added to the
//! gradient.

use super::{
    amount::Amount::Known,
    builders::{optimizer, settings},
    checks::non_negative,
    members::{Members, Rates, penalised},
    rows::IdleRows,
};
use crate::{Buffer, Param, Tensor};

/// Moves a running average toward `value` by the share `rate`, and gives it.
pub(super) fn track(average: &Buffer, value: &Tensor, rate: &Tensor) -> Tensor {
    let old = average.tensor();
    let new = &old + (value - &old) * rate;
    average.set(new.clone());
    new
}

/// Divides by the root of a running average of the squared gradient (Tieleman and Hinton, 2012).
pub struct RmsProp {
    members: Members,
    alpha: f64,
    eps: f64,
    momentum: f64,
    centered: bool,
}

impl RmsProp {
    /// With an `alpha` of 0.99, an `eps` of 1e-8, no momentum and no weight decay.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> RmsProp {
        let members = Members::new(parameters, lr, 0.0, &[]);
        RmsProp { members, alpha: 0.99, eps: 1e-8, momentum: 0.0, centered: false }.with_state_names()
    }

    /// How much of its velocity each step keeps.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> RmsProp {
        RmsProp { momentum: non_negative("momentum", momentum), ..self }.with_state_names()
    }

    /// Whether it divides by the gradient's standard deviation, and not its root mean square.
    #[must_use]
    pub fn centered(self, centered: bool) -> RmsProp {
        RmsProp { centered, ..self }.with_state_names()
    }

    fn with_state_names(mut self) -> RmsProp {
        let optional = [self.centered.then_some("grad_avg"), (self.momentum > 0.0).then_some("momentum_buffer")];
        self.members.state_names = ["square_avg"].into_iter().chain(optional.into_iter().flatten()).collect();
        self
    }

    fn record_update(&mut self) {
        let RmsProp { alpha, eps, momentum, centered, .. } = *self;
        let decays = self.members.decays();
        let numbers = |Rates { lr, weight_decay, .. }| [lr, weight_decay, 1.0 - alpha, eps, momentum].map(Known);
        self.members.update(numbers, |value, gradient, state, [lr, decay, rate, eps, momentum]| {
            let gradient = penalised(gradient, value, decays.then_some(decay));
            let mut spread = track(&state[0], &gradient.square(), rate);
            if centered {
                // Rounding can take the variance of a steady gradient below zero.
                spread = (spread - track(&state[1], &gradient, rate).square()).relu();
            }
            let mut direction = gradient / (spread.sqrt() + eps);
            if let Some(velocity) = state.get(1 + usize::from(centered)) {
                direction += velocity.tensor() * momentum;
                velocity.set(direction.clone());
            }
            value.widened() - direction * lr
        });
    }
}

settings! {
    RmsProp:
    /// How much of the average of the squared gradient each step keeps.
    alpha(f64) fraction;
    /// What is added to the denominator.
    eps(f64) non_negative;
}

optimizer!(RmsProp, |own| &mut own.momentum);

/// Divides by the root of the sum of all squared gradients (Duchi, Hazan and Singer, 2011).
pub struct Adagrad {
    members: Members,
    lr_decay: f64,
    initial_accumulator_value: f64,
    eps: f64,
}

impl Adagrad {
    /// With an `eps` of 1e-10, and no decay of either kind.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> Adagrad {
        let members = Members::new(parameters, lr, 0.0, &["sum"]);
        Adagrad { members, lr_decay: 0.0, initial_accumulator_value: 0.0, eps: 1e-10 }
    }

    fn record_update(&mut self) {
        let Adagrad { lr_decay, initial_accumulator_value: initial, eps, .. } = *self;
        self.members.idle_rows = if initial == 0.0 && eps > 0.0 { IdleRows::Stay } else { IdleRows::Move };
        let decays = self.members.decays();
        let numbers = |Rates { lr, weight_decay, step }| {
            let start = initial * (1.0 - step.exceeds(1.0));
            [lr / (1.0 + (step - 1.0) * lr_decay), Known(weight_decay), start, Known(eps)]
        };
        self.members.update(numbers, |value, gradient, state, [lr, decay, start, eps]| {
            let gradient = penalised(gradient, value, decays.then_some(decay));
            let sum = state[0].tensor() + start + gradient.square();
            state[0].set(sum.clone());
            value.widened() - gradient / (sum.sqrt() + eps) * lr
        });
    }
}

settings! {
    Adagrad:
    /// The learning rate is divided by `1 + lr_decay · steps so far`.
    lr_decay(f64) non_negative;
    /// What the sum of squares starts at.
    initial_accumulator_value(f64) non_negative;
    /// What is added to the denominator.
    eps(f64) non_negative;
}

optimizer!(Adagrad);

/// Scales by the ratio of recent steps to recent gradients (Zeiler, 2012). Its usual learning rate is one.
pub struct Adadelta {
    members: Members,
    rho: f64,
    eps: f64,
}

impl Adadelta {
    /// With a `rho` of 0.9, an `eps` of 1e-6 and no weight decay.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> Adadelta {
        Adadelta { members: Members::new(parameters, lr, 0.0, &["square_avg", "acc_delta"]), rho: 0.9, eps: 1e-6 }
    }

    fn record_update(&mut self) {
        let Adadelta { rho, eps, .. } = *self;
        let decays = self.members.decays();
        let numbers = |Rates { lr, weight_decay, .. }| [lr, weight_decay, 1.0 - rho, eps].map(Known);
        self.members.update(numbers, |value, gradient, state, [lr, decay, rate, eps]| {
            let gradient = penalised(gradient, value, decays.then_some(decay));
            let square_average = track(&state[0], &gradient.square(), rate);
            let delta = (state[1].tensor() + eps).sqrt() / (square_average + eps).sqrt() * gradient;
            let _ = track(&state[1], &delta.square(), rate);
            value.widened() - delta * lr
        });
    }
}

settings! {
    Adadelta:
    /// How much of the averages of the squared gradient and the squared step each step keeps.
    rho(f64) fraction;
    /// What is added under both roots.
    eps(f64) non_negative;
}

optimizer!(Adadelta);
