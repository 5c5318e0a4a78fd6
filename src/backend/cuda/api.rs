//! The functions of NVIDIA's libraries. cudarc gives the types, but would open whichever copy the system finds first.

#![expect(non_snake_case, reason = "NVIDIA's names")]

use crate::memory::Address;
use cudarc::{cublaslt::sys as lt, cudnn::sys as dnn, driver::sys::CUstream, nvrtc::sys as rtc};
use libloading::Library;
use std::ffi::{c_char, c_int, c_uint, c_void};

macro_rules! functions {
    ($name:ident { $($($function:ident)|+ ($($argument:ty),*) -> $result:ty;)+ }) => {
        functions!(@each $name { $([$($function)+] unsafe extern "C" fn($($argument),*) -> $result;)+ });
    };
    (@each $name:ident { $([$($function:ident)+] $signature:ty;)+ }) => {
        pub(super) struct $name {
            $($(pub $function: $signature,)+)+
        }

        impl $name {
            /// `None` if the library lacks one of them. Otherwise it stays open for good.
            pub fn bind(library: Library) -> Option<$name> {
                // SAFETY: these are the signatures in NVIDIA's headers.
                let functions = unsafe { $name { $($($function: std::mem::transmute::<Function, $signature>(find(&library, stringify!($function))?),)+)+ } };
                std::mem::forget(library);
                Some(functions)
            }
        }
    };
}

type Function = unsafe extern "C" fn();

#[inline(never)]
fn find(library: &Library, name: &str) -> Option<Function> {
    // SAFETY: the function is given its real type before it is called.
    unsafe { library.get(name) }.ok().map(|function| *function)
}

functions! {
    Nvrtc {
        nvrtcVersion(*mut c_int, *mut c_int) -> rtc::nvrtcResult;
        nvrtcGetNumSupportedArchs(*mut c_int) -> rtc::nvrtcResult;
        nvrtcGetSupportedArchs(*mut c_int) -> rtc::nvrtcResult;
        nvrtcCreateProgram(
            *mut rtc::nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
        ) -> rtc::nvrtcResult;
        nvrtcCompileProgram(rtc::nvrtcProgram, c_int, *const *const c_char) -> rtc::nvrtcResult;
        nvrtcGetCUBINSize | nvrtcGetPTXSize(rtc::nvrtcProgram, *mut usize) -> rtc::nvrtcResult;
        nvrtcGetCUBIN | nvrtcGetPTX(rtc::nvrtcProgram, *mut c_char) -> rtc::nvrtcResult;
        nvrtcGetProgramLogSize(rtc::nvrtcProgram, *mut usize) -> rtc::nvrtcResult;
        nvrtcGetProgramLog(rtc::nvrtcProgram, *mut c_char) -> rtc::nvrtcResult;
        nvrtcDestroyProgram(*mut rtc::nvrtcProgram) -> rtc::nvrtcResult;
    }
}

type Operation = lt::cublasLtMatmulDesc_t;
type Matrix = lt::cublasLtMatrixLayout_t;
type Preference = lt::cublasLtMatmulPreference_t;

functions! {
    CublasLt {
        cublasLtGetVersion() -> usize;
        cublasLtCreate(*mut lt::cublasLtHandle_t) -> lt::cublasStatus_t;
        cublasLtMatmulDescCreate(*mut Operation, lt::cublasComputeType_t, lt::cudaDataType_t) -> lt::cublasStatus_t;
        cublasLtMatmulDescSetAttribute(
            Operation, lt::cublasLtMatmulDescAttributes_t, *const c_void, usize
        ) -> lt::cublasStatus_t;
        cublasLtMatmulDescDestroy(Operation) -> lt::cublasStatus_t;
        cublasLtMatrixLayoutCreate(*mut Matrix, lt::cudaDataType_t, u64, u64, i64) -> lt::cublasStatus_t;
        cublasLtMatrixLayoutSetAttribute(
            Matrix, lt::cublasLtMatrixLayoutAttribute_t, *const c_void, usize
        ) -> lt::cublasStatus_t;
        cublasLtMatrixLayoutDestroy(Matrix) -> lt::cublasStatus_t;
        cublasLtMatmulPreferenceCreate(*mut Preference) -> lt::cublasStatus_t;
        cublasLtMatmulPreferenceSetAttribute(
            Preference, lt::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
        ) -> lt::cublasStatus_t;
        cublasLtMatmulPreferenceDestroy(Preference) -> lt::cublasStatus_t;
        cublasLtMatmulAlgoGetHeuristic(
            lt::cublasLtHandle_t, Operation, Matrix, Matrix, Matrix, Matrix, Preference,
            c_int, *mut lt::cublasLtMatmulHeuristicResult_t, *mut c_int
        ) -> lt::cublasStatus_t;
        cublasLtMatmul(
            lt::cublasLtHandle_t, Operation, *const c_void, *const c_void, Matrix, *const c_void, Matrix,
            *const c_void, *const c_void, Matrix, *mut c_void, Matrix,
            *const lt::cublasLtMatmulAlgo_t, *mut c_void, usize, lt::cudaStream_t
        ) -> lt::cublasStatus_t;
    }
}

