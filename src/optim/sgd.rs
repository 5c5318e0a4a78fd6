//! Stochastic gradient descent.

use super::members::{Members, Schedule, non_negative, optimizer};
use crate::Param;

/// Gradient descent, with momentum if it is asked for.
pub struct Sgd {
    members: Members,
    momentum: f64,
    nesterov: bool,
}

impl Sgd {
    /// With no momentum and no weight decay.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> Sgd {
        Sgd { members: Members::new(parameters, lr, 0.0, &[]), momentum: 0.0, nesterov: false }
    }

    /// How much of its velocity each step keeps.
    #[must_use]
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Sgd {
        self.members.state_names = if momentum == 0.0 { &[] } else { &["momentum_buffer"] };
        Sgd { momentum: non_negative("momentum", momentum), ..self }
    }

    /// Whether to step from where the velocity leads.
    #[must_use]
    pub fn nesterov(self, nesterov: bool) -> Sgd {
        Sgd { nesterov, ..self }
    }

    fn record_update(&mut self) {
        let (decays, numbers) =
            (self.members.decays(), |Schedule { lr, weight_decay, .. }| [lr, weight_decay, self.momentum]);
        self.members.update(numbers, |value, gradient, state, [lr, decay, momentum]| {
            let mut direction = gradient.widened();
            if decays {
                direction += value.widened() * decay;
            }
            if let Some(buffer) = state.first() {
                let velocity = buffer.tensor() * momentum + &direction;
                direction = if self.nesterov { direction + &velocity * momentum } else { velocity.clone() };
                buffer.set(velocity);
            }
            (value.widened() - direction * lr).to_dtype(value.dtype())
        });
    }
}

optimizer!(Sgd);
