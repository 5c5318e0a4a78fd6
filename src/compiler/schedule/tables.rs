//! The schedules of flat kernels that gather many rows from a table, or add many to one.
//!
//! Row by row, every access goes to the last cache, or to memory if the table is large. So a workgroup takes a narrow tile
//! of columns instead, for which the whole table fits in a nearer cache or in shared memory.

use super::{
    arithmetic::{less, select},
    body::{Body, Span},
    code::{Scheduled, Writer, load},
    flat,
    lanes::Lanes,
    launch::{Entry, MOST_LANES, Task},
    tile::{self, THREADS},
};
use crate::{
    dtype::DType,
    ir::op::Merge,
    ir::{
        gpu::Gpu,
        index::{Atom, Index, Reg, Var},
        kernel::{Effect, Instr, Store},
        loops::{Expr, Memory, Space, Statement, Unroll, Write},
        op::MapOp,
    },
    layout::gcd,
};

/// A cache line of `f32`, and all the banks of shared memory.
const TILE: usize = 32;
const NARROWEST_TILE: usize = 8;
const CACHED_BYTES: usize = 128 << 10;
/// A multiprocessor must visit each row of the table this often to gain by keeping it.
const VISITS: usize = 4;
const FEWEST_GATHERS: usize = 4;
/// Checking an index takes longer than adding, so a thread uses each for this many columns.
const ADDED_COLUMNS: usize = 8;

#[derive(Clone, Copy)]
struct Table {
    rows: usize,
    columns: usize,
    /// The register that holds the row.
    row: Reg,
}

/// `None` where tiles would not pay.
pub(super) fn schedule(task: &Task<'_>, gpu: &Gpu) -> Option<Scheduled> {
    match task.kernel.stores[..] {
        _ if task.kernel.is_dynamic() || gpu.scratchpad_bytes == 0 => None,
        [ref store @ Store { effect: Effect::Scatter { mask, merge }, .. }] => {
            let is_sum = merge == Merge::Add && task.kernel.arguments[store.argument] == DType::F32;
            let table = table_at(&store.address).filter(|_| is_sum)?;
            add_by_tiles(task, gpu, table, store, mask).or_else(|| add_to_large_table(task, gpu, table))
        }
        _ => gather_by_tiles(task, gpu),
    }
}

/// The table behind an address of the form `row · columns + position % columns`.
fn table_at(address: &Index) -> Option<Table> {
    let &[(Atom::Value(row, 0, last), pitch), (Atom::Mod(ref position, columns), 1)] = &address.terms[..] else {
        return None;
    };
    let is_plain = address.constant == 0 && pitch == columns && **position == Index::var(Var::Column, 2);
    is_plain.then_some(Table { rows: last as usize + 1, columns: columns as usize, row })
}

/// Those of the shortest item, if all have whole ones.
fn source_rows(task: &Task<'_>, table: Table) -> Option<usize> {
    let are_whole = task.extents.iter().all(|extent| extent % table.columns == 0);
    task.extents.iter().map(|extent| extent / table.columns).min().filter(|_| are_whole)
}

fn gather_by_tiles(task: &Task<'_>, gpu: &Gpu) -> Option<Scheduled> {
    let gathers = task.kernel.values.iter().filter_map(|value| match &value.instr {
        Instr::Load { address, .. } => Some((table_at(address)?, value.dtype.size())),
        _ => None,
    });
    let gathers: Vec<(Table, usize)> = gathers.collect();
    let &(table @ Table { columns, .. }, size) = gathers.first().filter(|_| gathers.len() >= FEWEST_GATHERS)?;
    let pays = source_rows(task, table)? * gathers.len() >= VISITS * table.rows * gpu.multiprocessors;
    (pays && columns % TILE == 0 && table.rows * TILE * size <= CACHED_BYTES)
        .then(|| tile_by_tile(task, gpu, columns, Vec::new()))
}

/// A table that outgrows the last cache would be read and written in memory for each row that is added.
fn add_to_large_table(task: &Task<'_>, gpu: &Gpu, table @ Table { rows, columns, .. }: Table) -> Option<Scheduled> {
    let (cache, is_revisited) = (2 * gpu.cache_bytes?, source_rows(task, table)? >= VISITS * rows);
    let helps = 4 * rows * columns > cache && 4 * rows * TILE <= 2 * cache;
    // What is read makes way for the sums, as a miss costs those a write too.
    let all = (0..task.arguments.len()).collect();
    (helps && is_revisited && columns % TILE == 0).then(|| tile_by_tile(task, gpu, columns, all))
}

