//! The plans that a device has compiled, by key, with their captures.

use super::{compiled::Compiled, key::Key, replay::Replays};
use lru::LruCache;
use rustc_hash::FxBuildHasher;
use std::sync::Arc;

const CACHED_BYTES: usize = 256 << 20;
/// Each may also hold some of a driver's objects, whose size is not known.
const MOST_PLANS: usize = 4096;
/// A step may be this many plans. They are kept whatever their size, or each step would compile them again.
const FEWEST_PLANS: usize = 4;

pub(super) struct Cache {
    plans: LruCache<Key, Entry, FxBuildHasher>,
    bytes: usize,
}

struct Entry {
    compiled: Arc<Compiled>,
    replays: Replays,
    bytes: usize,
}

impl Cache {
    pub fn new() -> Cache {
        Cache { plans: LruCache::unbounded_with_hasher(FxBuildHasher), bytes: 0 }
    }

    /// Of the host's memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn peek(&self, key: &Key) -> Option<Arc<Compiled>> {
        self.plans.peek(key).map(|entry| entry.compiled.clone())
    }

    /// It is then the latest.
    pub fn get(&mut self, key: &Key) -> Option<Arc<Compiled>> {
        self.plans.get(key).map(|entry| entry.compiled.clone())
    }

    /// It is then the latest.
    pub fn put(&mut self, mut key: Key, compiled: Arc<Compiled>) {
        let bytes = key.shrink() + compiled.host_bytes() + size_of::<(Key, Entry)>();
        let replaced = self.plans.put(key, Entry { compiled, replays: Replays::default(), bytes });
        self.bytes = self.bytes + bytes - replaced.map_or(0, |entry| entry.bytes);
        while self.plans.len() > if self.bytes > CACHED_BYTES { FEWEST_PLANS } else { MOST_PLANS } {
            self.bytes -= self.plans.pop_lru().map_or(0, |(_, entry)| entry.bytes);
        }
    }

    /// Each plan's captures, the latest plan's first.
    pub fn replays(&mut self) -> impl Iterator<Item = &mut Replays> {
        self.plans.iter_mut().map(|(_, entry)| &mut entry.replays)
    }

    pub fn drop_captures(&mut self) {
        self.replays().for_each(Replays::clear);
    }
}
