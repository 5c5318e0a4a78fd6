//! A device's memory: a pool that reuses freed blocks, and the storage that computed tensors hold.

use crate::{
    device::{Device, Stats},
    error::{Error, Result},
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

/// Means something only to the back end that gave it out.
pub(crate) type Address = u64;

/// Every block starts at a multiple of this, which cuBLASLt's fastest kernels need.
pub(crate) const ALIGNMENT: usize = 256;

/// Freed blocks are kept up to this many bytes, or the peak in use if that is more.
const IDLE_BYTES: usize = 64 << 20;
/// While more than that is idle, a thread looks this often for blocks to give back.
const ROUND: Duration = Duration::from_secs(1);
/// It gives back those that have lain for this many rounds.
const STALE_ROUNDS: u64 = 30;
/// A device is short of memory, for its libraries and for other processes, if less than this part of it is free.
const RESERVED_PART: usize = 8;
const REMEMBERED_SIZES: usize = 4096;
/// A block is lent for no less than this part of it, or a small loop would keep a large one from going back.
const LENT_PART: usize = 8;

/// The first offset from `start` on at which these bytes lie in one of a block's buffers, if any can hold them.
pub(crate) fn start_in_one_buffer(start: usize, bytes: usize, buffer_bytes: usize) -> usize {
    if bytes <= buffer_bytes - start % buffer_bytes { start } else { start.next_multiple_of(buffer_bytes) }
}

pub(crate) trait Allocator: Send + Sync {
    fn allocate(&self, bytes: usize) -> Option<Address>;
    fn free(&self, address: Address, bytes: usize);
    /// The device's free bytes and all of its bytes, if it tells.
    fn free_and_total(&self) -> Option<[usize; 2]> {
        None
    }
}

/// A freed block is reused at once. That is safe because each device runs its work in order.
pub(crate) struct Pool {
    device: Device,
    allocator: Box<dyn Allocator>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// By size, each with the round that it was freed in.
    idle: BTreeMap<usize, Vec<(Address, u64)>>,
    idle_bytes: usize,
    /// The sizes of blocks that were given back. One that is needed again belongs to a loop, which must be let settle.
    returned: BTreeSet<usize>,
    round: u64,
    is_swept: bool,
    in_use: usize,
    peak: usize,
    allocations: u64,
    limit: Option<usize>,
}

impl Pool {
    pub fn new(device: Device, allocator: Box<dyn Allocator>) -> Pool {
        Pool { device, allocator, ledger: Mutex::default() }
    }

    pub fn allocate(&'static self, requested: usize) -> Result<Arc<Block>> {
        self.take(requested, false)
    }

    /// For one run's temporaries. A far larger idle block serves if it makes no new peak, so runs of many sizes share the largest.
    pub fn lend(&'static self, requested: usize) -> Result<Arc<Block>> {
        self.take(requested, true)
    }

    fn take(&'static self, requested: usize, is_brief: bool) -> Result<Arc<Block>> {
        let mut ledger = self.ledger.lock();
        let spare = if is_brief { ledger.peak - ledger.in_use } else { 0 };
        let room = ledger.limit.unwrap_or(isize::MAX as usize).saturating_sub(ledger.in_use);
        let bytes = requested.max(1).checked_next_multiple_of(ALIGNMENT).filter(|&bytes| bytes <= room);
        let found = bytes.and_then(|bytes| {
            let most = room.min(largest_fit(bytes).max(spare.min(LENT_PART.saturating_mul(bytes))));
            ledger.reuse(bytes, most).or_else(|| self.allocate_new(&mut ledger, bytes, room))
        });
        let Some((address, bytes)) = found else {
            let (in_use, limit) = (ledger.in_use, ledger.limit);
            return Err(Error::OutOfMemory { device: self.device, requested, in_use, limit, needed_by: None });
        };
        ledger.in_use += bytes;
        ledger.peak = ledger.peak.max(ledger.in_use);
        Ok(Arc::new(Block { address, bytes, owner: Owner::Pool(self) }))
    }

    fn allocate_new(&self, ledger: &mut Ledger, bytes: usize, room: usize) -> Option<(Address, usize)> {
        let is_new = ledger.returned.range(bytes..=largest_fit(bytes)).next().is_none();
        if ledger.idle_bytes > ledger.peak.max(IDLE_BYTES).min(room - bytes)
            || (is_new && ledger.idle_bytes > 0 && self.is_short_after(bytes))
        {
            self.release_idle(ledger);
        }
        let address = self.allocator.allocate(bytes).or_else(|| {
            self.release_idle(ledger);
            self.allocator.allocate(bytes)
        })?;
        ledger.allocations += 1;
        Some((address, bytes))
    }

    fn release_idle(&self, ledger: &mut Ledger) {
        self.give_back(ledger.take_idle(|_, _| true));
    }

    fn give_back(&self, blocks: Vec<(Address, usize)>) {
        blocks.into_iter().for_each(|(address, bytes)| self.allocator.free(address, bytes));
    }

    fn is_short_after(&self, bytes: usize) -> bool {
        self.allocator.free_and_total().is_some_and(|[free, total]| free.saturating_sub(bytes) < total / RESERVED_PART)
    }

    /// For the memory that the driver and its libraries take for themselves, which a steady loop never asks of them.
    pub fn make_room(&self) {
        let mut ledger = self.ledger.lock();
        if ledger.idle_bytes > 0 && self.is_short_after(0) {
            self.release_idle(&mut ledger);
        }
    }

    fn keep_sweeping(&self) {
        thread::sleep(ROUND);
        while self.sweep() {
            thread::sleep(ROUND);
        }
    }

    /// Ends a round, and gives whether another is needed.
    fn sweep(&self) -> bool {
        let (is_short, mut ledger) = (self.is_short_after(0), self.ledger.lock());
        ledger.is_swept = ledger.idle_bytes > IDLE_BYTES;
        if ledger.is_swept {
            self.give_back(
                ledger.take_idle(|rounds, is_needed| rounds >= if is_short && !is_needed { 1 } else { STALE_ROUNDS }),
            );
            ledger.round += 1;
        }
        ledger.is_swept
    }

    pub fn set_limit(&self, bytes: Option<usize>) {
        self.ledger.lock().limit = bytes;
    }

    pub fn add_to(&self, stats: Stats) -> Stats {
        let ledger = self.ledger.lock();
        Stats { allocations: ledger.allocations, bytes_in_use: ledger.in_use, peak_bytes: ledger.peak, ..stats }
    }
}

/// The largest block that serves for so many bytes.
fn largest_fit(bytes: usize) -> usize {
    bytes + bytes / 8
}

impl Ledger {
    fn reuse(&mut self, least: usize, most: usize) -> Option<(Address, usize)> {
        let found = self.idle.range_mut(least..=most).find_map(|(&bytes, free)| Some((free.pop()?.0, bytes)))?;
        self.idle_bytes -= found.1;
        Some(found)
    }

    /// Removes the idle blocks that `goes` picks, given the rounds that each has lain and whether its size is a loop's.
    fn take_idle(&mut self, goes: impl Fn(u64, bool) -> bool) -> Vec<(Address, usize)> {
        let mut taken = Vec::new();
        self.idle.retain(|&bytes, free| {
            let is_needed = self.returned.contains(&bytes);
            taken.extend(
                free.extract_if(.., |(_, freed)| goes(self.round - *freed, is_needed)).map(|(at, _)| (at, bytes)),
            );
            !free.is_empty()
        });
        if self.returned.len() > REMEMBERED_SIZES {
            self.returned.clear();
        }
        self.returned.extend(taken.iter().map(|block| block.1));
        self.idle_bytes -= taken.iter().map(|block| block.1).sum::<usize>();
        taken
    }
}

/// Goes back to its pool when dropped.
pub(crate) struct Block {
    pub address: Address,
    pub bytes: usize,
    owner: Owner,
}

enum Owner {
    Pool(&'static Pool),
    Whole(#[expect(dead_code, reason = "kept alive")] Arc<Block>),
}

impl Block {
    pub fn part(self: &Arc<Block>, offset: usize, bytes: usize) -> Arc<Block> {
        Arc::new(Block { address: self.address + offset as Address, bytes, owner: Owner::Whole(self.clone()) })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Owner::Pool(pool) = self.owner else { return };
        let mut ledger = pool.ledger.lock();
        let round = ledger.round;
        ledger.idle.entry(self.bytes).or_default().push((self.address, round));
        ledger.idle_bytes += self.bytes;
        ledger.in_use -= self.bytes;
        if ledger.idle_bytes > IDLE_BYTES && !ledger.is_swept {
            ledger.is_swept = thread::Builder::new().spawn(|| pool.keep_sweeping()).is_ok();
        }
    }
}

/// The bytes of a computed value. Replay may move them to another block, so an address is good only under the
/// device's lock.
pub(crate) struct Storage {
    /// The block's, for each step to read without a second lock.
    address: AtomicU64,
    block: Mutex<Arc<Block>>,
}

impl Storage {
    pub fn new(block: Arc<Block>) -> Arc<Storage> {
        Arc::new(Storage { address: AtomicU64::new(block.address), block: Mutex::new(block) })
    }

    pub fn address(&self) -> Address {
        self.address.load(Ordering::Relaxed)
    }

    pub fn move_to(&self, block: Arc<Block>) {
        self.address.store(block.address, Ordering::Relaxed);
        *self.block.lock() = block;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{sync::atomic::AtomicUsize, time::Instant};

    const GIB: usize = 1 << 30;
    const TOTAL: usize = 80 * GIB;

    /// Counts the bytes that the pool and all others have taken.
    impl Allocator for &'static AtomicUsize {
        fn allocate(&self, bytes: usize) -> Option<Address> {
            let fits = self.load(Ordering::Relaxed) + bytes <= TOTAL;
            fits.then(|| self.fetch_add(bytes, Ordering::Relaxed) as Address)
        }

        fn free(&self, _: Address, bytes: usize) {
            self.fetch_sub(bytes, Ordering::Relaxed);
        }

        fn free_and_total(&self) -> Option<[usize; 2]> {
            Some([TOTAL - self.load(Ordering::Relaxed), TOTAL])
        }
    }

    /// A pool that the test sweeps itself, and the gibibytes that are taken of its card.
    fn card() -> (&'static Pool, &'static AtomicUsize, impl Fn() -> usize) {
        let taken: &'static AtomicUsize = Box::leak(Box::default());
        let pool = Box::leak(Box::new(Pool::new(Device::Cuda(0), Box::new(taken))));
        pool.ledger.get_mut().is_swept = true;
        (pool, taken, || taken.load(Ordering::Relaxed) / GIB)
    }

    #[test]
    fn idle_blocks_make_way_before_the_card_is_full() {
        let (pool, others, taken) = card();
        drop(pool.allocate(50 * GIB));
        let kept = pool.allocate(25 * GIB);
        assert_eq!(taken(), 25);
        drop(kept);
        pool.make_room();
        assert_eq!(taken(), 25);
        others.fetch_add(50 * GIB, Ordering::Relaxed);
        pool.make_room();
        assert_eq!(taken(), 50);
    }

    #[test]
    fn runs_of_many_sizes_borrow_the_largest_block_but_make_no_new_peak() {
        let (pool, ..) = card();
        drop(pool.lend(8 * GIB));
        (1..8).for_each(|gibibytes| drop(pool.lend(gibibytes * GIB)));
        assert_eq!(pool.add_to(Stats::default()).allocations, 1);
        let _held = pool.allocate(GIB);
        assert_eq!(pool.lend(2 * GIB).unwrap().bytes, 2 * GIB);
    }

    #[test]
    fn a_slow_loop_that_fills_the_card_comes_to_allocate_nothing() {
        let (pool, ..) = card();
        let step = || {
            for gibibytes in [40, 24, 14] {
                drop(pool.allocate(gibibytes * GIB).unwrap());
                pool.sweep();
            }
            pool.add_to(Stats::default()).allocations
        };
        // Its peak, which bounds what may lie idle.
        drop(pool.allocate(79 * GIB));
        let settled = [(); 4].map(|()| step())[3];
        assert_eq!([(); 50].map(|()| step()), [settled; 50]);
    }

    #[test]
    fn blocks_that_lie_unused_go_back_and_those_of_a_loop_stay() {
        let (pool, _, taken) = card();
        drop([pool.allocate(30 * GIB), pool.allocate(GIB)]);
        for _ in 0..=STALE_ROUNDS {
            assert_eq!(taken(), 31);
            drop(pool.allocate(GIB));
            pool.sweep();
        }
        assert_eq!((taken(), pool.add_to(Stats::default()).allocations), (1, 2));
    }

    #[test]
    fn a_process_that_does_nothing_more_gives_a_full_card_back() {
        let (pool, _, taken) = card();
        pool.ledger.lock().is_swept = false;
        drop(pool.allocate(75 * GIB));
        let start = Instant::now();
        while taken() > 0 {
            assert!(start.elapsed() < 20 * ROUND);
            thread::sleep(ROUND / 10);
        }
    }
}
