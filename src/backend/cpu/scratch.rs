//! Each thread's working memory, kept from step to step.

use bytemuck::{Pod, Zeroable};
use std::cell::RefCell;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; LINE]);

/// The `f32`s in a cache line.
pub(super) const LINE: usize = 16;

/// More is given back at once. The work that needs it takes far longer than allocating does.
const KEPT_BYTES: usize = 16 << 20;

thread_local! {
    /// A stack, as a thread that holds some memory may run a task that needs more.
    static SPARE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

/// Lends slices of these lengths, which hold leftovers. Each starts a cache line.
pub(super) fn with_scratch<const N: usize>(lengths: [usize; N], body: impl FnOnce([&mut [f32]; N])) {
    let mut lines = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    let needed = lengths.iter().map(|length| length.div_ceil(LINE)).sum();
    if lines.len() < needed {
        lines = vec![CacheLine::zeroed(); needed];
    }
    let mut rest: &mut [f32] = bytemuck::cast_slice_mut(&mut lines);
    body(lengths.map(|length| {
        let part = rest.split_off_mut(..length.next_multiple_of(LINE)).expect("the lengths were added up");
        &mut part[..length]
    }));
    if size_of_val(&lines[..]) <= KEPT_BYTES {
        SPARE.with_borrow_mut(|spare| spare.push(lines));
    }
}
