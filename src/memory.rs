//! A device's memory: a pool that reuses freed blocks, and the storage that computed tensors hold.

use crate::{Device, Error, Result, Stats};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// Means something only to the back end that gave it out.
pub(crate) type Address = u64;

/// Every block starts at a multiple of this, which cuBLASLt's fastest kernels need.
pub(crate) const ALIGNMENT: usize = 256;

/// Freed blocks are kept up to this many bytes, or the peak in use if that is more.
const IDLE_BYTES: usize = 64 << 20;

/// The first offset from `start` on at which these bytes lie in one of a block's buffers, if any can hold them.
pub(crate) fn start_in_one_buffer(start: usize, bytes: usize, buffer_bytes: usize) -> usize {
    if bytes <= buffer_bytes - start % buffer_bytes { start } else { start.next_multiple_of(buffer_bytes) }
}

pub(crate) trait Allocator: Send + Sync {
    fn allocate(&self, bytes: usize) -> Option<Address>;
    fn free(&self, address: Address, bytes: usize);
}

/// A freed block is reused at once. That is safe because each device runs its work in order.
pub(crate) struct Pool {
    device: Device,
    allocator: Box<dyn Allocator>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    idle: BTreeMap<usize, Vec<Address>>,
    idle_bytes: usize,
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
        let mut ledger = self.ledger.lock();
        let room = ledger.limit.unwrap_or(isize::MAX as usize).saturating_sub(ledger.in_use);
        let bytes = requested.max(1).checked_next_multiple_of(ALIGNMENT).filter(|&bytes| bytes <= room);
        let found = bytes.and_then(|bytes| {
            ledger.reuse(bytes, room.min(bytes + bytes / 8)).or_else(|| self.allocate_new(&mut ledger, bytes, room))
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
        if ledger.idle_bytes > ledger.peak.max(IDLE_BYTES).min(room - bytes) {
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
        for (bytes, addresses) in std::mem::take(&mut ledger.idle) {
            addresses.into_iter().for_each(|address| self.allocator.free(address, bytes));
        }
        ledger.idle_bytes = 0;
    }

    pub fn set_limit(&self, bytes: Option<usize>) {
        self.ledger.lock().limit = bytes;
    }

    pub fn add_to(&self, stats: Stats) -> Stats {
        let ledger = self.ledger.lock();
        Stats { allocations: ledger.allocations, bytes_in_use: ledger.in_use, peak_bytes: ledger.peak, ..stats }
    }
}

impl Ledger {
    fn reuse(&mut self, least: usize, most: usize) -> Option<(Address, usize)> {
        let found = self.idle.range_mut(least..=most).find_map(|(&bytes, free)| Some((free.pop()?, bytes)))?;
        self.idle_bytes -= found.1;
        Some(found)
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
        ledger.idle.entry(self.bytes).or_default().push(self.address);
        ledger.idle_bytes += self.bytes;
        ledger.in_use -= self.bytes;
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
