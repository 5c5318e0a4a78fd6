//! Finds adapters and opens one, with all of its features and limits that kernels can use.

use crate::{ir::gpu::Matrices, memory::ALIGNMENT};
use parking_lot::Mutex;
use std::sync::{Arc, LazyLock};
use wgpu::{CooperativeScalarType, DeviceType, Features, Limits};

/// Kernels take f64 apart as 64-bit integers, and scatter it with their atomics.
const F64: Features = Features::SHADER_F64.union(Features::SHADER_INT64).union(Features::SHADER_INT64_ATOMIC_ALL_OPS);
const OPTIONAL: Features = Features::SUBGROUP.union(Features::SHADER_FLOAT32_ATOMIC).union(Features::TIMESTAMP_QUERY);
const MATRICES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);
/// Elements are counted in `i32`, with room for the last workgroup's overhang.
const LONGEST_BUFFER: u64 = (1 << 31) - (1 << 20);

/// Discrete GPUs first, and software last.
static ADAPTERS: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| {
    let flags = wgpu::InstanceFlags::empty();
    let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let descriptor = descriptor.with_env();
    let backends = descriptor.backends;
    let instance = wgpu::Instance::new(descriptor);
    #[cfg(target_os = "linux")]
    hush_wayland();
    let mut adapters = pollster::block_on(instance.enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    });
    adapters
});

/// To list the adapters, Mesa asks Wayland which one has the display, and Wayland complains if there is none. The
/// instance has loaded the copy that Mesa uses. Without a display the program has no other use for its log.
#[cfg(target_os = "linux")]
fn hush_wayland() {
    type Log = extern "C" fn(*const std::ffi::c_char, *mut std::ffi::c_void);
    extern "C" fn ignore(_: *const std::ffi::c_char, _: *mut std::ffi::c_void) {}
    if std::env::var_os("XDG_RUNTIME_DIR").is_some_and(|folder| std::path::Path::new(&folder).is_absolute()) {
        return;
    }
    // SAFETY: this is the function's signature, and it only stores the pointer.
    unsafe {
        if let Ok(wayland) = libloading::Library::new("libwayland-client.so.0")
            && let Ok(set_log) = wayland.get::<unsafe extern "C" fn(Log)>(c"wl_log_set_handler_client")
        {
            set_log(ignore);
        }
    }
}

/// Whether the first adapter is a GPU, as opposed to software that imitates one.
pub(crate) fn has_hardware() -> bool {
    ADAPTERS
        .first()
        .is_some_and(|adapter| !matches!(adapter.get_info().device_type, DeviceType::Cpu | DeviceType::Other))
}

/// What kernels are chosen by.
#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    /// The fewest threads that a subgroup has; one without subgroups.
    pub subgroup: usize,
    pub float_atomics: bool,
    pub f64: bool,
    pub matrices: Option<Matrices>,
    /// A guess from the adapter's kind, as wgpu does not say.
    pub multiprocessors: usize,
    pub storage_bindings: usize,
    /// The most that one binding can hold.
    pub binding_bytes: usize,
    pub workgroup_bytes: usize,
}

pub(super) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub name: String,
    pub hardware: Hardware,
    /// The system may kill a command buffer and go on with the next, where other APIs lose the device.
    pub skips_work: bool,
    /// The first error that no caller could be told of. The work that it spoiled may have made any tensor, so it stays.
    failure: Arc<Mutex<Option<String>>>,
}

