//! Decompositions through cuSOLVER and cuBLAS. Some of their calls wait for the device, so none is captured.

use super::{
    api::{Cublas, Cusolver, Opaque},
    call::{CallArguments, Prepared},
    driver::{Context, Failure, Function, Handle, Outcome, Stream},
    libraries::SOLVERS,
    nvrtc::{Kernels, PIVOTS, POINTERS},
    rows::{THREADS, grid},
    transfer,
};
use crate::{
    dtype::DType,
    ir::{
        plan::{Call, Operand},
        solver::Solver,
    },
    layout,
    memory::{ALIGNMENT, Address},
};
use parking_lot::Mutex;
use std::{ffi::c_int, ptr::null_mut, sync::Arc};

/// Past so many rows, one matrix fills the GPU, and the batched calls are slower than a loop.
const BATCHED_ROWS: c_int = 512;
/// The most that the batched Jacobi methods take.
const JACOBI_ROWS: c_int = 32;
const LOWER: c_int = 0;
const WITH_VECTORS: c_int = 1;

/// Made at the first call.
#[derive(Default)]
pub(super) struct Solvers(Mutex<Option<&'static Mutex<Handles>>>);

/// A handle is not safe to share.
struct Handles {
    solver: (&'static Cusolver, Handle<Opaque>),
    blas: (&'static Cublas, Handle<Opaque>),
    /// The default settings of the Jacobi methods.
    eigh: Handle<Opaque>,
    svd: Handle<Opaque>,
}

fn check(call: &str, status: c_int) -> Outcome {
    if status == 0 { Ok(()) } else { Err(Failure(format!("{call} gave status {status}"))) }
}

/// Calls the function for the job's dtype. Its operands must have the sizes that it is told.
macro_rules! typed {
    ($job:ident, $library:expr, $single:ident | $double:ident($($argument:expr),*)) => {{
        let (api, Handle(handle)) = $library;
        let function = if $job.dtype == DType::F64 { api.$double } else { api.$single };
        // SAFETY: as the macro's callers vouch.
        check(stringify!($single), unsafe { function(handle, $($argument),*) })
    }};
}

impl Handles {
    fn new(stream: Stream) -> Outcome<Handles> {
        let (solver, blas) = SOLVERS.as_ref().map_err(|reason| Failure(reason.clone()))?;
        let [mut of_solver, mut of_blas, mut eigh, mut svd] = [null_mut(); 4];
        // SAFETY: the pointers are to live handles.
        unsafe {
            check("cusolverDnCreate", (solver.cusolverDnCreate)(&mut of_solver))?;
            check("cusolverDnSetStream", (solver.cusolverDnSetStream)(of_solver, stream.raw()))?;
            check("cusolverDnCreateSyevjInfo", (solver.cusolverDnCreateSyevjInfo)(&mut eigh))?;
            check("cusolverDnCreateGesvdjInfo", (solver.cusolverDnCreateGesvdjInfo)(&mut svd))?;
            check("cublasCreate", (blas.cublasCreate_v2)(&mut of_blas))?;
            check("cublasSetStream", (blas.cublasSetStream_v2)(of_blas, stream.raw()))?;
        }
        Ok(Handles {
            solver: (solver, Handle(of_solver)),
            blas: (blas, Handle(of_blas)),
            eigh: Handle(eigh),
            svd: Handle(svd),
        })
    }
}

struct Job {
    context: &'static Context,
    handles: &'static Mutex<Handles>,
    /// Those that write pointers, and orders.
    kernels: Vec<Arc<Function>>,
    solver: Solver,
    dtype: DType,
    /// The matrices, and the columns and rows of the last operand.
    sizes: [c_int; 3],
    is_batched: bool,
    /// The elements that the library needs at the start of the workspace.
    work: c_int,
    /// The bytes of each part that follows: two arrays of pointers, statuses, and what else the solver keeps.
    spares: [usize; 4],
}

impl Solvers {
    pub fn prepare(
        &self,
        context: &'static Context,
        kernels: &Kernels,
        call: &Call,
        solver: Solver,
    ) -> Outcome<Arc<dyn Prepared>> {
        let handles = match &mut *self.0.lock() {
            Some(handles) => *handles,
            none => *none.insert(Box::leak(Box::new(Mutex::new(Handles::new(context.stream)?)))),
        };
        let Operand { shape, dtype, .. } = &call.inputs[call.inputs.len() - 1];
        if call
            .inputs
            .iter()
            .chain(&call.outputs)
            .any(|x| x.shape[0].max(layout::numel(&x.shape[1..])) > i32::MAX as usize)
        {
            return Err(Failure(format!("{} is too large for cuSOLVER", call.signature())));
        }
        let (sizes, size) = ([0, 1, 2].map(|dim| shape[dim] as c_int), dtype.size());
        let (most_rows, kept) = match solver {
            Solver::Cholesky | Solver::Triangular { .. } => (BATCHED_ROWS, 0),
            Solver::Lu => (BATCHED_ROWS, 4 * shape[0] * shape[2]),
            Solver::Qr { .. } => (0, size * shape[2]),
            Solver::Eigh => (JACOBI_ROWS, 0),
            Solver::Svd => (JACOBI_ROWS, size * layout::numel(shape)),
        };
        let (kernels, is_batched) =
            (kernels.load(&[POINTERS.text, PIVOTS.text], || ())?.0, sizes[0] > 1 && sizes[2] <= most_rows);
        let spares = [8 * shape[0], 8 * shape[0], 4 * shape[0], kept];
        let job = Job { context, handles, kernels, solver, dtype: *dtype, sizes, is_batched, work: 0, spares };
        Ok(Arc::new(Job { work: job.measure(call)?, ..job }))
    }
}

impl Job {
    fn measure(&self, call: &Call) -> Outcome<c_int> {
        let (Handles { solver, eigh: Handle(eigh), svd: Handle(svd), .. }, [count, n, m]) =
            (&*self.handles.lock(), self.sizes);
        let (mut first, mut second) = (0, 0);
        let (job, solver, work) = (self, *solver, &raw mut first);
        match (self.solver, self.is_batched) {
            (Solver::Cholesky, false) => {
                typed!(job, solver, cusolverDnSpotrf_bufferSize | cusolverDnDpotrf_bufferSize(LOWER, n, 0, n, work))
            }
            (Solver::Lu, false) => {
                typed!(job, solver, cusolverDnSgetrf_bufferSize | cusolverDnDgetrf_bufferSize(n, n, 0, n, work))
            }
            (Solver::Cholesky | Solver::Lu | Solver::Triangular { .. }, _) => Ok(()),
            (Solver::Qr { .. }, _) => {
                let columns = call.outputs[1].shape[1] as c_int;
                typed!(
                    job,
                    solver,
                    cusolverDnSorgqr_bufferSize
                        | cusolverDnDorgqr_bufferSize(m, columns, m.min(n), 0, m, 0, &mut second)
                )?;
                typed!(job, solver, cusolverDnSgeqrf_bufferSize | cusolverDnDgeqrf_bufferSize(m, n, 0, m, work))
            }
            (Solver::Eigh, false) => {
                typed!(
                    job,
                    solver,
                    cusolverDnSsyevd_bufferSize | cusolverDnDsyevd_bufferSize(WITH_VECTORS, LOWER, n, 0, n, 0, work)
                )
            }
            (Solver::Eigh, true) => typed!(
                job,
                solver,
                cusolverDnSsyevjBatched_bufferSize
                    | cusolverDnDsyevjBatched_bufferSize(WITH_VECTORS, LOWER, n, 0, n, 0, work, *eigh, count)
            ),
            (Solver::Svd, false) => typed!(
                job,
                solver,
                cusolverDnSgesvdj_bufferSize
                    | cusolverDnDgesvdj_bufferSize(WITH_VECTORS, 0, n, n, 0, n, 0, 0, n, 0, n, work, *svd)
            ),
            (Solver::Svd, true) => typed!(
                job,
                solver,
                cusolverDnSgesvdjBatched_bufferSize
                    | cusolverDnDgesvdjBatched_bufferSize(WITH_VECTORS, n, n, 0, n, 0, 0, n, 0, n, work, *svd, count)
            ),
        }?;
        Ok(first.max(second))
    }

    /// Where each spare starts in the workspace, and where that ends.
    fn offsets(&self) -> [usize; 5] {
        let mut end = 0;
        let [a, b, c, d] = self.spares;
        [self.work as usize * self.dtype.size(), a, b, c, d].map(|bytes| {
            end += bytes.next_multiple_of(ALIGNMENT);
            end
        })
    }
}

/// The matrices of an operand, from one of them on.
#[derive(Clone, Copy)]
struct Batch {
    start: Address,
    each: u64,
}

impl Batch {
    fn from(self, matrix: c_int) -> Address {
        self.start + self.each * matrix as u64
    }
}

impl Prepared for Job {
    fn workspace_bytes(&self) -> usize {
        self.offsets()[4]
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let (&Handles { solver, blas, eigh: Handle(eigh), svd: Handle(svd) }, job) = (&*self.handles.lock(), self);
        let ([count, n, m], CallArguments { call, workspace: work, .. }, len) = (self.sizes, arguments, self.work);
        let batch = |(operand, start): (&Operand, Address)| Batch {
            start,
            each: (layout::numel(&operand.shape[1..]) * operand.dtype.size()) as u64,
        };
        let inputs = Vec::from_iter(call.inputs.iter().zip(arguments.inputs()).map(batch));
        let outputs = Vec::from_iter(call.outputs.iter().zip(arguments.outputs()).map(batch));
        let [first, second, statuses, kept, _] = self.offsets().map(|offset| work + offset as Address);
        let for_each = |kernel: usize, [a, b, c]: [u64; 3]| {
            self.kernels[kernel].launch(
                stream,
                grid(count as u64, THREADS.into())?,
                THREADS,
                &mut [a, b, c, count as u64],
            )
        };
        let pointers = |to: Address, batch: Batch| for_each(0, [to, batch.start, batch.each]).map(|()| to);
        let each = |call: &dyn Fn(c_int) -> Outcome| (0..count).try_for_each(call);

        // The libraries overwrite their operand.
        let last = inputs[inputs.len() - 1];
        let (a, status) = (
            if self.solver == Solver::Svd { Batch { start: kept, ..last } } else { outputs[0] },
            outputs[outputs.len() - 1],
        );
        transfer::copy(self.context, last.start, a.start, last.each as usize * count as usize)?;
        match self.solver {
            Solver::Cholesky if self.is_batched => {
                let all = pointers(first, a)?;
                typed!(
                    job,
                    solver,
                    cusolverDnSpotrfBatched | cusolverDnDpotrfBatched(LOWER, n, all, n, status.start, count)
                )
            }
            Solver::Cholesky => each(&|at| {
                typed!(
                    job,
                    solver,
                    cusolverDnSpotrf | cusolverDnDpotrf(LOWER, n, a.from(at), n, work, len, status.from(at))
                )
            }),
            Solver::Lu => {
                let swaps = Batch { start: kept, each: 4 * n as u64 };
                if self.is_batched {
                    let all = pointers(first, a)?;
                    typed!(job, blas, cublasSgetrfBatched | cublasDgetrfBatched(n, all, n, kept, statuses, count))?;
                } else {
                    each(&|at| {
                        typed!(
                            job,
                            solver,
                            cusolverDnSgetrf | cusolverDnDgetrf(n, n, a.from(at), n, work, swaps.from(at), statuses)
                        )
                    })?;
                }
                for_each(1, [outputs[1].start, kept, n as u64])
            }
            Solver::Triangular { upper, unit } => {
                let ([upper, unit], ones) = ([upper, unit].map(c_int::from), (1f32, 1f64));
                let one =
                    if self.dtype == DType::F64 { (&raw const ones.1).cast() } else { (&raw const ones.0).cast() };
                if self.is_batched {
                    let (left, right) = (pointers(first, inputs[0])?, pointers(second, a)?);
                    return typed!(
                        job,
                        blas,
                        cublasStrsmBatched | cublasDtrsmBatched(0, upper, 0, unit, m, n, one, left, m, right, m, count)
                    );
                }
                each(&|at| {
                    typed!(
                        job,
                        blas,
                        cublasStrsm_v2
                            | cublasDtrsm_v2(0, upper, 0, unit, m, n, one, inputs[0].from(at), m, a.from(at), m)
                    )
                })
            }
            Solver::Qr { .. } => each(&|at| {
                let (q, columns, k) = (outputs[1].from(at), call.outputs[1].shape[1] as c_int, m.min(n));
                typed!(
                    job,
                    solver,
                    cusolverDnSgeqrf | cusolverDnDgeqrf(m, n, a.from(at), m, kept, work, len, statuses)
                )?;
                transfer::copy(self.context, a.from(at), q, (m * k) as usize * self.dtype.size())?;
                typed!(job, solver, cusolverDnSorgqr | cusolverDnDorgqr(m, columns, k, q, m, kept, work, len, statuses))
            }),
            Solver::Eigh if self.is_batched => typed!(
                job,
                solver,
                cusolverDnSsyevjBatched
                    | cusolverDnDsyevjBatched(
                        WITH_VECTORS,
                        LOWER,
                        n,
                        a.start,
                        n,
                        outputs[1].start,
                        work,
                        len,
                        status.start,
                        eigh,
                        count
                    )
            ),
            Solver::Eigh => each(&|at| {
                let [a, values, status] = [a, outputs[1], status].map(|batch| batch.from(at));
                typed!(
                    job,
                    solver,
                    cusolverDnSsyevd | cusolverDnDsyevd(WITH_VECTORS, LOWER, n, a, n, values, work, len, status)
                )
            }),
            Solver::Svd if self.is_batched => {
                let [a, u, v, s, status] = [a, outputs[0], outputs[1], outputs[2], status].map(|batch| batch.start);
                typed!(
                    job,
                    solver,
                    cusolverDnSgesvdjBatched
                        | cusolverDnDgesvdjBatched(
                            WITH_VECTORS,
                            n,
                            n,
                            a,
                            n,
                            s,
                            u,
                            n,
                            v,
                            n,
                            work,
                            len,
                            status,
                            svd,
                            count
                        )
                )
            }
            Solver::Svd => each(&|at| {
                let [a, u, v, s, status] = [a, outputs[0], outputs[1], outputs[2], status].map(|batch| batch.from(at));
                typed!(
                    job,
                    solver,
                    cusolverDnSgesvdj
                        | cusolverDnDgesvdj(WITH_VECTORS, 0, n, n, a, n, s, u, n, v, n, work, len, status, svd)
                )
            }),
        }
    }
}
