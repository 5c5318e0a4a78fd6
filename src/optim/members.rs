//! What every built-in optimizer keeps: its parameters in their groups, each one's state, and the learning rate.

use crate::{
    Buffer, DType, Device, Module, Param, Result, StateDict, Tensor,
    graph::Value,
    nn::check_fit,
    origin::{enter, require},
    runtime::{self, Journaled},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Parameters with settings of their own, for an optimizer's `group`.
#[derive(Debug)]
#[must_use]
pub struct ParamGroup {
    parameters: Vec<Param>,
    settings: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Settings {
    lr_scale: f64,
    weight_decay: Option<f64>,
}

impl ParamGroup {
    /// With the optimizer's own settings. A parameter that the optimizer already has moves to this group.
    pub fn new(parameters: Vec<Param>) -> ParamGroup {
        ParamGroup { parameters, settings: Settings { lr_scale: 1.0, weight_decay: None } }
    }

    /// The group's learning rate, as a multiple of the optimizer's.
    #[track_caller]
    pub fn lr_scale(mut self, scale: f64) -> ParamGroup {
        self.settings.lr_scale = non_negative("lr_scale", scale);
        self
    }

    /// The group's weight decay.
    #[track_caller]
    pub fn weight_decay(mut self, decay: f64) -> ParamGroup {
        self.settings.weight_decay = Some(non_negative("weight_decay", decay));
        self
    }
}

#[track_caller]
pub(super) fn non_negative(name: &'static str, value: f64) -> f64 {
    let _op = enter(name);
    require!(value >= 0.0 && value.is_finite(), "{value} is negative or not finite");
    value
}

pub(super) struct Members {
    pub lr: f64,
    pub weight_decay: f64,
    /// PyTorch's names for the tensors that are kept for each parameter.
    pub state_names: &'static [&'static str],
    members: Vec<Member>,
    steps: Arc<StepCounts>,
}

struct Member {
    parameter: Param,
    settings: Settings,
    /// Made at its first use.
    state: Vec<Buffer>,
}

/// The settings of one parameter's update.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Schedule {
    pub lr: f64,
    pub weight_decay: f64,
    /// From one.
    pub step: f64,
}

/// How often each parameter has been updated, and had been before the step under way.
#[derive(Default)]
struct StepCounts(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    now: Vec<i64>,
    before: Vec<i64>,
    journal: Option<usize>,
}

impl Journaled for StepCounts {
    fn current(&self) -> Option<Value> {
        None
    }

    fn settle(&self, holds: bool) {
        let Counts { now, before, journal } = &mut *self.0.lock();
        if holds {
            before.clone_from(now)
        } else {
            now.iter_mut().zip(before).for_each(|(now, before)| *now = *before)
        }
        *journal = None;
    }
}

