//! Host memory for tensors.

use super::pointer;
use crate::memory::{ALIGNMENT, Address, Allocator};
use memmap2::MmapMut;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::alloc::{self, Layout};

/// A block of this size is mapped, in huge pages where there are any. Small ones cost a page walk every 4 KiB.
const HUGE_PAGE: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Heap {
    maps: Mutex<FxHashMap<Address, MmapMut>>,
}

impl Allocator for Heap {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        if bytes < HUGE_PAGE {
            // SAFETY: the pool never asks for zero bytes.
            let block = unsafe { alloc::alloc(Layout::from_size_align(bytes, ALIGNMENT).ok()?) };
            return (!block.is_null()).then(|| block.expose_provenance() as Address);
        }
        // Linux aligns a map to huge pages if its length is a multiple of one.
        let mut map = MmapMut::map_anon(bytes.checked_next_multiple_of(HUGE_PAGE)?).ok()?;
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, 0, bytes / HUGE_PAGE * HUGE_PAGE);
        let address = map.as_mut_ptr().expose_provenance() as Address;
        self.maps.lock().insert(address, map);
        Some(address)
    }

    fn free(&self, address: Address, bytes: usize) {
        if bytes >= HUGE_PAGE {
            return drop(self.maps.lock().remove(&address));
        }
        // SAFETY: `allocate` made this block, with this layout.
        unsafe { alloc::dealloc(pointer(address), Layout::from_size_align_unchecked(bytes, ALIGNMENT)) }
    }
}
