//! A large product of halves, by three crews that stay on their multiprocessor and take one tile after another.
//!
//! The loaders copy panels of the operands, turns ahead. The multipliers leave each tile of rounded sums in shared memory, and
//! start the next. The finishers run the epilogue meanwhile, so the tensor cores wait neither for its arithmetic nor its memory.

use super::{
    epilogue::{Ending, Epilogue},
    finishers::{FINISHERS, Finishers},
    place::Place,
    product::{Addresses, Cores, Product, Sizes},
    tensor_cores::{MainLoop, copy_tiles, gathered_lanes},
    tiling::{Tile, Tiling},
};
use crate::{
    compiler::{
        rivals::{self, TILE_ROWS},
        schedule::{
            arithmetic::{equal, less, min},
            body::Body,
            code::{Scheduled, Writer},
        },
        tiling::PANEL,
    },
    ir::{
        gpu::{Gpu, Team},
        loops::{Crew, Expr, Handover, Memory, Queue, Source, Statement, Unroll},
        op::Grouping,
    },
};
use std::ops::Range;

const MULTIPLIERS: Range<usize> = 0..256;
const LOADERS: Range<usize> = MULTIPLIERS.end..FINISHERS.start;
const WIDTHS: [usize; 3] = [256, 192, 128];
/// A tile takes as long as if it had so many more columns.
const TILE_COST: usize = 32;
const MOST_STAGES: usize = 5;
const BARRIER_BYTES: usize = 1024;
/// In tiles.
const BAND: usize = 16;

struct Crews<'a> {
    product: &'a Product,
    tiling: (Tiling, Tile),
    epilogue: &'a Epilogue,
    memories: [Memory; 2],
    /// Of the operands' tiles, and of the tile of sums.
    stages: Queue,
    sums: Queue,
}

pub(super) fn is_best(product: &Product, ending: &Ending, gpu: &Gpu) -> bool {
    let Sizes { batches, m, n, k } = product.sizes;
    product.cores == Cores::Tensor(Team::Warpgroup)
        && matches!(product.addresses, Addresses::Strided(_))
        && product.packed.is_none()
        && product.dtype().is_half()
        && ending.dtype().is_half()
        && rivals::fills(batches, [m, k, n], gpu)
}

/// A wider one moves fewer bytes for each sum, but may leave more of the GPU idle in the last round.
fn tile(product: &Product, ending: &Ending, gpu: &Gpu) -> Tile {
    let Sizes { batches, n, .. } = product.sizes;
    let time = |&width: &usize| {
        let tiles = batches * product.row_tiles(TILE_ROWS) * n.div_ceil(width);
        tiles.div_ceil(gpu.multiprocessors) * (width + TILE_COST)
    };
    let widths = WIDTHS.into_iter().filter(|width| width.is_multiple_of(ending.reach()));
    let n =
        widths.take(if product.is_dynamic { 1 } else { WIDTHS.len() }).min_by_key(time).expect("the widest will do");
    Tile { m: TILE_ROWS, n, k: PANEL, each: [16, n] }
}

