//! Chooses a product's tile, and into how many parts its sum is cut, by a rough count of clock cycles.

use super::product::{Cores, Product, Sizes};
use crate::{
    compiler::schedule::tile::THREADS,
    dtype::DType,
    ir::gpu::{Gpu, Matrices},
};

/// Multiply-adds that a multiprocessor starts in a cycle, and the bytes that its shared memory moves.
const LANES: f64 = 128.0;
const TENSOR_LANES: f64 = 1536.0;
const SHARED_BYTES: f64 = 128.0;
/// The threads that it runs side by side in these kernels, if each has up to `RESIDENT_SUMS`.
pub(super) const RESIDENT_THREADS: usize = 512;
pub(super) const RESIDENT_SUMS: usize = 64;
/// The cycles from asking for a tile to having it in shared memory.
const FETCH_CYCLES: f64 = 900.0;
/// The cycles of the launch that adds the parts, and a multiprocessor's for each element that it reads.
const LAUNCH_CYCLES: f64 = 8000.0;
const PART_CYCLES: f64 = 0.5;
/// The parts together have at most this many bytes.
const PART_BYTES: usize = 32 << 20;
/// Where sizes vary, a shorter part does not repay the further kernels that are compiled.
const DYNAMIC_PART: usize = 128;
/// A thread that works alone sums at least this many terms.
const DIRECT_TERMS: usize = 32;

/// A workgroup's share of the result, and the depth of one turn.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The share of each thread or, on tensor cores, of each subgroup.
    pub each: [usize; 2],
}

const SMALLEST: Tile = Tile { m: 32, n: 32, k: 16, each: [4, 4] };
/// A dynamic product takes one of the first two.
const TILES: [Tile; 6] = [
    Tile { m: 64, n: 64, k: 32, each: [4, 4] },
    Tile { m: 128, n: 128, k: 16, each: [8, 8] },
    SMALLEST,
    Tile { m: 128, n: 32, k: 16, each: [4, 4] },
    Tile { m: 32, n: 128, k: 16, each: [4, 4] },
    Tile { m: 128, n: 64, k: 16, each: [8, 4] },
];
/// Likewise for cooperative matrices, counted in those. The first fits in 16 KiB.
const MATRIX_TILES: [Tile; 6] = [
    Tile { m: 4, n: 4, k: 2, each: [2, 2] },
    Tile { m: 8, n: 8, k: 4, each: [4, 4] },
    Tile { m: 8, n: 16, k: 2, each: [4, 4] },
    Tile { m: 2, n: 2, k: 4, each: [1, 1] },
    Tile { m: 8, n: 2, k: 2, each: [2, 2] },
    Tile { m: 8, n: 4, k: 2, each: [4, 2] },
];
/// Two workgroups of it share a multiprocessor, so that one multiplies while the other waits or stores.
const TENSOR_TILE: Tile = Tile { m: 128, n: 128, k: 64, each: [16, 128] };

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// Without one, each thread computes one output.
    pub tile: Option<Tile>,
    pub parts: usize,
    pub part_length: usize,
    pub workgroups: usize,
}

impl Tile {
    pub fn threads(self, cores: Cores) -> usize {
        let together = match cores {
            Cores::Ordinary => 1,
            Cores::Matrices(shape) => shape.subgroup,
            Cores::Tensor(_) => 32,
        };
        self.m * self.n / (self.each[0] * self.each[1]) * together
    }

    /// The least shared memory that its cooperative matrices take: the operands' padded tiles, and a sum for each subgroup.
    fn matrix_bytes(self, shape: Matrices) -> usize {
        2 * (self.m + self.n) * (self.k + 8)
            + 4 * self.threads(Cores::Matrices(shape)) / shape.subgroup * shape.size.pow(2)
    }

