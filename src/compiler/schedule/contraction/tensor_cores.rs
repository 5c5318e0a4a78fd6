//! The main loop on tensor cores whose registers have a known layout. Tiles are copied in the background, turns ahead.
//!
//! A stage of shared memory holds A's tile and then B's, as they lie in global memory, in panels of 64 × 64.

use super::{
    epilogue::{Ending, Epilogue, load_run},
    place::Place,
    product::Product,
    tiles::Block,
    tiling::{Tile, Tiling},
};
use crate::{
    compiler::{
        schedule::{
            arithmetic::{less, min},
            body::Body,
            code::{Scheduled, Writer},
        },
        tiling::PANEL,
    },
    dtype::DType,
    ir::{
        gpu::{Gpu, Team},
        loops::{self, Expr, Left, Memory, SharedTile, Space, Statement, Unroll, VariableId},
        op::MapOp,
    },
};

const STAGES: usize = 3;
/// The steps of the sum in one product, and the halves in 16 bytes.
const DEPTH: usize = 16;
const PIECE: usize = 8;
/// The runs that a thread finishes at once. The epilogue has a copy of its code for each.
const FINISHED_RUNS: usize = 2;
const FINISHED_PAIRS: usize = 16;
/// NVIDIA's compiler takes a product only if its sums and so many more fit the registers that a thread starts with.
const SPARE_REGISTERS: usize = 26;

/// A way to take the turns of the main loop.
pub(super) struct Pipeline {
    /// How many tiles of each operand are in shared memory.
    pub tiles: usize,
    /// How many workgroups share a multiprocessor.
    pub residents: usize,
    pub run: fn(&MainLoop<'_>, &mut Body<'_>),
}

pub(super) const COPIED: Pipeline = Pipeline { tiles: STAGES, residents: 2, run: |main, body| main.run(body) };

pub(super) struct MainLoop<'a> {
    pub place: &'a Place<'a>,
    team: Team,
    pub memories: [Memory; 2],
    pub array: usize,
    /// Laid out as a [`loops::Product`]'s are.
    pub sums: VariableId,
}

pub(super) fn schedule(
    product: &Product,
    (tiling, tile): (Tiling, Tile),
    (team, pipeline): (Team, Pipeline),
    ending: &Ending,
    gpu: &Gpu,
) -> Scheduled {
    let (task, sources, threads) =
        (ending.task(), product.factors.map(|factor| factor.pointer), tile.threads(product.cores));
    // A thread's pair of halves is only four bytes wide, so those are gathered into whole lines first.
    let gathers = ending.dtype().is_half();
    let lanes = if gathers { gathered_lanes(ending) } else { 2 - product.sizes.n % 2 };
    let (mut body, mut epilogue, memories) = ending.start((&task, gpu), product, [threads, lanes], sources);
    body.code().loops.resident_threads = Some(pipeline.residents * threads);
    let bias = epilogue.bias.take_if(|_| gathers);
    let place = &Place::new(&mut body, product, (tiling, tile), &epilogue);

    let array = body.shared_array(2, pipeline.tiles * (tile.m + tile.n) * tile.k);
    let main = MainLoop::start(&mut body, place, team, (memories, array), bias);
    (pipeline.run)(&main, &mut body);
    match gathers {
        true => main.finish_by_lines(&mut body, &epilogue, (ending.dtype(), lanes)),
        false => main.finish_by_pairs(&mut body, &epilogue),
    }
    body.finish(tiling.workgroups)
}

/// The neighbouring sums that a thread finishes at once, after they are gathered.
pub(super) fn gathered_lanes(ending: &Ending) -> usize {
    (16 / ending.widest_store()).min(PIECE)
}

/// Neighbours in a tile that was [gathered](MainLoop::gather).
pub(super) fn load_gathered(
    body: &mut Body<'_>,
    (memory, tile): (Memory, Tile),
    [row, column]: [&Expr; 2],
    lanes: usize,
) -> Vec<Expr> {
    load_run(body, memory, row * tile.n + swizzled(body, column.clone(), row % 8), lanes)
}

