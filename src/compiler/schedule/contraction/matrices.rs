//! The main loop on cooperative matrices. Each subgroup keeps its sums in fragments.
//!
//! Shared memory holds the tiles of halves as they lie in global memory, since a fragment is loaded either way round.

use super::{
    epilogue::{Ending, Epilogue, load_run},
    place::Place,
    product::Product,
    tiles::{Block, Walk, width},
    tiling::{Tile, Tiling},
};
use crate::{
    compiler::schedule::{
        arithmetic::equal,
        body::Body,
        code::{Scheduled, Writer},
    },
    dtype::DType,
    ir::{
        gpu::{Gpu, Matrices},
        loops::{Expr, MatrixOp, Memory, Role, Space, Square, Statement, Unroll},
    },
};

/// The elements after each line in shared memory, which put neighbouring lines in different banks.
const PADDING: usize = 8;
/// The vectors that a thread finishes at once. The epilogue has a copy of its code for each.
const FINISHED_VECTORS: usize = 4;

/// A subgroup's share of the tile.
struct Share {
    shape: Matrices,
    subgroup: Expr,
    /// Its first row and column, counted in eights.
    corner: [Expr; 2],
    /// Its fragments, by row.
    sums: Vec<Vec<Expr>>,
}

pub(super) fn schedule(
    product: &Product,
    (tiling, tile): (Tiling, Tile),
    shape: Matrices,
    ending: &Ending,
    gpu: &Gpu,
) -> Scheduled {
    let (task, sources) = (ending.task(), product.factors.map(|factor| factor.pointer));
    let (threads, size) = (tile.threads(product.cores), shape.size);
    let (mut body, epilogue, memories) = ending.start((&task, gpu), product, [threads, product.result_lanes], sources);
    let place = Place::new(&mut body, product, (tiling, tile), &epilogue);
    let walk = Walk::new(&place, memories);
    let share = Share::new(&mut body, tile, shape);

    // By side: its lines in memory, and their pitch.
    let [a, b] = [(0, tile.m), (1, tile.n)].map(|(side, lines)| match product.factors[side].along_k {
        true => [lines, tile.k + PADDING],
        false => [tile.k, lines + PADDING],
    });
    let (starts, pitches) = ([0, a[0] * a[1]], [a[1], b[1]]);
    let array = body.shared_fragments(DType::F16, starts[1] + b[0] * b[1], 4);
    // The place along the line is counted in units, so that the address is plainly a multiple of one.
    let address = |side: usize, [line, along]: [&Expr; 2], unit: usize| {
        (line * (pitches[side] / unit) + along + starts[side] / unit) * unit
    };
    let store = |body: &mut Body<'_>, block: &Block| {
        let address = address(block.side, [&block.outer, &block.inner], width(product.factors[block.side]));
        body.store(Memory::Shared(array, DType::F16), address, block.vector(0, DType::F16));
    };
    let load = |body: &mut Body<'_>, side: usize, [at, k]: [usize; 2]| {
        let (eights, along_k) = (&share.corner[side] + at * size / 8, product.factors[side].along_k);
        let (line, along) = if along_k { (eights * 8, (k / 8).into()) } else { (k.into(), eights) };
        let (first, fragment) =
            (address(side, [&line, &along], 8), body.fragment([Role::Left, Role::Right][side], shape));
        let square = Square { array, first, pitch: pitches[side], is_transposed: along_k == (side == 1) };
        body.matrix(MatrixOp::Load(fragment.clone(), square));
        fragment
    };
    walk.run(&mut body, 1, store, |body| {
        for k in (0..tile.k).step_by(size) {
            let rights: Vec<Expr> = (0..tile.each[1] / size).map(|at| load(body, 1, [at, k])).collect();
            for (at, sums) in share.sums.iter().enumerate() {
                let left = load(body, 0, [at, k]);
                for (sum, right) in sums.iter().zip(&rights) {
                    body.matrix(MatrixOp::MultiplyAdd { sum: sum.clone(), left: left.clone(), right: right.clone() });
                }
            }
        }
    });
    share.finish(&mut body, &walk, &epilogue, product.result_lanes);
    body.finish(tiling.workgroups)
}

impl Share {
    fn new(body: &mut Body<'_>, tile: Tile, shape: Matrices) -> Share {
        let (subgroup, [down, across]) = (body.name(Expr::Thread / shape.subgroup), tile.each);
        let corner = [&subgroup / (tile.n / across) * (down / 8), &subgroup % (tile.n / across) * (across / 8)];
        let corner = corner.map(|eights| body.name(eights));
        let mut zero = |_| {
            let sum = body.fragment(Role::Sum, shape);
            body.matrix(MatrixOp::Zero(sum.clone()));
            sum
        };
        let sums = (0..down / shape.size).map(|_| (0..across / shape.size).map(&mut zero).collect()).collect();
        Share { shape, subgroup, corner, sums }
    }

    /// Fragments are opaque, so they go through shared memory, a strip of one or two in each round.
    fn finish(&self, body: &mut Body<'_>, walk: &Walk<'_>, epilogue: &Epilogue, lanes: usize) {
        let (Matrices { size, subgroup }, across) = (self.shape, self.sums[0].len());
        let lines = body.code().loops.threads / subgroup * size;
        let room = (body.gpu.shared_bytes - body.code().loops.shared_bytes()) / (4 * lines);
        let layouts = [(2, 2 * size + PADDING), (2, 2 * size + 4), (2, 2 * size), (1, size + PADDING)];
        let fits = |&(strip, pitch): &(usize, usize)| across % strip == 0 && pitch <= room;
        let (strip, pitch) = layouts.into_iter().find(fits).unwrap_or((1, size));
        let array = body.shared_fragments(DType::F32, lines * pitch, 4);
        let address = |row: Expr, four: Expr| ((&self.subgroup * size + row) * (pitch / 4) + four) * 4;

        let (strips, fours) = (Vec::from_iter(self.sums.iter().flat_map(|row| row.chunks(strip))), strip * size / 4);
        let each = size * fours / subgroup;
        let at_once = each.min(FINISHED_VECTORS * lanes / 4);
        body.repeat([0.into(), strips.len().into(), 1.into()], Unroll::By(1), |body, round| {
            for (number, sums) in strips.iter().enumerate() {
                body.when(equal(&round, number), |body| {
                    for (at, sum) in sums.iter().enumerate() {
                        let first = address(0.into(), (at * size / 4).into());
                        body.matrix(MatrixOp::Store(sum.clone(), Square { array, first, pitch, is_transposed: false }));
                    }
                });
            }
            body.push(Statement::Barrier(Space::Shared));
            let first_row = body.name(&self.corner[0] * 8 + &round / (across / strip) * size);
            let first_column = body.name(&self.corner[1] * 8 + &round % (across / strip) * (strip * size));
            body.repeat([0.into(), each.into(), at_once.into()], Unroll::By(1), |body, first| {
                let runs = (0..at_once).flat_map(|turn| {
                    let index = body.name((&first + turn) * subgroup + Expr::Thread % subgroup);
                    let (row, four) = (&index / fours, &index % fours);
                    let sums = load_run(body, Memory::Shared(array, DType::F32), address(row.clone(), four.clone()), 4);
                    walk.place.runs(body, [&first_row + row, &first_column + four * 4], &sums)
                });
                let runs: Vec<_> = runs.collect();
                epilogue.finish(body, &runs);
            });
            body.push(Statement::Barrier(Space::Shared));
        });
    }
}
