//! cuDNN's backend API: descriptors, graphs of operations, and the plans that run them.

use super::{
    Cuda, api,
    driver::{Failure, Handle, Outcome, Stream},
    libraries::{self, CUDNN},
};
use crate::{dtype::DType, memory::Address};
use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t as Type,
    cudnnBackendAttributeType_t::*, cudnnBackendDescriptorType_t as Kind, cudnnBackendDescriptorType_t::*,
    cudnnDataType_t as Data,
};
use parking_lot::{Mutex, MutexGuard};
use std::{
    ffi::{CStr, c_void},
    ptr::null_mut,
    sync::{Arc, OnceLock},
};

/// How many of the heuristic's engines are looked at.
const ENGINES: usize = 16;

pub(super) struct Cudnn {
    /// 91400 for 9.14.0.
    pub version: usize,
    /// One thread may build a plan while another runs one, and a handle is not safe to share.
    handle: OnceLock<Result<Mutex<Handle<sys::cudnnHandle_t>>, String>>,
}

fn api() -> &'static api::Cudnn {
    &CUDNN.as_ref().expect("only a device that found cuDNN plans for it").0
}

fn check(status: sys::cudnnStatus_t) -> Outcome {
    status.result().map_err(|_| {
        let mut message = [0u8; 512];
        // SAFETY: the length is within the buffer.
        unsafe { (api().cudnnGetLastErrorString)(message.as_mut_ptr().cast(), message.len() - 1) };
        let message = CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy();
        Failure(format!("cuDNN gave {status:?}: {message}"))
    })
}

impl Cudnn {
    pub fn find() -> Option<Cudnn> {
        // SAFETY: it takes nothing.
        CUDNN.as_ref().map(|(api, _)| Cudnn { version: unsafe { (api.cudnnGetVersion)() }, handle: OnceLock::new() })
    }

    fn handle(&self) -> Outcome<MutexGuard<'_, Handle<sys::cudnnHandle_t>>> {
        let handle = self.handle.get_or_init(|| {
            libraries::open_cudnn_needs();
            let mut handle = null_mut();
            // SAFETY: the library was found, and the pointer is to a live handle.
            check(unsafe { (api().cudnnCreate)(&mut handle) })
                .map(|()| Mutex::new(Handle(handle)))
                .map_err(|failure| failure.0)
        });
        handle.as_ref().map(Mutex::lock).map_err(|reason| Failure(reason.clone()))
    }
}

impl Cuda {
    pub(super) fn cudnn(&self) -> Outcome<&Cudnn> {
        self.cudnn.as_ref().ok_or_else(|| Failure("cuDNN was not found".into()))
    }
}

pub(super) fn data_type(dtype: DType) -> Data {
    match dtype {
        DType::F16 => Data::CUDNN_DATA_HALF,
        DType::BF16 => Data::CUDNN_DATA_BFLOAT16,
        DType::F64 => Data::CUDNN_DATA_DOUBLE,
        DType::I32 => Data::CUDNN_DATA_INT32,
        DType::Bool => Data::CUDNN_DATA_BOOLEAN,
        DType::F32 => Data::CUDNN_DATA_FLOAT,
        DType::U8
        | DType::U16
        | DType::U32
        | DType::U64
        | DType::I8
        | DType::I16
        | DType::I64
        | DType::F8E4M3
        | DType::F8E5M2 => {
            unreachable!("cuDNN is given no {dtype}")
        }
    }
}

/// A finished descriptor. It keeps alive those that it refers to.
pub(super) type Finished = Arc<Descriptor>;

pub(super) struct Descriptor {
    raw: Handle<*mut c_void>,
    children: Vec<Finished>,
    /// The first failure of the calls so far, which `finish` reports.
    outcome: Outcome,
}

impl Descriptor {
    pub fn new(kind: Kind) -> Descriptor {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live handle.
        let outcome = check(unsafe { (api().cudnnBackendCreateDescriptor)(kind, &mut raw) });
        Descriptor { raw: Handle(raw), children: Vec::new(), outcome }
    }

    /// `T` must be the C type that `kind` names.
    pub fn set<T>(mut self, name: Name, kind: Type, values: &[T]) -> Descriptor {
        if self.outcome.is_ok() {
            // SAFETY: the descriptor is live, and cuDNN copies the values.
            self.outcome = check(unsafe {
                (api().cudnnBackendSetAttribute)(self.raw.0, name, kind, values.len() as i64, values.as_ptr().cast())
            });
        }
        self
    }

    pub fn child(self, name: Name, child: &Finished) -> Descriptor {
        self.children(name, std::slice::from_ref(child))
    }

