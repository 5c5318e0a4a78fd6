//! Which generated matmuls have beaten the library. Each contest is held once, and its result is kept on disk.

use super::{
    disk::DiskCache,
    driver::{Context, Outcome, Stream},
    libraries::CUBLAS_LT,
    nvrtc::Kernels,
};
use crate::ir::launch::Parameter;
use lru::LruCache;
use parking_lot::Mutex;
use std::{hash::Hash, num::NonZero, time::Duration};
use xxhash_rust::xxh3::Xxh3Default;

const REMEMBERED: NonZero<usize> = NonZero::new(4096).unwrap();
/// Whose turn it is to be timed. The card's clock drifts, and this order favours neither.
const TURNS: [usize; 8] = [0, 1, 1, 0, 1, 0, 0, 1];
const REPEATS: usize = 2;
/// Of the library's time. A contest is too short to meet the card's power limit, at which a smaller lead is lost.
const WINNING_SHARE: f64 = 0.95;

pub(super) struct Winners {
    /// All but the launch that a result depends on.
    setting: String,
    disk: DiskCache,
    known: Mutex<LruCache<u128, bool>>,
}

impl Winners {
    pub fn new(context: &Context, kernels: &Kernels) -> Winners {
        // SAFETY: it takes nothing.
        let library = CUBLAS_LT.as_ref().map(|api| unsafe { (api.cublasLtGetVersion)() });
        Winners {
            setting: format!("{} {} {library:?} {}", context.name, context.multiprocessors, kernels.recipe),
            disk: DiskCache::of_winners(),
            known: Mutex::new(LruCache::new(REMEMBERED)),
        }
    }

    /// `loops` is the key of the kernel's loop IR.
    pub fn key(&self, loops: u128, parameters: &[Parameter]) -> u128 {
        let mut hasher = Xxh3Default::new();
        (&self.setting, loops).hash(&mut hasher);
        for parameter in parameters {
            if let Parameter::Number(number) = parameter {
                number.hash(&mut hasher);
            }
        }
        hasher.digest128()
    }

    /// Whether the first beats the second.
    pub fn is_faster(
        &self,
        key: u128,
        context: &'static Context,
        both: [&dyn Fn(Stream) -> Outcome; 2],
    ) -> Outcome<bool> {
        if cfg!(feature = "test-switches") && std::env::var_os("SUITE_RIVALS_WIN").is_some() {
            return Ok(true);
        }
        let contest = || -> Outcome<bool> {
            if let Some(known) = self.disk.read(key) {
                return Ok(known == [1]);
            }
            let mut times = [Duration::ZERO; 2];
            for at in TURNS {
                times[at] += context.time(REPEATS, both[at])?;
            }
            let wins = times[0] < times[1].mul_f64(WINNING_SHARE);
            self.disk.write(&[key], &[wins.into()]);
            Ok(wins)
        };
        self.known.lock().try_get_or_insert(key, contest).copied()
    }
}