type Descriptor = dnn::cudnnBackendDescriptor_t;
type Attribute = dnn::cudnnBackendAttributeName_t;
type AttributeType = dnn::cudnnBackendAttributeType_t;

functions! {
    Cudnn {
        cudnnGetVersion() -> usize;
        cudnnGetCudartVersion() -> usize;
        cudnnGetLastErrorString(*mut c_char, usize) -> ();
        cudnnCreate(*mut dnn::cudnnHandle_t) -> dnn::cudnnStatus_t;
        cudnnSetStream(dnn::cudnnHandle_t, dnn::cudaStream_t) -> dnn::cudnnStatus_t;
        cudnnBackendCreateDescriptor(dnn::cudnnBackendDescriptorType_t, *mut Descriptor) -> dnn::cudnnStatus_t;
        cudnnBackendSetAttribute(Descriptor, Attribute, AttributeType, i64, *const c_void) -> dnn::cudnnStatus_t;
        cudnnBackendGetAttribute(Descriptor, Attribute, AttributeType, i64, *mut i64, *mut c_void) -> dnn::cudnnStatus_t;
        cudnnBackendFinalize(Descriptor) -> dnn::cudnnStatus_t;
        cudnnBackendExecute(dnn::cudnnHandle_t, Descriptor, Descriptor) -> dnn::cudnnStatus_t;
        cudnnBackendDestroyDescriptor(Descriptor) -> dnn::cudnnStatus_t;
    }
}

/// A handle of cuSOLVER or cuBLAS. Their enums and statuses, and cuFFT's handles, are `c_int`s.
pub(super) type Opaque = *mut c_void;

functions! {
    Cusolver {
        cusolverDnCreate | cusolverDnCreateSyevjInfo | cusolverDnCreateGesvdjInfo(*mut Opaque) -> c_int;
        cusolverDnSetStream(Opaque, CUstream) -> c_int;
        cusolverDnSpotrf_bufferSize | cusolverDnDpotrf_bufferSize(
            Opaque, c_int, c_int, Address, c_int, *mut c_int
        ) -> c_int;
        cusolverDnSpotrf | cusolverDnDpotrf(Opaque, c_int, c_int, Address, c_int, Address, c_int, Address) -> c_int;
        cusolverDnSpotrfBatched | cusolverDnDpotrfBatched(
            Opaque, c_int, c_int, Address, c_int, Address, c_int
        ) -> c_int;
        cusolverDnSgetrf_bufferSize | cusolverDnDgetrf_bufferSize(
            Opaque, c_int, c_int, Address, c_int, *mut c_int
        ) -> c_int;
        cusolverDnSgetrf | cusolverDnDgetrf(Opaque, c_int, c_int, Address, c_int, Address, Address, Address) -> c_int;
        cusolverDnSgeqrf_bufferSize | cusolverDnDgeqrf_bufferSize(
            Opaque, c_int, c_int, Address, c_int, *mut c_int
        ) -> c_int;
        cusolverDnSgeqrf | cusolverDnDgeqrf(
            Opaque, c_int, c_int, Address, c_int, Address, Address, c_int, Address
        ) -> c_int;
        cusolverDnSorgqr_bufferSize | cusolverDnDorgqr_bufferSize(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, *mut c_int
        ) -> c_int;
        cusolverDnSorgqr | cusolverDnDorgqr(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address
        ) -> c_int;
        cusolverDnSsyevd_bufferSize | cusolverDnDsyevd_bufferSize(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, *mut c_int
        ) -> c_int;
        cusolverDnSsyevd | cusolverDnDsyevd(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address
        ) -> c_int;
        cusolverDnSsyevjBatched_bufferSize | cusolverDnDsyevjBatched_bufferSize(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, *mut c_int, Opaque, c_int
        ) -> c_int;
        cusolverDnSsyevjBatched | cusolverDnDsyevjBatched(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address, Opaque, c_int
        ) -> c_int;
        cusolverDnSgesvdj_bufferSize | cusolverDnDgesvdj_bufferSize(
            Opaque, c_int, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address, c_int, *mut c_int, Opaque
        ) -> c_int;
        cusolverDnSgesvdj | cusolverDnDgesvdj(
            Opaque, c_int, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address, c_int, Address, c_int, Address, Opaque
        ) -> c_int;
        cusolverDnSgesvdjBatched_bufferSize | cusolverDnDgesvdjBatched_bufferSize(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address, c_int, *mut c_int, Opaque, c_int
        ) -> c_int;
        cusolverDnSgesvdjBatched | cusolverDnDgesvdjBatched(
            Opaque, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address, c_int, Address, c_int, Address, Opaque, c_int
        ) -> c_int;
    }
}

