//! The schedule of a kernel over rows and columns.
//!
//! A workgroup takes a few whole rows. With split reductions it walks down the rows instead, and if it reduces along
//! none, it takes only a tile of their columns.

use super::{
    arithmetic::{TRUE, and, apply, equal, less, select},
    body::{At, Body, Kept, Span},
    code::{Scheduled, Writer},
    lanes::Lanes,
    launch::{Entry, Task},
    reduce::Threads,
    tile::Tile,
};
use crate::ir::{
    gpu::{Gpu, Vectors},
    index::Var,
    kernel::{Effect, Instr, Kernel, Phase},
    loops::{Expr, IndexOp, Memory, Space, Statement, Unroll},
};

/// A workgroup that walks down rows asks for them this many rounds early, as it has only one round of loads in flight.
const PREFETCHED_ROUNDS: usize = 2;
/// What each thread must have in flight to keep the memory busy.
const BYTES_IN_FLIGHT: usize = 64;
/// The turns of a loop that stores nothing, whose loads are in flight together.
const SWEPT_AT_ONCE: usize = 4;
/// A kernel this small has operands that fit the last cache.
const PREFETCHED_ELEMENTS: usize = 1 << 23;
/// Rows of varying length are kept in shared memory of a multiple of this many elements.
const KEPT_BUCKET: usize = 8192;

struct Rows {
    threads: Threads,
    lanes: Lanes,
    phases: Vec<Phase>,
    /// How many rows there are, and the columns and whole vectors of each.
    extent: Expr,
    columns: Expr,
    vectors: Expr,
    /// The thread's first vector of a row.
    first: Expr,
    /// Set unless the threads' vectors cover a row exactly.
    limit: Option<Expr>,
    /// The columns after the last whole vector.
    remainder: Expr,
}

pub(super) fn schedule(task: &Task<'_>, columns: usize, chunks: Option<usize>, gpu: &Gpu) -> Scheduled {
    let (kernel, tile) = (task.kernel, Tile::choose(task, columns, chunks.is_some(), gpu));
    let (mut body, lanes) = (Body::new(task, gpu, tile.threads()), Lanes::along_rows(kernel, tile.lanes));
    let varies = kernel.dynamic.is_some_and(|dynamic| dynamic.columns);
    let tiles = if kernel.reduces_rows() { 1 } else { columns.div_ceil(tile.lanes * tile.width) };
    if tile.loops {
        // Each phase reads the row again.
        body.streamed.clear();
        keep_rows(&mut body, &lanes, if varies { columns.next_multiple_of(KEPT_BUCKET) } else { columns });
    }
    body.code().loops.resident_threads = (tile.loops || rows_in_flight(kernel, tile, gpu) > 1).then_some(1024);

    let needs = |rows: usize| chunks.map_or(rows.div_ceil(tile.height), |chunks| chunks * tiles);
    let (Entry { workgroup, extent }, workgroups) =
        task.enter(&mut body, task.locality.reversed && chunks.is_none(), needs);
    let threads = Threads::new(&mut body, tile);
    let mut size = |size: usize, varies: bool| if varies { body.size_parameter(size) } else { size.into() };
    let has_remainder = tile.loops && tile.lanes > 1 && gpu.vectors == Vectors::Bytes16;
    let (vectors, remainder) =
        (size(columns / tile.lanes, varies), size(columns % tile.lanes, varies && has_remainder));
    let (all_columns, tiles) = (size(columns, varies), size(tiles, varies && !kernel.reduces_rows()));
    // A loop's own end is the limit of a lone vector. A branch around each would keep their loads from overlapping.
    let is_ragged = varies || !(columns / tile.lanes).is_multiple_of(tile.width * tile.unroll);
    let limit = (is_ragged && !(tile.loops && tile.unroll == 1)).then(|| vectors.clone());
    let first = body.name(&workgroup % &tiles * &threads.width + &threads.x);
    let phases = kernel.phases(!tile.loops);
    let mut rows = Rows { threads, lanes, phases, extent, columns: all_columns, vectors, first, limit, remainder };

    let Some(chunks) = chunks else {
        let row = body.name(workgroup * &rows.threads.height + &rows.threads.y);
        // A short kernel spends its time waiting for memory, so it asks for its rows while the one before it ends.
        if !tile.loops && !tile.across && task.extents.iter().sum::<usize>() * columns <= PREFETCHED_ELEMENTS {
            rows.prefetch(&mut body, row.clone());
        }
        body.begin(&rows.lanes);
        rows.enter_row(&mut body, row, false);
        rows.compute_row(&mut body);
        return body.finish(workgroups);
    };
    body.begin(&rows.lanes);
    let (chunk, chunks) = (body.name(workgroup / tiles), body.size_parameter(chunks));
    rows.walk_down(&mut body, &chunk, chunks);
    rows.store_totals(&mut body, &chunk);
    body.finish(workgroups)
}

