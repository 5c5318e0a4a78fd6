//! Computes a kernel's values for the vectors that a schedule gives a thread.

use super::{
    arithmetic::{FALSE, TRUE, and, apply, cast, equal, less, reciprocal, select},
    code::{Code, Scheduled, Writer, load},
    lanes::Lanes,
    launch::Task,
};
use crate::{
    dtype::DType,
    ir::{
        gpu::Gpu,
        index::{Atom, Index, Reg, Var},
        kernel::{Effect, Instr, Kernel, Phase, Store, Uniformity},
        loops::{Caching, Expr, IndexOp, Memory, Statement, Type, VariableId, Write},
        op::{Combiner, MapOp, Merge},
    },
};
use rustc_hash::FxHashMap;

/// So many of a dynamic kernel's numbers fit every GPU's parameters. Any further ones are compiled in.
const MOST_NUMBERS: usize = 1024;

pub(super) struct Body<'a> {
    code: Code,
    pub task: &'a Task<'a>,
    pub kernel: &'a Kernel,
    pub gpu: &'a Gpu,
    pub row: Expr,
    /// Whether the thread's row is its own. One that only keeps the others company stores and reports nothing.
    pub live: Expr,
    /// These arguments. At first they are those of the task's locality.
    pub streamed: Vec<usize>,
    /// By register: where it was last computed.
    registers: Vec<Option<VariableId>>,
    /// By argument: a split reduction's totals, one for each lane of each of the thread's vectors.
    pub totals: FxHashMap<usize, VariableId>,
    pub kept: Vec<Kept>,
    /// By ticket: whether the thread has met a bad index, and the last.
    faults: Vec<(Reg, [Expr; 2])>,
    numbers: FxHashMap<Number, Expr>,
}

/// A load that several phases of a long row repeat, and that the first keeps in shared memory for the others.
pub(super) struct Kept {
    pub reg: Reg,
    pub memory: Memory,
    pub is_filled: bool,
}

/// The vectors that a thread takes at once.
pub(super) struct Span<'s> {
    pub lanes: &'s Lanes,
    pub count: usize,
    /// Which vector of its row each is.
    pub vector: &'s dyn Fn(&Expr) -> Expr,
    /// Those from this on are skipped.
    pub limit: Option<Expr>,
}

/// One of them.
pub(super) struct At<'s> {
    pub lanes: &'s Lanes,
    /// Its place in the span.
    pub turn: Expr,
    pub vector: Expr,
}

/// What one of a dynamic kernel's numbers is. Equal uses share a parameter, so that equal addresses are seen to be equal.
#[derive(PartialEq, Eq, Hash)]
enum Number {
    Coefficient(Atom, i64),
    Offset(Index),
    /// What an index is divided by or must be less than, then that divisor's multiplier and shift.
    Bound(Index, i64, u8),
    /// A register's constant, such as the count of a mean, or the size that it checks an index against.
    Of(Reg),
}

impl Writer for Body<'_> {
    fn code(&mut self) -> &mut Code {
        &mut self.code
    }
}

pub(super) fn identity(combiner: Combiner, dtype: DType) -> Expr {
    Expr::Constant(combiner.identity(dtype).to_bits(dtype), dtype)
}

