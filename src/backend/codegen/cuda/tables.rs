//! Flat kernels that gather many rows from a small table, or add many to one.
//!
//! Row by row, every access goes to L2. So a block takes a narrow tile of columns instead, for which the whole table fits
//! in L1 or in shared memory.

use super::{Printer, Schedule, Target};
use crate::{
    DType,
    ir::{
        index::{Atom, Index, Reg, Var},
        kernel::{Domain, Effect, Instr, Kernel},
        plan::Item,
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
pub(super) const ADDING_THREADS: usize = 1024;
/// Checking an index takes longer than adding, so a thread uses each for this many columns.
pub(super) const ADDED_COLUMNS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Table {
    pub rows: usize,
    pub columns: usize,
    pub tile: usize,
    /// The register that holds the row.
    pub row: Reg,
}

#[derive(Clone, Copy)]
pub(super) enum Tiling {
    Gather(Table),
    /// The source's rows are dealt out to `chunks` blocks for each tile, `lanes` at a time to a thread.
    Add {
        table: Table,
        chunks: usize,
        lanes: usize,
    },
}

/// The table behind an address of the form `row · columns + position % columns`.
fn table_at(address: &Index) -> Option<Table> {
    let &[(Atom::Value(row, 0, last), pitch), (Atom::Mod(ref position, columns), 1)] = &address.terms[..] else {
        return None;
    };
    let is_plain = address.constant == 0 && pitch == columns && **position == Index::var(Var::Column, 2);
    is_plain.then_some(Table { rows: last as usize + 1, columns: columns as usize, tile: TILE, row })
}

impl Tiling {
    pub fn choose(kernel: &Kernel, items: &[Item], target: Target) -> Option<Tiling> {
        if kernel.is_dynamic() {
            return None;
        }
        let source_rows = |table: &Table| {
            let whole = kernel.domain == Domain::Flat && items.iter().all(|item| item.extent % table.columns == 0);
            items.iter().map(|item| item.extent / table.columns).min().filter(|_| whole)
        };
        if let [store] = &kernel.stores[..]
            && let Effect::Scatter { add, .. } = store.effect
        {
            let table = table_at(&store.address).filter(|_| add && kernel.arguments[store.argument] == DType::F32)?;
            let tile = [TILE, TILE / 2, NARROWEST_TILE]
                .into_iter()
                .find(|tile| 4 * tile * table.rows <= target.shared_bytes)?;
            let blocks = items.len() * table.columns.div_ceil(tile);
            let chunks = (target.multiprocessors / blocks).min(source_rows(&table)? / (VISITS * table.rows));
            let lanes = items.iter().fold(8, |lanes, item| gcd(lanes, (item.extent / table.columns) as i64));
            // With few blocks, plain atomics from the whole GPU are quicker.
            let is_busy = 2 * chunks * blocks >= target.multiprocessors;
            return is_busy.then_some(Tiling::Add { table: Table { tile, ..table }, chunks, lanes: lanes as usize });
        }
        let gathers = kernel.values.iter().filter_map(|value| match &value.instr {
            Instr::Load { address, .. } => Some((table_at(address)?, value.dtype.size())),
            _ => None,
        });
        let gathers: Vec<(Table, usize)> = gathers.collect();
        let &(table, size) = gathers.first().filter(|_| gathers.len() >= FEWEST_GATHERS)?;
        let pays = source_rows(&table)? * gathers.len() >= VISITS * table.rows * target.multiprocessors;
        (pays && table.columns % TILE == 0 && table.rows * TILE * size <= CACHED_BYTES).then_some(Tiling::Gather(table))
    }
}

impl Table {
    pub fn tiles(self) -> usize {
        self.columns.div_ceil(self.tile)
    }
}

impl Printer<'_> {
    /// Blocks start in order, so all the multiprocessors are on one tile at a time.
    pub(super) fn gather_by_tiles(&mut self, Table { columns, tile, .. }: Table) {
        let (lanes, pass) = (self.schedule.lanes, &self.kernel.phases(true)[0]);
        let (across, down) = (tile / lanes, self.schedule.width * lanes / tile);
        emit!(self, "const I rows = extent / {columns}, runs = (rows + {}) / {down};", down - 1);
        emit!(self, "const I row = block % runs * {down} + threadIdx.x / {across};");
        emit!(self, "const I first = row * {} + block / runs * {across} + threadIdx.x % {across};", columns / lanes);
        emit!(self, "if (row < rows) {{");
        self.declare(&pass.elements);
        self.sweep(pass, true, "first", None);
        emit!(self, "}}");
    }

    /// A thread's lanes run down the source, so what the entries of one bag share is computed once.
    pub(super) fn add_by_tiles(&mut self, table: Table, chunks: usize) {
        let (Table { rows, columns, tile, .. }, pass) = (table, &self.kernel.phases(true)[0]);
        let (Schedule { width, height, lanes, .. }, tiles) = (self.schedule, table.tiles());
        let each_sum = format!("for (I at = threadIdx.x; at < {}; at += {ADDING_THREADS})", rows * tile);
        emit!(self, "f32* const sums = shared<f32>(0);");
        emit!(self, "{each_sum} sums[at] = 0;");
        emit!(self, "__syncthreads();");
        emit!(
            self,
            "const I left = block % {tiles} * {tile}, top = block / {tiles} * {height} + threadIdx.x / {width};"
        );
        emit!(self, "for (I row = top; row < extent / {}; row += {}) {{", columns * lanes, chunks * height);
        self.declare(&pass.elements);
        self.sweep(pass, true, "left", (columns % tile != 0).then_some(columns));
        emit!(self, "}}");
        emit!(self, "__syncthreads();");
        let target = format!("a{} + at / {tile} * {columns} + left + at % {tile}", self.kernel.stores[0].argument);
        emit!(self, "{each_sum} if (sums[at] != 0) add_atomically({target}, sums[at]);");
    }
}
