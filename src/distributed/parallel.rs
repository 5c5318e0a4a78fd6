//! Data parallelism: every rank has the whole model and a part of each batch.

use super::{ProcessGroup, ReduceOp, buckets, group::wide};
use crate::{
    Error, Module, Optimizer, Param, Result, StateDict, Tensor, backend::collective::Collective, error::OrPanic,
    nn::variables, origin::enter, runtime,
};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::{
    fmt,
    hash::BuildHasher,
    sync::{Arc, Weak},
};

/// Steps as another optimizer does, with each gradient averaged over the ranks.
///
/// The gradients are averaged once, by the first of [`clip_grad_norm`](crate::clip_grad_norm),
/// [`clip_grad_value`](crate::clip_grad_value), [`GradScaler::unscale`](crate::GradScaler::unscale) and the step. So
/// `backward` never communicates, and accumulating over several batches costs nothing more. A trained parameter that has
/// no gradient on a rank counts as zeros there.
///
/// Its state dict is the inner optimizer's, so a checkpoint resumes with any number of ranks. In a group of one it does
/// nothing.
pub struct DataParallel<O> {
    inner: O,
    replicas: Option<Arc<Replicas>>,
}

/// The parameters that each rank has a copy of.
struct Replicas {
    group: ProcessGroup,
    parameters: Vec<Param>,
    identities: FxHashSet<usize>,
    state: Mutex<Averaging>,
}

#[derive(Default)]
struct Averaging {
    /// Which values the gradients were when they were last the same on all ranks.
    shared: Vec<Option<u64>>,
    /// Met where there was no caller to tell. It fails the step.
    error: Option<Error>,
    /// The other ranks have taken an update that this one had no memory for.
    is_behind: bool,
}

/// Clipping is given parameters and no optimizer, and finds their replicas here.
static ALL: Mutex<Vec<Weak<Replicas>>> = Mutex::new(Vec::new());

fn replicas_of(parameters: &[Param]) -> Vec<Arc<Replicas>> {
    let all: Vec<Arc<Replicas>> = ALL.lock().iter().filter_map(Weak::upgrade).collect();
    let has_any = |replicas: &Arc<Replicas>| parameters.iter().any(|own| replicas.identities.contains(&own.identity()));
    all.into_iter().filter(has_any).collect()
}

/// The group that trains these parameters.
pub(crate) fn group_of(parameters: &[Param]) -> ProcessGroup {
    replicas_of(parameters).first().map_or(ProcessGroup::ALONE, |replicas| replicas.group.clone())
}

/// Averages the gradients of those that are replicated. What the caller then makes of them, while it holds the result,
/// is the same on all ranks and is not averaged again.
#[track_caller]
pub(crate) fn averaged(parameters: &[Param]) -> Averaged {
    let all = replicas_of(parameters);
    for replicas in &all {
        replicas.average();
    }
    Averaged(all)
}

#[must_use]
pub(crate) struct Averaged(Vec<Arc<Replicas>>);

/// Runs an optimizer's `step`, once the gradients of its replicated parameters are averaged.
#[track_caller]
pub(crate) fn in_step<O: Optimizer + ?Sized>(optimizer: &mut O, step: impl FnOnce(&mut O) -> Result<()>) -> Result<()> {
    if ALL.lock().is_empty() {
        return step(optimizer);
    }
    let all = replicas_of(&optimizer.parameters());
    for replicas in &all {
        replicas.try_average()?;
    }
    let result = step(optimizer);
    for mut state in all.iter().map(|replicas| replicas.state.lock()) {
        state.shared.clear();
        state.is_behind |= matches!(result, Err(Error::OutOfMemory { .. }));
    }
    result
}

impl Drop for Averaged {
    fn drop(&mut self) {
        self.0.iter().for_each(|replicas| replicas.state.lock().shared = replicas.gradients());
    }
}

impl Replicas {
    fn gradients(&self) -> Vec<Option<u64>> {
        self.parameters.iter().map(|parameter| Some(parameter.grad()?.value.sequence)).collect()
    }

    #[track_caller]
    fn try_average(&self) -> Result<()> {
        self.average();
        let mut state = self.state.lock();
        if state.is_behind {
            let reason = "this rank had no memory for an update that the others took: resume from a checkpoint";
            return Err(Error::Distributed { reason: reason.to_owned() });
        }
        state.error.take().map_or(Ok(()), Err).inspect_err(|_| state.shared.clear())
    }

