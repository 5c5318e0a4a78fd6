//! The crew that runs the epilogue on a tile of rounded sums in shared memory.
//!
//! Each subgroup goes down a strip of the tile. So a sum down the columns stays in its registers, and ends with a few shuffles.

use super::{
    epilogue::{Ending, Run},
    place::Place,
    tensor_cores::load_gathered,
};
use crate::{
    compiler::schedule::{
        arithmetic::{and, equal, less, select},
        body::{At, Body, identity},
        code::Writer,
    },
    ir::{
        index::Reg,
        kernel::Instr,
        loops::{Expr, Memory, Statement, Unroll},
    },
};
use std::ops::Range;

pub(super) const FINISHERS: Range<usize> = 384..640;
/// The widest tile has one for each subgroup.
const STRIP: usize = 32;
/// An epilogue of up to so many loads and stores has the registers to finish two runs at once.
const FEW_ACCESSES: usize = 4;

pub(super) struct Finishers<'a> {
    pub place: &'a Place<'a>,
    pub ending: &'a Ending,
    pub gathered: Memory,
}

/// The values that are loaded from the product, or else from other tensors.
fn loads(body: &Body<'_>, of_product: bool) -> Vec<Reg> {
    let is_wanted = |&reg: &Reg| {
        let instr = &body.kernel.values[reg].instr;
        matches!(instr, Instr::Load { argument, .. } if (*argument == 0) == of_product) && instr.operands().is_empty()
    };
    (0..body.kernel.values.len()).filter(is_wanted).collect()
}

impl Finishers<'_> {
    /// Brings what the epilogue will load into the cache, while the tile is multiplied.
    pub fn prefetch(&self, body: &mut Body<'_>) {
        let (lanes, strips) = (&self.place.epilogue.lanes, self.place.tile.n / STRIP);
        let vectors = Vec::from_iter(
            loads(body, false).into_iter().filter_map(|reg| lanes.vector_load(body.task, body.gpu, reg)),
        );
        let pieces = [Expr::Thread - FINISHERS.start, (self.place.tile.m * strips).into(), FINISHERS.len().into()];
        body.repeat(pieces, Unroll::By(1), |body, piece| {
            let Run { position, is_inside, .. } =
                self.place.runs(body, [&piece / strips, piece % strips * STRIP], &[0.into()]).remove(0);
            body.when(is_inside, |body| {
                for (argument, first) in vectors {
                    let address =
                        body.index(&first, &At { lanes, turn: 0.into(), vector: &position / lanes.count }, &0.into());
                    body.push(Statement::Prefetch { argument, address });
                }
            });
        });
    }

    pub fn finish(&self, body: &mut Body<'_>) {
        let (Place { tile, epilogue, .. }, lanes) = (self.place, self.place.epilogue.lanes.count);
        let (across, thread) = (STRIP / lanes, Expr::Thread - FINISHERS.start);
        let (down, nth) = (32 / across, &thread % 32 / across);
        // Rows that are four apart have a strip in different banks.
        let top = body.name(if down == 8 { &nth % 2 * 4 + &nth / 2 } else { nth });
        let column = body.name(&thread / 32 * STRIP + thread % across * lanes);
        let count = if loads(body, false).len() + body.kernel.stores.len() <= FEW_ACCESSES { 2 } else { 1 };
        body.start_totals(count * lanes);
        body.when(less(&column, tile.n), |body| {
            body.repeat([top.clone(), tile.m.into(), (count * down).into()], Unroll::By(1), |body, first| {
                let rows = Vec::from_iter((0..count).map(|run| body.name(&first + run * down)));
                let runs = Vec::from_iter(rows.iter().map(|row| {
                    let sums = load_gathered(body, (self.gathered, *tile), [row, &column], lanes);
                    self.place.runs(body, [row.clone(), column.clone()], &sums).remove(0)
                }));
                let given = body.kernel.given();
                for reg in loads(body, true).into_iter().filter(|&reg| reg != given) {
                    self.give_neighbours(body, reg, (&rows, &column), &runs);
                }
                epilogue.finish(body, &runs);
            })
        });
        if let Some(chunks) = self.ending.chunks {
            self.store_totals(body, &column, and(equal(top, 0), less(&column, tile.n)), [count, chunks]);
        }
    }

    /// Other sums of the same rows, such as those that a rotary angle mixes in.
    fn give_neighbours(&self, body: &mut Body<'_>, reg: Reg, (rows, column): (&[Expr], &Expr), runs: &[Run]) {
        let (lanes, reach) = (&self.place.epilogue.lanes, self.ending.reach());
        let address = lanes.indices[reg].as_ref().expect("a load has an address");
        let is_vector = lanes.run(address, lanes.count).is_some_and(|first| first.constant % lanes.count as i64 == 0);
        let (count, at_once) =
            (if lanes.differs[reg] { lanes.count } else { 1 }, if is_vector { lanes.count } else { 1 });
        let values = body.declare(self.ending.dtype(), Some(runs.len() * count));
        for (turn, (row, Run { position, is_inside, .. })) in rows.iter().zip(runs).enumerate() {
            body.when(is_inside.clone(), |body| {
                let at = At { lanes, turn: turn.into(), vector: position / lanes.count };
                for first in (0..count).step_by(at_once) {
                    let within = body.index(address, &at, &first.into()) % reach;
                    let column = body.name((column + first) / reach * reach + within);
                    let sums = load_gathered(body, (self.gathered, self.place.tile), [row, &column], at_once);
                    for (lane, sum) in (turn * count + first..).zip(sums) {
                        body.set(&Expr::Read(values, Some(Box::new(lane.into()))), sum);
                    }
                }
            });
        }
        body.give(reg, values);
    }

    /// Each row of tiles is one chunk of the split reductions. The chunks that are left over are empty.
    fn store_totals(&self, body: &mut Body<'_>, column: &Expr, stores: Expr, [runs, chunks]: [usize; 2]) {
        let Place { product, tile, epilogue, corner, .. } = self.place;
        let (lanes, own, column) =
            (epilogue.lanes.count, body.name(&corner[0] / tile.m), body.name(&corner[1] + column));
        let [chunks, used] = [chunks, product.row_tiles(tile.m)].map(|count| body.size_parameter(count));
        for (argument, combiner, dtype) in body.kernel.split_reductions() {
            let totals = body.totals[&argument];
            body.unrolled(lanes, |body, lane| {
                let of_run = |run: usize| Expr::Read(totals, Some(Box::new(&lane + run * lanes)));
                let variable = body.declare(dtype, None);
                let total = Expr::Read(variable, None);
                body.set(&total, of_run(0));
                (1..runs).for_each(|run| body.accumulate(&total, combiner, of_run(run)));
                for bit in (STRIP / lanes).ilog2()..5 {
                    let other = body.name(Expr::Shuffle(variable, 1 << bit));
                    body.accumulate(&total, combiner, other);
                }
                body.when(and(less(&column, &epilogue.n), stores.clone()), |body| {
                    body.repeat([own.clone(), chunks.clone(), used.clone()], Unroll::By(1), |body, chunk| {
                        let value = select(equal(&chunk, &own), total, identity(combiner, dtype), dtype);
                        body.store(Memory::Argument(argument), chunk * &epilogue.n + &column + &lane, value);
                    })
                });
            });
        }
    }
}
