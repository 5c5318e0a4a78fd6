//! Adam, with its weight decay in the gradient or apart from it.

use super::members::{Members, Schedule, non_negative, optimizer};
use crate::{
    Param, Tensor,
    graph::{Formula, MapOp},
    origin::{enter, require},
};

/// `(average, gradient, 1 - beta)`
static MOMENTUM: Formula = Formula { name: "momentum", expand: |x| &x[0] + (x[1].widened() - &x[0]) * &x[2] };

/// `(average, gradient, 1 - beta)`
static SQUARE_AVERAGE: Formula =
    Formula { name: "square average", expand: |x| &x[0] + (x[1].widened() * x[1].widened() - &x[0]) * &x[2] };

/// `(value, momentum, square average, kept share, step size, 1 / √correction, eps)`
static STEP: Formula = Formula {
    name: "adam",
    expand: |x| {
        let denominator = x[2].unary(MapOp::Sqrt) * &x[5] + &x[6];
        (x[0].widened() * &x[3] - &x[1] / denominator * &x[4]).cast(x[0].dtype)
    },
};

fn update(members: &mut Members, (beta1, beta2): (f64, f64), eps: f64, decoupled: bool) {
    let numbers = |Schedule { lr, weight_decay, step }| {
        let kept = if decoupled { 1.0 - lr * weight_decay } else { 1.0 };
        let (step_size, correction) = (lr / (1.0 - beta1.powf(step)), (1.0 - beta2.powf(step)).sqrt().recip());
        [1.0 - beta1, 1.0 - beta2, kept, step_size, correction, eps, weight_decay]
    };
    let penalises = !decoupled && members.decays();
    members.update(numbers, |value, gradient, state, [rate1, rate2, kept, step_size, correction, eps, decay]| {
        let gradient = if penalises { gradient.widened() + value.widened() * decay } else { gradient.clone() };
        let momentum = Tensor::formula(&MOMENTUM, [&state[0].tensor(), &gradient, rate1]);
        let square_average = Tensor::formula(&SQUARE_AVERAGE, [&state[1].tensor(), &gradient, rate2]);
        let next = Tensor::formula(&STEP, [value, &momentum, &square_average, kept, step_size, correction, eps]);
        state[0].set(momentum);
        state[1].set(square_average);
        next
    });
}

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, decay: $decay:literal, decoupled: $decoupled:literal) => {
        $(#[$doc])*
        pub struct $name {
            members: Members,
            betas: (f64, f64),
            eps: f64,
        }

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", stringify!($decay), ".")]
            #[track_caller]
            pub fn new(parameters: Vec<Param>, lr: f64) -> $name {
                $name { members: Members::new(parameters, lr, $decay, &["exp_avg", "exp_avg_sq"]), betas: (0.9, 0.999), eps: 1e-8 }
            }

            /// How much of the averages of the gradient and of its square each step keeps.
            #[must_use]
            #[track_caller]
            pub fn betas(self, beta1: f64, beta2: f64) -> $name {
                let _op = enter("betas");
                require!([beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)), "{beta1} and {beta2} must be in 0..1");
                $name { betas: (beta1, beta2), ..self }
            }

            /// What is added to the denominator.
            #[must_use]
            #[track_caller]
            pub fn eps(self, eps: f64) -> $name {
                $name { eps: non_negative("eps", eps), ..self }
            }

            fn record_update(&mut self) {
                update(&mut self.members, self.betas, self.eps, $decoupled);
            }
        }

        optimizer!($name);
    };
}

adam! {
    /// Adam (Kingma and Ba, 2015). Its weight decay is added to the gradient.
    Adam, decay: 0.0, decoupled: false
}

adam! {
    /// Adam whose weight decay shrinks the weights directly (Loshchilov and Hutter, 2019).
    AdamW, decay: 0.01, decoupled: true
}
