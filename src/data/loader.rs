//! Batches that are built and uploaded on other threads while the training thread records a step.

use super::{
    Dataset, Pass, Tensors,
    place::{Place, placed},
    random_split,
    sampler::Sampler,
    seeded,
    transforms::{Transforms, transforms},
};
use crate::{
    Device, Error, Result, StateDict, Tensor,
    distributed::ProcessGroup,
    error::OrPanic,
    nn::check_fit,
    origin::{enter, require},
    tensor::random,
};
use parking_lot::Mutex;
use std::{
    fmt, panic,
    sync::{
        Arc,
        atomic::AtomicBool,
        mpsc::{Receiver, sync_channel},
    },
    thread::{self, JoinHandle},
};

/// Cuts a [`Dataset`] into batches: `for (x, y) in &loader` is one epoch.
///
/// Worker threads build the next batches and start their uploads during the current step. The batches and their order
/// do not depend on the number of workers. On one of rayon's threads, each batch is built when it is asked for.
pub struct DataLoader<T = (Tensor, Tensor)> {
    dataset: Arc<dyn Dataset<Item = T>>,
    settings: Settings,
    sampler: Sampler,
    transforms: Transforms<T>,
    place: Arc<Mutex<Place>>,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    batch_size: usize,
    shuffle: bool,
    drop_last: bool,
    num_workers: usize,
    prefetch_factor: usize,
    device: Option<Device>,
    rank: usize,
    world_size: usize,
    pass: Pass,
}

impl Settings {
    /// The samples that all ranks together take in a step.
    fn stride(self) -> usize {
        self.batch_size.saturating_mul(self.world_size)
    }
}

const STATE: [&str; 4] = ["seed", "epoch", "offset", "samples"];

impl<T: Tensors> DataLoader<T> {
    /// In the dataset's order, on two workers. Its seed is drawn now, so it follows [`manual_seed`](crate::manual_seed).
    #[track_caller]
    pub fn new(dataset: impl Dataset<Item = T> + 'static, batch_size: usize) -> DataLoader<T> {
        let _op = enter("DataLoader::new");
        require!(batch_size > 0, "the batch size must be at least one");
        let settings = Settings {
            batch_size,
            shuffle: false,
            drop_last: false,
            num_workers: 2,
            prefetch_factor: 2,
            device: None,
            rank: 0,
            world_size: 1,
            pass: Pass::Training,
        };
        let place = Place::first(random::next_key());
        let (sampler, transforms) = (Sampler::default(), Transforms(Vec::new()));
        DataLoader { dataset: Arc::new(dataset), settings, sampler, transforms, place: Arc::new(Mutex::new(place)) }
    }

    /// Whether each epoch takes the samples in a new random order.
    #[must_use]
    pub fn shuffle(mut self, shuffle: bool) -> DataLoader<T> {
        self.settings.shuffle = shuffle;
        self
    }

    /// Has each epoch draw so many samples, with replacement and in proportion to a weight for each.
    #[must_use]
    #[track_caller]
    pub fn weighted(mut self, weights: &[f64], draws: usize) -> DataLoader<T> {
        let (_op, len, total) = (enter("weighted"), self.dataset.len(), weights.iter().sum::<f64>());
        require!(weights.len() == len, "there are {} weights for {len} samples", weights.len());
        require!(
            weights.iter().all(|&weight| weight >= 0.0) && total > 0.0 && total.is_finite(),
            "the weights must not be negative, and must have a positive, finite sum"
        );
        self.sampler.weights = Some((weights.into(), draws));
        self
    }

    /// Puts samples of like lengths into one batch, which saves padding. In a random order, those of 64 steps are sorted and the
    /// steps are then shuffled. Otherwise the shortest come first, though a trainer evaluates in the dataset's order.
    #[must_use]
    #[track_caller]
    pub fn by_length(mut self, lengths: &[usize]) -> DataLoader<T> {
        let (_op, len) = (enter("by_length"), self.dataset.len());
        require!(lengths.len() == len, "there are {} lengths for {len} samples", lengths.len());
        self.sampler.lengths = Some(lengths.into());
        self
    }

    transforms!();

    placed!();

    /// The threads that build batches. With zero, the iterator builds each when it is asked for.
    #[must_use]
    pub fn num_workers(mut self, workers: usize) -> DataLoader<T> {
        self.settings.num_workers = workers;
        self
    }

    /// How many batches each worker may be ahead: two by default.
    #[must_use]
    #[track_caller]
    pub fn prefetch_factor(mut self, batches: usize) -> DataLoader<T> {
        let _op = enter("prefetch_factor");
        require!(batches > 0, "a worker must be allowed one batch. For none, say `num_workers(0)`");
        self.settings.prefetch_factor = batches;
        self
    }

