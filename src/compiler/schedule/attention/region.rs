//! Computes attention's region on a fragment. Each value is computed as seldom as what it varies with allows.

use super::fragment::{Fragment, Spread};
use crate::{
    compiler::schedule::{
        arithmetic::{FALSE, apply, cast, min, select},
        call::CallTask,
        code::{Code, Writer, load},
    },
    dtype::DType,
    ir::{
        flash::Term,
        index::{Atom, Index, Reg, Var},
        kernel::{Instr, Kernel, Uniformity},
        loops::{Expr, IndexOp, Memory, Statement},
        op::MapOp,
    },
};

/// What a value varies with, as bits.
const BY_KEPT: u8 = 1;
const BY_WALKED: u8 = 2;

/// What is known of the region before any code is written.
pub(super) struct Region<'a> {
    kernel: &'a Kernel,
    /// The variable of the kept rows: `Row` for queries, and `Column` for keys.
    kept: Var,
    /// By value, as are the rest. `None` for the product, whose address is never needed.
    indices: Vec<Option<Index>>,
    varies: Vec<u8>,
    /// It is an `i64` that is known to fit an `i32`, as positions and their differences do.
    is_narrow: Vec<bool>,
}

/// The region for one head and one tile of kept rows.
pub(super) struct Scorer<'a> {
    region: &'a Region<'a>,
    /// By argument.
    memories: &'a [Option<Memory>],
    batch: Expr,
    head: Expr,
    /// Where each value was last computed. One that varies with the kept rows alone is an array.
    values: Vec<Option<Expr>>,
}

/// One score: which of the thread's rows it is in, its two positions, and its product.
#[derive(Clone)]
struct Point {
    row: Expr,
    kept: Expr,
    walked: Expr,
    product: Expr,
}

impl<'a> Region<'a> {
    pub fn new(task: &CallTask<'a>, kept: Var) -> Region<'a> {
        let (kernel, q) = (task.region.expect("attention has a region"), task.inputs[0].shape);
        let coordinate = [(Var::Batch, 0), (Var::Head, 1), (Var::Row, 2)].map(|(var, dim)| Index::var(var, q[dim]));
        let row = Index::linear(&coordinate, &crate::layout::row_major(&q[..3]));
        let mut region = Region { kernel, kept, indices: Vec::new(), varies: Vec::new(), is_narrow: Vec::new() };
        let mut ranges = Vec::new();
        for value in &kernel.values {
            let is_product = matches!(value.instr, Instr::Load { argument, .. } if task.captures[argument].is_none());
            let index = value.instr.index().filter(|_| !is_product).map(|index| index.with(Var::Row, &|_| row.clone()));
            let uses = |var: Var| is_product || index.as_ref().is_some_and(|index| index.uses(var));
            let bit = |var: Var| u8::from(uses(var)) * if var == kept { BY_KEPT } else { BY_WALKED };
            let operands = value.instr.operands().into_iter().map(|operand| region.varies[operand]);
            region.varies.push(operands.fold(bit(Var::Row) | bit(Var::Column), |all, bits| all | bits));
            ranges.push(narrow_range(&value.instr, &ranges).filter(|_| value.dtype == DType::I64));
            region.indices.push(index);
        }
        Region { is_narrow: ranges.iter().map(Option::is_some).collect(), ..region }
    }

    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        self.indices.iter().flatten()
    }

    fn result(&self, term: Term) -> Reg {
        self.kernel.stores[term as usize].value
    }

    pub fn are_one(&self, a: Term, b: Term) -> bool {
        self.result(a) == self.result(b)
    }

    /// Whether it is one number for all the scores.
    pub fn is_scalar(&self, term: Term) -> bool {
        self.kernel.values[self.result(term)].uniformity == Uniformity::Scalar
    }

    /// The constant that makes a product its plain score, if that is all there is to it, and it keeps their order.
    pub fn scale(&self) -> Option<f32> {
        let (values, is_product) = (&self.kernel.values, |reg: Reg| self.indices[reg].is_none());
        let Instr::Map(MapOp::Mul, operands) = &values[self.result(Term::PlainScore)].instr else { return None };
        match [&values[operands[0]].instr, &values[operands[1]].instr] {
            [Instr::Load { .. }, &Instr::Constant(bits)] if is_product(operands[0]) => {
                Some(f32::from_bits(bits as u32)).filter(|scale| (f32::MIN_POSITIVE..=1.0).contains(scale))
            }
            _ => None,
        }
    }

