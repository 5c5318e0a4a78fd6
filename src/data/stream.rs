//! Batches from records that can only be read in order, and whose number is not known.

use super::{
    Pass, Tensors,
    dataset::shuffled,
    place::{Place, placed},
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
        mpsc::{Receiver, sync_channel},
    },
    thread::{self, JoinHandle},
};

const PREFETCHED: usize = 4;
const STATE: [&str; 3] = ["seed", "epoch", "offset"];

/// Gives each batch, its offset and whether it is the last, until that returns false.
type Producer<T> = dyn Fn(Settings, Place, &mut dyn FnMut(T, usize, bool) -> bool) -> Result<()> + Send + Sync;

/// Cuts a stream of records into batches on another thread: `for batch in &loader` is one epoch.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let lines = || Ok(["3 4", "5 12", "8 15"].into_iter().map(Ok));
/// let loader = StreamLoader::new(lines, 2, |lines: &[&str]| {
///     let numbers = lines.iter().flat_map(|line| line.split(' ')).map(|word| word.parse().unwrap());
///     Ok(Tensor::from_vec(numbers.collect(), [lines.len(), 2]))
/// });
/// assert_eq!(loader.iter().map(|batch| batch.size(0)).collect::<Vec<_>>(), [2, 1]);
/// ```
pub struct StreamLoader<T = (Tensor, Tensor)> {
    producer: Arc<Producer<T>>,
    settings: Settings,
    transforms: Transforms<T>,
    place: Arc<Mutex<Place>>,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    batch_size: usize,
    /// The records that are shuffled together.
    block: Option<usize>,
    drop_last: bool,
    device: Option<Device>,
    rank: usize,
    world_size: usize,
    pass: Pass,
}

impl Place {
    fn seed_at(self, offset: usize) -> u64 {
        random::mix(random::mix(random::mix(self.seed).wrapping_add(self.epoch)).wrapping_add(offset as u64))
    }
}

impl<T: Tensors> StreamLoader<T> {
    /// `open` starts the same records anew for each epoch, and `collate` makes a batch of some.
    ///
    /// Each rank reads all the records, and a run that resumes reads those before its place. Neither collates them, so leave
    /// the slow work, such as tokenizing, to `collate`. Random ops there follow the loader's seed.
    #[track_caller]
    pub fn new<R, I: Iterator<Item = Result<R>>>(
        open: impl Fn() -> Result<I> + Send + Sync + 'static,
        batch_size: usize,
        collate: impl Fn(&[R]) -> Result<T> + Send + Sync + 'static,
    ) -> StreamLoader<T> {
        let _op = enter("StreamLoader::new");
        require!(batch_size > 0, "the batch size must be at least one");
        let producer = move |settings: Settings, place: Place, give: &mut dyn FnMut(T, usize, bool) -> bool| {
            let (stride, mut offset) = (settings.batch_size.saturating_mul(settings.world_size), place.offset);
            // A last step takes as many for each rank, and leaves out the few that are over.
            let least = if settings.drop_last { stride } else { settings.world_size };
            let mut records = ordered(open()?, settings.block, place)?;
            let mut step = records.by_ref().take(stride).collect::<Result<Vec<R>>>()?;
            while step.len() >= least {
                let next = records.by_ref().take(stride).collect::<Result<Vec<R>>>();
                let size = step.len() / settings.world_size;
                let own = settings.rank * size;
                let batch = random::with_seed(place.seed_at(offset + own), || collate(&step[own..][..size]))?;
                offset += step.len();
                if !give(batch, offset, next.as_ref().is_ok_and(|next| next.len() < least)) {
                    break;
                }
                step = next?;
            }
            Ok(())
        };
        let settings = Settings {
            batch_size,
            block: None,
            drop_last: false,
            device: None,
            rank: 0,
            world_size: 1,
            pass: Pass::Training,
        };
        let place = Arc::new(Mutex::new(Place::first(random::next_key())));
        StreamLoader { producer: Arc::new(producer), settings, transforms: Transforms(Vec::new()), place }
    }

    /// Shuffles each run of so many records, which are held in memory.
    #[must_use]
    pub fn shuffle(mut self, records: usize) -> StreamLoader<T> {
        self.settings.block = Some(records.max(1));
        self
    }

    placed!();
    transforms!();

    /// Gives this rank its part of each step's `batch_size × world_size` records. Every rank must call it, and takes rank 0's
    /// seed. An epoch's last step may leave out up to `world_size − 1` records.
    #[track_caller]
    pub fn shard(mut self, group: &ProcessGroup) -> Result<StreamLoader<T>> {
        (self.settings.rank, self.settings.world_size) = (group.rank(), group.world_size());
        let seed = self.place.lock().seed;
        Ok(self.seed(group.of_rank_zero(vec![seed])?[0]))
    }