    /// Gives this rank its part of each step's `batch_size × world_size` samples. Every rank must call it, and takes
    /// rank 0's seed.
    ///
    /// The ranks get batches of equal size, so an epoch's last step may repeat up to `world_size − 1` samples. A
    /// [`state_dict`](DataLoader::state_dict) loads with any number of ranks.
    #[track_caller]
    pub fn shard(mut self, group: &ProcessGroup) -> Result<DataLoader<T>> {
        (self.settings.rank, self.settings.world_size) = (group.rank(), group.world_size());
        let seed = self.place.lock().seed;
        Ok(self.seed(group.of_rank_zero(vec![seed])?[0]))
    }

    /// The number of batches in an epoch.
    pub fn len(&self) -> usize {
        self.samples().div_ceil(self.settings.stride())
    }

    /// Whether an epoch has no batches.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The samples in an epoch.
    fn samples(&self) -> usize {
        let len = self.sampler.samples(self.dataset.len());
        if self.settings.drop_last { len - len % self.settings.stride() } else { len }
    }

    /// A new epoch or, the first time after [`load_state_dict`](DataLoader::load_state_dict), the rest of the saved one.
    pub fn iter(&self) -> Batches<T> {
        if self.settings.world_size > 1 {
            random::set_rank(self.settings.rank);
            random::begin_training();
        }
        let (len, Settings { shuffle, drop_last, num_workers, .. }) =
            (self.sampler.samples(self.dataset.len()), self.settings);
        let left = |offset: usize| len.saturating_sub(offset);
        let end = |offset: usize| if drop_last { len - left(offset) % self.settings.stride() } else { len };
        let mut place = self.place.lock();
        if place.is_taken || (place.offset > 0 && end(place.offset) <= place.offset) {
            (place.epoch, place.offset) = (place.epoch + 1, 0);
        }
        place.is_taken = true;
        let seed = random::mix(random::mix(place.seed).wrapping_add(place.epoch));
        let epoch = Arc::new(Epoch {
            dataset: self.dataset.clone(),
            settings: self.settings,
            start: *place,
            end: end(place.offset),
            seed,
            order: self.sampler.order(len, shuffle, self.settings.stride(), seed),
            transforms: self.transforms.clone(),
            jobs_draw: AtomicBool::new(false),
        });
        let workers = if may_wait() { num_workers.min(epoch.batches()) } else { 0 };
        let workers = (0..workers).map(|first| Worker::start(&epoch, first)).collect();
        Batches { epoch, workers, given: 0, place: self.place.clone() }
    }

    /// A snapshot of the seed and of the place after the last batch that was given out. It may be taken inside the loop.
    pub fn state_dict(&self) -> StateDict {
        let Place { seed, epoch, offset, .. } = *self.place.lock();
        let numbers = [seed, epoch, offset as u64, self.dataset.len() as u64];
        STATE
            .iter()
            .zip(numbers)
            .map(|(name, number)| (name.to_string(), Tensor::from_data(vec![number as i64], [])))
            .collect()
    }

    /// Loads a [`state_dict`](DataLoader::state_dict), all or nothing. The dataset must have the length that it had.
    pub fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        let [seed, epoch, offset, samples] = STATE.map(|name| state[name].try_to_data::<i64>().map(|data| data[0]));
        let (seed, epoch, offset, samples, len) = (seed?, epoch?, offset?, samples?, self.dataset.len());
        if samples != len as i64 {
            let misshapen = vec![format!("the dataset had {samples} samples but has {len}")];
            return Err(Error::StateMismatch { missing: Vec::new(), unexpected: Vec::new(), misshapen });
        }
        if epoch < 0 || !(0..=self.sampler.samples(len) as i64).contains(&offset) {
            return Err(Error::impossible_state("the loader's epoch or offset"));
        }
        *self.place.lock() = Place { seed: seed as u64, epoch: epoch as u64, offset: offset as usize, is_taken: false };
        Ok(())
    }

    /// The same loader, place included, whose batches go to `device`.
    pub(crate) fn onto(&self, device: Device) -> DataLoader<T> {
        let (dataset, sampler, transforms) = (self.dataset.clone(), self.sampler.clone(), self.transforms.clone());
        DataLoader {
            dataset,
            settings: Settings { device: Some(device), ..self.settings },
            sampler,
            transforms,
            place: self.place.clone(),
        }
    }

    /// The same loader over its whole dataset in order, with a place of its own: each pass is the same.
    pub(crate) fn for_evaluation(&self, device: Device) -> DataLoader<T> {
        let (own, place) = (self.onto(device), Place::first(0));
        let settings = Settings {
            shuffle: false,
            drop_last: false,
            rank: 0,
            world_size: 1,
            pass: Pass::Evaluation,
            ..own.settings
        };
        DataLoader { settings, sampler: Sampler::default(), place: Arc::new(Mutex::new(place)), ..own }
    }

    /// This loader without a share of its samples, which is the same in every run, and a loader of that share.
    pub(crate) fn hold_out(self, share: f64) -> [DataLoader<T>; 2] {
        let [kept, held] = random_split(self.dataset.clone(), [1.0 - share, share], 0).map(|part| {
            let (sampler, transforms, place) =
                (self.sampler.within(part.indices()), self.transforms.clone(), self.place.clone());
            DataLoader { dataset: Arc::new(part), settings: self.settings, sampler, transforms, place }
        });
        [kept, held.drop_last(false)]
    }
}

