//! Fourier transforms through cuFFT.

use super::{
    api::Cufft,
    call::{CallArguments, Prepared},
    driver::{Context, Failure, Outcome, Stream},
    libraries::CUFFT,
};
use crate::{
    dtype::DType,
    ir::{plan::Call, solver::Fourier},
};
use lru::LruCache;
use parking_lot::Mutex;
use std::{ffi::c_int, num::NonZero, ptr::null_mut, sync::Arc};

const CACHED_PLANS: NonZero<usize> = NonZero::new(64).unwrap();

/// The transform, its dtype, its rows and their length.
type Problem = (Fourier, DType, usize, usize);

pub(super) struct Plans(Mutex<LruCache<Problem, Arc<Plan>>>);

struct Plan {
    api: &'static Cufft,
    context: &'static Context,
    /// It holds the stream and the workspace of a launch.
    handle: Mutex<c_int>,
    problem: Problem,
    workspace_bytes: usize,
}

fn check(status: c_int) -> Outcome {
    if status == 0 { Ok(()) } else { Err(Failure(format!("cuFFT gave status {status}"))) }
}

impl Plans {
    pub fn new() -> Plans {
        Plans(Mutex::new(LruCache::new(CACHED_PLANS)))
    }

    pub fn prepare(&self, context: &'static Context, call: &Call, fourier: Fourier) -> Outcome<Arc<dyn Prepared>> {
        let input = &call.inputs[0];
        let problem = (fourier, input.dtype, input.shape[0], input.shape[1]);
        Ok(self.0.lock().try_get_or_insert(problem, || Plan::new(context, problem).map(Arc::new))?.clone())
    }
}

impl Plan {
    fn new(context: &'static Context, problem @ (fourier, dtype, rows, length): Problem) -> Outcome<Plan> {
        let (api, mut handle) = (CUFFT.as_ref().ok_or_else(|| Failure("cuFFT was not found".into()))?, 0);
        // `cufftType`
        let kind = 0x29 + c_int::from(fourier == Fourier::Real) + if dtype == DType::F64 { 0x40 } else { 0 };
        // SAFETY: the pointers are to live numbers. Without a layout, the rows have no gaps.
        unsafe {
            check((api.cufftCreate)(&mut handle))?;
            let mut plan = Plan { api, context, handle: Mutex::new(handle), problem, workspace_bytes: 0 };
            check((api.cufftSetAutoAllocation)(handle, 0))?;
            let (length, bytes) = (&mut (length as i64), &mut plan.workspace_bytes);
            check((api.cufftMakePlanMany64)(
                handle,
                1,
                length,
                null_mut(),
                1,
                0,
                null_mut(),
                1,
                0,
                kind,
                rows as i64,
                bytes,
            ))?;
            Ok(plan)
        }
    }
}

impl Prepared for Plan {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let (api, handle, (fourier, dtype, ..), [from, to]) =
            (self.api, self.handle.lock(), self.problem, arguments.ends());
        let direction = if fourier == Fourier::Inverse { 1 } else { -1 };
        // SAFETY: the operands and the workspace have the plan's sizes.
        unsafe {
            check((api.cufftSetStream)(*handle, stream.raw()))?;
            if self.workspace_bytes > 0 {
                check((api.cufftSetWorkArea)(*handle, arguments.workspace))?;
            }
            check(match (fourier, dtype) {
                (Fourier::Real, DType::F64) => (api.cufftExecD2Z)(*handle, from, to),
                (Fourier::Real, _) => (api.cufftExecR2C)(*handle, from, to),
                (_, DType::F64) => (api.cufftExecZ2Z)(*handle, from, to, direction),
                _ => (api.cufftExecC2C)(*handle, from, to, direction),
            })
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and no launch still reads its tables.
        let destroy = |()| check(unsafe { (self.api.cufftDestroy)(*self.handle.get_mut()) });
        let _ = self.context.bind().and_then(|()| self.context.stream.wait()).and_then(destroy);
    }
}
