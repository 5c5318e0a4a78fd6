//! Matmul through cuBLASLt. That is column-major, so it is asked for `cᵀ = bᵀ · aᵀ`.

use super::{
    api::CublasLt,
    call::{CallArguments, Prepared},
    driver::{Context, Failure, Handle, Outcome, Stream},
    libraries::CUBLAS_LT,
};
use crate::{
    dtype::DType,
    fp8::Fp8,
    ir::{
        op::Routine,
        plan::{Call, Operand},
    },
    layout::gcd,
};
use cudarc::cublaslt::{
    result::CublasError,
    sys::{
        self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
        cublasLtMatrixLayoutAttribute_t::*, cudaDataType_t::*,
    },
};
use lru::LruCache;
use parking_lot::Mutex;
use std::{
    ffi::c_void,
    num::NonZero,
    ptr::null_mut,
    sync::{Arc, OnceLock},
};

const WORKSPACE_BYTES: usize = 32 << 20;
const CANDIDATES: usize = 12;
const CACHED_PROBLEMS: NonZero<usize> = NonZero::new(1024).unwrap();
/// `CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE`: the parts of a split sum stay in `f32`.
const WIDE_REDUCTION: u32 = 2;

impl From<CublasError> for Failure {
    fn from(error: CublasError) -> Failure {
        Failure(format!("cuBLASLt gave {:?}", error.0))
    }
}

pub(super) struct Blas {
    handle: OnceLock<Result<Handle<sys::cublasLtHandle_t>, CublasError>>,
    gemms: Mutex<LruCache<Problem, Arc<Gemm>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    /// In cuBLASLt's order: `b`, `a`, `c`.
    matrices: [Matrix; 3],
    batch: usize,
    bias: bool,
    /// It has a matrix in the place of a bias.
    adds: bool,
    /// A scale comes before the bias.
    is_scaled: bool,
    tf32: bool,
}

/// As it lies in memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Matrix {
    dtype: DType,
    line_length: usize,
    lines: usize,
    line_stride: i64,
    batch_stride: i64,
    row_major: bool,
    /// In bytes.
    alignment: u32,
}

impl Matrix {
    fn new(Operand { slice, shape, strides, dtype }: &Operand) -> Matrix {
        let (line_stride, row_major) =
            Operand::leading_dimension(shape, strides).expect("the compiler passes matrices");
        let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
        let (lines, line_length) = if row_major { (rows, columns) } else { (columns, rows) };
        let batch_stride = if shape.len() == 3 && shape[0] > 1 { strides[0] } else { 0 };
        let alignment = gcd(gcd(256, slice.offset as i64), batch_stride * dtype.size() as i64) as u32;
        Matrix { dtype: *dtype, line_length, lines, line_stride, batch_stride, row_major, alignment }
    }
}

fn data_type(dtype: DType) -> sys::cudaDataType_t {
    match dtype {
        DType::F16 => CUDA_R_16F,
        DType::BF16 => CUDA_R_16BF,
        DType::F64 => CUDA_R_64F,
        DType::F32 => CUDA_R_32F,
        DType::F8E4M3 => CUDA_R_8F_E4M3,
        DType::F8E5M2 => CUDA_R_8F_E5M2,
        DType::Bool
        | DType::U8
        | DType::U16
        | DType::U32
        | DType::U64
        | DType::I8
        | DType::I16
        | DType::I32
        | DType::I64 => unreachable!("a product of {dtype} is a reduction"),
    }
}

fn api() -> &'static CublasLt {
    CUBLAS_LT.as_ref().expect("a device does not open without cuBLASLt")
}

/// Makes a handle or a descriptor, with a function whose first argument is where to put it.
macro_rules! create {
    ($creator:ident($($argument:expr),*)) => {{
        let mut made = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { (api().$creator)(&mut made, $($argument),*) }.result().map(|()| made)
    }};
}

/// Sets an attribute of a live descriptor to a value of the attribute's documented type.
macro_rules! set {
    ($setter:ident($descriptor:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        // SAFETY: as the macro's callers vouch.
        unsafe { (api().$setter)($descriptor, $attribute, (&raw const value).cast(), size_of_val(&value)) }.result()
    }};
}

struct Gemm {
    handle: Handle<sys::cublasLtHandle_t>,
    problem: Problem,
    operation: Handle<sys::cublasLtMatmulDesc_t>,
    layouts: Handle<[sys::cublasLtMatrixLayout_t; 3]>,
    /// The first is the one to run. Timing leaves just one.
    candidates: Mutex<Vec<sys::cublasLtMatmulHeuristicResult_t>>,
}

