//! Gives buffers addresses. A block that is longer than one binding, as an arena may be, is several buffers.

use super::{adapter::Gpu, stream::Stream};
use crate::memory::{Address, Allocator};
use parking_lot::RwLock;
use std::collections::BTreeMap;
use wgpu::BufferUsages;

pub(super) struct Buffers {
    stream: &'static Stream,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    by_start: BTreeMap<Address, wgpu::Buffer>,
    /// Addresses are never reused, so a bind group that was made for some is good for as long as they are seen.
    end: Address,
}

impl Buffers {
    pub fn new(stream: &'static Stream) -> Buffers {
        Buffers { stream, table: RwLock::default() }
    }

    /// The buffer that holds this address, and the offset in it.
    pub fn find(&self, address: Address) -> (wgpu::Buffer, u64) {
        let table = self.table.read();
        let (start, buffer) = table.by_start.range(..=address).next_back().expect("the address is in a live block");
        (buffer.clone(), address - start)
    }
}

fn create(gpu: &Gpu, bytes: usize) -> Option<Vec<wgpu::Buffer>> {
    let (longest, usage) =
        (gpu.hardware.binding_bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
    (0..bytes).step_by(longest).map(|start| gpu.buffer(longest.min(bytes - start), usage).ok()).collect()
}

impl Allocator for &'static Buffers {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        // Uploads and reads hold memory until their work is done.
        let gpu = self.stream.gpu;
        let buffers = create(gpu, bytes).or_else(|| self.stream.wait().ok().and_then(|()| create(gpu, bytes)))?;
        let table = &mut *self.table.write();
        let address = table.end;
        for buffer in buffers {
            let start = table.end;
            table.end += buffer.size();
            table.by_start.insert(start, buffer);
        }
        Some(address)
    }

    fn free(&self, address: Address, bytes: usize) {
        // A buffer's memory goes back at once only if no work still uses it. A failure shows at the next call.
        let _ = self.stream.wait();
        let mut table = self.table.write();
        for start in (address..address + bytes as Address).step_by(self.stream.gpu.hardware.binding_bytes) {
            // Dropping it would leave the memory to any bind group that is still cached.
            table.by_start.remove(&start).inspect(|buffer| buffer.destroy());
        }
    }
}
