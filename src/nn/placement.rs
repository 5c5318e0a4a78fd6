//! What a parameter knows of being sharded.

use crate::{
    Result, Tensor,
    graph::{Remote, Value},
    tensor::GradCell,
};
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Placement {
    /// Another rank updates it.
    pub is_foreign: bool,
    /// Set if only the rank that updates it keeps its value.
    pub weights: Option<Weights>,
}

pub(crate) struct Weights {
    /// Gives every rank a version of the value.
    pub fetch: Arc<dyn Fn(u64) -> Result<Value> + Send + Sync>,
    /// Counts the changes, alike on all ranks.
    pub version: u64,
    /// This rank's gradient, until it goes to the owner.
    pub unsent: Arc<GradCell>,
    /// The optimizer is at work, and sees what this rank has.
    pub is_open: bool,
}

impl Placement {
    pub fn lacks_weights(&self) -> bool {
        self.is_foreign && self.weights.is_some()
    }
}

impl Weights {
    /// An update is counted once it is over, since only the owner sees it.
    pub fn change(&mut self) {
        self.version += u64::from(!self.is_open);
    }

    /// A new leaf each time, so that a backward pass leaves each gradient as soon as it has it.
    pub fn stand_in(&self, like: &Tensor) -> Tensor {
        let (fetch, version) = (self.fetch.clone(), self.version);
        let absent = Tensor::untracked(Value::absent(Arc::new(Remote(Box::new(move || fetch(version)))), &like.value));
        if like.requires_grad() { absent.leaf(self.unsent.clone()) } else { absent }
    }
}
