//! Prints a kernel as CUDA C.
//!
//! Sizes that the body does not need, and all addresses, are parameters. So one cubin serves many tensors, and a launch
//! serves several: each block finds its item in a table.

use super::{
    expression::{self, register},
    numbers::{Numbers, Use},
    schedule::Schedule,
};
use crate::{
    DType,
    compiler::schedule::Locality,
    ir::op::{Combiner, MapOp},
    ir::{
        index::{Atom, Index, Reg, Var},
        kernel::{Domain, Effect, Instr, Kernel, Phase, Store, Uniformity},
        plan::{Item, Slice},
    },
};
use grid::Kept;
use std::fmt::Write;
use tables::{ADDED_COLUMNS, ADDING_THREADS, Tiling};

/// What a kernel's text may depend on, of the GPU that it is for.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub multiprocessors: usize,
    /// The most shared memory that one block can ask for, apart from its folds'.
    pub shared_bytes: usize,
}

/// A kernel named `fused`, whose one parameter is an array of words.
pub(crate) struct Generated {
    pub source: String,
    pub threads: u32,
    pub blocks: [u32; 2],
    pub shared_bytes: u32,
    pub words: Vec<Word>,
}

#[derive(Clone, Copy)]
pub(crate) enum Word {
    Number(usize),
    Address(Slice),
    /// The address of the device's table of faults.
    Faults,
}

macro_rules! emit {
    ($printer:expr, $($text:tt)+) => {{
        let line = format!($($text)+);
        $printer.line(&line);
    }};
}

// After the macro, which they use.
mod grid;
mod tables;

struct Printer<'a> {
    kernel: &'a Kernel,
    items: &'a [Item],
    schedule: Schedule,
    tiling: Option<Tiling>,
    locality: Locality,
    kept: Vec<Kept>,
    /// By register: whether it may differ among a vector's lanes.
    differs: Vec<bool>,
    numbers: Numbers,
    text: String,
    depth: usize,
}

pub(crate) fn generate(kernel: &Kernel, items: &[Item], mut locality: Locality, target: Target) -> Generated {
    let (mut schedule, tiling) = (Schedule::new(kernel, items), Tiling::choose(kernel, items, target));
    if let Some(Tiling::Add { lanes, table, .. }) = tiling {
        let (unroll, width) = (ADDED_COLUMNS, table.tile / ADDED_COLUMNS);
        schedule = Schedule { lanes, unroll, width, height: ADDING_THREADS / width, ..schedule };
    }
    // Tiles have an order of their own. They read their operands many times, as the passes along a long row do.
    locality.reversed &= tiling.is_none();
    locality.streamed.retain(|_| tiling.is_none() && !schedule.loops);
    let (kept, differs, text) = (Vec::new(), Vec::new(), String::new());
    let numbers = Numbers::new(kernel);
    let mut printer = Printer { kernel, items, schedule, tiling, locality, kept, differs, numbers, text, depth: 1 };
    printer.set_lanes(schedule.lanes);
    let shared_bytes = match (kernel.domain, tiling) {
        (_, Some(Tiling::Add { table, .. })) => 4 * table.rows * table.tile,
        (Domain::Rows { columns, .. }, _) if schedule.loops => printer.keep_rows(columns, target.shared_bytes / 2),
        _ => 0,
    };
    let (mut words, blocks) = printer.parameters();
    printer.wait_for_earlier_kernels();
    kernel.scalars().for_each(|reg| printer.define(reg));
    match (kernel.domain, tiling) {
        (_, Some(Tiling::Gather(table))) => printer.gather_by_tiles(table),
        (_, Some(Tiling::Add { table, chunks, .. })) => printer.add_by_tiles(table, chunks),
        (Domain::Flat, None) => printer.flat(),
        (Domain::Rows { columns, chunks }, None) => printer.grid(columns, chunks.is_some()),
    }
    printer.line("}");
    words.extend(printer.numbers.list().into_iter().map(|number| Word::Number(number as usize)));
    Generated {
        source: printer.heading(words.len()) + &printer.text,
        threads: schedule.threads() as u32,
        blocks: blocks.map(|count| count as u32),
        shared_bytes: shared_bytes as u32,
        words,
    }
}

