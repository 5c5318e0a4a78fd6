//! The statements of a generated kernel. Vectors and lanes are written out one by one, so that each value is a name,
//! which stays in a register whether or not a driver unrolls loops.

use super::{
    Dialect,
    expression::{self, bits_type, from_bits, register, to_bits},
    memory::Access,
    schedule::{Schedule, THREADS},
};
use crate::{
    DType,
    backend::codegen::numbers::{Numbers, Use},
    ir::op::Combiner,
    ir::{
        index::{Atom, Index, Reg, Var},
        kernel::{Domain, Effect, Instr, Kernel, Phase, Store, Uniformity},
        plan::{Allocation, Item},
    },
};
use std::fmt::Write;

/// The most values that a thread folds in one exchange through shared memory along a row.
const FAN_IN: usize = 16;

macro_rules! emit {
    ($body:expr, $($text:tt)+) => {{
        let line = format!($($text)+);
        $body.line(&line);
    }};
}

pub(super) struct Body<'a> {
    pub kernel: &'a Kernel,
    pub item: &'a Item,
    pub allocations: &'a [Allocation],
    pub schedule: Schedule,
    pub text: String,
    /// By argument.
    pub accesses: Vec<Access>,
    /// It reports bad indices.
    pub checks: bool,
    pub numbers: Numbers,
    dialect: Dialect,
    /// By register: whether it may differ among a vector's lanes.
    differs: Vec<bool>,
    depth: usize,
}

/// Which of a thread's vectors, and which lane of it.
#[derive(Clone, Copy, Default)]
struct At {
    vector: usize,
    lane: usize,
}

impl<'a> Body<'a> {
    pub fn print(
        kernel: &'a Kernel,
        item: &'a Item,
        allocations: &'a [Allocation],
        dialect: Dialect,
        schedule: Schedule,
    ) -> Self {
        let mut differs: Vec<bool> = Vec::new();
        for value in &kernel.values {
            let by_index = value.instr.index().is_some_and(|index| index.in_lanes(schedule.lanes).uses(Var::Lane));
            let by_operand = value.instr.operands().into_iter().any(|operand| differs[operand]);
            differs.push(value.uniformity == Uniformity::Element && (by_index || by_operand));
        }
        let accesses =
            (0..kernel.arguments.len()).map(|at| if kernel.writes(at) { Access::Store } else { Access::Load });
        let (text, accesses, numbers) = (String::new(), accesses.collect(), Numbers::new(kernel));
        let mut body = Body {
            kernel,
            item,
            allocations,
            schedule,
            text,
            accesses,
            checks: false,
            numbers,
            dialect,
            differs,
            depth: 1,
        };
        match kernel.domain {
            Domain::Flat => body.flat(),
            Domain::Rows { columns, chunks } => body.grid(columns, chunks.is_some()),
        }
        body
    }

    /// How many workgroups lie side by side along a row.
    pub fn column_tiles(&self) -> usize {
        match self.kernel.domain {
            Domain::Rows { columns, .. } if !self.kernel.reduces_rows() => {
                columns.div_ceil(self.schedule.lanes * self.schedule.width)
            }
            _ => 1,
        }
    }

    /// A size or a stride, as an `i32`.
    fn number(&self, number: i64, what: impl FnOnce() -> Use) -> String {
        self.numbers
            .place(number, what)
            .map_or(format!("i32({number})"), |at| format!("parameters.numbers{}[{}]", at / 4, at % 4))
    }

    /// A row's columns or vectors, which are the same in a general kernel.
    fn columns(&self, count: usize) -> String {
        self.number(count as i64, || Use::Columns)
    }

