//! Gives the ranks the mean of their gradients, before anything uses those.

use super::{ProcessGroup, ReduceOp, buckets, group::wide, weights::ShardedWeights};
use crate::{
    DType, Error, Param, Result, Tensor,
    backend::collective::Collective,
    graph::Value,
    nn::{GradientHook, hooks_of},
    runtime,
    tensor::random,
};
use parking_lot::Mutex;
use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

/// A backward pass is cut into up to so many plans, each of whose gradients travel while the next runs.
const STAGES: usize = 8;

/// The parameters that the ranks train together.
pub(super) struct Replicas {
    pub group: ProcessGroup,
    /// The last of the model first, as a backward pass meets them.
    pub parameters: Vec<Param>,
    /// With their owners, if they are sharded.
    pub owned: Vec<(Param, usize)>,
    pub weights: Option<Arc<ShardedWeights>>,
    /// What gradients travel as, if not in `f32` at least.
    pub narrow: Arc<OnceLock<DType>>,
    pub state: Mutex<Averaging>,
}

#[derive(Default)]
pub(super) struct Averaging {
    /// Which values the gradients were when they were last the same on all ranks.
    shared: Vec<Option<u64>>,
    /// Met where there was no caller to tell. It fails the step.
    error: Option<Error>,
    /// The other ranks have gone on with a step that this one had no memory to finish.
    is_behind: bool,
}

/// What `look` gives for the first of the groups that train these parameters.
fn find<R>(parameters: &[Param], look: impl Fn(&Replicas) -> Option<R>) -> Option<R> {
    hooks_of(parameters).iter().find_map(|hook| look((&**hook as &dyn Any).downcast_ref()?))
}

/// The group that trains these parameters.
pub(crate) fn group_of(parameters: &[Param]) -> ProcessGroup {
    find(parameters, |own| Some(own.group.clone())).unwrap_or(ProcessGroup::ALONE)
}

/// Whether their state is shared out among ranks.
pub(crate) fn is_sharded(parameters: &[Param]) -> bool {
    find(parameters, |own| own.owned.first().map(drop)).is_some()
}

/// Their group, if its ranks' gradients are mixed as each `backward` makes them.
pub(crate) fn mixing_group_of(parameters: &[Param]) -> Option<ProcessGroup> {
    find(parameters, |own| own.weights.as_ref().map(|_| own.group.clone()))
}

/// The next optimizer's state is whole, unless the weights stay sharded.
impl Drop for Replicas {
    fn drop(&mut self) {
        for (parameter, _) in &self.owned {
            parameter.variable.with_placement(|placement| placement.is_foreign &= placement.weights.is_some());
        }
    }
}

impl GradientHook for Replicas {
    fn prepare(&self) {
        let mut state = self.state.lock();
        if state.is_behind || state.error.is_some() || (self.weights.is_none() && state.shared == self.gradients()) {
            return;
        }
        random::begin_training();
        match self
            .weights
            .as_ref()
            .map_or_else(|| self.average(&mut state.is_behind), |weights| weights.finish_backward())
        {
            Ok(()) => state.shared = self.gradients(),
            Err(error) => state.error = Some(error),
        }
    }

    fn try_prepare(&self) -> Result<()> {
        self.prepare();
        let mut state = self.state.lock();
        if state.is_behind {
            let reason = "this rank had no memory to finish a step that the others took: resume from a checkpoint";
            return Err(Error::Distributed { reason: reason.to_owned() });
        }
        state.error.take().map_or(Ok(()), Err).inspect_err(|_| state.shared.clear())
    }

    fn accept(&self) {
        self.state.lock().shared = self.gradients();
    }

    fn shards_gradients(&self) -> bool {
        self.weights.is_some()
    }

    fn total(&self, own: &[Tensor]) -> Tensor {
        let zero = Tensor::zeros([1]).to(self.group.device());
        let terms: Vec<Tensor> =
            own.iter().map(|number| number.to_dtype(DType::F32).reshape([1])).chain([zero]).collect();
        let sum = Tensor::cat(&terms, 0).sum();
        self.group.all_reduce(&sum, ReduceOp::Sum).unwrap_or_else(|error| {
            self.fail(error.clone());
            Tensor::untracked(Value::settled(Err(error), sum.value.shape.clone(), sum.dtype(), sum.device()))
        })
    }

    fn finish(&self, result: Result<()>) -> Result<()> {
        self.forget();
        let mut state = self.state.lock();
        let result = state.error.take().map_or(result, Err);
        state.is_behind |= matches!(result, Err(Error::OutOfMemory { .. }));
        result
    }
}

impl Replicas {
    fn gradients(&self) -> Vec<Option<u64>> {
        self.parameters.iter().map(|parameter| Some(parameter.grad()?.value.sequence)).collect()
    }

    /// A rank with no gradient at all must still join the next step's collectives.
    pub fn forget(&self) {
        self.state.lock().shared.clear();
    }

    /// Fails the step that is under way.
    pub fn fail(&self, error: Error) {
        self.state.lock().error.get_or_insert(error);
    }

    /// A flag for each parameter goes with the gradients, and tells whether any rank had one. A rank that has them all
    /// knows that already, so a usual step neither uploads the flags nor waits to read them.
    #[track_caller]
    fn average(&self, is_behind: &mut bool) -> Result<()> {
        let trained: Vec<&Param> = self.parameters.iter().filter(|own| own.tensor().requires_grad()).collect();
        let sent_as = |dtype: DType| self.narrow.get().copied().unwrap_or(wide(dtype));
        let Some(dtype) = trained.last().map(|last| sent_as(last.tensor().dtype())) else { return Ok(()) };
        let mut is_used: Vec<bool> = trained.iter().map(|parameter| parameter.grad().is_some()).collect();
        let (has_all, count) = (!is_used.contains(&false), trained.len());
        let flags = if has_all { Tensor::ones([count]) } else { Tensor::from_data(is_used.clone(), [count]) };
        let flags = flags.to(self.group.device()).to_dtype(dtype);
        let take = |parameter: &&Param| {
            let gradient = parameter.grad().unwrap_or_else(|| Tensor::zeros_like(&parameter.tensor()));
            parameter.set_grad(None);
            gradient.to_dtype(sent_as(gradient.dtype()))
        };
        let sent = trained.iter().map(take).chain([flags]).collect();
        let mut has_sent = false;
        let start = |values: &[Value], is_last: bool| {
            // As a step, so that the running statistics stand or fall with the gradients.
            let started = if is_last { runtime::step_with(values) } else { runtime::start_gradients(values) };
            *is_behind |= has_sent && matches!(started, Err(Error::OutOfMemory { .. }));
            has_sent = true;
            started
        };
        let means = buckets::exchange(&self.group, Collective::AllReduce(ReduceOp::Mean), (sent, STAGES), start)?;
        if !has_all {
            is_used = means[count].gt(0).try_to_data()?;
        }
        for ((parameter, mean), is_used) in trained.into_iter().zip(means).zip(is_used) {
            parameter.set_grad(is_used.then(|| mean.to_dtype(parameter.tensor().dtype())));
        }
        Ok(())
    }
}