    /// A new epoch or, the first time after [`load_state_dict`](StreamLoader::load_state_dict), the rest of the saved one.
    pub fn iter(&self) -> StreamBatches<T> {
        if self.settings.world_size > 1 {
            random::set_rank(self.settings.rank);
            random::begin_training();
        }
        let mut place = self.place.lock();
        if std::mem::replace(&mut place.is_taken, true) {
            (place.epoch, place.offset) = (place.epoch + 1, 0);
        }
        let (sender, batches) = sync_channel(PREFETCHED);
        let (producer, transforms, settings, start) =
            (self.producer.clone(), self.transforms.clone(), self.settings, *place);
        let thread = thread::spawn(move || {
            producer(settings, start, &mut |batch, offset, is_last| {
                let batch = transforms.finish(
                    batch,
                    settings.device,
                    settings.pass,
                    start.seed_at(offset) ^ settings.rank as u64,
                );
                // Sending fails once the iterator is dropped.
                sender.send((batch, offset, is_last)).is_ok()
            })
        });
        StreamBatches { batches, thread: Some(thread), start, place: self.place.clone() }
    }

    /// A snapshot of the seed and of the place after the last batch that was given out. It may be taken inside the loop.
    pub fn state_dict(&self) -> StateDict {
        let Place { seed, epoch, offset, .. } = *self.place.lock();
        let numbers = [seed, epoch, offset as u64].map(|number| Tensor::from_data(vec![number as i64], []));
        STATE.map(str::to_owned).into_iter().zip(numbers).collect()
    }

    /// Loads a [`state_dict`](StreamLoader::state_dict), all or nothing. It may be from any number of ranks.
    pub fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        let [seed, epoch, offset] = STATE.map(|name| state[name].try_to_data::<i64>().map(|data| data[0]));
        let (seed, (Ok(epoch), Ok(offset))) = (seed? as u64, (epoch?.try_into(), offset?.try_into())) else {
            return Err(Error::impossible_state("the loader's epoch or offset"));
        };
        *self.place.lock() = Place { seed, epoch, offset, is_taken: false };
        Ok(())
    }

    /// The same loader, whose batches go to `device`. For evaluation it has a place of its own, and takes all the records in order.
    pub(crate) fn onto(&self, device: Device, pass: Pass) -> StreamLoader<T> {
        let (mut settings, mut place) = (Settings { device: Some(device), pass, ..self.settings }, self.place.clone());
        if pass == Pass::Evaluation {
            settings = Settings { block: None, drop_last: false, rank: 0, world_size: 1, ..settings };
            place = Arc::new(Mutex::new(Place::first(0)));
        }
        StreamLoader { producer: self.producer.clone(), settings, transforms: self.transforms.clone(), place }
    }
}

/// An epoch's records from a place on.
fn ordered<R>(
    mut records: impl Iterator<Item = Result<R>>,
    block: Option<usize>,
    place: Place,
) -> Result<impl Iterator<Item = Result<R>>> {
    let size = block.unwrap_or(1);
    let (mut read, mut given) = (place.offset / size * size, place.offset % size);
    if records.by_ref().take(read).try_fold(0, |count, record| record.map(|_| count + 1))? < read {
        return Err(Error::impossible_state("the loader's offset, which is past the end of the stream"));
    }
    let blocks = std::iter::from_fn(move || {
        let mut held = Vec::from_iter(records.by_ref().take(size).map(Some));
        let order =
            if block.is_some() { shuffled(held.len(), !place.seed_at(read)) } else { Vec::from_iter(0..held.len()) };
        read += held.len();
        let skipped = std::mem::take(&mut given);
        (!held.is_empty()).then(|| order.into_iter().skip(skipped).filter_map(move |at| held[at].take()))
    });
    Ok(blocks.fuse().flatten())
}

impl<T: Tensors> IntoIterator for &StreamLoader<T> {
    type Item = T;
    type IntoIter = StreamBatches<T>;

    fn into_iter(self) -> StreamBatches<T> {
        self.iter()
    }
}

impl<T> fmt::Debug for StreamLoader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamLoader").field(&self.settings).field(&*self.place.lock()).finish()
    }
}

/// The batches of one epoch of a [`StreamLoader`]. Dropping it stops the thread, once that has its next record.
#[derive(Debug)]
pub struct StreamBatches<T> {
    batches: Receiver<(T, usize, bool)>,
    /// Until the epoch is over.
    thread: Option<JoinHandle<Result<()>>>,
    start: Place,
    place: Arc<Mutex<Place>>,
}

impl<T> StreamBatches<T> {
    /// The next batch, or the stream's error, which `next` panics with.
    pub fn try_next(&mut self) -> Result<Option<T>> {
        let Ok((batch, offset, is_last)) = self.batches.recv() else {
            let outcome = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
            return outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)).map(|()| None);
        };
        self.thread.take_if(|_| is_last);
        self.place.lock().advance(self.start, (!is_last).then_some(offset));
        Ok(Some(batch))
    }

    pub(crate) fn is_over(&self) -> bool {
        self.thread.is_none()
    }
}

impl<T> Iterator for StreamBatches<T> {
    type Item = T;

    #[track_caller]
    fn next(&mut self) -> Option<T> {
        self.try_next().or_panic()
    }
}