pub(super) fn schedule(product: &Product, ending: &Ending, gpu: &Gpu) -> Scheduled {
    let (task, tile, Sizes { batches, n, k, .. }) = (ending.task(), tile(product, ending, gpu), product.sizes);
    let workgroups = batches * product.row_tiles(tile.m) * n.div_ceil(tile.n);
    let tiling = Tiling { tile: Some(tile), parts: 1, part_length: k.next_multiple_of(tile.k), workgroups };
    let (threads, operands) = (FINISHERS.end, product.factors.map(|factor| factor.pointer));
    let (mut body, mut epilogue, memories) =
        ending.start((&task, gpu), product, [threads, gathered_lanes(ending)], operands);
    body.code().loops.resident_threads = Some(threads);
    let bias = epilogue.bias.take();
    (0..2).for_each(|side| add_source(&mut body, product, side));

    let (stage, sums) = ((tile.m + tile.n) * tile.k, tile.m * tile.n);
    let slots = [(((gpu.shared_bytes - BARRIER_BYTES) / 2 - sums) / stage).min(MOST_STAGES), 1];
    let arrays = [slots[0] * stage, sums].map(|length| body.shared_array(2, length));
    let [stages, sums] =
        [0, 1].map(|at| Queue { array: arrays[at], slots: slots[at], barriers: body.shared_array(8, 2 * slots[at]) });
    let crews = Crews { product, tiling: (tiling, tile), epilogue: &epilogue, memories, stages, sums };
    let gathered = Memory::Shared(sums.array, ending.dtype());
    let load = body.block(|body| crews.load(body));
    let multiply = body.block(|body| crews.multiply(body, bias, gathered));
    let finish = body.block(|body| crews.finish(body, ending, gathered));
    body.push(Statement::Crews(vec![
        Crew { threads: LOADERS, registers: 32, fills: Some(stages), body: load },
        Crew { threads: MULTIPLIERS, registers: 160, fills: Some(sums), body: multiply },
        Crew { threads: FINISHERS, registers: 64, fills: None, body: finish },
    ]));
    body.finish(workgroups.min(gpu.multiprocessors))
}

/// An operand's sizes and strides, as it lies in memory.
fn layout(product: &Product, side: usize) -> [usize; 5] {
    let (Addresses::Strided(strides), Sizes { batches, m, n, k }) = (product.addresses, product.sizes) else {
        unreachable!("crews take only matrices")
    };
    let [by_batch, by_line, by_k] = strides[side];
    let [columns, rows] = if product.factors[side].along_k { [k, [m, n][side]] } else { [[m, n][side], k] };
    let batches = if by_batch == 0 { 1 } else { product.groups.map_or(batches, |groups| groups.count) };
    let by_row = by_line.max(by_k);
    [columns, rows, batches, by_row, by_batch.max(by_row)]
}

fn add_source(body: &mut Body<'_>, product: &Product, side: usize) {
    let source = Source { argument: body.code().loops.arguments.len(), parameter: body.code().words.len() };
    product.factors[side].pointer.bind(body.code());
    layout(product, side).into_iter().for_each(|number| _ = body.size_parameter(number));
    body.code().loops.sources.push(source);
}