    fn children(mut self, name: Name, children: &[Finished]) -> Descriptor {
        self.children.extend_from_slice(children);
        self.set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &children.iter().map(|child| child.raw.0).collect::<Vec<_>>())
    }

    pub fn finish(mut self) -> Outcome<Finished> {
        std::mem::replace(&mut self.outcome, Ok(()))?;
        // SAFETY: the descriptor is live.
        check(unsafe { (api().cudnnBackendFinalize)(self.raw.0) }).map(|()| Arc::new(self))
    }

    /// Fills the start of `into`, whose type must be the one that `kind` names, and gives the count.
    pub fn get<T>(&self, name: Name, kind: Type, into: &mut [T]) -> Outcome<usize> {
        let mut count = 0;
        // SAFETY: the descriptor is live, and cuDNN writes no more values than it is told of.
        check(unsafe {
            (api().cudnnBackendGetAttribute)(
                self.raw.0,
                name,
                kind,
                into.len() as i64,
                &mut count,
                into.as_mut_ptr().cast(),
            )
        })?;
        Ok((count as usize).min(into.len()))
    }

    /// Up to `most` descriptors of `kind` that cuDNN fills in.
    pub fn get_descriptors(&self, name: Name, kind: Kind, most: usize) -> Outcome<Vec<Finished>> {
        let blanks: Vec<Descriptor> = (0..most).map(|_| Descriptor::new(kind)).collect();
        let mut raw: Vec<*mut c_void> = blanks.iter().map(|blank| blank.raw.0).collect();
        let count = self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut raw)?;
        Ok(blanks.into_iter().take(count).map(Arc::new).collect())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !self.raw.0.is_null() {
            // SAFETY: all that referred to this descriptor kept it alive, so they are gone.
            unsafe { (api().cudnnBackendDestroyDescriptor)(self.raw.0) };
        }
    }
}

/// Sizes and strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout(pub [i64; 4], pub [i64; 4]);

/// Where a tensor of a graph is.
#[derive(Clone, Copy)]
pub(super) enum Home {
    /// Only inside the fused kernel.
    Virtual,
    /// At this place among the addresses that `run` is given.
    Argument(usize),
    /// A number that is passed by value.
    Host(f32),
}

/// Tensors and the operations among them.
#[derive(Default)]
pub(super) struct Graph {
    homes: Vec<Home>,
    operations: Vec<Finished>,
}

/// One engine's way of running a graph.
pub(super) struct Plan {
    cudnn: &'static Cudnn,
    descriptor: Finished,
    homes: Vec<Home>,
    pub workspace_bytes: usize,
}

impl Graph {
    pub fn tensor(&mut self, dtype: DType, layout: Layout, home: Home) -> Outcome<Finished> {
        self.homes.push(home);
        Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[data_type(dtype)])
            .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, &layout.0)
            .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, &layout.1)
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &[self.homes.len() as i64])
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &[16i64])
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, &[matches!(home, Home::Virtual)])
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &[matches!(home, Home::Host(_))])
            .finish()
    }

    pub fn add(&mut self, operation: Descriptor) -> Outcome {
        operation.finish().map(|operation| self.operations.push(operation))
    }

    /// The configurations of the engines that the heuristic offers, the best first.
    pub fn engines(&self, cudnn: &Cudnn) -> Outcome<Vec<Finished>> {
        self.engines_by(cudnn, sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A, ENGINES)
    }

    pub fn engines_by(&self, cudnn: &Cudnn, mode: sys::cudnnBackendHeurMode_t, most: usize) -> Outcome<Vec<Finished>> {
        let handle = cudnn.handle()?;
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
            .children(CUDNN_ATTR_OPERATIONGRAPH_OPS, &self.operations)
            .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &[handle.0]);
        let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
            .child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph.finish()?)
            .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[mode])
            .finish()?;
        let mut engines =
            heuristic.get_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, most)?;
        engines.iter_mut().filter_map(Arc::get_mut).for_each(|engine| engine.children.push(heuristic.clone()));
        Ok(engines)
    }

    /// The plan of the first of these engines that builds.
    pub fn plan(&self, cudnn: &'static Cudnn, engines: &[Finished]) -> Outcome<Plan> {
        let handle = cudnn.handle()?;
        let built = engines.iter().find_map(|engine| {
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &[handle.0])
                .child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine);
            plan.finish().ok()
        });
        let (descriptor, mut bytes) = (built.ok_or_else(|| Failure("no cuDNN engine fits".into()))?, [0i64]);
        descriptor.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut bytes)?;
        Ok(Plan { cudnn, descriptor, homes: self.homes.clone(), workspace_bytes: bytes[0] as usize })
    }
}

impl Plan {
    pub fn run(&self, arguments: &[Address], workspace: Address, stream: Stream) -> Outcome {
        let bound = self.homes.iter().zip(1i64..).filter_map(|(home, id)| match home {
            Home::Virtual => None,
            Home::Argument(place) => Some((id, arguments[*place])),
            Home::Host(number) => Some((id, std::ptr::from_ref(number).expose_provenance() as Address)),
        });
        let (ids, addresses): (Vec<i64>, Vec<Address>) = bound.unzip();
        let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, &ids)
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, &addresses)
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &[workspace])
            .finish()?;
        let handle = self.cudnn.handle()?;
        // SAFETY: the handles are live, and the compiler made the operands as the graph describes them.
        unsafe {
            check((api().cudnnSetStream)(handle.0, stream.raw().cast()))?;
            check((api().cudnnBackendExecute)(handle.0, self.descriptor.raw.0, pack.raw.0))
        }
    }
}
