//! Proves to each read that all the work before it ended.
//!
//! wgpu counts a command buffer that Metal killed as done, and a submission is several: one for its writes, one for each
//! run of copies and one for each pass. So each ends by leaving a mark, a dispatch at the end of each pass adds the marks
//! up, and a read brings the sum along. A missed mark leaves it short for good.
//!
//! Vulkan and DirectX 12 run nothing more after a failure. There the sum stays at one, its arrival is the proof, and a
//! step pays nothing.

use super::adapter::Gpu;
use wgpu::BufferUsages;

pub(super) const RECEIPT_BYTES: usize = size_of::<u32>();
const ONE: [u8; 4] = 1u32.to_le_bytes();
/// The offsets of the kernel's fields.
const SUM: u64 = 0;
const WRITTEN: u64 = 4;
const COPIED: u64 = 8;

const KERNEL: &str = "
struct Tally { sum: u32, written: u32, copied: u32 }
@group(0) @binding(0) var<storage, read_write> tally: Tally;
@compute @workgroup_size(1) fn add_up() { tally = Tally(tally.sum + tally.written + tally.copied + 1u, 0u, 0u); }";

pub(super) struct Tally {
    gpu: &'static Gpu,
    table: wgpu::Buffer,
    /// Only where work can be skipped.
    adder: Option<Adder>,
    /// The sum, once the marks that have been asked for are added.
    due: u32,
    /// Since the last pass; likewise `has_copies`.
    has_writes: bool,
    has_copies: bool,
}

struct Adder {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    one: wgpu::Buffer,
}

impl Tally {
    pub fn new(gpu: &'static Gpu) -> Result<Tally, String> {
        let table = gpu.buffer(12, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        gpu.queue.write_buffer(&table, SUM, &ONE);
        let adder = gpu.skips_work.then(|| Adder::new(gpu, &table)).transpose()?;
        Ok(Tally { gpu, table, adder, due: 1, has_writes: false, has_copies: false })
    }

    /// What a receipt of the latest submission must hold.
    pub fn due(&self) -> [u8; RECEIPT_BYTES] {
        self.due.to_le_bytes()
    }

    /// Comes after the last of a submission's writes.
    pub fn note_writes(&mut self) {
        if self.adder.is_some() {
            self.gpu.queue.write_buffer(&self.table, WRITTEN, &ONE);
            self.has_writes = true;
        }
    }

    pub fn note_copies(&mut self) {
        self.has_copies = self.adder.is_some();
    }

    /// Encodes a compute pass.
    pub fn pass(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
        dispatch: impl FnOnce(&mut wgpu::ComputePass<'_>),
    ) {
        if let Some(adder) = self.adder.as_ref().filter(|_| self.has_copies) {
            encoder.copy_buffer_to_buffer(&adder.one, 0, &self.table, COPIED, ONE.len() as u64);
        }
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        dispatch(&mut pass);
        if let Some(adder) = &self.adder {
            pass.set_pipeline(&adder.pipeline);
            pass.set_bind_group(0, &adder.bind_group, &[]);
            pass.dispatch_workgroups(1, 1, 1);
            self.due = self.due.wrapping_add(1 + u32::from(self.has_writes) + u32::from(self.has_copies));
            (self.has_writes, self.has_copies) = (false, false);
        }
    }

    /// Ends a submission. The place of a receipt must hold zeros.
    pub fn close(&mut self, encoder: &mut wgpu::CommandEncoder, receipt: Option<(wgpu::Buffer, u64)>) {
        if self.has_writes || self.has_copies {
            self.pass(encoder, None, |_| ());
        }
        if let Some((buffer, offset)) = receipt {
            encoder.copy_buffer_to_buffer(&self.table, SUM, &buffer, offset, RECEIPT_BYTES as u64);
        }
    }

    #[cfg(test)]
    pub fn undo_marks(&self) {
        self.gpu.queue.write_buffer(&self.table, WRITTEN, &[0; 8]);
    }
}

impl Adder {
    fn new(gpu: &Gpu, table: &wgpu::Buffer) -> Result<Adder, String> {
        let one = gpu.buffer(ONE.len(), BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        gpu.queue.write_buffer(&one, 0, &ONE);
        gpu.attempt(|| {
            let source = wgpu::ShaderSource::Wgsl(KERNEL.into());
            let pipeline = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &gpu.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            });
            let bind_group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &[wgpu::BindGroupEntry { binding: 0, resource: table.as_entire_binding() }],
            });
            Adder { pipeline, bind_group, one }
        })
    }
}
