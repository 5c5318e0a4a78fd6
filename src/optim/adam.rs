//! Adam and its variants, which keep running averages of the gradient and of its square.

use super::{
    amount::Amount::Known,
    builders::{optimizer, settings},
    checks::{self},
    members::{Members, Rates, penalised},
    rows::IdleRows,
};
use crate::{Buffer, Param, Tensor, graph::Composite, ir::op::MapOp};

/// `(average, gradient, 1 - beta)`
static MOMENTUM: Composite = Composite { name: "momentum", expand: |x| &x[0] + (x[1].widened() - &x[0]) * &x[2] };

/// `(average, gradient, 1 - beta)`
static SQUARE_AVERAGE: Composite =
    Composite { name: "square average", expand: |x| &x[0] + (x[1].widened() * x[1].widened() - &x[0]) * &x[2] };

/// `(value, momentum, square average, kept share, step size, 1 / √correction, eps)`
static STEP: Composite = Composite {
    name: "adam",
    expand: |x| {
        let denominator = x[2].unary(MapOp::Sqrt) * &x[5] + &x[6];
        (x[0].widened() * &x[3] - &x[1] / denominator * &x[4]).cast(x[0].dtype)
    },
};

const AVERAGES: &[&str] = &["exp_avg", "exp_avg_sq"];

/// Moves both averages toward the gradient, and gives them.
fn averages(state: &[Buffer], gradient: &Tensor, rate1: &Tensor, rate2: &Tensor) -> [Tensor; 2] {
    let momentum = Tensor::composite_map(&MOMENTUM, [&state[0].tensor(), gradient, rate1]);
    let square_average = Tensor::composite_map(&SQUARE_AVERAGE, [&state[1].tensor(), gradient, rate2]);
    state[0].set(momentum.clone());
    state[1].set(square_average.clone());
    [momentum, square_average]
}

macro_rules! betas_and_eps {
    ($name:ident) => {
        impl $name {
            /// How much of the averages of the gradient and of its square each step keeps.
            #[must_use]
            #[track_caller]
            pub fn betas(self, beta1: f64, beta2: f64) -> $name {
                $name { betas: checks::betas(beta1, beta2), ..self }
            }
        }

        settings! {
            $name:
            /// What is added to the denominator.
            eps(f64) non_negative;
        }

        optimizer!($name, |own| &mut own.betas.0);
    };
}

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, decay: $decay:literal, decoupled: $decoupled:literal) => {
        $(#[$doc])*
        pub struct $name {
            members: Members,
            betas: (f64, f64),
            eps: f64,
            bias_correction: bool,
        }

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", stringify!($decay), ".")]
            #[track_caller]
            pub fn new(parameters: Vec<Param>, lr: f64) -> $name {
                let members = Members::new(parameters, lr, $decay, AVERAGES);
                $name { members, betas: (0.9, 0.999), eps: 1e-8, bias_correction: true }
            }

            /// Whether the denominator uses the greatest average of the square so far (Reddi and others, 2018).
            #[must_use]
            pub fn amsgrad(mut self, amsgrad: bool) -> $name {
                self.members.state_names = [AVERAGES, amsgrad.then_some("max_exp_avg_sq").as_slice()].concat();
                self
            }

            fn record_update(&mut self) {
                update(&mut self.members, self.betas, self.eps, self.bias_correction, $decoupled);
            }
        }

        settings! {
            $name:
            /// Whether the averages are scaled up to make up for their start at zero, as they are by default.
            bias_correction(bool);
        }

        betas_and_eps!($name);
    };
}

fn update(members: &mut Members, (beta1, beta2): (f64, f64), eps: f64, corrects: bool, decoupled: bool) {
    let numbers = |Rates { lr, weight_decay, step }| {
        let kept = if decoupled { 1.0 - lr * weight_decay } else { 1.0 };
        let [filled1, filled2] = [beta1, beta2].map(|beta| if corrects { step.filled(beta) } else { Known(1.0) });
        let (step_size, correction) = (lr / filled1, 1.0 / filled2.sqrt());
        [Known(1.0 - beta1), Known(1.0 - beta2), Known(kept), step_size, correction, Known(eps), Known(weight_decay)]
    };
    let penalises = !decoupled && members.decays();
    members.update(numbers, |value, gradient, state, [rate1, rate2, kept, step_size, correction, eps, decay]| {
        let gradient = if penalises { penalised(gradient, value, Some(decay)) } else { gradient.clone() };
        let [momentum, mut square_average] = averages(state, &gradient, rate1, rate2);
        if let Some(greatest) = state.get(2) {
            square_average = square_average.maximum(greatest.tensor());
            greatest.set(square_average.clone());
        }
        Tensor::composite_map(&STEP, [value, &momentum, &square_average, kept, step_size, correction, eps])
    });
}

