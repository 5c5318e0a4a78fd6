//! Replay as hostile as a GPU's may be: temporaries start as garbage, and steps run in any order that the plan allows.

use super::pointer;
use crate::{
    backend::{Bindings, Captured, Executable, Post},
    error::Result,
    ir::plan::{Allocation, Plan},
};
use std::sync::Arc;

pub(super) struct Shuffled {
    pub plan: Arc<Plan>,
    pub steps: Box<dyn Executable>,
    pub bindings: Bindings,
}

impl Shuffled {
    fn poison(&self) {
        let plan = &self.plan;
        for (site, &address) in plan.allocations.iter().zip(&self.bindings.buffers) {
            let bytes = match *site {
                Allocation::Arena(0) => plan.arena_bytes,
                Allocation::Output(index) => plan.outputs[index].bytes,
                _ => 0,
            };
            // SAFETY: the arena and the fresh outputs are this run's to write. The pattern is NaN in every float type.
            unsafe { pointer::<u8>(address).write_bytes(0xff, bytes) };
        }
    }
}

impl Captured for Shuffled {
    fn launch(&self) -> Result<Option<Post>> {
        self.poison();
        let steps = &self.plan.steps;
        let mut waits: Vec<usize> = steps.iter().map(|step| step.after.len()).collect();
        let mut followers = vec![Vec::new(); steps.len()];
        for (id, step) in steps.iter().enumerate() {
            step.after.iter().for_each(|&earlier| followers[earlier].push(id));
        }
        let mut ready: Vec<usize> = (0..steps.len()).filter(|&id| waits[id] == 0).collect();
        while !ready.is_empty() {
            let id = ready.swap_remove(fastrand::usize(..ready.len()));
            self.steps.launch(id, &self.bindings)?;
            for &follower in &followers[id] {
                waits[follower] -= 1;
                ready.extend((waits[follower] == 0).then_some(follower));
            }
        }
        Ok(None)
    }
}
