//! What runs a plan. Each back end does its work in the order that it was given.

pub(crate) mod collective;
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(all(test, not(feature = "cuda")))]
#[path = "cuda/rules.rs"]
pub(crate) mod cuda_rules;
#[cfg(test)]
pub(crate) mod interpret;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

#[cfg(all(test, feature = "cuda"))]
pub(crate) use cuda::rules as cuda_rules;

use crate::{
    device::Device,
    error::Result,
    ir::{
        launch::Launches,
        plan::{Plan, Refusal, Slice},
    },
    memory::{Address, Allocator},
    target::Target,
};
use collective::{Communicator, Rendezvous};
use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

/// Each op that indexes has an entry of its own while its plan runs, so a kernel must report each op's bad index.
pub(crate) const FAULT_ENTRIES: usize = 1 << 16;

/// A kernel that meets a bad index writes it to `index`, and then the low half of its ticket to `site`. The high half
/// chooses the entry.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Fault {
    pub site: AtomicU64,
    pub index: AtomicU64,
}

pub(crate) trait Backend: Send + Sync {
    fn name(&self) -> String;
    fn target(&self) -> Target;
    fn allocator(&self) -> Box<dyn Allocator>;
    fn faults(&self) -> &[Fault];
    /// From now on, kernels may report to this many of the first entries.
    fn watch_faults(&self, _entries: usize) {}
    /// Work is done by the thread that gives it, before the call returns. Several may do so at once, and nothing is captured.
    fn is_synchronous(&self) -> bool {
        false
    }

    fn upload(&self, bytes: &[u8], to: Address) -> Result<()>;
    /// Shows a synchronous device's bytes where they lie. Nothing may write to them meanwhile.
    fn show(&self, _from: Address, _bytes: usize, _look: &mut dyn FnMut(&[u8])) {
        unreachable!("its memory is not the host's")
    }
    /// Returns once the bytes have arrived.
    fn download(&self, from: Address, into: &mut [u8]) -> Result<()>;
    /// Waits for the bits that a graph posts, and not for the rest of it. `None` if they must be downloaded after all.
    fn receive(&self, _: Post) -> Option<u32> {
        None
    }
    fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()>;
    /// Writes zeros, with no kernel.
    fn clear(&self, at: Address, bytes: usize) -> Result<()>;

    /// Readies every step, while other plans run.
    fn compile(&'static self, plan: &Arc<Plan>, launches: Launches) -> Result<Readied>;
    fn kernels_compiled(&self) -> u64;

    /// Waits for all the work given so far.
    fn wait(&self) -> Result<()>;
    /// Marks the end of a plan, and waits until at most two are unfinished. Gives a mark that has been passed, or zero.
    fn pace(&self, mark: u64) -> Result<u64>;
    /// The device's time for the work that `launch` gives it.
    fn time(&self, launch: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;

    /// Has all further work follow the collectives that have started.
    fn follow_collectives(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for the other ranks.
    fn join(&'static self, _: &Rendezvous) -> Result<Box<dyn Communicator>> {
        unreachable!("a rank's device is one that can communicate")
    }
}

pub(crate) enum Readied {
    Executable(Box<dyn Executable>),
    /// All the calls that a library turned down.
    #[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "only NVIDIA's libraries refuse"))]
    Refused(Vec<Refusal>),
}

pub(crate) trait Executable: Send + Sync {
    /// About how much of the host's memory it holds, beside the plan.
    fn host_bytes(&self) -> usize;
    /// Memory that the back end needs beside the plan's own.
    fn scratch_bytes(&self) -> usize;
    fn launch(&self, step: usize, bindings: &Bindings) -> Result<()>;
    /// All the steps as one launch, fixed to these addresses. It may overwrite temporaries and fresh outputs.
    fn capture(&self, bindings: &Bindings) -> Result<Box<dyn Captured>>;
}

pub(crate) trait Captured: Send {
    fn launch(&self) -> Result<Option<Post>>;
}

/// One launch's promise to send the plan's [`Plan::signal`] to the host as soon as it is computed.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA posts"))]
pub(crate) struct Post(u32);

/// Where a plan's buffers are in one run. Each is as large as the plan says, and lives until the run is over.
#[derive(Clone)]
pub(crate) struct Bindings {
    pub buffers: Vec<Address>,
    #[cfg_attr(not(any(test, feature = "cuda", feature = "wgpu")), expect(dead_code, reason = "the CPU needs none"))]
    pub scratch: Address,
}

impl Bindings {
    pub fn address(&self, slice: Slice) -> Address {
        self.buffers[slice.buffer] + slice.offset as Address
    }
}

/// The device of a rank, which is then ready to be opened.
pub(crate) fn device_for(rendezvous: &Rendezvous) -> Device {
    #[cfg(feature = "cuda")]
    return Device::Cuda(cuda::ordinal_for(rendezvous));
    #[cfg(not(feature = "cuda"))]
    Device::Cuda(rendezvous.local_rank)
}

/// Whether this build could use an NVIDIA GPU of this machine, given the right driver and libraries.
pub(crate) fn has_nvidia_gpu() -> bool {
    #[cfg(feature = "cuda")]
    return cuda::has_gpu();
    #[cfg(not(feature = "cuda"))]
    false
}

pub(crate) fn open(device: Device) -> Result<Box<dyn Backend>> {
    match device {
        Device::Cpu => Ok(Box::new(cpu::Cpu::new())),
        #[cfg(feature = "cuda")]
        Device::Cuda(ordinal) => Ok(Box::new(cuda::Cuda::open(ordinal)?)),
        #[cfg(feature = "wgpu")]
        Device::Wgpu(index) => Ok(Box::new(wgpu::Wgpu::open(index)?)),
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        _ => {
            let feature = if let Device::Cuda(_) = device { "cuda" } else { "wgpu" };
            let reason = format!("oxyfuse was built without its `{feature}` feature; turn that on in Cargo.toml");
            Err(crate::error::Error::Unavailable { device, reason })
        }
    }
}
