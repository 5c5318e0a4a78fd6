//! Weights that only their owners keep. One is sent to all ranks when an op first takes it, and stays for a while.
//!
//! Once too many have come, all pending work is started, its gradients go to their owners, and the weights are let go. That
//! depends only on the order in which ops are recorded, so the ranks stay in step whatever each of them reads.

use super::{
    ProcessGroup,
    group::{Exchanges, wide},
    owners::flat,
};
use crate::{
    DType, Error, Param, Result, Tensor,
    backend::collective::Collective,
    graph::{Value, is_fetching_together},
    nn::{Variable, Weights},
    runtime,
    tensor::GradCell,
};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use scopeguard::guard;
use std::{
    hash::BuildHasher,
    sync::{Arc, OnceLock, Weak},
};

/// This part of all the weights may be on every rank at once.
const RESIDENT_PART: usize = 16;

pub(super) struct ShardedWeights {
    group: ProcessGroup,
    members: Vec<Member>,
    room: usize,
    /// What gradients travel as, if not in their own dtype.
    narrow: Arc<OnceLock<DType>>,
    window: Mutex<Window>,
}

struct Member {
    /// Weak, as it holds this.
    variable: Weak<Variable>,
    owner: usize,
    unsent: Arc<GradCell>,
    gradient: Arc<GradCell>,
}

#[derive(Default)]
struct Window {
    /// By member and version.
    resident: FxHashMap<(usize, u64), Value>,
    bytes: usize,
    /// A hash of what has been sent since the last step.
    history: u64,
    /// This rank has missed a collective, so it must join no other.
    error: Option<Error>,
}

impl ShardedWeights {
    /// Leaves rank 0's value of each parameter with its owner. Only one at a time is on every device.
    #[track_caller]
    pub fn new(
        group: &ProcessGroup,
        owned: &[(Param, usize)],
        narrow: Arc<OnceLock<DType>>,
    ) -> Result<Arc<ShardedWeights>> {
        let member = |(parameter, owner): &(Param, usize)| Member {
            variable: Arc::downgrade(&parameter.variable),
            owner: *owner,
            unsent: Arc::default(),
            gradient: parameter.grad.clone(),
        };
        let room = owned.iter().map(|(parameter, _)| parameter.tensor().value.bytes()).sum::<usize>() / RESIDENT_PART;
        let (members, window) = (owned.iter().map(member).collect(), Mutex::default());
        let all = Arc::new(ShardedWeights { group: group.clone(), members, room, narrow, window });
        for (at, (parameter, _)) in owned.iter().enumerate() {
            let value = parameter.tensor().detach();
            let given = if group.rank() == 0 { value } else { Tensor::zeros_like(&value) };
            let value = Tensor::untracked(group.broadcast(&given.to(group.device()), 0)?.value.contiguous());
            runtime::start(std::slice::from_ref(&value.value), 0)?;
            let (own, unsent) = (all.clone(), all.members[at].unsent.clone());
            let fetch = Arc::new(move |version| own.fetch(at, version));
            let weights = Weights { fetch, version: 0, unsent, is_open: false };
            parameter.variable.with_placement(|placement| placement.weights = Some(weights));
            parameter.replace(&value);
            parameter.set_grad(None);
        }
        Ok(all)
    }

    fn fetch(&self, at: usize, version: u64) -> Result<Value> {
        let variable = self.members[at].variable.upgrade();
        let is_current = |own: &Arc<Variable>| {
            own.with_placement(|own| own.weights.as_ref().map(|own| own.version)) == Some(version)
        };
        let variable = variable.filter(is_current).ok_or_else(|| Error::Distributed {
            reason: "a sharded weight has changed since this tensor was taken from it. Call `tensor` again".to_owned(),
        })?;
        self.guarded(|window| self.receive(window, (at, version), &variable))
    }

