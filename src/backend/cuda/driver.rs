//! The few driver objects that the back end needs. Each call assumes that the context is current.

use crate::memory::{Address, Allocator};
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};
use smallvec::SmallVec;
use std::{
    ffi::{CStr, c_void},
    ptr::{null, null_mut},
    sync::Arc,
    time::Duration,
};

/// A call that failed, and why.
pub(crate) struct Failure(pub String);

pub(super) type Outcome<T = ()> = Result<T, Failure>;

pub(super) fn check(call: &str, status: CUresult) -> Outcome {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(Failure(format!("{call} gave {status:?}"))) }
}

/// Makes a driver call. Its arguments must be live handles and pointers to live values of the documented types.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: as the macro's callers vouch. The driver was found before any context was made.
        $crate::backend::cuda::driver::check(stringify!($function), unsafe { cudarc::driver::sys::$function($($argument),*) })
    };
}

pub(super) use driver;

/// A handle that NVIDIA's libraries allow any thread to use. Where use must be serial, the device's lock sees to it.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub T);

// SAFETY: see above.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: see above.
unsafe impl<T> Sync for Handle<T> {}

/// The architecture and the shared memory of the older card that a test holds this GPU to.
pub(super) fn older_card() -> Option<(u32, usize)> {
    match std::env::var("SUITE_CARD").ok().filter(|_| cfg!(feature = "test-switches"))?.as_str() {
        "75" => Some((75, 64 << 10)),
        "80" => Some((80, 163 << 10)),
        other => panic!("SUITE_CARD must be 75 or 80, not {other}"),
    }
}

/// Lives as long as the process.
pub(super) struct Context {
    raw: Handle<sys::CUcontext>,
    /// All work runs here, in order.
    pub stream: Stream,
    /// Only records graphs, so that other threads can use the first meanwhile.
    recorder: Stream,
    pub name: String,
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The most that one block can ask for.
    pub shared_bytes: usize,
    /// Of L2.
    pub cache_bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Stream(Handle<sys::CUstream>);

impl Context {
    /// The number of GPUs.
    pub fn count() -> Outcome<usize> {
        driver!(cuInit(0)).map_err(|Failure(why)| Failure(format!("the driver sees no usable GPU ({why})")))?;
        let mut count = 0;
        driver!(cuDeviceGetCount(&mut count)).map(|()| count as usize)
    }

    pub fn new(ordinal: usize) -> Outcome<Context> {
        let (count, mut device, mut raw, mut name) = (Context::count()?, 0, null_mut(), [0u8; 256]);
        if ordinal >= count {
            return Err(Failure(format!("the number of CUDA GPUs is {count}")));
        }
        driver!(cuDeviceGet(&mut device, ordinal as i32))?;
        driver!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        driver!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        driver!(cuCtxSetCurrent(raw))?;
        let attribute = |attribute| {
            let mut value = 0;
            driver!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
        };
        let (architecture, shared_bytes) = older_card().unwrap_or((
            10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        ));
        Ok(Context {
            raw: Handle(raw),
            stream: Stream::new()?,
            recorder: Stream::new()?,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            architecture,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes,
            cache_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
        })
    }

    pub fn bind(&self) -> Outcome {
        driver!(cuCtxSetCurrent(self.raw.0))
    }

