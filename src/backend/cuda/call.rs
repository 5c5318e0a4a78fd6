//! What every routine's launcher is, and what it is given.

use super::driver::{Context, Outcome, Stream};
use crate::{backend::Bindings, ir::plan::Call, memory::Address};

/// A [`Call`] that is ready for operands at any address.
pub(super) trait Prepared: Send + Sync {
    fn workspace_bytes(&self) -> usize;
    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome;
    /// Called before the plan is recorded. It may overwrite the call's outputs.
    fn tune(&self, _: &'static Context, _: CallArguments<'_>) -> Outcome {
        Ok(())
    }
}

/// The addresses of one call.
#[derive(Clone, Copy)]
pub(super) struct CallArguments<'a> {
    pub call: &'a Call,
    pub bindings: &'a Bindings,
    pub workspace: Address,
}

impl CallArguments<'_> {
    pub fn inputs(&self) -> impl Iterator<Item = Address> {
        self.call.inputs.iter().map(|operand| self.bindings.address(operand.slice))
    }

    /// Of the only input and the only output.
    pub fn ends(&self) -> [Address; 2] {
        [&self.call.inputs[0], &self.call.outputs[0]].map(|operand| self.bindings.address(operand.slice))
    }

    pub fn outputs(&self) -> impl Iterator<Item = Address> {
        self.call.outputs.iter().map(|operand| self.bindings.address(operand.slice))
    }
}