/// Starts to copy the tiles at this `k` to the stage that starts at this element. The thread is one of so many that do.
pub(super) fn copy_tiles(
    body: &mut Body<'_>,
    place: &Place<'_>,
    (memories, array): ([Memory; 2], usize),
    [k, stage]: [&Expr; 2],
    (thread, threads): (Expr, usize),
) {
    let (tile, to) = (place.tile, Memory::Shared(array, place.product.dtype()));
    let (row, column) = (&thread / PIECE, thread % PIECE * PIECE);
    let own = body.name(stage + &row * PANEL + swizzled(body, column.clone(), &row % 8));
    for (side, (start, lines)) in [(0, tile.m), (tile.m, tile.n)].into_iter().enumerate() {
        let Memory::Argument(argument) = memories[side] else { unreachable!("an operand is an argument") };
        for top in (0..lines).step_by(threads / PIECE) {
            let spot = match place.product.factors[side].along_k {
                true => [&row + top, column.clone()],
                false => [&row + top % PANEL, &column + top / PANEL * PANEL],
            };
            let (address, is_there) = place.find(body, side, spot, k);
            body.push(Statement::Copy { to, at: &own + (start + top) * PANEL, argument, address, is_there });
        }
    }
}

/// Where a column lies in a row whose remainder by eight is this.
fn swizzled(body: &Body<'_>, column: Expr, eighth: Expr) -> Expr {
    Expr::Map(MapOp::Xor, vec![column, eighth * PIECE], body.index_type())
}

