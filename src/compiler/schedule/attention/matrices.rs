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
        tiling::{MATRIX_PADDING, Tiling},
    },
    dtype::DType::{self, F16, F32},
    ir::{
        gpu::Matrices,
        loops::{Caching, Expr, MatrixOp, Memory, Role, Space, Square, Statement, Type, Unroll},
        op::MapOp,
    },
};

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
        Cooperative { tiling, shape, spread, results, weights, rows, columns }
    }

    /// Leaves a product in the results. `right` gives a matrix by its column and its depth, both counted in eights.
    fn multiply(&self, code: &mut Code, left: Buffer, depth: usize, right: impl Fn(Expr, Expr) -> Square) {
        let start = |code: &mut Code, role, op: &dyn Fn(Expr) -> MatrixOp| {
            let fragment = code.fragment(role, self.shape);
            code.matrix(op(fragment.clone()));
            fragment
        };
        let count = self.rows.len() * self.columns.len();
        let sums: Vec<Expr> = (0..count).map(|_| start(code, Role::Sum, &MatrixOp::Zero)).collect();
        for step in (0..depth).step_by(self.shape.size).map(|step| Expr::from(step / 8)) {
            let load =
                |code: &mut Code, role, square: Square| start(code, role, &|to| MatrixOp::Load(to, square.clone()));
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
        code.push(Statement::Barrier(Space::Shared));
        let corners = self.rows.iter().flat_map(|row| self.columns.iter().map(|column| [row.clone(), column.clone()]));
        for (sum, corner) in sums.into_iter().zip(corners) {
            code.matrix(MatrixOp::Store(sum, square(self.results, corner, false)));
        }
        code.push(Statement::Barrier(Space::Shared));
    }

    /// Where one of this thread's runs is in the results, or in the weights.
    fn own(&self, buffer: Buffer, run: &Expr) -> Expr {
        address(buffer, self.spread.first_row.clone(), run * 2 + &self.spread.place, RUN)
    }

    /// Gives each of this thread's results, with its column.
    fn each_result(&self, code: &mut Code, visit: impl Fn(&mut Code, Expr, Expr)) {
        code.unrolled(self.tiling.walked / (2 * RUN), |code, run| {
            let (memory, address) = (Memory::Shared(self.results.array, F32), Box::new(self.own(self.results, &run)));
            let loaded = Expr::Load { memory, address, lanes: RUN, caching: Caching::Kept };
            let loaded = code.define(Type { dtype: F32, lanes: RUN }, loaded);
            (0..RUN).for_each(|lane| visit(code, &run * RUN + lane, Expr::Lane(loaded, Box::new(lane.into()))));
        });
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

    fn copy(&self, code: &mut Code, Staged { buffer, .. }: Staged<'_>, from: &Rows) {
        let (per_row, threads) = (buffer.width / PIECE, self.tiling.threads);
        let count = buffer.rows * per_row;
        code.repeat([Expr::Int(0), count.div_ceil(threads).into(), Expr::Int(1)], Unroll::By(8), |code, turn| {
            let piece = code.name(turn * threads + Expr::Thread);
            code.when(if count.is_multiple_of(threads) { TRUE } else { less(&piece, count) }, |code| {
                let (row, column) = (code.name(&piece / per_row), code.name(&piece % per_row));
                let (feature, halves) = (&column * PIECE, code.variable(Type { dtype: F16, lanes: PIECE }, None));
                code.push(Statement::Declare(halves));
                let halves = Expr::Read(halves, None);
                code.set(&halves, Expr::Vector(vec![Expr::Constant(0, F16); PIECE], F16));
                code.when(from.has(&row, &feature, buffer.width), |code| {
                    let address = Box::new(from.address(&row, &feature));
                    code.set(
                        &halves,
                        Expr::Load { memory: from.memory, address, lanes: PIECE, caching: Caching::Kept },
                    );
                });
                code.store(Memory::Shared(buffer.array, F16), address(buffer, row, column, PIECE), halves);
            });
        });
    }

    fn products(&self, code: &mut Code, kept: Buffer, walked: Staged<'_>, features: usize) -> Fragment {
        self.multiply(code, kept, features, |column, step| square(walked.buffer, [column, step], true));
        let products = self.spread.fragment(code, self.tiling.walked, RUN);
        self.each_result(code, |code, column, result| code.set(&products.at(&Expr::Int(0), &column), result));
        products
    }

    fn sum(&self, code: &mut Code, width: usize) -> Fragment {
        self.spread.fragment(code, width, RUN)
    }

    fn accumulate(&self, code: &mut Code, sum: Fragment, weights: Fragment, walked: Staged<'_>, first: &Expr) {
        weights.each_run(code, F16, |code, _, column, run| {
            code.store(Memory::Shared(self.weights.array, F16), self.own(self.weights, &(column / RUN)), run);
        });
        code.push(Statement::Barrier(Space::Shared));
        let size = self.tiling.walked;
        for start in (0..2 * sum.columns).step_by(size) {
            let right = |column: Expr, step| square(walked.buffer, [step, first / 8 + column + start / 8], false);
            self.multiply(code, self.weights, size, right);
            self.each_result(code, |code, column, result| {
                let total = sum.at(&Expr::Int(0), &(column + start / 2));
                code.set(&total, on_floats(MapOp::Add, [total.clone(), result]));
            });
        }
    }

    fn store(&self, code: &mut Code, sum: Fragment, to: &Rows, first: &Expr, _: Buffer) {
        self.spread.store(code, sum, to, (first, 2 * sum.columns * self.tiling.parts));
    }
}
