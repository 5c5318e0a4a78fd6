//! What a GPU does in the background: copies into shared memory, and products on tensor cores. Until a thread has waited
//! for one, what it writes is undefined.

use super::memory::{Location, Value};
use crate::{backend::cpu::scalar, dtype::DType, ir::loops::VariableId, ir::op::Merge};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Each element of a variable that a batch of products writes, among those of all threads.
pub(super) type Sums = FxHashMap<(VariableId, usize), Value>;

/// Each with its thread.
type Copies = Vec<(usize, Location, DType, Value)>;

#[derive(Default)]
pub(super) struct Background {
    /// The batch that has not been ended, and the others.
    pub copies: Copies,
    pub batches: VecDeque<Copies>,
    pub products: VecDeque<Sums>,
}

/// What has passed through a queue.
#[derive(Default)]
pub(super) struct Traffic {
    pub slot_length: usize,
    /// The elements of the slot that the producers hold.
    pub acquired: std::ops::Range<usize>,
    /// What each slot held when it was committed, until its turn is waited for.
    pub committed: VecDeque<Vec<Value>>,
    /// The steps that the producers have taken, and the consumers.
    pub steps: [usize; 2],
}

impl Background {
    pub fn is_multiplying(&self) -> bool {
        !self.products.is_empty()
    }
}

/// The two halves of a pair, as the bits of their registers.
pub(super) fn unpack(pair: u64, dtype: DType) -> [u64; 2] {
    // SAFETY: each is one half.
    [pair as u16, (pair >> 16) as u16]
        .map(|half| unsafe { scalar::load(dtype, (&raw const half).expose_provenance() as u64) })
}

pub(super) fn pack(rounded: [u64; 2], dtype: DType) -> u64 {
    let mut halves = [0u16; 2];
    for (half, bits) in halves.iter_mut().zip(rounded) {
        // SAFETY: it is one half, and this thread's own.
        unsafe { scalar::store(dtype, std::ptr::from_mut(half).expose_provenance() as u64, bits, Merge::Replace) };
    }
    u64::from(halves[0]) | u64::from(halves[1]) << 16
}