impl Crews<'_> {
    /// With each of the workgroup's tiles, and how many came before it. Tiles go down bands of columns, so that those which
    /// run at once share their operands.
    fn each_tile<'b>(&self, body: &mut Body<'b>, visit: impl FnOnce(&mut Body<'b>, &Place<'_>, Expr)) {
        let (tiling, tile) = self.tiling;
        let sizes = [tiling.workgroups, self.product.row_tiles(tile.m), self.product.sizes.n.div_ceil(tile.n)];
        // The tensor cores wait for these divisions, so their divisors are constants if they can be.
        let [tiles, down, across] =
            sizes.map(|size| if self.product.is_dynamic { body.size_parameter(size) } else { size.into() });
        let count = body.mutable(body.index_type(), 0.into());
        body.repeat([Expr::Workgroup, tiles, Expr::Workgroups], Unroll::By(1), |body, visited| {
            let (in_batch, band) = (body.name(&visited % (&down * &across)), &down * BAND);
            let (first, in_band) = (body.name(&in_batch / &band * BAND), body.name(in_batch % band));
            let width = match across {
                Expr::Int(count) if count as usize <= BAND || (count as usize).is_multiple_of(BAND) => {
                    min(&across, BAND)
                }
                _ => body.name(min(&across - &first, BAND)),
            };
            let spot = [0.into(), visited / (&down * &across), &in_band / &width, first + in_band % width];
            let spot = spot.map(|digit| body.name(digit));
            let place = Place::at(body, self.product, self.tiling, self.epilogue, spot);
            let before = body.name(Expr::Uniform(Box::new(count.clone())));
            visit(body, &place, before);
            body.set(&count, &count + 1);
        });
    }

    /// With each turn's `k`, its number at the queue of stages, and its stage's first element.
    fn each_turn<'b>(
        &self,
        body: &mut Body<'b>,
        place: &Place<'_>,
        count: &Expr,
        visit: impl FnOnce(&mut Body<'b>, [Expr; 3]),
    ) {
        let (Tile { m, n, k: depth, .. }, slots) = (place.tile, self.stages.slots);
        body.repeat([place.start.clone(), place.end.clone(), depth.into()], Unroll::By(1), |body, k| {
            let turn = body.name(Expr::Uniform(Box::new(count.clone())));
            let stage = body.name(&turn % slots * ((m + n) * depth));
            visit(body, [k, turn.clone(), stage]);
            body.set(count, turn + 1);
        });
    }

    fn load(&self, body: &mut Body<'_>) {
        let (count, thread) = (body.mutable(body.index_type(), 0.into()), Expr::Thread - LOADERS.start);
        let has_groups_of_terms = self.product.groups.is_some_and(|groups| groups.grouping == Grouping::Terms);
        self.each_tile(body, |body, place, _| {
            self.each_turn(body, place, &count, |body, [k, turn, stage]| {
                body.push(Statement::Handover(Handover::Acquire, self.stages, turn.clone()));
                let by_panels = |body: &mut Body<'_>| {
                    body.when(equal(&thread, 0), |body| self.copy_panels(body, place, [&k, &turn, &stage]))
                };
                // A panel would take the next group's terms too.
                let by_threads = |body: &mut Body<'_>| {
                    let loaders = (thread.clone(), LOADERS.len());
                    copy_tiles(body, place, (self.memories, self.stages.array), [&k, &stage], loaders);
                    body.push(Statement::WaitForCopies { pending: 0 });
                };
                match has_groups_of_terms {
                    true => body.either(less(&place.end, &k + place.tile.k), by_threads, by_panels),
                    false => by_panels(body),
                }
                body.push(Statement::Handover(Handover::Commit, self.stages, turn));
            })
        });
    }

    fn copy_panels(&self, body: &mut Body<'_>, place: &Place<'_>, [k, turn, stage]: [&Expr; 3]) {
        for (source, (start, lines)) in [(0, place.tile.m), (place.tile.m, place.tile.n)].into_iter().enumerate() {
            let batch = if layout(self.product, source)[2] == 1 { 0.into() } else { place.batch.clone() };
            for first in (0..lines).step_by(PANEL) {
                let (line, k) = (&place.corner[source] + first, k.clone());
                let [column, row] = if self.product.factors[source].along_k { [k, line] } else { [line, k] };
                let (at, corner) = (stage + (start + first) * PANEL, Box::new([column, row, batch.clone()]));
                body.push(Statement::CopyPanel { queue: self.stages, turn: turn.clone(), at, source, corner });
            }
        }
    }

    fn multiply(&self, body: &mut Body<'_>, bias: Option<Memory>, gathered: Memory) {
        let count = body.mutable(body.index_type(), 0.into());
        self.each_tile(body, |body, place, before| {
            let main = MainLoop::start(body, place, Team::Warpgroup, (self.memories, self.stages.array), bias);
            self.each_turn(body, place, &count, |body, [_, turn, stage]| {
                body.push(Statement::Handover(Handover::Wait, self.stages, turn.clone()));
                main.multiply(body, &stage, (main.sums, true), [0, 0]);
                main.wait_for_products(body);
                body.push(Statement::Handover(Handover::Release, self.stages, turn));
            });
            body.push(Statement::Handover(Handover::Acquire, self.sums, before.clone()));
            main.gather(body, gathered);
            body.push(Statement::Handover(Handover::Commit, self.sums, before));
        });
    }

    fn finish(&self, body: &mut Body<'_>, ending: &Ending, gathered: Memory) {
        self.each_tile(body, |body, place, before| {
            let finishers = Finishers { place, ending, gathered };
            finishers.prefetch(body);
            body.push(Statement::Handover(Handover::Wait, self.sums, before.clone()));
            finishers.finish(body);
            body.push(Statement::Handover(Handover::Release, self.sums, before));
        });
    }
}
