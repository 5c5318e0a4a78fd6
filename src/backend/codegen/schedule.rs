//! How a kernel's domain is dealt out to threads.

use crate::ir::{
    index::{Atom, Index, Var},
    kernel::{Domain, Effect, Instr, Kernel, Uniformity},
    plan::Item,
};

/// The longest row that a block keeps in registers.
pub(crate) const RESIDENT_ROW: usize = 8192;
const BLOCK: usize = 256;
const LARGEST_BLOCK: usize = 1024;
/// Two of these share a multiprocessor, so that one loads its row while the other computes.
const LOOPING_BLOCK: usize = 512;
const WARP: usize = 32;
/// In a general kernel, a longer row gets a block to itself.
const SHORT_ROW: usize = 1024;
/// With fewer vectors than this a GPU has threads to spare, so each takes just one.
const SPARE_THREADS: usize = 1 << 17;

/// A block is `height` rows of `width` threads, and each thread holds `unroll` vectors of `lanes` elements at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    pub lanes: usize,
    pub unroll: usize,
    pub width: usize,
    pub height: usize,
    /// A row is too long for registers, so each pass loops along it.
    pub loops: bool,
    /// Rows lie next to each other in memory, so neighbouring threads take neighbouring rows.
    pub across: bool,
    /// Some index does not fit 32 bits.
    pub wide: bool,
}

impl Schedule {
    pub fn new(kernel: &Kernel, items: &[Item]) -> Schedule {
        let (lanes, wide) = (if kernel.is_dynamic() { 1 } else { lanes(kernel) }, needs_64_bits(kernel, items));
        let flat = Schedule { lanes, unroll: 1, width: BLOCK, height: 1, loops: false, across: false, wide };
        let Domain::Rows { columns, chunks } = kernel.domain else { return flat };
        if kernel.is_dynamic() {
            let width = match chunks {
                _ if !kernel.reduces_rows() => WARP,
                None if columns <= SHORT_ROW => WARP,
                Some(_) if columns <= SHORT_ROW => BLOCK,
                _ => LARGEST_BLOCK,
            };
            let is_resident = chunks.is_some() && kernel.reduces_rows();
            let unroll = if is_resident {
                columns.div_ceil(width).next_power_of_two()
            } else if chunks.is_some() {
                1
            } else {
                4
            };
            return Schedule { unroll, width, height: (BLOCK / width).max(1), loops: chunks.is_none(), ..flat };
        }
        let rows: usize = items.iter().map(|item| item.extent).sum();
        if kernel.reduces_rows() && columns > RESIDENT_ROW {
            let width = if rows * LARGEST_BLOCK < SPARE_THREADS { LARGEST_BLOCK } else { LOOPING_BLOCK };
            let loads = kernel.values.iter().filter(|value| matches!(value.instr, Instr::Load { .. }));
            let loads = loads.filter(|value| value.uniformity == Uniformity::Element).count().max(1);
            return Schedule { unroll: (32 / (lanes * loads)).clamp(1, 8), width, loops: true, ..flat };
        }
        let lanes = lanes.min(1 << columns.trailing_zeros());
        let vectors = columns / lanes;
        if chunks.is_none() && rows >= 8 && columns <= 2048 && reads_across_rows(kernel) {
            let height = if rows * vectors >= 8 * SPARE_THREADS && columns <= 512 { WARP } else { 8 };
            let width =
                columns.div_ceil(4).min(vectors).next_power_of_two().clamp(WARP / height, LARGEST_BLOCK / height);
            return Schedule { lanes, unroll: vectors.div_ceil(width), width, height, across: true, ..flat };
        }
        let (width, unroll) = if vectors <= WARP {
            (vectors.next_power_of_two(), 1)
        } else if kernel.reduces_rows() {
            // Column partials take registers of their own.
            let elements = if rows * vectors < SPARE_THREADS {
                1
            } else if chunks.is_some() {
                8
            } else {
                16
            };
            let narrowest = vectors.div_ceil(elements.max(lanes) / lanes).next_multiple_of(WARP).min(LARGEST_BLOCK);
            let width = least_idle(vectors, (narrowest..=(2 * narrowest).min(LARGEST_BLOCK)).step_by(WARP));
            (width, vectors.div_ceil(width))
        } else {
            (least_idle(vectors, [128, 96, 64, 32].into_iter()), 1)
        };
        Schedule { lanes, unroll, width, height: (BLOCK / width).max(1), ..flat }
    }

