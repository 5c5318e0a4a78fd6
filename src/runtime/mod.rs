//! When work runs: tracing the pending graph, the plan cache, replay, and errors that show only at run time.

mod build;
mod cache;
mod compiled;
mod describe;
mod devices;
mod engine;
mod exchange;
mod explain;
mod faults;
mod journal;
mod key;
mod lineage;
mod machine;
mod misses;
mod mode;
mod pending;
mod pieces;
mod profile;
mod replay;
mod reused;
mod savepoint;
mod specialize;
mod start;
mod step;
mod trace;

pub use explain::Explanation;
pub use profile::{Profile, profile};

pub(crate) use devices::out_of_host_memory;
pub(crate) use exchange::{Peers, join};
pub(crate) use journal::{Journaled, begin_step, effects, note_change, note_effect, step_has_begun};
#[cfg(test)]
pub(crate) use mode::{Mode, with_mode};
pub(crate) use pending::{flush, forget_since, track};
#[cfg(all(test, any(feature = "cuda", feature = "wgpu")))]
pub(crate) use specialize::{Specializer, Variant};
pub(crate) use start::{exclusively, read, realize, send, upload, zeros_beside};
pub(crate) use step::{abandon_step, start, start_gradients, step, step_with, undo_changes_if};
