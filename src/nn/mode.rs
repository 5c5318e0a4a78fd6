//! Training and eval mode.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

pub(super) const TRAINING: usize = 0;

/// The field that [`Module::train`](crate::Module::train) and [`Module::eval`](crate::Module::eval) switch.
#[derive(Clone, Debug, Default)]
pub struct Mode {
    /// In eval mode, the leaves of the smallest module that `eval` was called on. That tells a part from a whole model.
    extent: Arc<AtomicUsize>,
}

impl Mode {
    /// Starts in training.
    pub fn new() -> Mode {
        Mode::default()
    }

    /// Whether layers such as dropout are active.
    pub fn is_training(&self) -> bool {
        self.get() == TRAINING
    }

    pub(super) fn get(&self) -> usize {
        self.extent.load(Ordering::Relaxed)
    }

    pub(super) fn set(&self, extent: usize) {
        self.extent.store(extent, Ordering::Relaxed);
    }

    pub(super) fn eval(&self, extent: usize) {
        self.set(if self.is_training() { extent } else { extent.min(self.get()) });
    }
}
