//! The main loop on ordinary cores. Each thread keeps its sums in registers, in blocks of 4 × 4.
//!
//! Shared memory holds the tiles widened, and so that a vector is four lines at one k.

use super::{
    epilogue::{Ending, load_run},
    place::Place,
    product::Product,
    tiles::{Block, Walk},
    tiling::{RESIDENT_SUMS, RESIDENT_THREADS, Tile, Tiling},
};
use crate::{
    compiler::schedule::{
        body::Body,
        code::{Scheduled, Writer},
    },
    ir::{
        gpu::Gpu,
        loops::{Expr, Memory, Unroll},
    },
};

/// The sums that a thread finishes at once. The epilogue has a copy of its code for each.
const FINISHED_SUMS: usize = 8;

/// The tiles in shared memory, counted in fours.
struct Shared {
    memory: Memory,
    /// Of an access.
    lanes: usize,
    /// By side: its start, its size for one k, and its size for four.
    sides: [[usize; 3]; 2],
}

impl Shared {
    fn new(body: &mut Body<'_>, product: &Product, tile: Tile) -> Shared {
        let (dtype, room) = (product.wide(), body.gpu.shared_bytes);
        let size = |skew: usize| tile.k / 4 * (tile.m + tile.n + 2 * skew);
        // The skew puts the blocks that neighbouring threads write in different banks.
        let skew = Some(32 / tile.k).filter(|&skew| 4 * size(skew) * dtype.size() <= room).unwrap_or(0);
        let lanes = if dtype.size() == 4 { 4 } else { 1 };
        let memory = Memory::Shared(body.shared_vectors(dtype.size(), 4 * size(skew), lanes), dtype);
        let sides = [[0, tile.m / 4, tile.m + skew], [tile.k / 4 * (tile.m + skew), tile.n / 4, tile.n + skew]];
        Shared { memory, lanes, sides }
    }

    /// The address of four lines, at a step within four of k.
    fn address(&self, side: usize, [four_k, four]: [&Expr; 2], step: usize) -> Expr {
        let [start, by_step, by_four_k] = self.sides[side];
        (four_k * by_four_k + four + (start + step * by_step)) * 4
    }

    /// Transposes the block if need be.
    fn store(&self, body: &mut Body<'_>, block: &Block) {
        let (four_k, four) = if block.along_k { (&block.inner, &block.outer) } else { (&block.outer, &block.inner) };
        for step in 0..4 {
            let element = |line| if block.along_k { block.element(line, step) } else { block.element(step, line) };
            let address = self.address(block.side, [four_k, four], step);
            if self.lanes == 1 {
                (0..4).for_each(|line| body.store(self.memory, &address + line, element(line)));
            } else {
                let dtype = body.code().loops.dtype_in(self.memory);
                body.store(self.memory, address, Expr::Vector((0..4).map(element).collect(), dtype));
            }
        }
    }

    fn load(&self, body: &mut Body<'_>, address: Expr) -> Vec<Expr> {
        let runs = (0..4).step_by(self.lanes).flat_map(|lane| load_run(body, self.memory, &address + lane, self.lanes));
        Vec::from_iter(runs).into_iter().map(|element| body.name(element)).collect()
    }
}

pub(super) fn schedule(product: &Product, (tiling, tile): (Tiling, Tile), ending: &Ending, gpu: &Gpu) -> Scheduled {
    let (task, sources) = (ending.task(), product.factors.map(|factor| factor.pointer));
    let (mut body, epilogue, memories) =
        ending.start((&task, gpu), product, [tile.threads(product.cores), product.result_lanes], sources);
    if tile.each[0] * tile.each[1] <= RESIDENT_SUMS {
        body.code().loops.resident_threads = Some(RESIDENT_THREADS);
    }
    let place = Place::new(&mut body, product, (tiling, tile), &epilogue);
    let walk = Walk::new(&place, memories);
    let (shared, dtype, [down, across]) = (Shared::new(&mut body, product, tile), product.wide(), tile.each);

    // A thread's fours are this many apart, so that each read is dense across threads.
    let apart = [tile.m / down, tile.n / across];
    // Pairs of threads share their B, and threads two apart their A, which halves the cost of a read of shared memory.
    let own =
        [Expr::Thread / (2 * apart[1]) * 2 + Expr::Thread % 2, Expr::Thread / 2 % apart[1]].map(|own| body.name(own));
    let sums: Vec<Expr> = (0..down * across).map(|_| body.mutable(dtype, Expr::Constant(0, dtype))).collect();
    // A loop compiles sooner than its turns written out. On NVIDIA's Vulkan it also runs faster, but only in this layout.
    let is_plain = product.factors[0].along_k && !product.factors[1].along_k;
    let unroll = if is_plain { Unroll::By(tile.k / 4) } else { Unroll::Fully };
    let multiply = |body: &mut Body<'_>| {
        body.repeat([0.into(), (tile.k / 4).into(), 1.into()], unroll, |body, four_k| {
            for step in 0..4 {
                let [a, b] = [0, 1].map(|side| {
                    let fours = (0..tile.each[side] / 4).map(|four| &own[side] + four * apart[side]);
                    let addresses = fours.map(|four| shared.address(side, [&four_k, &four], step));
                    Vec::from_iter(addresses.flat_map(|address| shared.load(body, address)))
                });
                for (at, sum) in sums.iter().enumerate() {
                    body.set(sum, Expr::Fma(Box::new([a[at / across].clone(), b[at % across].clone(), sum.clone()])));
                }
            }
        });
    };
    walk.run(&mut body, 4, |body, block| shared.store(body, block), multiply);

    // Registers cannot be indexed, so each round finishes the first rows, and moves the others up.
    let rows = FINISHED_SUMS.div_ceil(across);
    body.repeat([0.into(), down.into(), rows.into()], Unroll::By(1), |body, first| {
        let runs = sums[..rows * across].chunks(4).enumerate().flat_map(|(at, sums)| {
            let row = (&first / 4 * apart[0] + &own[0]) * 4 + &first % 4 + 4 * at / across;
            walk.place.runs(body, [row, (&own[1] + at % (across / 4) * apart[1]) * 4], sums)
        });
        let runs: Vec<_> = runs.collect();
        epilogue.finish(body, &runs);
        sums.iter().zip(&sums[rows * across..]).for_each(|(sum, below)| body.set(sum, below.clone()));
    });
    body.finish(tiling.workgroups)
}
