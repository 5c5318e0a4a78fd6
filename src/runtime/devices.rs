//! Choosing a [`Device`], and its methods that reach the device itself.

use super::engine::Engine;
use crate::{
    backend,
    device::{Device, Stats},
    dtype::DType,
    error::{Error, Result},
};
use std::{str::FromStr, sync::LazyLock};

impl Device {
    /// The device that `OXYFUSE_DEVICE` names; without that, the first that is usable of a CUDA GPU, a wgpu adapter
    /// that is a real GPU, and the CPU. If it has to pass over an NVIDIA GPU, it says why on standard error, once.
    ///
    /// # Panics
    /// If `OXYFUSE_DEVICE` names no device, or one that cannot be used.
    #[track_caller]
    pub fn best() -> Device {
        let Some(name) = std::env::var_os("OXYFUSE_DEVICE").filter(|name| !name.is_empty()) else {
            static FIRST_USABLE: LazyLock<Device> = LazyLock::new(Device::first_usable);
            return *FIRST_USABLE;
        };
        match name.to_string_lossy().parse().and_then(|device: Device| device.check().map(|()| device)) {
            Ok(device) => device,
            Err(error) => panic!("OXYFUSE_DEVICE: {error}"),
        }
    }

    fn first_usable() -> Device {
        let Err(error) = Device::Cuda(0).check() else { return Device::Cuda(0) };
        let device = match () {
            #[cfg(feature = "wgpu")]
            () if backend::wgpu::has_hardware() && Device::Wgpu(0).check().is_ok() => Device::Wgpu(0),
            () => Device::Cpu,
        };
        if backend::has_nvidia_gpu() {
            eprintln!("oxyfuse runs on {device}, which is slower, since {error}");
        }
        device
    }

    /// Why the device cannot be used (a feature that is off, no driver, a missing library), and how to get it.
    pub fn check(self) -> Result<()> {
        Engine::of(self).map(|_| ())
    }

    /// The hardware's name, such as `NVIDIA H200`.
    pub fn name(self) -> Result<String> {
        Engine::of(self).map(|engine| engine.machine.backend.name())
    }

    /// The dtype in which it multiplies large matrices fastest, for [`autocast`](crate::autocast): `BF16` on CUDA from sm_80 on,
    /// `F16` on other tensor cores, and otherwise `F32`. Training in `F16` needs a [`GradScaler`](crate::optim::GradScaler).
    pub fn fastest_dtype(self) -> Result<DType> {
        Ok(match Engine::of(self)?.machine.backend.target().gpu {
            Some(gpu) if gpu.tensor_cores.is_some() => DType::BF16,
            Some(gpu) if matches!(self, Device::Cuda(_)) || gpu.matrices.is_some() => DType::F16,
            _ => DType::F32,
        })
    }

    /// Waits for the work that reads, steps and [`realize`](crate::realize) have started, and gives any error that
    /// this thread's share of it met, unless a read or a step has given it already.
    pub fn synchronize(self) -> Result<()> {
        let engine = Engine::of(self)?;
        engine.wait().and_then(|()| engine.faults.take_unheard().map_or(Ok(()), Err))
    }

    /// Totals since the process began: all zero for a device that cannot be used.
    pub fn stats(self) -> Stats {
        Engine::of(self).map(Engine::stats).unwrap_or_default()
    }

    /// Past this many bytes in use, an allocation is [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub fn set_memory_limit(self, bytes: Option<usize>) {
        if let Ok(engine) = Engine::of(self) {
            engine.machine.pool.set_limit(bytes);
        }
    }

    pub(crate) fn has_f64(self) -> bool {
        Engine::of(self).is_ok_and(|engine| engine.machine.backend.target().f64)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Device> {
        let name = text.trim().to_ascii_lowercase();
        let (kind, index) = name.split_once(':').unwrap_or((&name, "0"));
        match (kind, index.parse()) {
            ("cpu", Ok(0)) => Ok(Device::Cpu),
            ("cuda", Ok(index)) => Ok(Device::Cuda(index)),
            ("wgpu", Ok(index)) => Ok(Device::Wgpu(index)),
            _ => Err(Error::UnknownDevice { name: text.to_owned() }),
        }
    }
}

/// For an allocation of the host's that is no tensor's.
pub(crate) fn out_of_host_memory(requested: usize) -> Error {
    let (device, in_use) = (Device::Cpu, Device::Cpu.stats().bytes_in_use);
    Error::OutOfMemory { device, requested, in_use, limit: None, needed_by: None }
}
