//! How an index changes over a tile.

use super::{
    super::element::Runs,
    geometry::{Geometry, Level, Tile},
};
use crate::ir::index::{Atom, Index, Var};

#[derive(Clone, Copy)]
pub(super) struct Linear {
    pub constant: i64,
    pub per_row: i64,
    pub per_column: i64,
}

#[derive(Clone, Copy)]
pub(super) enum Walk {
    Linear(Linear),
    /// By `step` along each item of `level`, from where an array says that it starts.
    Stepped {
        level: Level,
        step: i64,
    },
}

impl Linear {
    /// Of the terms that are variables.
    pub fn new(index: &Index) -> Linear {
        let coefficient = |of_row: bool| {
            let mut terms = index.terms.iter();
            terms
                .find(|term| matches!(term.0, Atom::Var(var, _) if (var == Var::Row) == of_row))
                .map_or(0, |term| term.1)
        };
        Linear { constant: index.constant, per_row: coefficient(true), per_column: coefficient(false) }
    }

    #[inline]
    pub fn runs(self, tile: &Tile) -> Runs {
        let Linear { constant, per_row, per_column } = self;
        let first = constant + per_row * tile.rows.start as i64 + per_column * tile.columns.start as i64;
        Runs::grid(first, [tile.rows.len(), tile.columns.len()], [per_row, per_column])
    }
}

impl Walk {
    pub fn level(self) -> Level {
        match self {
            Walk::Linear(Linear { per_row: 0, per_column: 0, .. }) => Level::Scalar,
            Walk::Linear(Linear { per_column: 0, .. }) => Level::Row,
            Walk::Stepped { level, step: 0 } => level,
            _ => Level::Element,
        }
    }

    /// Whether it differs among the tiles of a task, its starts apart.
    pub fn moves(self, geometry: &Geometry) -> bool {
        let (per_row, per_column) = match self {
            Walk::Linear(linear) => (linear.per_row, linear.per_column),
            Walk::Stepped { step, .. } => (0, step),
        };
        per_row != 0 || (per_column != 0 && !geometry.keeps_columns())
    }

    /// Over the `own` level of a tile.
    #[inline]
    pub fn runs(self, levels: &[Tile; 4], own: Level, starts: *const u8) -> Runs {
        let tile = &levels[own as usize];
        let (level, step) = match self {
            Walk::Linear(linear) => return linear.runs(tile),
            Walk::Stepped { level, step } => (level, step),
        };
        let count = levels[level as usize].len();
        let first = if level == Level::Row { step * tile.columns.start as i64 } else { 0 };
        let len = match level {
            _ if level == own => 1,
            Level::Row => tile.columns.len(),
            _ => tile.len() / count,
        };
        Runs { count, starts: starts.cast(), ..Runs::one(first, len, step) }
    }
}
