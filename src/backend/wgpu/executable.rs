//! A plan's dispatches with their pipelines, ready to launch one by one or all together.

use super::{Wgpu, dispatch::Binding, pipelines::Pipeline, steps, stream::Launch};
use crate::{
    backend::{Bindings, Captured, Executable, Post},
    error::Result,
    ir::{
        launch::Launches,
        plan::{Allocation, Plan},
    },
    memory::{ALIGNMENT, Address},
};
use parking_lot::Mutex;
use std::{num::NonZero, ops::Range, sync::Arc};
use wgpu::BufferUsages;

/// A binding holds a whole number of the widest vectors. Every storage has room for that.
const VECTOR_BYTES: usize = 16;

struct Prepared {
    pipeline: Pipeline,
    /// Its bytes among the plan's parameters.
    parameters: Range<usize>,
    bindings: Vec<Binding>,
    groups: u32,
    /// The latest launch, and the addresses that its bind group was made for.
    latest: Mutex<Option<(Vec<Address>, Arc<Launch>)>>,
}

pub(super) struct Compiled {
    wgpu: &'static Wgpu,
    plan: Arc<Plan>,
    steps: Vec<Vec<Prepared>>,
    /// Those of every dispatch. They depend on the plan alone, so they are written once.
    parameters: wgpu::Buffer,
}

impl Compiled {
    pub fn new(wgpu: &'static Wgpu, plan: &Arc<Plan>, launches: &Launches) -> Result<Compiled, String> {
        let gpu = wgpu.stream.gpu;
        let dispatches = steps::dispatches(plan, launches, gpu.hardware)?;
        let mut pipelines = wgpu.pipelines.load(&dispatches.iter().flatten().collect::<Vec<_>>())?.into_iter();
        let (mut bytes, mut steps) = (Vec::<u8>::new(), Vec::new());
        for step in dispatches {
            let prepared = step.into_iter().zip(&mut pipelines).map(|(dispatch, pipeline)| {
                let start = bytes.len();
                bytes.extend_from_slice(bytemuck::cast_slice(&dispatch.parameters));
                bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
                let (bindings, groups) = (dispatch.bindings, dispatch.groups as u32);
                Prepared { pipeline, parameters: start..bytes.len(), bindings, groups, latest: Mutex::default() }
            });
            steps.push(prepared.collect());
        }
        let parameters = gpu.buffer(bytes.len(), BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        wgpu.stream.upload(&bytes, (parameters.clone(), 0))?;
        Ok(Compiled { wgpu, plan: plan.clone(), steps, parameters })
    }

    /// The address and the bytes of a buffer, unless it is the table of faults.
    fn span(&self, buffer: Binding, bindings: &Bindings) -> Option<(Address, usize)> {
        match buffer {
            Binding::Buffer(storage) => Some((bindings.buffers[storage], self.plan.buffer_sizes[storage])),
            Binding::ScalarsUpTo(storage) => {
                let Allocation::Scalar(last) = self.plan.allocations[storage] else {
                    unreachable!("the buffer is a scalar argument")
                };
                Some((bindings.buffers[storage] - 8 * last as Address, 8 * (last + 1)))
            }
            Binding::Scratch(bytes) => Some((bindings.scratch, bytes)),
            Binding::Faults => None,
        }
    }

    fn bind(&self, prepared: &Prepared, bindings: &Bindings) -> Result<Arc<Launch>> {
        let spans = || prepared.bindings.iter().map(|&buffer| self.span(buffer, bindings));
        let addresses: Vec<Address> = spans().flatten().map(|(address, _)| address).collect();
        let mut latest = prepared.latest.lock();
        if let Some((_, launch)) = latest.as_ref().filter(|(known, _)| *known == addresses) {
            return Ok(launch.clone());
        }
        let Wgpu { stream, buffers, .. } = self.wgpu;
        let own = ((self.parameters.clone(), prepared.parameters.start as u64), prepared.parameters.len());
        let others = spans().map(|span| match span {
            Some((address, bytes)) => (buffers.find(address), bytes.max(1).next_multiple_of(VECTOR_BYTES)),
            None => ((stream.fault_table.clone(), 0), stream.fault_table.size() as usize),
        });
        let ranges: Vec<_> = [own].into_iter().chain(others).collect();
        let entries = ranges.iter().zip(0..).map(|(((buffer, offset), bytes), binding)| {
            let range = wgpu::BufferBinding { buffer, offset: *offset, size: NonZero::new(*bytes as u64) };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        });
        let Pipeline { pipeline, layout } = &prepared.pipeline;
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries.collect::<Vec<_>>() };
        let bind_group = stream.gpu.device.create_bind_group(&descriptor);
        self.wgpu.named(stream.gpu.health())?;
        let checks_indices = prepared.bindings.contains(&Binding::Faults);
        let launch =
            Arc::new(Launch { pipeline: pipeline.clone(), bind_group, groups: prepared.groups, checks_indices });
        *latest = Some((addresses, launch.clone()));
        Ok(launch)
    }
}

impl Executable for Compiled {
    fn host_bytes(&self) -> usize {
        /// For what wgpu and the driver keep of a bind group.
        const BIND_GROUP_BYTES: usize = 2 << 10;
        let dispatches = self.steps.iter().flatten().count();
        dispatches * (size_of::<Prepared>() + BIND_GROUP_BYTES) + self.parameters.size() as usize
    }

    fn scratch_bytes(&self) -> usize {
        let buffers = self.steps.iter().flatten().flat_map(|prepared| &prepared.bindings);
        let bytes = buffers.map(|buffer| if let Binding::Scratch(bytes) = buffer { *bytes } else { 0 });
        bytes.max().unwrap_or(0).next_multiple_of(ALIGNMENT)
    }

    fn launch(&self, step: usize, bindings: &Bindings) -> Result<()> {
        let launches = self.steps[step].iter().map(|prepared| self.bind(prepared, bindings));
        self.wgpu.named(self.wgpu.stream.launch(launches.collect::<Result<Vec<_>>>()?))
    }

    /// A command buffer cannot be submitted twice, so what is kept is the bind groups.
    fn capture(&self, bindings: &Bindings) -> Result<Box<dyn Captured>> {
        let launches = self.steps.iter().flatten().map(|prepared| self.bind(prepared, bindings));
        Ok(Box::new(Replay { wgpu: self.wgpu, launches: launches.collect::<Result<_>>()? }))
    }
}

struct Replay {
    wgpu: &'static Wgpu,
    launches: Vec<Arc<Launch>>,
}

impl Captured for Replay {
    fn launch(&self) -> Result<Option<Post>> {
        self.wgpu.named(self.wgpu.stream.launch(self.launches.iter().cloned())).map(|()| None)
    }
}
