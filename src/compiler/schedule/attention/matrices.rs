//! Attention's products on cooperative matrices. Their registers are opaque, so each result reaches its threads through shared
//! memory, as many columns at a time as a walked tile has rows. The weights go back the same way.

use super::{
    fragment::{Fragment, Rows, Spread, on_floats},
    multiplier::{Buffer, Multiplier, Staged},
};
use crate::{
    compiler::{
        schedule::{
            arithmetic::{TRUE, less},
            code::{Code, Writer},
        },
        tiling::{MATRIX_PADDING, Pass, Tiling},
    },
    dtype::DType::{self, F16, F32},
    ir::{
        gpu::Matrices,
        loops::{Caching, Expr, MatrixOp, Memory, Role, Space, Square, Statement, Type, VariableId},
        op::MapOp,
    },
};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

/// The elements that a thread has side by side, and the halves that it copies at once.
const RUN: usize = 4;
const PIECE: usize = 8;

pub(super) struct Cooperative {
    tiling: Tiling,
    shape: Matrices,
    spread: Spread,
    results: Buffer,
    weights: Buffer,
    /// The first row of each of the subgroup's matrices among the results, and the first column, counted in eights.
    rows: Vec<Expr>,
    columns: Vec<Expr>,
    /// A gradient's sums are never rescaled, so they stay in matrices to the end: by sum, and then by width of a walked tile.
    unsettled: RefCell<FxHashMap<VariableId, Vec<Vec<Expr>>>>,
}

fn buffer(code: &mut Code, dtype: DType, rows: usize, width: usize) -> Buffer {
    Buffer { array: code.shared_fragments(dtype, rows * (width + MATRIX_PADDING), RUN), rows, width }
}

/// The column is counted in units, so that the address is plainly a multiple of one.
fn address(buffer: Buffer, row: Expr, column: Expr, unit: usize) -> Expr {
    (row * ((buffer.width + MATRIX_PADDING) / unit) + column) * unit
}

/// Its corner is counted in eights.
fn square(buffer: Buffer, [row, column]: [Expr; 2], is_transposed: bool) -> Square {
    let first = address(buffer, row * 8, column, 8);
    Square { array: buffer.array, first, pitch: buffer.width + MATRIX_PADDING, is_transposed }
}

impl Cooperative {
    pub fn new(code: &mut Code, tiling: Tiling, shape: Matrices) -> Cooperative {
        let (first_row, place) = (code.name(Expr::Thread / 2), code.name(Expr::Thread % 2));
        let spread =
            Spread { rows: 1, first_row, row_step: 0, across: 2, place, distance: 1, subgroup: shape.subgroup };
        let (subgroups, subgroup) = (tiling.threads / shape.subgroup, Expr::Thread / shape.subgroup);
        let down = subgroups.min(tiling.kept / shape.size);
        let mut corners = |first: Expr, step: usize, size: usize| {
            (0..size / shape.size).step_by(step).map(|at| code.name((&first + at) * (shape.size / 8))).collect()
        };
        let rows = corners(&subgroup % down, down, tiling.kept);
        let columns =
            corners(if down == subgroups { Expr::Int(0) } else { subgroup / down }, subgroups / down, tiling.walked);
        let [results, weights] = [F32, F16].map(|dtype| buffer(code, dtype, tiling.kept, tiling.walked));
        Cooperative { tiling, shape, spread, results, weights, rows, columns, unsettled: RefCell::default() }
    }

    fn matrix(&self, code: &mut Code, role: Role, start: impl FnOnce(Expr) -> MatrixOp) -> Expr {
        let fragment = code.fragment(role, self.shape);
        code.matrix(start(fragment.clone()));
        fragment
    }

    /// The subgroup's share of the results.
    fn zeros(&self, code: &mut Code) -> Vec<Expr> {
        (0..self.rows.len() * self.columns.len()).map(|_| self.matrix(code, Role::Sum, MatrixOp::Zero)).collect()
    }

    /// Adds a product to the sums. `right` gives a matrix by its column and its depth, both counted in eights.
    fn multiply(
        &self,
        code: &mut Code,
        sums: &[Expr],
        (left, depth): (Buffer, usize),
        right: impl Fn(Expr, Expr) -> Square,
    ) {
        for step in (0..depth).step_by(self.shape.size).map(|step| Expr::from(step / 8)) {
            let load = |code: &mut Code, role, square: Square| self.matrix(code, role, |to| MatrixOp::Load(to, square));
            let rights: Vec<Expr> = self
                .columns
                .iter()
                .map(|column| load(code, Role::Right, right(column.clone(), step.clone())))
                .collect();
            for (row, sums) in self.rows.iter().zip(sums.chunks(rights.len())) {
                let left = load(code, Role::Left, square(left, [row.clone(), step.clone()], false));
                for (sum, right) in sums.iter().cloned().zip(rights.iter().cloned()) {
                    code.matrix(MatrixOp::MultiplyAdd { sum, left: left.clone(), right });
                }
            }
        }
    }

