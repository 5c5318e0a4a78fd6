//! Global and shared memory that remember who wrote each element, and when.

use crate::{
    backend::cpu::scalar,
    dtype::DType,
    ir::loops::{Loops, Write},
    ir::op::Merge,
    memory::Address,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

pub(super) const UNDEFINED: &str = "it rests on a value that was never set, or whose load races with a store";

/// The bits of a register.
#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    pub bits: u64,
    pub is_defined: bool,
}

/// The bytes that an argument or a shared array may touch, and where its element zero is.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub start: Address,
    pub first: Address,
    pub end: Address,
}

/// Who makes an access, and after how many of the barriers that order it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    pub workgroup: usize,
    pub thread: usize,
    pub barriers: usize,
}

/// Each workgroup has shared memory of its own, though here they take turns with one block.
pub(super) type Location = (Option<usize>, Address);

pub(super) struct Memories {
    shared: Vec<u128>,
    /// The first writer and the first other one since each barrier, which between them race with all that any writer does.
    writes: FxHashMap<Location, SmallVec<[(Stamp, Write); 1]>>,
    /// The shared elements that hold something defined, in this attempt.
    defined: FxHashSet<Location>,
    loaded: FxHashSet<Location>,
    /// What the stores to global memory replaced, in order.
    replaced: Vec<(DType, Address, u64)>,
}

impl Region {
    /// The address of these lanes.
    pub fn find(self, element: i64, lanes: usize, dtype: DType) -> Result<Address, String> {
        let (address, bytes) =
            (self.first.wrapping_add_signed(element * dtype.size() as i64), (lanes * dtype.size()) as u64);
        if address < self.start || address + bytes > self.end {
            return Err(format!("element {element} is out of bounds"));
        }
        match (address - self.start) % bytes.min(16) {
            0 => Ok(address),
            _ => Err(format!("the vector at element {element} is not aligned")),
        }
    }
}

impl Stamp {
    fn races_with(self, other: Stamp) -> bool {
        self.workgroup != other.workgroup || (self.thread != other.thread && self.barriers == other.barriers)
    }
}

impl Memories {
    pub fn new(loops: &Loops) -> Memories {
        let (writes, defined, loaded, replaced) = Default::default();
        Memories { shared: vec![0; loops.shared_bytes() / 16], writes, defined, loaded, replaced }
    }

    pub fn shared_region(&mut self, loops: &Loops, array: usize) -> Region {
        let start = (self.shared.as_mut_ptr().expose_provenance() + loops.shared_offset(array)) as Address;
        Region {
            start,
            first: start,
            end: start + (loops.shared[array].length * loops.shared[array].element_bytes) as u64,
        }
    }

    /// The location was found in a region.
    pub fn load(&mut self, location: Location, dtype: DType, stamp: Stamp) -> Value {
        self.loaded.insert(location);
        let races =
            self.writes.get(&location).is_some_and(|writes| writes.iter().any(|(other, _)| stamp.races_with(*other)));
        let is_set = location.0.is_none() || self.defined.contains(&location);
        // SAFETY: regions are live memory.
        Value { bits: unsafe { scalar::load(dtype, location.1) }, is_defined: is_set && !races }
    }

    /// The location was found in a region.
    pub fn store(
        &mut self,
        location: Location,
        dtype: DType,
        stamp: Stamp,
        write: Write,
        value: Value,
    ) -> Result<(), String> {
        let writes = self.writes.entry(location).or_default();
        let may_race = |other: Write| other == write && !matches!(write, Write::Own(_));
        if let Some((other, _)) = writes.iter().find(|(other, kind)| stamp.races_with(*other) && !may_race(*kind)) {
            return Err(format!("it races with a store by thread {} of workgroup {}", other.thread, other.workgroup));
        }
        if !writes.contains(&(stamp, write))
            && writes.iter().filter(|(other, _)| other.barriers == stamp.barriers).count() < 2
        {
            writes.push((stamp, write));
        }
        let merge = match write {
            Write::Own(_) | Write::Any => Merge::Replace,
            Write::Add => Merge::Add,
            Write::Max => Merge::Max,
        };
        // A thread that only keeps the others company may pass on what is undefined, but not beyond its workgroup.
        let is_defined =
            value.is_defined && (merge == Merge::Replace || location.0.is_none() || self.defined.contains(&location));
        match location {
            (Some(_), _) if is_defined => _ = self.defined.insert(location),
            (Some(_), _) => _ = self.defined.remove(&location),
            (None, _) if !is_defined => return Err(UNDEFINED.to_owned()),
            // SAFETY: regions are live memory.
            (None, address) => self.replaced.push((dtype, address, unsafe { scalar::load(dtype, address) })),
        }
        // SAFETY: likewise, and this launch is the only one that uses it.
        unsafe { scalar::store(dtype, location.1, value.bits, merge) };
        Ok(())
    }

    /// Takes a half out of shared memory, which is then undefined there. Those who wrote it race with no one.
    pub fn take_half(&mut self, location: Location) -> Value {
        self.writes.remove(&location);
        // SAFETY: regions are live memory.
        Value { bits: unsafe { scalar::load(DType::U16, location.1) }, is_defined: self.defined.remove(&location) }
    }

    pub fn put_half(&mut self, location: Location, value: Value) {
        self.defined.extend(value.is_defined.then_some(location));
        // SAFETY: regions are live memory, and this launch is the only one that uses it.
        unsafe { scalar::store(DType::U16, location.1, value.bits, Merge::Replace) };
    }

    /// If so, puts memory back as it was, and keeps what is known of the stores.
    pub fn restart_if_loads_were_overwritten(&mut self) -> bool {
        let restarts = self.loaded.iter().any(|location| self.writes.contains_key(location));
        if restarts {
            self.defined.clear();
            for (dtype, address, bits) in self.replaced.drain(..).rev() {
                // SAFETY: it was stored to before.
                unsafe { scalar::store(dtype, address, bits, Merge::Replace) };
            }
        }
        restarts
    }
}
