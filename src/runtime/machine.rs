//! A device's back end, and its memory.

use crate::{
    backend::{self, Backend},
    device::Device,
    error::Result,
    memory::Pool,
};
use parking_lot::RwLock;

pub(super) struct Machine {
    pub device: Device,
    pub backend: Box<dyn Backend>,
    pub pool: Pool,
    /// Read while a plan is compiled, and written while one is captured: a library that is starting up may wait for the
    /// whole device, which would spoil the capture and its timing.
    pub compiling: RwLock<()>,
}

impl Machine {
    /// It stays open until the process ends.
    pub fn open(device: Device) -> Result<&'static Machine> {
        let backend = backend::open(device)?;
        let pool = Pool::new(device, backend.allocator());
        Ok(Box::leak(Box::new(Machine { device, backend, pool, compiling: RwLock::default() })))
    }
}