    #[track_caller]
    fn average(&self) {
        let mut state = self.state.lock();
        if state.is_behind || state.error.is_some() || state.shared == self.gradients() {
            return;
        }
        let trained: Vec<&Param> = self.parameters.iter().filter(|own| own.tensor().requires_grad()).collect();
        let take = |parameter: &&Param| {
            let gradient = parameter.grad().unwrap_or_else(|| Tensor::zeros_like(&parameter.tensor()));
            parameter.set_grad(None);
            gradient.to_dtype(wide(gradient.dtype()))
        };
        // As a step, so that the loss and the running statistics come from the same forward pass.
        let mean = Collective::AllReduce(ReduceOp::Mean);
        match buckets::exchange(&self.group, mean, trained.iter().map(take).collect(), runtime::step_with) {
            Ok(means) => {
                for (parameter, mean) in trained.into_iter().zip(means) {
                    parameter.set_grad(Some(mean.to_dtype(parameter.tensor().dtype())));
                }
                state.shared = self.gradients();
            }
            Err(error) => state.error = Some(error),
        }
    }
}

impl<O: Optimizer> DataParallel<O> {
    /// Gives every rank the parameters and buffers of rank 0's `model`, which must be on the group's device.
    #[track_caller]
    pub fn new(inner: O, model: &(impl Module + ?Sized), group: &ProcessGroup) -> Result<DataParallel<O>> {
        let _op = enter("DataParallel::new");
        if group.world_size() == 1 {
            return Ok(DataParallel { inner, replicas: None });
        }
        let mut identities = FxHashSet::default();
        let parameters: Vec<Param> =
            inner.parameters().into_iter().filter(|own| identities.insert(own.identity())).collect();
        let mut seen = FxHashSet::default();
        let state = variables(model).into_iter().map(|(_, variable)| variable);
        let state = state.chain(parameters.iter().map(|parameter| parameter.variable.clone()));
        let state: Vec<_> = state.filter(|variable| seen.insert(Arc::as_ptr(variable))).collect();

        let tensors: Vec<Tensor> = state.iter().map(|variable| variable.tensor()).collect();
        let layout: Vec<_> = tensors.iter().map(|own| (own.shape(), own.dtype(), own.requires_grad())).collect();
        if !group.all_have(FxBuildHasher.hash_one((layout, parameters.len())) as u32)? {
            let reason = "the ranks' models differ in their shapes, their dtypes or what is trained".to_owned();
            return Err(Error::Distributed { reason });
        }
        let start = |values: &[_]| runtime::start(values, 0);
        for (variable, view) in
            state.iter().zip(buckets::exchange(group, Collective::Broadcast { root: 0 }, tensors, start)?)
        {
            variable.replace(&Tensor::untracked(view.value.contiguous()));
        }
        start(&state.iter().map(|variable| variable.tensor().value).collect::<Vec<_>>())?;

        let replicas = Arc::new(Replicas { group: group.clone(), parameters, identities, state: Mutex::default() });
        let mut all = ALL.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&replicas));
        Ok(DataParallel { inner, replicas: Some(replicas) })
    }

    /// Averages the gradients now, for code of your own that reads them. After an error they are cleared.
    #[track_caller]
    pub fn average_gradients(&self) -> Result<()> {
        let _op = enter("average_gradients");
        self.replicas.as_deref().map_or(Ok(()), Replicas::try_average)
    }
}

impl<O: Optimizer> Optimizer for DataParallel<O> {
    fn update(&mut self) {
        self.average_gradients().or_panic();
        // A rank with no gradient at all must still join the next step's collectives.
        self.replicas.iter().for_each(|replicas| replicas.state.lock().shared.clear());
        self.inner.update();
    }

    fn parameters(&self) -> Vec<Param> {
        self.inner.parameters()
    }

    fn lr(&self) -> f64 {
        self.inner.lr()
    }

    fn set_lr(&mut self, lr: f64) {
        self.inner.set_lr(lr);
    }

    fn state_dict(&self) -> StateDict {
        self.inner.state_dict()
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        self.inner.load_state_dict(state)
    }

    fn zero_grad(&mut self) {
        self.inner.zero_grad();
    }

    fn try_step(&mut self) -> Result<()> {
        in_step(&mut self.inner, O::try_step)
    }
}

impl<O: fmt::Debug> fmt::Debug for DataParallel<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DataParallel").field(&self.inner).finish()
    }
}