adam! {
    /// Adam (Kingma and Ba, 2015). Its weight decay is added to the gradient.
    Adam, decay: 0.0, decoupled: false
}

adam! {
    /// Adam whose weight decay shrinks the weights directly (Loshchilov and Hutter, 2019).
    AdamW, decay: 0.01, decoupled: true
}

/// Adam that leaves a row and its averages as they are while that row's gradient is zero.
///
/// It is for embeddings, of which it then touches only the rows that were looked up. Its weight decay is added to the
/// gradient of the rows that move.
pub struct SparseAdam {
    members: Members,
    betas: (f64, f64),
    eps: f64,
}

impl SparseAdam {
    /// With betas of 0.9 and 0.999, an `eps` of 1e-8 and no weight decay.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> SparseAdam {
        let mut members = Members::new(parameters, lr, 0.0, AVERAGES);
        members.idle_rows = IdleRows::Stay;
        SparseAdam { members, betas: (0.9, 0.999), eps: 1e-8 }
    }

    fn record_update(&mut self) {
        let SparseAdam { betas: (beta1, beta2), eps, .. } = *self;
        let decays = self.members.decays();
        let numbers = |Rates { lr, weight_decay, step }| {
            let step_size = lr * step.filled(beta2).sqrt() / step.filled(beta1);
            [Known(1.0 - beta1), Known(1.0 - beta2), step_size, Known(eps), Known(weight_decay)]
        };
        self.members.update(numbers, |value, gradient, state, [rate1, rate2, step_size, eps, decay]| {
            let moves = (1..gradient.ndim()).fold(gradient.ne(0), |moves, dim| moves.any_keepdim(dim));
            let gradient = penalised(gradient, value, decays.then_some(decay));
            let [momentum, square_average] =
                [(0, &MOMENTUM, rate1), (1, &SQUARE_AVERAGE, rate2)].map(|(at, rule, rate)| {
                    let last = state[at].tensor();
                    let next = Tensor::composite_map(rule, [&last, &gradient, rate]);
                    state[at].set(moves.if_else(&next, &last));
                    next
                });
            moves.if_else(value.widened() - momentum / (square_average.sqrt() + eps) * step_size, value.widened())
        });
    }
}

betas_and_eps!(SparseAdam);

/// Adam that takes plain momentum steps until its variance can be trusted (Liu and others, 2020).
pub struct RAdam {
    members: Members,
    betas: (f64, f64),
    eps: f64,
    decoupled_weight_decay: bool,
}

impl RAdam {
    /// With betas of 0.9 and 0.999, an `eps` of 1e-8 and no weight decay.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> RAdam {
        let members = Members::new(parameters, lr, 0.0, AVERAGES);
        RAdam { members, betas: (0.9, 0.999), eps: 1e-8, decoupled_weight_decay: false }
    }

    fn record_update(&mut self) {
        let RAdam { betas: (beta1, beta2), eps, decoupled_weight_decay: decoupled, .. } = *self;
        // Both kinds of step are one formula, in which one factor is zero, so the change builds no new plan.
        let numbers = |Rates { lr, weight_decay, step }| {
            let (filled, rho_limit) = (step.filled(beta2), 2.0 / (1.0 - beta2) - 1.0);
            let (size, rho) =
                (lr / step.filled(beta1), rho_limit - 2.0 * step * (1.0 - filled.clone()) / filled.clone());
            let is_rectified = rho.exceeds(5.0);
            let [now, limit] = [rho, Known(rho_limit)].map(|rho| rho.at_least(5.0));
            let [now, limit] = [now, limit].map(|rho| (rho.clone() - 4.0) * (rho.clone() - 2.0) / rho);
            let adaptive = size.clone() * is_rectified.clone() * (now / limit * filled).sqrt();
            let (plain, kept) = (size * (1.0 - is_rectified), if decoupled { 1.0 - lr * weight_decay } else { 1.0 });
            [Known(1.0 - beta1), Known(1.0 - beta2), Known(kept), plain, adaptive, Known(eps), Known(weight_decay)]
        };
        let penalises = !decoupled && self.members.decays();
        self.members.update(numbers, |value, gradient, state, [rate1, rate2, kept, plain, adaptive, eps, decay]| {
            let gradient = penalised(gradient, value, penalises.then_some(decay));
            let [momentum, square_average] = averages(state, &gradient, rate1, rate2);
            value.widened() * kept - momentum * (adaptive / (square_average.sqrt() + eps) + plain)
        });
    }
}

settings! {
    RAdam:
    /// Whether the weight decay shrinks the weights directly, in place of being added to the gradient.
    decoupled_weight_decay(bool);
}

betas_and_eps!(RAdam);