    fn cycles(self, tiling: Tiling, product: &Product, gpu: &Gpu) -> f64 {
        let ([down, across], area, threads) = (self.each, (self.m * self.n) as f64, self.threads(product.cores));
        // For each multiply-add: the numbers that are read from shared memory, and those that are fetched into it.
        let (read, fetched) = ((down + across) as f64 / (down * across) as f64, (self.m + self.n) as f64 / area);
        // Tensor cores wait for shared memory, and their sums take a few turns' time to leave by way of it.
        let (each, last_turns) = match product.cores {
            Cores::Ordinary => ((1.0 + 3.0 * read + 16.0 * fetched) / LANES, 1),
            Cores::Matrices(_) => (2.0 * (read + 3.0 * fetched) / SHARED_BYTES, 4),
            Cores::Tensor(_) if product.dtype() == DType::F32 => (6.0 / TENSOR_LANES, 2),
            Cores::Tensor(_) => (1.0 / TENSOR_LANES, 4),
        };
        let groups = tiling.workgroups.div_ceil(gpu.multiprocessors);
        let resident = RESIDENT_THREADS * RESIDENT_SUMS / (threads * RESIDENT_SUMS).max(self.m * self.n);
        let busy = groups as f64 * area * self.k as f64 * each;
        let waiting = groups.div_ceil(resident.max(1)) as f64 * FETCH_CYCLES;
        let elements = (tiling.parts * product.sizes.outputs()) as f64;
        let adding = LAUNCH_CYCLES + PART_CYCLES * elements / gpu.multiprocessors as f64;
        (tiling.part_length / self.k + last_turns) as f64 * busy.max(waiting)
            + if tiling.parts > 1 { adding } else { 0.0 }
    }
}

fn tiles(product: &Product, gpu: &Gpu) -> Vec<Tile> {
    let count = if product.is_dynamic { 2 } else { usize::MAX };
    match product.cores {
        Cores::Tensor(_) => vec![TENSOR_TILE],
        Cores::Matrices(shape @ Matrices { size, .. }) => {
            let scaled =
                |Tile { m, n, k, each }| Tile { m: m * size, n: n * size, k: k * size, each: each.map(|n| n * size) };
            let tiles = MATRIX_TILES.into_iter().take(count).map(scaled);
            tiles.filter(|tile| tile.matrix_bytes(shape) <= gpu.shared_bytes).collect()
        }
        Cores::Ordinary if product.dtype() == DType::F64 => vec![SMALLEST],
        Cores::Ordinary => TILES.into_iter().take(count).collect(),
    }
}

impl Tiling {
    pub fn new(product: &Product, gpu: &Gpu) -> Tiling {
        let (Sizes { batches, m, n, .. }, k, outputs) = (product.sizes, product.depth(), product.sizes.outputs());
        let shortest = if product.is_dynamic { DYNAMIC_PART } else { 1 };
        let most_parts = (PART_BYTES / (outputs * product.wide().size())).min(k / shortest).max(1);
        let is_plain = !product.is_dynamic && product.groups.is_none() && product.packed.is_none();
        if is_plain && (m * n <= 64 || (m.min(n) <= 4 && k <= 64)) {
            let wanted = (gpu.multiprocessors * RESIDENT_THREADS).div_ceil(outputs).min(most_parts);
            let part_length = k.div_ceil(wanted).max(DIRECT_TERMS);
            let parts = k.div_ceil(part_length);
            return Tiling { tile: None, parts, part_length, workgroups: (parts * outputs).div_ceil(THREADS) };
        }
        let candidates = tiles(product, gpu).into_iter().flat_map(|tile| {
            let tiles = batches * product.row_tiles(tile.m) * n.div_ceil(tile.n);
            // Powers of two, and the counts that give each multiprocessor a few whole workgroups.
            let filling = (1..=4).map(move |each| (each * gpu.multiprocessors / tiles).clamp(1, most_parts));
            (0..=most_parts.ilog2()).map(|power| 1 << power).chain(filling).map(move |wanted| {
                let part_length = k.div_ceil(wanted).next_multiple_of(tile.k);
                let parts = k.div_ceil(part_length);
                let tiling = Tiling { tile: Some(tile), parts, part_length, workgroups: parts * tiles };
                (tile.cycles(tiling, product, gpu), tiling)
            })
        });
        candidates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a tile fits every GPU").1
    }
}