impl Blas {
    pub fn new() -> Blas {
        Blas { handle: OnceLock::new(), gemms: Mutex::new(LruCache::new(CACHED_PROBLEMS)) }
    }

    pub fn prepare(&self, call: &Call) -> Outcome<Arc<dyn Prepared>> {
        let handle = (*self.handle.get_or_init(|| create!(cublasLtCreate()).map(Handle)))?;
        let (c, adds) = (&call.outputs[0], call.addend().is_some());
        let mut matrices = [&call.inputs[1], &call.inputs[0], c].map(Matrix::new);
        if let Routine::ScaledMatmul([a, b]) = call.routine {
            let dtype = |format| if format == Fp8::E4M3 { DType::F8E4M3 } else { DType::F8E5M2 };
            (matrices[0].dtype, matrices[1].dtype) = (dtype(b), dtype(a));
        }
        let is_scaled = matrices[0].dtype.fp8().is_some();
        let problem = Problem {
            matrices,
            batch: if c.shape.len() == 3 { c.shape[0] } else { 1 },
            bias: !adds && call.inputs.len() == 3 + usize::from(is_scaled),
            adds,
            is_scaled,
            tf32: call.routine == Routine::Matmul { tf32: true } && call.inputs[0].dtype == DType::F32,
        };
        Ok(self.gemms.lock().try_get_or_insert(problem, || Gemm::new(handle, problem).map(Arc::new))?.clone())
    }
}