    /// Gives each of this thread's results, with its column.
    fn each_result(&self, code: &mut Code, sums: Vec<Expr>, visit: impl Fn(&mut Code, Expr, Expr)) {
        code.push(Statement::Barrier(Space::Shared));
        let corners = self.rows.iter().flat_map(|row| self.columns.iter().map(|column| [row.clone(), column.clone()]));
        for (sum, corner) in sums.into_iter().zip(corners) {
            code.matrix(MatrixOp::Store(sum, square(self.results, corner, false)));
        }
        code.push(Statement::Barrier(Space::Shared));
        code.unrolled(self.tiling.walked / (2 * RUN), |code, run| {
            let (memory, address) = (Memory::Shared(self.results.array, F32), Box::new(self.own(self.results, &run)));
            let loaded = Expr::Load { memory, address, lanes: RUN, caching: Caching::Kept };
            let loaded = code.define(Type { dtype: F32, lanes: RUN }, loaded);
            (0..RUN).for_each(|lane| visit(code, &run * RUN + lane, Expr::Lane(loaded, Box::new(lane.into()))));
        });
    }

    /// Adds the results to a sum's features from `start` on.
    fn add_results(&self, code: &mut Code, sum: Fragment, start: usize, results: Vec<Expr>) {
        self.each_result(code, results, |code, column, result| {
            let total = sum.at(&Expr::Int(0), &(column + start / 2));
            code.set(&total, on_floats(MapOp::Add, [total.clone(), result]));
        });
    }

    /// Where one of this thread's runs is in the results, or in the weights.
    fn own(&self, buffer: Buffer, run: &Expr) -> Expr {
        address(buffer, self.spread.first_row.clone(), run * 2 + &self.spread.place, RUN)
    }
}

impl Multiplier for Cooperative {
    fn spread(&self) -> &Spread {
        &self.spread
    }

    /// Nothing is copied in the background, so there is one stage.
    fn buffer(&self, code: &mut Code, rows: usize, width: usize, _: usize) -> Buffer {
        buffer(code, F16, rows, width)
    }

    fn copy(&self, code: &mut Code, Staged { buffer, .. }: Staged<'_>, from: &Rows) -> Vec<Statement> {
        let (per_row, threads) = (buffer.width / PIECE, self.tiling.threads);
        let count = buffer.rows * per_row;
        let turn = |first: usize| {
            let piece = code.name(Expr::Thread + first);
            let (row, column) = (code.name(&piece / per_row), code.name(&piece % per_row));
            let (feature, halves) = (&column * PIECE, code.variable(Type { dtype: F16, lanes: PIECE }, None));
            code.push(Statement::Declare(halves));
            let halves = Expr::Read(halves, None);
            code.set(&halves, Expr::Vector(vec![Expr::Constant(0, F16); PIECE], F16));
            code.when(from.has(&row, &feature, buffer.width), |code| {
                let address = Box::new(from.address(&row, &feature));
                code.set(&halves, Expr::Load { memory: from.memory, address, lanes: PIECE, caching: Caching::Kept });
            });
            let store = |code: &mut Code| {
                code.store(Memory::Shared(buffer.array, F16), address(buffer, row, column, PIECE), halves)
            };
            code.block(|code| code.when(if first + threads <= count { TRUE } else { less(&piece, count) }, store))
        };
        (0..count).step_by(threads).flat_map(turn).collect()
    }

    fn products(&self, code: &mut Code, kept: Buffer, walked: Staged<'_>, features: usize) -> Fragment {
        let sums = self.zeros(code);
        self.multiply(code, &sums, (kept, features), |column, step| square(walked.buffer, [column, step], true));
        let products = self.spread.fragment(code, self.tiling.walked, RUN);
        self.each_result(code, sums, |code, column, result| code.set(&products.at(&Expr::Int(0), &column), result));
        products
    }

    fn sum(&self, code: &mut Code, width: usize) -> Fragment {
        let sum = self.spread.fragment(code, width, RUN);
        if self.tiling.pass != Pass::Output {
            let matrices = (0..width / self.tiling.walked).map(|_| self.zeros(code)).collect();
            self.unsettled.borrow_mut().insert(sum.variable, matrices);
        }
        sum
    }

    fn accumulate(&self, code: &mut Code, sum: Fragment, weights: Fragment, walked: Staged<'_>, first: &Expr) {
        let unsettled = self.unsettled.borrow().get(&sum.variable).cloned();
        if self.tiling.pass == Pass::KeyGrad {
            // The other sum's weights may still be in use.
            code.push(Statement::Barrier(Space::Shared));
        }
        weights.each_run(code, F16, |code, _, column, run| {
            code.store(Memory::Shared(self.weights.array, F16), self.own(self.weights, &(column / RUN)), run);
        });
        code.push(Statement::Barrier(Space::Shared));
        let size = self.tiling.walked;
        for start in (0..2 * sum.columns).step_by(size) {
            let right = |column: Expr, step| square(walked.buffer, [step, first / 8 + column + start / 8], false);
            let sums = unsettled.as_ref().map_or_else(|| self.zeros(code), |all| all[start / size].clone());
            self.multiply(code, &sums, (self.weights, size), right);
            if unsettled.is_none() {
                self.add_results(code, sum, start, sums);
            }
        }
    }

    fn settle(&self, code: &mut Code, sum: Fragment) {
        let all = self.unsettled.borrow_mut().remove(&sum.variable).into_iter().flatten();
        all.enumerate().for_each(|(at, sums)| self.add_results(code, sum, at * self.tiling.walked, sums));
    }

    fn store(&self, code: &mut Code, sum: Fragment, to: &Rows, first: &Expr, _: Buffer) {
        self.spread.store(code, sum, to, (first, 2 * sum.columns * self.tiling.parts));
    }
}
