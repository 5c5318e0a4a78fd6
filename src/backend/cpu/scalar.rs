//! The CPU's arithmetic on one number, as the bits of its register, for the interpreter of loop IR.

use super::{
    element::{self, Runs},
    fused::{loops, philox},
};
use crate::{dtype::DType, ir::op::MapOp, ir::op::Merge, memory::Address};
use std::ptr;

pub(crate) fn map(op: MapOp, operands: [u64; 3], source: DType, target: DType) -> u64 {
    let apply = |function: loops::Map, operands: [u64; 3]| {
        let mut result = 0u64;
        // SAFETY: each of these has room for one lane of any type.
        unsafe { function((&raw mut result).cast(), operands.each_ref().map(|bits| ptr::from_ref(bits).cast()), 1) };
        result
    };
    let exact = apply(loops::map(op, source, target), operands);
    loops::narrowing(target).map_or(exact, |narrowing| apply(narrowing, [exact; 3]))
}

/// # Safety
/// An element of this dtype is at the address.
pub(crate) unsafe fn load(dtype: DType, address: Address) -> u64 {
    let (mut bits, memory) = (0u64, ptr::with_exposed_provenance_mut(address as usize));
    // SAFETY: as the caller vouches.
    unsafe { element::loader(dtype)((&raw mut bits).cast(), memory, &Runs::one(0, 1, 1)) };
    bits
}

/// # Safety
/// An element of this dtype is at the address, and nothing else is using it.
pub(crate) unsafe fn store(dtype: DType, address: Address, mut bits: u64, merge: Merge) {
    let memory = ptr::with_exposed_provenance_mut(address as usize);
    // SAFETY: as the caller vouches.
    unsafe { element::storer(dtype, merge)((&raw mut bits).cast(), memory, &Runs::one(0, 1, 1)) };
}

pub(crate) fn random_word(key: u64, position: i64) -> u64 {
    let mut word = [0];
    philox::fill(&mut word, key, position, 1);
    word[0] as u64
}
