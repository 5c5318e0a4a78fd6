//! The loaded kernels by their loop IR. Plans for new sizes mostly repeat it, and printing it takes longer than planning.

use super::{
    driver::{Function, Outcome},
    nvrtc::{Kernels, LOADED_KERNELS},
    print::print,
};
use crate::ir::loops::Loops;
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{hash::Hash, sync::Arc};
use xxhash_rust::xxh3::Xxh3Default;

type Loaded = (u128, Arc<Function>);

pub(super) struct Generated(Mutex<LruCache<u128, Arc<Function>>>);

impl Generated {
    pub fn new() -> Generated {
        Generated(Mutex::new(LruCache::new(LOADED_KERNELS)))
    }

    /// The key of each, and its function. `meanwhile` runs while any are compiled.
    pub fn load<R>(
        &self,
        kernels: &Kernels,
        all: &[Loops],
        meanwhile: impl FnOnce() -> R,
    ) -> Outcome<(Vec<Loaded>, R)> {
        let keys: Vec<u128> = all.iter().map(key_of).collect();
        let known = |key: &u128| Some((*key, self.0.lock().get(key)?.clone()));
        let mut found: FxHashMap<u128, Arc<Function>> = keys.iter().filter_map(known).collect();
        let missing: FxHashMap<u128, &Loops> =
            keys.iter().copied().zip(all).filter(|(key, _)| !found.contains_key(key)).collect();
        let sources: Vec<String> = missing.values().copied().map(print).collect();
        let (functions, result) = kernels.load(&sources.iter().map(String::as_str).collect::<Vec<_>>(), meanwhile)?;
        for ((&key, loops), function) in missing.iter().zip(functions) {
            function.allow_shared(loops.shared_bytes() as u32)?;
            self.0.lock().put(key, function.clone());
            found.insert(key, function);
        }
        Ok((keys.iter().map(|key| (*key, found[key].clone())).collect(), result))
    }
}

fn key_of(loops: &Loops) -> u128 {
    let mut hasher = Xxh3Default::new();
    loops.hash(&mut hasher);
    hasher.digest128()
}