impl Members {
    #[track_caller]
    pub fn new(parameters: Vec<Param>, lr: f64, weight_decay: f64, state_names: &'static [&'static str]) -> Members {
        let lr = non_negative("lr", lr);
        let mut members = Members { lr, weight_decay, state_names, members: Vec::new(), steps: Arc::default() };
        members.add(ParamGroup::new(parameters));
        members
    }

    pub fn add(&mut self, ParamGroup { parameters, settings }: ParamGroup) {
        let mut places: FxHashMap<usize, usize> = self.parameters().iter().map(Param::identity).zip(0..).collect();
        for parameter in parameters {
            let place = *places.entry(parameter.identity()).or_insert(self.members.len());
            match self.members.get_mut(place) {
                Some(member) => member.settings = settings,
                None => self.members.push(Member { parameter, settings, state: Vec::new() }),
            }
        }
        let Counts { now, before, .. } = &mut *self.steps.0.lock();
        [now, before].into_iter().for_each(|counts| counts.resize(self.members.len(), 0));
    }

    pub fn parameters(&self) -> Vec<Param> {
        self.members.iter().map(|member| member.parameter.clone()).collect()
    }

    /// Whether any parameter has a weight decay.
    pub fn decays(&self) -> bool {
        self.members.iter().any(|member| member.settings.weight_decay.unwrap_or(self.weight_decay) != 0.0)
    }

    /// Sets each parameter that has a gradient to `rule(value, gradient, state, numbers)`.
    ///
    /// Parameters with the same schedule share one set of `numbers`, which keeps a step's graph small.
    pub fn update<const N: usize>(
        &mut self,
        numbers: impl Fn(Schedule) -> [f64; N],
        rule: impl Fn(&Tensor, &Tensor, &[Buffer], &[Tensor; N]) -> Tensor,
    ) {
        let mut counts = self.steps.0.lock();
        runtime::note_change(&self.steps, &mut counts.journal);
        type Key = (Settings, i64, DType, Device);
        let mut shared: Vec<(Key, [Tensor; N])> = Vec::new();
        for (member, step) in self.members.iter_mut().zip(&mut counts.now) {
            let (value, Some(gradient)) = (member.parameter.tensor(), member.parameter.grad()) else { continue };
            *step += 1;
            let (settings, dtype, device) = (member.settings, value.dtype().computed_in(), value.device());
            let key = (settings, *step, dtype, device);
            let at = shared.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
                let (lr, weight_decay) =
                    (self.lr * settings.lr_scale, settings.weight_decay.unwrap_or(self.weight_decay));
                let numbers = numbers(Schedule { lr, weight_decay, step: *step as f64 });
                shared.push((key, numbers.map(|number| Tensor::new(Value::scalar(number, &[], dtype, device)))));
                shared.len() - 1
            });
            member.prepare_state(self.state_names.len());
            member.parameter.set(rule(&value, &gradient, &member.state, &shared[at].1));
        }
    }

    /// `lr`, then `N.step` and `N.name` for the Nth parameter.
    pub fn state_dict(&self) -> StateDict {
        let mut state = StateDict::from([("lr".to_owned(), Tensor::from_data(vec![self.lr], []))]);
        for (index, (member, &step)) in self.members.iter().zip(&self.steps.0.lock().now).enumerate() {
            state.insert(format!("{index}.step"), Tensor::from_data(vec![step], []));
            for (at, name) in self.state_names.iter().enumerate() {
                state.insert(
                    format!("{index}.{name}"),
                    member.state.get(at).map_or_else(|| member.zeros(), Buffer::tensor),
                );
            }
        }
        state
    }

    pub fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        let lr = state["lr"].try_to_data::<f64>()?[0];
        let steps = (0..self.members.len()).map(|index| Ok(state[&format!("{index}.step")].try_to_data::<i64>()?[0]));
        let steps: Vec<i64> = steps.collect::<Result<_>>()?;
        for (index, member) in self.members.iter_mut().enumerate() {
            member.state =
                self.state_names.iter().map(|name| Buffer::new(state[&format!("{index}.{name}")].clone())).collect();
        }
        let mut counts = self.steps.0.lock();
        (self.lr, counts.now, counts.before) = (lr, steps.clone(), steps);
        Ok(())
    }
}

impl Member {
    /// The state of a half is kept in `f32`.
    fn zeros(&self) -> Tensor {
        Tensor::zeros_like(&self.parameter.tensor()).widened()
    }

    /// Makes the state, or has it follow a parameter that has moved.
    fn prepare_state(&mut self, count: usize) {
        let value = self.parameter.tensor();
        let (dtype, device) = (value.dtype().computed_in(), value.device());
        while self.state.len() < count {
            self.state.push(Buffer::new(self.zeros()));
        }
        for buffer in
            self.state.iter().filter(|buffer| (buffer.tensor().dtype(), buffer.tensor().device()) != (dtype, device))
        {
            Module::to(buffer, device).to_dtype(dtype);
        }
    }
}

/// Implements the builders that all optimizers have, and all of `Optimizer` but for the rule in `self.record_update`.
macro_rules! optimizer {
    ($name:ident) => {
        impl $name {
            /// The weight decay of the parameters whose group has none of its own.
            #[must_use]
            #[track_caller]
            pub fn weight_decay(mut self, decay: f64) -> $name {
                self.members.weight_decay = $crate::optim::members::non_negative("weight_decay", decay);
                self
            }

            /// Adds parameters with settings of their own.
            #[must_use]
            pub fn group(mut self, group: $crate::ParamGroup) -> $name {
                self.members.add(group);
                self
            }
        }

        impl $crate::Optimizer for $name {
            fn update(&mut self) {
                self.record_update();
            }

            fn parameters(&self) -> Vec<$crate::Param> {
                self.members.parameters()
            }

            fn lr(&self) -> f64 {
                self.members.lr
            }

            #[track_caller]
            fn set_lr(&mut self, lr: f64) {
                self.members.lr = $crate::optim::members::non_negative("set_lr", lr);
            }

            fn state_dict(&self) -> $crate::StateDict {
                self.members.state_dict()
            }

            fn load_state_dict(&mut self, state: &$crate::StateDict) -> $crate::Result<()> {
                self.members.load_state_dict(state)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).field("lr", &self.members.lr).finish_non_exhaustive()
            }
        }
    };
}

pub(super) use optimizer;
