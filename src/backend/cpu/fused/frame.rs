//! Runs a program on one task's region: chunk by chunk, band by band and tile by tile.

use super::{
    super::{
        element::Runs,
        parallel::cut,
        simd::{next_vector, widest},
    },
    folds,
    geometry::{Level, Tile},
    indices::INSIDE,
    instruction::{Action, Array, Instruction, Memory},
    philox,
    program::{OVERRUN, Program},
    walk::Walk,
};
use crate::backend::Fault;
use smallvec::SmallVec;
use std::{ptr, slice, sync::atomic::Ordering};

/// Where an argument is.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub start: *mut u8,
    /// The address, in the kernel's terms, of the element at `start`.
    pub first: i64,
}

pub(super) struct Frame<'a> {
    program: &'a Program,
    extent: usize,
    places: SmallVec<[Place; 16]>,
    faults: &'a [Fault],
    buffers: *mut u8,
    /// Where each array's lanes are now: in its buffer, in another's, or in a tensor's memory.
    arrays: Vec<*mut u8>,
    /// The rows of the band that come before the tile.
    rows_before: usize,
    /// Which of a scatter's owners this is.
    pub owner: usize,
}

impl<'a> Frame<'a> {
    pub fn new(
        program: &'a Program,
        extent: usize,
        places: impl Iterator<Item = Place>,
        faults: &'a [Fault],
        buffers: &'a mut [f32],
    ) -> Frame<'a> {
        let (places, arrays) = (places.collect(), vec![ptr::null_mut(); program.instructions.len()]);
        Frame {
            program,
            extent,
            places,
            faults,
            buffers: buffers.as_mut_ptr().cast(),
            arrays,
            rows_before: 0,
            owner: 0,
        }
    }

    pub fn run(&mut self, region: &Tile) {
        let (program, geometry) = (self.program, &self.program.geometry);
        let columns = region.columns.start..region.columns.end.min(region.columns.start + geometry.width);
        let whole = geometry.levels(Tile { rows: 0..geometry.height, columns: columns.clone() });
        let whole_band = geometry.levels(Tile { rows: 0..program.band, columns });
        for array in &program.prologue {
            let is_of_rows = program.instructions[*array].level == Level::Row;
            self.execute(slice::from_ref(array), if is_of_rows { &whole_band } else { &whole });
        }
        let chunk_height = geometry.chunk_height(self.extent).unwrap_or(region.rows.end);
        for chunk in cut(region.rows.clone(), chunk_height) {
            self.execute(&program.opening, &whole);
            cut(chunk.clone(), program.band).for_each(|rows| self.sweep(Tile { rows, ..region.clone() }));
            if !program.closing.is_empty() {
                let number = chunk.start / chunk_height;
                self.execute(&program.closing, &geometry.levels(Tile { rows: number..number + 1, ..region.clone() }));
            }
        }
    }

    fn sweep(&mut self, band: Tile) {
        let (geometry, levels) = (&self.program.geometry, self.program.geometry.levels(band.clone()));
        for sweep in &self.program.sweeps {
            self.execute(&sweep.band, &levels);
            for rows in cut(band.rows.clone(), geometry.height).take_while(|_| !sweep.tiles.is_empty()) {
                self.rows_before = rows.start - band.rows.start;
                for columns in cut(band.columns.clone(), geometry.width) {
                    self.execute(&sweep.tiles, &geometry.levels(Tile { rows: rows.clone(), columns }));
                }
            }
            self.rows_before = 0;
        }
    }

    fn execute(&mut self, section: &[Array], levels: &[Tile; 4]) {
        let mut all = std::mem::take(&mut self.arrays);
        let arrays = &mut all[..];
        for &array in section {
            let instruction = &self.program.instructions[array];
            // SAFETY: each buffer holds its array's lanes, and an instruction's is apart from its operands'. The
            // compiler keeps every address within its storage, and tasks write disjoint elements.
            arrays[array] = unsafe { self.perform(instruction, arrays, levels) };
        }
        self.arrays = all;
    }

    /// Gives where the result's lanes are.
    #[inline(always)]
    unsafe fn perform(&self, instruction: &Instruction, arrays: &[*mut u8], levels: &[Tile; 4]) -> *mut u8 {
        let (tile, size) = (&levels[instruction.level as usize], instruction.lane_size);
        let (target, count) = (self.buffers.wrapping_add(instruction.buffer), tile.len());
        let operand = |(array, per_row): (Array, usize)| arrays[array].wrapping_add(self.rows_before * per_row);
        let (a, b, c) = (operand(instruction.reads[0]), operand(instruction.reads[1]), operand(instruction.reads[2]));
        let runs = |walk: &Walk| walk.runs(levels, instruction.level, a);
        // The runs are not copied: a wide load of what was just stored in words would stall.
        let locate = |memory: &Memory, runs: &mut Runs| {
            let Place { start, first } = self.places[memory.argument];
            runs.first -= first;
            start
        };
        // SAFETY: as in `execute`.
        unsafe {
            let integers = |runs: &Runs| slice::from_raw_parts_mut(target.cast::<i64>(), count).chunks_mut(runs.len);
            match &instruction.action {
                Action::Map(map) => map(target, [a, b, c], count),
                Action::Integers(function, number) => function(target, [a.cast(), b.cast()], *number, count),
                Action::Fill(bits) => spread(target, ptr::from_ref(bits).cast(), size, 1, count),
                Action::Spread(level) => spread(target, a, size, levels[*level as usize].len(), count),
                Action::Load { memory, in_place } => {
                    let mut runs = runs(&memory.walk);
                    let start = locate(memory, &mut runs);
                    if *in_place && runs.count == 1 && runs.step == 1 {
                        return start.offset(runs.start(0) * size as isize);
                    }
                    (memory.transfer)(target, start, &runs);
                }
                Action::LoadByTable(memory, table) => {
                    let mut rows = runs(&memory.walk);
                    let start = locate(memory, &mut rows);
                    table.load(memory.transfer, (target, size), start, &rows, &tile.columns);
                }
                Action::Position(linear) => {
                    let runs = linear.runs(tile);
                    integers(&runs).enumerate().for_each(|(run, lanes)| count_up(lanes, runs.start(run), runs.step));
                }
                Action::Random(walk) => {
                    let (runs, key) = (runs(walk), b.cast::<u64>().read());
                    for (run, lanes) in integers(&runs).enumerate() {
                        philox::fill(lanes, key, runs.start(run) as i64, runs.step);
                    }
                }
                Action::Check(size) => {
                    INSIDE(target, [a.cast(), a.cast()], *size, count);
                    if let Some(lane) = first_zero(slice::from_raw_parts(target, count)) {
                        self.report(a.cast::<u64>().add(lane).read(), b.cast::<u64>().read());
                    }
                }
                Action::Owned => {
                    let (starts, mask) = (slice::from_raw_parts(a.cast(), count), slice::from_raw_parts(b, count));
                    self.keep_owned(slice::from_raw_parts_mut(target, count), starts, mask);
                }
                Action::Choose(level) => {
                    return choose(
                        target,
                        slice::from_raw_parts(a, levels[*level as usize].len()),
                        [c, b],
                        count * size,
                    );
                }
                Action::FoldRows(folds) => (folds.rows)(b, a, tile.rows.len(), tile.columns.len()),
                Action::Accumulate(folds) => (folds.columns)(b, a, 1, count),
                Action::FoldProducts => {
                    folds::add_products(c.cast(), [a.cast(), b.cast()], tile.rows.len(), tile.columns.len());
                }
                Action::AccumulateProducts => folds::accumulate_products(c.cast(), [a.cast(), b.cast()], count),
                Action::Store(memory) => {
                    let lanes = if matches!(memory.walk, Walk::Linear(_)) { a } else { b };
                    let mut runs = runs(&memory.walk);
                    runs.mask = if instruction.operands.len() == 3 { c } else { ptr::null_mut() };
                    (memory.transfer)(lanes, locate(memory, &mut runs), &runs);
                }
                Action::StorePartial(folds, memory) => {
                    (folds.columns)(a, a.add(count * size), self.program.geometry.height - 1, count);
                    let mut runs = runs(&memory.walk);
                    (memory.transfer)(a, locate(memory, &mut runs), &runs);
                }
            }
        }
        target
    }

    /// By a hash of each run's page, so that neighbours have one owner and a busy part of a table has several.
    fn keep_owned(&self, owned: &mut [u8], starts: &[i64], mask: &[u8]) {
        for ((owned, &start), &is_stored) in owned.iter_mut().zip(starts).zip(mask) {
            let hash = (start as u64 >> 10).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            *owned = is_stored & u8::from((hash * self.program.geometry.owners as u64) >> 32 == self.owner as u64);
        }
    }

    fn report(&self, bad_index: u64, ticket: u64) {
        let fault = &self.faults[(ticket >> 32) as usize];
        fault.index.store(bad_index, Ordering::Relaxed);
        fault.site.store(ticket & u64::from(u32::MAX), Ordering::Release);
    }
}

