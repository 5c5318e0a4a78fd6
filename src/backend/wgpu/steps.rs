//! Turns a plan's steps into dispatches, or says why this adapter cannot run them. Pure, so it is tested with none.

use super::{
    adapter::Hardware,
    custom,
    dispatch::Dispatch,
    print::{Printed, print},
    rows,
};
use crate::{
    dtype::DType,
    ir::{
        kernel::Kernel,
        launch::{Launch, Launches},
        op::Routine,
        plan::{Plan, Step, Work},
    },
};
use std::cell::OnceCell;

/// The dispatches of each step.
pub(crate) fn dispatches(plan: &Plan, launches: &Launches, hardware: Hardware) -> Result<Vec<Vec<Dispatch>>, String> {
    let printed: Vec<OnceCell<Printed>> = launches.kernels.iter().map(|_| OnceCell::new()).collect();
    let generated = |launch: &Launch| {
        let loops = &launches.kernels[launch.kernel];
        if loops.index != DType::I32 {
            return Err("wgpu counts elements in 32 bits, and this op has about 2^31 or more".to_owned());
        }
        let printed = printed[launch.kernel].get_or_init(|| print(loops, hardware));
        Ok(printed.dispatch(loops, launch, &plan.allocations))
    };
    let blamed = |(step, launches): (&Step, &Vec<Launch>)| {
        of_step(plan, step, launches.iter().map(generated), hardware).map_err(|reason| match step.origins.last() {
            Some(origin) => format!("{origin}: {reason}"),
            None => reason,
        })
    };
    plan.steps.iter().zip(&launches.steps).map(blamed).collect()
}

pub(super) fn require_room(bytes: usize, hardware: Hardware) -> Result<(), String> {
    match hardware.binding_bytes {
        most if bytes > most => Err(format!(
            "a tensor of {bytes} bytes is larger than the {most} bytes that this adapter can bind. Split it"
        )),
        _ => Ok(()),
    }
}

fn of_step(
    plan: &Plan,
    step: &Step,
    generated: impl Iterator<Item = Result<Dispatch, String>>,
    hardware: Hardware,
) -> Result<Vec<Dispatch>, String> {
    let computes_f64 = |kernel: &Kernel| kernel.values.iter().any(|value| value.dtype == DType::F64);
    let has_f64 = match &step.work {
        Work::Kernel(kernel, _) => computes_f64(kernel),
        Work::Call(call) => {
            call.inputs[0].dtype == DType::F64 || call.region.iter().any(|region| computes_f64(&region.kernel))
        }
    };
    if has_f64 && !hardware.f64 {
        return Err("this adapter has no f64. Cast to f32 with `to_dtype` before moving to it".to_owned());
    }
    step.work.accesses().iter().try_for_each(|(slice, _)| require_room(plan.buffer_sizes[slice.buffer], hardware))?;
    let dispatches = match &step.work {
        Work::Kernel(..) => generated.collect::<Result<_, _>>()?,
        Work::Call(call) => match call.routine {
            Routine::Flash(_) | Routine::KeptBits | Routine::Generated(_) => generated.collect::<Result<_, _>>()?,
            Routine::Scan(combiner) => vec![rows::scan(call, combiner)],
            Routine::Argsort { descending } => rows::argsort(call, descending),
            Routine::Custom(source) => vec![custom::dispatch(call, source)],
            Routine::Attention(_)
            | Routine::AttentionGrad(_)
            | Routine::Select { .. }
            | Routine::Solver(_)
            | Routine::Fourier(_)
            | Routine::Matmul { .. }
            | Routine::ScaledMatmul(_)
            | Routine::Transpose
            | Routine::GroupedMatmul(_)
            | Routine::PackedMatmul { .. }
            | Routine::Convolution(..) => {
                unreachable!("there is no library")
            }
        },
    };
    let (most, needed) = (hardware.storage_bindings, dispatches.iter().map(|dispatch| dispatch.bindings.len()).max());
    match needed {
        Some(needed) if needed > most => {
            Err(format!("the kernel binds {needed} buffers, and this adapter allows {most}"))
        }
        _ => Ok(dispatches),
    }
}
