//! Compiles sources to pipelines, side by side, and keeps them. Drivers keep their own caches on disk.

use super::{adapter::Gpu, dispatch::Dispatch, library::link};
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{
    num::NonZero,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    thread,
};

const KEPT_PIPELINES: NonZero<usize> = NonZero::new(4096).unwrap();
/// Shader compilers recurse deeply, and the caller's stack may be small.
const STACK_BYTES: usize = 16 << 20;

type Key = (Arc<str>, Option<&'static str>);

#[derive(Clone)]
pub(super) struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub(super) struct Pipelines {
    gpu: &'static Gpu,
    kept: Mutex<LruCache<Key, Pipeline>>,
    compiled: AtomicU64,
}

/// All the text that is compiled for a dispatch.
pub(crate) fn module_of(dispatch: &Dispatch) -> String {
    link(&dispatch.source) + dispatch.foreign.unwrap_or_default()
}

impl Pipelines {
    pub fn new(gpu: &'static Gpu) -> Pipelines {
        Pipelines { gpu, kept: Mutex::new(LruCache::new(KEPT_PIPELINES)), compiled: AtomicU64::new(0) }
    }

    pub fn compiled(&self) -> u64 {
        self.compiled.load(Ordering::Relaxed)
    }

    /// A pipeline for each dispatch.
    pub fn load(&self, dispatches: &[&Dispatch]) -> Result<Vec<Pipeline>, String> {
        let key = |dispatch: &Dispatch| (dispatch.source.clone(), dispatch.foreign);
        let (mut found, mut missing) = (FxHashMap::default(), Vec::new());
        for &dispatch in dispatches {
            found.entry(key(dispatch)).or_insert_with_key(|key| {
                let kept = self.kept.lock().get(key).cloned();
                missing.extend(kept.is_none().then_some(dispatch));
                kept
            });
        }
        for (dispatch, pipeline) in self.compile_all(&missing)? {
            self.kept.lock().put(key(dispatch), pipeline.clone());
            found.insert(key(dispatch), Some(pipeline));
        }
        Ok(dispatches.iter().filter_map(|dispatch| found[&key(dispatch)].clone()).collect())
    }

    /// On threads of its own: the device's lock may be held, which a task stolen by rayon might want.
    fn compile_all<'a>(&self, dispatches: &[&'a Dispatch]) -> Result<Vec<(&'a Dispatch, Pipeline)>, String> {
        if dispatches.is_empty() {
            return Ok(Vec::new());
        }
        let next = AtomicUsize::new(0);
        let work = || {
            let own = std::iter::from_fn(|| dispatches.get(next.fetch_add(1, Ordering::Relaxed)));
            own.map(|&dispatch| Ok((dispatch, self.compile(dispatch)?))).collect::<Result<Vec<_>, String>>()
        };
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(dispatches.len());
        thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
            let workers: Vec<_> = (0..threads).map(spawn).collect();
            let finished = workers.into_iter().map(|worker| {
                worker.map_err(|error| error.to_string())?.join().map_err(|_| "the shader compiler panicked")?
            });
            let finished: Vec<Result<_, String>> = finished.collect();
            Ok(finished.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
        })
    }

    fn compile(&self, dispatch: &Dispatch) -> Result<Pipeline, String> {
        let device = &self.gpu.device;
        let entry = |binding: u32| {
            let ty = match binding {
                0 => wgpu::BufferBindingType::Uniform,
                _ => wgpu::BufferBindingType::Storage { read_only: false },
            };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
        };
        let entries: Vec<_> = (0..=dispatch.bindings.len() as u32).map(entry).collect();
        let is_checked = cfg!(debug_assertions) || dispatch.foreign.is_some();
        let checks =
            if is_checked { wgpu::ShaderRuntimeChecks::checked() } else { wgpu::ShaderRuntimeChecks::unchecked() };
        let source = wgpu::ShaderSource::Wgsl(module_of(dispatch).into());
        let pipeline = self.gpu.attempt(|| {
            // SAFETY: only this crate's kernels go unchecked. Their loops end, their divisors are never zero, and their
            // addresses are in range by construction, or are compared with the size first.
            let module = unsafe {
                device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label: None, source }, checks)
            };
            let layout =
                device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
            let layouts =
                wgpu::PipelineLayoutDescriptor { label: None, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&device.create_pipeline_layout(&layouts)),
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Pipeline { pipeline, layout }
        })?;
        self.compiled.fetch_add(1, Ordering::Relaxed);
        Ok(pipeline)
    }
}
