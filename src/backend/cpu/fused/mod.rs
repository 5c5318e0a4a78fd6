//! Fused kernels, interpreted over tiles that fit the L1 cache: an instruction at a time, each a vector loop.

mod compile;
mod folds;
mod frame;
mod geometry;
mod indices;
mod instruction;
pub(super) mod loops;
pub(super) mod philox;
mod program;
mod region;
mod table;
#[cfg(test)]
mod tests;
mod walk;

pub(super) use folds::fold;
pub(super) use program::Program;
pub(super) use region::{Patch, RegionProgram};

use super::{
    parallel::{self, cut},
    pointer,
    scratch::with_scratch,
};
use crate::{
    backend::{Bindings, Fault},
    ir::plan::Item,
};
use frame::{Frame, Place};
use geometry::{Shape, Tile};
use smallvec::SmallVec;

/// Below this many lanes times instructions, sharing costs more than it saves.
const PARALLEL_WORK: usize = 1 << 17;
/// More tasks than threads even out their speeds.
const TASKS_PER_THREAD: usize = 4;
/// The fewest lanes in a task, unless fewer already have half of the work that is worth sharing.
const LEAST_TASK: usize = 1 << 12;

pub(super) fn run(program: &Program, items: &[Item], bindings: &Bindings, faults: &[Fault]) {
    let elements: usize = items.iter().map(|item| program.geometry.domain(item.extent).len()).sum();
    let threads = parallel::threads(elements.saturating_mul(program.instructions.len()) >= PARALLEL_WORK);
    let least = LEAST_TASK.min(PARALLEL_WORK / 2 / program.instructions.len().max(1)).max(1);
    let size = if threads == 1 { elements } else { (elements / (threads * TASKS_PER_THREAD)).max(least) };
    let mut tasks: SmallVec<[(&Item, Tile); 4]> = SmallVec::new();
    items.iter().for_each(|item| regions(program, item, size).for_each(|region| tasks.push((item, region))));
    let owners = program.geometry.owners;
    parallel::for_each(tasks.len() * owners, threads, &|task| {
        let (item, region) = &tasks[task / owners];
        with_scratch([program.bytes.div_ceil(size_of::<f32>())], |[buffers]| {
            let places =
                item.arguments.iter().map(|&slice| Place { start: pointer(bindings.address(slice)), first: 0 });
            let mut frame = Frame::new(program, item.extent, places, faults, buffers);
            frame.owner = task % owners;
            frame.run(region);
        });
    });
}

/// Parts of about `size` elements. No sum crosses a cut, so results do not depend on the number of threads.
fn regions(program: &Program, item: &Item, size: usize) -> impl Iterator<Item = Tile> + use<> {
    let geometry = &program.geometry;
    let Tile { rows, columns } = geometry.domain(item.extent);
    let width = match geometry.shape {
        _ if geometry.reduces_rows || program.collides_across_columns => columns.end,
        Shape::OneRow => size.next_multiple_of(geometry.width),
        _ => geometry.width,
    };
    let unit = geometry.chunk_height(item.extent).unwrap_or(geometry.height);
    let height = if geometry.scatters { rows.end } else { size.div_ceil(width).next_multiple_of(unit) };
    cut(rows, height.max(1)).flat_map(move |rows| {
        cut(columns.clone(), width.max(1)).map(move |columns| Tile { rows: rows.clone(), columns })
    })
}
