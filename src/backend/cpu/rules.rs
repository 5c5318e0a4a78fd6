//! The CPU as the compiler sees it.

use crate::{
    ir::flash::Tile,
    target::{Factors, Filters, Libraries, Support, Target},
};

pub(crate) const TARGET: Target = Target {
    gpu: None,
    launch_cost: 0,
    spare_bytes: 1 << 20,
    chunk_bytes: 64 << 20,
    overlaps_steps: false,
    atomic_scatters: false,
    resident_row: 16384,
    kernel_tensors: usize::MAX,
    binding_bytes: usize::MAX,
    f64: true,
    libraries: &Rules,
};

/// Whole register blocks of queries, and the widest panel of keys.
pub(crate) const ATTENTION_TILE: Tile = Tile { kept: 48, walked: 64 };

struct Rules;

impl Libraries for Rules {
    /// Halves are converted a tile at a time.
    fn matmul(&self, _: Factors) -> Support {
        Support::Aligned(1)
    }

    fn attention_tile(&self) -> Option<Tile> {
        Some(ATTENTION_TILE)
    }

    fn convolution(&self, Filters { convolution, dtype, shape, .. }: Filters<'_>) -> Support {
        match convolution.groups as usize {
            // With one filter to a group of several channels, the decomposition reduces the windows as it reads them.
            groups if groups > 1 && groups == shape[0] && shape[1] > 1 => Support::None,
            _ if dtype.is_half() => Support::Widened,
            _ => Support::Aligned(1),
        }
    }

    fn packs_filters(&self) -> bool {
        true
    }

    fn selects(&self, _: usize, _: usize) -> bool {
        true
    }

    fn sorts_in_part(&self) -> bool {
        true
    }

    fn has_fourier(&self) -> bool {
        cfg!(feature = "linalg")
    }

    fn scan_piece(&self, _: usize, _: usize) -> Option<usize> {
        None
    }
}
