//! How a kernel's domain is cut into tiles, and a tile's rows into runs along which its indices are linear.

use super::table::{self, TABLED_COLUMNS};
use crate::{
    ir::{
        index::{Atom, Index, Var},
        kernel::{Domain, Instr, Kernel},
        plan::Item,
    },
    layout::gcd,
};
use std::ops::Range;

/// Lanes in a tile: enough to hide the cost of choosing an instruction, while a few buffers still fit the L1 cache.
const TILE: usize = 2048;
/// A shorter run is no faster than an index for each element.
const SHORTEST_RUN: usize = 4;
/// And a shorter one than this is slower than a table.
const LONG_RUN: usize = *TABLED_COLUMNS.start();
/// A scatter's columns are shared among threads in blocks of at least this many.
pub(super) const SCATTER_COLUMNS: usize = 32;

/// A tile that reads across memory's lines is this narrow, so that it has the rows to use each line whole.
const TRANSPOSING_WIDTH: usize = 128;

/// The most rows in a tile of a patch.
const PATCH_HEIGHT: usize = 16;

/// What an array has a lane for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Level {
    Scalar,
    Row,
    Run,
    Element,
}

/// A rectangle of a kernel's domain, whose lanes lie row after row.
#[derive(Clone)]
pub(super) struct Tile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Tile {
    pub fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    OneRow,
    /// A flat domain with each of its runs as a row.
    Folded,
    Grid {
        chunks: Option<usize>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Geometry {
    pub shape: Shape,
    pub columns: usize,
    /// The length of a run. It divides `columns`, and `width` too unless it is a whole row.
    pub period: usize,
    /// The most columns and rows that a tile has.
    pub width: usize,
    pub height: usize,
    pub reduces_rows: bool,
    /// A row that is reduced is one tile, so its elements' values last from pass to pass.
    pub resident: bool,
    pub scatters: bool,
    /// The threads that share a scatter's targets. Each walks all the rows, and stores those that go to its own.
    pub owners: usize,
}

impl Geometry {
    /// A scatter's columns are cut for this many `threads`.
    pub fn new(kernel: &Kernel, items: &[Item], threads: usize) -> Geometry {
        let extent = items[0].extent;
        let (shape, columns, period) = match kernel.domain {
            Domain::Flat => match fold(kernel, items.iter().fold(0, |all, item| common(all, item.extent))) {
                Some(period) => (Shape::Folded, period, period),
                None => (Shape::OneRow, extent, extent),
            },
            Domain::Rows { columns, chunks } => {
                let within_a_few_tiles =
                    |period: usize| (1..=period.min(2 * TILE)).rfind(|part| period.is_multiple_of(*part));
                let is_tabled = |index: &Index| !has_short_runs(index) || table::split(index).is_some();
                let has_tables =
                    TABLED_COLUMNS.contains(&columns) && suits_tables(kernel) && indices(kernel).all(is_tabled);
                let period = period(kernel, columns, if has_tables { LONG_RUN } else { SHORTEST_RUN });
                let period = period.filter(|&period| period < columns).and_then(within_a_few_tiles);
                (Shape::Grid { chunks }, columns, period.unwrap_or(columns))
            }
        };
        let reduces_rows = kernel.reduces_rows();
        let resident = reduces_rows && columns <= super::super::rules::TARGET.resident_row;
        let scatters = kernel.scatters();
        let threads = if scatters { threads.div_ceil(items.len()) } else { 1 };
        let sharers = threads.min(columns / SCATTER_COLUMNS);
        let across = if resident { 1 } else { columns.div_ceil(TILE).max(sharers).max(1) };
        let unit = if period < columns { period } else { 16 };
        let width = columns.div_ceil(across).next_multiple_of(unit).min(columns).max(1);
        let geometry =
            Geometry { shape, columns, period, width, height: 1, reduces_rows, resident, scatters, owners: 1 };
        let is_map = !reduces_rows && !scatters && matches!(shape, Shape::Folded | Shape::Grid { chunks: None });
        let width = if is_map && period == columns && geometry.transposes(kernel) {
            width.min(TRANSPOSING_WIDTH)
        } else {
            width
        };
        let geometry = Geometry { width, ..geometry };
        // Long rows that do not follow one another in memory can be read where they are only one at a time.
        if width >= TILE / 4 && (width < columns || shape == Shape::Folded) {
            return geometry;
        }
        // Equal tiles, as threads may have only one each.
        let rows = geometry.domain(extent).rows.end.max(1);
        Geometry { height: rows.div_ceil(rows.div_ceil((TILE / width).max(1))), ..geometry }
    }

    fn transposes(&self, kernel: &Kernel) -> bool {
        let strides = |term: &(Atom, i64)| matches!(term.0, Atom::Var(Var::Column, _)) && term.1 >= 16;
        kernel.values.iter().any(
            |value| matches!(&value.instr, Instr::Load { address, .. } if self.index(address).terms.iter().any(strides)),
        )
    }

    /// For maps that run on patches of about this size, each from a multiple of `unit` columns to another, or to the end.
    pub fn of_patches(kernel: &Kernel, columns: usize, [rows, width]: [usize; 2], unit: usize) -> Geometry {
        let (period, width) =
            (period(kernel, common(columns, unit), SHORTEST_RUN).unwrap_or(columns), width.min(columns));
        // What depends only on the column is redone for each patch, at the height of a tile.
        let height = (TILE / width).min(PATCH_HEIGHT).min(rows);
        let shape = Shape::Grid { chunks: None };
        Geometry {
            shape,
            columns,
            period,
            width,
            height,
            reduces_rows: false,
            resident: false,
            scatters: false,
            owners: 1,
        }
    }

    pub fn domain(&self, extent: usize) -> Tile {
        match self.shape {
            Shape::OneRow => Tile { rows: 0..1, columns: 0..extent },
            Shape::Folded => Tile { rows: 0..extent / self.columns, columns: 0..self.columns },
            Shape::Grid { .. } => Tile { rows: 0..extent, columns: 0..self.columns },
        }
    }

    /// The rows that each column partial folds.
    pub fn chunk_height(&self, extent: usize) -> Option<usize> {
        let Shape::Grid { chunks } = self.shape else { return None };
        Some(extent.div_ceil(chunks?))
    }

    /// Whether all the tiles of a task have the same columns.
    pub fn keeps_columns(&self) -> bool {
        self.width == self.columns || !(self.reduces_rows || self.scatters || self.shape == Shape::OneRow)
    }

    /// A kernel's index in this geometry's rows and columns.
    pub fn index(&self, index: &Index) -> Index {
        if self.shape == Shape::Folded { folded(index, self.columns) } else { index.clone() }
    }

    /// The tile's lanes at each level.
    pub fn levels(&self, tile: Tile) -> [Tile; 4] {
        let with = |columns| Tile { rows: tile.rows.clone(), columns };
        let Range { start, end } = tile.columns;
        let runs = if self.period < self.columns { start / self.period..end / self.period } else { 0..1 };
        [Tile { rows: 0..1, columns: 0..1 }, with(0..1), with(runs), tile]
    }
}

fn common(a: usize, b: usize) -> usize {
    gcd(a as i64, b as i64) as usize
}

fn folded(index: &Index, columns: usize) -> Index {
    index.with_column(&|extent| {
        Index::var(Var::Row, extent.div_ceil(columns)) * columns as i64 + Index::var(Var::Column, columns)
    })
}

fn indices(kernel: &Kernel) -> impl Iterator<Item = &Index> {
    let loads = kernel.values.iter().filter_map(|value| value.instr.index());
    loads.chain(kernel.stores.iter().map(|store| &store.address))
}

/// The length of a flat domain's rows. Where a period is too short for that, a row has many, and loads go by tables.
fn fold(kernel: &Kernel, length: usize) -> Option<usize> {
    let plain = period(kernel, length, SHORTEST_RUN);
    if length < TILE || !suits_tables(kernel) || !indices(kernel).any(has_short_runs) {
        return plain;
    }
    let splits = |&columns: &usize| indices(kernel).all(|index| table::split(&folded(index, columns)).is_some());
    let long = period(kernel, length, LONG_RUN).filter(|period| TABLED_COLUMNS.contains(period));
    let divisors = (LONG_RUN..=TILE).rev().filter(|&columns| length.is_multiple_of(columns));
    long.into_iter().chain(divisors).find(splits).or(plain)
}

/// Only loads have tables, so a store or a draw is better off with its short runs.
fn suits_tables(kernel: &Kernel) -> bool {
    let draws = kernel.values.iter().filter(|value| matches!(value.instr, Instr::Random { .. }));
    let others = draws.filter_map(|value| value.instr.index()).chain(kernel.stores.iter().map(|store| &store.address));
    !kernel.scatters() && !others.filter_map(own_period).any(|own| (SHORTEST_RUN..LONG_RUN).contains(&own))
}

fn has_short_runs(index: &Index) -> bool {
    own_period(index).is_some_and(|own| own < LONG_RUN)
}

/// A divisor of `length` within whose multiples the indices that divide or guard a column are linear, as far as may be.
fn period(kernel: &Kernel, length: usize, shortest: usize) -> Option<usize> {
    indices(kernel).filter_map(own_period).fold(None, |chosen, own| {
        Some(common(chosen.unwrap_or(length), own)).filter(|&period| period >= shortest).or(chosen)
    })
}

fn own_period(index: &Index) -> Option<usize> {
    let is_column = |term: &&(Atom, i64)| matches!(term.0, Atom::Var(Var::Column, _));
    let mut period = 0;
    index.any(&mut |atom| {
        if let Some((operand, number)) =
            atom.operand().filter(|(operand, _)| operand.terms.iter().any(|term| is_column(&term)))
        {
            let others = operand.terms.iter().filter(|term| !is_column(term)).map(|term| term.1);
            period = others.chain([number, operand.constant]).fold(period, gcd);
        }
        false
    });
    (period != 0).then_some(period as usize)
}
