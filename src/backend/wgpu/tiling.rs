//! Chooses a product's tile, and into how many parts its sum is cut, by a rough count of clock cycles.

use super::{adapter::Hardware, dispatch::THREADS};

/// Multiply-adds that a multiprocessor starts in a cycle.
const LANES: f64 = 128.0;
/// The threads that it runs side by side in these kernels.
const RESIDENT_THREADS: usize = 512;
/// The cycles from asking for a tile to having it in shared memory.
const FETCH_CYCLES: f64 = 900.0;
/// The cycles of the launch that adds the parts, and a multiprocessor's for each element that it reads.
const LAUNCH_CYCLES: f64 = 8000.0;
const PART_CYCLES: f64 = 0.5;
/// The parts together have at most this many bytes.
const PART_BYTES: usize = 32 << 20;
/// A thread that works alone sums at least this many terms.
const DIRECT_TERMS: usize = 32;

/// A workgroup's share of the result, the depth of one turn, and each thread's share. Each thread fetches one block of
/// 4 × 4 a turn, so there are no more blocks than threads.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub each: [usize; 2],
}

const SMALLEST: Tile = Tile { m: 32, n: 32, k: 16, each: [4, 4] };
const MIDDLING: Tile = Tile { m: 64, n: 64, k: 32, each: [4, 4] };
const LARGEST: Tile = Tile { m: 128, n: 128, k: 16, each: [8, 8] };
const TILES: [Tile; 6] = [
    SMALLEST,
    MIDDLING,
    Tile { m: 128, n: 32, k: 16, each: [4, 4] },
    Tile { m: 32, n: 128, k: 16, each: [4, 4] },
    Tile { m: 128, n: 64, k: 16, each: [8, 4] },
    LARGEST,
];

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// Without one, each thread computes one output.
    pub tile: Option<Tile>,
    pub parts: usize,
    pub part_length: usize,
    pub groups: usize,
}

impl Sizes {
    pub fn outputs(self) -> usize {
        self.batches * self.m * self.n
    }
}

impl Tile {
    /// The vectors by which each four rows of a tile are shifted in shared memory, if there is room for that.
    pub fn skew(self, element_bytes: usize, hardware: Hardware) -> usize {
        let skew = 32 / self.k;
        if (self.m + self.n + 2 * skew) * self.k * element_bytes <= hardware.workgroup_bytes { skew } else { 0 }
    }

    fn cycles(self, tiling: Tiling, outputs: usize, hardware: Hardware) -> f64 {
        let [down, across] = self.each;
        // A thread reads `down + across` numbers from shared memory for `down · across` multiply-adds, and a small
        // tile fetches more for each of them.
        let overhead = 3.0 * (down + across) as f64 / (down * across) as f64
            + 16.0 * (self.m + self.n) as f64 / (self.m * self.n) as f64;
        let turn = (self.m * self.n * self.k) as f64 * (1.0 + overhead) / LANES;
        let groups = tiling.groups.div_ceil(hardware.multiprocessors);
        let rounds = groups.div_ceil(RESIDENT_THREADS * down * across / (self.m * self.n));
        let turns = (tiling.part_length / self.k + 1) as f64;
        let adding = LAUNCH_CYCLES + PART_CYCLES * (tiling.parts * outputs) as f64 / hardware.multiprocessors as f64;
        turns * (groups as f64 * turn).max(rounds as f64 * FETCH_CYCLES) + if tiling.parts > 1 { adding } else { 0.0 }
    }
}

impl Tiling {
    pub fn new(sizes: Sizes, element_bytes: usize, hardware: Hardware, is_dynamic: bool) -> Tiling {
        let (Sizes { batches, m, n, k }, outputs) = (sizes, sizes.outputs());
        let most_parts = (PART_BYTES / (outputs * element_bytes)).max(1);
        if !is_dynamic && (m * n <= 64 || (m.min(n) <= 4 && k <= 64)) {
            let wanted = (hardware.multiprocessors * RESIDENT_THREADS).div_ceil(outputs).min(most_parts);
            let part_length = k.div_ceil(wanted).max(DIRECT_TERMS);
            let parts = k.div_ceil(part_length);
            return Tiling { tile: None, parts, part_length, groups: (parts * outputs).div_ceil(THREADS) };
        }
        let tiles = match element_bytes {
            4 if is_dynamic => &[MIDDLING, LARGEST][..],
            4 => &TILES[..],
            _ => &[SMALLEST],
        };
        let candidates = tiles.iter().flat_map(|&tile| {
            (0..=most_parts.min(k).ilog2()).map(move |power| {
                let part_length = k.div_ceil(1 << power).next_multiple_of(tile.k);
                let parts = k.div_ceil(part_length);
                let groups = parts * batches * m.div_ceil(tile.m) * n.div_ceil(tile.n);
                let tiling = Tiling { tile: Some(tile), parts, part_length, groups };
                (tile.cycles(tiling, outputs, hardware), tiling)
            })
        });
        candidates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are tiles").1
    }
}