impl<T: Tensors> IntoIterator for &DataLoader<T> {
    type Item = T;
    type IntoIter = Batches<T>;

    fn into_iter(self) -> Batches<T> {
        self.iter()
    }
}

impl<T> fmt::Debug for DataLoader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DataLoader").field(&self.settings).field(&*self.place.lock()).finish()
    }
}

/// What is left of one pass over a dataset.
struct Epoch<T> {
    dataset: Arc<dyn Dataset<Item = T>>,
    settings: Settings,
    start: Place,
    /// The offset after its last sample.
    end: usize,
    seed: u64,
    /// Unless it is the dataset's.
    order: Option<Vec<usize>>,
    transforms: Transforms<T>,
    jobs_draw: AtomicBool,
}

impl<T: Tensors> Epoch<T> {
    fn batches(&self) -> usize {
        (self.end - self.start.offset).div_ceil(self.settings.stride())
    }

    fn offset_of(&self, batch: usize) -> usize {
        batch.saturating_mul(self.settings.stride()).saturating_add(self.start.offset).min(self.end)
    }

    fn batch(&self, batch: usize) -> Result<T> {
        let (start, end) = (self.offset_of(batch), self.offset_of(batch + 1));
        let size = (end - start).div_ceil(self.settings.world_size);
        let first = start + self.settings.rank * size;
        let sample = |at: usize| self.order.as_ref().map_or(at, |order| order[at]);
        let samples: Vec<usize> = (first..first + size).map(|at| sample(at % self.end)).collect();
        let (seed, dataset) = (random::mix(self.seed).wrapping_add(first as u64), self.dataset.clone());
        let Settings { device, pass, .. } = self.settings;
        let built = match dataset.never_draws() {
            true => dataset.try_batch(&samples, pass),
            false => seeded::build(seed, &self.jobs_draw, move || dataset.try_batch(&samples, pass)),
        };
        Ok(self.transforms.finish(built?, device, pass, seed))
    }
}

/// Whether this thread may wait for a worker. One of rayon's may not: it could be the last that is left for the dataset's jobs.
fn may_wait() -> bool {
    rayon::current_thread_index().is_none()
}

/// Builds every `num_workers`th batch.
struct Worker<T> {
    batches: Receiver<Result<T>>,
    thread: JoinHandle<()>,
}

impl<T: Tensors> Worker<T> {
    fn start(epoch: &Arc<Epoch<T>>, first: usize) -> Worker<T> {
        let (epoch, (sender, batches)) =
            (epoch.clone(), sync_channel(epoch.settings.prefetch_factor.min(epoch.batches()) - 1));
        let thread = thread::spawn(move || {
            // Sending fails once the iterator is dropped.
            let mut own = (first..epoch.batches()).step_by(epoch.settings.num_workers);
            let _ = own.try_for_each(|batch| sender.send(epoch.batch(batch)));
        });
        Worker { batches, thread }
    }
}

/// The batches of one epoch of a [`DataLoader`]. Dropping it stops the workers.
pub struct Batches<T> {
    epoch: Arc<Epoch<T>>,
    workers: Vec<Worker<T>>,
    given: usize,
    place: Arc<Mutex<Place>>,
}

impl<T: Tensors> Batches<T> {
    /// The next batch, or the error of a sample that failed to load, which `next` panics with. The next call goes on after that batch.
    pub fn try_next(&mut self) -> Result<Option<T>> {
        if self.len() == 0 {
            return Ok(None);
        }
        if !may_wait() {
            self.workers.clear();
        }
        let batch = match self.given.checked_rem(self.workers.len()) {
            None => self.epoch.batch(self.given),
            Some(worker) => self.workers[worker].batches.recv().unwrap_or_else(|_| {
                let failed = self.workers.swap_remove(worker).thread;
                self.given = self.epoch.batches();
                panic::resume_unwind(failed.join().expect_err("a worker stops early only by panicking"))
            }),
        };
        self.given += 1;
        self.place.lock().advance(self.epoch.start, (self.len() > 0).then(|| self.epoch.offset_of(self.given)));
        batch.map(Some)
    }
}

impl<T: Tensors> Iterator for Batches<T> {
    type Item = T;

    #[track_caller]
    fn next(&mut self) -> Option<T> {
        self.try_next().or_panic()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.epoch.batches() - self.given;
        (left, Some(left))
    }
}

impl<T: Tensors> ExactSizeIterator for Batches<T> {}

impl<T> Drop for Batches<T> {
    fn drop(&mut self) {
        let threads: Vec<JoinHandle<()>> = self.workers.drain(..).map(|worker| worker.thread).collect();
        if may_wait() {
            // A panic over a batch that was never asked for has been printed, and harms nothing.
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}

impl<T> fmt::Debug for Batches<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("given", &self.given).finish_non_exhaustive()
    }
}