impl Gpu {
    pub fn open(index: usize) -> Result<Gpu, String> {
        let adapter = ADAPTERS.get(index).ok_or_else(describe_adapters)?;
        let (info, offered) = (adapter.get_info(), adapter.features());
        // The tests hold an adapter to what every WebGPU device has.
        let is_baseline = cfg!(feature = "test-switches") && std::env::var_os("SUITE_WGPU_BASELINE").is_some();
        let matrices = matrices_of(adapter).filter(|_| !is_baseline);
        let (mut features, limits) = if is_baseline {
            (Features::empty(), Limits::defaults().or_worse_values_from(&adapter.limits()))
        } else {
            (offered & if offered.contains(F64) { OPTIONAL | F64 } else { OPTIONAL }, adapter.limits())
        };
        if matrices.is_some() {
            features |= MATRICES;
        }
        let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(LONGEST_BUFFER);
        let hardware = Hardware {
            subgroup: if features.contains(Features::SUBGROUP) { info.subgroup_min_size as usize } else { 1 },
            float_atomics: features.contains(Features::SHADER_FLOAT32_ATOMIC),
            f64: features.contains(F64),
            matrices,
            multiprocessors: if info.device_type == DeviceType::DiscreteGpu { 128 } else { 32 },
            // Metal counts the parameters, and a table of wgpu's own, among the buffers.
            storage_bindings: (limits.max_storage_buffers_per_shader_stage)
                .min(limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(2))
                as usize,
            binding_bytes: binding_bytes as usize / ALIGNMENT * ALIGNMENT,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        };
        let baseline = Limits::defaults();
        if hardware.storage_bindings < baseline.max_storage_buffers_per_shader_stage as usize
            || limits.max_compute_invocations_per_workgroup < baseline.max_compute_invocations_per_workgroup
            || limits.max_compute_workgroup_storage_size < baseline.max_compute_workgroup_storage_size
        {
            return Err(format!("{} is below WebGPU's baseline limits", info.name));
        }

        let mut descriptor =
            wgpu::DeviceDescriptor { required_features: features, required_limits: limits, ..Default::default() };
        if matrices.is_some() {
            // SAFETY: only whole subgroups use the matrices, in a shape that the adapter lists, and within shared arrays.
            descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|error| format!("{}: {error}", info.name))?;
        let failure = Arc::new(Mutex::new(None));
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error.lock().get_or_insert(error.to_string());
        }));
        device.set_device_lost_callback(move |reason, message| {
            *on_loss.lock() = Some(format!("the device was lost ({reason:?}) {message}"));
        });
        let skips_work = is_baseline || info.backend == wgpu::Backend::Metal;
        Ok(Gpu { device, queue, name: info.name, hardware, skips_work, failure })
    }

    pub fn health(&self) -> Result<(), String> {
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    /// Gives the first failure, which is this one if there was no other.
    pub fn fail(&self, reason: &str) -> String {
        self.failure.lock().get_or_insert_with(|| reason.to_owned()).clone()
    }

    /// Gives the first error of these calls to the caller, which leaves the device usable.
    pub fn attempt<R>(&self, calls: impl FnOnce() -> R) -> Result<R, String> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let result = calls();
        let errors: Vec<wgpu::Error> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        self.health()?;
        errors.first().map_or(Ok(result), |error| Err(error.to_string()))
    }

    pub fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer, String> {
        let descriptor = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        self.attempt(|| self.device.create_buffer(&descriptor))
    }
}

/// A kernel deals its tile out to a known number of subgroups, and wgpu cannot fix their size where it may vary. Only
/// Vulkan loads a matrix from an array of vectors. With subgroups of four, lavapipe lists matrices and then refuses them.
fn matrices_of(adapter: &wgpu::Adapter) -> Option<Matrices> {
    let (info, shapes) = (adapter.get_info(), adapter.cooperative_matrix_properties());
    let is_listed = |&size: &u32| {
        shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [size; 3]
                && (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
                && !shape.saturating_accumulation
        })
    };
    let (size, subgroup) = ([16, 8].into_iter().find(is_listed)? as usize, info.subgroup_min_size as usize);
    let is_usable = adapter.features().contains(MATRICES)
        && info.backend == wgpu::Backend::Vulkan
        && info.subgroup_min_size == info.subgroup_max_size
        && (size..=2 * size).contains(&subgroup);
    is_usable.then_some(Matrices { size, subgroup })
}

fn describe_adapters() -> String {
    let describe = |(index, adapter): (usize, &wgpu::Adapter)| {
        format!("wgpu:{index} is {} ({:?})", adapter.get_info().name, adapter.get_info().backend)
    };
    match ADAPTERS.iter().enumerate().map(describe).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => {
            "no Vulkan, Metal or DirectX 12 adapter was found. Install the GPU's driver; on Linux, \
                                    also the Vulkan loader (libvulkan1)"
                .to_owned()
        }
        known => format!("there is no such adapter: {known}"),
    }
}