/// Workgroups start in order, so all the multiprocessors are on one tile at a time.
fn tile_by_tile(task: &Task<'_>, gpu: &Gpu, columns: usize, streamed: Vec<usize>) -> Scheduled {
    let (mut body, lanes) = (Body::new(task, gpu, THREADS), Lanes::along_rows(task.kernel, tile::lanes(task, gpu)));
    let (across, down) = (TILE / lanes.count, THREADS * lanes.count / TILE);
    (body.streamed, body.code().loops.resident_threads) = (streamed, Some(512));
    let (Entry { workgroup, extent }, workgroups) =
        task.enter(&mut body, false, |extent| (extent / columns).div_ceil(down) * (columns / TILE));
    body.begin(&lanes);
    let rows = body.name(extent / columns);
    let runs = body.name((&rows + (down - 1)) / down);
    let row = body.name(&workgroup % &runs * down + Expr::Thread / across);
    let vector = body.name(&row * (columns / lanes.count) + workgroup / runs * across + Expr::Thread % across);
    body.when(less(row, rows), |body| flat::compute(body, &lanes, &vector));
    body.finish(workgroups)
}

/// The source's rows are dealt out to a few workgroups for each tile, which sum them in shared memory.
fn add_by_tiles(task: &Task<'_>, gpu: &Gpu, table: Table, store: &Store, mask: Reg) -> Option<Scheduled> {
    let (Table { rows, columns, .. }, threads) = (table, gpu.workgroup);
    let tile = [TILE, TILE / 2, NARROWEST_TILE].into_iter().find(|tile| 4 * tile * rows <= gpu.scratchpad_bytes)?;
    let (tiles, width) = (columns.div_ceil(tile), tile / ADDED_COLUMNS);
    let all_tiles = task.extents.len() * tiles;
    let chunks = (gpu.multiprocessors / all_tiles).min(source_rows(task, table)? / (VISITS * rows));
    // With few workgroups, plain atomics from the whole GPU are quicker.
    if 2 * chunks * all_tiles < gpu.multiprocessors {
        return None;
    }
    // A thread's lanes run down the source, so what the entries of one bag share is computed once.
    let count = task.extents.iter().fold(MOST_LANES as i64, |lanes, extent| gcd(lanes, (extent / columns) as i64));
    let down = |extent: usize| {
        let row =
            Index::var(Var::Row, extent / columns / count as usize) * count + Index::var(Var::Lane, count as usize);
        row * columns as i64 + Index::var(Var::Vector, columns)
    };
    let lanes = Lanes::new(task.kernel, count as usize, |index| index.with_column(&down));

    let mut body = Body::new(task, gpu, threads);
    body.streamed.clear();
    let (Entry { workgroup, extent }, workgroups) = task.enter(&mut body, false, |_| tiles * chunks);
    body.begin(&lanes);
    let (sums, zero) = (Memory::Shared(body.shared_array(4, rows * tile), DType::F32), Expr::Constant(0, DType::F32));
    let each_sum = [Expr::Thread, (rows * tile).into(), threads.into()];
    body.repeat(each_sum.clone(), Unroll::Freely, |body, at| body.store(sums, at, zero.clone()));
    body.push(Statement::Barrier(Space::Shared));

    let (left, height) = (body.name(&workgroup % tiles * tile), threads / width);
    // The rows of a subgroup start at different columns, and so on different banks.
    let vector = |turn: &Expr| &left + (Expr::Thread + turn * width) % tile;
    let span = Span {
        lanes: &lanes,
        count: ADDED_COLUMNS,
        vector: &vector,
        limit: (columns % tile != 0).then(|| columns.into()),
    };
    let top = workgroup / tiles * height + Expr::Thread / width;
    body.repeat([top, extent / (columns * lanes.count), (chunks * height).into()], Unroll::Freely, |body, row| {
        body.row = row;
        body.sweep(&task.kernel.phases(true)[0], &span, |body, at| {
            body.unrolled(lanes.count, |body, lane| {
                let row = Expr::Map(MapOp::Cast, vec![body.read(table.row, at, &lane)], body.index_type());
                // Adding a zero costs less than a branch around it.
                let value =
                    select(body.read(mask, at, &lane), body.read(store.value, at, &lane), zero.clone(), DType::F32);
                let address = row * tile + (&at.vector - &left);
                body.push(Statement::Store { memory: sums, address, value, write: Write::Add });
            });
        });
    });

    body.push(Statement::Barrier(Space::Shared));
    body.repeat(each_sum, Unroll::Freely, |body, at| {
        let (memory, value) = (Memory::Argument(store.argument), body.name(load(sums, at.clone())));
        let address = &at / tile * columns + &left + at % tile;
        body.when(Expr::Map(MapOp::Ne, vec![value.clone(), zero], DType::Bool), |body| {
            body.push(Statement::Store { memory, address, value, write: Write::Add });
        });
    });
    Some(body.finish(workgroups))
}