impl Gemm {
    fn new(handle: Handle<sys::cublasLtHandle_t>, problem: Problem) -> Outcome<Gemm> {
        let [b, a, c] = problem.matrices;
        let compute = match a.dtype {
            DType::F64 => CUBLAS_COMPUTE_64F,
            DType::F16 | DType::BF16 | DType::F32 if problem.tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            DType::F8E4M3 | DType::F8E5M2 | DType::F16 | DType::BF16 | DType::F32 => CUBLAS_COMPUTE_32F,
            DType::Bool
            | DType::U8
            | DType::U16
            | DType::U32
            | DType::U64
            | DType::I8
            | DType::I16
            | DType::I32
            | DType::I64 => unreachable!("a product of {} is a reduction", a.dtype),
        };
        let operation = create!(cublasLtMatmulDescCreate(compute, data_type(a.dtype.computed_in())))?;
        let (layouts, candidates) = (Handle([null_mut(); 3]), Mutex::default());
        let mut gemm = Gemm { handle, problem, operation: Handle(operation), layouts, candidates };
        set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(!b.row_major)))?;
        set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(!a.row_major)))?;
        if problem.bias {
            set!(cublasLtMatmulDescSetAttribute(
                operation,
                CUBLASLT_MATMUL_DESC_EPILOGUE,
                sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS
            ))?;
            // The heuristic looks only at this pointer's alignment.
            set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 16u64))?;
        }
        if problem.is_scaled {
            set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 16u64))?;
            // A gradient's sums are long, so they are moved to full `f32` every so often.
            set!(cublasLtMatmulDescSetAttribute(
                operation,
                CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                i8::from(a.dtype == b.dtype)
            ))?;
        }
        let batch = i32::try_from(problem.batch).map_err(|_| Failure("a matmul has more than 2^31 batches".into()))?;
        for (layout, matrix) in gemm.layouts.0.iter_mut().zip(problem.matrices) {
            let (length, lines) = (matrix.line_length as u64, matrix.lines as u64);
            *layout = create!(cublasLtMatrixLayoutCreate(data_type(matrix.dtype), length, lines, matrix.line_stride))?;
            set!(cublasLtMatrixLayoutSetAttribute(*layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch))?;
            set!(cublasLtMatrixLayoutSetAttribute(
                *layout,
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                matrix.batch_stride
            ))?;
        }

        let preference = create!(cublasLtMatmulPreferenceCreate())?;
        let suggested = gemm.suggest(preference, [b, a, c, c].map(|matrix| matrix.alignment), c.dtype.is_half());
        // SAFETY: nothing uses the preference after this.
        unsafe { (api().cublasLtMatmulPreferenceDestroy)(preference) }.result()?;
        gemm.candidates = Mutex::new(suggested?);
        Ok(gemm)
    }

    fn suggest(
        &self,
        preference: sys::cublasLtMatmulPreference_t,
        alignments: [u32; 4],
        is_half: bool,
    ) -> Outcome<Vec<sys::cublasLtMatmulHeuristicResult_t>> {
        set!(cublasLtMatmulPreferenceSetAttribute(
            preference,
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            WORKSPACE_BYTES
        ))?;
        let attributes = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        for (attribute, alignment) in attributes.into_iter().zip(alignments) {
            set!(cublasLtMatmulPreferenceSetAttribute(preference, attribute, alignment))?;
        }
        if is_half {
            set!(cublasLtMatmulPreferenceSetAttribute(
                preference,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                WIDE_REDUCTION
            ))?;
        }
        let (mut found, mut count, [b, a, c]) = (Vec::with_capacity(CANDIDATES), 0, self.layouts.0);
        // SAFETY: the descriptors are live, and cuBLASLt fills the first `count` of the results that there is room for.
        unsafe {
            let (handle, operation, room) = (self.handle.0, self.operation.0, CANDIDATES as i32);
            (api().cublasLtMatmulAlgoGetHeuristic)(
                handle,
                operation,
                b,
                a,
                c,
                c,
                preference,
                room,
                found.as_mut_ptr(),
                &mut count,
            )
            .result()?;
            found.set_len(count as usize);
        }
        if found.is_empty() { Err(Failure("cuBLASLt has no algorithm for a matmul".into())) } else { Ok(found) }
    }

    fn run(
        &self,
        candidate: &sys::cublasLtMatmulHeuristicResult_t,
        arguments: CallArguments<'_>,
        stream: Stream,
    ) -> Outcome {
        let addresses: Vec<*mut c_void> =
            arguments.inputs().chain(arguments.outputs()).map(|address| address as _).collect();
        let (a, b, c, [b_layout, a_layout, c_layout]) =
            (addresses[0], addresses[1], addresses[addresses.len() - 1], self.layouts.0);
        let (operation, last_input) = (self.operation.0, addresses[addresses.len() - 2]);
        if self.problem.bias {
            set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, last_input))?;
        }
        if self.problem.is_scaled {
            set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, addresses[2]))?;
        }
        let one = if self.problem.matrices[0].dtype == DType::F64 { 1f64.to_bits() } else { 1f32.to_bits().into() };
        let (beta, addend) = if self.problem.adds { (one, last_input) } else { (0, c) };
        // SAFETY: the compiler made the operands as the layouts describe them, and the workspace as large as was asked.
        unsafe {
            (api().cublasLtMatmul)(
                self.handle.0,
                operation,
                (&raw const one).cast(),
                b,
                b_layout,
                a,
                a_layout,
                (&raw const beta).cast(),
                addend,
                c_layout,
                c,
                c_layout,
                &candidate.algo,
                arguments.workspace as _,
                candidate.workspaceSize,
                stream.raw().cast(),
            )
            .result()?;
        }
        Ok(())
    }
}

impl Prepared for Gemm {
    fn workspace_bytes(&self) -> usize {
        self.candidates.lock().iter().map(|candidate| candidate.workspaceSize).max().unwrap_or(0)
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        self.run(&self.candidates.lock()[0], arguments, stream)
    }

    fn tune(&self, context: &'static Context, arguments: CallArguments<'_>) -> Outcome {
        let [b, _, c] = self.problem.matrices;
        let repeats = ((1 << 37) / (self.problem.batch * c.lines * b.lines * b.line_length)).clamp(1, 8);
        let time = |candidate: &_| context.time(repeats, |stream| self.run(candidate, arguments, stream));
        let mut candidates = self.candidates.lock();
        if candidates.len() > 1 {
            let timed = candidates.iter().filter_map(|candidate| Some((time(candidate).ok()?, *candidate)));
            *candidates = vec![timed.min_by_key(|(time, _)| *time).map_or(candidates[0], |(_, fastest)| fastest)];
        }
        Ok(())
    }
}

impl Drop for Gemm {
    fn drop(&mut self) {
        // SAFETY: each was created for this value alone, and a launch does not keep them.
        unsafe {
            (api().cublasLtMatmulDescDestroy)(self.operation.0);
            for layout in self.layouts.0.into_iter().filter(|layout| !layout.is_null()) {
                (api().cublasLtMatrixLayoutDestroy)(layout);
            }
        }
    }
}
