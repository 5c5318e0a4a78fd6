//! Where a tensor lives, and what a device has done so far.

use std::fmt;

/// Where a tensor lives and its ops run.
///
/// Parses from and prints as `cpu`, `cuda`, `cuda:1`, `wgpu`, `wgpu:1`. Every variant exists in every build.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The processor, on all its cores.
    Cpu,
    /// An NVIDIA GPU, by its CUDA ordinal.
    Cuda(usize),
    /// A Vulkan, Metal or DirectX 12 adapter, by its place in the list of adapters: GPUs first, software last.
    Wgpu(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.pad("cpu"),
            Device::Cuda(0) => f.pad("cuda"),
            Device::Wgpu(0) => f.pad("wgpu"),
            Device::Cuda(index) => f.pad(&format!("cuda:{index}")),
            Device::Wgpu(index) => f.pad(&format!("wgpu:{index}")),
        }
    }
}

/// A device's totals since the process began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Kernels and library calls started, replayed ones included.
    pub launches: u64,
    /// Kernels compiled. One that came from a cache does not count.
    pub kernels_compiled: u64,
    /// Misses of the plan cache.
    pub plans_built: u64,
    /// Calls that cuBLASLt or cuDNN turned down as a plan was built. Each runs as slower, simpler ops.
    pub calls_refused: u64,
    /// Plans started as one captured graph.
    pub graph_replays: u64,
    /// Blocks of memory asked of the driver or the system, as opposed to reused.
    pub allocations: u64,
    /// Bytes that tensors and captured graphs hold now.
    pub bytes_in_use: usize,
    /// The most that `bytes_in_use` has been, the temporaries of running plans included.
    pub peak_bytes: usize,
    /// About how much of the host's memory the cached plans hold now, their executables included.
    pub plan_cache_bytes: usize,
}
