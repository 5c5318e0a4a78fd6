//! A tile in registers, and how its elements are spread over a workgroup's threads.

use super::super::{
    arithmetic::{and, cast, less},
    code::{Code, Writer, load},
};
use crate::{
    dtype::DType,
    ir::{
        loops::{Expr, Memory, Space, Statement, VariableId},
        op::{Combiner, MapOp},
    },
};

/// Each thread has some of the rows, and shares each of them with a few others.
#[derive(Clone)]
pub(super) struct Spread {
    pub rows: usize,
    pub first_row: Expr,
    pub row_step: usize,
    /// How many share a row, this one's place among them, and how far apart their numbers are.
    pub across: usize,
    pub place: Expr,
    pub distance: usize,
    /// The fewest threads that a subgroup has.
    pub subgroup: usize,
}

/// One thread's elements of a tile, in `f32`: some columns of each of its rows.
#[derive(Clone, Copy)]
pub(super) struct Fragment {
    pub variable: VariableId,
    pub rows: usize,
    pub columns: usize,
    /// How many of its columns lie side by side.
    pub run: usize,
}

/// The rows of one head that a tile is copied from or stored to.
#[derive(Clone)]
pub(super) struct Rows {
    pub memory: Memory,
    /// The address of the head's first element.
    pub start: Expr,
    pub stride: Expr,
    /// The tile's first row, and how many the head has.
    pub first: Expr,
    pub length: Expr,
    /// Of each term.
    pub features: usize,
}

impl Rows {
    pub fn address(&self, row: &Expr, feature: &Expr) -> Expr {
        &self.start + (&self.first + row) * &self.stride + feature
    }

    /// `width` is a bound on the feature.
    pub fn has(&self, row: &Expr, feature: &Expr, width: usize) -> Expr {
        let has_row = less(row, &self.length - &self.first);
        if width <= self.features { has_row } else { and(has_row, less(feature, self.features)) }
    }
}

impl Spread {
    pub fn fragment(&self, code: &mut Code, width: usize, run: usize) -> Fragment {
        let (rows, columns) = (self.rows, width / self.across);
        Fragment { variable: code.declare(DType::F32, Some(rows * columns)), rows, columns, run }
    }

    /// One number for each of the thread's rows.
    pub fn vector(&self, code: &mut Code, first: impl FnOnce(&mut Code, &Expr) -> Expr) -> Box<dyn Fn(&Expr) -> Expr> {
        let variable = code.declare(DType::F32, Some(self.rows));
        let at = move |row: &Expr| Expr::Read(variable, Some(Box::new(row.clone())));
        code.unrolled(self.rows, |code, row| {
            let value = first(code, &row);
            code.set(&at(&row), value);
        });
        Box::new(at)
    }

    /// Which of the tile's rows one of the thread's is.
    pub fn row(&self, row: &Expr) -> Expr {
        &self.first_row + row * self.row_step
    }

    pub fn column(&self, fragment: Fragment, column: &Expr) -> Expr {
        let run = fragment.run;
        &self.place * run + (column / run * (self.across * run) + column % run)
    }

    /// Shared memory for [`reduce`](Spread::reduce), if shuffles cannot reach all the threads of a row.
    pub fn exchange(&self, code: &mut Code) -> Option<Memory> {
        let length = code.loops.threads * self.rows;
        (self.across * self.distance > self.subgroup).then(|| Memory::Shared(code.shared_array(4, length), DType::F32))
    }

    /// Combines the threads' numbers for each row, and leaves the same bits in all.
    pub fn reduce(&self, code: &mut Code, exchange: Option<Memory>, combiner: Combiner, total: impl Fn(&Expr) -> Expr) {
        let combined = |a: Expr, b: Expr| Expr::Map(combiner.map_op(), vec![a, b], DType::F32);
        let Some(memory) = exchange else {
            return code.unrolled(self.rows, |code, row| {
                for bit in 0..self.across.ilog2() {
                    let own = code.define(DType::F32.into(), total(&row));
                    let other = code.name(Expr::Shuffle(own, self.distance << bit));
                    code.set(&total(&row), combined(total(&row), other));
                }
            });
        };
        let first = |row: &Expr| self.row(row) * self.across;
        code.push(Statement::Barrier(Space::Shared));
        code.unrolled(self.rows, |code, row| code.store(memory, first(&row) + &self.place, total(&row)));
        code.push(Statement::Barrier(Space::Shared));
        code.unrolled(self.rows, |code, row| {
            let each = (1..self.across).map(|place| load(memory, first(&row) + place));
            code.set(&total(&row), each.fold(load(memory, first(&row)), combined));
        });
    }

    /// Each thread stores its own runs, which are the features from `first` on, of `width` in all.
    pub fn store(&self, code: &mut Code, fragment: Fragment, to: &Rows, (first, width): (&Expr, usize)) {
        let dtype = code.loops.dtype_in(to.memory);
        fragment.each_run(code, dtype, |code, row, column, run| {
            let (row, feature) = (self.row(row), first + self.column(fragment, column));
            code.when(to.has(&row, &feature, width), |code| code.store(to.memory, to.address(&row, &feature), run));
        });
    }
}

impl Fragment {
    pub fn at(&self, row: &Expr, column: &Expr) -> Expr {
        let place = column / self.run * (self.rows * self.run) + row * self.run + column % self.run;
        Expr::Read(self.variable, Some(Box::new(place)))
    }

    /// Column by column, so that what depends on the column alone is seen to repeat.
    pub fn each(&self, code: &mut Code, visit: impl FnOnce(&mut Code, &Expr, &Expr)) {
        code.unrolled(self.columns, |code, column| code.unrolled(self.rows, |code, row| visit(code, &row, &column)));
    }

    /// Sets each element to what `map` makes of it, its row and its column.
    pub fn update(&self, code: &mut Code, map: impl FnOnce(Expr, &Expr, &Expr) -> Expr) {
        self.each(code, |code, row, column| code.set(&self.at(row, column), map(self.at(row, column), row, column)));
    }

    /// Gives each run's row, its first column, and its elements as a vector of this dtype.
    pub fn each_run(&self, code: &mut Code, dtype: DType, visit: impl FnOnce(&mut Code, &Expr, &Expr, Expr)) {
        code.unrolled(self.rows, |code, row| {
            code.unrolled(self.columns / self.run, |code, run| {
                let first = run * self.run;
                let lanes = (0..self.run).map(|lane| self.at(&row, &(&first + lane)));
                let lanes = lanes.map(|lane| if dtype == DType::F32 { lane } else { cast(lane, dtype) });
                visit(code, &row, &first, Expr::Vector(lanes.collect(), dtype));
            });
        });
    }
}

pub(super) fn float(number: f32) -> Expr {
    Expr::Constant(number.to_bits().into(), DType::F32)
}

/// A map of `f32`s.
pub(super) fn on_floats<const N: usize>(op: MapOp, operands: [Expr; N]) -> Expr {
    Expr::Map(op, operands.into(), if op.is_comparison() { DType::Bool } else { DType::F32 })
}

pub(super) fn fma(a: Expr, b: Expr, c: Expr) -> Expr {
    Expr::Fma(Box::new([a, b, c]))
}
