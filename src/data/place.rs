//! How far a loader has come, and the settings that both loaders have.

/// Where the next batch comes from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub seed: u64,
    pub epoch: u64,
    /// The samples of this epoch that have been given out, on all ranks.
    pub offset: usize,
    /// An iterator has this epoch, so the next one starts another.
    pub is_taken: bool,
}

impl Place {
    pub fn first(seed: u64) -> Place {
        Place { seed, epoch: 0, offset: 0, is_taken: false }
    }

    /// After a batch from the iterator that began at `start`: to the next offset, or with none to the next epoch.
    pub fn advance(&mut self, start: Place, offset: Option<usize>) {
        // A later iterator, or a loaded state, may have moved the loader on.
        if self.is_taken && self.epoch == start.epoch {
            *self = match offset {
                Some(offset) => Place { offset, ..start },
                None => Place { epoch: start.epoch + 1, ..Place::first(start.seed) },
            };
        }
    }
}

/// The methods of a loader with the fields `settings` and `place`.
macro_rules! placed {
    () => {
        /// Whether a last batch that is not full is left out. A trainer keeps it when it validates, evaluates or predicts.
        #[must_use]
        pub fn drop_last(mut self, drop_last: bool) -> Self {
            self.settings.drop_last = drop_last;
            self
        }

        /// The device that each batch is moved to, before the loop asks for it.
        ///
        /// # Panics
        /// If it cannot be used.
        #[must_use]
        #[track_caller]
        pub fn device(mut self, device: Device) -> Self {
            device.check().or_panic();
            self.settings.device = Some(device);
            self
        }

        /// What decides the order of every epoch, and the random draws in building a batch.
        #[must_use]
        pub fn seed(self, seed: u64) -> Self {
            self.place.lock().seed = seed;
            self
        }

        /// The number of epochs that have been finished or abandoned.
        pub fn epoch(&self) -> usize {
            self.place.lock().epoch as usize
        }
    };
}

pub(super) use placed;
