//! Stochastic gradient descent.

use super::{
    amount::Amount::Known,
    builders::{optimizer, settings},
    checks::non_negative,
    members::{Members, Rates, penalised},
    rows::IdleRows,
};
use crate::Param;

/// Gradient descent, with momentum if it is asked for.
pub struct Sgd {
    members: Members,
    momentum: f64,
    dampening: f64,
    nesterov: bool,
}

impl Sgd {
    /// With no momentum and no weight decay.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> Sgd {
        Sgd { members: Members::new(parameters, lr, 0.0, &[]), momentum: 0.0, dampening: 0.0, nesterov: false }
    }

    /// How much of its velocity each step keeps.
    #[must_use]
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Sgd {
        self.members.state_names = (momentum != 0.0).then_some("momentum_buffer").into_iter().collect();
        Sgd { momentum: non_negative("momentum", momentum), ..self }
    }

    fn record_update(&mut self) {
        let Sgd { momentum, dampening, nesterov, .. } = *self;
        let decays = self.members.decays();
        self.members.idle_rows = if momentum == 0.0 { IdleRows::StayLinearly } else { IdleRows::Move };
        let numbers = |Rates { lr, weight_decay, step }| {
            [Known(lr), Known(weight_decay), Known(momentum), 1.0 - dampening * step.exceeds(1.0)]
        };
        self.members.update(numbers, |value, gradient, state, [lr, decay, momentum, share]| {
            let mut direction = penalised(gradient, value, decays.then_some(decay));
            if let Some(buffer) = state.first() {
                let push = if dampening == 0.0 { direction.clone() } else { &direction * share };
                let velocity = buffer.tensor() * momentum + push;
                direction = if nesterov { direction + &velocity * momentum } else { velocity.clone() };
                buffer.set(velocity);
            }
            value.widened() - direction * lr
        });
    }
}

settings! {
    Sgd:
    /// The share of each gradient after the first that does not reach the velocity.
    dampening(f64) fraction;
    /// Whether to step from where the velocity leads.
    nesterov(bool);
}

optimizer!(Sgd, |own| &mut own.momentum);
