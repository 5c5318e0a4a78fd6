//! Attention's products by fused multiply-adds, for any GPU and any dtype.
//!
//! Tiles are `f32` in shared memory, and are read four features at a time. Each row has four more, against bank conflicts.

use super::{
    fragment::{Fragment, Rows, Spread, float, fma},
    multiplier::{Buffer, Multiplier, Staged},
};
use crate::{
    compiler::{
        schedule::{
            arithmetic::{TRUE, less, min, select},
            code::{Code, Writer},
        },
        tiling::Tiling,
    },
    dtype::DType::F32,
    ir::{
        gpu::Gpu,
        loops::{Caching, Expr, Memory, Space, Statement, Type, Unroll, VariableId},
    },
};

const LANES: usize = 4;

pub(super) struct Fma {
    tiling: Tiling,
    spread: Spread,
    /// Through which the threads of a row get one another's weights.
    weights: Buffer,
}

fn buffer(code: &mut Code, rows: usize, width: usize, stages: usize) -> Buffer {
    Buffer { array: code.shared_vectors(4, stages * rows * (width + LANES), LANES), rows, width }
}

fn place(Staged { buffer, stage }: Staged<'_>, row: Expr, feature: Expr) -> (Memory, Expr) {
    (Memory::Shared(buffer.array, F32), (stage * buffer.rows + row) * (buffer.width + LANES) + feature)
}

fn load_vector(code: &mut Code, (memory, address): (Memory, Expr)) -> VariableId {
    let ty = Type { dtype: code.loops.dtype_in(memory), lanes: LANES };
    code.define(ty, Expr::Load { memory, address: Box::new(address), lanes: LANES, caching: Caching::Kept })
}

fn lane(vector: VariableId, lane: usize) -> Expr {
    Expr::Lane(vector, Box::new(lane.into()))
}

impl Fma {
    pub fn new(code: &mut Code, tiling: Tiling, gpu: &Gpu) -> Fma {
        // Neighbours share their columns and the next but one its rows, which halves the cost of loading either.
        let (across, row_step) = (tiling.across(), tiling.threads / tiling.across());
        let first_row = code.name(Expr::Thread / (2 * across) * 2 + Expr::Thread % 2);
        let (place, rows) = (code.name(Expr::Thread / 2 % across), tiling.kept / row_step);
        let spread = Spread { rows, first_row, row_step, across, place, distance: 2, subgroup: gpu.subgroup };
        Fma { tiling, spread, weights: buffer(code, tiling.kept, tiling.walked, 1) }
    }

    /// Four columns of each of this thread's rows.
    fn own_rows(&self, code: &mut Code, buffer: Buffer, column: &Expr) -> Vec<VariableId> {
        let tile = Staged { buffer, stage: &Expr::Int(0) };
        (0..self.spread.rows)
            .map(|row| load_vector(code, place(tile, self.spread.row(&row.into()), column.clone())))
            .collect()
    }
}

impl Multiplier for Fma {
    fn spread(&self) -> &Spread {
        &self.spread
    }

    fn buffer(&self, code: &mut Code, rows: usize, width: usize, stages: usize) -> Buffer {
        buffer(code, rows, width, stages)
    }

    fn copy(&self, code: &mut Code, to: Staged<'_>, from: &Rows) -> Vec<Statement> {
        let (Buffer { rows, width, .. }, threads) = (to.buffer, self.tiling.threads);
        let (count, per_row) = (rows * width / LANES, width / LANES);
        let turn = |first: usize| {
            let piece = code.name(Expr::Thread + first);
            let is_piece = if first + threads <= count { TRUE } else { less(&piece, count) };
            let (row, feature) = (code.name(&piece / per_row), code.name(&piece % per_row * LANES));
            let ((memory, at), is_there) = (place(to, row.clone(), feature.clone()), from.has(&row, &feature, width));
            if let (2, Memory::Argument(argument)) = (self.tiling.stages, from.memory) {
                let address = from.address(&row, &feature);
                code.when(is_piece, |code| code.push(Statement::Copy { to: memory, at, argument, address, is_there }));
                return Vec::new();
            }
            let nearest = from.address(&min(row, &from.length - &from.first - 1), &min(feature, from.features - LANES));
            let vector = load_vector(code, (from.memory, nearest));
            code.block(|code| {
                let is_there = code.name(is_there);
                let lanes = (0..LANES).map(|at| select(is_there.clone(), lane(vector, at), float(0.0), F32));
                code.when(is_piece, |code| code.store(memory, at, Expr::Vector(lanes.collect(), F32)));
            })
        };
        (0..count).step_by(threads).flat_map(turn).collect()
    }

    fn products(&self, code: &mut Code, kept: Buffer, walked: Staged<'_>, features: usize) -> Fragment {
        let products = self.spread.fragment(code, walked.buffer.rows, 1);
        products.update(code, |_, _, _| float(0.0));
        code.repeat([Expr::Int(0), features.into(), LANES.into()], Unroll::By(2), |code, feature| {
            let lefts = self.own_rows(code, kept, &feature);
            code.unrolled(products.columns, |code, column| {
                let right = load_vector(code, place(walked, self.spread.column(products, &column), feature));
                for (row, &left) in lefts.iter().enumerate() {
                    let total = products.at(&row.into(), &column);
                    code.set(
                        &total,
                        (0..LANES).fold(total.clone(), |sum, at| fma(lane(left, at), lane(right, at), sum)),
                    );
                }
            });
        });
        products
    }

    fn sum(&self, code: &mut Code, width: usize) -> Fragment {
        self.spread.fragment(code, width, LANES)
    }

    fn accumulate(&self, code: &mut Code, sum: Fragment, weights: Fragment, walked: Staged<'_>, first: &Expr) {
        let (across, own) = (self.spread.across, Staged { buffer: self.weights, stage: &Expr::Int(0) });
        // A thread's columns are not neighbours, but four of them are stored as if they were.
        code.push(Statement::Barrier(Space::Shared));
        code.unrolled(weights.rows, |code, row| {
            code.unrolled(weights.columns / LANES, |code, four| {
                let (memory, at) = place(own, self.spread.row(&row), (&four * across + &self.spread.place) * LANES);
                let lanes = (0..LANES).map(|lane| weights.at(&row, &(&four * LANES + lane)));
                code.store(memory, at, Expr::Vector(lanes.collect(), F32));
            });
        });
        code.push(Statement::Barrier(Space::Shared));
        code.repeat([Expr::Int(0), (walked.buffer.rows / LANES).into(), Expr::Int(1)], Unroll::By(2), |code, four| {
            let lefts = self.own_rows(code, self.weights, &(&four * LANES));
            let first_row = code.name(&four / across * (LANES * across) + &four % across);
            for step in 0..LANES {
                code.unrolled(sum.columns / LANES, |code, run| {
                    let feature = first + self.spread.column(sum, &(&run * LANES));
                    let right = load_vector(code, place(walked, &first_row + step * across, feature));
                    for ((row, &left), at) in
                        lefts.iter().enumerate().flat_map(|row| (0..LANES).map(move |at| (row, at)))
                    {
                        let total = sum.at(&row.into(), &(&run * LANES + at));
                        code.set(&total, fma(lane(left, step), lane(right, at), total.clone()));
                    }
                });
            }
        });
    }

    fn store(&self, code: &mut Code, sum: Fragment, to: &Rows, first: &Expr, _: Buffer) {
        self.spread.store(code, sum, to, (first, self.spread.across * sum.columns * self.tiling.parts));
    }
}