    /// Whether it loads anything by the walked position, which must then stay in range.
    pub fn reads_along_walk(&self) -> bool {
        let loads =
            |reg: usize| matches!(self.kernel.values[reg].instr, Instr::Load { .. }) && self.indices[reg].is_some();
        (0..self.varies.len()).any(|reg| loads(reg) && self.varies[reg] & BY_WALKED != 0)
    }

    /// The values that these terms need and that vary just so, in order.
    fn needs(&self, terms: &[Term], varies: u8) -> Vec<Reg> {
        let mut is_needed = vec![false; self.varies.len()];
        terms.iter().for_each(|&term| is_needed[self.result(term)] = true);
        for reg in (0..is_needed.len()).rev() {
            if is_needed[reg] {
                self.kernel.values[reg].instr.operands().into_iter().for_each(|operand| is_needed[operand] = true);
            }
        }
        (0..is_needed.len()).filter(|&reg| is_needed[reg] && self.varies[reg] == varies).collect()
    }

    fn dtype(&self, reg: Reg) -> DType {
        if self.is_narrow[reg] { DType::I32 } else { self.kernel.values[reg].dtype }
    }
}

/// The least and the greatest value, if those and its operands' fit an `i32`.
fn narrow_range(instr: &Instr, ranges: &[Option<[i64; 2]>]) -> Option<[i64; 2]> {
    let range = match instr {
        Instr::Position(index) => index.range().into(),
        Instr::Constant(bits) => [*bits as i64; 2],
        Instr::Map(op, operands) => {
            let ([a, b], [c, d]) = (ranges[operands[0]]?, ranges[*operands.last()?]?);
            match op {
                MapOp::Add => [a + c, b + d],
                MapOp::Sub => [a - d, b - c],
                MapOp::Neg => [-b, -a],
                MapOp::Abs => [0, b.max(-a)],
                MapOp::Min | MapOp::Max => [a.min(c), b.max(d)],
                _ => return None,
            }
        }
        _ => return None,
    };
    range.iter().all(|&end| i32::try_from(end).is_ok()).then_some(range)
}

impl<'a> Scorer<'a> {
    /// Computes all that these terms need and that the walk does not change. `kept` gives a row's position.
    pub fn new(
        code: &mut Code,
        (region, memories): (&'a Region<'a>, &'a [Option<Memory>]),
        [batch, head]: [Expr; 2],
        (spread, kept): (&Spread, impl Fn(&Expr) -> Expr),
        terms: &[Term],
    ) -> Scorer<'a> {
        let mut scorer = Scorer { region, memories, batch, head, values: vec![None; region.varies.len()] };
        let zero = Expr::Int(0);
        let nowhere = Point { row: zero.clone(), kept: zero.clone(), walked: zero.clone(), product: zero };
        scorer.define(code, region.needs(terms, 0), &nowhere);
        for reg in region.needs(terms, BY_KEPT) {
            scorer.values[reg] = Some(Expr::Read(code.declare(region.dtype(reg), Some(spread.rows)), None));
            code.unrolled(spread.rows, |code, row| {
                let point = Point { kept: kept(&row), row, ..nowhere.clone() };
                let value = scorer.compute(code, reg, &point);
                code.set(&scorer.read(reg, &point.row), value);
            });
        }
        scorer
    }

    /// A term that [is one number](Region::is_scalar).
    pub fn scalar(&self, term: Term) -> Expr {
        self.read(self.region.result(term), &Expr::Int(0))
    }

    /// Computes the terms for each of the products, and gives them to `visit` with their row and column. Columns past
    /// `last` are computed as if they were that one.
    pub fn sweep(
        &mut self,
        code: &mut Code,
        (products, terms): (Fragment, &[Term]),
        [kept, walked]: [&dyn Fn(&Expr) -> Expr; 2],
        last: Option<Expr>,
        visit: impl FnOnce(&mut Code, [&Expr; 2], Vec<Expr>),
    ) {
        let region = self.region;
        code.unrolled(products.columns, |code, column| {
            let walked = code.name(last.map_or_else(|| walked(&column), |last| min(walked(&column), last)));
            let zero = Expr::Int(0);
            let point = Point { row: zero.clone(), kept: zero.clone(), walked, product: zero };
            self.define(code, region.needs(terms, BY_WALKED), &point);
            code.unrolled(products.rows, |code, row| {
                let product = Expr::Read(code.define(DType::F32.into(), products.at(&row, &column)), None);
                let point = Point { kept: kept(&row), row, product, ..point };
                self.define(code, region.needs(terms, BY_KEPT | BY_WALKED), &point);
                let results = terms.iter().map(|&term| self.read(region.result(term), &point.row));
                visit(code, [&point.row, &column], results.collect());
            });
        });
    }

