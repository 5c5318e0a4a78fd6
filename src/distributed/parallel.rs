//! Data parallelism: every rank runs the whole model on a part of each batch.

use super::{
    ProcessGroup, Sharding, buckets, owners,
    replicas::{Replicas, is_sharded},
    weights::ShardedWeights,
};
use crate::{
    DType, Device, Error, Module, Optimizer, Param, Result, StateDict, Tensor,
    backend::collective::Collective,
    error::OrPanic,
    nn::{GradientHook, Variable, buffers, variables},
    optim::{in_step, update_and_start},
    origin::{enter, require},
    runtime,
    tensor::{Packed, random},
};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};
use std::{fmt, hash::BuildHasher, sync::Arc};

/// Steps as another optimizer does, with each gradient averaged over the ranks.
///
/// The gradients are averaged once, by the first of [`clip_grad_norm`](crate::clip_grad_norm),
/// [`clip_grad_value`](crate::clip_grad_value), [`GradScaler::unscale`](crate::GradScaler::unscale) and the step. So
/// `backward` never communicates unless the weights are sharded, and accumulating over several batches costs nothing more. A parameter that has no
/// gradient on some ranks counts as zeros there, and one that has none on any rank keeps none.
///
/// Its state dict is the inner optimizer's, so a checkpoint resumes with any number of ranks. In a group of one it does
/// nothing.
pub struct DataParallel<O> {
    inner: O,
    replicas: Option<Arc<Replicas>>,
}

impl<O: Optimizer> DataParallel<O> {
    /// Gives every rank the parameters and buffers of rank 0's `model`, which must be on the group's device.
    ///
    /// From then on each rank [draws random numbers of its own](crate::distributed#random-numbers).
    #[track_caller]
    pub fn new(inner: O, model: &(impl Module + ?Sized), group: &ProcessGroup) -> Result<DataParallel<O>> {
        let _op = enter("DataParallel::new");
        require_whole(&inner, model);
        DataParallel::join(inner, model, group, None)
    }

    /// As [`new`](DataParallel::new), but each parameter's state is kept by only one rank: see [sharding](crate::distributed#sharding).
    ///
    /// A model that is on the CPU goes to the group's device, and with [`Sharding::All`] is never whole there.
    #[track_caller]
    pub fn sharded(
        inner: O,
        model: &(impl Module + ?Sized),
        group: &ProcessGroup,
        sharding: Sharding,
    ) -> Result<DataParallel<O>> {
        let _op = enter("DataParallel::sharded");
        require_whole(&inner, model);
        let is_on_cpu = model.parameters().iter().all(|parameter| parameter.tensor().device() == Device::Cpu);
        match sharding {
            Sharding::All if group.world_size() > 1 => {
                let _ = (buffers(&model), model.parameters().into_iter().filter(is_quantised).collect::<Vec<_>>())
                    .to(group.device());
            }
            _ if is_on_cpu => _ = Module::to(model, group.device()),
            _ => {}
        }
        DataParallel::join(inner, model, group, Some(sharding))
    }

    #[track_caller]
    fn join(
        inner: O,
        model: &(impl Module + ?Sized),
        group: &ProcessGroup,
        sharding: Option<Sharding>,
    ) -> Result<DataParallel<O>> {
        if group.world_size() == 1 {
            return Ok(DataParallel { inner, replicas: None });
        }
        let (trained, mut seen): (FxHashSet<usize>, _) =
            (inner.parameters().iter().map(Param::identity).collect(), FxHashSet::default());
        let mut all = [model.parameters(), inner.parameters()].concat();
        all.retain(|parameter| seen.insert(parameter.identity()));
        let parameters: Vec<Param> =
            all.iter().rev().filter(|own| trained.contains(&own.identity())).cloned().collect();
        let mut seen = FxHashSet::default();
        let state = variables(&model).into_iter().map(|(_, variable)| variable);
        let state = state.chain(all.iter().map(|parameter| parameter.variable.clone()));
        let mut state: Vec<_> = state.filter(|variable| seen.insert(Arc::as_ptr(variable))).collect();

        let tensors: Vec<Tensor> = state.iter().flat_map(|variable| parts(variable)).collect();
        let layout: Vec<_> = tensors.iter().map(|own| (own.shape(), own.dtype(), own.requires_grad())).collect();
        if !group.all_have(FxBuildHasher.hash_one((layout, parameters.len(), sharding.map(|how| how as u8))) as u32)? {
            let reason = "the ranks' models differ in their shapes, their dtypes or what is trained".to_owned();
            return Err(Error::Distributed { reason });
        }
        drop(tensors);

        let shared_out = match sharding {
            None => Vec::new(),
            Some(Sharding::Optimizer) => parameters.clone(),
            Some(Sharding::All) => all.into_iter().filter(|parameter| !is_quantised(parameter)).collect(),
        };
        let (owned, narrow, mut weights) = (owners::assign(shared_out, group.world_size()), Arc::default(), None);
        owned
            .iter()
            .for_each(|(own, owner)| own.variable.with_placement(|own| own.is_foreign = *owner != group.rank()));
        if sharding == Some(Sharding::All) {
            weights = Some(ShardedWeights::new(group, &owned, Arc::clone(&narrow))?);
            state.retain(|variable| variable.with_placement(|placement| placement.weights.is_none()));
        }
        copy_rank_zero(group, &state)?;

        let replicas =
            Arc::new(Replicas { group: group.clone(), parameters, owned, weights, narrow, state: Mutex::default() });
        let hooked = replicas.parameters.iter().chain(replicas.owned.iter().map(|(parameter, _)| parameter));
        hooked.for_each(|parameter| parameter.add_hook(&replicas));
        random::set_rank(group.rank());
        Ok(DataParallel { inner, replicas: Some(replicas) })
    }

