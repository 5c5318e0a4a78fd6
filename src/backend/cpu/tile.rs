//! Runs a program: cuts its domain into tasks and tiles, and does each instruction on each tile.

use super::{
    parallel, philox, pointer,
    program::{Action, Array, Instruction, Memory, Program},
    walk::{Run, Tile, Walk},
};
use crate::{
    backend::{Bindings, Fault},
    plan::{Class, Domain, Member},
};
use smallvec::SmallVec;
use std::{cell::RefCell, ops::Range, slice, sync::atomic::Ordering};

const TASK_ELEMENTS: usize = 1 << 14;
/// Below this many lanes times instructions, waking a thread costs more than it saves.
const PARALLEL_WORK: usize = 1 << 18;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

thread_local! {
    static BUFFERS: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

struct Task<'a> {
    member: &'a Member,
    region: Tile,
    chunk: usize,
}

pub(super) fn run(program: &Program, members: &[Member], bindings: &Bindings, faults: &[Fault]) {
    let tasks: SmallVec<[Task; 4]> = members.iter().flat_map(|member| tasks(program, member)).collect();
    let work = tasks.iter().map(|task| task.region.len()).sum::<usize>() * program.instructions.len();
    parallel::for_each(tasks.len(), work >= PARALLEL_WORK, &|task| {
        BUFFERS.with_borrow_mut(|buffers| Frame::new(program, &tasks[task], bindings, faults, buffers).run());
    });
}

/// The cuts depend on the sizes alone, so results do not depend on the number of threads.
fn tasks<'a>(program: &Program, member: &'a Member) -> impl Iterator<Item = Task<'a>> + use<'a> {
    let (rows, columns, height, width) = match program.domain {
        Domain::Flat => (1, member.extent, 1, if program.scatters { member.extent } else { TASK_ELEMENTS }),
        Domain::Grid { columns, chunks } => {
            let height = chunks.map_or((TASK_ELEMENTS / columns).max(1), |chunks| member.extent.div_ceil(chunks));
            (member.extent, columns, height, if program.reduces_rows { columns } else { program.tile_width })
        }
    };
    cut(0..rows, height).enumerate().flat_map(move |(chunk, rows)| {
        cut(0..columns, width).map(move |columns| Task { member, region: Tile { rows: rows.clone(), columns }, chunk })
    })
}

fn cut(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}

struct Frame<'a> {
    program: &'a Program,
    task: &'a Task<'a>,
    bindings: &'a Bindings,
    faults: &'a [Fault],
    buffers: *mut CacheLine,
    lines_per_buffer: usize,
    /// Where each array's lanes are now: in its buffer, or in a tensor's memory.
    arrays: SmallVec<[*mut u8; 32]>,
}