impl<'a> Body<'a> {
    pub fn new(task: &'a Task<'a>, gpu: &'a Gpu, threads: usize) -> Body<'a> {
        let (totals, kept, faults, numbers) = Default::default();
        let (code, kernel, registers) = (task.code(threads), task.kernel, vec![None; task.kernel.values.len()]);
        let (row, live) = (Expr::Int(0), TRUE);
        let streamed = task.locality.streamed.clone();
        Body { code, task, kernel, gpu, row, live, streamed, registers, totals, kept, faults, numbers }
    }

    pub fn index_type(&self) -> DType {
        self.code.loops.index
    }

    /// Computes the values that are the same throughout. No memory may be touched before this.
    pub fn begin(&mut self, lanes: &Lanes) {
        self.push(Statement::WaitForEarlierKernels);
        for value in &self.kernel.values {
            if let Instr::Check { ticket, .. } = value.instr
                && self.faults.iter().all(|(known, _)| *known != ticket)
            {
                let fault = [self.mutable(DType::Bool, FALSE), self.mutable(DType::I64, Expr::Constant(0, DType::I64))];
                self.faults.push((ticket, fault));
            }
        }
        self.define_once(self.kernel.scalars(), lanes);
    }

    /// Bad indices are reported only now, as a branch at each check would keep its loads from overlapping.
    pub fn finish(mut self, workgroups: usize) -> Scheduled {
        for (ticket, [is_bad, index]) in std::mem::take(&mut self.faults) {
            let ticket = self.read_once(ticket);
            self.when(is_bad, |body| body.push(Statement::Report { ticket, index }));
        }
        self.code.finish(workgroups)
    }

    /// Computes values that do not vary along the row.
    pub fn define_once(&mut self, regs: impl Iterator<Item = Reg>, lanes: &Lanes) {
        for reg in regs {
            let value = self.compute(reg, &At::whole_row(lanes), &Expr::Int(0));
            self.registers[reg] = Some(self.define(self.kernel.values[reg].dtype.into(), value));
        }
    }

    /// Says that an array has a register's values for the next span, so that a sweep need not compute them.
    pub fn give(&mut self, reg: Reg, values: VariableId) {
        self.registers[reg] = Some(values);
    }

    pub fn read_once(&self, reg: Reg) -> Expr {
        Expr::Read(self.registers[reg].expect("a value follows its operands"), None)
    }

    pub fn read(&self, reg: Reg, at: &At<'_>, lane: &Expr) -> Expr {
        let variable = self.registers[reg].expect("a value follows its operands");
        let place = || if at.lanes.differs[reg] { &at.turn * at.lanes.count + lane } else { at.turn.clone() };
        Expr::Read(variable, self.code.loops.variables[variable].length.map(|_| Box::new(place())))
    }

    /// Each reduction of a phase, with its combiner and its source.
    pub fn reductions<'p>(&self, phase: &'p Phase) -> impl Iterator<Item = (Reg, Combiner, Reg)> + use<'a, 'p> {
        let values = &self.kernel.values;
        phase.reductions.iter().filter_map(move |&reg| match values[reg].instr {
            Instr::Reduce(combiner, source) => Some((reg, combiner, source)),
            _ => None,
        })
    }

    pub fn start_reductions(&mut self, phase: &Phase) {
        for (reg, combiner, _) in self.reductions(phase) {
            let dtype = self.kernel.values[reg].dtype;
            self.registers[reg] = Some(self.declare(dtype, None));
            self.set(&self.read_once(reg), identity(combiner, dtype));
        }
    }

    /// For spans of so many lanes in all.
    pub fn start_totals(&mut self, lanes: usize) {
        for (argument, combiner, dtype) in self.kernel.split_reductions() {
            let totals = self.declare(dtype, Some(lanes));
            self.unrolled(lanes, |body, at| {
                body.set(&Expr::Read(totals, Some(Box::new(at))), identity(combiner, dtype))
            });
            self.totals.insert(argument, totals);
        }
    }

    pub fn accumulate(&mut self, total: &Expr, combiner: Combiner, next: Expr) {
        let dtype = self.code.loops.type_of(total).dtype;
        self.set(total, Expr::Map(combiner.map_op(), vec![total.clone(), next], dtype));
    }