/// Chooses the loads to keep in shared memory. The rows of all the running workgroups would overflow the last cache.
fn keep_rows(body: &mut Body<'_>, lanes: &Lanes, length: usize) {
    let (kernel, mut room) = (body.kernel, body.gpu.scratchpad_bytes / 2);
    let phases = kernel.phases(false);
    for reg in
        (0..kernel.values.len()).filter(|reg| phases.iter().filter(|phase| phase.elements.contains(reg)).count() > 1)
    {
        let Some((argument, first)) = lanes.vector_load(body.task, body.gpu, reg) else { continue };
        let dtype = kernel.arguments[argument];
        let bytes = (length * dtype.size()).next_multiple_of(16);
        if first.uses(Var::Row) && bytes <= room && lanes.count * dtype.size() <= 16 {
            let memory = Memory::Shared(body.shared_array(dtype.size(), length), dtype);
            body.kept.push(Kept { reg, memory, is_filled: false });
            room -= bytes;
        }
    }
}

/// How many rows a thread loads at once as it walks down a tile. No load can pass a store, which may overwrite it.
fn rows_in_flight(kernel: &Kernel, tile: Tile, gpu: &Gpu) -> usize {
    if !gpu.unrolls || kernel.reduces_rows() || kernel.split_reductions().count() < kernel.stores.len() {
        return 1;
    }
    let loads = kernel.values.iter().filter_map(|value| match &value.instr {
        Instr::Load { argument, address } if address.uses(Var::Row) => Some(kernel.arguments[*argument].size()),
        _ => None,
    });
    (BYTES_IN_FLIGHT / (loads.sum::<usize>() * tile.lanes).max(1)).clamp(1, 4)
}