impl Printer<'_> {
    fn line(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        let _ = writeln!(self.text, "{:1$}{line}", "", 2 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    /// The index in terms of a thread's vector and lane.
    fn split(&self, index: &Index) -> Index {
        let lanes = self.schedule.lanes;
        let Some(Tiling::Add { table, .. }) = self.tiling else { return index.in_lanes(lanes) };
        index.with_column(&|extent| {
            let row =
                Index::var(Var::Row, extent / (table.columns * lanes)) * lanes as i64 + Index::var(Var::Lane, lanes);
            row * table.columns as i64 + Index::var(Var::Vector, table.columns)
        })
    }

    fn set_lanes(&mut self, lanes: usize) {
        self.schedule.lanes = lanes;
        self.differs.clear();
        for value in &self.kernel.values {
            let by_index = value.instr.index().is_some_and(|index| self.split(index).uses(Var::Lane));
            let by_operand = value.instr.operands().into_iter().any(|operand| self.differs[operand]);
            self.differs.push(value.uniformity == Uniformity::Element && (by_index || by_operand));
        }
    }

    /// Names the kernel's arguments. The words are the fault table, the number of items, the arguments that they all
    /// share, and for each item the end of its blocks, its extent and its other arguments. A general kernel's numbers follow.
    fn parameters(&mut self) -> (Vec<Word>, [usize; 2]) {
        let (kernel, items, Schedule { lanes, width, height, .. }) = (self.kernel, self.items, self.schedule);
        let shared = Item::shared(items);
        let addresses = |item: &Item, wanted: bool| -> Vec<Word> {
            item.arguments
                .iter()
                .zip(&shared)
                .filter(|pair| *pair.1 == wanted)
                .map(|pair| Word::Address(*pair.0))
                .collect()
        };
        let per_block = if kernel.domain == Domain::Flat { lanes * width } else { height };
        let mut words = [vec![Word::Faults, Word::Number(items.len())], addresses(&items[0], true)].concat();
        let (table, mut blocks) = (words.len(), [0, 1]);
        for item in items {
            blocks[0] += match self.tiling {
                Some(Tiling::Gather(table)) => (item.extent / table.tiles()).div_ceil(per_block) * table.tiles(),
                Some(Tiling::Add { table, chunks, .. }) => table.tiles() * chunks,
                None => item.extent.div_ceil(per_block),
            };
            words
                .extend([Word::Number(blocks[0]), Word::Number(item.extent)].into_iter().chain(addresses(item, false)));
        }
        let stride = (words.len() - table) / items.len();
        if let Domain::Rows { columns, chunks: Some(chunks) } = kernel.domain {
            blocks = [if kernel.reduces_rows() { 1 } else { columns.div_ceil(lanes * width) }, chunks];
        }
        if items.len() > 1 {
            words.resize(words.len().next_power_of_two().clamp(128, 512), Word::Number(0));
        }

        if kernel.is_dynamic() {
            emit!(self, "constexpr int numbers = {};", words.len());
        }
        let has_partials = matches!(kernel.domain, Domain::Rows { chunks: Some(_), .. });
        match self.locality.reversed && !has_partials {
            true => emit!(self, "I block = gridDim.x - 1 - blockIdx.x;"),
            false => emit!(self, "I block = blockIdx.x;"),
        }
        emit!(self, "int item = 0;");
        if items.len() > 1 {
            emit!(self, "for (int last = (int)p.words[1] - 1; item < last;) {{");
            emit!(self, "const int middle = (item + last) / 2;");
            emit!(self, "if (block < (I)p.words[{table} + middle * {stride}]) last = middle; else item = middle + 1;");
            emit!(self, "}}");
            emit!(self, "if (item > 0) block -= (I)p.words[{table} + (item - 1) * {stride}];");
        }
        emit!(self, "const I extent = (I)p.words[{} + item * {stride}];", table + 1);
        let (mut next_shared, mut next_own) = (2.., table + 2..);
        for (argument, (dtype, &is_shared)) in kernel.arguments.iter().zip(&shared).enumerate() {
            let word = match is_shared {
                true => next_shared.next().unwrap_or(0).to_string(),
                false => format!("{} + item * {stride}", next_own.next().unwrap_or(0)),
            };
            emit!(self, "{dtype}* const a{argument} = global<{dtype}>(p.words[{word}]);");
        }
        emit!(self, "bool live = true;");
        // One for each op that indexes, or a thread would report only the last of those that it finds bad.
        let tickets = self.kernel.values.iter().filter_map(|value| match value.instr {
            Instr::Check { ticket, .. } => Some(ticket),
            _ => None,
        });
        for ticket in tickets.collect::<std::collections::BTreeSet<_>>() {
            emit!(self, "Checker checker{ticket}{{p.words[0]}};");
        }
        (words, blocks)
    }

    fn heading(&self, words: usize) -> String {
        let (unsigned, signed) = if self.schedule.wide { ("u64", "i64") } else { ("u32", "i32") };
        let threads = self.schedule.threads();
        let resident = self.resident_threads().map_or(String::new(), |resident| format!(", {}", resident / threads));
        format!(
            "typedef {signed} I;\ntypedef {unsigned} U;\nextern \"C\" __global__ void __launch_bounds__({threads}{resident})\n\
             fused(const __grid_constant__ Parameters<{words}> p) {{\n"
        )
    }

    /// A size or a stride, as a C type.
    fn number(&self, c_type: &str, number: i64, what: impl FnOnce() -> Use) -> String {
        self.numbers.place(number, what).map_or(number.to_string(), |at| format!("({c_type})p.words[numbers + {at}]"))
    }

    /// A row's columns or vectors, which are the same in a general kernel.
    fn columns(&self, count: usize) -> String {
        self.number("I", count as i64, || Use::Columns)
    }

    /// How many threads a multiprocessor must hold, where the compiler would spend their registers on one.
    fn resident_threads(&self) -> Option<usize> {
        match self.tiling {
            Some(Tiling::Gather(_)) => Some(512),
            Some(Tiling::Add { .. }) => None,
            None => (self.schedule.loops || self.rows_in_flight() > 1).then_some(1024),
        }
    }

    fn flat(&mut self) {
        let (lanes, pass) = (self.schedule.lanes, &self.kernel.phases(true)[0]);
        emit!(self, "const I first = block * {} + threadIdx.x;", self.schedule.width);
        emit!(self, "if (first < extent / {lanes}) {{");
        self.declare(&pass.elements);
        self.sweep(pass, true, "first", None);
        if self.items.iter().any(|item| item.extent % lanes != 0) {
            emit!(self, "}} else if (first == extent / {lanes}) {{");
            emit!(self, "#pragma unroll 1");
            emit!(self, "for (I column = first * {lanes}; column < extent; ++column) {{");
            self.set_lanes(1);
            self.declare(&pass.elements);
            self.sweep(pass, true, "column", None);
            emit!(self, "}}");
        }
        emit!(self, "}}");
    }

    fn reductions(&self, pass: &Phase) -> Vec<(Reg, Combiner, Reg)> {
        let parts = |&reg: &Reg| match self.kernel.values[reg].instr {
            Instr::Reduce(fold, source) => Some((reg, fold, source)),
            _ => None,
        };
        pass.reductions.iter().filter_map(parts).collect()
    }

    fn declare(&mut self, regs: &[Reg]) {
        for &reg in regs {
            emit!(
                self,
                "{} v{reg}[{}][{}];",
                register(self.kernel.values[reg].dtype),
                self.schedule.unroll,
                self.schedule.lanes
            );
        }
    }

    fn open_vectors(&mut self, first: &str, limit: Option<usize>) {
        emit!(self, "#pragma unroll");
        emit!(self, "for (int u = 0; u < {}; ++u) {{", self.schedule.unroll);
        let width = self.schedule.width;
        match self.tiling {
            // The rows of a warp start at different columns, and so on different banks.
            Some(Tiling::Add { table, .. }) => {
                emit!(self, "const I vector = {first} + (threadIdx.x + u * {width}) % {};", table.tile)
            }
            _ => emit!(self, "const I vector = {first} + u * {width};"),
        }
        if let Some(limit) = limit {
            emit!(self, "if (vector >= {}) continue;", self.columns(limit));
        }
    }

    fn each_lane(&mut self, statement: &str) {
        emit!(self, "#pragma unroll");
        emit!(self, "for (int l = 0; l < {}; ++l) {statement}", self.schedule.lanes);
    }

    /// One pass over a thread's vectors. All its independent loads come first, so that they are in flight together.
    fn sweep(&mut self, pass: &Phase, stores: bool, first: &str, limit: Option<usize>) {
        let (kernel, values) = (self.kernel, &self.kernel.values);
        let (loads, others): (Vec<Reg>, Vec<Reg>) = pass.elements.iter().partition(|&&reg| {
            let instr = &values[reg].instr;
            matches!(instr, Instr::Load { .. })
                && instr.operands().iter().all(|&reg| values[reg].uniformity < Uniformity::Element)
        });
        if !loads.is_empty() {
            self.open_vectors(first, limit);
            loads.into_iter().for_each(|reg| self.define(reg));
            emit!(self, "}}");
        }
        self.open_vectors(first, limit);
        others.into_iter().for_each(|reg| self.define(reg));
        for (reg, fold, source) in self.reductions(pass) {
            self.accumulate(&format!("v{reg}"), fold, source);
        }
        if stores {
            emit!(self, "if (live) {{");
            kernel.stores.iter().for_each(|store| self.store(store));
            emit!(self, "}}");
        }
        emit!(self, "}}");
    }

    fn accumulate(&mut self, total: &str, fold: Combiner, source: Reg) {
        let dtype = self.kernel.values[source].dtype;
        let next = expression::map(fold.map_op(), &[total.to_owned(), self.name(source, "l")], dtype, dtype);
        self.each_lane(&format!("{total} = {next};"));
    }

    fn name(&self, reg: Reg, lane: &str) -> String {
        if self.kernel.values[reg].uniformity == Uniformity::Element {
            format!("v{reg}[u][{lane}]")
        } else {
            format!("v{reg}")
        }
    }

    fn define(&mut self, reg: Reg) {
        let value = &self.kernel.values[reg];
        let at = |index: &Index| self.index(&self.split(index), "l");
        let expression = match &value.instr {
            Instr::Constant(bits) => match self.numbers.place(*bits as i64, || Use::Constant(reg, 0)) {
                Some(at) => expression::from_word(&format!("p.words[numbers + {at}]"), value.dtype),
                None => expression::constant(*bits, value.dtype),
            },
            Instr::Load { argument, address } => match self.vector_address(*argument, address) {
                Some(first) => return self.load_vector(reg, *argument, &first),
                None => format!("widen(a{argument}[{}])", at(address)),
            },
            Instr::Position(index) => at(index),
            Instr::Random { key, position } if self.kernel.is_dynamic() => {
                format!("random_word(v{key}, (U){0} / 4, (U){0} % 4)", at(position))
            }
            Instr::Random { key, position } => {
                let position = self.split(position);
                format!(
                    "random_word(v{key}, (U){}, {})",
                    self.index(&position.div(4), "l"),
                    self.index(&position.rem(4), "l")
                )
            }
            Instr::Inside { index, size } => {
                format!("(U){} < {}", at(index), self.number("U", *size, || Use::Bound(index.clone(), *size)))
            }
            Instr::Check { index, size, ticket } => {
                let size = self.number("i64", *size, || Use::Checked(reg));
                format!("checker{ticket}.check({}, {size}, live, v{ticket})", self.name(*index, "l"))
            }
            Instr::Map(op, operands) => {
                let names: Vec<String> = operands.iter().map(|&operand| self.name(operand, "l")).collect();
                let source = self.kernel.values[operands[operands.len() - 1]].dtype;
                let shortcut = if *op == MapOp::Eq { self.is_at_position(operands) } else { None };
                let target = if self.needs_no_rounding(*op, operands, value.dtype) { DType::F32 } else { value.dtype };
                shortcut.unwrap_or_else(|| expression::map(*op, &names, source, target))
            }
            Instr::Reduce(..) => unreachable!("a sweep accumulates each reduction"),
        };
        match value.uniformity {
            Uniformity::Element => self.each_lane(&format!("v{reg}[u][l] = {expression};")),
            Uniformity::Scalar | Uniformity::Row => {
                emit!(self, "const {} v{reg} = {expression};", register(value.dtype))
            }
        }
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

    fn caching(&self, argument: usize) -> &'static str {
        if self.locality.streamed.contains(&argument) { "STREAMED" } else { "KEPT" }
    }

    fn load_vector(&mut self, reg: Reg, argument: usize, first: &str) {
        let Some(&Kept { offset, is_filled, .. }) = self.kept.iter().find(|kept| kept.reg == reg) else {
            return emit!(self, "load_vector<{}>(v{reg}[u], a{argument} + {first});", self.caching(argument));
        };
        let copy = format!("shared<{}>({offset}) + vector * {}", self.kernel.arguments[argument], self.schedule.lanes);
        match is_filled {
            true => emit!(self, "load_vector<KEPT>(v{reg}[u], {copy});"),
            false => emit!(self, "load_and_keep(v{reg}[u], a{argument} + {first}, {copy});"),
        }
    }

    /// A position equals a value of the row: one 32-bit comparison for each lane, in place of three instructions.
    fn is_at_position(&self, operands: &[Reg]) -> Option<String> {
        let (position, other) = (&self.kernel.values[operands[0]], &self.kernel.values[operands[1]]);
        let Instr::Position(index) = &position.instr else { return None };
        let (first, step) = self.split(index).along_lanes(|reg| self.differs[reg])?;
        let applies =
            !self.schedule.wide && position.uniformity == Uniformity::Element && other.uniformity < Uniformity::Element;
        (applies && position.dtype == DType::I64 && index.range().0 >= 0).then(|| {
            let (wanted, first) = (operands[1], self.index(&first, "0"));
            format!("((u64)v{wanted} >> 31 ? ~0u : (u32)v{wanted}) - (u32){first} == (u32)(l * {step})")
        })
    }

    fn store(&mut self, &Store { argument, ref address, value, effect }: &Store) {
        let (lanes, element) = (self.schedule.lanes, self.name(value, "l"));
        let target = format!("a{argument}[{}]", self.index(&self.split(address), "l"));
        match (effect, self.vector_address(argument, address)) {
            (Effect::Row, _) => {}
            (Effect::SplitReduce(fold), _) => self.accumulate(&format!("s{argument}[u][l]"), fold, value),
            (Effect::Element, Some(first)) => {
                emit!(self, "{} o{argument}[{lanes}];", register(self.kernel.values[value].dtype));
                self.each_lane(&format!("o{argument}[l] = {element};"));
                emit!(self, "store_vector<{}>(a{argument} + {first}, o{argument});", self.caching(argument));
            }
            (Effect::Element, None) => self.each_lane(&format!("put({target}, {element});")),
            (Effect::Scatter { mask, add }, _) => {
                if let Some(Tiling::Add { table, .. }) = self.tiling {
                    let (sum, mask) = (
                        format!("sums + (I){} * {} + (vector - left)", self.name(table.row, "l"), table.tile),
                        self.name(mask, "l"),
                    );
                    // Adding a zero costs less than a branch around it.
                    return self.each_lane(&format!("add_atomically({sum}, {mask} ? {element} : 0.0f);"));
                }
                let write = if add {
                    format!("add_atomically(&{target}, {element})")
                } else {
                    format!("put({target}, {element})")
                };
                self.each_lane(&format!("if ({}) {write};", self.name(mask, "l")));
            }
        }
    }

    /// The address of the first lane, if the lanes are next to each other and aligned for every item.
    fn vector_address(&self, argument: usize, address: &Index) -> Option<String> {
        let (lanes, size) = (self.schedule.lanes, self.kernel.arguments[argument].size());
        let (first, step) = self.split(address).along_lanes(|reg| self.differs[reg])?;
        let starts = self.items.iter().map(|item| (item.arguments[argument].offset / size) as i64 + first.constant);
        let aligned = first.terms.iter().map(|term| term.1).chain(starts).all(|number| number % lanes as i64 == 0);
        (step == 1 && aligned && (lanes * size <= 16 || !self.kernel.writes(argument))).then(|| self.index(&first, "0"))
    }

    fn index(&self, index: &Index, lane: &str) -> String {
        let number = |term, number| self.number("I", number, || Use::Term(index.clone(), term));
        let terms = index.terms.iter().enumerate().map(|(term, (atom, coefficient))| {
            let bound = |c_type| {
                atom.operand().map(|(of, n)| self.number(c_type, n, || Use::Bound(of.clone(), n))).unwrap_or_default()
            };
            let atom = match atom {
                Atom::Var(Var::Row, _) => "row".to_owned(),
                Atom::Var(Var::Vector | Var::Column, _) => "vector".to_owned(),
                Atom::Var(Var::Lane, _) => format!("(I){lane}"),
                Atom::Value(reg, ..) => format!("(I){}", self.name(*reg, lane)),
                Atom::Div(operand, _) => format!("(I)((U){} / {})", self.index(operand, lane), bound("U")),
                Atom::Mod(operand, _) => format!("(I)((U){} % {})", self.index(operand, lane), bound("U")),
                Atom::Guard(operand, _) => format!("guard<I>({}, {})", self.index(operand, lane), bound("I")),
            };
            if *coefficient == 1 { atom } else { format!("{atom} * {}", number(term, *coefficient)) }
        });
        let constant =
            (index.constant != 0 || index.terms.is_empty()).then(|| number(index.terms.len(), index.constant));
        format!("({})", terms.chain(constant).collect::<Vec<_>>().join(" + "))
    }
}

fn identity(fold: Combiner, dtype: DType) -> String {
    expression::constant(fold.identity(dtype).to_bits(dtype), dtype)
}

/// The fold as a lambda.
fn folder(fold: Combiner, dtype: DType) -> String {
    let body = expression::map(fold.map_op(), &["a".to_owned(), "b".to_owned()], dtype, dtype);
    format!("[]({0} a, {0} b) {{ return {body}; }}", register(dtype))
}
