//! From a program to a plan. Pure: a device is only a [`Target`], and all that was learnt by running is in [`Choices`].
//!
//! The parts run in this order, and none imports a later one:
//!
//! | Part | Decides |
//! |---|---|
//! | `outputs` | Which held values are stored, and which inputs may be donated |
//! | `legalize` | The tensor IR: composites expanded, repeats merged, layouts chosen, library calls made or decomposed |
//! | `fuse` | The kernel IR: what is inlined, what shares a kernel, and which kernels share a launch |
//! | `memory` | Each buffer's memory, what each step waits for, and the signal |
//! | `generalize` | Which kernels take their sizes as parameters |

mod choices;
mod fuse;
mod generalize;
mod legalize;
mod memory;
mod outputs;
pub(crate) mod schedule;

pub(crate) use choices::{Baseline, Choices};

use crate::{graph::Program, ir::plan::Plan, target::Target};

pub(crate) fn compile(program: &Program, target: &Target, choices: &Choices) -> Plan {
    let selection = outputs::select(program);
    let legalized = legalize::legalize(program, &selection.stored, target, choices);
    let graph = &legalized.graph;
    let (steps, buffers) = fuse::fuse(graph, &selection.released, target, choices);
    let mut plan = memory::plan(steps, &buffers, &graph.outputs, target);
    plan.signal = memory::find_signal(&plan, program);
    (plan.unrolled, plan.refusals) = (legalized.unrolled, legalized.refusals);
    if let Some(baseline) = &choices.baseline {
        generalize::generalize(&mut plan, baseline);
    }
    plan
}
