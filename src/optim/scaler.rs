//! Loss scaling, which keeps small `f16` gradients from rounding to zero.

use super::{
    Optimizer,
    builders::settings,
    hooks::{in_step, prepared},
    members::follow,
};
use crate::{
    Buffer, DType, Param, Result, StateDict, Tensor,
    error::OrPanic,
    nn::{check_fit, condition, with_condition},
    no_grad,
    origin::{enter, require},
    runtime,
};

/// Scales the loss up and the gradients back down. It skips a step whose gradients overflowed and lowers the scale, and
/// raises the scale after a run of good steps.
///
/// It decides all that on the device, so a step never waits and is always the same plan. A skipped step leaves each
/// `Param` and `Buffer` that the optimizer sets as it was, and the built-in optimizers do not count it.
///
/// ```text
/// scaler.scale(&loss).backward();
/// scaler.step(&mut optimizer);
/// scaler.update();
/// ```
#[derive(Debug)]
pub struct GradScaler {
    scale: Buffer,
    good_steps: Buffer,
    growth_factor: f64,
    backoff_factor: f64,
    growth_interval: usize,
    /// Since the last `update`.
    checks: Vec<Check>,
}

#[derive(Debug)]
struct Check {
    /// An optimizer is known by its first parameter.
    optimizer: Option<usize>,
    is_finite: Tensor,
    stepped: bool,
}

settings! {
    GradScaler:
    /// What the scale is multiplied by after a run of good steps.
    growth_factor(f64) non_negative;
    /// What the scale is multiplied by after an overflow.
    backoff_factor(f64) fraction;
    /// The length of that run.
    growth_interval(usize);
}

impl GradScaler {
    /// Starts at 65,536, halves after an overflow, and doubles after 2,000 steps without one.
    pub fn new() -> GradScaler {
        let (scale, good_steps) = (Tensor::from_vec(vec![65536.0], []), Tensor::from_data(vec![0i32], []));
        let [scale, good_steps] = [scale, good_steps].map(Buffer::new);
        GradScaler {
            scale,
            good_steps,
            growth_factor: 2.0,
            backoff_factor: 0.5,
            growth_interval: 2000,
            checks: Vec::new(),
        }
    }

    /// The first scale.
    #[must_use]
    #[track_caller]
    pub fn init_scale(self, scale: f64) -> GradScaler {
        let _op = enter("init_scale");
        require!((scale as f32).is_normal() && scale > 0.0, "{scale} is not a positive number that f32 can hold");
        GradScaler { scale: Buffer::new(Tensor::from_vec(vec![scale as f32], [])), ..self }
    }

    /// The loss times the scale, in `f32` at least.
    #[track_caller]
    pub fn scale(&self, loss: &Tensor) -> Tensor {
        let _op = enter("GradScaler::scale");
        follow(&self.scale, DType::F32, loss.device());
        loss.widened() * self.scale.tensor()
    }

    /// The scale. This waits for the device.
    #[track_caller]
    pub fn get_scale(&self) -> f64 {
        self.scale.tensor().item()
    }

    /// Divides the optimizer's gradients by the scale, so that they can be clipped or read. Otherwise `step` does it.
    #[track_caller]
    pub fn unscale(&mut self, optimizer: &(impl Optimizer + ?Sized)) {
        let (_op, parameters) = (enter("GradScaler::unscale"), optimizer.parameters());
        require!(
            self.find(&parameters).is_none(),
            "these gradients are unscaled already. Call `update` after each `step`"
        );
        let (prepared, scale) = (prepared(&parameters), self.scale.tensor());
        let (inverse, mut flaws) = (scale.reciprocal(), Vec::new());
        for parameter in &parameters {
            let Some(gradient) = parameter.grad() else { continue };
            flaws.push((parameter, gradient.isfinite().all().logical_not()));
            parameter.set_grad(Some((gradient.widened() * inverse.to(gradient.device())).to_dtype(gradient.dtype())));
        }
        let finite = prepared.pooled(flaws).into_iter().map(|flaws| flaws.logical_not().to(scale.device()));
        let finite: Vec<Tensor> = finite.chain([Tensor::ones_like(&scale).to_dtype(DType::Bool)]).collect();
        let (optimizer, is_finite) = (parameters.first().map(Param::identity), Tensor::stack(&finite, 0).all());
        self.checks.push(Check { optimizer, is_finite, stepped: false });
    }

    fn find(&self, parameters: &[Param]) -> Option<usize> {
        self.checks.iter().position(|check| check.optimizer == parameters.first().map(Param::identity))
    }

    /// [`Optimizer::try_step`] with the gradients unscaled, unless one of them is not finite.
    #[track_caller]
    pub fn try_step(&mut self, optimizer: &mut (impl Optimizer + ?Sized)) -> Result<()> {
        let (scope, at) = (enter("GradScaler::step"), self.find(&optimizer.parameters()));
        if at.is_none() {
            self.unscale(optimizer);
        }
        let at = at.unwrap_or(self.checks.len() - 1);
        let check = &mut self.checks[at];
        require!(!check.stepped, "this optimizer has stepped already. Call `update` after each `step`");
        check.stepped = true;
        let holds = condition().into_iter().fold(check.is_finite.clone(), |own, outer| own.logical_and(outer));
        let stepped = in_step(optimizer, |optimizer| {
            with_condition(Some(holds), || no_grad(|| optimizer.update()));
            drop(scope);
            runtime::step()
        });
        stepped.inspect_err(|_| drop(self.checks.remove(at)))
    }

    /// As [`try_step`](GradScaler::try_step), but panics on an error.
    #[track_caller]
    pub fn step(&mut self, optimizer: &mut (impl Optimizer + ?Sized)) {
        self.try_step(optimizer).or_panic();
    }

    /// Adjusts the scale. Call it once every optimizer has stepped.
    #[track_caller]
    pub fn update(&mut self) {
        let _op = enter("GradScaler::update");
        require!(!self.checks.is_empty(), "no `step` has been taken since the last `update`");
        let checks: Vec<Tensor> = self.checks.drain(..).map(|check| check.is_finite).collect();
        let (was_finite, scale) = (Tensor::stack(&checks, 0).all(), self.scale.tensor());
        follow(&self.good_steps, DType::I32, scale.device());
        let good_steps = was_finite.if_else(self.good_steps.tensor() + 1, 0);
        let (is_due, grown) = (good_steps.ge(self.growth_interval.min(i32::MAX as usize)), &scale * self.growth_factor);
        let kept = is_due.logical_and(grown.isfinite()).if_else(grown, &scale);
        // This ends a step that has happened, so a failure of the next must not undo it.
        self.scale.replace(&was_finite.if_else(kept, scale * self.backoff_factor));
        self.good_steps.replace(&good_steps.masked_fill(&is_due, 0));
    }

    /// A snapshot of the scale and of the good steps since it last changed.
    pub fn state_dict(&self) -> StateDict {
        StateDict::from([
            ("scale".to_owned(), self.scale.tensor()),
            ("good_steps".to_owned(), self.good_steps.tensor()),
        ])
    }

    /// Loads a [`state_dict`](GradScaler::state_dict), all or nothing.
    pub fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        [self.scale, self.good_steps] = ["scale", "good_steps"].map(|name| Buffer::new(state[name].clone()));
        self.checks.clear();
        Ok(())
    }
}

impl Default for GradScaler {
    fn default() -> GradScaler {
        GradScaler::new()
    }
}