    /// Zeroed host memory that is never freed, and that kernels can reach at the same address.
    pub fn pinned(&self, bytes: usize) -> Outcome<*mut u8> {
        let mut memory: *mut c_void = null_mut();
        driver!(cuMemHostAlloc(&mut memory, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        // SAFETY: the driver has just given this many bytes.
        unsafe { memory.cast::<u8>().write_bytes(0, bytes) };
        Ok(memory.cast())
    }

    /// What `launch` puts on the stream that it is given, as a graph.
    pub fn record(&'static self, launch: impl FnOnce(Stream) -> Outcome) -> Outcome<Graph> {
        let (stream, mut graph, mut executable) = (self.recorder, null_mut(), null_mut());
        driver!(cuStreamBeginCapture_v2(stream.raw(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let launched = launch(stream);
        let ended = driver!(cuStreamEndCapture(stream.raw(), &mut graph));
        let built = launched.and(ended).and_then(|()| driver!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
        if !graph.is_null() {
            driver!(cuGraphDestroy(graph))?;
        }
        built.map(|()| Graph { context: self, executable: Handle(executable) })
    }

    /// The time of `repeats` launches, as a graph, since the host takes longer to launch a small call than it runs.
    pub fn time(&'static self, repeats: usize, launch: impl Fn(Stream) -> Outcome) -> Outcome<Duration> {
        let graph = self.record(|stream| (0..repeats).try_for_each(|_| launch(stream)))?;
        graph.launch()?;
        let start = Event::after(self, true)?;
        graph.launch()?;
        Event::after(self, true)?.since(&start)
    }
}

impl Allocator for &'static Context {
    fn allocate(&self, bytes: usize) -> Option<Address> {
        let mut address = 0;
        self.bind().and_then(|()| driver!(cuMemAlloc_v2(&mut address, bytes))).ok().map(|()| address)
    }

    fn free(&self, address: Address, _: usize) {
        // Kernels that use the block may still be running. On a failed device there is nothing more to do.
        let _ = self.bind().and_then(|()| self.stream.wait()).and_then(|()| driver!(cuMemFree_v2(address)));
    }

    fn free_and_total(&self) -> Option<[usize; 2]> {
        let (mut free, mut total) = (0, 0);
        self.bind().and_then(|()| driver!(cuMemGetInfo_v2(&mut free, &mut total))).ok().map(|()| [free, total])
    }
}

impl Stream {
    /// Its blocks start before those of other streams.
    pub fn urgent() -> Outcome<Stream> {
        let (mut raw, mut least, mut greatest) = (null_mut(), 0, 0);
        driver!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
        driver!(cuStreamCreateWithPriority(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, greatest))?;
        Ok(Stream(Handle(raw)))
    }

    pub fn follow(self, event: &Event) -> Outcome {
        driver!(cuStreamWaitEvent(self.raw(), event.0.0, 0))
    }

    fn new() -> Outcome<Stream> {
        let mut raw = null_mut();
        driver!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
            .map(|()| Stream(Handle(raw)))
    }

    pub fn raw(self) -> sys::CUstream {
        self.0.0
    }

    pub fn wait(self) -> Outcome {
        driver!(cuStreamSynchronize(self.raw()))
    }

    pub fn is_busy(self) -> bool {
        // SAFETY: the stream lives as long as the process.
        unsafe { sys::cuStreamQuery(self.raw()) == CUresult::CUDA_ERROR_NOT_READY }
    }

    /// While recording: the nodes that the next launch would follow.
    pub fn frontier(self) -> Outcome<Vec<sys::CUgraphNode>> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut nodes, mut edges, mut count) = (null(), null(), 0);
        driver!(cuStreamGetCaptureInfo_v3(
            self.raw(),
            &mut status,
            null_mut(),
            null_mut(),
            &mut nodes,
            &mut edges,
            &mut count
        ))?;
        // SAFETY: the driver keeps `count` nodes there until the next call on the stream.
        Ok((0..count).map(|at| unsafe { *nodes.add(at) }).collect())
    }

    /// While recording: whether the next launch would follow kernels alone. A library's call may end in something else.
    pub fn follows_kernels(self) -> Outcome<bool> {
        const KERNEL: sys::CUgraphNodeType = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL;
        let nodes = self.frontier()?;
        nodes.iter().try_fold(!nodes.is_empty(), |all, &node| {
            let mut kind = KERNEL;
            driver!(cuGraphNodeGetType(node, &mut kind)).map(|()| all && kind == KERNEL)
        })
    }

    /// While recording: makes the next launch follow just these nodes.
    pub fn set_frontier(self, nodes: &mut [sys::CUgraphNode]) -> Outcome {
        let replace = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
        let first = if nodes.is_empty() { null_mut() } else { nodes.as_mut_ptr() };
        driver!(cuStreamUpdateCaptureDependencies_v2(self.raw(), first, null(), nodes.len(), replace))
    }
}

pub(super) struct Graph {
    context: &'static Context,
    executable: Handle<sys::CUgraphExec>,
}

impl Graph {
    pub fn launch(&self) -> Outcome {
        driver!(cuGraphLaunch(self.executable.0, self.context.stream.raw()))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.context.bind().and_then(|()| driver!(cuGraphExecDestroy(self.executable.0)));
    }
}

pub(super) struct Event(Handle<sys::CUevent>);

impl Event {
    /// Marks the end of the work given so far.
    pub fn after(context: &Context, timed: bool) -> Outcome<Event> {
        Event::on(context.stream, timed)
    }

    pub fn on(stream: Stream, timed: bool) -> Outcome<Event> {
        let mut raw = null_mut();
        driver!(cuEventCreate(&mut raw, if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 }))?;
        Event(Handle(raw)).moved_to_end(stream)
    }

    /// The same, with no new event.
    pub fn moved_to_end(self, stream: Stream) -> Outcome<Event> {
        driver!(cuEventRecord(self.0.0, stream.raw())).map(|()| self)
    }

    pub fn wait(&self) -> Outcome {
        driver!(cuEventSynchronize(self.0.0))
    }

    pub fn has_passed(&self) -> bool {
        driver!(cuEventQuery(self.0.0)).is_ok()
    }

    pub fn since(&self, start: &Event) -> Outcome<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        self.wait()?;
        let mut milliseconds = 0.0;
        // SAFETY: this is the function's signature. cudarc binds only its successor, which drivers before 12.8 lack.
        let status = unsafe {
            let elapsed =
                sys::culib().get::<Elapsed>(c"cuEventElapsedTime").map_err(|error| Failure(error.to_string()))?;
            elapsed(&mut milliseconds, start.0.0, self.0.0)
        };
        check("cuEventElapsedTime", status).map(|()| Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = driver!(cuEventDestroy_v2(self.0.0));
    }
}

/// A loaded kernel, whose one parameter is an array of words.
pub(super) struct Function {
    _module: Arc<Module>,
    raw: Handle<sys::CUfunction>,
}

/// The kernels of one cubin.
pub(super) struct Module {
    context: &'static Context,
    raw: Handle<sys::CUmodule>,
}

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub blocks: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    /// The kernel may start before those ahead of it end, and itself waits for them.
    pub early: bool,
}

impl Module {
    pub fn load(context: &'static Context, cubin: &[u8]) -> Outcome<Arc<Module>> {
        let mut module = null_mut();
        driver!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
        Ok(Arc::new(Module { context, raw: Handle(module) }))
    }