impl<'a> MainLoop<'a> {
    /// The sums start as the bias, whose loads are then all in flight together.
    pub fn start(
        body: &mut Body<'_>,
        place: &'a Place<'a>,
        team: Team,
        (memories, array): ([Memory; 2], usize),
        bias: Option<Memory>,
    ) -> MainLoop<'a> {
        let main = MainLoop { place, team, memories, array, sums: body.declare(DType::F32, Some(place.tile.n / 2)) };
        body.unrolled(place.tile.n / 8, |body, eight| {
            let ([_, column], zeros) = (Self::spot(&(&eight * 4)), vec![Expr::Constant(0, DType::F32); 2]);
            let column = &place.corner[1] + column;
            let column = if place.is_whole[0] { column } else { min(column, &place.epilogue.n - 2) };
            let firsts = bias.map_or(zeros, |bias| load_run(body, bias, column, 2));
            (0..4).for_each(|at| body.set(&main.sum(&eight * 4 + at), firsts[at % 2].clone()));
        });
        main
    }

    /// Of A and B together.
    pub fn tiles_size(&self) -> usize {
        (self.place.tile.m + self.place.tile.n) * self.place.tile.k
    }

    pub fn sum(&self, at: impl Into<Expr>) -> Expr {
        Expr::Read(self.sums, Some(Box::new(at.into())))
    }

    /// Where a block of one line, with so many neighbours, lies in a stage.
    pub fn address(&self, body: &mut Body<'_>, block: &Block, width: usize, stage: &Expr) -> Expr {
        let (column, top) = (&block.inner * width, block.side * self.place.tile.m);
        let row = if block.along_k { &block.outer + top } else { &block.outer + &column / PANEL * PANEL + top };
        body.name(stage + row * PANEL + swizzled(body, column % PANEL, &block.outer % 8))
    }

    pub fn wait_for_products(&self, body: &mut Body<'_>) {
        if self.team == Team::Warpgroup {
            body.push(Statement::WaitForProducts { pending: 0, sums: vec![self.sums] });
        }
    }

    fn run(&self, body: &mut Body<'_>) {
        let Place { tile, start, end, .. } = self.place;
        let stage_size = self.tiles_size();
        for stage in 0..STAGES - 1 {
            if stage > 0 {
                body.push(Statement::WaitForCopies { pending: STAGES });
            }
            self.copy(body, start + stage * tile.k, &(stage * stage_size).into());
        }
        let turns = body.name((end - start + (tile.k - 1)) / tile.k);
        body.repeat([0.into(), turns, 1.into()], Unroll::By(1), |body, turn| {
            let [now, free] = [0, STAGES - 1].map(|ahead| body.name((&turn + ahead) % STAGES * stage_size));
            let next = start + (turn + (STAGES - 1)) * tile.k;
            body.push(Statement::WaitForCopies { pending: STAGES - 2 });
            body.push(Statement::Barrier(Space::Shared));
            if self.team == Team::Subgroup {
                self.copy(body, next, &free);
                return self.multiply(body, &now, (self.sums, true), [0, 0]);
            }
            self.multiply(body, &now, (self.sums, true), [0, 0]);
            self.copy(body, next, &free);
            self.wait_for_products(body);
        });
    }

    /// Starts to copy the tiles at this `k`, if there are any, to the stage that starts at this element.
    fn copy(&self, body: &mut Body<'_>, k: Expr, stage: &Expr) {
        let (k, everyone) = (body.name(k), (Expr::Thread, body.code().loops.threads));
        body.when(less(&k, &self.place.end), |body| {
            copy_tiles(body, self.place, (self.memories, self.array), [&k, stage], everyone)
        });
    }

    /// Starts the products of one of A's terms and one of B's in a stage. They are added to the `sum`, or else replace it.
    pub fn multiply(&self, body: &mut Body<'_>, stage: &Expr, (sum, adds): (VariableId, bool), terms: [usize; 2]) {
        let dtype = if self.place.product.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
        let (Place { product, tile, .. }, team) = (self.place, self.team.threads());
        let row = Expr::Thread / team * (team / 2);
        let own = if product.factors[0].along_k { row * PANEL } else { &row / PANEL * (PANEL * PANEL) + row % PANEL };
        let firsts = [body.name(stage + own), stage.clone()];
        let columns = if tile.n / 2 + SPARE_REGISTERS > body.code().loops.first_registers() { 128 } else { tile.n };
        let step = |(k, first): (usize, usize)| {
            let [left, right] = [0, 1].map(|side| {
                let along_rows = product.factors[side].along_k;
                let start = terms[side] * self.tiles_size() + side * (tile.m + first) * PANEL;
                let offset = start + if along_rows { k } else { k * PANEL };
                SharedTile { array: self.array, dtype, first: firsts[side].clone(), offset, along_rows }
            });
            let (columns, adds) = (columns.min(tile.n - first), adds || k > 0);
            loops::Product { sum, first: first / 2, columns, adds, left: Left::Shared(left), right }
        };
        let pieces = (0..tile.k).step_by(DEPTH).flat_map(|k| (0..tile.n).step_by(columns).map(move |first| (k, first)));
        body.push(Statement::Multiply(self.team, pieces.map(step).collect()));
    }

    /// The row and the first column of the pair of sums that starts at this register.
    fn spot(register: &Expr) -> [Expr; 2] {
        let row = Expr::Thread / 32 * 16 + Expr::Thread % 32 / 4 + register / 2 % 2 * 8;
        [row, register / 4 * 8 + Expr::Thread % 4 * 2]
    }

    fn finish_by_pairs(&self, body: &mut Body<'_>, epilogue: &Epilogue) {
        body.unrolled(self.place.tile.n / (4 * FINISHED_PAIRS), |body, round| {
            let firsts = (0..FINISHED_PAIRS).map(|pair| (&round * FINISHED_PAIRS + pair) * 2);
            let runs = firsts.flat_map(|first| {
                self.place.runs(body, Self::spot(&first), &[0, 1].map(|lane| self.sum(&first + lane)))
            });
            let runs: Vec<_> = runs.collect();
            epilogue.finish(body, &runs);
        });
    }

    /// Rounds the sums, and stores them in shared memory as a tile.
    pub fn gather(&self, body: &mut Body<'_>, memory: Memory) {
        let (tile, dtype) = (self.place.tile, body.code().loops.dtype_in(memory));
        body.unrolled(tile.n / 4, |body, pair| {
            let ([row, column], sums) = (Self::spot(&(&pair * 2)), [0, 1].map(|lane| self.sum(&pair * 2 + lane)));
            let address = row * tile.n + swizzled(body, column, Expr::Thread % 32 / 4);
            body.store(memory, address, Expr::Rounded(Box::new(sums), dtype));
        });
    }

    fn finish_by_lines(&self, body: &mut Body<'_>, epilogue: &Epilogue, (dtype, lanes): (DType, usize)) {
        let (tile, memory, threads) = (self.place.tile, Memory::Shared(self.array, dtype), body.code().loops.threads);
        body.push(Statement::Barrier(Space::Shared));
        self.gather(body, memory);
        body.push(Statement::Barrier(Space::Shared));
        let (across, column) = (tile.n / lanes, Expr::Thread % (tile.n / lanes) * lanes);
        let rows = [Expr::Thread / across, tile.m.into(), (FINISHED_RUNS * threads / across).into()];
        body.repeat(rows, Unroll::By(1), |body, first| {
            let runs = (0..FINISHED_RUNS).flat_map(|turn| {
                let row = body.name(&first + turn * threads / across);
                let sums = load_gathered(body, (memory, tile), [&row, &column], lanes);
                self.place.runs(body, [row, column.clone()], &sums)
            });
            let runs: Vec<_> = runs.collect();
            epilogue.finish(body, &runs);
        });
    }
}
