//! Picks how many threads share a row, and how much of it each holds.

use super::{lanes, launch::Task};
use crate::ir::{
    gpu::{Gpu, Vectors},
    index::{Index, Var},
    kernel::{Instr, Kernel, Uniformity},
};

/// Of a workgroup, unless one row needs more.
pub(super) const THREADS: usize = 256;
/// Two of these share a multiprocessor, so that one loads its row while the other computes.
const LOOPING_THREADS: usize = 512;
/// Where a long row is swept only once, nothing of it is kept, and many workgroups of this size share one.
const SWEEPING_THREADS: usize = 128;
/// This many neighbouring threads make a dense access.
const DENSE: usize = 32;
/// The elements of a row that a thread holds, and half as many if split reductions take registers too.
const HELD: usize = 16;
/// With fewer vectors than this a GPU has threads to spare, so each takes just one.
const SPARE_THREADS: usize = 1 << 17;
/// Fewer elements than this gain nothing from vectors, whose unrolled kernels take longer to compile.
const FEW_ELEMENTS: usize = 2048;

/// A workgroup is `height` rows of `width` threads, and each thread holds `unroll` vectors of `lanes` elements at a time.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub lanes: usize,
    pub unroll: usize,
    /// A power of two or a multiple of 32, if rows are reduced.
    pub width: usize,
    pub height: usize,
    /// The width is a power of two that the launch is given, so one kernel serves rows of many lengths.
    pub is_elastic: bool,
    /// A row is too long for registers, so each phase loops along it.
    pub loops: bool,
    /// Rows lie next to each other in memory, so neighbouring threads take neighbouring rows.
    pub across: bool,
}

pub(super) fn lanes(task: &Task<'_>, gpu: &Gpu) -> usize {
    let elements = task.extents[0] * task.kernel.domain.columns().unwrap_or(1);
    let is_few = !gpu.unrolls && !task.kernel.is_dynamic() && elements < FEW_ELEMENTS;
    if is_few { 1 } else { lanes::preferred(task.kernel, gpu) }
}

