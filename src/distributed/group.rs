//! The processes of one job, and the collectives among them.

use super::{ReduceOp, launcher};
use crate::{
    DType, Device, Element, Result, Tensor,
    backend::collective::Collective,
    error::OrPanic,
    graph::Value,
    layout,
    origin::{enter, require},
    runtime::{self, Peers},
};
use parking_lot::Mutex;
use std::{
    env, fmt,
    sync::{Arc, Weak},
};

/// The processes that a launcher started together, one for each GPU. Without a launcher, this process alone.
///
/// Every rank must call the same collectives in the same order, on tensors of the same shapes and dtypes. A collective
/// starts when it is called, and does not wait. Clones share the group, and the last to be dropped leaves it.
#[derive(Clone)]
pub struct ProcessGroup(Option<Arc<Membership>>);

pub(super) struct Membership {
    pub rank: usize,
    pub world_size: usize,
    pub device: Device,
    pub peers: Box<dyn Peers>,
}

impl ProcessGroup {
    pub(crate) const ALONE: ProcessGroup = ProcessGroup(None);

    /// Finds this process's place from the variables of `torchrun`, `mpirun` or `srun`, and waits for the others.
    ///
    /// A later call gives the same group.
    pub fn join() -> Result<ProcessGroup> {
        static JOINED: Mutex<Weak<Membership>> = Mutex::new(Weak::new());
        let mut joined = JOINED.lock();
        if let Some(membership) = joined.upgrade() {
            return Ok(ProcessGroup(Some(membership)));
        }
        let variable = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
        let Some(rendezvous) = launcher::rendezvous(variable)? else { return Ok(ProcessGroup::ALONE) };
        let (device, peers) = runtime::join(&rendezvous)?;
        let group =
            ProcessGroup::of(Membership { rank: rendezvous.rank, world_size: rendezvous.world_size, device, peers });
        *joined = group.0.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Ok(group)
    }

    pub(crate) fn alone() -> ProcessGroup {
        ProcessGroup(None)
    }

    pub(super) fn of(membership: Membership) -> ProcessGroup {
        ProcessGroup(Some(Arc::new(membership)))
    }

    /// This process's number, from zero.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |own| own.rank)
    }

    /// The number of processes.
    pub fn world_size(&self) -> usize {
        self.0.as_ref().map_or(1, |own| own.world_size)
    }

    /// The GPU of this rank, which its collectives' tensors must be on. Alone it is [`Device::best`], and any will do.
    #[track_caller]
    pub fn device(&self) -> Device {
        match &self.0 {
            Some(own) => own.device,
            None => Device::best(),
        }
    }

    /// All ranks' tensors combined, element by element. Each rank gets the same bits.
    ///
    /// `Sum` and `Mean` have a gradient; the others take no tracked tensor. Halves are combined in `f32`.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let (_op, group) = (enter("all_reduce"), self.clone());
        let result = self.reduce(Collective::AllReduce, op, tensor, tensor.shape())?;
        Ok(result.to_dtype(tensor.dtype()).with_linear_rule(tensor, move |g| group.all_reduce(g, op).or_panic()))
    }

    /// The tensor of rank `root`. The others' give only the shape and dtype.
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        let (_op, group) = (enter("broadcast"), self.clone());
        require!(root < self.world_size(), "there is no rank {root} in a group of {}", self.world_size());
        Ok(self.collect(Collective::Broadcast { root }, tensor, tensor.shape())?.with_linear_rule(tensor, move |g| {
            let total = group.all_reduce(g, ReduceOp::Sum).or_panic();
            Tensor::ones_like(g).eq(usize::from(group.rank() == root)).if_else(total, 0)
        }))
    }

    /// All ranks' tensors, concatenated along the first dimension in the order of the ranks.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        let (_op, group) = (enter("all_gather"), self.clone());
        let shape = layout::resized(tensor.shape(), 0, tensor.size(0) * self.world_size());
        let result = self.collect(Collective::AllGather, tensor, &shape)?;
        Ok(result.with_linear_rule(tensor, move |g| group.reduce_scatter(g, ReduceOp::Sum).or_panic()))
    }

    /// This rank's part of an [`all_reduce`](ProcessGroup::all_reduce), which is cut evenly along the first dimension.
    #[track_caller]
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let (_op, group, ranks) = (enter("reduce_scatter"), self.clone(), self.world_size());
        require!(
            tensor.size(0).is_multiple_of(ranks),
            "{:?} does not split evenly among {ranks} ranks",
            tensor.shape()
        );
        let shape = layout::resized(tensor.shape(), 0, tensor.size(0) / ranks);
        let result = self.reduce(Collective::ReduceScatter, op, tensor, &shape)?;
        let parts = if op == ReduceOp::Mean { ranks } else { 1 };
        Ok(result.to_dtype(tensor.dtype()).with_linear_rule(tensor, move |g| group.all_gather(g).or_panic() / parts))
    }

    /// Waits until every rank has called it, and has finished the work that it started before. A rank whose work met
    /// a bad index gets that error, and does not arrive.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let _op = enter("barrier");
        self.0.iter().try_for_each(|own| own.device.synchronize())?;
        self.agree([0.0], ReduceOp::Sum).map(drop)
    }

    /// Numbers of the host, combined over the ranks. This waits.
    #[track_caller]
    pub(crate) fn agree(&self, numbers: impl Into<Vec<f64>>, op: ReduceOp) -> Result<Vec<f64>> {
        let numbers = numbers.into();
        let Some(own) = &self.0 else { return Ok(numbers) };
        self.all_reduce(&Tensor::from_data(numbers.clone(), [numbers.len()]).to(own.device), op)?.try_to_data()
    }

    /// Rank 0's numbers. This waits.
    #[track_caller]
    pub(crate) fn of_rank_zero<T: Element>(&self, numbers: Vec<T>) -> Result<Vec<T>> {
        let (Some(own), length) = (&self.0, numbers.len()) else { return Ok(numbers) };
        self.broadcast(&Tensor::from_data(numbers, [length]).to(own.device), 0)?.try_to_data()
    }

    /// Whether every rank has this number. This waits.
    #[track_caller]
    pub(crate) fn all_have(&self, number: u32) -> Result<bool> {
        let extremes = self.agree([f64::from(number), -f64::from(number)], ReduceOp::Max)?;
        Ok(extremes[0] == -extremes[1])
    }

    #[track_caller]
    fn reduce(
        &self,
        kind: fn(ReduceOp) -> Collective,
        op: ReduceOp,
        tensor: &Tensor,
        shape: &[usize],
    ) -> Result<Tensor> {
        let own = reducible(tensor, op);
        let winner = match op {
            ReduceOp::Max if own.dtype().is_float() => 1,
            ReduceOp::Min if own.dtype().is_float() => -1,
            _ => return self.collect(kind(op), &own, shape),
        };
        // NCCL passes over a NaN, so each element goes with a mark of one that is sure to win.
        let own = own.reshape([own.numel()]);
        let marked = Tensor::stack(&[own.clone(), own.isnan().to_dtype(own.dtype()) * winner], 1);
        let pairs = self.collect(kind(op), &marked, &[layout::numel(shape), 2])?;
        Ok(pairs.select(1, 0).masked_fill(&pairs.select(1, 1).ne(0), f64::NAN).reshape(shape))
    }

    #[track_caller]
    fn collect(&self, collective: Collective, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let sources = vec![tensor.value.reshape(&[tensor.numel()])];
        let results = self.exchange(collective, sources, |sources| runtime::start(sources, 0))?;
        Ok(Tensor::new(results[0].reshape(shape)))
    }

    /// The collective on each of these flat values, once `start` has begun to compute them.
    #[track_caller]
    pub(super) fn exchange(
        &self,
        collective: Collective,
        values: Vec<Value>,
        start: impl FnOnce(&[Value]) -> Result<()>,
    ) -> Result<Vec<Value>> {
        let mut exchanges = Exchanges::new(self);
        exchanges.begin(collective, values, start)?;
        exchanges.finish()
    }
}

