//! From a program to a plan to an executable. This needs no lock on the device.

use super::{machine::Machine, mode::Mode};
use crate::{
    backend::Executable,
    error::Result,
    plan::{Families, Plan, Program},
};
use parking_lot::Mutex;
use std::sync::Arc;

pub(super) fn build(
    machine: &'static Machine,
    families: &Mutex<Families>,
    program: &Program,
) -> Result<(Arc<Plan>, Box<dyn Executable>)> {
    let capabilities = Mode::current().apply(machine.backend.capabilities());
    let is_fitted = Mode::current() == Mode::Fitted || !capabilities.is_gpu();
    let compile = |capabilities| {
        let plan = match is_fitted {
            true => Arc::new(Plan::new(program, capabilities)),
            false => Arc::new(families.lock().plan(program, capabilities)),
        };
        let _compiling = machine.compiling.read();
        machine.backend.compile(&plan).map(|executable| (plan, executable))
    };
    capabilities.fallbacks().into_iter().fold(compile(capabilities), |tried, next| tried.or_else(|_| compile(next)))
}
