//! An NVIDIA GPU and its libraries as the compiler sees them.

use crate::{
    dtype::DType,
    ir::gpu::{Gpu, Team, Vectors},
    target::{self, Filters, Heads, Libraries, Support, Target},
};

/// Tensor cores load this many halves at a time. Lines of another length or start make a matmul six times slower.
const LINE: usize = 8;
/// For the reductions of two workgroups, and what the driver sets aside for each.
const RESERVED_SHARED_BYTES: usize = 4 << 10;

pub(crate) struct Rules {
    /// Its version, or zero without it.
    pub cudnn: usize,
}

pub(crate) const fn target(
    architecture: u32,
    multiprocessors: usize,
    shared_bytes: usize,
    cache_bytes: usize,
    rules: &'static Rules,
) -> Target {
    let gpu = Gpu {
        multiprocessors,
        workgroup: 1024,
        subgroup: 32,
        shared_bytes,
        scratchpad_bytes: shared_bytes - RESERVED_SHARED_BYTES,
        // A large GPU's cache has two halves, and what is read through both is kept in both.
        cache_bytes: Some(cache_bytes / 2),
        vectors: Vectors::Bytes16,
        pointers: true,
        wide_multiply: true,
        unrolls: true,
        matrices: None,
        product_library: true,
        tensor_cores: match architecture {
            ..80 => None,
            90 => Some(Team::Warpgroup),
            _ => Some(Team::Subgroup),
        },
    };
    Target::of_gpu(gpu, rules)
}

impl Libraries for Rules {
    fn matmul(&self, dtype: DType, tf32: bool) -> Support {
        Support::Aligned(if dtype.is_half() || tf32 { LINE } else { 1 })
    }

    fn attention(&self, Heads { dtype, keys, features, is_gradient }: Heads) -> bool {
        // The oldest that the graphs have run on. Earlier ones need other masks, and sums that start at zero.
        let is_recent = self.cudnn >= 91400;
        let takes_keys = !is_gradient || keys.is_multiple_of(128) || self.cudnn > 91500;
        is_recent && takes_keys && dtype.is_half() && features.is_multiple_of(LINE) && features <= 128
    }

    fn convolution(&self, filters: Filters<'_>) -> Support {
        match filters.dtype.is_half() && filters.convolution.groups == 1 {
            _ if self.cudnn == 0 || filters.are_shallow() => Support::None,
            true => Support::Aligned(LINE),
            false => Support::Aligned(1),
        }
    }

    fn scan_piece(&self, rows: usize, length: usize) -> Option<usize> {
        target::piece_of_long_scan(rows, length)
    }
}
