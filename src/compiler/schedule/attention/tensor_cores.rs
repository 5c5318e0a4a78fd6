//! Attention's products on tensor cores whose registers have a known layout, so that the weights never leave them.
//!
//! A buffer holds, for each stage and each term, one panel of 64 features after another.

use super::{
    fragment::{Fragment, Rows, Spread, on_floats},
    multiplier::{Buffer, Multiplier, Staged},
};
use crate::{
    compiler::{
        schedule::{
            arithmetic::{TRUE, cast, less},
            code::{Code, Writer},
        },
        tiling::{PANEL, Tiling},
    },
    dtype::DType,
    ir::{
        gpu::Team,
        loops::{Caching, Expr, Left, Memory, Product, SharedTile, Space, Statement, VariableId},
        op::MapOp,
    },
};

/// The steps of the sum in one product, and the halves in 16 bytes.
const DEPTH: usize = 16;
const PIECE: usize = 8;

pub(super) struct TensorCores {
    tiling: Tiling,
    team: Team,
    spread: Spread,
}

fn element(variable: VariableId, at: Expr) -> Expr {
    Expr::Read(variable, Some(Box::new(at)))
}

impl TensorCores {
    pub fn new(code: &mut Code, tiling: Tiling, team: Team) -> TensorCores {
        let (first_row, place) =
            (code.name(Expr::Thread / 32 * 16 + Expr::Thread % 32 / 4), code.name(Expr::Thread % 4));
        let spread = Spread { rows: 2, first_row, row_step: 8, across: 4, place, distance: 1, subgroup: 32 };
        TensorCores { tiling, team, spread }
    }

    fn memory(&self, buffer: Buffer) -> Memory {
        Memory::Shared(buffer.array, self.tiling.widths.dtype)
    }

    /// Where a term's panel starts.
    fn panel(&self, Staged { buffer, stage }: Staged<'_>, term: usize, panel: impl Into<Expr>) -> Expr {
        let size = buffer.rows * buffer.width;
        stage * (self.tiling.widths.terms * size) + (panel.into() * (buffer.rows * PANEL) + term * size)
    }

    /// Where an element is in its panel. `eighth` is the row's remainder by eight.
    fn place(&self, code: &Code, [row, eighth]: [&Expr; 2], column: Expr) -> Expr {
        row * PANEL + Expr::Map(MapOp::Xor, vec![column, eighth * PIECE], code.loops.index)
    }

    /// Where one of this thread's rows has a feature, in a buffer of one stage.
    fn own_place(&self, code: &Code, buffer: Buffer, row: &Expr, feature: Expr) -> Expr {
        let place = self.place(code, [&self.spread.row(row), &(Expr::Thread % 32 / 4)], &feature % PANEL);
        feature / PANEL * (buffer.rows * PANEL) + place
    }

    /// What starts `offset` elements into one of a term's panels, which count from the element `first`.
    fn tile(&self, staged: Staged<'_>, first: Expr, term: usize, panel: usize, offset: usize) -> SharedTile {
        let Buffer { array, rows, width } = staged.buffer;
        let (first, offset) = (self.panel(staged, 0, 0) + first, (term * width + panel * PANEL) * rows + offset);
        SharedTile { array, dtype: self.tiling.widths.dtype, first, offset, along_rows: true }
    }

    /// Deals out a panel's pieces of 16 bytes: gives each one's row, its first column, and its place.
    fn each_piece(&self, code: &mut Code, rows: usize, visit: impl FnOnce(&mut Code, &Expr, &Expr, Expr)) {
        let (at_once, first, column) =
            (self.tiling.threads / PIECE, Expr::Thread / PIECE, Expr::Thread % PIECE * PIECE);
        code.unrolled(rows.div_ceil(at_once), |code, turn| {
            let row = &first + turn * at_once;
            let eighth = if at_once.is_multiple_of(8) { &first % 8 } else { &row % 8 };
            let (place, is_row) = (self.place(code, [&row, &eighth], column.clone()), less(&row, rows));
            code.when(if rows.is_multiple_of(at_once) { TRUE } else { is_row }, |code| {
                visit(code, &row, &column, place)
            });
        });
    }

    /// The pairs of terms whose products count, the least first: tensor cores drop the low bits of a large sum.
    fn term_pairs(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.tiling.widths.terms).rev().flat_map(|order| (0..=order).map(move |left| [left, order - left]))
    }

    /// Each term of the weights, as pairs of halves.
    fn narrowed(&self, code: &mut Code, weights: Fragment) -> Vec<VariableId> {
        let (count, dtype) = (weights.columns, self.tiling.widths.dtype);
        let terms: Vec<_> = (0..self.tiling.widths.terms).map(|_| code.declare(DType::U32, Some(count))).collect();
        code.unrolled(count, |code, at| {
            let mut rest = [0, 1].map(|lane| element(weights.variable, &at * 2 + lane));
            for (done, &term) in (1..).zip(&terms) {
                code.set(&element(term, at.clone()), Expr::Pair(Box::new(rest.clone()), dtype));
                if done < terms.len() {
                    rest = rest.map(|x| code.name(on_floats(MapOp::Sub, [x.clone(), cast(x, dtype)])));
                }
            }
        });
        terms
    }
}

impl Multiplier for TensorCores {
    fn spread(&self) -> &Spread {
        &self.spread
    }

    fn buffer(&self, code: &mut Code, rows: usize, width: usize, stages: usize) -> Buffer {
        Buffer { array: code.shared_array(2, stages * self.tiling.widths.terms * rows * width), rows, width }
    }

