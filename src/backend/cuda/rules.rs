//! An NVIDIA GPU and its libraries as the compiler sees them.

use crate::{
    dtype::DType,
    ir::gpu::{Gpu, Team, Vectors},
    layout,
    target::{self, Factors, Filters, Heads, Libraries, Support, Target},
};

/// Tensor cores load this many halves at a time. Lines of another length or start make a matmul six times slower.
const LINE: usize = 8;
/// For the reductions of two workgroups, and what the driver sets aside for each.
const RESERVED_SHARED_BYTES: usize = 4 << 10;
/// With up to so many rows and at least so many terms, a matmul is best shared out along its sums.
const FEW_ROWS: usize = 64;
const LONG_SUM: usize = 256;
/// cuDNN stores the gradient of shared keys for each head and then sums it. With wide heads, only more keys than this repay that.
const FEW_KEYS: usize = 1024;

pub(crate) struct Rules {
    /// Its version, or zero without it.
    pub cudnn: usize,
    /// From sm_89 on.
    pub fp8: bool,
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
        adds_vectors: architecture >= 90,
        has_crews: architecture == 90,
        tensor_cores: match architecture {
            ..80 => None,
            90 => Some(Team::Warpgroup),
            _ => Some(Team::Subgroup),
        },
    };
    Target::of_gpu(gpu, rules)
}

/// The libraries give an `f32` product with few outputs to few multiprocessors. One with few terms too is all launch.
fn underfills(outputs: usize, terms: usize) -> bool {
    outputs <= 1 << 20 && outputs.saturating_mul(terms) >= 1 << 22
}

impl Libraries for Rules {
    fn matmul(&self, Factors { dtype, tf32, outputs, rows, terms, along_terms }: Factors) -> Support {
        let is_skinny = along_terms && rows <= FEW_ROWS && terms >= LONG_SUM && terms.is_multiple_of(4);
        match dtype {
            _ if dtype.is_half() || tf32 => Support::Aligned(LINE),
            DType::F32 if is_skinny && underfills(outputs, terms) => Support::Generated(1),
            _ => Support::Aligned(1),
        }
    }

    fn attention(&self, Heads { dtype, keys, features, are_grouped, is_gradient }: Heads) -> bool {
        // The oldest that the graphs have run on. Earlier ones need other masks, and sums that start at zero.
        let is_recent = self.cudnn >= 91400;
        let takes_keys = !is_gradient || keys.is_multiple_of(128) || self.cudnn > 91500;
        let is_slower = is_gradient && are_grouped && features > 64 && keys <= FEW_KEYS;
        is_recent && takes_keys && !is_slower && dtype.is_half() && features.is_multiple_of(LINE) && features <= 128
    }

    fn convolution(&self, filters: Filters<'_>) -> Support {
        let Filters { convolution, dtype, shape, outputs } = filters;
        let is_small = outputs.is_some_and(|outputs| underfills(outputs, layout::numel(&shape[1..])));
        match dtype.is_half() && convolution.groups == 1 {
            _ if convolution.is_depthwise(shape) => Support::Generated(1),
            _ if filters.are_shallow() => Support::None,

            _ if is_small && dtype == DType::F32 && !convolution.tf32 => Support::Generated(1),
            _ if self.cudnn == 0 => Support::None,
            true => Support::Aligned(LINE),
            false => Support::Aligned(1),
        }
    }

    /// A block takes a row, so short ones would leave its threads idle, and a few long ones the GPU.
    fn selects(&self, rows: usize, length: usize) -> bool {
        length >= 256 && (length <= 1 << 16 || rows >= 16) && rows.max(length) <= i32::MAX as usize
    }

    fn has_fp8(&self) -> bool {
        self.fp8
    }

    /// If cuFFT is missing, its calls are refused.
    fn has_fourier(&self) -> bool {
        true
    }

    fn scan_piece(&self, rows: usize, length: usize) -> Option<usize> {
        target::piece_of_long_scan(rows, length)
    }
}
