//! Cuts a tile into runs along which an index changes by a constant step, so that it is evaluated once a run.

use crate::{
    layout::gcd,
    plan::{Atom, Index, Reg, Var},
};
use std::ops::Range;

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

/// Lanes `lane..lane + len` of a tile, where the index is `first`, `first + step` and so on.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub lane: usize,
    pub len: usize,
    pub first: i64,
    pub step: i64,
}

pub(super) enum Walk {
    Linear {
        constant: i64,
        per_row: i64,
        per_column: i64,
    },
    /// Runs begin at the multiples of `period`.
    Periodic {
        first: Index,
        step: i64,
        period: usize,
    },
}

impl Walk {
    /// `steady(reg)` is the period within which a value is the same: zero if it is throughout a row.
    pub fn new(index: &Index, columns: usize, steady: impl Fn(Reg) -> usize, limit: usize) -> Walk {
        if limit == 0 && index.terms.iter().all(|(atom, _)| matches!(atom, Atom::Var(..))) {
            let coefficient = |wanted: Var| {
                let mut terms = index.terms.iter();
                terms.find(|(atom, _)| matches!(atom, Atom::Var(var, _) if *var == wanted)).map_or(0, |term| term.1)
            };
            let (per_row, per_column) = (coefficient(Var::Row), coefficient(Var::Column));
            return Walk::Linear { constant: index.constant, per_row, per_column };
        }
        let mut period = limit as i64;
        index.any(&mut |atom| {
            if let Atom::Value(reg, ..) = *atom {
                period = gcd(period, steady(reg) as i64);
            } else if let Some((operand, number)) = atom.operand()
                && operand.terms.iter().any(|(atom, _)| matches!(atom, Atom::Var(Var::Column, _)))
            {
                let others = operand.terms.iter().filter(|(atom, _)| !matches!(atom, Atom::Var(Var::Column, _)));
                period = others.map(|term| term.1).chain([number, operand.constant]).fold(period, gcd);
            }
            false
        });
        let guess = if period == 0 { columns } else { period as usize };
        let along = |period: usize| {
            let (first, step) = index.in_lanes(period).along_lanes(|_| false)?;
            Some(Walk::Periodic { first, step, period })
        };
        along(guess).or_else(|| along(1)).expect("an index is constant along one lane")
    }

    /// The period within which the index is the same: zero if it is throughout a row.
    pub fn steady(&self) -> usize {
        match *self {
            Walk::Linear { per_column, .. } => usize::from(per_column != 0),
            Walk::Periodic { step: 0, period, .. } => period,
            Walk::Periodic { .. } => 1,
        }
    }

    /// The whole tile as one run, if it is that.
    pub fn single_run(&self, tile: &Tile) -> Option<Run> {
        let Walk::Linear { constant, per_row, per_column } = *self else { return None };
        let first = constant + per_row * tile.rows.start as i64 + per_column * tile.columns.start as i64;
        let step = match tile.columns.len() {
            1 => per_row,
            width if tile.rows.len() == 1 || per_row == per_column * width as i64 => per_column,
            _ => return None,
        };
        Some(Run { lane: 0, len: tile.len(), first, step })
    }

    /// `value(reg, row, lane)` is a computed index, by the row within the tile and by the lane.
    pub fn runs(&self, tile: &Tile, value: impl Fn(Reg, usize, usize) -> i64, mut visit: impl FnMut(Run)) {
        if let Some(run) = self.single_run(tile) {
            return visit(run);
        }
        let (mut lane, Range { start, end }) = (0, tile.columns.clone());
        for row in tile.rows.clone() {
            match *self {
                Walk::Linear { constant, per_row, per_column: step } => {
                    visit(Run {
                        lane,
                        len: end - start,
                        first: constant + per_row * row as i64 + step * start as i64,
                        step,
                    });
                    lane += end - start;
                }
                Walk::Periodic { ref first, step, period } => {
                    for vector in start / period..end.div_ceil(period) {
                        let (from, to) = (start.max(vector * period), end.min((vector + 1) * period));
                        let first = first.evaluate(&|atom| match *atom {
                            Atom::Value(reg, ..) => value(reg, row - tile.rows.start, lane),
                            Atom::Var(Var::Row, _) => row as i64,
                            _ => vector as i64,
                        });
                        visit(Run {
                            lane,
                            len: to - from,
                            first: first + step * (from - vector * period) as i64,
                            step,
                        });
                        lane += to - from;
                    }
                }
            }
        }
    }
}
