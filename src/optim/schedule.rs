//! Learning rates as functions of the step. They keep no state, so there is nothing to save.
//!
//! Where PyTorch's scheduler takes an optimizer, the constructor here takes that optimizer's learning rate.

use super::{builders::settings, checks::non_negative};
use crate::origin::{enter, require};
use std::{f64::consts::PI, fmt};

/// The learning rate for each step: `optimizer.set_lr(schedule.lr(step))`.
///
/// An `f64` is a constant schedule, and any `Fn(usize) -> f64` is a schedule too.
pub trait Schedule {
    /// The rate after `step` steps, so the first update uses `lr(0)`.
    fn lr(&self, step: usize) -> f64;

    /// The momentum for that step, if it sets one: see [`Optimizer::set_momentum`](crate::Optimizer::set_momentum).
    fn momentum(&self, _step: usize) -> Option<f64> {
        None
    }

    /// Rises in `steps` equal parts to this schedule's first rate, and then follows it from its start.
    fn warmup(self, steps: usize) -> Warmup<Self>
    where
        Self: Sized,
    {
        Warmup { steps, then: self }
    }
}

impl Schedule for f64 {
    fn lr(&self, _: usize) -> f64 {
        *self
    }
}

impl<F: Fn(usize) -> f64> Schedule for F {
    fn lr(&self, step: usize) -> f64 {
        self(step)
    }
}

impl Schedule for Box<dyn Schedule + '_> {
    fn lr(&self, step: usize) -> f64 {
        (**self).lr(step)
    }

    fn momentum(&self, step: usize) -> Option<f64> {
        (**self).momentum(step)
    }
}

#[track_caller]
fn positive(name: &'static str, steps: usize) -> usize {
    let _op = enter(name);
    require!(steps > 0, "the number of steps must be at least one");
    steps
}

/// From `start` at a `progress` of zero to `end` at one, along half a cosine.
fn cosine(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) * 0.5 * (1.0 + (PI * progress).cos())
}

/// What [`Schedule::warmup`] gives.
#[derive(Clone, Copy, Debug)]
pub struct Warmup<S> {
    steps: usize,
    then: S,
}

impl<S: Schedule> Schedule for Warmup<S> {
    fn lr(&self, step: usize) -> f64 {
        match step.checked_sub(self.steps) {
            Some(step) => self.then.lr(step),
            None => self.then.lr(0) * (step + 1) as f64 / self.steps as f64,
        }
    }

    fn momentum(&self, step: usize) -> Option<f64> {
        self.then.momentum(step.saturating_sub(self.steps))
    }
}

/// A share of the rate at first, and then the whole. For a rate that never changes, use the `f64` itself.
#[derive(Clone, Copy, Debug)]
pub struct ConstantLr {
    lr: f64,
    factor: f64,
    total_iters: usize,
}

impl ConstantLr {
    /// As in PyTorch, a third of the rate for five steps.
    #[track_caller]
    pub fn new(lr: f64) -> ConstantLr {
        ConstantLr { lr: non_negative("lr", lr), factor: 1.0 / 3.0, total_iters: 5 }
    }
}

settings! {
    ConstantLr:
    /// The share at first.
    factor(f64) fraction;
    /// The steps for which it holds.
    total_iters(usize);
}

impl Schedule for ConstantLr {
    fn lr(&self, step: usize) -> f64 {
        if step < self.total_iters { self.lr * self.factor } else { self.lr }
    }
}

/// Multiplies the rate by `gamma` after every `step_size` steps.
#[derive(Clone, Copy, Debug)]
pub struct StepLr {
    lr: f64,
    step_size: usize,
    gamma: f64,
}

impl StepLr {
    /// With a `gamma` of 0.1.
    #[track_caller]
    pub fn new(lr: f64, step_size: usize) -> StepLr {
        StepLr { lr: non_negative("lr", lr), step_size: positive("StepLr::new", step_size), gamma: 0.1 }
    }
}

settings! {
    StepLr:
    /// The factor.
    gamma(f64) non_negative;
}

impl Schedule for StepLr {
    fn lr(&self, step: usize) -> f64 {
        self.lr * self.gamma.powf((step / self.step_size) as f64)
    }
}

/// A straight line from one share of the rate to another, which then holds.
#[derive(Clone, Copy, Debug)]
pub struct LinearLr {
    lr: f64,
    start_factor: f64,
    end_factor: f64,
    total_iters: usize,
}

impl LinearLr {
    /// As in PyTorch, from a third of the rate to the whole in five steps.
    #[track_caller]
    pub fn new(lr: f64) -> LinearLr {
        LinearLr { lr: non_negative("lr", lr), start_factor: 1.0 / 3.0, end_factor: 1.0, total_iters: 5 }
    }
}

settings! {
    LinearLr:
    /// The share at the first step.
    start_factor(f64) non_negative;
    /// The share at the end.
    end_factor(f64) non_negative;
    /// The steps from one to the other.
    total_iters(usize);
}

impl Schedule for LinearLr {
    fn lr(&self, step: usize) -> f64 {
        let progress = if step < self.total_iters { step as f64 / self.total_iters as f64 } else { 1.0 };
        self.lr * (self.start_factor * (1.0 - progress) + self.end_factor * progress)
    }
}

/// Multiplies the rate by `gamma` after every step.
#[derive(Clone, Copy, Debug)]
pub struct ExponentialLr(StepLr);

impl ExponentialLr {
    /// Starts at `lr`.
    #[track_caller]
    pub fn new(lr: f64, gamma: f64) -> ExponentialLr {
        ExponentialLr(StepLr::new(lr, 1).gamma(gamma))
    }
}