    pub fn threads(&self) -> usize {
        self.width * self.height
    }
}

/// The first of the widths that leaves the fewest threads without a vector.
fn least_idle(vectors: usize, widths: impl Iterator<Item = usize>) -> usize {
    widths.min_by_key(|&width| vectors.next_multiple_of(width)).unwrap_or(WARP)
}

/// Whether some access steps by one element from row to row, and none that differs by row does so along the row.
fn reads_across_rows(kernel: &Kernel) -> bool {
    let loads = kernel.values.iter().filter_map(|value| match &value.instr {
        Instr::Load { address, .. } => Some(address),
        _ => None,
    });
    let addresses = loads.chain(kernel.stores.iter().map(|store| &store.address));
    let addresses: Vec<&Index> = addresses.filter(|address| address.uses(Var::Column)).collect();
    let follows = |atom: &Atom, var: Var| match atom {
        Atom::Var(own, _) => *own == var,
        Atom::Mod(operand, _) => operand.uses(var),
        _ => false,
    };
    let steps_by_one = |address: &Index, var| address.terms.iter().any(|(atom, step)| *step == 1 && follows(atom, var));
    let differs_by_row = |address: &Index| address.terms.iter().any(|(atom, _)| follows(atom, Var::Row));
    addresses.iter().any(|address| steps_by_one(address, Var::Row))
        && !addresses.iter().any(|address| steps_by_one(address, Var::Column) && differs_by_row(address))
}

/// As many as make the widest element's access 16 bytes.
fn lanes(kernel: &Kernel) -> usize {
    // Neighbouring threads then add to neighbouring addresses, which the memory system merges.
    if kernel.scatters() {
        return 1;
    }
    let loads = kernel.values.iter().filter(|value| value.uniformity == Uniformity::Element).filter_map(|value| {
        match &value.instr {
            Instr::Load { argument, address } => {
                address.in_lanes(2).along_lanes(|_| false).is_some_and(|(_, step)| step == 1).then_some(*argument)
            }
            _ => None,
        }
    });
    let stores = kernel.stores.iter().filter(|store| store.effect == Effect::Element).map(|store| store.argument);
    let widest = loads.chain(stores).map(|argument| kernel.arguments[argument].size()).max();
    widest.map_or(1, |size| (16 / size).min(8))
}

pub(super) fn needs_64_bits(kernel: &Kernel, items: &[Item]) -> bool {
    /// Leaves room for the last block's overhang.
    const LIMIT: i64 = (1 << 31) - (1 << 20);
    fn is_large(index: &Index) -> bool {
        let magnitude = |(atom, coefficient): &(Atom, i64)| {
            let (least, most) = Index::from(atom.clone()).range();
            least.abs().max(most.abs()).max(1) * coefficient.abs()
        };
        let has_large_operand =
            |(atom, _): &(Atom, i64)| atom.operand().is_some_and(|(operand, n)| n > LIMIT || is_large(operand));
        index.constant.abs() + index.terms.iter().map(magnitude).sum::<i64>() > LIMIT
            || index.terms.iter().any(has_large_operand)
    }
    let columns = if let Domain::Rows { columns, .. } = kernel.domain { columns } else { 1 };
    let mut indices = kernel.values.iter().filter_map(|value| value.instr.index());
    items.iter().any(|item| (item.extent * columns) as i64 > LIMIT)
        || indices.any(is_large)
        || kernel.stores.iter().any(|store| is_large(&store.address))
}