impl Tile {
    pub fn choose(task: &Task<'_>, columns: usize, splits: bool, gpu: &Gpu) -> Tile {
        let (kernel, rows, preferred) = (task.kernel, task.extents.iter().sum::<usize>(), lanes(task, gpu));
        let varies = kernel.dynamic.is_some_and(|dynamic| dynamic.columns);
        // Where the length varies, vectors are whole or there are none, so that two kernels serve every length.
        let lanes = match columns % preferred {
            0 if columns > preferred || !varies => preferred,
            _ if varies || gpu.vectors == Vectors::Four => 1,
            _ => 1 << columns.trailing_zeros(),
        };
        let plain =
            Tile { lanes, unroll: 1, width: THREADS, height: 1, is_elastic: false, loops: false, across: false };
        let (vectors, has_spare_threads) = (columns / lanes, rows * (columns / lanes) < SPARE_THREADS);
        let held = if splits { HELD / 2 } else { HELD }.max(lanes) / lanes;

        if kernel.reduces_rows() && columns > gpu.resident_row() {
            let lanes = if gpu.vectors == Vectors::Four { lanes } else { preferred };
            let is_swept_once = kernel.only_reduces_rows() && !kernel.is_dynamic() && gpu.unrolls;
            if is_swept_once && rows * SWEEPING_THREADS >= SPARE_THREADS {
                return Tile { lanes, width: SWEEPING_THREADS, loops: true, ..plain };
            }
            let width =
                if rows * gpu.workgroup < SPARE_THREADS { gpu.workgroup } else { LOOPING_THREADS.min(gpu.workgroup) };
            let in_flight = if gpu.unrolls { 2 * HELD } else { HELD / 2 };
            return Tile {
                lanes,
                unroll: (in_flight / (lanes * element_loads(kernel))).clamp(1, 8),
                width,
                loops: true,
                ..plain
            };
        }
        if !splits && reads_across_rows(kernel) {
            let fits = |height: usize| columns <= HELD * gpu.workgroup / height;
            let unroll = if kernel.only_reduces_rows() { 1 } else { 4 };
            let looping = |width, height| Tile { lanes: 1, unroll, width, height, loops: true, across: true, ..plain };
            // With rows enough to fill the GPU, a wide workgroup for a few of them would spend its time on barriers.
            let are_many = rows >= 2 * DENSE * gpu.multiprocessors && gpu.unrolls;
            if are_many && kernel.only_reduces_rows() && (varies || !fits(DENSE)) {
                return looping(THREADS / DENSE, DENSE);
            }
            if varies {
                return looping(gpu.workgroup / 8, 8);
            }
            if rows >= 8 && fits(8) {
                let height = if rows * vectors >= 8 * SPARE_THREADS && fits(DENSE) { DENSE } else { 8 };
                let wanted = columns.div_ceil(4).min(vectors).next_power_of_two();
                let width = wanted.clamp(DENSE / height, gpu.workgroup / height);
                return Tile { unroll: vectors.div_ceil(width), width, height, across: true, ..plain };
            }
        }
        if varies {
            let held = if kernel.reduces_rows() { held } else { 1 };
            let wanted = if has_spare_threads { vectors } else { vectors.div_ceil(held).max(vectors.min(DENSE)) };
            if kernel.reduces_rows() && vectors > held * THREADS {
                let unroll = vectors.div_ceil(gpu.workgroup).next_power_of_two().max(held / 2);
                return Tile { unroll, width: gpu.workgroup, ..plain };
            }
            let width = wanted.next_power_of_two().min(if kernel.reduces_rows() { THREADS } else { THREADS / 2 });
            return Tile { unroll: held, width, height: THREADS / width, is_elastic: true, ..plain };
        }
        let (width, unroll) = if !kernel.reduces_rows() && vectors <= THREADS / 2 {
            (vectors, 1)
        } else if vectors <= DENSE {
            (vectors.next_power_of_two(), 1)
        } else if kernel.reduces_rows() {
            let held = if has_spare_threads { 1 } else { held };
            let narrowest = vectors.div_ceil(held).next_multiple_of(DENSE).min(gpu.workgroup);
            let width = least_idle(vectors, (narrowest..=(2 * narrowest).min(gpu.workgroup)).step_by(DENSE));
            (width, vectors.div_ceil(width))
        } else {
            (least_idle(vectors, [128, 96, 64, 32].into_iter()), 1)
        };
        Tile { unroll, width, height: (THREADS / width).max(1), ..plain }
    }

    pub fn threads(&self) -> usize {
        self.width * self.height
    }
}

/// At least one.
fn element_loads(kernel: &Kernel) -> usize {
    let loads = kernel.values.iter().filter(|value| matches!(value.instr, Instr::Load { .. }));
    loads.filter(|value| value.uniformity == Uniformity::Element).count().max(1)
}

/// The first of the widths that leaves the fewest threads without a vector.
fn least_idle(vectors: usize, widths: impl Iterator<Item = usize>) -> usize {
    widths.min_by_key(|&width| vectors.next_multiple_of(width)).unwrap_or(DENSE)
}

/// Whether some access steps by one element from row to row, and none that differs by row does so along the row.
fn reads_across_rows(kernel: &Kernel) -> bool {
    let loads = kernel.values.iter().filter_map(|value| match &value.instr {
        Instr::Load { address, .. } => Some(address),
        _ => None,
    });
    let addresses = loads.chain(kernel.stores.iter().map(|store| &store.address));
    let addresses: Vec<&Index> = addresses.filter(|address| address.uses(Var::Column)).collect();
    let differs_by_row = |address: &Index| address.terms.iter().any(|(atom, _)| atom.follows(Var::Row));
    addresses.iter().any(|address| address.steps_by_one(Var::Row))
        && !addresses.iter().any(|address| address.steps_by_one(Var::Column) && differs_by_row(address))
}