/// Collectives that run beside the work that is started after them.
pub(super) struct Exchanges<'a> {
    group: &'a ProcessGroup,
    sources: Vec<Value>,
    results: Vec<Value>,
}

impl Exchanges<'_> {
    pub fn new(group: &ProcessGroup) -> Exchanges<'_> {
        Exchanges { group, sources: Vec::new(), results: Vec::new() }
    }

    /// As [`ProcessGroup::exchange`].
    #[track_caller]
    pub fn begin(
        &mut self,
        collective: Collective,
        mut values: Vec<Value>,
        start: impl FnOnce(&[Value]) -> Result<()>,
    ) -> Result<()> {
        let Some(own) = self.group.0.as_ref().filter(|_| values.iter().any(|value| value.numel() > 0)) else {
            self.results.extend(values);
            return Ok(());
        };
        for value in &mut values {
            let (found, device) = (value.device, own.device);
            require!(found == device, "a tensor is on {found}, but this rank's device is {device}. Move it there");
            // A copy of its own, which the result can take the place of.
            *value = value.present().contiguous();
        }
        start(&values)?;
        self.results.extend(own.peers.begin(collective, &values)?);
        self.sources.extend(values);
        Ok(())
    }

    /// All the results, in order.
    pub fn finish(mut self) -> Result<Vec<Value>> {
        self.group.0.iter().try_for_each(|own| own.peers.finish())?;
        self.sources.clear();
        Ok(std::mem::take(&mut self.results))
    }
}

/// After an error too, no memory is reused while a collective has it.
impl Drop for Exchanges<'_> {
    fn drop(&mut self) {
        let _ = self.group.0.iter().filter(|_| !self.sources.is_empty()).try_for_each(|own| own.peers.finish());
    }
}

/// The dtype that elements are combined in.
pub(super) fn wide(dtype: DType) -> DType {
    if dtype.is_float() || dtype.size() >= 4 { dtype.computed_in() } else { DType::I32 }
}

#[track_caller]
fn reducible(tensor: &Tensor, op: ReduceOp) -> Tensor {
    let dtype = tensor.dtype();
    require!(op != ReduceOp::Mean || dtype.is_float(), "a mean needs floats, not {dtype}. Use `.to_dtype(DType::F32)`");
    let has_gradient = matches!(op, ReduceOp::Sum | ReduceOp::Mean);
    require!(has_gradient || !tensor.requires_grad(), "{op:?} has no gradient. Use `.detach()`");
    tensor.detach().to_dtype(wide(dtype))
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessGroup").field("rank", &self.rank()).field("world_size", &self.world_size()).finish()
    }
}