functions! {
    Cublas {
        cublasCreate_v2(*mut Opaque) -> c_int;
        cublasSetStream_v2(Opaque, CUstream) -> c_int;
        cublasSgetrfBatched | cublasDgetrfBatched(Opaque, c_int, Address, c_int, Address, Address, c_int) -> c_int;
        cublasStrsm_v2 | cublasDtrsm_v2(
            Opaque, c_int, c_int, c_int, c_int, c_int, c_int, *const c_void, Address, c_int, Address, c_int
        ) -> c_int;
        cublasStrsmBatched | cublasDtrsmBatched(
            Opaque, c_int, c_int, c_int, c_int, c_int, c_int, *const c_void, Address, c_int, Address, c_int, c_int
        ) -> c_int;
    }
}

functions! {
    Cufft {
        cufftCreate(*mut c_int) -> c_int;
        cufftDestroy(c_int) -> c_int;
        cufftSetAutoAllocation(c_int, c_int) -> c_int;
        cufftMakePlanMany64(
            c_int, c_int, *mut i64, *mut i64, i64, i64, *mut i64, i64, i64, c_int, i64, *mut usize
        ) -> c_int;
        cufftSetStream(c_int, CUstream) -> c_int;
        cufftSetWorkArea(c_int, Address) -> c_int;
        cufftExecC2C | cufftExecZ2Z(c_int, Address, Address, c_int) -> c_int;
        cufftExecR2C | cufftExecD2Z(c_int, Address, Address) -> c_int;
    }
}

pub(super) type NcclStatus = c_int;
pub(super) type NcclComm = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct NcclId(pub [u8; 128]);

/// The start of `ncclConfig_t`. NCCL gives the rest its defaults.
#[repr(C)]
pub(super) struct NcclConfig {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cluster_size: c_int,
}

functions! {
    Nccl {
        ncclGetVersion(*mut c_int) -> NcclStatus;
        ncclGetUniqueId(*mut NcclId) -> NcclStatus;
        ncclCommInitRankConfig(*mut NcclComm, c_int, NcclId, c_int, *mut NcclConfig) -> NcclStatus;
        ncclCommDestroy(NcclComm) -> NcclStatus;
        ncclCommAbort(NcclComm) -> NcclStatus;
        ncclCommGetAsyncError(NcclComm, *mut NcclStatus) -> NcclStatus;
        ncclGetErrorString(NcclStatus) -> *const c_char;
        ncclGetLastError(NcclComm) -> *const c_char;
        ncclGroupStart() -> NcclStatus;
        ncclGroupEnd() -> NcclStatus;
        ncclAllReduce(Address, Address, usize, c_int, c_int, NcclComm, CUstream) -> NcclStatus;
        ncclReduceScatter(Address, Address, usize, c_int, c_int, NcclComm, CUstream) -> NcclStatus;
        ncclReduce(Address, Address, usize, c_int, c_int, c_int, NcclComm, CUstream) -> NcclStatus;
        ncclBroadcast(Address, Address, usize, c_int, c_int, NcclComm, CUstream) -> NcclStatus;
        ncclAllGather(Address, Address, usize, c_int, NcclComm, CUstream) -> NcclStatus;
    }
}
