//! What a loader does with a batch once it is built: it moves it, and applies the user's functions there.

use super::{Pass, Tensors, tensors};
use crate::{Device, no_grad, realize, tensor::random};
use std::sync::Arc;

type Transform<T> = Arc<dyn Fn(T) -> T + Send + Sync>;

/// Each with whether it is for training only.
pub(super) struct Transforms<T>(pub Vec<(Transform<T>, bool)>);

impl<T> Clone for Transforms<T> {
    fn clone(&self) -> Transforms<T> {
        Transforms(self.0.clone())
    }
}

impl<T: Tensors> Transforms<T> {
    pub fn finish(&self, batch: T, device: Option<Device>, pass: Pass, seed: u64) -> T {
        // Whatever is pending is computed here, and not in the training step's plan.
        realize(&batch.parts());
        let batch = device.into_iter().fold(batch, |batch, device| tensors::map(&batch, |part| part.to(device)));
        if self.0.is_empty() {
            return batch;
        }
        let due = self.0.iter().filter(|(_, trains)| pass == Pass::Training || !trains);
        let batch = random::with_seed(!seed, || no_grad(|| due.fold(batch, |batch, (transform, _)| transform(batch))));
        realize(&batch.parts());
        batch
    }
}

/// The builder methods of a loader with a field `transforms`.
macro_rules! transforms {
    () => {
        /// Changes each batch, once it is on its device. Random ops in it follow the loader's seed.
        #[must_use]
        pub fn map(mut self, change: impl Fn(T) -> T + Send + Sync + 'static) -> Self {
            self.transforms.0.push((std::sync::Arc::new(change), false));
            self
        }

        /// The same for training only: a trainer leaves it out when it validates, evaluates or predicts.
        #[must_use]
        pub fn augment(mut self, change: impl Fn(T) -> T + Send + Sync + 'static) -> Self {
            self.transforms.0.push((std::sync::Arc::new(change), true));
            self
        }
    };
}

pub(super) use transforms;
