//! The machine that loop IR is written for.

/// What a schedule may use.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    pub multiprocessors: usize,
    /// The most threads that a workgroup has: a power of two from 256 to 1,024.
    pub workgroup: usize,
    /// The fewest threads that a subgroup has, up to 32; one without subgroups.
    pub subgroup: usize,
    /// The most shared memory that one workgroup can have.
    pub shared_bytes: usize,
    /// The shared memory that tables and long rows may be kept in: none, without a large first cache and float atomics.
    pub scratchpad_bytes: usize,
    /// What the last cache keeps of one step for the next, if loads and stores take hints and can be prefetched.
    pub cache_bytes: Option<usize>,
    pub vectors: Vectors,
    /// A kernel's parameters can hold addresses, so one launch can serve many tensors.
    pub pointers: bool,
    /// The high half of a product of words takes one instruction.
    pub wide_multiply: bool,
    /// Its compiler unrolls a loop when it is told to.
    pub unrolls: bool,
    /// Who multiplies halves on tensor cores, in registers whose layout is known. Such a GPU also copies in the background.
    pub tensor_cores: Option<Team>,
    /// A workgroup can be crews, of which one copies panels for the others.
    pub has_crews: bool,
    /// Its cooperative matrices: tensor cores whose registers are opaque.
    pub matrices: Option<Matrices>,
    /// One atomic access adds four `f32`s.
    pub adds_vectors: bool,
}

/// Square matrices of `f16` that a subgroup multiplies, and adds to one of `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrices {
    /// Of a side: 8 or 16.
    pub size: usize,
    /// The threads that every subgroup has.
    pub subgroup: usize,
}

/// The threads that do a product together. Each 32 have 16 of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Team {
    /// With `mma.sync`.
    Subgroup,
    /// Four subgroups, with `wgmma`, in the background.
    Warpgroup,
}

impl Team {
    pub fn threads(self) -> usize {
        match self {
            Team::Subgroup => 32,
            Team::Warpgroup => 128,
        }
    }
}

impl Gpu {
    /// Whether a batch of `f32` products is quicker as six products of halves. Tiles that are half full undo the gain.
    pub fn splits_floats(&self, batches: usize, [m, k, n]: [usize; 3]) -> bool {
        let work = |[m, k, n]: [usize; 3]| batches as f64 * m as f64 * k as f64 * n as f64;
        let (real, padded) =
            (work([m, k, n]), work([m.next_multiple_of(128), k.next_multiple_of(64), n.next_multiple_of(128)]));
        self.tensor_cores == Some(Team::Warpgroup)
            && real >= (self.multiprocessors << 21) as f64
            && real >= 0.55 * padded
    }

    /// The longest row that a workgroup keeps in registers.
    pub const fn resident_row(&self) -> usize {
        if self.workgroup > 512 { 8192 } else { 16 * self.workgroup }
    }
}

/// The elements that one access can move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vectors {
    /// Up to eight, in up to 16 bytes. A load may take several such pieces.
    Bytes16,
    /// Four of up to 4 bytes, or in a load eight of 2. Two threads may not store to one vector, even to different elements of it.
    Four,
}
