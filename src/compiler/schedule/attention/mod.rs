//! The template of attention in linear memory.
//!
//! `walk` goes through the tiles, `region` computes their scores, and `output` and `gradient` do the rest of each kernel.
//! All four are the same on every GPU. What differs is the [`Multiplier`].

mod dropout;
mod fma;
mod fragment;
mod gradient;
mod matrices;
mod multiplier;
mod output;
mod region;
mod stats;
mod tensor_cores;
mod walk;

use super::{
    call::CallTask,
    code::{Code, Scheduled},
    launch::{LARGE_INDEX, is_large},
};
use crate::{
    compiler::tiling::{Pass, Tiling, Unit, Widths},
    dtype::DType,
    ir::{flash::Flash, gpu::Gpu, index::Var},
};
pub(super) use dropout::kept_bits;
use multiplier::Multiplier;
use region::Region;
use walk::Walk;

/// Every size but the features is a parameter, as these kernels are the slowest to compile.
pub(super) fn schedule(task: &CallTask<'_>, flash: Flash, gpu: &Gpu) -> Vec<Scheduled> {
    let passes: &[Pass] = if flash.is_gradient { &[Pass::KeyGrad, Pass::QueryGrad] } else { &[Pass::Output] };
    passes.iter().map(|&pass| kernel(task, flash, gpu, pass)).collect()
}

fn kernel(task: &CallTask<'_>, flash: Flash, gpu: &Gpu, pass: Pass) -> Scheduled {
    let (terms, outputs) = (usize::from(flash.terms), &task.outputs);
    let widths =
        Widths { dtype: task.inputs[0].dtype(), features: [0, 2].map(|at| task.inputs[at].shape[3] / terms), terms };
    let (tile, kept) = if pass == Pass::KeyGrad { (flash.by_keys, Var::Column) } else { (flash.by_queries, Var::Row) };
    let (tiling, region) = (Tiling::new(gpu, widths, pass, tile), Region::new(task, kept));

    // The last tile's addresses pass the end by up to two tiles.
    let overhang = |strides: &[i64]| strides.iter().rev().nth(1).map_or(0, |stride| stride.abs() * 512);
    let is_large =
        task.inputs.iter().chain(outputs).any(|tensor| tensor.reach() + overhang(tensor.strides) > LARGE_INDEX)
            || region.indices().any(is_large);
    let mut whole = Code::new(tiling.threads, if is_large { DType::I64 } else { DType::I32 }, Vec::new());
    let code = &mut whole;
    let multiplier: &dyn Multiplier = match tiling.unit {
        Unit::TensorCores(team) => &tensor_cores::TensorCores::new(code, tiling, team),
        Unit::Matrices(shape) => &matrices::Cooperative::new(code, tiling, shape),
        Unit::Fma => &fma::Fma::new(code, tiling, gpu),
    };
    let walk = Walk::enter(code, (task, flash, gpu), tiling, multiplier, &region);
    match pass {
        Pass::Output => output::write(code, &walk, [outputs[0], outputs[1]]),
        Pass::QueryGrad => gradient::of_queries(code, &walk, outputs[0]),
        Pass::KeyGrad => gradient::of_keys(code, &walk, [outputs[1], outputs[2]]),
    }
    code.loops.resident_threads = tiling.resident_threads(gpu);
    whole.finish(walk.workgroups)
}