    fn receive(&self, window: &mut Window, key @ (at, _): (usize, u64), variable: &Variable) -> Result<Value> {
        if let Some(resident) = window.resident.get(&key) {
            return Ok(resident.clone());
        }
        let own = variable.stored().unwrap_or_else(|| Tensor::zeros_like(&variable.tensor()));
        if window.bytes > 0 && window.bytes + own.value.bytes() > self.room && !is_fetching_together() {
            runtime::flush()?;
            self.turn(window)?;
        }
        let sent = Collective::Broadcast { root: self.members[at].owner };
        let value = self.group.exchange(sent, vec![flat(&own)], |values| runtime::start(values, 0))?.remove(0);
        (window.bytes, window.history) = (window.bytes + value.bytes(), FxBuildHasher.hash_one((window.history, key)));
        window.resident.insert(key, value.clone());
        Ok(value)
    }

    /// Lets the weights go, and adds the mean of each new gradient to its owner's.
    fn turn(&self, window: &mut Window) -> Result<()> {
        window.resident.clear();
        window.bytes = 0;
        let (mut exchanges, mut sent) = (Exchanges::new(&self.group), Vec::new());
        for root in 0..self.group.world_size() {
            let mut values = Vec::new();
            for (at, member) in self.members.iter().enumerate().filter(|(_, member)| member.owner == root) {
                let Some(gradient) = member.unsent.lock().take() else { continue };
                values.push(flat(&gradient).cast(self.narrow.get().copied().unwrap_or(wide(gradient.dtype()))));
                sent.push((member, gradient.shape().to_vec(), gradient.dtype()));
                window.history = FxBuildHasher.hash_one((window.history, at));
            }
            exchanges.begin(Collective::Mean { root }, values, |values| runtime::start(values, 0))?;
        }
        let own = sent.into_iter().zip(exchanges.finish()?).filter(|(sent, _)| sent.0.owner == self.group.rank());
        for ((member, shape, dtype), mean) in own {
            let (mean, earlier) = (Tensor::untracked(mean.reshape(&shape).cast(dtype)), member.gradient.lock().take());
            *member.gradient.lock() = Some(earlier.into_iter().fold(mean, |mean, earlier| earlier + mean));
        }
        Ok(())
    }

    fn guarded<R>(&self, body: impl FnOnce(&mut Window) -> Result<R>) -> Result<R> {
        let window = &mut *self.window.lock();
        window.error.clone().map_or_else(|| body(window), Err).inspect_err(|error| window.error = Some(error.clone()))
    }

    /// Sends the last gradients, and waits to learn that all ranks have sent the same things.
    #[track_caller]
    pub fn finish_backward(&self) -> Result<()> {
        self.guarded(|window| {
            if window.history == 0 && self.members.iter().all(|member| member.unsent.lock().is_none()) {
                return Ok(());
            }
            // A captured step would keep memory for its gradients. What fails here fails again in the step.
            let _ = runtime::flush();
            let unsent = self.members.iter().filter_map(|member| Some(member.unsent.lock().as_ref()?.value.clone()));
            runtime::step_with(&unsent.collect::<Vec<_>>())?;
            self.turn(window)?;
            let reason = "the ranks have not used the same sharded weights in the same order".to_owned();
            let history = std::mem::take(&mut window.history);
            self.group.all_have((history ^ history >> 32) as u32)?.then_some(()).ok_or(Error::Distributed { reason })
        })
    }

    /// Runs `body` while each parameter shows what this rank has of it. If that `changes` them, all are counted as new.
    pub fn open<R>(&self, changes: bool, body: impl FnOnce() -> R) -> R {
        self.each(|weights| weights.is_open = true);
        let _open = guard((), |()| {
            self.each(|weights| (weights.is_open, weights.version) = (false, weights.version + u64::from(changes)))
        });
        body()
    }

    fn each(&self, change: impl Fn(&mut Weights)) {
        let variables = self.members.iter().filter_map(|member| member.variable.upgrade());
        variables
            .for_each(|variable| variable.with_placement(|placement| placement.weights.iter_mut().for_each(&change)));
    }
}