    fn line(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        let _ = writeln!(self.text, "{:1$}{line}", "", 2 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    fn flat(&mut self) {
        emit!(self, "let vector0 = parameters.first + group * {THREADS} + thread;");
        emit!(self, "if vector0 >= parameters.end {{ return; }}");
        emit!(self, "let live = true;");
        emit!(self, "let inside0 = true;");
        self.kernel.scalars().for_each(|reg| self.define(reg, 0));
        self.sweep(&self.kernel.phases(true)[0], true);
    }

    fn grid(&mut self, columns: usize, has_partials: bool) {
        let (kernel, Schedule { lanes, width, loops, .. }) = (self.kernel, self.schedule);
        let (vectors, height, tiles) = (columns / lanes, self.schedule.height(), self.column_tiles());
        let (all_vectors, all_tiles) = (self.columns(vectors), self.number(tiles as i64, || Use::ColumnTiles));
        emit!(self, "if group >= parameters.groups {{ return; }}");
        emit!(self, "let x = i32(local % {width}u);");
        emit!(self, "let y = i32(local / {width}u);");
        emit!(self, "var live = true;");
        kernel.scalars().for_each(|reg| self.define(reg, 0));
        // Threads past the last vector or row redo it to no effect, so that all reach the barriers.
        for vector in (0..self.schedule.unroll).filter(|_| !loops) {
            let wanted = format!("group % {all_tiles} * {width} + {} + x", vector * width);
            if (vector + tiles) * width <= vectors && !kernel.is_dynamic() {
                emit!(self, "let vector{vector} = {wanted};");
                emit!(self, "let inside{vector} = true;");
            } else {
                emit!(self, "let vector{vector} = min({wanted}, {all_vectors} - 1);");
                emit!(self, "let inside{vector} = {wanted} < {all_vectors};");
            }
        }
        if has_partials {
            for (store, fold, at) in self.partials() {
                emit!(self, "var {} = {};", partial(store, at), identity(fold, kernel.values[store.value].dtype));
            }
            emit!(self, "let chunk = group / {all_tiles};");
            emit!(self, "let end = min(parameters.end, (chunk + 1) * parameters.chunk_rows);");
            emit!(self, "for (var top = chunk * parameters.chunk_rows; top < end; top += {height}) {{");
        } else {
            emit!(self, "let top = group * {height};");
            emit!(self, "let end = parameters.end;");
        }
        emit!(self, "live = top + y < end;");
        emit!(self, "let row = min(top + y, end - 1);");

        let passes = kernel.phases(!loops);
        for (phase, pass) in passes.iter().enumerate() {
            let stores = phase + 1 == passes.len() && kernel.stores.iter().any(|store| store.effect != Effect::Row);
            pass.before.iter().for_each(|&reg| self.define(reg, 0));
            for (reg, fold, _) in self.reductions(pass) {
                emit!(self, "var v{reg} = {};", identity(fold, kernel.values[reg].dtype));
            }
            if phase + 1 == passes.len() && self.overwrites_a_shared_read() {
                emit!(self, "storageBarrier();");
            }
            if !loops {
                self.sweep(pass, stores);
            } else if stores || !pass.reductions.is_empty() {
                emit!(self, "for (var vector0 = x; vector0 < {all_vectors}; vector0 += {width}) {{");
                emit!(self, "let inside0 = true;");
                self.sweep(pass, stores);
                emit!(self, "}}");
            }
            self.reductions(pass).into_iter().for_each(|(reg, fold, _)| self.fold_row(reg, fold));
        }
        for store in kernel.stores.iter().filter(|store| store.effect == Effect::Row) {
            emit!(self, "if live && x == 0 {{ {} }}", self.scalar_store(store, At::default()));
        }
        if has_partials {
            emit!(self, "}}");
            self.partials().into_iter().for_each(|(store, fold, at)| self.fold_column(store, fold, at, columns));
        }
    }

    /// Whether one thread stores where all of a row's have loaded. The barriers of a fold order only shared memory.
    fn overwrites_a_shared_read(&self) -> bool {
        let site = |argument: usize| self.allocations[self.item.arguments[argument].buffer];
        let is_written =
            |argument: usize| self.kernel.stores.iter().any(|store| site(store.argument) == site(argument));
        let mut shared = self.kernel.values.iter().filter(|value| value.uniformity != Uniformity::Element);
        shared.any(|value| matches!(value.instr, Instr::Load { argument, .. } if is_written(argument)))
    }

    fn lanes(&self, vector: usize) -> impl Iterator<Item = At> + use<> {
        (0..self.schedule.lanes).map(move |lane| At { vector, lane })
    }

    fn partials(&self) -> Vec<(&'a Store, Combiner, At)> {
        let mut partials = Vec::new();
        for store in &self.kernel.stores {
            if let Effect::SplitReduce(fold) = store.effect {
                partials.extend(
                    (0..self.schedule.unroll).flat_map(|vector| self.lanes(vector)).map(|at| (store, fold, at)),
                );
            }
        }
        partials
    }

    fn reductions(&self, pass: &Phase) -> Vec<(Reg, Combiner, Reg)> {
        let parts = |&reg: &Reg| match self.kernel.values[reg].instr {
            Instr::Reduce(fold, source) => Some((reg, fold, source)),
            _ => None,
        };
        pass.reductions.iter().filter_map(parts).collect()
    }

    /// Leaves the same bits in every thread of the row: by shuffles within a subgroup, then through shared memory.
    fn fold_row(&mut self, reg: Reg, fold: Combiner) {
        let (dtype, total, width) = (self.kernel.values[reg].dtype, format!("v{reg}"), self.schedule.width);
        let mut span = 1;
        while span < width.min(self.dialect.subgroup) {
            let other = from_bits(&format!("subgroupShuffleXor({}, {span}u)", to_bits(&total, dtype)), dtype);
            emit!(self, "{{ let other = {other}; {} }}", folded(&total, fold, "other", dtype));
            span *= 2;
        }
        while span < width {
            let (count, exchange) = ((width / span).min(FAN_IN), self.publish(&total, dtype));
            let first = format!("(thread & {})", -((span * count) as i64));
            emit!(self, "{total} = {};", from_bits(&format!("{exchange}[{first}]"), dtype));
            let other = from_bits(&format!("{exchange}[{first} + at * {span}]"), dtype);
            emit!(self, "for (var at = 1; at < {count}; at++) {{ {} }}", folded(&total, fold, &other, dtype));
            span *= count;
        }
    }

    fn fold_column(&mut self, store: &Store, fold: Combiner, at: At, columns: usize) {
        let (dtype, total, At { vector, lane }) = (self.kernel.values[store.value].dtype, partial(store, at), at);
        let (Schedule { lanes, width, .. }, height) = (self.schedule, self.schedule.height());
        let exchange = (height > 1).then(|| self.publish(&total, dtype));
        emit!(self, "if y == 0 && inside{vector} {{");
        if let Some(exchange) = exchange {
            let other = from_bits(&format!("{exchange}[at * {width} + x]"), dtype);
            emit!(self, "for (var at = 1; at < {height}; at++) {{ {} }}", folded(&total, fold, &other, dtype));
        }
        let address = format!("chunk * {} + vector{vector} * {lanes} + {lane}", self.columns(columns));
        emit!(self, "store{}({address}, {});", store.argument, to_bits(&total, dtype));
        emit!(self, "}}");
    }

    /// Puts each thread's value where the others can read it, and gives that array's name.
    fn publish(&mut self, value: &str, dtype: DType) -> String {
        let exchange = format!("exchange_{}", bits_type(dtype));
        emit!(self, "workgroupBarrier();");
        emit!(self, "{exchange}[thread] = {};", to_bits(value, dtype));
        emit!(self, "workgroupBarrier();");
        exchange
    }

    /// One pass over a thread's vectors. All its independent loads come first, so that they are in flight together.
    fn sweep(&mut self, pass: &Phase, stores: bool) {
        let (kernel, values, vectors) = (self.kernel, &self.kernel.values, 0..self.schedule.unroll);
        let (loads, others): (Vec<Reg>, Vec<Reg>) = pass.elements.iter().partition(|&&reg| {
            let instr = &values[reg].instr;
            matches!(instr, Instr::Load { .. })
                && instr.operands().iter().all(|&reg| values[reg].uniformity < Uniformity::Element)
        });
        vectors.clone().for_each(|vector| loads.iter().for_each(|&reg| self.define(reg, vector)));
        for vector in vectors {
            others.iter().for_each(|&reg| self.define(reg, vector));
            for (reg, fold, source) in self.reductions(pass) {
                emit!(self, "if inside{vector} {{");
                for at in self.lanes(vector) {
                    emit!(self, "{}", folded(&format!("v{reg}"), fold, &self.name(source, at), values[reg].dtype));
                }
                emit!(self, "}}");
            }
            if stores {
                emit!(self, "if live && inside{vector} {{");
                kernel.stores.iter().for_each(|store| self.store(store, vector));
                emit!(self, "}}");
            }
        }
    }

    fn name(&self, reg: Reg, at: At) -> String {
        match self.kernel.values[reg].uniformity {
            Uniformity::Element => format!("v{reg}_{}_{}", at.vector, if self.differs[reg] { at.lane } else { 0 }),
            Uniformity::Scalar | Uniformity::Row => format!("v{reg}"),
        }
    }

    fn define(&mut self, reg: Reg, vector: usize) {
        let (value, first) = (&self.kernel.values[reg], At { vector, lane: 0 });
        // Four words that serve all the lanes.
        let words = match &value.instr {
            Instr::Load { argument, address } => self.vector_address(*argument, address, vector).map(|address| {
                self.accesses[*argument] = Access::LoadFours;
                format!("load_four{argument}({address})")
            }),
            Instr::Random { key, position } => self
                .aligned(position, 0)
                .map(|position| format!("random_block(v{key}, u32({}))", self.index(&position.div(4), first))),
            _ => None,
        };
        if let Some(words) = &words {
            emit!(self, "let words{reg}_{vector} = {words};");
        }
        self.checks |= matches!(value.instr, Instr::Check { .. });
        for at in self.lanes(vector).take(if self.differs[reg] { usize::MAX } else { 1 }) {
            let expression = match words {
                Some(_) => from_bits(&format!("words{reg}_{vector}[{}]", at.lane), value.dtype),
                None => self.expression(reg, at),
            };
            emit!(self, "let {}: {} = {expression};", self.name(reg, at), register(value.dtype));
        }
    }

    fn expression(&self, reg: Reg, at: At) -> String {
        let value = &self.kernel.values[reg];
        let index = |index: &Index| self.index(&index.in_lanes(self.schedule.lanes), at);
        match &value.instr {
            Instr::Constant(bits) if self.kernel.is_dynamic() => {
                let word =
                    |half: usize| self.number(((bits >> (32 * half)) as i32).into(), || Use::Constant(reg, half));
                let words = format!("vec2u(u32({}) ^ parameters.zero, u32({}))", word(0), word(1));
                expression::from_words(&words, value.dtype)
            }
            Instr::Constant(bits) => expression::constant(*bits, value.dtype),
            Instr::Load { argument, address } => match self.allocations[self.item.arguments[*argument].buffer] {
                Allocation::Scalar(_) => {
                    expression::from_words(&format!("slots[parameters.start{argument}]"), value.dtype)
                }
                _ => from_bits(&format!("load{argument}({})", index(address)), value.dtype),
            },
            Instr::Position(position) => expression::cast(&index(position), DType::I32, value.dtype),
            Instr::Random { key, position } => {
                format!("random_block(v{key}, u32({0}) / 4u)[u32({0}) % 4u]", index(position))
            }
            Instr::Inside { index: position, size } => format!(
                "u32({}) < u32({})",
                index(position),
                self.number(*size, || Use::Bound(position.clone(), *size))
            ),
            Instr::Check { index, size, ticket } => {
                let inside = if value.uniformity == Uniformity::Element {
                    format!(" && inside{}", at.vector)
                } else {
                    String::new()
                };
                let size = self.number(*size, || Use::Checked(reg));
                format!("check_index({}, u32({size}), live{inside}, v{ticket})", self.name(*index, at))
            }
            Instr::Map(op, operands) => {
                let names: Vec<String> = operands.iter().map(|&operand| self.name(operand, at)).collect();
                expression::map(*op, &names, self.kernel.values[operands[operands.len() - 1]].dtype, value.dtype)
            }
            Instr::Reduce(..) => unreachable!("a sweep accumulates each reduction"),
        }
    }

    fn store(&mut self, store: &Store, vector: usize) {
        let (&Store { argument, value, .. }, dtype) = (store, self.kernel.values[store.value].dtype);
        match (store.effect, self.vector_address(argument, &store.address, vector)) {
            (Effect::Row, _) => {}
            (Effect::SplitReduce(fold), _) => {
                for at in self.lanes(vector) {
                    emit!(self, "{}", folded(&partial(store, at), fold, &self.name(value, at), dtype));
                }
            }
            (Effect::Element, Some(address)) => {
                self.accesses[argument] = Access::StoreFours;
                let lanes: Vec<String> = self.lanes(vector).map(|at| self.stored_bits(store, at)).collect();
                emit!(self, "store_four{argument}({address}, vec4u({}));", lanes.join(", "));
            }
            (Effect::Element, None) => {
                self.lanes(vector).for_each(|at| emit!(self, "{}", self.scalar_store(store, at)))
            }
            (Effect::Scatter { mask, add }, _) => {
                let float_atomics = self.dialect.float_atomics;
                self.accesses[argument] = if add { Access::Add { float_atomics } } else { Access::Scatter };
                for at in self.lanes(vector) {
                    emit!(self, "if {} {{ {} }}", self.name(mask, at), self.scalar_store(store, at));
                }
            }
        }
    }

    fn stored_bits(&self, store: &Store, at: At) -> String {
        to_bits(&self.name(store.value, at), self.kernel.arguments[store.argument])
    }

    fn scalar_store(&self, store: &Store, at: At) -> String {
        let address = self.index(&store.address.in_lanes(self.schedule.lanes), at);
        format!("store{}({address}, {});", store.argument, self.stored_bits(store, at))
    }

    /// The address of the first lane, if all four can move in one access.
    fn vector_address(&self, argument: usize, address: &Index, vector: usize) -> Option<String> {
        let size = self.kernel.arguments[argument].size();
        let first = self.aligned(address, (self.item.arguments[argument].offset / size) as i64)?;
        (size <= 4).then(|| self.index(&first, At { vector, lane: 0 }))
    }

    /// The index at the first lane, if the lanes count up from there and it is a multiple of four after `start`.
    fn aligned(&self, index: &Index, start: i64) -> Option<Index> {
        let (first, step) = index.in_lanes(self.schedule.lanes).along_lanes(|reg| self.differs[reg])?;
        let is_aligned = first.terms.iter().map(|term| term.1).chain([start + first.constant]).all(|n| n % 4 == 0);
        (step == 1 && is_aligned).then_some(first)
    }

    fn index(&self, index: &Index, at: At) -> String {
        let number = |term, number| self.number(number, || Use::Term(index.clone(), term));
        let terms = index.terms.iter().enumerate().map(|(term, (atom, coefficient))| {
            let bound = atom.operand().map(|(of, n)| self.number(n, || Use::Bound(of.clone(), n))).unwrap_or_default();
            let atom = match atom {
                Atom::Var(Var::Row, _) => "row".to_owned(),
                Atom::Var(Var::Vector | Var::Column, _) => format!("vector{}", at.vector),
                Atom::Var(Var::Lane, _) => format!("{}i", at.lane),
                Atom::Value(reg, ..) => {
                    expression::cast(&self.name(*reg, at), self.kernel.values[*reg].dtype, DType::I32)
                }
                Atom::Div(operand, _) => format!("i32(u32{} / u32({bound}))", self.index(operand, at)),
                Atom::Mod(operand, _) => format!("i32(u32{} % u32({bound}))", self.index(operand, at)),
                Atom::Guard(operand, _) => format!("guard_index({}, u32({bound}))", self.index(operand, at)),
            };
            if *coefficient == 1 { atom } else { format!("{atom} * {}", number(term, *coefficient)) }
        });
        let constant =
            (index.constant != 0 || index.terms.is_empty()).then(|| number(index.terms.len(), index.constant));
        format!("({})", terms.chain(constant).collect::<Vec<_>>().join(" + "))
    }
}

fn partial(store: &Store, at: At) -> String {
    format!("partial{}_{}_{}", store.argument, at.vector, at.lane)
}

fn identity(fold: Combiner, dtype: DType) -> String {
    expression::constant(fold.identity(dtype).to_bits(dtype), dtype)
}

/// The statement that folds one more value into a total.
fn folded(total: &str, fold: Combiner, next: &str, dtype: DType) -> String {
    format!("{total} = {};", expression::map(fold.map_op(), &[total.to_owned(), next.to_owned()], dtype, dtype))
}
