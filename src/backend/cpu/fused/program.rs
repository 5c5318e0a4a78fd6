//! A kernel as instructions on tiles, with buffers that are reused so that they stay in the cache.

use super::{
    compile,
    geometry::{Geometry, Level, SCATTER_COLUMNS},
    instruction::{Action, Array, Instruction, Memory, Section},
    walk::Walk,
};
use crate::ir::{kernel::Kernel, plan::Item};
use rustc_hash::FxHashMap;

/// The values of this many rows are computed at once, so that those are vector loops too.
const BAND: usize = 64;
/// A smaller scatter has one owner.
const LEAST_OWNED: usize = 1 << 16;
/// The lanes past an array's end that a loop may write.
pub(super) const OVERRUN: usize = 16;

pub(in super::super) struct Program {
    pub(super) geometry: Geometry,
    pub(super) instructions: Vec<Instruction>,
    pub(super) prologue: Vec<Array>,
    pub(super) opening: Vec<Array>,
    pub(super) sweeps: Vec<Sweep>,
    pub(super) closing: Vec<Array>,
    /// The most rows that a band has.
    pub(super) band: usize,
    /// Of all the buffers.
    pub(super) bytes: usize,
    pub(super) collides_across_columns: bool,
}

#[derive(Default)]
pub(super) struct Sweep {
    pub band: Vec<Array>,
    pub tiles: Vec<Array>,
}

impl Program {
    pub fn new(kernel: &Kernel, items: &[Item]) -> Program {
        let extent = items[0].extent;
        let threads = rayon::current_num_threads();
        let shared = Program::tiled(kernel, extent, Geometry::new(kernel, items, threads));
        if !shared.geometry.scatters {
            return shared;
        }
        let alone = Geometry::new(kernel, items, 1);
        let geometry = match shared.collides_across_columns {
            // Then the order of the additions follows the tiles, whose shape must not depend on the threads.
            true => alone,
            false
                if kernel.stores.len() == 1
                    && alone.domain(extent).len() >= LEAST_OWNED
                    && shared.has_little_to_repeat() =>
            {
                Geometry { owners: threads.div_ceil(items.len()), ..alone }
            }
            false => shared.geometry,
        };
        if geometry == shared.geometry { shared } else { Program::tiled(kernel, extent, geometry) }
    }

    /// Whether threads should share a scatter by its targets. By columns, they would write to neighbouring cache lines.
    fn has_little_to_repeat(&self) -> bool {
        let Geometry { columns, reduces_rows, .. } = self.geometry;
        let mut repeated = 0;
        for &array in self.sweeps.iter().flat_map(|sweep| &sweep.tiles) {
            match &self.instructions[array].action {
                Action::Store(Memory { walk: Walk::Stepped { level: Level::Row, step: 1 }, .. }) => {
                    return !reduces_rows && repeated <= if columns <= 2 * SCATTER_COLUMNS { 2 } else { 0 };
                }
                Action::Load { memory: Memory { walk: Walk::Linear(walk), .. }, in_place: true }
                    if (walk.per_row, walk.per_column) == (columns as i64, 1) => {}
                Action::Map(_) | Action::Spread(_) => repeated += 1,
                _ => return false,
            }
        }
        false
    }

    #[cfg(test)]
    pub fn maps(&self) -> usize {
        self.instructions.iter().filter(|instruction| matches!(instruction.action, Action::Map(_))).count()
    }

    #[cfg(test)]
    pub fn index_loops(&self) -> usize {
        let of_tiles = self.sweeps.iter().flat_map(|sweep| &sweep.tiles).map(|&array| &self.instructions[array]);
        of_tiles.filter(|own| own.level == Level::Element && matches!(own.action, Action::Integers(..))).count()
    }

    /// Of its instructions, their tables, and the lists that name each.
    pub fn host_bytes(&self) -> usize {
        let table = |own: &Instruction| if let Action::LoadByTable(_, table) = &own.action { table.bytes() } else { 0 };
        self.instructions.capacity() * (size_of::<Instruction>() + 2 * size_of::<Array>())
            + self.instructions.iter().map(table).sum::<usize>()
    }

    pub(super) fn tiled(kernel: &Kernel, extent: usize, geometry: Geometry) -> Program {
        let (instructions, collides_across_columns) = compile::instructions(kernel, &geometry);
        let [mut prologue, mut opening, mut closing] = [const { Vec::new() }; 3];
        let mut sweeps: Vec<Sweep> = Vec::new();
        for (array, instruction) in instructions.iter().enumerate() {
            if let Section::Band(sweep) | Section::Tiles(sweep) = instruction.section {
                sweeps.resize_with(sweeps.len().max(sweep + 1), Sweep::default);
            }
            match instruction.section {
                Section::Prologue => prologue.push(array),
                Section::Opening => opening.push(array),
                Section::Band(sweep) => sweeps[sweep].band.push(array),
                Section::Tiles(sweep) => sweeps[sweep].tiles.push(array),
                Section::Closing => closing.push(array),
            }
        }
        let is_one_pass = sweeps.iter().filter(|sweep| !sweep.tiles.is_empty()).count() <= 1;
        let rows = geometry.domain(extent).rows.end;
        let band = if is_one_pass { BAND.min(rows).max(1).next_multiple_of(geometry.height) } else { geometry.height };
        let mut program = Program {
            geometry,
            instructions,
            prologue,
            opening,
            sweeps,
            closing,
            band,
            bytes: 0,
            collides_across_columns,
        };
        program.assign_buffers();
        program
    }

    /// An array of one tile gives its buffer back after its last use. The others last, as every tile may read them.
    fn assign_buffers(&mut self) {
        let all = &mut self.instructions;
        let mut last_use: Vec<usize> = (0..all.len()).collect();
        for (at, instruction) in all.iter().enumerate().rev() {
            let until = if matches!(instruction.action, Action::Choose(_)) { last_use[at] } else { at };
            instruction.operands.iter().for_each(|&array| last_use[array] = last_use[array].max(until));
        }
        let mut dying = vec![Vec::new(); all.len()];
        let mut free: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
        let Geometry { width, height, period, .. } = self.geometry;
        for (at, instruction) in all.iter_mut().enumerate() {
            let lanes = [1, self.band, height * width.div_ceil(period), height * width][instruction.level as usize];
            let bytes = ((lanes + OVERRUN) * instruction.lane_size).next_multiple_of(64);
            let is_brief = matches!(instruction.section, Section::Tiles(_));
            let reused = free.get_mut(&bytes).filter(|_| is_brief).and_then(Vec::pop);
            instruction.buffer = reused.unwrap_or(self.bytes);
            self.bytes += if reused.is_none() { bytes } else { 0 };
            if is_brief {
                dying[last_use[at]].push((bytes, instruction.buffer));
            }
            dying[at].drain(..).for_each(|(bytes, buffer)| free.entry(bytes).or_default().push(buffer));
        }
    }
}
