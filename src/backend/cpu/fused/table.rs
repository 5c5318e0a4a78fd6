//! The part of an address that depends on the column alone, worked out once, as for a padded, shifted or interleaved row.

use super::super::element::{Runs, Transfer};
use crate::ir::index::{Atom, Index, Var};
use std::ops::{Range, RangeInclusive};

/// Fewer columns are not worth a transfer for each row, and more are not worth their table.
pub(super) const TABLED_COLUMNS: RangeInclusive<usize> = 16..=1 << 14;
/// Pieces with fewer columns on average, or fewer lanes in a tile, are no faster than an offset for each element.
const LEAST_PIECE: usize = 16;
const LEAST_LANES: usize = 64;

pub(super) enum Table {
    Offsets(Box<[i64]>),
    Pieces(Box<[Piece]>),
}

/// Columns whose offsets are evenly spaced.
pub(super) struct Piece {
    column: usize,
    len: usize,
    offset: i64,
    step: i64,
}

/// An index as the terms that do not use the column, and those that use nothing else. `None` if it has any other.
pub(super) fn split(index: &Index) -> Option<[Index; 2]> {
    let [mut rest, mut of_column] = [Index::from(index.constant), Index::default()];
    for term in &index.terms {
        let atom = Index::from(term.0.clone());
        match atom.uses(Var::Column) {
            false => rest.terms.push(term.clone()),
            true if atom.any(&mut |atom| matches!(atom, Atom::Var(Var::Row, _) | Atom::Value(..))) => return None,
            true => of_column.terms.push(term.clone()),
        }
    }
    Some([rest, of_column])
}

impl Table {
    /// For tiles of this height.
    pub fn new(of_column: &Index, columns: usize, height: usize) -> Table {
        let offsets: Box<[i64]> = (0..columns as i64).map(|column| of_column.evaluate(&|_| column)).collect();
        let (mut pieces, mut column) = (Vec::new(), 0);
        while let Some(&offset) = offsets.get(column) {
            if (pieces.len() + 1) * LEAST_PIECE.max(LEAST_LANES / height) > columns {
                return Table::Offsets(offsets);
            }
            let step = offsets.get(column + 1).map_or(0, |next| next - offset);
            let len = 1 + offsets[column..].windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
            pieces.push(Piece { column, len, offset, step });
            column += len;
        }
        Table::Pieces(pieces.into())
    }

    pub fn bytes(&self) -> usize {
        match self {
            Table::Offsets(offsets) => size_of_val(&**offsets),
            Table::Pieces(pieces) => size_of_val(&**pieces),
        }
    }

    /// Fills a tile's lanes, which have this size. `rows` has a run for each of its rows, which starts the offsets.
    pub unsafe fn load(
        &self,
        load: Transfer,
        (lanes, size): (*mut u8, usize),
        memory: *mut u8,
        rows: &Runs,
        columns: &Range<usize>,
    ) {
        let pitch = columns.len();
        // SAFETY: the caller vouches for the rows, for the memory at each offset from them, and for the lanes.
        unsafe {
            match self {
                Table::Offsets(offsets) => {
                    for row in 0..rows.count {
                        let (starts, first) = (offsets[columns.clone()].as_ptr(), rows.start(row) as i64);
                        load(
                            lanes.add(row * pitch * size),
                            memory,
                            &Runs { count: pitch, starts, ..Runs::one(first, 1, 0) },
                        );
                    }
                }
                Table::Pieces(pieces) => {
                    for &Piece { column, len, offset, step } in pieces {
                        let own = column.max(columns.start)..(column + len).min(columns.end);
                        if !own.is_empty() {
                            let first = rows.first + offset + (own.start - column) as i64 * step;
                            let runs = Runs { len: own.len(), pitch, step, first, ..*rows };
                            load(lanes.add((own.start - columns.start) * size), memory, &runs);
                        }
                    }
                }
            }
        }
    }
}
