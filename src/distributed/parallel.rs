//! Data parallelism: every rank has the whole model and a part of each batch.

use super::{ProcessGroup, ReduceOp, buckets, group::wide};
use crate::{
    Error, Module, Optimizer, Param, Result, StateDict, Tensor,
    backend::collective::Collective,
    error::OrPanic,
    nn::Variable,
    nn::{GradientHook, hooks_of, variables},
    optim::in_step,
    origin::enter,
    runtime,
    tensor::Packed,
    tensor::random,
};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::{any::Any, fmt, hash::BuildHasher, sync::Arc};

/// Steps as another optimizer does, with each gradient averaged over the ranks.
///
/// The gradients are averaged once, by the first of [`clip_grad_norm`](crate::clip_grad_norm),
/// [`clip_grad_value`](crate::clip_grad_value), [`GradScaler::unscale`](crate::GradScaler::unscale) and the step. So
/// `backward` never communicates, and accumulating over several batches costs nothing more. A parameter that has no
/// gradient on some ranks counts as zeros there, and one that has none on any rank keeps none.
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

/// The group that trains these parameters.
pub(crate) fn group_of(parameters: &[Param]) -> ProcessGroup {
    let group = |hook: &Arc<dyn GradientHook>| Some((&**hook as &dyn Any).downcast_ref::<Replicas>()?.group.clone());
    hooks_of(parameters).iter().find_map(group).unwrap_or(ProcessGroup::ALONE)
}

impl GradientHook for Replicas {
    fn prepare(&self) {
        let mut state = self.state.lock();
        if state.is_behind || state.error.is_some() || state.shared == self.gradients() {
            return;
        }
        random::begin_training();
        match self.average() {
            Ok(()) => state.shared = self.gradients(),
            Err(error) => state.error = Some(error),
        }
    }

    fn try_prepare(&self) -> Result<()> {
        self.prepare();
        let mut state = self.state.lock();
        if state.is_behind {
            let reason = "this rank had no memory for an update that the others took: resume from a checkpoint";
            return Err(Error::Distributed { reason: reason.to_owned() });
        }
        state.error.take().map_or(Ok(()), Err).inspect_err(|_| state.shared.clear())
    }

    fn accept(&self) {
        self.state.lock().shared = self.gradients();
    }

    fn finish(&self, result: &Result<()>) {
        self.forget();
        self.state.lock().is_behind |= matches!(result, Err(Error::OutOfMemory { .. }));
    }
}

impl Replicas {
    fn gradients(&self) -> Vec<Option<u64>> {
        self.parameters.iter().map(|parameter| Some(parameter.grad()?.value.sequence)).collect()
    }

    /// A rank with no gradient at all must still join the next step's collectives.
    fn forget(&self) {
        self.state.lock().shared.clear();
    }

    /// A flag for each parameter goes with the gradients, and tells whether any rank had one. A rank that has them all
    /// knows that already, so a usual step neither uploads the flags nor waits to read them.
    #[track_caller]
    fn average(&self) -> Result<()> {
        let trained: Vec<&Param> = self.parameters.iter().filter(|own| own.tensor().requires_grad()).collect();
        let Some(dtype) = trained.last().map(|last| wide(last.tensor().dtype())) else { return Ok(()) };
        let mut is_used: Vec<bool> = trained.iter().map(|parameter| parameter.grad().is_some()).collect();
        let (has_all, count) = (!is_used.contains(&false), trained.len());
        let flags = if has_all { Tensor::ones([count]) } else { Tensor::from_data(is_used.clone(), [count]) };
        let flags = flags.to(self.group.device()).to_dtype(dtype);
        let take = |parameter: &&Param| {
            let gradient = parameter.grad().unwrap_or_else(|| Tensor::zeros_like(&parameter.tensor()));
            parameter.set_grad(None);
            gradient.to_dtype(wide(gradient.dtype()))
        };
        let sent = trained.iter().map(take).chain([flags]).collect();
        // As a step, so that the loss and the running statistics come from the same forward pass.
        let means = buckets::exchange(&self.group, Collective::AllReduce(ReduceOp::Mean), sent, runtime::step_with)?;
        if !has_all {
            is_used = means[count].gt(0).try_to_data()?;
        }
        for ((parameter, mean), is_used) in trained.into_iter().zip(means).zip(is_used) {
            parameter.set_grad(is_used.then(|| mean.to_dtype(parameter.tensor().dtype())));
        }
        Ok(())
    }
}

impl<O: Optimizer> DataParallel<O> {
    /// Gives every rank the parameters and buffers of rank 0's `model`, which must be on the group's device.
    ///
    /// From then on each rank [draws random numbers of its own](crate::distributed#random-numbers).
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

        let stored = |variable: &Arc<Variable>| match Packed::behind(&variable.tensor()) {
            Some(packed) => packed.parts().cloned().collect(),
            None => vec![variable.tensor()],
        };
        let tensors: Vec<Tensor> = state.iter().flat_map(stored).collect();
        let layout: Vec<_> = tensors.iter().map(|own| (own.shape(), own.dtype(), own.requires_grad())).collect();
        if !group.all_have(FxBuildHasher.hash_one((layout, parameters.len())) as u32)? {
            let reason = "the ranks' models differ in their shapes, their dtypes or what is trained".to_owned();
            return Err(Error::Distributed { reason });
        }
        let start = |values: &[_]| runtime::start(values, 0);
        let mut views = buckets::exchange(group, Collective::Broadcast { root: 0 }, tensors, start)?.into_iter();
        let mut next = || Tensor::untracked(views.next().expect("each tensor has one").value.contiguous());
        for variable in &state {
            let packed = Packed::behind(&variable.tensor()).map(|packed| packed.with_parts(|_| next()).tensor());
            variable.replace(&packed.unwrap_or_else(&mut next));
        }
        drop(views);
        start(&state.iter().flat_map(stored).map(|tensor| tensor.value).collect::<Vec<_>>())?;

        let replicas = Arc::new(Replicas { group: group.clone(), parameters, state: Mutex::default() });
        replicas.parameters.iter().for_each(|parameter| parameter.add_hook(&replicas));
        random::set_rank(group.rank());
        Ok(DataParallel { inner, replicas: Some(replicas) })
    }

    /// Averages the gradients now, for code of your own that reads them. After an error they are cleared.
    #[track_caller]
    pub fn average_gradients(&self) -> Result<()> {
        let _op = enter("average_gradients");
        self.replicas.as_deref().map_or(Ok(()), Replicas::try_prepare)
    }
}

impl<O: Optimizer> Optimizer for DataParallel<O> {
    fn update(&mut self) {
        self.average_gradients().or_panic();
        self.replicas.iter().for_each(|replicas| replicas.forget());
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

    fn set_momentum(&mut self, momentum: f64) {
        self.inner.set_momentum(momentum);
    }

    fn initial_lr(&self) -> Option<f64> {
        self.inner.initial_lr()
    }

    fn state_dict(&self) -> StateDict {
        self.inner.state_dict()
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        self.inner.load_state_dict(state)
    }

    fn zero_grad(&mut self) {
        self.replicas.iter().for_each(|replicas| replicas.forget());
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
