//! One vector loop over a tile, and when it runs.

use super::{
    super::element::Transfer,
    folds::Folds,
    geometry::Level,
    loops::Map,
    table::Table,
    walk::{Linear, Walk},
};
use smallvec::SmallVec;

/// `(target, two operands, a constant, count)`
pub(super) type Integers = unsafe fn(*mut u8, [*const i64; 2], i64, usize);

/// An array of lanes, named by the instruction that fills it.
pub(super) type Array = usize;

/// How often an instruction runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    /// Once for a task, as its lanes are the same in all the task's tiles.
    Prologue,
    /// Before each chunk of rows.
    Opening,
    /// For each band of rows in this sweep.
    Band(usize),
    /// For each tile of the band.
    Tiles(usize),
    Closing,
}

pub(super) struct Instruction {
    pub action: Action,
    pub level: Level,
    pub section: Section,
    pub lane_size: usize,
    pub operands: SmallVec<[Array; 3]>,
    /// The operands, the last perhaps repeated, each with its bytes for a row of the band.
    pub reads: [(Array, usize); 3],
    /// Where its buffer starts, in bytes.
    pub buffer: usize,
}

/// A walk that has starts takes them as the first operand.
pub(super) enum Action {
    Fill(u64),
    /// Repeats each lane of an array of a lower level.
    Spread(Level),
    /// With `in_place`, lanes that are contiguous in memory are read where they are.
    Load {
        memory: Memory,
        in_place: bool,
    },
    /// `(starts)`: each row, at the table's offsets from its start.
    LoadByTable(Memory, Table),
    Position(Linear),
    Integers(Integers, i64),
    /// `(starts?, key)`
    Random(Walk),
    /// `(index, ticket)`
    Check(i64),
    /// `(starts, mask)`: the mask, less the runs that another thread stores.
    Owned,
    Map(Map),
    /// `(mask, yes, no)`, with a mask of a lower level. Where that is uniform, the result is the operand's own lanes.
    Choose(Level),
    /// `(source, accumulator)`
    FoldRows(Folds),
    /// `(source, accumulator)`, lane by lane.
    Accumulate(Folds),
    /// `(factor, factor, accumulator)`: those two for a sum of products of `f32`s.
    FoldProducts,
    AccumulateProducts,
    /// `(starts?, value, mask?)`
    Store(Memory),
    /// `(accumulator)`
    StorePartial(Folds, Memory),
}

pub(super) struct Memory {
    pub argument: usize,
    pub walk: Walk,
    pub transfer: Transfer,
}
