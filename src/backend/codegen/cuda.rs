//! Prints a kernel as CUDA C.
//!
//! Sizes that the body does not need, and all addresses, are parameters. So one cubin serves many tensors, and a launch
//! serves several: each block finds its member in a table.

use super::{
    expression::{self, register},
    schedule::Schedule,
};
use crate::{
    DType,
    graph::{Fold, MapOp},
    plan::{Atom, Class, Domain, Effect, Index, Instr, Kernel, Member, Pass, Place, Reg, Store, Var},
};
use std::fmt::Write;

/// A kernel named `fused`, whose one parameter is an array of words.
pub(crate) struct Generated {
    pub source: String,
    pub threads: u32,
    pub blocks: [u32; 2],
    pub words: Vec<Word>,
}

#[derive(Clone, Copy)]
pub(crate) enum Word {
    Number(usize),
    Address(Place),
    /// The address of the device's table of faults.
    Faults,
}

/// A tile that walks down rows asks for them this many rounds early, as it has only one round of loads in flight.
const PREFETCHED_ROUNDS: usize = 2;
/// A kernel this small has operands that fit the L2 cache.
const PREFETCHED_ELEMENTS: usize = 1 << 23;

macro_rules! emit {
    ($printer:expr, $($text:tt)+) => {{
        let line = format!($($text)+);
        $printer.line(&line);
    }};
}

struct Printer<'a> {
    kernel: &'a Kernel,
    members: &'a [Member],
    schedule: Schedule,
    /// By register: whether it may differ among a vector's lanes.
    differs: Vec<bool>,
    text: String,
    depth: usize,
}

pub(crate) fn generate(kernel: &Kernel, members: &[Member]) -> Generated {
    let schedule = Schedule::new(kernel, members);
    let mut printer = Printer { kernel, members, schedule, differs: Vec::new(), text: String::new(), depth: 0 };
    printer.set_lanes(schedule.lanes);
    let (words, blocks) = printer.parameters();
    printer.wait_for_earlier_kernels();
    kernel.scalars().for_each(|reg| printer.define(reg));
    match kernel.domain {
        Domain::Flat => printer.flat(),
        Domain::Grid { columns, chunks } => printer.grid(columns, chunks.is_some()),
    }
    printer.line("}");
    Generated {
        source: printer.text,
        threads: schedule.threads() as u32,
        blocks: blocks.map(|count| count as u32),
        words,
    }
}

