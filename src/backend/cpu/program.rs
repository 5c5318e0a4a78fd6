//! Compiles a kernel to instructions on tiles, with buffers that are reused so that they stay in the cache.

use super::{
    element::{self, Transfer},
    loops::{self, Folds, Map},
    walk::Walk,
};
use crate::{
    DType,
    graph::{Fold, MapOp},
    layout::gcd,
    plan::{Capabilities, Class, Domain, Effect, Index, Instr, Kernel, Reg},
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::ops::Range;

/// Lanes in a tile. A dozen `f32` buffers of this size fit the L1 cache.
const TILE: usize = 1024;

/// An array of lanes, named by the instruction that fills it.
pub(super) type Array = usize;

pub(super) struct Program {
    pub domain: Domain,
    pub instructions: Vec<Instruction>,
    /// Once for each task.
    pub prologue: Range<usize>,
    pub sweeps: Vec<Sweep>,
    pub epilogue: Range<usize>,
    pub buffers: usize,
    /// The most columns and the most lanes that a tile has.
    pub tile_width: usize,
    pub tile_lanes: usize,
    pub reduces_rows: bool,
    pub scatters: bool,
}

pub(super) struct Sweep {
    /// Once for each band of rows.
    pub before: Range<usize>,
    /// Once for each tile of the band.
    pub tiles: Range<usize>,
}

pub(super) struct Instruction {
    pub action: Action,
    /// Whether it has one lane, one for each row, or one for each element.
    pub class: Class,
    pub lane_size: usize,
    pub operands: SmallVec<[Array; 3]>,
    /// The register that each operand holds, for those that an index reads.
    pub indices: SmallVec<[(Reg, Array); 1]>,
    pub buffer: usize,
}

pub(super) enum Action {
    /// Fills every lane of its class; for `Element`, the whole buffer.
    Fill(u64),
    /// Fills the whole buffer from a scalar.
    Splat,
    /// Repeats each row's lane along the row.
    Spread,
    /// With `in_place`, lanes that are contiguous in memory are read where they are.
    Load {
        memory: Memory,
        in_place: bool,
    },
    Position(Walk),
    Random(Walk),
    Inside(Walk, i64),
    Check(i64),
    Map(Map),
    /// `(source, accumulator)`
    FoldRows(Folds),
    FoldColumns(Folds),
    /// `(value, mask?)`
    Store(Memory),
    StorePartial(Memory),
}

pub(super) struct Memory {
    pub argument: usize,
    pub size: usize,
    pub walk: Walk,
    pub transfer: Transfer,
}

struct Compiler<'a> {
    kernel: &'a Kernel,
    columns: usize,
    instructions: Vec<Instruction>,
    arrays: Vec<Array>,
    /// By register: the period along a row within which it is the same, or zero.
    steady: Vec<usize>,
    widened: FxHashMap<Reg, Array>,
}

impl Program {
    pub fn new(kernel: &Kernel, extent: usize) -> Program {
        let columns = match kernel.domain {
            Domain::Flat => extent,
            Domain::Grid { columns, .. } => columns,
        };
        let reduces_rows = kernel.reduces_rows();
        let resident = reduces_rows && columns <= Capabilities::CPU.resident_row;
        let (arrays, steady) = (vec![0; kernel.values.len()], vec![0; kernel.values.len()]);
        let mut compiler =
            Compiler { kernel, columns, instructions: Vec::new(), arrays, steady, widened: <_>::default() };

        kernel.scalars().for_each(|reg| compiler.define(reg));
        compiler.splat_scalars();
        let partials: Vec<Array> = (kernel.stores.iter())
            .map(|store| match store.effect {
                Effect::Partial(fold) => compiler.accumulator(fold, store.value, Class::Element),
                _ => 0,
            })
            .collect();
        let prologue = 0..compiler.instructions.len();

        let (passes, mut sweeps) = (kernel.passes(resident), Vec::new());
        let mut folded: Vec<Reg> = Vec::new();
        for (phase, pass) in passes.iter().enumerate() {
            let (start, is_last) = (compiler.instructions.len(), phase + 1 == passes.len());
            folded.drain(..).for_each(|reg| compiler.narrow(reg));
            pass.before.iter().for_each(|&reg| compiler.define(reg));
            let reductions = pass.reductions.iter().filter_map(|&reg| match kernel.values[reg].instr {
                Instr::Reduce(fold, source) => Some((reg, fold, source)),
                _ => None,
            });
            for (reg, fold, _) in reductions.clone() {
                compiler.arrays[reg] = compiler.accumulator(fold, reg, Class::Row);
                folded.push(reg);
            }
            let middle = compiler.instructions.len();
            if !resident {
                compiler.widened.retain(|&reg, _| kernel.values[reg].class == Class::Scalar);
            }
            pass.elements.iter().for_each(|&reg| compiler.define(reg));
            for (reg, fold, source) in reductions {
                compiler.fold(
                    Action::FoldRows(loops::folds(fold, kernel.values[reg].dtype)),
                    source,
                    compiler.arrays[reg],
                );
            }
            if is_last {
                compiler.store_elements(&partials);
            }
            sweeps.push(Sweep { before: start..middle, tiles: middle..compiler.instructions.len() });
        }
        // After the last sweep, as a row's output may overwrite an input that the sweep reads.
        let start = compiler.instructions.len();
        compiler.store_rows();
        let middle = compiler.instructions.len();
        sweeps.push(Sweep { before: start..middle, tiles: middle..middle });
        compiler.store_partials(&partials);

        let mut instructions = compiler.instructions;
        let buffers = assign_buffers(&mut instructions, prologue.end);
        let tile_width = if resident { columns } else { columns.min(TILE) };
        let tile_lanes = if kernel.domain == Domain::Flat { tile_width } else { tile_width.max(TILE) };
        let scatters = kernel.stores.iter().any(|store| matches!(store.effect, Effect::Scatter { .. }));
        let (domain, epilogue) = (kernel.domain, middle..instructions.len());
        Program {
            domain,
            instructions,
            prologue,
            sweeps,
            epilogue,
            buffers,
            tile_width,
            tile_lanes,
            reduces_rows,
            scatters,
        }
    }
}