impl<'a> Frame<'a> {
    fn new(
        program: &'a Program,
        task: &'a Task,
        bindings: &'a Bindings,
        faults: &'a [Fault],
        buffers: &'a mut Vec<CacheLine>,
    ) -> Frame<'a> {
        // An odd count spreads the buffers over the cache's sets.
        let lines_per_buffer = program.tile_lanes.div_ceil(8) | 1;
        buffers.resize(buffers.len().max(lines_per_buffer * program.buffers), CacheLine([0; 64]));
        let arrays = SmallVec::from_elem(std::ptr::null_mut(), program.instructions.len());
        Frame { program, task, bindings, faults, buffers: buffers.as_mut_ptr(), lines_per_buffer, arrays }
    }

    fn run(&mut self) {
        let (program, region) = (self.program, &self.task.region);
        let width = region.columns.len().min(program.tile_width);
        let height = if width < region.columns.len() { 1 } else { (program.tile_lanes / width).min(region.rows.len()) };
        self.execute(&program.prologue, &Tile { rows: 0..height, columns: 0..width });
        for rows in cut(region.rows.clone(), height) {
            for sweep in &program.sweeps {
                self.execute(&sweep.before, &Tile { rows: rows.clone(), columns: 0..1 });
                for columns in cut(region.columns.clone(), width).filter(|_| !sweep.tiles.is_empty()) {
                    self.execute(&sweep.tiles, &Tile { rows: rows.clone(), columns });
                }
            }
        }
        let chunk = self.task.chunk;
        self.execute(&program.epilogue, &Tile { rows: chunk..chunk + 1, columns: region.columns.clone() });
    }

    fn execute(&mut self, instructions: &Range<usize>, tile: &Tile) {
        const SCALAR: &Tile = &Tile { rows: 0..1, columns: 0..1 };
        for array in instructions.clone() {
            let instruction = &self.program.instructions[array];
            let tile = if instruction.class == Class::Scalar { SCALAR } else { tile };
            // SAFETY: each buffer holds a tile of the widest lanes, and an instruction's is apart from its operands'.
            // The planner keeps every address within its storage, and tasks write disjoint elements.
            unsafe {
                self.arrays[array] = self.buffers.add(instruction.buffer * self.lines_per_buffer).cast();
                self.perform(instruction, array, tile);
            }
        }
    }

    unsafe fn perform(&mut self, instruction: &Instruction, array: Array, tile: &Tile) {
        let (target, size, count) = (self.arrays[array], instruction.lane_size, tile.len());
        let (rows, columns) = (tile.rows.len(), tile.columns.len());
        let operands = [0, 1, 2].map(|at| instruction.operands.get(at).map_or(target, |&operand| self.arrays[operand]));
        let [a, b, _] = operands;
        // SAFETY: as in `execute`.
        unsafe {
            let integers = |run: Run| slice::from_raw_parts_mut(target.cast::<i64>().add(run.lane), run.len);
            match &instruction.action {
                Action::Map(map) => map(target, operands.map(|operand| operand.cast_const()), count),
                Action::Fill(bits) => spread(target, std::ptr::from_ref(bits).cast(), size, 1, count),
                Action::Splat => spread(target, a, size, 1, count),
                Action::Spread => spread(target, a, size, rows, columns),
                Action::Load { memory, in_place } => match memory.walk.single_run(tile) {
                    Some(run) if *in_place && run.step == 1 => self.arrays[array] = self.element(memory, run.first),
                    _ => self.runs(instruction, &memory.walk, tile, |run| self.transfer(memory, target, size, run)),
                },
                Action::Position(walk) => self.runs(instruction, walk, tile, |run| {
                    integers(run).iter_mut().zip(0..).for_each(|(lane, at)| *lane = run.first + at * run.step);
                }),
                Action::Random(walk) => self.runs(instruction, walk, tile, |run| {
                    philox::fill(integers(run), a.cast::<u64>().read(), run.first, run.step);
                }),
                Action::Inside(walk, size) => self.runs(instruction, walk, tile, |run| {
                    let lanes = slice::from_raw_parts_mut(target.add(run.lane), run.len).iter_mut().zip(0..);
                    lanes.for_each(|(lane, at)| *lane = (0..*size).contains(&(run.first + at * run.step)).into());
                }),
                Action::Check(size) => {
                    let (valid, indices) =
                        (slice::from_raw_parts_mut(target, count), slice::from_raw_parts(a.cast(), count));
                    self.check(valid, indices, *size, b.cast::<u64>().read());
                }
                Action::FoldRows(folds) => (folds.rows)(b, a, rows, columns),
                Action::FoldColumns(folds) => (folds.columns)(b, a, rows, columns),
                Action::Store(memory) | Action::StorePartial(memory) => {
                    self.runs(instruction, &memory.walk, tile, |run| {
                        if instruction.operands.len() == 1 || b.add(run.lane).read() != 0 {
                            self.transfer(memory, a, size, run);
                        }
                    })
                }
            }
        }
    }

    fn runs(&self, instruction: &Instruction, walk: &Walk, tile: &Tile, visit: impl FnMut(Run)) {
        let value = |reg, row, lane| {
            let &(_, array) = instruction.indices.iter().find(|index| index.0 == reg).expect("the index was listed");
            let at = match self.program.instructions[array].class {
                Class::Scalar => 0,
                Class::Row => row,
                Class::Element => lane,
            };
            // SAFETY: an index is an `i64`, and its array has a lane for each member of its class.
            unsafe { self.arrays[array].cast::<i64>().add(at).read() }
        };
        walk.runs(tile, value, visit);
    }

    fn element(&self, memory: &Memory, index: i64) -> *mut u8 {
        let start = self.bindings.address(self.task.member.arguments[memory.argument]);
        pointer(start.wrapping_add_signed(index * memory.size as i64))
    }

    unsafe fn transfer(&self, memory: &Memory, lanes: *mut u8, lane_size: usize, run: Run) {
        let first = self.element(memory, run.first);
        // SAFETY: as in `execute`.
        unsafe { (memory.transfer)(lanes.add(run.lane * lane_size), first, run.step as isize, run.len) }
    }

    fn check(&self, valid: &mut [u8], indices: &[i64], size: i64, ticket: u64) {
        valid.iter_mut().zip(indices).for_each(|(valid, index)| *valid = (0..size).contains(index).into());
        if valid.contains(&0) {
            let fault = &self.faults[(ticket >> 32) as usize];
            let bad = indices.iter().find(|index| !(0..size).contains(index));
            fault.index.store(bad.map_or(0, |&index| index as u64), Ordering::Relaxed);
            fault.site.store(ticket & u64::from(u32::MAX), Ordering::Release);
        }
    }
}

/// Writes each of `rows` lanes `columns` times.
unsafe fn spread(target: *mut u8, source: *const u8, lane_size: usize, rows: usize, columns: usize) {
    unsafe fn typed<T: Copy>(target: *mut T, source: *const T, rows: usize, columns: usize) {
        // SAFETY: the caller gives this many lanes in two separate ranges.
        let (target, source) =
            unsafe { (slice::from_raw_parts_mut(target, rows * columns), slice::from_raw_parts(source, rows)) };
        super::simd::widest(
            #[inline(always)]
            || target.chunks_exact_mut(columns).zip(source).for_each(|(row, &lane)| row.fill(lane)),
        );
    }
    // SAFETY: as above; a narrow lane is the first bytes of a wide one, on the little-endian hosts that are supported.
    unsafe {
        match lane_size {
            1 => typed::<u8>(target, source, rows, columns),
            4 => typed::<u32>(target.cast(), source.cast(), rows, columns),
            _ => typed::<u64>(target.cast(), source.cast(), rows, columns),
        }
    }
}