    pub fn function(self: &Arc<Self>, name: &CStr) -> Outcome<Function> {
        let mut function = Function { _module: self.clone(), raw: Handle(null_mut()) };
        driver!(cuModuleGetFunction(&mut function.raw.0, self.raw.0, name.as_ptr())).map(|()| function)
    }
}

/// What the copy engine knows of a batch of matrices.
pub(super) struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// From the six parameters of a [source](crate::ir::loops::Source).
    pub fn of_panels(words: &[u64]) -> Outcome<TensorMap> {
        let (mut map, strides) = (sys::CUtensorMap { opaque: [0; 16] }, [words[4], words[5]].map(|halves| 2 * halves));
        driver!(cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            3,
            words[0] as _,
            words[1..4].as_ptr(),
            strides.as_ptr(),
            [64, 64, 1].as_ptr(),
            [1; 3].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
        ))
        .map(|()| TensorMap(map))
    }
}

impl Function {
    /// Past 48 KiB of shared memory, a launch needs this first.
    pub fn allow_shared(&self, bytes: u32) -> Outcome {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        if bytes == 0 { Ok(()) } else { driver!(cuFuncSetAttribute(self.raw.0, attribute, bytes as i32)) }
    }

    pub fn launch(&self, stream: Stream, blocks: [u32; 2], threads: u32, words: &mut [u64]) -> Outcome {
        self.launch_as(Launch { blocks, threads, shared_bytes: 0, early: false }, stream, (words, &mut []))
    }

    pub fn launch_as(&self, launch: Launch, stream: Stream, (words, maps): (&mut [u64], &mut [TensorMap])) -> Outcome {
        let Launch { blocks, threads, shared_bytes, early } = launch;
        let maps = maps.iter_mut().map(|map| (&raw mut map.0).cast());
        let mut parameters: SmallVec<[*mut c_void; 3]> = [words.as_mut_ptr().cast()].into_iter().chain(maps).collect();
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let configuration = sys::CUlaunchConfig {
            gridDimX: blocks[0],
            gridDimY: blocks[1],
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: stream.raw(),
            attrs: &mut attribute,
            numAttrs: early.into(),
        };
        driver!(cuLaunchKernelEx(&configuration, self.raw.0, parameters.as_mut_ptr(), null_mut()))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _ = self
            .context
            .bind()
            .and_then(|()| self.context.stream.wait())
            .and_then(|()| driver!(cuModuleUnload(self.raw.0)));
    }
}