/// `contains` goes by words, and there is seldom one.
fn first_zero(bytes: &[u8]) -> Option<usize> {
    bytes.contains(&0).then(|| bytes.iter().position(|&byte| byte == 0))?
}

fn count_up(lanes: &mut [i64], first: isize, step: i64) {
    widest(
        #[inline(always)]
        move || lanes.iter_mut().enumerate().for_each(|(at, lane)| *lane = first as i64 + at as i64 * step),
    );
}

/// Gives lanes that have, for each of the mask's equal parts of `bytes`, the first source's or the second's.
unsafe fn choose(target: *mut u8, mask: &[u8], sources: [*mut u8; 2], bytes: usize) -> *mut u8 {
    if mask.iter().all(|&chosen| chosen == mask[0]) {
        return sources[usize::from(mask[0] != 0)];
    }
    let part = bytes / mask.len();
    for (at, &chosen) in mask.iter().enumerate() {
        // SAFETY: the caller gives this many bytes of each, and a target that is apart from the sources.
        unsafe {
            target.add(at * part).copy_from_nonoverlapping(sources[usize::from(chosen != 0)].add(at * part), part)
        }
    }
    target
}

/// Repeats each of `lanes` lanes, to give `count` in all.
unsafe fn spread(target: *mut u8, source: *const u8, lane_size: usize, lanes: usize, count: usize) {
    unsafe fn typed<T: Copy>(target: *mut T, source: *const T, lanes: usize, repeats: usize) {
        widest(
            #[inline(always)]
            move || {
                for at in 0..lanes {
                    // SAFETY: the caller gives these lanes in two separate ranges, and room for the overrun.
                    unsafe {
                        let (start, vector) = (target.add(at * repeats), [source.add(at).read(); OVERRUN]);
                        for at in 0..repeats.div_ceil(OVERRUN) {
                            start.cast::<[T; OVERRUN]>().add(at).write(vector);
                            next_vector();
                        }
                    }
                }
            },
        );
    }
    // SAFETY: as above; a narrow lane is the first bytes of a wide one, on the little-endian hosts that are supported.
    unsafe {
        match lane_size {
            1 => typed::<u8>(target, source, lanes, count / lanes),
            4 => typed::<u32>(target.cast(), source.cast(), lanes, count / lanes),
            _ => typed::<u64>(target.cast(), source.cast(), lanes, count / lanes),
        }
    }
}
