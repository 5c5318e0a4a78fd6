//! Makes a sharded state whole, on the CPU of rank 0.

use super::{ProcessGroup, ReduceOp};
use crate::{Checkpoint, DType, Device, Error, Result, StateDict, Tensor, origin::enter};
use rustc_hash::FxHasher;
use std::hash::{Hash, Hasher};

impl ProcessGroup {
    /// The state dict of a [sharded](super::DataParallel::sharded) model or optimizer, with all that other ranks have.
    ///
    /// Every rank must call it, and only rank 0 gets the result. One tensor at a time passes through the devices.
    #[track_caller]
    pub fn gather(&self, mut state: StateDict) -> Result<Option<StateDict>> {
        let _op = enter("gather");
        let mut layout = FxHasher::default();
        state.iter().for_each(|(name, tensor)| (name, tensor.shape()).hash(&mut layout));
        self.require_same(&layout, "the ranks' state dicts differ in their names or shapes")?;
        let mark =
            |tensor: &Tensor| if tensor.value.is_elsewhere() { 0.0 } else { (self.world_size() - self.rank()) as f64 };
        let marks = self.agree(state.values().map(mark).collect::<Vec<_>>(), ReduceOp::Max)?;
        for (tensor, mark) in state.values_mut().zip(marks).filter(|(_, mark)| *mark > 0.0) {
            let holder = self.world_size() - mark as usize;
            if holder > 0 {
                let own = if holder == self.rank() { tensor.detach() } else { Tensor::zeros_like(tensor) };
                let whole = self.broadcast(&own.to(self.device()), holder)?;
                if self.rank() == 0 {
                    *tensor = whole.to(Device::Cpu);
                }
            }
        }
        Ok((self.rank() == 0).then_some(state))
    }

    #[track_caller]
    fn require_same(&self, hasher: &FxHasher, reason: &str) -> Result<()> {
        let hash = hasher.finish();
        self.all_have((hash ^ hash >> 32) as u32)?
            .then_some(())
            .ok_or_else(|| Error::Distributed { reason: reason.to_owned() })
    }
}

impl Checkpoint {
    /// As [`ProcessGroup::gather`], for a checkpoint that each rank has made. It then loads on any number of ranks.
    ///
    /// It is an error if an optimizer of your own has state that differs among the ranks, as none can tell whose is right.
    #[track_caller]
    pub fn gather(mut self, group: &ProcessGroup) -> Result<Option<Checkpoint>> {
        let _op = enter("gather");
        let state = std::mem::take(self.state_mut());
        let lacks = state.values().map(|tensor| f64::from(u8::from(tensor.value.is_elsewhere())));
        let mut layout = FxHasher::default();
        state.keys().for_each(|name| name.hash(&mut layout));
        group.require_same(&layout, "the ranks' checkpoints differ in their names")?;
        let is_sharded = group.agree(lacks.collect::<Vec<_>>(), ReduceOp::Max)?;
        let mut sums = FxHasher::default();
        for ((_, tensor), _) in
            state.iter().zip(is_sharded).filter(|((name, _), is)| *is == 0.0 && name.starts_with("optimizer."))
        {
            tensor.to(Device::Cpu).to_dtype(DType::F64).sum().try_to_data::<f64>()?[0].to_bits().hash(&mut sums);
        }
        group.require_same(
            &sums,
            "the optimizer has state that differs among the ranks, and is not known to be sharded",
        )?;
        Ok(group.gather(state)?.map(|state| {
            *self.state_mut() = state;
            self
        }))
    }
}
