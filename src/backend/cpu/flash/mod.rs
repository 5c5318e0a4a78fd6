//! Attention, a block of queries against a chunk of keys at a time. Only those scores are ever in memory.
//!
//! A query's sums run over the chunks in order, and a key's over the blocks, so the way that tasks share them does not show.

mod blocks;
mod forward;
mod gradient;
mod job;
mod lanes;
mod scores;
mod transposed;

pub(super) use scores::Scorers;

use crate::{
    backend::{Bindings, Fault},
    ir::{flash::Flash, plan::Call},
};
use job::Job;

pub(super) fn run(flash: Flash, call: &Call, scorers: &Scorers, bindings: &Bindings, faults: &[Fault]) {
    let job = Job::new(flash, call, scorers, bindings, faults);
    match &job.operands.gradient {
        Some(operands) => gradient::run(&job, operands),
        None => forward::run(&job),
    }
}
