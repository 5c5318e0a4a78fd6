//! Turns a kernel's values into instructions, each at the lowest level and in the rarest section that it allows.

use super::{
    super::element::{self, Transfer},
    folds,
    geometry::{Geometry, Level},
    instruction::{Action, Array, Instruction, Memory, Section},
    loops,
    walk::{Linear, Walk},
};
use crate::{
    dtype::DType,
    ir::op::Merge,
    ir::{
        index::{Index, Reg},
        kernel::{Definition, Effect, Instr, Kernel, Store},
        op::{Combiner, MapOp},
    },
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// A choice among fewer lanes than this is made lane by lane.
const CHOSEN_LANES: usize = 16;

pub(super) struct Compiler<'a> {
    kernel: &'a Kernel,
    pub geometry: &'a Geometry,
    pub instructions: Vec<Instruction>,
    sweep: usize,
    pub known: FxHashMap<Key, Array>,
    /// By register. Its lanes may reach a store as they are, so an earlier store must not be able to change them.
    stored: Vec<bool>,
    /// By register: its one user can compute it in passing.
    is_passed: Vec<bool>,
    /// Those that are left to it, with their operands.
    deferred: FxHashMap<Reg, (MapOp, [Array; 2])>,
    collides_across_columns: bool,
}

/// What an array holds.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Key {
    Value(Reg),
    Spread(Array, Level),
    Index(Index),
}

/// The instructions in order, and whether two columns may scatter to one address.
pub(super) fn instructions(kernel: &Kernel, geometry: &Geometry) -> (Vec<Instruction>, bool) {
    let mut stored = vec![false; kernel.values.len()];
    kernel.stores.iter().for_each(|store| stored[store.value] = kernel.stores.len() > 1);
    for (reg, value) in kernel.values.iter().enumerate().rev() {
        if let Instr::Map(MapOp::Select, choices) = &value.instr {
            choices.iter().for_each(|&choice| stored[choice] |= stored[reg]);
        }
    }
    let ((instructions, known, deferred), is_passed) = (Default::default(), passed_values(kernel));
    let mut compiler = Compiler {
        kernel,
        geometry,
        instructions,
        sweep: 0,
        known,
        stored,
        is_passed,
        deferred,
        collides_across_columns: false,
    };
    compiler.passes();
    (compiler.instructions, compiler.collides_across_columns)
}

fn arithmetic(value: &Definition) -> Option<MapOp> {
    match value.instr {
        Instr::Map(op @ (MapOp::Add | MapOp::Sub | MapOp::Mul), _) if value.dtype == DType::F32 => Some(op),
        _ => None,
    }
}

/// Such loops wait for the cache and not for their arithmetic, so one can do two ops, or sum products, at no cost.
fn passed_values(kernel: &Kernel) -> Vec<bool> {
    let mut is_passed: Vec<bool> = kernel.values.iter().map(|value| arithmetic(value).is_some()).collect();
    let mut is_used = vec![false; is_passed.len()];
    let mut note = |reg: Reg, by_arithmetic: bool, by_sum: bool| {
        let suits = by_arithmetic || (by_sum && arithmetic(&kernel.values[reg]) == Some(MapOp::Mul));
        is_passed[reg] &= suits & !std::mem::replace(&mut is_used[reg], true);
    };
    for value in &kernel.values {
        let is_sum = matches!(value.instr, Instr::Reduce(Combiner::Sum, _));
        value.instr.operands().into_iter().for_each(|reg| note(reg, arithmetic(value).is_some(), is_sum));
    }
    kernel.stores.iter().for_each(|store| note(store.value, false, store.effect == Effect::SplitReduce(Combiner::Sum)));
    is_passed
}