impl Printer<'_> {
    fn line(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        let _ = writeln!(self.text, "{:1$}{line}", "", 2 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    fn set_lanes(&mut self, lanes: usize) {
        self.schedule.lanes = lanes;
        self.differs.clear();
        for value in &self.kernel.values {
            let by_index = value.instr.index().is_some_and(|index| index.in_lanes(lanes).uses(Var::Lane));
            let by_operand = value.instr.operands().into_iter().any(|operand| self.differs[operand]);
            self.differs.push(value.class == Class::Element && (by_index || by_operand));
        }
    }

    /// Opens the kernel and names its arguments. The words are the fault table, a count, the arguments that all members
    /// share, and for each member the end of its blocks, its extent and its other arguments.
    fn parameters(&mut self) -> (Vec<Word>, [usize; 2]) {
        let (kernel, members, Schedule { lanes, width, height, wide, .. }) = (self.kernel, self.members, self.schedule);
        let shared = Member::shared(members);
        let addresses = |member: &Member, wanted: bool| -> Vec<Word> {
            member
                .arguments
                .iter()
                .zip(&shared)
                .filter(|pair| *pair.1 == wanted)
                .map(|pair| Word::Address(*pair.0))
                .collect()
        };
        let (count, per_block) = match kernel.domain {
            Domain::Flat => (members.len(), lanes * width),
            Domain::Grid { chunks: None, .. } => (members.len(), height),
            Domain::Grid { chunks: Some(chunks), .. } => (members[0].extent.div_ceil(chunks), 1),
        };
        let mut words = [vec![Word::Faults, Word::Number(count)], addresses(&members[0], true)].concat();
        let (table, mut blocks) = (words.len(), [0, 1]);
        for member in members {
            blocks[0] += member.extent.div_ceil(per_block);
            words.extend(
                [Word::Number(blocks[0]), Word::Number(member.extent)].into_iter().chain(addresses(member, false)),
            );
        }
        let stride = (words.len() - table) / members.len();
        if let Domain::Grid { columns, chunks: Some(chunks) } = kernel.domain {
            blocks = [if kernel.reduces_rows() { 1 } else { columns.div_ceil(lanes * width) }, chunks];
        }
        if members.len() > 1 {
            words.resize(words.len().next_power_of_two().clamp(128, 512), Word::Number(0));
        }

        let (unsigned, signed) = if wide { ("u64", "i64") } else { ("u32", "i32") };
        let threads = self.schedule.threads();
        let resident = if self.schedule.loops { format!(", {}", 1024 / threads) } else { String::new() };
        emit!(self, "typedef {signed} I;\ntypedef {unsigned} U;");
        emit!(self, "extern \"C\" __global__ void __launch_bounds__({threads}{resident})");
        emit!(self, "fused(const __grid_constant__ Parameters<{}> p) {{", words.len());
        emit!(self, "I block = blockIdx.x;");
        emit!(self, "int member = 0;");
        if members.len() > 1 {
            emit!(self, "for (int last = (int)p.words[1] - 1; member < last;) {{");
            emit!(self, "const int middle = (member + last) / 2;");
            emit!(
                self,
                "if (block < (I)p.words[{table} + middle * {stride}]) last = middle; else member = middle + 1;"
            );
            emit!(self, "}}");
            emit!(self, "if (member > 0) block -= (I)p.words[{table} + (member - 1) * {stride}];");
        }
        emit!(self, "const I extent = (I)p.words[{} + member * {stride}];", table + 1);
        let (mut next_shared, mut next_own) = (2.., table + 2..);
        for (argument, (dtype, &is_shared)) in kernel.arguments.iter().zip(&shared).enumerate() {
            let word = match is_shared {
                true => next_shared.next().unwrap_or(0).to_string(),
                false => format!("{} + member * {stride}", next_own.next().unwrap_or(0)),
            };
            emit!(self, "{dtype}* const a{argument} = global<{dtype}>(p.words[{word}]);");
        }
        emit!(self, "bool live = true;");
        (words, blocks)
    }

    /// A short kernel spends its time waiting for memory, so it asks for its rows while the one before it ends.
    fn wait_for_earlier_kernels(&mut self) {
        let Schedule { lanes, width, height, loops, across, .. } = self.schedule;
        emit!(self, "let_next_kernel_launch();");
        if let Domain::Grid { columns, chunks: None } = self.kernel.domain
            && !(loops || across)
            && self.members.iter().map(|member| member.extent * columns).sum::<usize>() <= PREFETCHED_ELEMENTS
        {
            let row = format!("block * {height} + threadIdx.x / {width}");
            self.prefetch(&row, "extent", &format!("(I)threadIdx.x % {width}"), Some(columns / lanes));
        }
        emit!(self, "wait_for_earlier_kernels();");
    }

    fn flat(&mut self) {
        let (lanes, pass) = (self.schedule.lanes, &self.kernel.passes(true)[0]);
        emit!(self, "const I first = block * {} + threadIdx.x;", self.schedule.width);
        emit!(self, "if (first < extent / {lanes}) {{");
        self.declare(&pass.elements);
        self.sweep(pass, true, "first", None);
        if self.members.iter().any(|member| member.extent % lanes != 0) {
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

    fn grid(&mut self, columns: usize, has_partials: bool) {
        let (kernel, Schedule { lanes, unroll, width, height, loops, across, .. }) = (self.kernel, self.schedule);
        let (vectors, is_tiled) = (columns / lanes, !kernel.reduces_rows());
        let limit = (vectors % (width * unroll) != 0).then_some(vectors);
        let partials = || {
            kernel
                .stores
                .iter()
                .filter_map(|store| if let Effect::Partial(fold) = store.effect { Some((store, fold)) } else { None })
        };
        match across {
            true => emit!(self, "const I x = threadIdx.x / {height}, y = threadIdx.x % {height};"),
            false => emit!(self, "const I x = threadIdx.x % {width}, y = threadIdx.x / {width};"),
        }
        emit!(self, "const I first = {};", if is_tiled { format!("block * {width} + x") } else { "x".to_owned() });
        if has_partials {
            for (store, fold) in partials() {
                let dtype = kernel.values[store.value].dtype;
                emit!(self, "{} s{}[{unroll}][{lanes}];", register(dtype), store.argument);
                self.each_lane(&format!(
                    "for (int u = 0; u < {unroll}; ++u) s{}[u][l] = {};",
                    store.argument,
                    identity(fold, dtype)
                ));
            }
            emit!(self, "const I start = (I)blockIdx.y * (I)p.words[1], end = lesser(extent, start + (I)p.words[1]);");
            emit!(self, "for (I top = start; top < end; top += {height}) {{");
            if is_tiled {
                self.prefetch(&format!("top + y + {}", PREFETCHED_ROUNDS * height), "end", "first", limit);
            }
        } else {
            emit!(self, "const I top = block * {height}, end = extent;");
        }
        // Threads past the last row redo it without storing, so that all reach the barriers.
        emit!(self, "live = top + y < end;");
        emit!(self, "const I row = live ? top + y : end - 1;");

        let passes = kernel.passes(!loops);
        for (phase, pass) in passes.iter().enumerate() {
            let stores = phase + 1 == passes.len() && kernel.stores.iter().any(|store| store.effect != Effect::Row);
            pass.before.iter().for_each(|&reg| self.define(reg));
            for (reg, fold, _) in self.reductions(pass) {
                let dtype = kernel.values[reg].dtype;
                emit!(self, "{} v{reg} = {};", register(dtype), identity(fold, dtype));
            }
            if !loops {
                self.declare(&pass.elements);
                self.sweep(pass, stores, "first", limit);
            } else if stores || !pass.reductions.is_empty() {
                emit!(self, "for (I next = first; next < {vectors}; next += {}) {{", width * unroll);
                self.declare(&pass.elements);
                self.sweep(pass, stores, "next", limit);
                emit!(self, "}}");
                self.sweep_remainder(pass, stores, columns);
            }
            for (reg, fold, _) in self.reductions(pass) {
                let (function, folder) =
                    (if across { "fold_across" } else { "fold_row" }, folder(fold, kernel.values[reg].dtype));
                emit!(self, "v{reg} = {function}<{width}, {height}>(v{reg}, {folder});");
            }
        }
        for Store { argument, address, value, .. } in kernel.stores.iter().filter(|store| store.effect == Effect::Row) {
            emit!(self, "if (live && x == 0) put(a{argument}[{}], v{value});", self.index(address, "0"));
        }
        if !has_partials {
            return;
        }
        if !is_tiled && width > 32 {
            emit!(self, "__syncthreads();");
        }
        emit!(self, "}}");
        for (&Store { argument, value, .. }, fold) in partials() {
            self.open_vectors("first", None);
            let folder = folder(fold, kernel.values[value].dtype);
            self.each_lane(&format!(
                "s{argument}[u][l] = fold_column<{width}, {height}>(s{argument}[u][l], {folder});"
            ));
            emit!(self, "if (y == 0 && vector < {vectors}) {{");
            self.each_lane(&format!(
                "put(a{argument}[(I)blockIdx.y * {columns} + vector * {lanes} + l], s{argument}[u][l]);"
            ));
            emit!(self, "}}");
            emit!(self, "}}");
        }
    }

    /// The columns after the last whole vector, one to a thread.
    fn sweep_remainder(&mut self, pass: &Pass, stores: bool, columns: usize) {
        let whole = self.schedule;
        let remainder = columns % whole.lanes;
        if remainder > 0 {
            emit!(self, "if (x < {remainder}) {{");
            self.set_lanes(1);
            self.schedule.unroll = 1;
            self.declare(&pass.elements);
            self.sweep(pass, stores, &format!("{} + x", columns - remainder), None);
            self.set_lanes(whole.lanes);
            self.schedule = whole;
            emit!(self, "}}");
        }
    }

    fn prefetch(&mut self, row: &str, end: &str, first: &str, limit: Option<usize>) {
        emit!(self, "if (const I row = {row}; row < {end}) {{");
        self.open_vectors(first, limit);
        for value in self.kernel.values.iter().filter(|value| value.class == Class::Element) {
            if let Instr::Load { argument, address } = &value.instr
                && address.uses(Var::Row)
                && address.regs().is_empty()
                && let Some(first) = self.vector_address(*argument, address)
            {
                emit!(self, "prefetch(a{argument} + {first});");
            }
        }
        emit!(self, "}}");
        emit!(self, "}}");
    }

    fn reductions(&self, pass: &Pass) -> Vec<(Reg, Fold, Reg)> {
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
        emit!(self, "const I vector = {first} + u * {};", self.schedule.width);
        if let Some(limit) = limit {
            emit!(self, "if (vector >= {limit}) continue;");
        }
    }

    fn each_lane(&mut self, statement: &str) {
        emit!(self, "#pragma unroll");
        emit!(self, "for (int l = 0; l < {}; ++l) {statement}", self.schedule.lanes);
    }

    /// One pass over a thread's vectors. All its independent loads come first, so that they are in flight together.
    fn sweep(&mut self, pass: &Pass, stores: bool, first: &str, limit: Option<usize>) {
        let (kernel, values) = (self.kernel, &self.kernel.values);
        let (loads, others): (Vec<Reg>, Vec<Reg>) = pass.elements.iter().partition(|&&reg| {
            let instr = &values[reg].instr;
            matches!(instr, Instr::Load { .. })
                && instr.operands().iter().all(|&reg| values[reg].class < Class::Element)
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

    fn accumulate(&mut self, total: &str, fold: Fold, source: Reg) {
        let dtype = self.kernel.values[source].dtype;
        let next = expression::map(fold.combiner(), &[total.to_owned(), self.name(source, "l")], dtype, dtype);
        self.each_lane(&format!("{total} = {next};"));
    }

    fn name(&self, reg: Reg, lane: &str) -> String {
        if self.kernel.values[reg].class == Class::Element { format!("v{reg}[u][{lane}]") } else { format!("v{reg}") }
    }

    fn define(&mut self, reg: Reg) {
        let (value, lanes) = (&self.kernel.values[reg], self.schedule.lanes);
        let at = |index: &Index| self.index(&index.in_lanes(lanes), "l");
        let expression = match &value.instr {
            Instr::Constant(bits) => expression::constant(*bits, value.dtype),
            Instr::Load { argument, address } => match self.vector_address(*argument, address) {
                Some(first) => return emit!(self, "load_vector(v{reg}[u], a{argument} + {first});"),
                None => format!("widen(a{argument}[{}])", at(address)),
            },
            Instr::Position(index) => at(index),
            Instr::Random { key, position } => {
                let position = position.in_lanes(lanes);
                format!(
                    "random_word(v{key}, (U){}, {})",
                    self.index(&position.div(4), "l"),
                    self.index(&position.rem(4), "l")
                )
            }
            Instr::Inside { index, size } => format!("(U){} < {size}", at(index)),
            Instr::Check { index, size, ticket } => {
                format!("check_index({}, {size}, live, p.words[0], v{ticket})", self.name(*index, "l"))
            }
            Instr::Map(op, operands) => {
                let names: Vec<String> = operands.iter().map(|&operand| self.name(operand, "l")).collect();
                let source = self.kernel.values[operands[operands.len() - 1]].dtype;
                let shortcut = if *op == MapOp::Eq { self.is_at_position(operands) } else { None };
                shortcut.unwrap_or_else(|| expression::map(*op, &names, source, value.dtype))
            }
            Instr::Reduce(..) => unreachable!("a sweep accumulates each reduction"),
        };
        match value.class {
            Class::Element => self.each_lane(&format!("v{reg}[u][l] = {expression};")),
            Class::Scalar | Class::Row => emit!(self, "const {} v{reg} = {expression};", register(value.dtype)),
        }
    }

    /// A position equals a value of the row: one 32-bit comparison for each lane, in place of three instructions.
    fn is_at_position(&self, operands: &[Reg]) -> Option<String> {
        let (position, other) = (&self.kernel.values[operands[0]], &self.kernel.values[operands[1]]);
        let Instr::Position(index) = &position.instr else { return None };
        let (first, step) = index.in_lanes(self.schedule.lanes).along_lanes(|reg| self.differs[reg])?;
        let applies = !self.schedule.wide && position.class == Class::Element && other.class < Class::Element;
        (applies && position.dtype == DType::I64 && index.range().0 >= 0).then(|| {
            let (wanted, first) = (operands[1], self.index(&first, "0"));
            format!("((u64)v{wanted} >> 31 ? ~0u : (u32)v{wanted}) - (u32){first} == (u32)(l * {step})")
        })
    }

    fn store(&mut self, &Store { argument, ref address, value, effect }: &Store) {
        let (lanes, element) = (self.schedule.lanes, self.name(value, "l"));
        let target = format!("a{argument}[{}]", self.index(&address.in_lanes(lanes), "l"));
        match (effect, self.vector_address(argument, address)) {
            (Effect::Row, _) => {}
            (Effect::Partial(fold), _) => self.accumulate(&format!("s{argument}[u][l]"), fold, value),
            (Effect::Element, Some(first)) => {
                emit!(self, "{} o{argument}[{lanes}];", register(self.kernel.values[value].dtype));
                self.each_lane(&format!("o{argument}[l] = {element};"));
                emit!(self, "store_vector(a{argument} + {first}, o{argument});");
            }
            (Effect::Element, None) => self.each_lane(&format!("put({target}, {element});")),
            (Effect::Scatter { mask, add }, _) => {
                let write = if add {
                    format!("add_atomically(&{target}, {element})")
                } else {
                    format!("put({target}, {element})")
                };
                self.each_lane(&format!("if ({}) {write};", self.name(mask, "l")));
            }
        }
    }

    /// The address of the first lane, if the lanes are next to each other and aligned for every member.
    fn vector_address(&self, argument: usize, address: &Index) -> Option<String> {
        let (lanes, size) = (self.schedule.lanes, self.kernel.arguments[argument].size());
        let (first, step) = address.in_lanes(lanes).along_lanes(|reg| self.differs[reg])?;
        let starts =
            self.members.iter().map(|member| (member.arguments[argument].offset / size) as i64 + first.constant);
        let aligned = first.terms.iter().map(|term| term.1).chain(starts).all(|number| number % lanes as i64 == 0);
        (step == 1 && aligned && lanes * size <= 16).then(|| self.index(&first, "0"))
    }

    fn index(&self, index: &Index, lane: &str) -> String {
        let terms = index.terms.iter().map(|(atom, coefficient)| {
            let atom = match atom {
                Atom::Var(Var::Row, _) => "row".to_owned(),
                Atom::Var(Var::Vector | Var::Column, _) => "vector".to_owned(),
                Atom::Var(Var::Lane, _) => format!("(I){lane}"),
                Atom::Value(reg, ..) => format!("(I){}", self.name(*reg, lane)),
                Atom::Div(operand, divisor) => format!("(I)((U){} / {divisor})", self.index(operand, lane)),
                Atom::Mod(operand, size) => format!("(I)((U){} % {size})", self.index(operand, lane)),
                Atom::Guard(operand, size) => format!("guard<I>({}, {size})", self.index(operand, lane)),
            };
            if *coefficient == 1 { atom } else { format!("{atom} * {coefficient}") }
        });
        let constant = (index.constant != 0 || index.terms.is_empty()).then(|| index.constant.to_string());
        format!("({})", terms.chain(constant).collect::<Vec<_>>().join(" + "))
    }
}

fn identity(fold: Fold, dtype: DType) -> String {
    expression::constant(fold.identity(dtype).to_bits(dtype), dtype)
}

/// The fold as a lambda.
fn folder(fold: Fold, dtype: DType) -> String {
    let body = expression::map(fold.combiner(), &["a".to_owned(), "b".to_owned()], dtype, dtype);
    format!("[]({0} a, {0} b) {{ return {body}; }}", register(dtype))
}
