//! Vulkan, Metal and DirectX 12 through wgpu: generated WGSL, and a hand-written scan and sort.

mod adapter;
mod buffers;
mod custom;
mod dispatch;
mod executable;
pub(crate) mod expression;
mod library;
mod memory;
mod pipelines;
mod print;
mod rows;
pub(crate) mod rules;
mod shared;
mod steps;
mod stream;
mod tally;

pub(crate) use adapter::has_hardware;
#[cfg(test)]
pub(crate) use {adapter::Hardware, pipelines::module_of, steps::dispatches};

use super::{Backend, Fault, Readied};
use crate::{
    device::Device,
    error::{Error, Result},
    ir::{launch::Launches, plan::Plan},
    memory::{Address, Allocator},
    target::Target,
};
use adapter::Gpu;
use buffers::Buffers;
use pipelines::Pipelines;
use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};
use stream::Stream;

pub(super) struct Wgpu {
    device: Device,
    stream: &'static Stream,
    buffers: &'static Buffers,
    pipelines: Pipelines,
}

impl Wgpu {
    pub fn open(index: usize) -> Result<Wgpu> {
        let device = Device::Wgpu(index);
        let open = || {
            let gpu: &'static Gpu = Box::leak(Box::new(Gpu::open(index)?));
            let stream: &'static Stream = Box::leak(Box::new(Stream::new(gpu)?));
            Ok(Wgpu {
                device,
                stream,
                buffers: Box::leak(Box::new(Buffers::new(stream))),
                pipelines: Pipelines::new(gpu),
            })
        };
        open().map_err(|reason| Error::Unavailable { device, reason })
    }

    fn named<T>(&self, outcome: Result<T, String>) -> Result<T> {
        outcome.map_err(|reason| Error::Backend { device: self.device, reason })
    }
}

impl Backend for Wgpu {
    fn name(&self) -> String {
        self.stream.gpu.name.clone()
    }

    fn target(&self) -> Target {
        rules::target(self.stream.gpu.hardware)
    }

    fn allocator(&self) -> Box<dyn Allocator> {
        Box::new(self.buffers)
    }

    fn faults(&self) -> &[Fault] {
        &self.stream.faults
    }

    fn watch_faults(&self, entries: usize) {
        self.stream.watched_faults.fetch_max(entries, Ordering::Relaxed);
    }

    fn upload(&self, bytes: &[u8], to: Address) -> Result<()> {
        self.named(steps::require_room(bytes.len(), self.stream.gpu.hardware))?;
        if bytes.is_empty() { Ok(()) } else { self.named(self.stream.upload(bytes, self.buffers.find(to))) }
    }

    fn download(&self, from: Address, into: &mut [u8]) -> Result<()> {
        if into.is_empty() { Ok(()) } else { self.named(self.stream.download(self.buffers.find(from), into)) }
    }

    fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        if bytes > 0 {
            self.stream.copy(self.buffers.find(from), self.buffers.find(to), bytes);
        }
        Ok(())
    }

    fn clear(&self, at: Address, bytes: usize) -> Result<()> {
        self.named(steps::require_room(bytes, self.stream.gpu.hardware))?;
        self.stream.clear(self.buffers.find(at), bytes);
        Ok(())
    }

    fn compile(&'static self, plan: &Arc<Plan>, launches: Launches) -> Result<Readied> {
        Ok(Readied::Executable(Box::new(self.named(executable::Compiled::new(self, plan, &launches))?)))
    }

    fn kernels_compiled(&self) -> u64 {
        self.pipelines.compiled()
    }

    fn wait(&self) -> Result<()> {
        self.named(self.stream.wait())
    }

    fn pace(&self, mark: u64) -> Result<u64> {
        self.named(self.stream.pace(mark))
    }

    fn time(&self, launch: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let mut launched = Ok(());
        let time = self.stream.time(|| launched = launch());
        launched.and(self.named(time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs an adapter"]
    fn a_lost_device_is_an_error() {
        let wgpu = Wgpu::open(0).unwrap();
        let address = wgpu.allocator().allocate(256).unwrap();
        wgpu.upload(&[7; 5], address).unwrap();
        wgpu.stream.gpu.device.destroy();
        let errors =
            [wgpu.wait(), wgpu.download(address, &mut [0; 5]), wgpu.upload(&[7], address), wgpu.pace(0).map(drop)];
        assert!(errors.iter().all(|error| matches!(error, Err(Error::Backend { .. }))), "{errors:?}");
    }

    #[test]
    #[ignore = "needs an adapter"]
    fn a_block_can_be_longer_than_a_binding_but_a_tensor_cannot() {
        let wgpu = Wgpu::open(0).unwrap();
        let longest = wgpu.target().binding_bytes;
        let (address, mut read) = (wgpu.allocator().allocate(longest + 256).unwrap(), [0; 3]);
        wgpu.upload(&[1, 2, 3], address + longest as Address).unwrap();
        wgpu.download(address + longest as Address, &mut read).unwrap();
        assert_eq!(read, [1, 2, 3]);
        let message = wgpu.upload(&vec![0; longest + 1], address).unwrap_err().to_string();
        assert!(message.contains(&format!("{} bytes is larger than the {longest} bytes", longest + 1)), "{message}");
        wgpu.allocator().free(address, longest + 256);
    }
}
