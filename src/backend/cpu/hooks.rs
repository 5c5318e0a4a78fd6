//! What the unit tests have the CPU do in a GPU's place: turn calls down, interpret loop IR, and replay.

use super::{Compiled, replay::Shuffled};
use crate::{
    backend::{Bindings, Captured, Executable, Readied, interpret},
    device::Device,
    error::{Error, Result},
    ir::{
        launch::{Launch, Launches},
        plan::{Call, Refusal},
    },
};
use std::{cell::Cell, sync::Arc};

thread_local! {
    /// The calls that this thread's test has the CPU turn down.
    pub(crate) static REFUSES: Cell<fn(&Call) -> bool> = const { Cell::new(|_| false) };
}

pub(super) fn ready(compiled: Compiled, launches: Launches) -> Readied {
    let refused = compiled.plan.calls().filter(|call| REFUSES.get()(call));
    let refusals: Vec<Refusal> =
        refused.map(|call| Refusal { call: call.signature(), reason: "the test says so".to_owned() }).collect();
    if !refusals.is_empty() {
        return Readied::Refused(refusals);
    }
    Readied::Executable(Box::new(Hooked { compiled: Arc::new(compiled), launches: Arc::new(launches) }))
}

#[derive(Clone)]
struct Hooked {
    compiled: Arc<Compiled>,
    /// Those of a plan that a test has made for a GPU.
    launches: Arc<Launches>,
}

impl Executable for Hooked {
    fn host_bytes(&self) -> usize {
        self.compiled.host_bytes()
    }

    fn scratch_bytes(&self) -> usize {
        self.compiled.scratch_bytes().max(self.launches.scratch_bytes().next_multiple_of(crate::memory::ALIGNMENT))
    }

    fn launch(&self, step: usize, bindings: &Bindings) -> Result<()> {
        // Here a rival always wins.
        let launches = match self.launches.rivals.iter().find(|rival| rival.steps.contains(&step)) {
            Some(rival) => &std::slice::from_ref(&rival.launch)[step - rival.steps.start..],
            None if self.launches.steps.get(step).is_none_or(Vec::is_empty) => {
                return self.compiled.launch(step, bindings);
            }
            None => &self.launches.steps[step],
        };
        let Compiled { plan, faults, .. } = &*self.compiled;
        let run = |launch: &Launch| {
            interpret::run(&self.launches.kernels[launch.kernel], launch, bindings, &plan.buffer_sizes, faults)
        };
        launches.iter().try_for_each(run).map_err(|reason| Error::Backend { device: Device::Cpu, reason })
    }

    fn capture(&self, bindings: &Bindings) -> Result<Box<dyn Captured>> {
        let (plan, steps) = (self.compiled.plan.clone(), Box::new(self.clone()));
        Ok(Box::new(Shuffled { plan, steps, bindings: bindings.clone() }))
    }
}
