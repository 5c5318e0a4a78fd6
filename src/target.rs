//! A device as plain data: its limits, its costs, and what its libraries accept. Back ends write it, and the compiler
//! reads it, so plans for any device are made and tested without one.

use crate::{
    dtype::DType,
    ir::{flash::Tile, gpu::Gpu, op::Convolution},
};

#[derive(Clone, Copy)]
pub(crate) struct Target {
    /// `None` on a CPU, which runs kernel IR as it is, and whose results must not depend on its number of cores.
    pub gpu: Option<Gpu>,
    /// A launch takes as long as reading this many elements across the grain.
    pub launch_cost: usize,
    /// The memory that any plan may spend on saving launches, beyond what an eager run needs.
    pub spare_bytes: usize,
    /// A product of nearly twice this size is made in chunks of about this, if it need never be whole.
    pub chunk_bytes: usize,
    /// Steps that do not wait for each other run side by side.
    pub overlaps_steps: bool,
    /// Any number of threads can work on one scatter. Otherwise each takes its own columns of every row.
    pub atomic_scatters: bool,
    /// The longest row that stays in registers between its reductions.
    pub resident_row: usize,
    /// The most tensors that one kernel can read and write: at least five.
    pub kernel_tensors: usize,
    /// A longer block is several of the driver's buffers, each of this length, and nothing may lie across two.
    pub binding_bytes: usize,
    pub f64: bool,
    pub libraries: &'static dyn Libraries,
}

/// Which calls a device's libraries and hand-written kernels take. What they do not is decomposed.
pub(crate) trait Libraries: Sync {
    /// Never [`Support::None`]: a matmul has no decomposition.
    fn matmul(&self, factors: Factors) -> Support;
    fn attention(&self, _: Heads) -> bool {
        false
    }
    /// The tile of a hand-written kernel that takes any attention. A GPU's kernels are generated.
    fn attention_tile(&self) -> Option<Tile> {
        None
    }
    fn convolution(&self, filters: Filters<'_>) -> Support;
    /// Whether a convolution's output is as fast from a row-major weight, since that is packed in any case.
    fn packs_filters(&self) -> bool {
        false
    }
    /// The length of the pieces into which these rows should be cut, if one scan of each would leave the device idle.
    fn scan_piece(&self, rows: usize, length: usize) -> Option<usize>;
    /// Whether one rank of each of so many rows of this length is found faster than by sorting them.
    fn selects(&self, _: usize, _: usize) -> bool {
        false
    }
    /// Whether a sort can stop at the first few positions of each row.
    fn sorts_in_part(&self) -> bool {
        false
    }
    /// Whether it rounds to 8-bit floats, transposes them and multiplies them.
    fn has_fp8(&self) -> bool {
        false
    }
    fn has_fourier(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Support {
    None,
    /// Once the halves are cast to `f32`.
    Widened,
    /// It is much faster if the innermost size is a multiple of this.
    Aligned(usize),
    /// Likewise, by a kernel from the template of products.
    #[cfg_attr(not(any(test, feature = "cuda", feature = "wgpu")), expect(dead_code, reason = "the CPU has its own"))]
    Generated(usize),
}

/// A matmul's operands.
#[derive(Clone, Copy)]
#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "only cuBLASLt minds the sizes"))]
pub(crate) struct Factors {
    pub dtype: DType,
    pub tf32: bool,
    /// Of all the batch's results.
    pub outputs: usize,
    /// The rows of the first, and the terms of each sum.
    pub rows: usize,
    pub terms: usize,
    /// In both, the terms of a sum lie side by side.
    pub along_terms: bool,
}

/// One direction of an attention.
#[derive(Clone, Copy)]
#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "only cuDNN minds the sizes"))]
pub(crate) struct Heads {
    pub dtype: DType,
    pub keys: usize,
    pub features: usize,
    /// Several heads share their keys.
    pub are_grouped: bool,
    pub is_gradient: bool,
}

/// A convolution's weight.
#[derive(Clone, Copy)]
pub(crate) struct Filters<'a> {
    pub convolution: Convolution,
    pub dtype: DType,
    pub shape: &'a [usize],
    /// The elements of the output, if that is the part that is computed.
    #[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "only cuDNN minds the sizes"))]
    pub outputs: Option<usize>,
}

#[cfg(any(test, feature = "cuda", feature = "wgpu"))]
impl Filters<'_> {
    /// Tiles over channels are mostly wasted on an image's few. Its windows are stored instead if they are no larger than the
    /// output, or are patches that do not overlap.
    pub fn are_shallow(self) -> bool {
        let are_patches = (0..2).all(|axis| self.shape[2 + axis] <= self.convolution.stride[axis] as usize);
        let are_few = are_patches || crate::layout::numel(&self.shape[1..]) <= self.shape[0];
        self.convolution.groups == 1 && self.shape[1] < 4 && are_few
    }
}

#[cfg(any(test, feature = "cuda", feature = "wgpu"))]
impl Target {
    /// What GPUs have in common, with no limit on tensors.
    pub const fn of_gpu(gpu: Gpu, libraries: &'static dyn Libraries) -> Target {
        Target {
            gpu: Some(gpu),
            launch_cost: 1 << 17,
            spare_bytes: 8 << 20,
            chunk_bytes: 1 << 30,
            overlaps_steps: true,
            atomic_scatters: true,
            resident_row: gpu.resident_row(),
            kernel_tensors: usize::MAX,
            binding_bytes: usize::MAX,
            f64: true,
            libraries,
        }
    }
}

/// A scan that gives each row one subgroup or workgroup wants rows that are few and long in pieces.
#[cfg(any(test, feature = "cuda", feature = "wgpu"))]
pub(crate) fn piece_of_long_scan(rows: usize, length: usize) -> Option<usize> {
    const PIECE: usize = 1024;
    const FEW_ROWS: usize = 4096;
    (rows < FEW_ROWS && length > 4 * PIECE).then_some(PIECE)
}
