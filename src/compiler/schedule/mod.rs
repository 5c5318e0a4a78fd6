//! From kernel IR to loop IR: deals each kernel's domain out to the threads of a GPU.
//!
//! `tile` picks the sizes. `flat`, `rows` and `tables` are the schedules: each opens a launch, says which vectors a thread
//! takes, and has `body` compute the kernel's values for them. `unroll` then rewrites the result for a GPU that needs it.

mod arithmetic;
mod attention;
mod body;
mod call;
mod code;
mod contraction;
mod flat;
mod lanes;
mod launch;
mod locality;
mod reduce;
mod rows;
mod tables;
mod tile;
mod unroll;

#[cfg(all(test, feature = "cuda"))]
pub(crate) use locality::localities;

use super::rivals::rival;
use crate::ir::{
    gpu::Gpu,
    kernel::{Domain, Kernel},
    launch::{Launch, Launches, Parameter, Rival},
    op::Routine,
    plan::{Item, Plan, Work},
};
use call::CallTask;
use code::{Scheduled, Word};
use launch::Task;
use rustc_hash::FxHashMap;

/// A kernel, its workgroups and its words.
type Known = Vec<(usize, usize, Vec<Word>)>;

pub(crate) fn schedule(plan: &Plan, gpu: &Gpu) -> Launches {
    let mut launches = Launches::default();
    // Layers and time steps repeat, so most tasks and calls are known.
    let (mut tasks, mut calls) = (FxHashMap::default(), FxHashMap::default());
    let mut keep = |all: Vec<Scheduled>| -> Known {
        let keep = |Scheduled { loops, workgroups, words }| {
            let loops = if gpu.unrolls { loops } else { unroll::unroll(loops) };
            if cfg!(debug_assertions) {
                loops.verify(gpu).unwrap_or_else(|reason| panic!("{reason}\n{loops}"));
            }
            launches.kernels.push(loops);
            (launches.kernels.len() - 1, workgroups, words)
        };
        all.into_iter().map(keep).collect()
    };
    for (step, locality) in plan.steps.iter().zip(locality::localities(plan, gpu)) {
        let mut own = Vec::new();
        match &step.work {
            Work::Kernel(kernel, items) => {
                for items in items.chunks(if gpu.pointers { items.len() } else { 1 }) {
                    let known = tasks.entry(Task::new(kernel, items, plan, locality.clone()));
                    own.extend(bind(known.or_insert_with_key(|task| keep(choose(kernel, task, gpu))), items));
                }
            }
            Work::Call(call) => {
                let (task, item) = CallTask::new(call, plan);
                own.extend(bind(calls.entry(task).or_insert_with_key(|task| keep(template(task, gpu))), &[item]));
            }
        }
        launches.steps.push(own);
    }
    // Only a capture times a rival, and a plan for sizes that vary seldom has one.
    let joins = plan.joins.iter().filter(|_| !plan.is_dynamic && plan.is_chain());
    let rivals: Vec<_> = joins.map(|&join| (join.step, rival(plan, join))).collect();
    let mut known = FxHashMap::default();
    for (step, call) in &rivals {
        let (task, item) = CallTask::new(call, plan);
        let known = known.entry(task).or_insert_with_key(|task| keep(Vec::from_iter(contraction::rival(task, gpu))));
        launches.rivals.extend(bind(known, &[item]).map(|launch| Rival { steps: *step..step + 2, launch }));
    }
    launches
}

fn bind<'a>(known: &'a Known, items: &'a [Item]) -> impl Iterator<Item = Launch> + 'a {
    known.iter().map(|(kernel, workgroups, words)| Launch {
        kernel: *kernel,
        workgroups: *workgroups,
        parameters: words.iter().map(|&word| parameter(word, items)).collect(),
    })
}

/// Nothing for a call that the back end does itself.
fn template(task: &CallTask<'_>, gpu: &Gpu) -> Vec<Scheduled> {
    match task.routine {
        Routine::Generated(of) => contraction::schedule(task, of, gpu),
        Routine::KeptBits => vec![attention::kept_bits(task)],
        Routine::Flash(flash) => attention::schedule(task, flash, gpu),
        _ => Vec::new(),
    }
}

fn choose(kernel: &Kernel, task: &Task<'_>, gpu: &Gpu) -> Vec<Scheduled> {
    match kernel.domain {
        Domain::Flat => tables::schedule(task, gpu).map_or_else(|| flat::schedule(task, gpu), |tiled| vec![tiled]),
        Domain::Rows { columns, chunks } => vec![rows::schedule(task, columns, chunks, gpu)],
    }
}

fn parameter(word: Word, items: &[Item]) -> Parameter {
    match word {
        Word::Number(number) => Parameter::Number(number),
        Word::Argument { item, argument } => Parameter::Buffer(items[item].arguments[argument]),
        Word::Scratch(bytes) => Parameter::Scratch(bytes),
        Word::Faults => Parameter::Faults,
    }
}
