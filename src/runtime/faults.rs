//! Turns a kernel's report of a bad index back into the op and the line that it came from.

use crate::{
    Error, Result,
    backend::{FAULT_ENTRIES, Fault},
    origin::Origin,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::sync::{
    LazyLock,
    atomic::{AtomicUsize, Ordering},
};

/// An op that indexes, and the size of the dimension.
type Site = (Origin, usize);

/// Numbered from one.
static SITES: LazyLock<Mutex<FxHashMap<Site, u64>>> = LazyLock::new(Mutex::default);

/// A number for this thread, which no other running one is likely to have.
pub(super) fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

/// The entry of a device's table that this thread's plans report to.
pub(super) fn own_entry() -> u16 {
    (thread_number() % FAULT_ENTRIES) as u16
}

/// What a kernel needs to report a bad index at this site to this thread.
pub(super) fn ticket(origin: Origin, size: usize) -> u64 {
    let mut sites = SITES.lock();
    let next = sites.len() as u64 + 1;
    u64::from(own_entry()) << 32 | *sites.entry((origin, size)).or_insert(next)
}

/// Each fault is reported once.
pub(super) fn take(table: &[Fault], entry: u16) -> Result<()> {
    let fault = &table[usize::from(entry)];
    if fault.site.load(Ordering::Relaxed) == 0 {
        return Ok(());
    }
    let (number, index) = (fault.site.swap(0, Ordering::Acquire), fault.index.load(Ordering::Relaxed) as i64);
    match SITES.lock().iter().find(|(_, site)| **site == number) {
        Some((&(Origin { op, location, .. }, size), _)) => Err(Error::IndexOutOfRange { op, location, index, size }),
        None => Ok(()),
    }
}