    fn copy(&self, code: &mut Code, to: Staged<'_>, from: &Rows) -> Vec<Statement> {
        let Memory::Argument(argument) = from.memory else { unreachable!("an operand is an argument") };
        let is_summed = self.tiling.parts > 1;
        let panels = if is_summed { to.buffer.width } else { from.features }.div_ceil(PANEL);
        self.each_piece(code, to.buffer.rows, |code, row, column, place| {
            for (term, panel) in (0..self.tiling.widths.terms).flat_map(|term| (0..panels).map(move |at| (term, at))) {
                let feature = column + panel * PANEL;
                code.push(Statement::Copy {
                    to: self.memory(to.buffer),
                    at: self.panel(to, term, panel) + &place,
                    argument,
                    address: from.address(row, &feature) + term * from.features,
                    is_there: from.has(row, &feature, (panel + 1) * PANEL),
                });
            }
        });
        Vec::new()
    }

    fn products(&self, code: &mut Code, kept: Buffer, walked: Staged<'_>, features: usize) -> Fragment {
        let products = self.spread.fragment(code, walked.buffer.rows, 2);
        let (own, team) = (Staged { buffer: kept, stage: &Expr::Int(0) }, self.team.threads());
        let first_row =
            if team == self.tiling.threads { Expr::Int(0) } else { Expr::Thread / team * (team / 2 * PANEL) };
        let steps =
            self.term_pairs().flat_map(|terms| (0..features).step_by(DEPTH).map(move |feature| (terms, feature)));
        let product = |(at, ([left, right], feature)): (usize, ([usize; 2], usize))| {
            let of = |tile, row, term| self.tile(tile, row, term, feature / PANEL, feature % PANEL);
            // Not from registers, though they would have room: NVRTC 13.0 reuses those of an operand that a loop keeps.
            let (left, right) = (Left::Shared(of(own, first_row.clone(), left)), of(walked, Expr::Int(0), right));
            let columns = walked.buffer.rows;
            Product { sum: products.variable, first: 0, columns, adds: at > 0, left, right }
        };
        code.push(Statement::Multiply(self.team, steps.enumerate().map(product).collect()));
        products
    }

    fn sum(&self, code: &mut Code, width: usize) -> Fragment {
        self.spread.fragment(code, width, 2)
    }

    fn accumulate(&self, code: &mut Code, sum: Fragment, weights: Fragment, walked: Staged<'_>, first: &Expr) {
        let (terms, width) = (self.narrowed(code, weights), 4 * sum.columns);
        let of_panel = |panel: usize, into: (VariableId, usize)| {
            let steps =
                self.term_pairs().flat_map(|terms| (0..walked.buffer.rows).step_by(DEPTH).map(move |row| (terms, row)));
            let terms = &terms;
            steps.map(move |([left, right], row)| Product {
                sum: into.0,
                first: into.1,
                columns: PANEL.min(width - panel * PANEL),
                adds: true,
                left: Left::Registers(terms[left], row / 4),
                right: SharedTile {
                    along_rows: false,
                    ..self.tile(walked, first * walked.buffer.rows, right, panel, row * PANEL)
                },
            })
        };
        let panels = 0..width.div_ceil(PANEL);
        if terms.len() == 1 {
            let products = panels.flat_map(|panel| of_panel(panel, (sum.variable, panel * PANEL / 2)));
            return code.push(Statement::Multiply(self.team, products.collect()));
        }
        // Tensor cores round toward zero, which in `f32` would show after many tiles. So each tile is summed apart.
        for panel in panels {
            let part = self.sum(code, PANEL.min(width - panel * PANEL));
            let mut products: Vec<Product> = of_panel(panel, (part.variable, 0)).collect();
            products[0].adds = false;
            code.push(Statement::Multiply(self.team, products));
            self.wait(code, 0, &[part]);
            part.each(code, |code, row, column| {
                let total = sum.at(row, &(column + panel * PANEL / 4));
                code.set(&total, on_floats(MapOp::Add, [total.clone(), part.at(row, column)]));
            });
        }
    }

    fn wait(&self, code: &mut Code, pending: usize, ready: &[Fragment]) {
        if self.team == Team::Warpgroup {
            code.push(Statement::WaitForProducts { pending, sums: ready.iter().map(|sum| sum.variable).collect() });
        }
    }

    /// A thread's halves are only four bytes wide, so they are gathered into whole lines first.
    fn store(&self, code: &mut Code, sum: Fragment, to: &Rows, first: &Expr, spare: Buffer) {
        let (dtype, memory, width) = (code.loops.dtype_in(to.memory), self.memory(spare), 4 * sum.columns);
        if !dtype.is_half() {
            return self.spread.store(code, sum, to, (first, width * self.tiling.parts));
        }
        code.push(Statement::Barrier(Space::Shared));
        sum.each_run(code, dtype, |code, row, column, run| {
            let place = self.own_place(code, spare, row, self.spread.column(sum, column));
            code.store(memory, place, run);
        });
        code.push(Statement::Barrier(Space::Shared));
        self.each_piece(code, spare.rows, |code, row, column, place| {
            for panel in 0..width.div_ceil(PANEL) {
                let (feature, address) = (first + column + panel * PANEL, &place + panel * spare.rows * PANEL);
                let piece = Expr::Load { memory, address: Box::new(address), lanes: PIECE, caching: Caching::Kept };
                code.when(to.has(row, &feature, spare.width), |code| {
                    code.store(to.memory, to.address(row, &feature), piece)
                });
            }
        });
    }
}
