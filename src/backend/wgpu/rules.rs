//! An adapter and its kernels as the compiler sees them.

use super::{
    adapter::Hardware,
    dispatch::{OWN_BINDINGS, THREADS},
};
use crate::{
    ir::gpu::{Gpu, Vectors},
    target::{self, Factors, Filters, Libraries, Support, Target},
};

pub(crate) fn target(hardware: Hardware) -> Target {
    let gpu = Gpu {
        multiprocessors: hardware.multiprocessors,
        workgroup: THREADS,
        subgroup: hardware.subgroup.min(32),
        shared_bytes: hardware.workgroup_bytes,
        scratchpad_bytes: 0,
        cache_bytes: None,
        vectors: Vectors::Four,
        pointers: false,
        wide_multiply: false,
        unrolls: false,
        tensor_cores: None,
        matrices: hardware.matrices,
        adds_vectors: false,
        has_crews: false,
    };
    Target {
        kernel_tensors: hardware.storage_bindings - OWN_BINDINGS,
        binding_bytes: hardware.binding_bytes,
        f64: hardware.f64,
        ..Target::of_gpu(gpu, &Rules)
    }
}

struct Rules;

impl Libraries for Rules {
    fn matmul(&self, factors: Factors) -> Support {
        Support::Generated(if factors.dtype.is_half() { 8 } else { 1 })
    }

    fn convolution(&self, filters: Filters<'_>) -> Support {
        if filters.are_shallow() { Support::None } else { Support::Generated(1) }
    }

    fn scan_piece(&self, rows: usize, length: usize) -> Option<usize> {
        target::piece_of_long_scan(rows, length)
    }
}