    fn define(&mut self, code: &mut Code, regs: Vec<Reg>, point: &Point) {
        for reg in regs {
            let value = self.compute(code, reg, point);
            self.values[reg] = Some(Expr::Read(code.define(self.region.dtype(reg).into(), value), None));
        }
    }

    fn read(&self, reg: Reg, row: &Expr) -> Expr {
        match self.values[reg].clone().expect("a value follows its operands") {
            Expr::Read(array, None) if self.region.varies[reg] == BY_KEPT => {
                Expr::Read(array, Some(Box::new(row.clone())))
            }
            value => value,
        }
    }

    fn read_wide(&self, reg: Reg, row: &Expr) -> Expr {
        if self.region.is_narrow[reg] { cast(self.read(reg, row), DType::I64) } else { self.read(reg, row) }
    }

    fn compute(&self, code: &mut Code, reg: Reg, point: &Point) -> Expr {
        let (region, dtype, row) = (self.region, self.region.dtype(reg), &point.row);
        let index = region.indices[reg].as_ref().map(|index| self.index(code, index, point));
        match (&region.kernel.values[reg].instr, index) {
            (&Instr::Constant(bits), _) => Expr::Constant(bits, dtype),
            (Instr::Load { .. }, None) => point.product.clone(),
            (&Instr::Load { argument, .. }, Some(address)) => {
                load(self.memories[argument].expect("what is not given is bound"), address)
            }
            (Instr::Position(_), Some(position)) => cast(position, dtype),
            (&Instr::Random { key, .. }, Some(position)) => {
                Expr::RandomWord(Box::new([self.read(key, row), &position / 4, position % 4]))
            }
            (&Instr::Inside { size, .. }, Some(index)) => {
                apply(IndexOp::Inside, index, code.size_parameter(size as usize))
            }
            (&Instr::Check { index, size, ticket }, _) => {
                let (index, size) = (self.read_wide(index, row), code.parameter(size as u64, DType::U64));
                let is_valid =
                    code.name(Expr::Map(MapOp::Lt, vec![cast(index.clone(), DType::U64), size], DType::Bool));
                let report = Statement::Report { ticket: self.read(ticket, row), index };
                code.either(is_valid.clone(), |_| (), |code| code.push(report));
                is_valid
            }
            // As `&`, a compiler does this on numbers, and not on its predicates.
            (Instr::Map(MapOp::And, operands), _) if dtype == DType::Bool => {
                select(self.read(operands[0], row), self.read(operands[1], row), FALSE, dtype)
            }
            (&Instr::Map(op, ref operands), _) => {
                let may_stay_narrow = region.is_narrow[reg] || op == MapOp::Cast || op.is_comparison();
                let are_narrow = may_stay_narrow && operands.iter().all(|&operand| region.is_narrow[operand]);
                let read =
                    |&operand: &Reg| if are_narrow { self.read(operand, row) } else { self.read_wide(operand, row) };
                Expr::Map(op, operands.iter().map(read).collect(), dtype)
            }
            _ => unreachable!("a region does not reduce, and each index was kept"),
        }
    }

    /// Its numbers are parameters, so that one kernel serves all lengths.
    fn index(&self, code: &mut Code, index: &Index, point: &Point) -> Expr {
        let number = |code: &mut Code, number: i64| match number {
            -1..=1 => Expr::Int(number),
            _ => code.size_parameter(number as usize),
        };
        index.terms.iter().fold(number(code, index.constant), |sum, (atom, coefficient)| {
            let mut binary = |op, operand, bound| apply(op, self.index(code, operand, point), number(code, bound));
            let atom = match *atom {
                Atom::Var(Var::Batch, _) => self.batch.clone(),
                Atom::Var(Var::Head, _) => self.head.clone(),
                Atom::Var(var, _) if var == self.region.kept => point.kept.clone(),
                Atom::Var(..) => point.walked.clone(),
                Atom::Div(ref operand, divisor) => binary(IndexOp::Div, operand, divisor),
                Atom::Mod(ref operand, size) => binary(IndexOp::Rem, operand, size),
                Atom::Guard(ref operand, size) => binary(IndexOp::Guard, operand, size),
                Atom::Value(reg, ..) => cast(self.read(reg, &point.row), code.loops.index),
            };
            sum + atom * number(code, *coefficient)
        })
    }
}