impl Rows {
    fn with_span(&self, first: &Expr, visit: impl FnOnce(&Span<'_>)) {
        let (vector, limit) = (|turn: &Expr| first + turn * &self.threads.width, self.limit.clone());
        visit(&Span { lanes: &self.lanes, count: self.threads.tile.unroll, vector: &vector, limit });
    }

    fn row_at(&self, turn: Expr, is_reversed: bool) -> Expr {
        if is_reversed { &self.extent - 1 - turn } else { turn }
    }

    /// Threads past the last row redo it without storing, so that all reach the barriers.
    fn enter_row(&self, body: &mut Body<'_>, turn: Expr, is_reversed: bool) {
        let is_one_row = self.threads.height == Expr::Int(1);
        body.live = if is_one_row { TRUE } else { body.name(less(&turn, &self.extent)) };
        let turn = if is_one_row { turn } else { select(body.live.clone(), turn, &self.extent - 1, body.index_type()) };
        body.row = body.name(self.row_at(turn, is_reversed));
    }

    /// The workgroups take turns at the rows, and so go through memory together.
    fn walk_down(&mut self, body: &mut Body<'_>, chunk: &Expr, chunks: Expr) {
        let (kernel, tile, is_reversed) = (body.kernel, self.threads.tile, body.task.locality.reversed);
        body.start_totals(tile.unroll * tile.lanes);
        let [start, round] = [chunk, &chunks].map(|count| body.name(count * &self.threads.height));
        let (extent, y, ahead) = (self.extent.clone(), self.threads.y.clone(), &round * PREFETCHED_ROUNDS);
        if kernel.reduces_rows() {
            return body.repeat([start, extent, round], Unroll::Freely, |body, top| {
                self.enter_row(body, &top + &y, is_reversed);
                self.prefetch(body, self.row_at(top + y + ahead, is_reversed));
                self.compute_row(body);
                if self.threads.has_exchanged {
                    body.push(Statement::Barrier(Space::Shared));
                }
            });
        }
        let in_flight = rows_in_flight(kernel, tile, body.gpu);
        if in_flight > 1 {
            self.hoist_columns(body);
        }
        // A thread past the last column takes no rows.
        let has_column = self.limit.take().map_or(TRUE, |limit| less(&self.first, limit));
        let start = select(has_column, start + y, extent.clone(), body.index_type());
        body.repeat([start, extent, round], Unroll::By(in_flight), |body, turn| {
            body.row = body.name(self.row_at(turn.clone(), is_reversed));
            if in_flight == 1 {
                self.prefetch(body, self.row_at(turn + ahead, is_reversed));
            }
            self.compute_row(body);
        });
    }

    /// Takes the values that are the same in every row out of the only phase, and computes them now.
    fn hoist_columns(&mut self, body: &mut Body<'_>) {
        let mut by_row: Vec<bool> = Vec::new();
        for value in &body.kernel.values {
            let by_index = value.instr.index().is_some_and(|index| index.uses(Var::Row));
            by_row.push(by_index || value.instr.operands().into_iter().any(|operand| by_row[operand]));
        }
        let elements = self.phases[0].elements.extract_if(.., |reg| !by_row[*reg]).collect();
        self.with_span(&self.first, |span| body.sweep(&Phase { elements, ..Phase::default() }, span, |_, _| ()));
    }

    fn compute_row(&mut self, body: &mut Body<'_>) {
        let (kernel, phases) = (body.kernel, std::mem::take(&mut self.phases));
        for (at, phase) in phases.iter().enumerate() {
            let is_last = at + 1 == phases.len();
            let stores = is_last && kernel.stores.iter().any(|store| store.effect != Effect::Row);
            body.define_once(phase.before.iter().copied(), &self.lanes);
            body.start_reductions(phase);
            if is_last && body.task.overwrites_a_shared_read {
                body.push(Statement::Barrier(Space::Global));
            }
            let then = |body: &mut Body<'_>, at: &At<'_>| {
                if stores {
                    body.store_elements(at);
                }
            };
            if !self.threads.tile.loops {
                self.with_span(&self.first, |span| body.sweep(phase, span, then));
            } else if stores || !phase.reductions.is_empty() {
                self.loop_along_row(body, phase, then);
            }
            for (reg, combiner, _) in body.reductions(phase) {
                self.threads.reduce_row(body, &body.read_once(reg), combiner);
            }
        }
        body.when(and(equal(&self.threads.x, 0), body.live.clone()), |body| {
            let stores = kernel.stores.iter().zip(&self.lanes.addresses);
            for (store, address) in stores.filter(|(store, _)| store.effect == Effect::Row) {
                let address = body.index(address, &At::whole_row(&self.lanes), &Expr::Int(0));
                body.store(Memory::Argument(store.argument), address, body.read_once(store.value));
            }
        });
    }

    fn loop_along_row(&self, body: &mut Body<'_>, phase: &Phase, then: impl Fn(&mut Body<'_>, &At<'_>)) {
        let along = [self.first.clone(), self.vectors.clone(), &self.threads.width * self.threads.tile.unroll];
        let is_one_sweep = self.threads.tile.unroll == 1 && body.kernel.only_reduces_rows();
        let unroll = if is_one_sweep { Unroll::By(SWEPT_AT_ONCE) } else { Unroll::Freely };
        body.repeat(along, unroll, |body, next| self.with_span(&next, |span| body.sweep(phase, span, &then)));
        body.kept.iter_mut().for_each(|kept| kept.is_filled |= phase.elements.contains(&kept.reg));
        if self.remainder != Expr::Int(0) {
            let (one, column) = (Lanes::along_rows(body.kernel, 1), &self.columns - &self.remainder + &self.threads.x);
            let span = Span { lanes: &one, count: 1, vector: &|_| column.clone(), limit: None };
            body.when(less(&self.threads.x, &self.remainder), |body| body.sweep(phase, &span, then));
        }
    }

    fn store_totals(&mut self, body: &mut Body<'_>, chunk: &Expr) {
        let Tile { lanes, unroll, .. } = self.threads.tile;
        for (argument, combiner, dtype) in body.kernel.split_reductions() {
            let totals = body.totals[&argument];
            body.unrolled(unroll, |body, turn| {
                let start = body.name((&self.first - &self.threads.x + &turn * &self.threads.width) * lanes);
                let lane = |lane: &Expr| Expr::Read(totals, Some(Box::new(&turn * lanes + lane)));
                self.threads.reduce_columns(
                    body,
                    (combiner, dtype),
                    lane,
                    &self.columns - &start,
                    |body, column, total| {
                        body.store(Memory::Argument(argument), chunk * &self.columns + &start + column, total);
                    },
                );
            });
        }
    }

    /// Asks for this thread's vectors of a row, if there is such a row.
    fn prefetch(&self, body: &mut Body<'_>, row: Expr) {
        let loads = (0..body.kernel.values.len()).filter_map(|reg| self.lanes.vector_load(body.task, body.gpu, reg));
        let loads: Vec<_> = loads.filter(|(_, first)| first.uses(Var::Row) && first.regs().is_empty()).collect();
        if loads.is_empty() || body.gpu.cache_bytes.is_none() {
            return;
        }
        let row = body.name(row);
        let own = std::mem::replace(&mut body.row, row.clone());
        body.when(apply(IndexOp::Inside, row, &self.extent), |body| {
            self.with_span(&self.first, |span| {
                body.each_vector(span, |body, at| {
                    for (argument, first) in loads {
                        let address = body.index(&first, at, &Expr::Int(0));
                        body.push(Statement::Prefetch { argument, address });
                    }
                });
            });
        });
        body.row = own;
    }
}
