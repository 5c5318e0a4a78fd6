//! What every built-in optimizer keeps: its parameters in their groups, each one's state, and the learning rate.

use super::{
    amount::Amount,
    checks::non_negative,
    rows::{self, IdleRows},
};
use crate::{
    Buffer, DType, Device, Error, Param, Result, StateDict, Tensor,
    graph::Value,
    nn::{check_fit, condition, with_condition},
    runtime::{self, Journaled},
    tensor::SparseRows,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::sync::Arc;

type Numbers<T> = SmallVec<[T; 8]>;
/// From a value, its gradient, its state and the numbers to the next value.
type Rule<'a> = dyn Fn(&Tensor, &Tensor, &[Buffer], &[Tensor]) -> Tensor + 'a;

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

pub(super) struct Members {
    pub lr: f64,
    pub initial_lr: f64,
    pub weight_decay: f64,
    /// PyTorch's names for the tensors that are kept for each parameter.
    pub state_names: Vec<&'static str>,
    pub grad_scale: Option<f64>,
    /// The least and the greatest weight.
    pub bounds: Option<[f64; 2]>,
    pub idle_rows: IdleRows,
    members: Vec<Member>,
    steps: Arc<StepCounts>,
}

struct Member {
    parameter: Param,
    settings: Settings,
    /// Made at its first use.
    state: Vec<Buffer>,
    /// How many of its counted steps a loss scaler has skipped.
    skipped: Option<Buffer>,
}

/// The settings of one parameter's update.
pub(super) struct Rates {
    pub lr: f64,
    pub weight_decay: f64,
    /// From one.
    pub step: Amount,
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
    fn to_compute(&self) -> Option<Value> {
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
    pub fn new(parameters: Vec<Param>, lr: f64, weight_decay: f64, state_names: &[&'static str]) -> Members {
        let (lr, state_names, steps) = (non_negative("lr", lr), state_names.to_vec(), Arc::default());
        let mut members = Members {
            lr,
            initial_lr: lr,
            weight_decay,
            state_names,
            grad_scale: None,
            bounds: None,
            idle_rows: IdleRows::Move,
            members: Vec::new(),
            steps,
        };
        members.add(ParamGroup::new(parameters));
        members
    }

    pub fn add(&mut self, ParamGroup { parameters, settings }: ParamGroup) {
        let mut places: FxHashMap<usize, usize> = self.parameters().iter().map(Param::identity).zip(0..).collect();
        for parameter in parameters {
            let place = *places.entry(parameter.identity()).or_insert(self.members.len());
            match self.members.get_mut(place) {
                Some(member) => member.settings = settings,
                None => self.members.push(Member { parameter, settings, state: Vec::new(), skipped: None }),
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

    /// Sets each parameter that has a gradient to `rule(value, gradient, state, numbers)`, in the value's dtype.
    ///
    /// Parameters with the same rates share one set of `numbers`, which keeps a step's graph small.
    pub fn update<const N: usize>(
        &mut self,
        numbers: impl Fn(Rates) -> [Amount; N],
        rule: impl Fn(&Tensor, &Tensor, &[Buffer], &[Tensor; N]) -> Tensor,
    ) {
        self.update_by(&|rates| numbers(rates).into_iter().collect(), &|value, gradient, state, numbers| {
            rule(value, gradient, state, numbers.first_chunk().expect("each amount is a tensor"))
        });
    }

    fn update_by(&mut self, numbers: &dyn Fn(Rates) -> Numbers<Amount>, rule: &Rule<'_>) {
        runtime::begin_step();
        let mut counts = self.steps.0.lock();
        // In a loop that updates and never steps, it is reads that compute each update, and then it cannot be undone.
        let is_computed = |member: &Member| member.parameter.tensor().value.pending_op().is_none();
        if counts.journal.is_some() && self.members.iter().all(is_computed) {
            counts.before = counts.now.clone();
        }
        runtime::note_change(&self.steps, &mut counts.journal);
        let (mut shared, mut skip_counts) = (Vec::new(), Vec::new());
        for (member, step) in self.members.iter_mut().zip(&mut counts.now) {
            let (value, Some(gradient)) = (member.parameter.tensor(), member.parameter.grad()) else { continue };
            *step += 1;
            let (settings, dtype, device) = (member.settings, value.dtype().computed_in(), value.device());
            let skipped = member.count_skip(device, &mut skip_counts);
            let key = (settings, *step, skipped.as_ref().map(|skipped| skipped.value.sequence), dtype, device);
            let at = shared.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
                let (lr, weight_decay) =
                    (self.lr * settings.lr_scale, settings.weight_decay.unwrap_or(self.weight_decay));
                let taken = match (skipped, condition()) {
                    (Some(skipped), _) => Amount::OnDevice((-skipped + *step).to_dtype(dtype)),
                    // The same arithmetic as in the steps that follow, so that resuming changes no bit.
                    (None, Some(_)) => Amount::OnDevice(Amount::Known(*step as f64).into_tensor(dtype, device)),
                    (None, None) => Amount::Known(*step as f64),
                };
                let numbers = numbers(Rates { lr, weight_decay, step: taken });
                shared.push((
                    key,
                    Numbers::from_iter(numbers.into_iter().map(|number| number.into_tensor(dtype, device))),
                ));
                shared.len() - 1
            });
            member.prepare_state(&value, self.state_names.len());
            let rule = |value: &Tensor, gradient: &Tensor, state: &[Buffer]| match self.grad_scale {
                Some(factor) => rule(value, &(gradient.widened() * factor), state, &shared[at].1),
                None => rule(value, gradient, state, &shared[at].1),
            };
            let decays = settings.weight_decay.unwrap_or(self.weight_decay) != 0.0;
            let spares_rows = self.idle_rows != IdleRows::Move && !decays && self.bounds.is_none();
            if let Some(sparse) = spares_rows.then(|| SparseRows::of(&gradient)).flatten() {
                rows::update(&member.parameter, &member.state, &sparse, self.idle_rows, rule);
                continue;
            }
            let next = rule(&value, &gradient, &member.state);
            let next = self.bounds.into_iter().fold(next, |next, [lo, hi]| next.clamp(lo, hi));
            member.parameter.set(next.to_dtype(value.dtype()));
        }
    }

    /// `lr`, then `N.step` and `N.name` for the Nth parameter.
    pub fn state_dict(&self) -> StateDict {
        let mut state = StateDict::from([("lr".to_owned(), Tensor::from_data(vec![self.lr], []))]);
        for (index, (member, &step)) in self.members.iter().zip(&self.steps.0.lock().now).enumerate() {
            // A count that has failed stays an error in the result, and does not keep another state from being loaded.
            let skipped = member.skipped.iter().map(|skipped| skipped.tensor().to(Device::Cpu));
            let taken = skipped.fold(Tensor::from_data(vec![step], []), |steps, skipped| steps - skipped);
            state.insert(format!("{index}.step"), member.parameter.shown_state(taken));
            for (at, name) in self.state_names.iter().enumerate() {
                state.insert(
                    format!("{index}.{name}"),
                    member.parameter.shown_state(member.state.get(at).map_or_else(|| member.zeros(), Buffer::tensor)),
                );
            }
        }
        state
    }

    pub fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        let lr = state["lr"].try_to_data::<f64>()?[0];
        let is_own: Vec<bool> = self.members.iter().map(|member| !member.parameter.is_foreign()).collect();
        let step = |index: usize| Ok(state[&format!("{index}.step")].try_to_data::<i64>()?[0]);
        let steps = (0..self.members.len()).map(|index| if is_own[index] { step(index) } else { Ok(0) });
        let steps: Vec<i64> = steps.collect::<Result<_>>()?;
        if !(lr >= 0.0 && lr.is_finite() && steps.iter().all(|step| (0..1 << 62).contains(step))) {
            return Err(Error::impossible_state("the learning rate or a step count"));
        }
        for (index, member) in self.members.iter_mut().enumerate().filter(|(index, _)| is_own[*index]) {
            member.skipped = None;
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
    fn prepare_state(&mut self, value: &Tensor, count: usize) {
        let (dtype, device) = (value.dtype().computed_in(), value.device());
        while self.state.len() < count {
            // Left a fill, it would give the first step a plan of its own. But filters get their layout only in that step.
            let stored = (value.ndim() <= 2).then(|| runtime::zeros_beside(&value.value, dtype)).flatten();
            self.state.push(Buffer::new(stored.map_or_else(|| self.zeros(), Tensor::new)));
        }
        self.state.iter().for_each(|buffer| follow(buffer, dtype, device));
    }

    /// The steps that were skipped before this one, if any may have been. `counts` holds this step's new counts by the
    /// old ones, so that parameters which have always stepped together go on sharing one.
    fn count_skip(&mut self, device: Device, counts: &mut Vec<(Option<u64>, Device, Tensor)>) -> Option<Tensor> {
        self.skipped.iter().for_each(|skipped| follow(skipped, DType::I32, device));
        let earlier = self.skipped.as_ref().map(Buffer::tensor);
        let Some(holds) = condition() else { return earlier };
        let none = || Tensor::new(Value::constant(0, &[], DType::I32, device));
        let key = earlier.as_ref().map(|earlier| earlier.value.sequence);
        let at = counts.iter().position(|known| (known.0, known.1) == (key, device)).unwrap_or_else(|| {
            let skip = holds.to(device).logical_not().to_dtype(DType::I32);
            counts.push((key, device, earlier.clone().unwrap_or_else(none) + skip));
            counts.len() - 1
        });
        let skipped = self.skipped.get_or_insert_with(|| Buffer::new(none()));
        with_condition(None, || skipped.set(counts[at].2.clone()));
        earlier
    }
}

/// Moves and casts state, to keep it beside a parameter that has been moved or cast.
pub(super) fn follow(state: &Buffer, dtype: DType, device: Device) {
    let value = state.tensor();
    if (value.dtype(), value.device()) != (dtype, device) {
        // Cast on the CPU if it passes through there, which has every dtype.
        let value =
            if device == Device::Cpu { value.to(device).to_dtype(dtype) } else { value.to_dtype(dtype).to(device) };
        state.replace(&value);
    }
}

/// The gradient in `f32` at least, plus that of an L2 penalty.
pub(super) fn penalised(gradient: &Tensor, value: &Tensor, decay: Option<&Tensor>) -> Tensor {
    decay.into_iter().fold(gradient.widened(), |gradient, decay| gradient + value.widened() * decay)
}
