//! The body of a kernel over rows and columns.

use super::{Printer, Schedule, folder, identity, register};
use crate::ir::{
    index::{Reg, Var},
    kernel::{Domain, Effect, Instr, Phase, Store, Uniformity},
};

/// A block that walks down rows asks for them this many rounds early, as it has only one round of loads in flight.
const PREFETCHED_ROUNDS: usize = 2;
/// What each thread must have in flight to keep the memory busy.
const BYTES_IN_FLIGHT: usize = 64;
/// A kernel this small has operands that fit the L2 cache.
const PREFETCHED_ELEMENTS: usize = 1 << 23;

/// A load that several passes along a long row repeat, and that the first keeps in shared memory for the others.
pub(super) struct Kept {
    pub reg: Reg,
    pub offset: usize,
    pub is_filled: bool,
}

impl Printer<'_> {
    /// Chooses the loads to keep, and gives their bytes. The rows of all the running blocks would overflow L2.
    pub(super) fn keep_rows(&mut self, columns: usize, room: usize) -> usize {
        let (passes, mut used) = (self.kernel.phases(false), 0);
        for (reg, value) in self.kernel.values.iter().enumerate() {
            let Instr::Load { argument, address } = &value.instr else { continue };
            let bytes = (columns * self.kernel.arguments[*argument].size()).next_multiple_of(16);
            let repeats = passes.iter().filter(|pass| pass.elements.contains(&reg)).count() > 1;
            let is_vector =
                value.uniformity == Uniformity::Element && self.vector_address(*argument, address).is_some();
            if repeats && is_vector && address.uses(Var::Row) && used + bytes <= room {
                self.kept.push(Kept { reg, offset: used, is_filled: false });
                used += bytes;
            }
        }
        used
    }

    /// A short kernel spends its time waiting for memory, so it asks for its rows while the one before it ends.
    pub(super) fn wait_for_earlier_kernels(&mut self) {
        let Schedule { lanes, width, height, loops, across, .. } = self.schedule;
        emit!(self, "let_next_kernel_launch();");
        if let Domain::Rows { columns, chunks: None } = self.kernel.domain
            && !(loops || across)
            && self.items.iter().map(|item| item.extent * columns).sum::<usize>() <= PREFETCHED_ELEMENTS
        {
            let row = format!("block * {height} + threadIdx.x / {width}");
            self.prefetch(&row, &format!("(I)threadIdx.x % {width}"), Some(columns / lanes));
        }
        emit!(self, "wait_for_earlier_kernels();");
    }

    /// How many rows a thread loads at once as it walks down a tile. No load can pass a store, which may overwrite it.
    pub(super) fn rows_in_flight(&self) -> usize {
        let kernel = self.kernel;
        if kernel.reduces_rows() || kernel.stores.iter().any(|store| !matches!(store.effect, Effect::SplitReduce(_))) {
            return 1;
        }
        let loads = kernel.values.iter().filter_map(|value| match &value.instr {
            Instr::Load { argument, address } if address.uses(Var::Row) => Some(kernel.arguments[*argument].size()),
            _ => None,
        });
        let bytes = loads.sum::<usize>() * self.schedule.lanes;
        (BYTES_IN_FLIGHT / bytes.max(1)).clamp(1, 4)
    }

    /// Takes the values that are the same in every row out of the pass, and computes them now.
    fn hoist_columns(&mut self, pass: &mut Phase, limit: Option<usize>) {
        let mut by_row: Vec<bool> = Vec::new();
        for value in &self.kernel.values {
            let by_index = value.instr.index().is_some_and(|index| index.uses(Var::Row));
            by_row.push(by_index || value.instr.operands().into_iter().any(|operand| by_row[operand]));
        }
        let elements = pass.elements.extract_if(.., |reg| !by_row[*reg]).collect();
        let hoisted = Phase { elements, ..Phase::default() };
        self.declare(&hoisted.elements);
        self.sweep(&hoisted, false, "first", limit);
    }

    pub(super) fn grid(&mut self, columns: usize, has_partials: bool) {
        let (kernel, Schedule { lanes, unroll, width, height, loops, across, .. }) = (self.kernel, self.schedule);
        let (vectors, is_tiled) = (columns / lanes, !kernel.reduces_rows());
        let mut limit = (kernel.is_dynamic() || vectors % (width * unroll) != 0).then_some(vectors);
        let (all_vectors, all_columns) = (self.columns(vectors), self.columns(columns));
        let mut passes = kernel.phases(!loops);
        let partials = || {
            kernel.stores.iter().filter_map(|store| {
                if let Effect::SplitReduce(fold) = store.effect { Some((store, fold)) } else { None }
            })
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
            // The blocks take turns at the rows, and so go through memory together.
            emit!(self, "const I start = (I)blockIdx.y * {height}, round = (I)gridDim.y * {height};");
        }
        let is_reversed = self.locality.reversed && has_partials;
        let row_at = |turn: &str| if is_reversed { format!("extent - 1 - ({turn})") } else { turn.to_owned() };
        if has_partials && is_tiled {
            if self.rows_in_flight() > 1 {
                self.hoist_columns(&mut passes[0], limit);
            }
            limit = None;
            emit!(self, "#pragma unroll {}", self.rows_in_flight());
            emit!(self, "for (I turn = first < {all_vectors} ? start + y : extent; turn < extent; turn += round) {{");
            emit!(self, "const I row = {};", row_at("turn"));
            if self.rows_in_flight() == 1 {
                self.prefetch(&row_at(&format!("turn + {PREFETCHED_ROUNDS} * round")), "first", None);
            }
        } else {
            match has_partials {
                true => emit!(self, "for (I top = start; top < extent; top += round) {{"),
                false => emit!(self, "const I top = block * {height};"),
            }
            // Threads past the last row redo it without storing, so that all reach the barriers.
            emit!(self, "live = top + y < extent;");
            emit!(self, "const I row = {};", row_at("live ? top + y : extent - 1"));
            if has_partials && !loops {
                self.prefetch(&row_at(&format!("top + y + {PREFETCHED_ROUNDS} * round")), "first", limit);
            }
        }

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
                emit!(self, "for (I next = first; next < {all_vectors}; next += {}) {{", width * unroll);
                self.declare(&pass.elements);
                self.sweep(pass, stores, "next", limit);
                emit!(self, "}}");
                self.sweep_remainder(pass, stores, columns);
                self.kept.iter_mut().for_each(|kept| kept.is_filled |= pass.elements.contains(&kept.reg));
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
        let widest = partials().map(|(store, _)| register(kernel.values[store.value].dtype).size()).max().unwrap_or(0);
        for (&Store { argument, value, .. }, fold) in partials() {
            self.open_vectors("(first - x)", None);
            emit!(
                self,
                "store_columns<{width}, {height}, {}>(a{argument} + (I)blockIdx.y * {all_columns} + vector * {lanes}, \
                 lesser<I>({all_columns} - vector * {lanes}, {}), s{argument}[u], {});",
                width * height * lanes * widest,
                width * lanes,
                folder(fold, kernel.values[value].dtype)
            );
            emit!(self, "}}");
        }
    }

    /// The columns after the last whole vector, one to a thread.
    fn sweep_remainder(&mut self, pass: &Phase, stores: bool, columns: usize) {
        let whole = self.schedule;
        let remainder = columns % whole.lanes;
        if remainder > 0 {
            emit!(self, "if (x < {remainder}) {{");
            let kept = std::mem::take(&mut self.kept);
            self.set_lanes(1);
            self.schedule.unroll = 1;
            self.declare(&pass.elements);
            self.sweep(pass, stores, &format!("{} + x", columns - remainder), None);
            self.set_lanes(whole.lanes);
            (self.schedule, self.kept) = (whole, kept);
            emit!(self, "}}");
        }
    }

    fn prefetch(&mut self, row: &str, first: &str, limit: Option<usize>) {
        emit!(self, "if (const I row = {row}; (U)row < (U)extent) {{");
        self.open_vectors(first, limit);
        for value in self.kernel.values.iter().filter(|value| value.uniformity == Uniformity::Element) {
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
}
