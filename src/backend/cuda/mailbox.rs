//! A word of host memory, to which a graph posts its loss while the rest of it still runs.
//!
//! So a loop that reads the loss after each step records the next one while the GPU is busy.

use super::driver::{Context, Outcome};
use crate::memory::Address;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

pub(super) struct Mailbox {
    /// The number of the latest post that has arrived, then its bits.
    word: &'static AtomicU64,
    /// The number of the latest that was started.
    started: AtomicU32,
}

impl Mailbox {
    pub fn new(context: &Context) -> Outcome<Mailbox> {
        // SAFETY: the memory is zeroed, aligned to a page, never freed, and otherwise written only by `post.cu`.
        let word = unsafe { &*context.pinned(size_of::<AtomicU64>())?.cast() };
        Ok(Mailbox { word, started: AtomicU32::new(0) })
    }

    pub fn address(&self) -> Address {
        self.word.as_ptr().expose_provenance() as Address
    }

    /// Counts a graph that was just launched, and gives the number of its post.
    pub fn expect(&self) -> u32 {
        self.started.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
    }

    /// Waits for a post. Gives `None` if a later one has replaced it, or if the stream has stopped.
    pub fn receive(&self, context: &Context, number: u32) -> Option<u32> {
        loop {
            let word = self.word.load(Ordering::Acquire);
            match ((word >> 32) as u32).wrapping_sub(number).cast_signed() {
                0 => return Some(word as u32),
                ..0 if context.stream.is_busy() => std::thread::yield_now(),
                _ => return None,
            }
        }
    }
}
