//! From a program to a plan to an executable. This needs no lock on the device.

use super::{
    machine::Machine,
    mode::Mode,
    specialize::{Specializer, Variant},
};
use crate::{
    backend::{Executable, Readied},
    compiler::{self, Choices},
    error::{Error, Result},
    graph::Program,
    ir::plan::{Plan, Signature},
    target::Target,
};
use parking_lot::Mutex;
use std::sync::Arc;

pub(super) struct Built {
    pub plan: Arc<Plan>,
    pub executable: Box<dyn Executable>,
    /// Set if the plan is dynamic.
    pub variant: Option<Variant>,
}

/// What the program would be compiled with now, and its variant if its sizes could be found to vary.
pub(super) fn choose(
    machine: &Machine,
    specializer: &Mutex<Specializer>,
    program: &Program,
) -> (Target, Choices, Option<Variant>) {
    let (mode, mut target, mut choices) = (Mode::current(), machine.backend.target(), Choices::default());
    // Only compiled kernels are worth sharing among sizes.
    let variant = (target.gpu.is_some() && mode != Mode::Static).then(|| Variant::of(program));
    choices.baseline = variant.and_then(|variant| specializer.lock().baseline(variant));
    mode.apply(&mut target, &mut choices);
    (target, choices, variant)
}

/// A call that a library refuses is decomposed, and the rest of the plan stays as it was.
pub(super) fn build(machine: &'static Machine, specializer: &Mutex<Specializer>, program: &Program) -> Result<Built> {
    let (target, mut choices, variant) = choose(machine, specializer, program);
    loop {
        let plan = Arc::new(compiler::compile(program, &target, &choices));
        let launches = target.gpu.map(|gpu| compiler::schedule(&plan, &gpu)).unwrap_or_default();
        let _compiling = machine.compiling.read();
        let refusals = match machine.backend.compile(&plan, launches)? {
            Readied::Executable(executable) => {
                variant.inspect(|&variant| specializer.lock().note(variant, &plan));
                return Ok(Built { variant: variant.filter(|_| plan.is_dynamic), plan, executable });
            }
            Readied::Refused(refusals) => refusals,
        };
        // A call that is made in spite of its refusal has no decomposition.
        let is_known = |call: &Signature| choices.refusals.iter().any(|known| known.call == *call);
        if let Some(refusal) = refusals.iter().find(|refusal| is_known(&refusal.call)) {
            return Err(Error::Backend { device: machine.device, reason: refusal.to_string() });
        }
        choices.refusals.extend(refusals);
    }
}