    pub fn each_vector(&mut self, span: &Span<'_>, visit: impl FnOnce(&mut Self, &At<'_>)) {
        self.unrolled(span.count, |body, turn| {
            let vector = body.name((span.vector)(&turn));
            let is_inside = span.limit.as_ref().map_or(TRUE, |limit| less(&vector, limit));
            body.when(is_inside, |body| visit(body, &At { lanes: span.lanes, turn, vector }));
        });
    }

    /// One phase on a thread's vectors, each followed by `then`. Independent loads come first, to be in flight together.
    pub fn sweep(&mut self, phase: &Phase, span: &Span<'_>, then: impl FnOnce(&mut Self, &At<'_>)) {
        let values = &self.kernel.values;
        for &reg in &phase.elements {
            let lanes = if span.lanes.differs[reg] { span.lanes.count } else { 1 };
            self.registers[reg] = Some(self.declare(values[reg].dtype, Some(span.count * lanes)));
        }
        let (loads, others): (Vec<Reg>, Vec<Reg>) = phase.elements.iter().partition(|&&reg| {
            let instr = &values[reg].instr;
            matches!(instr, Instr::Load { .. })
                && instr.operands().iter().all(|&reg| values[reg].uniformity < Uniformity::Element)
        });
        if !loads.is_empty() {
            self.each_vector(span, |body, at| loads.into_iter().for_each(|reg| body.define_lanes(reg, at)));
        }
        self.each_vector(span, |body, at| {
            others.into_iter().for_each(|reg| body.define_lanes(reg, at));
            for (reg, combiner, source) in body.reductions(phase) {
                body.unrolled(at.lanes.count, |body, lane| {
                    body.accumulate(&body.read_once(reg), combiner, body.read(source, at, &lane));
                });
            }
            then(body, at);
        });
    }

    fn define_lanes(&mut self, reg: Reg, at: &At<'_>) {
        let (lanes, first_lane) = (at.lanes, Expr::Int(0));
        if let Some((argument, first)) = lanes.vector_load(self.task, self.gpu, reg) {
            let vector = self.load_vector(reg, argument, &first, at);
            return self.take_apart(reg, at, vector, 0);
        }
        if let Instr::Random { key, .. } = self.kernel.values[reg].instr
            && let Some(first) = lanes.indices[reg].as_ref().and_then(|position| lanes.run(position, 4))
            && first.constant % 4 == 0
            && lanes.count.is_multiple_of(4)
        {
            for block in 0..lanes.count / 4 {
                let counter = self.index(&first.div(4), at, &first_lane) + block;
                let words = Expr::RandomBlock(Box::new([self.read_once(key), counter]));
                let words = self.define(Type { dtype: DType::U32, lanes: 4 }, words);
                self.take_apart(reg, at, words, 4 * block);
            }
            return;
        }
        self.unrolled(if lanes.differs[reg] { lanes.count } else { 1 }, |body, lane| {
            let value = body.compute(reg, at, &lane);
            body.set(&body.read(reg, at, &lane), value);
        });
    }

    fn load_vector(&mut self, reg: Reg, argument: usize, first: &Index, at: &At<'_>) -> VariableId {
        let ty = Type { dtype: self.kernel.arguments[argument], lanes: at.lanes.count };
        let kept = self.kept.iter().find(|kept| kept.reg == reg).map(|kept| (kept.memory, kept.is_filled));
        let (memory, address, caching) = match kept {
            Some((memory, true)) => (memory, &at.vector * ty.lanes, Caching::Kept),
            _ => (Memory::Argument(argument), self.index(first, at, &Expr::Int(0)), self.caching(argument)),
        };
        let vector = self.define(ty, Expr::Load { memory, address: Box::new(address), lanes: ty.lanes, caching });
        if let Some((memory, false)) = kept {
            self.store(memory, &at.vector * ty.lanes, Expr::Read(vector, None));
        }
        vector
    }

    fn take_apart(&mut self, reg: Reg, at: &At<'_>, vector: VariableId, first_lane: usize) {
        self.unrolled(self.code.loops.variables[vector].ty.lanes, |body, lane| {
            body.set(&body.read(reg, at, &(&lane + first_lane)), Expr::Lane(vector, Box::new(lane)));
        });
    }

    fn caching(&self, argument: usize) -> Caching {
        if self.streamed.contains(&argument) { Caching::Streamed } else { Caching::Kept }
    }

    /// One lane of a register.
    fn compute(&mut self, reg: Reg, at: &At<'_>, lane: &Expr) -> Expr {
        let (value, index_type) = (&self.kernel.values[reg], self.index_type());
        let index = || at.lanes.indices[reg].as_ref().expect("the instruction has an index");
        match value.instr {
            Instr::Constant(0) => Expr::Constant(0, value.dtype),
            Instr::Constant(bits) => self.constant(bits, value.dtype, reg),
            Instr::Load { argument, .. } => load(Memory::Argument(argument), self.index(index(), at, lane)),
            Instr::Position(_) => cast(self.index(index(), at, lane), value.dtype),
            Instr::Random { key, .. } => {
                // Simplified, the counters of lanes in one block are seen to be equal. But how depends on the sizes.
                let [counter, word] = match self.kernel.is_dynamic() {
                    true => [self.index(index(), at, lane) / 4, self.index(index(), at, lane) % 4],
                    false => [index().div(4), index().rem(4)].map(|part| self.index(&part, at, lane)),
                };
                Expr::RandomWord(Box::new([self.read_once(key), counter, word]))
            }
            Instr::Inside { size, .. } => {
                let size = self.number(size, || Number::Bound(index().clone(), size, 0));
                apply(IndexOp::Inside, self.index(index(), at, lane), size)
            }
            Instr::Check { index, size, ticket } => {
                let (index, size) = (self.read(index, at, lane), self.constant(size as u64, DType::U64, reg));
                self.check(index, size, ticket)
            }
            Instr::Map(op, ref operands) => {
                let shortcut =
                    (op == MapOp::Eq && index_type == DType::I32).then(|| self.is_at_position(operands, at, lane));
                let dtype = if self.needs_no_rounding(op, operands, value.dtype) { DType::F32 } else { value.dtype };
                let operands = operands.iter().map(|&operand| self.read(operand, at, lane));
                shortcut.flatten().unwrap_or_else(|| Expr::Map(op, operands.collect(), dtype))
            }
            Instr::Reduce(..) => unreachable!("a sweep accumulates each reduction"),
        }
    }

    fn check(&mut self, index: Expr, size: Expr, ticket: Reg) -> Expr {
        let is_valid = self.name(Expr::Map(MapOp::Lt, vec![cast(index.clone(), DType::U64), size], DType::Bool));
        let is_bad = self.name(and(Expr::Map(MapOp::Not, vec![is_valid.clone()], DType::Bool), self.live.clone()));
        let fault = self.faults.iter().find(|(known, _)| *known == ticket);
        let [was_bad, last] = fault.expect("each ticket has its variables").1.clone();
        self.set(&last, select(is_bad.clone(), index, last.clone(), DType::I64));
        self.set(&was_bad, Expr::Map(MapOp::Or, vec![was_bad.clone(), is_bad], DType::Bool));
        is_valid
    }

    /// Whether the op only picks among halves.
    fn needs_no_rounding(&self, op: MapOp, operands: &[Reg], dtype: DType) -> bool {
        let choices = match op {
            MapOp::Max | MapOp::Min => operands,
            MapOp::Select => &operands[1..],
            _ => return false,
        };
        let mut choices = choices.iter().map(|&reg| &self.kernel.values[reg]);
        dtype.is_half() && choices.all(|choice| choice.dtype == dtype || choice.instr == Instr::Constant(0))
    }

    /// A position equals a value of the row: one 32-bit comparison for each lane, in place of three instructions.
    fn is_at_position(&mut self, operands: &[Reg], at: &At<'_>, lane: &Expr) -> Option<Expr> {
        let (position, other) = (&self.kernel.values[operands[0]], &self.kernel.values[operands[1]]);
        let Instr::Position(index) = &position.instr else { return None };
        let (first, step) = at.lanes.progression(at.lanes.indices[operands[0]].as_ref()?)?;
        let applies = position.uniformity == Uniformity::Element && other.uniformity < Uniformity::Element;
        let is_plain = position.dtype == DType::I64 && index.range().0 >= 0 && (step == 1 || !self.kernel.is_dynamic());
        (applies && is_plain).then(|| {
            let wanted = self.read_once(operands[1]);
            let bounds = vec![cast(wanted.clone(), DType::U64), Expr::Constant(1 << 31, DType::U64)];
            let fits = Expr::Map(MapOp::Lt, bounds, DType::Bool);
            let wanted = select(fits, cast(wanted, DType::I32), Expr::Int(-1), DType::I32);
            equal(wanted - self.index(&first, at, &Expr::Int(0)), lane * Expr::Int(step))
        })
    }

    /// Stores one vector's elements, and adds them to the split reductions.
    pub fn store_elements(&mut self, at: &At<'_>) {
        self.when(self.live.clone(), |body| {
            for (store, address) in body.kernel.stores.iter().zip(&at.lanes.addresses) {
                body.store_vector(store, address, at);
            }
        });
    }

    fn store_vector(&mut self, &Store { argument, value, effect, .. }: &Store, address: &Index, at: &At<'_>) {
        let (memory, lanes) = (Memory::Argument(argument), at.lanes.count);
        let whole = match effect {
            Effect::Element => Some((TRUE, Write::Own(self.caching(argument)))),
            // A scatter has lanes only if they can be added at once.
            Effect::Scatter { mask, .. } if lanes > 1 => Some((self.read(mask, at, &Expr::Int(0)), Write::Add)),
            _ => None,
        };
        if let Some((condition, write)) = whole
            && let Some(first) = at.lanes.vector_address(self.task, self.gpu, argument, address)
        {
            let address = self.index(&first, at, &Expr::Int(0));
            let elements = (0..lanes).map(|lane| self.read(value, at, &lane.into())).collect();
            let value = Expr::Vector(elements, self.kernel.arguments[argument]);
            return self.when(condition, |body| body.push(Statement::Store { memory, address, value, write }));
        }
        self.unrolled(lanes, |body, lane| {
            let (condition, write) = match effect {
                Effect::Row => return,
                Effect::SplitReduce(combiner) => {
                    let total = Expr::Read(body.totals[&argument], Some(Box::new(&at.turn * lanes + &lane)));
                    return body.accumulate(&total, combiner, body.read(value, at, &lane));
                }
                Effect::Element => (TRUE, Write::Own(Caching::Kept)),
                Effect::Scatter { mask, merge: Merge::Replace } => (body.read(mask, at, &lane), Write::Any),
                Effect::Scatter { mask, merge: Merge::Add } => (body.read(mask, at, &lane), Write::Add),
                Effect::Scatter { mask, merge: Merge::Max } => (body.read(mask, at, &lane), Write::Max),
            };
            let (address, value) = (body.index(address, at, &lane), body.read(value, at, &lane));
            body.when(condition, |body| body.push(Statement::Store { memory, address, value, write }));
        });
    }

    pub fn index(&mut self, index: &Index, at: &At<'_>, lane: &Expr) -> Expr {
        let mut sum = Expr::Int(0);
        for (atom, coefficient) in &index.terms {
            let factor = match *coefficient {
                1 | -1 => Expr::Int(*coefficient),
                _ if matches!(atom, Atom::Var(Var::Vector, _)) && *coefficient == at.lanes.count as i64 => {
                    at.lanes.count.into()
                }
                _ => self.number(*coefficient, || Number::Coefficient(atom.clone(), *coefficient)),
            };
            sum = sum + self.atom(atom, at, lane) * factor;
        }
        if index.constant == 0 { sum } else { sum + self.number(index.constant, || Number::Offset(index.clone())) }
    }

    fn atom(&mut self, atom: &Atom, at: &At<'_>, lane: &Expr) -> Expr {
        let (op, operand, bound) = match *atom {
            Atom::Var(Var::Row, _) => return self.row.clone(),
            Atom::Var(Var::Column, _) => return &at.vector * at.lanes.count + lane,
            Atom::Var(Var::Vector, _) => return at.vector.clone(),
            Atom::Var(Var::Lane, _) => return lane.clone(),
            Atom::Var(Var::Batch | Var::Head, _) => unreachable!("only attention has heads"),
            Atom::Value(reg, ..) => return cast(self.read(reg, at, lane), self.index_type()),
            Atom::Div(ref operand, divisor) => (IndexOp::Div, operand, divisor),
            Atom::Mod(ref operand, size) => (IndexOp::Rem, operand, size),
            Atom::Guard(ref operand, size) => (IndexOp::Guard, operand, size),
        };
        let part = |part| move || Number::Bound(Index::clone(operand), bound, part);
        let (value, number) = (self.index(operand, at, lane), self.number(bound, part(0)));
        let is_unknown = matches!(number, Expr::Parameter(..));
        if op == IndexOp::Guard || !is_unknown || !self.gpu.wide_multiply || self.index_type() != DType::I32 {
            return apply(op, value, number);
        }
        // What a compiler would do if it knew the divisor: two instructions in place of twenty.
        let (multiplier, shift) = reciprocal(bound as u32);
        let (multiplier, shift) =
            (self.number((multiplier as i32).into(), part(1)), self.number(shift.into(), part(2)));
        let value = self.name(value);
        let quotient = apply(IndexOp::Shr, apply(IndexOp::MulHigh, &value, multiplier), shift);
        if op == IndexOp::Div { quotient } else { value - quotient * number }
    }

    fn number(&mut self, number: i64, what: impl FnOnce() -> Number) -> Expr {
        self.lift(number as u64, self.index_type(), what).unwrap_or(Expr::Int(number))
    }

    fn constant(&mut self, bits: u64, dtype: DType, reg: Reg) -> Expr {
        self.lift(bits, dtype, || Number::Of(reg)).unwrap_or(Expr::Constant(bits, dtype))
    }

    /// The number as a parameter, unless it is to be compiled in.
    fn lift(&mut self, bits: u64, dtype: DType, what: impl FnOnce() -> Number) -> Option<Expr> {
        let what = (self.kernel.is_dynamic() && self.numbers.len() < MOST_NUMBERS).then(what)?;
        let parameter = self.numbers.get(&what).cloned().unwrap_or_else(|| self.parameter(bits, dtype));
        Some(self.numbers.entry(what).or_insert(parameter).clone())
    }
}

impl<'s> At<'s> {
    /// For what does not vary along the row.
    pub fn whole_row(lanes: &'s Lanes) -> At<'s> {
        At { lanes, turn: Expr::Int(0), vector: Expr::Int(0) }
    }
}
