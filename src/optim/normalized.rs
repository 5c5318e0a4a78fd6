//! Optimizers that take only the direction of their momentum. Their weight decay shrinks the weights directly.

use super::{
    adaptive::track,
    amount::Amount::Known,
    builders::{optimizer, settings},
    checks::{self},
    members::{Members, Rates},
};
use crate::{
    DType, Param, Tensor, autocast,
    origin::{enter, require},
};

/// Steps by the sign of a blend of the momentum and the gradient (Chen and others, 2023).
pub struct Lion {
    members: Members,
    betas: (f64, f64),
}

impl Lion {
    /// With betas of 0.9 and 0.99, and no weight decay.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> Lion {
        Lion { members: Members::new(parameters, lr, 0.0, &["exp_avg"]), betas: (0.9, 0.99) }
    }

    /// The momentum's share in the blend, and how much of the momentum each step keeps.
    #[must_use]
    #[track_caller]
    pub fn betas(self, beta1: f64, beta2: f64) -> Lion {
        Lion { betas: checks::betas(beta1, beta2), ..self }
    }

    fn record_update(&mut self) {
        let (beta1, beta2) = self.betas;
        let numbers =
            |Rates { lr, weight_decay, .. }| [lr, 1.0 - lr * weight_decay, 1.0 - beta1, 1.0 - beta2].map(Known);
        self.members.update(numbers, |value, gradient, state, [lr, kept, rate1, rate2]| {
            let (gradient, momentum) = (gradient.widened(), state[0].tensor());
            let _ = track(&state[0], &gradient, rate2);
            value.widened() * kept - (&momentum + (gradient - &momentum) * rate1).sign() * lr
        });
    }
}

optimizer!(Lion, |own| &mut own.betas.0);

/// Steps each matrix along its momentum made nearly orthogonal (Jordan and others, 2024), in `bf16` as PyTorch does.
///
/// It takes only matrices. Give the other parameters to a second optimizer, and call that one's
/// [`update`](crate::Optimizer::update) before this one's `step`: both then run as one plan.
pub struct Muon {
    members: Members,
    momentum: f64,
    nesterov: bool,
    ns_coefficients: (f64, f64, f64),
    ns_steps: usize,
    eps: f64,
    match_rms_adamw: bool,
}

impl Muon {
    /// With Nesterov momentum of 0.95, five Newton–Schulz steps and a weight decay of 0.1.
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64) -> Muon {
        let _op = enter("Muon::new");
        for parameter in &parameters {
            require_matrix(&parameter.tensor());
        }
        let (members, ns_coefficients) =
            (Members::new(parameters, lr, 0.1, &["momentum_buffer"]), (3.4445, -4.775, 2.0315));
        Muon {
            members,
            momentum: 0.95,
            nesterov: true,
            ns_coefficients,
            ns_steps: 5,
            eps: 1e-7,
            match_rms_adamw: false,
        }
    }

    fn record_update(&mut self) {
        let Muon { momentum, nesterov, ns_coefficients, ns_steps, eps, match_rms_adamw, .. } = *self;
        let numbers =
            |Rates { lr, weight_decay, .. }| [lr, 1.0 - lr * weight_decay, momentum, 1.0 - momentum].map(Known);
        self.members.update(numbers, |value, gradient, state, [lr, kept, momentum, rate]| {
            require_matrix(value);
            let (gradient, [rows, columns]) = (gradient.widened(), [0, 1].map(|dim| value.size(dim) as f64));
            let velocity = track(&state[0], &gradient, rate);
            let direction = if nesterov { &gradient + (velocity - &gradient) * momentum } else { velocity };
            let orthogonal = autocast(DType::F32, || orthogonalized(&direction, ns_coefficients, ns_steps, eps));
            let factor =
                if match_rms_adamw { 0.2 * rows.max(columns).sqrt() } else { (rows / columns).max(1.0).sqrt() };
            value.widened() * kept - orthogonal.to_dtype(gradient.dtype()) * (lr * factor)
        });
    }
}

#[track_caller]
fn require_matrix(value: &Tensor) {
    require!(value.ndim() == 2, "Muon takes only matrices, not {:?}. Give that one to an `AdamW`", value.shape());
}

/// Takes the singular values toward one, by a polynomial in the smaller of the two Gram matrices.
fn orthogonalized(matrix: &Tensor, (a, b, c): (f64, f64, f64), steps: usize, eps: f64) -> Tensor {
    let wide = |x: Tensor| if matrix.size(0) > matrix.size(1) { x.t() } else { x };
    let mut x = wide(matrix.to_dtype(DType::BF16));
    x = &x / x.vector_norm(2.0).clamp_min(eps);
    for _ in 0..steps {
        let gram = x.matmul(&x.t());
        x = x.addmm_scaled(&gram.addmm_scaled(&gram, &gram, b, c), &x, a, 1);
    }
    wide(x)
}

settings! {
    Muon:
    /// How much of its velocity each step keeps.
    momentum(f64) fraction;
    /// Whether to step from where the velocity leads.
    nesterov(bool);
    /// The factors on `x`, `x³` and `x⁵` in each Newton–Schulz step.
    ns_coefficients((f64, f64, f64));
    /// The number of Newton–Schulz steps.
    ns_steps(usize);
    /// The least norm that the momentum is divided by.
    eps(f64) non_negative;
    /// Whether steps are scaled to the size of AdamW's, so that its learning rate can be reused. This is PyTorch's
    /// `adjust_lr_fn="match_rms_adamw"`.
    match_rms_adamw(bool);
}

optimizer!(Muon, |own| &mut own.momentum);