    /// Sends the gradients as `BF16`, which halves the traffic. The mean is then rounded at each rank that it passes.
    ///
    /// # Panics
    /// On any other dtype.
    #[must_use]
    #[track_caller]
    pub fn reduce_in(self, dtype: DType) -> DataParallel<O> {
        let _op = enter("reduce_in");
        require!(dtype == DType::BF16, "only bf16 has the range of a gradient in fewer bits, not {dtype}");
        self.replicas.iter().for_each(|replicas| _ = replicas.narrow.set(dtype));
        self
    }

    /// Averages the gradients now, for code of your own that reads them. After an error they are cleared.
    #[track_caller]
    pub fn average_gradients(&self) -> Result<()> {
        let _op = enter("average_gradients");
        self.replicas.as_deref().map_or(Ok(()), Replicas::try_prepare)
    }
}

#[track_caller]
fn require_whole(optimizer: &impl Optimizer, model: &(impl Module + ?Sized)) {
    let own = optimizer.parameters();
    let is_shared_out =
        is_sharded(&own) || model.parameters().iter().chain(&own).any(|one| one.tensor().value.is_absent);
    require!(!is_shared_out, "these parameters are sharded already. Wrap several optimizers as one `Combined`");
}

fn is_quantised(parameter: &Param) -> bool {
    Packed::behind(&parameter.tensor()).is_some()
}

/// What it has in memory.
fn parts(variable: &Variable) -> Vec<Tensor> {
    Packed::behind(&variable.tensor())
        .map_or_else(|| vec![variable.tensor()], |packed| packed.parts().cloned().collect())
}

#[track_caller]
fn copy_rank_zero(group: &ProcessGroup, state: &[Arc<Variable>]) -> Result<()> {
    let all = || state.iter().flat_map(|variable| parts(variable));
    let start = |values: &[_], _| runtime::start(values, 0);
    let mut views =
        buckets::exchange(group, Collective::Broadcast { root: 0 }, (all().collect(), 1), start)?.into_iter();
    let mut next = || Tensor::untracked(views.next().expect("each tensor has one").value.contiguous());
    for variable in state {
        let packed = Packed::behind(&variable.tensor()).map(|packed| packed.with_parts(|_| next()).tensor());
        variable.replace(&packed.unwrap_or_else(&mut next));
    }
    drop(views);
    runtime::start(&all().map(|tensor| tensor.value).collect::<Vec<_>>(), 0)
}

/// Runs `body` while each sharded weight shows what this rank has of it.
fn opened<R>(replicas: &Option<Arc<Replicas>>, changes: bool, body: impl FnOnce() -> R) -> R {
    match replicas.as_ref().and_then(|replicas| replicas.weights.as_ref()) {
        Some(weights) => weights.open(changes, body),
        None => body(),
    }
}

impl<O: Optimizer> Optimizer for DataParallel<O> {
    fn update(&mut self) {
        self.average_gradients().or_panic();
        self.replicas.iter().for_each(|replicas| replicas.forget());
        match self.replicas.as_deref().filter(|own| own.weights.is_none() && !own.owned.is_empty()) {
            Some(replicas) => {
                let updated = owners::update_shares(&replicas.group, &replicas.owned, || self.inner.update());
                updated.unwrap_or_else(|error| replicas.fail(error));
            }
            None => opened(&self.replicas, true, || self.inner.update()),
        }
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
        opened(&self.replicas, false, || self.inner.state_dict())
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        opened(&self.replicas, false, || self.inner.load_state_dict(state))
    }

    fn zero_grad(&mut self) {
        self.replicas.iter().for_each(|replicas| replicas.forget());
        self.inner.zero_grad();
    }

    fn try_step(&mut self) -> Result<()> {
        match self.replicas.as_ref().is_some_and(|replicas| !replicas.owned.is_empty()) {
            true => update_and_start(self),
            false => in_step(&mut self.inner, O::try_step),
        }
    }
}

impl<O: fmt::Debug> fmt::Debug for DataParallel<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DataParallel").field(&self.inner).finish()
    }
}
