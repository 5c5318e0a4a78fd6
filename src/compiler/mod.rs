//! From a program to a plan. Pure: a device is only a [`Target`], and all that was learnt by running is in [`Choices`].
//!
//! The parts run in this order, and none imports a later one:
//!
//! | Part | Decides |
//! |---|---|
//! | `outputs` | Which held values are stored, and which inputs may be donated |
//! | `chunks` | Which huge products are made, and used, some rows at a time |
//! | `legalize` | The tensor IR: composites expanded, repeats merged, layouts chosen, library calls made or decomposed |
//! | `fuse` | The kernel IR: what is inlined, what shares a kernel, and which kernels share a launch |
//! | `memory` | Each buffer's memory, what each step waits for, the signal, and which matmuls may get `rivals` |
//! | `generalize` | Which kernels take their sizes as parameters |
//! | `schedule` | The loop IR: how each kernel is dealt out to a GPU's threads. It follows [`compile`], and only for a GPU |
//!
//! In a debug build, what each part gives is verified.

mod choices;
mod chunks;
mod fuse;
mod generalize;
mod legalize;
mod memory;
mod outputs;
mod rivals;
mod schedule;
mod tiling;

pub(crate) use choices::{Baseline, Choices};
#[cfg(all(test, feature = "cuda"))]
pub(crate) use schedule::localities;
pub(crate) use schedule::schedule;

use crate::{
    graph::Program,
    ir::plan::{Plan, Work},
    target::Target,
};
use rustc_hash::FxHashMap;
use std::fmt::Display;

pub(crate) fn compile(program: &Program, target: &Target, choices: &Choices) -> Plan {
    let selection = outputs::select(program);
    let legalized = match chunks::in_chunks(program, &selection.stored, target) {
        Some(draft) => {
            let mut legalized = legalize::legalize(&draft.program, &draft.stored(), target, choices);
            legalized.graph.outputs.iter_mut().for_each(|output| output.recorded = draft.outputs[&output.recorded]);
            legalized
        }
        None => legalize::legalize(program, &selection.stored, target, choices),
    };
    let graph = &legalized.graph;
    check("legalize", graph, || graph.verify());
    let (steps, buffers) = fuse::fuse(graph, &selection.released, target, choices);
    if cfg!(debug_assertions) {
        let sizes: Vec<usize> = buffers.iter().map(|buffer| buffer.bytes).collect();
        steps.iter().for_each(|step| check("fuse", &step.work, || step.work.verify(&sizes)));
    }
    let mut plan = memory::plan(steps, &buffers, &graph.outputs, target);
    plan.signal = memory::find_signal(&plan, program);
    (plan.unrolled, plan.refusals) = (legalized.unrolled, legalized.refusals);
    check("memory", &plan, || plan.verify(&selection.released));
    if let Some(baseline) = &choices.baseline {
        generalize::generalize(&mut plan, baseline);
        check("generalize", &plan, || plan.verify(&selection.released));
    }
    share_kernels(&mut plan);
    plan
}

/// Layers and time steps repeat, and their kernels would be most of a cached plan's bytes.
fn share_kernels(plan: &mut Plan) {
    let mut known = FxHashMap::default();
    for step in &mut plan.steps {
        if let Work::Kernel(kernel, items) = &mut step.work {
            *kernel = known.entry((kernel.clone(), items[0].extent)).or_insert(kernel.clone()).clone();
        }
    }
}

fn check(part: &str, ir: &impl Display, verify: impl FnOnce() -> Result<(), String>) {
    if cfg!(debug_assertions)
        && let Err(fault) = verify()
    {
        panic!("a bug in oxyfuse's compiler: after `{part}`, {fault}\n{ir}");
    }
}

/// What `legalize` makes of a program.
#[cfg(test)]
pub(crate) fn tensor_ir(program: &Program, target: &Target) -> crate::ir::tensor::Graph {
    legalize::legalize(program, &outputs::select(program).stored, target, &Choices::default()).graph
}