impl Compiler<'_> {
    fn push(&mut self, action: Action, class: Class, dtype: DType, operands: &[Array], index: Option<&Index>) -> Array {
        let indices = index.into_iter().flat_map(Index::regs).map(|reg| (reg, self.arrays[reg])).collect();
        let (lane_size, operands) = (element::lane_size(dtype), operands.into());
        self.instructions.push(Instruction { action, class, lane_size, operands, indices, buffer: 0 });
        self.instructions.len() - 1
    }

    /// Scalars that wider values read are repeated once, ahead of all tiles.
    fn splat_scalars(&mut self) {
        let values = &self.kernel.values;
        let wider = values.iter().filter(|value| value.class > Class::Scalar).flat_map(|value| value.instr.operands());
        for reg in wider.chain(self.kernel.stores.iter().flat_map(|store| store.operands())) {
            if values[reg].class == Class::Scalar && !self.widened.contains_key(&reg) {
                let splat = self.push(Action::Splat, Class::Element, values[reg].dtype, &[self.arrays[reg]], None);
                self.widened.insert(reg, splat);
            }
        }
    }

    /// The register's array, with a lane for each member of `class`.
    fn operand(&mut self, reg: Reg, class: Class) -> Array {
        let value = &self.kernel.values[reg];
        if value.class == class {
            return self.arrays[reg];
        }
        if !self.widened.contains_key(&reg) {
            let spread = self.push(Action::Spread, class, value.dtype, &[self.arrays[reg]], None);
            self.widened.insert(reg, spread);
        }
        self.widened[&reg]
    }

    fn walk(&self, index: &Index, limit: usize) -> Walk {
        Walk::new(index, self.columns, |reg| self.steady[reg], limit)
    }

    fn memory(&self, argument: usize, walk: Walk, transfer: impl Fn(DType) -> Transfer) -> Memory {
        let dtype = self.kernel.arguments[argument];
        Memory { argument, size: dtype.size(), walk, transfer: transfer(dtype) }
    }

    fn define(&mut self, reg: Reg) {
        let kernel = self.kernel;
        let (value, class) = (&kernel.values[reg], kernel.values[reg].class);
        let walk = value.instr.index().map(|index| self.walk(index, 0));
        let periods = value.instr.operands().into_iter().map(|operand| self.steady[operand]);
        let period = periods.chain(walk.as_ref().map(Walk::steady)).fold(0, |a, b| gcd(a, b as i64));
        self.steady[reg] = if class == Class::Element { period as usize } else { 0 };

        let mut operands: SmallVec<[Array; 3]> = SmallVec::new();
        let action = match (&value.instr, walk) {
            (&Instr::Constant(bits), _) => Action::Fill(bits),
            (&Instr::Load { argument, .. }, Some(walk)) => {
                // A value that is stored as it is must not be read from memory that an earlier store has changed.
                let in_place = class > Class::Scalar
                    && value.dtype.size() == element::lane_size(value.dtype)
                    && kernel.stores.iter().all(|store| store.value != reg);
                Action::Load { memory: self.memory(argument, walk, element::loader), in_place }
            }
            (Instr::Position(_), Some(walk)) => Action::Position(walk),
            (&Instr::Random { key, .. }, Some(walk)) => {
                operands.push(self.arrays[key]);
                Action::Random(walk)
            }
            (&Instr::Inside { size, .. }, Some(walk)) => Action::Inside(walk, size),
            (&Instr::Check { index, size, ticket }, _) => {
                operands.extend([self.arrays[index], self.arrays[ticket]]);
                Action::Check(size)
            }
            (Instr::Map(op, regs), _) => {
                operands.extend(regs.iter().map(|&operand| self.operand(operand, class)));
                Action::Map(loops::map(*op, kernel.values[regs[regs.len() - 1]].dtype, value.dtype))
            }
            _ => unreachable!("a sweep accumulates each reduction"),
        };
        self.arrays[reg] = self.push(action, class, value.dtype, &operands, value.instr.index());
        if matches!(value.instr, Instr::Map(op, _) if op != MapOp::Select || value.dtype.is_half()) {
            self.narrow(reg);
        }
    }

    fn narrow(&mut self, reg: Reg) {
        let value = &self.kernel.values[reg];
        if let Some(narrowing) = loops::narrowing(value.dtype) {
            self.arrays[reg] = self.push(Action::Map(narrowing), value.class, value.dtype, &[self.arrays[reg]], None);
        }
    }

    fn accumulator(&mut self, fold: Fold, like: Reg, class: Class) -> Array {
        let dtype = self.kernel.values[like].dtype;
        self.push(Action::Fill(fold.identity(dtype).to_bits(dtype)), class, dtype, &[], None)
    }

    fn fold(&mut self, action: Action, source: Reg, accumulator: Array) {
        let operands = [self.operand(source, Class::Element), accumulator];
        self.push(action, Class::Element, self.kernel.values[source].dtype, &operands, None);
    }

    fn store_elements(&mut self, partials: &[Array]) {
        let kernel = self.kernel;
        for (store, &accumulator) in kernel.stores.iter().zip(partials) {
            if let Effect::Partial(fold) = store.effect {
                let folds = loops::folds(fold, kernel.values[store.value].dtype);
                self.fold(Action::FoldColumns(folds), store.value, accumulator);
            }
        }
        for store in &kernel.stores {
            let (mask, add) = match store.effect {
                Effect::Element => (None, false),
                Effect::Scatter { mask, add } => (Some(mask), add),
                Effect::Row | Effect::Partial(_) => continue,
            };
            let walk = self.walk(&store.address, mask.map_or(0, |mask| self.steady[mask]));
            let memory = self.memory(store.argument, walk, |dtype| element::storer(dtype, add));
            let regs = [store.value].into_iter().chain(mask);
            let operands: Vec<Array> = regs.map(|reg| self.operand(reg, Class::Element)).collect();
            let dtype = kernel.values[store.value].dtype;
            self.push(Action::Store(memory), Class::Element, dtype, &operands, Some(&store.address));
        }
    }

    fn store_rows(&mut self) {
        for store in self.kernel.stores.iter().filter(|store| store.effect == Effect::Row) {
            let memory =
                self.memory(store.argument, self.walk(&store.address, 0), |dtype| element::storer(dtype, false));
            let (operand, dtype) = (self.operand(store.value, Class::Row), self.kernel.values[store.value].dtype);
            self.push(Action::Store(memory), Class::Row, dtype, &[operand], None);
        }
    }

    fn store_partials(&mut self, partials: &[Array]) {
        for (store, &accumulator) in self.kernel.stores.iter().zip(partials) {
            if let Effect::Partial(_) = store.effect {
                let walk = Walk::Linear { constant: 0, per_row: self.columns as i64, per_column: 1 };
                let memory = self.memory(store.argument, walk, |dtype| element::storer(dtype, false));
                let dtype = self.kernel.values[store.value].dtype;
                self.push(Action::StorePartial(memory), Class::Element, dtype, &[accumulator], None);
            }
        }
    }
}

/// An element's array gives its buffer back after its last use. The others last, as every tile may read them.
fn assign_buffers(instructions: &mut [Instruction], prologue: usize) -> usize {
    let reads = |instruction: &Instruction| -> Vec<Array> {
        instruction.operands.iter().copied().chain(instruction.indices.iter().map(|index| index.1)).collect()
    };
    let mut last_use: Vec<usize> = (0..instructions.len()).collect();
    for (at, instruction) in instructions.iter().enumerate() {
        reads(instruction).into_iter().for_each(|array| last_use[array] = at);
    }
    let (mut free, mut buffers) = (Vec::new(), 0);
    for at in 0..instructions.len() {
        let is_brief = |array: Array, all: &[Instruction]| array >= prologue && all[array].class == Class::Element;
        let reused = if is_brief(at, instructions) { free.pop() } else { None };
        instructions[at].buffer = reused.unwrap_or(buffers);
        buffers += usize::from(reused.is_none());
        for array in reads(&instructions[at]).into_iter().chain([at]) {
            if is_brief(array, instructions) && last_use[array] == at {
                last_use[array] = usize::MAX;
                free.push(instructions[array].buffer);
            }
        }
    }
    buffers
}