impl Compiler<'_> {
    fn passes(&mut self) {
        let kernel = self.kernel;
        kernel.scalars().for_each(|reg| self.define(reg));
        let mut folded: Vec<Reg> = Vec::new();
        for (sweep, pass) in kernel.phases(self.geometry.resident).iter().enumerate() {
            self.sweep = sweep;
            if !self.geometry.resident {
                self.known.retain(|_, array| !matches!(self.instructions[*array].section, Section::Tiles(_)));
            }
            for reg in folded.drain(..) {
                let narrowed = self.narrowed(self.value(reg), kernel.values[reg].dtype);
                self.known.insert(Key::Value(reg), narrowed);
            }
            pass.before.iter().chain(&pass.elements).for_each(|&reg| self.define(reg));
            for &reg in &pass.reductions {
                let Instr::Reduce(combiner, source) = kernel.values[reg].instr else { continue };
                let dtype = kernel.values[reg].dtype;
                let accumulator = self.accumulator(combiner, dtype, Level::Row, Section::Band(sweep));
                self.fold([Action::FoldRows(folds::of(combiner, dtype)), Action::FoldProducts], source, accumulator);
                self.known.insert(Key::Value(reg), accumulator);
                folded.push(reg);
            }
        }
        // Partials come first, as they may read memory that a store overwrites. So may the sweep, hence rows come last.
        for store in &kernel.stores {
            if let Effect::SplitReduce(combiner) = store.effect {
                self.partial(combiner, store);
            }
        }
        let of_elements = |store: &&Store| matches!(store.effect, Effect::Element | Effect::Scatter { .. });
        kernel.stores.iter().filter(of_elements).for_each(|store| self.store(store, Level::Element));
        self.sweep += 1;
        kernel
            .stores
            .iter()
            .filter(|store| store.effect == Effect::Row)
            .for_each(|store| self.store(store, Level::Row));
    }

    pub fn value(&self, reg: Reg) -> Array {
        self.known[&Key::Value(reg)]
    }

    pub fn level(&self, array: Array) -> Level {
        self.instructions[array].level
    }

    /// `moves` says that the action's own walk differs from tile to tile.
    pub fn push(&mut self, action: Action, level: Level, lane_size: usize, operands: &[Array], moves: bool) -> Array {
        let varies = moves || operands.iter().any(|&array| self.instructions[array].section != Section::Prologue);
        let section = match level {
            _ if !varies => Section::Prologue,
            Level::Scalar | Level::Row => Section::Band(self.sweep),
            Level::Run | Level::Element => Section::Tiles(self.sweep),
        };
        let reads = [0, 1, 2].map(|at| match operands.get(at).or(operands.last()) {
            Some(&array) if self.level(array) == Level::Row => (array, self.instructions[array].lane_size),
            other => (other.copied().unwrap_or(0), 0),
        });
        let operands = operands.into();
        self.instructions.push(Instruction { action, level, section, lane_size, operands, reads, buffer: 0 });
        self.instructions.len() - 1
    }

    fn effect(&mut self, action: Action, level: Level, dtype: DType, operands: &[Array]) -> Array {
        self.push(action, level, element::lane_size(dtype), operands, true)
    }

    /// The array with a lane for each item of `level`.
    pub fn spread(&mut self, array: Array, level: Level) -> Array {
        let Instruction { level: own, lane_size, .. } = self.instructions[array];
        if own == level {
            return array;
        }
        if let Some(&known) = self.known.get(&Key::Spread(array, level)) {
            return known;
        }
        let spread = self.push(Action::Spread(own), level, lane_size, &[array], false);
        self.known.insert(Key::Spread(array, level), spread);
        spread
    }

    /// An action on arrays that are first brought to one level.
    pub fn combine(&mut self, action: Action, dtype: DType, arrays: &[Array]) -> Array {
        let level = arrays.iter().map(|&array| self.level(array)).max().unwrap_or(Level::Scalar);
        let operands: SmallVec<[Array; 3]> = arrays.iter().map(|&array| self.spread(array, level)).collect();
        self.push(action, level, element::lane_size(dtype), &operands, false)
    }

    fn memory(&self, argument: usize, walk: Walk, transfer: impl Fn(DType) -> Transfer) -> Memory {
        let dtype = self.kernel.arguments[argument];
        Memory { argument, walk, transfer: transfer(dtype) }
    }

    fn define(&mut self, reg: Reg) {
        if self.known.contains_key(&Key::Value(reg)) {
            return;
        }
        let (kernel, geometry) = (self.kernel, self.geometry);
        let (dtype, lane_size) = (kernel.values[reg].dtype, element::lane_size(kernel.values[reg].dtype));
        let array = match &kernel.values[reg].instr {
            &Instr::Constant(bits) => self.combine(Action::Fill(bits), dtype, &[]),
            Instr::Load { argument, address } => self.load(reg, *argument, &geometry.index(address)),
            Instr::Position(index) => self.integers(&geometry.index(index)),
            Instr::Random { key, position } => {
                let (walk, starts) = self.walk(&geometry.index(position), None);
                let operands: Vec<Array> = starts.into_iter().chain([self.value(*key)]).collect();
                self.push(Action::Random(walk), walk.level(), lane_size, &operands, walk.moves(geometry))
            }
            Instr::Inside { index, size } => self.inside(&geometry.index(index), *size),
            &Instr::Check { index, size, ticket } => {
                let operands = [self.value(index), self.value(ticket)];
                self.push(Action::Check(size), self.level(operands[0]), lane_size, &operands, false)
            }
            Instr::Map(op, regs) if arithmetic(&kernel.values[reg]).is_some() => {
                let Some(array) = self.arithmetic(reg, *op, [regs[0], regs[1]]) else { return };
                array
            }
            Instr::Map(op, regs) => self.map(*op, regs, dtype),
            Instr::Reduce(..) => unreachable!("a sweep accumulates each reduction"),
        };
        self.known.insert(Key::Value(reg), array);
    }

    fn load(&mut self, reg: Reg, argument: usize, address: &Index) -> Array {
        let dtype = self.kernel.values[reg].dtype;
        let lane_size = element::lane_size(dtype);
        if let Some((starts, table)) = self.tabled(address) {
            let memory = self.memory(argument, Walk::Stepped { level: Level::Row, step: 0 }, element::loader);
            let moves = !self.geometry.keeps_columns();
            return self.push(Action::LoadByTable(memory, table), Level::Element, lane_size, &[starts], moves);
        }
        let (walk, starts) = self.walk(address, None);
        let in_place = walk.level() > Level::Scalar && dtype.size() == lane_size && !self.stored[reg];
        let load = Action::Load { memory: self.memory(argument, walk, element::loader), in_place };
        self.push(load, walk.level(), lane_size, starts.as_slice(), walk.moves(self.geometry))
    }

    /// `None` if it is left to its user.
    fn arithmetic(&mut self, reg: Reg, op: MapOp, regs: [Reg; 2]) -> Option<Array> {
        let single = |op| Action::Map(loops::map(op, DType::F32, DType::F32));
        let (inner, other, is_swapped) = match regs.map(|reg| self.deferred.remove(&reg)) {
            [Some(inner), Some((op, arrays))] => (inner, self.combine(single(op), DType::F32, &arrays), false),
            [Some(inner), None] => (inner, self.value(regs[1]), false),
            [None, Some(inner)] => (inner, self.value(regs[0]), true),
            [None, None] => {
                let arrays = regs.map(|reg| self.value(reg));
                // What is not redone for each element of each tile is cheaper apart.
                let is_of_tiles = |&array: &Array| {
                    self.level(array) == Level::Element && matches!(self.instructions[array].section, Section::Tiles(_))
                };
                if self.is_passed[reg] && arrays.iter().any(is_of_tiles) {
                    self.deferred.insert(reg, (op, arrays));
                    return None;
                }
                return Some(self.combine(single(op), DType::F32, &arrays));
            }
        };
        let (first, [a, b]) = inner;
        Some(self.combine(Action::Map(loops::pair(first, op, is_swapped)), DType::F32, &[a, b, other]))
    }

    fn map(&mut self, op: MapOp, regs: &[Reg], dtype: DType) -> Array {
        let arrays: SmallVec<[Array; 3]> = regs.iter().map(|&reg| self.value(reg)).collect();
        let levels: SmallVec<[Level; 3]> = arrays.iter().map(|&array| self.level(array)).collect();
        let steady_lanes = if levels[0] == Level::Run { self.geometry.period } else { self.geometry.width };
        let chooses = op == MapOp::Select && levels[0] < Level::Element && steady_lanes >= CHOSEN_LANES;
        let result = if chooses && levels.contains(&Level::Element) {
            let [yes, no] = [1, 2].map(|at| self.spread(arrays[at], Level::Element));
            let lane_size = element::lane_size(dtype);
            self.push(Action::Choose(levels[0]), Level::Element, lane_size, &[arrays[0], yes, no], false)
        } else {
            let source = self.kernel.values[regs[regs.len() - 1]].dtype;
            self.combine(Action::Map(loops::map(op, source, dtype)), dtype, &arrays)
        };
        if op != MapOp::Select || dtype.is_half() { self.narrowed(result, dtype) } else { result }
    }

    fn narrowed(&mut self, array: Array, dtype: DType) -> Array {
        loops::narrowing(dtype).map_or(array, |narrowing| self.combine(Action::Map(narrowing), dtype, &[array]))
    }

    fn accumulator(&mut self, combiner: Combiner, dtype: DType, level: Level, section: Section) -> Array {
        let accumulator = self.effect(Action::Fill(combiner.identity(dtype).to_bits(dtype)), level, dtype, &[]);
        self.instructions[accumulator].section = section;
        accumulator
    }

    fn fold(&mut self, [plain, of_products]: [Action; 2], source: Reg, accumulator: Array) {
        let (action, arrays) = match self.deferred.remove(&source) {
            Some((_, factors)) => (of_products, factors.into()),
            None => (plain, vec![self.value(source)]),
        };
        let operands = arrays.into_iter().map(|array| self.spread(array, Level::Element));
        let operands: Vec<Array> = operands.chain([accumulator]).collect();
        self.effect(action, Level::Element, self.kernel.values[source].dtype, &operands);
    }

    fn partial(&mut self, combiner: Combiner, store: &Store) {
        let dtype = self.kernel.values[store.value].dtype;
        let accumulator = self.accumulator(combiner, dtype, Level::Element, Section::Opening);
        self.fold(
            [Action::Accumulate(folds::of(combiner, dtype)), Action::AccumulateProducts],
            store.value,
            accumulator,
        );

        let walk = Walk::Linear(Linear { constant: 0, per_row: self.geometry.columns as i64, per_column: 1 });
        let memory = self.memory(store.argument, walk, |dtype| element::storer(dtype, Merge::Replace));
        let finish = Action::StorePartial(folds::of(combiner, dtype), memory);
        let finish = self.effect(finish, Level::Element, dtype, &[accumulator]);
        self.instructions[finish].section = Section::Closing;
    }

    fn store(&mut self, store: &Store, level: Level) {
        let (mask, merge) = match store.effect {
            Effect::Scatter { mask, merge } => (Some(self.value(mask)), merge),
            _ => (None, Merge::Replace),
        };
        let address = self.geometry.index(&store.address);
        let (walk, starts) = self.walk(&address, mask.map(|mask| self.level(mask)));
        self.collides_across_columns |= mask.is_some() && !self.parts_columns(&address);
        let value = self.spread(self.value(store.value), level);
        let mask = mask.zip(starts).map(|(mask, starts)| match self.geometry.owners {
            1 => self.spread(mask, self.level(starts)),
            _ => self.combine(Action::Owned, DType::Bool, &[starts, mask]),
        });
        let operands: Vec<Array> = starts.into_iter().chain([value]).chain(mask).collect();
        let memory = self.memory(store.argument, walk, |dtype| element::storer(dtype, merge));
        self.effect(Action::Store(memory), level, self.kernel.values[store.value].dtype, &operands);
    }
}