impl Schedule for ExponentialLr {
    fn lr(&self, step: usize) -> f64 {
        self.0.lr(step)
    }
}

/// Half a cosine, from the rate down to `eta_min` at step `t_max`. As in PyTorch, it rises again after that.
#[derive(Clone, Copy, Debug)]
pub struct CosineAnnealingLr {
    lr: f64,
    t_max: usize,
    eta_min: f64,
}

impl CosineAnnealingLr {
    /// Down to zero.
    #[track_caller]
    pub fn new(lr: f64, t_max: usize) -> CosineAnnealingLr {
        CosineAnnealingLr { lr: non_negative("lr", lr), t_max: positive("CosineAnnealingLr::new", t_max), eta_min: 0.0 }
    }
}

settings! {
    CosineAnnealingLr:
    /// The least rate.
    eta_min(f64) non_negative;
}

impl Schedule for CosineAnnealingLr {
    fn lr(&self, step: usize) -> f64 {
        cosine(self.lr, self.eta_min, step as f64 / self.t_max as f64)
    }
}

/// A cosine up to `max_lr` and another down, whose last rate then holds (Smith and Topin, 2017).
///
/// Unlike PyTorch's, it leaves momentum alone unless it is asked to [cycle it](OneCycleLr::cycle_momentum).
#[derive(Clone, Copy, Debug)]
pub struct OneCycleLr {
    max_lr: f64,
    total_steps: usize,
    pct_start: f64,
    div_factor: f64,
    final_div_factor: f64,
    three_phase: bool,
    /// At the greatest rate, and at the first.
    momenta: Option<[f64; 2]>,
}

impl OneCycleLr {
    /// Rises from `max_lr / 25` for 30% of the steps, and falls to 1/10,000 of where it began.
    #[track_caller]
    pub fn new(max_lr: f64, total_steps: usize) -> OneCycleLr {
        let (max_lr, total_steps) = (non_negative("max_lr", max_lr), positive("OneCycleLr::new", total_steps));
        OneCycleLr {
            max_lr,
            total_steps,
            pct_start: 0.3,
            div_factor: 25.0,
            final_div_factor: 1e4,
            three_phase: false,
            momenta: None,
        }
    }

    /// Has the momentum fall from `max` to `base` as the rate rises, and rise as it falls. PyTorch's are 0.85 and 0.95.
    #[must_use]
    #[track_caller]
    pub fn cycle_momentum(self, base: f64, max: f64) -> OneCycleLr {
        OneCycleLr {
            momenta: Some([base, max].map(|momentum| super::checks::fraction("cycle_momentum", momentum))),
            ..self
        }
    }

    /// What is `first` at the start, `peak` at the greatest rate and `last` at the end.
    fn between(&self, step: usize, [first, peak, last]: [f64; 3]) -> f64 {
        let (end, top) = (self.total_steps as f64 - 1.0, self.pct_start * self.total_steps as f64 - 1.0);
        let (step, foot) = ((step as f64).min(end), 2.0 * top.max(0.0));
        match step - top {
            ..0.0 => cosine(first, peak, step / top),
            0.0 => peak,
            past if !self.three_phase => cosine(peak, last, past / (end - top)),
            past if step <= foot => cosine(peak, first, past / (foot - top)),
            _ => cosine(first, last, (step - foot) / (end - foot)),
        }
    }
}

settings! {
    OneCycleLr:
    /// The share of the steps in which it rises.
    pct_start(f64) fraction;
    /// The greatest rate over the first.
    div_factor(f64) divisor;
    /// The first rate over the last.
    final_div_factor(f64) divisor;
    /// Whether it first falls as it rose, and only then to the last rate.
    three_phase(bool);
}

impl Schedule for OneCycleLr {
    fn lr(&self, step: usize) -> f64 {
        let first = self.max_lr / self.div_factor;
        self.between(step, [first, self.max_lr, first / self.final_div_factor])
    }

    fn momentum(&self, step: usize) -> Option<f64> {
        self.momenta.map(|[base, max]| self.between(step, [max, base, max]))
    }
}

/// Schedules one after another, each counting from its own start.
pub struct SequentialLr {
    /// Each with its first step.
    stages: Vec<(usize, Box<dyn Schedule + Send + Sync>)>,
}

impl SequentialLr {
    /// Follows `first` until another is added.
    pub fn new(first: impl Schedule + Send + Sync + 'static) -> SequentialLr {
        SequentialLr { stages: vec![(0, Box::new(first))] }
    }

    /// Follows `next` from step `milestone` on.
    #[must_use]
    #[track_caller]
    pub fn then(mut self, milestone: usize, next: impl Schedule + Send + Sync + 'static) -> SequentialLr {
        let (_op, latest) = (enter("SequentialLr::then"), self.stages[self.stages.len() - 1].0);
        require!(milestone >= latest, "the milestone {milestone} comes before the one at {latest}");
        self.stages.push((milestone, Box::new(next)));
        self
    }
}

impl Schedule for SequentialLr {
    fn lr(&self, step: usize) -> f64 {
        let (start, stage) = &self.stages[self.stages.partition_point(|(start, _)| *start <= step) - 1];
        stage.lr(step - start)
    }

    fn momentum(&self, step: usize) -> Option<f64> {
        self.stages.iter().rfind(|(start, _)| *start <= step).and_then(|(start, stage)| stage.momentum(step - start))
    }
}

impl fmt::Debug for SequentialLr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let milestones: Vec<usize> = self.stages[1..].iter().map(|(start, _)| *start).collect();
        f.debug_struct("SequentialLr").field("milestones", &milestones).finish()
    }
}
