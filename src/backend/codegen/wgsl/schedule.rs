//! How a kernel's domain is dealt out to the threads of workgroups.

use crate::ir::kernel::{Domain, Kernel};

/// The threads of a workgroup: the most that every adapter allows.
pub(crate) const THREADS: usize = 256;
/// This many neighbouring threads make a dense access.
const DENSE_WIDTH: usize = 32;
/// Fewer elements than this gain nothing from vectors, whose kernels take longer to compile.
const FEW_ELEMENTS: usize = 2048;
/// With fewer vectors than this a GPU has threads to spare, so each takes just one.
const SPARE_THREADS: usize = 1 << 17;
/// In a general kernel, a longer row gets a workgroup to itself.
const SHORT_ROW: usize = 1024;

/// A workgroup is rows of `width` threads, and each thread holds `unroll` vectors of `lanes` elements at a time.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    /// One or four.
    pub lanes: usize,
    pub unroll: usize,
    /// A power of two.
    pub width: usize,
    /// A row is too long for registers, so each pass loops along it.
    pub loops: bool,
}

impl Schedule {
    pub const SCALAR: Schedule = Schedule { lanes: 1, unroll: 1, width: THREADS, loops: false };

    pub fn new(kernel: &Kernel, extent: usize) -> Schedule {
        if kernel.is_dynamic() {
            return Schedule::general(kernel);
        }
        // Neighbouring threads then add to neighbouring addresses, which the memory system merges.
        let scatters = kernel.scatters();
        let Domain::Rows { columns, chunks } = kernel.domain else {
            return Schedule { lanes: if scatters || extent < FEW_ELEMENTS { 1 } else { 4 }, ..Schedule::SCALAR };
        };
        let lanes = if columns % 4 == 0 && extent * columns >= FEW_ELEMENTS { 4 } else { 1 };
        let vectors = columns / lanes;
        let narrowest = vectors.next_power_of_two().min(DENSE_WIDTH);
        if !kernel.reduces_rows() {
            return Schedule { lanes, width: narrowest, ..Schedule::SCALAR };
        }
        // Column partials take registers of their own.
        let wanted = match chunks {
            _ if extent * vectors < SPARE_THREADS => 1,
            Some(_) => 2,
            None => 4,
        };
        let width = vectors.div_ceil(wanted).next_power_of_two().clamp(narrowest, THREADS);
        let loops = chunks.is_none() && vectors > 4 * width;
        Schedule { lanes, unroll: if loops { 1 } else { vectors.div_ceil(width) }, width, loops }
    }

    fn general(kernel: &Kernel) -> Schedule {
        match kernel.domain {
            Domain::Flat => Schedule::SCALAR,
            Domain::Rows { .. } if !kernel.reduces_rows() => Schedule { width: DENSE_WIDTH, ..Schedule::SCALAR },
            Domain::Rows { columns, chunks: Some(_) } => {
                Schedule { unroll: columns.div_ceil(THREADS).next_power_of_two(), ..Schedule::SCALAR }
            }
            Domain::Rows { columns, chunks: None } => Schedule {
                width: if columns <= SHORT_ROW { DENSE_WIDTH } else { THREADS },
                loops: true,
                ..Schedule::SCALAR
            },
        }
    }

    pub fn height(self) -> usize {
        THREADS / self.width
    }
}
