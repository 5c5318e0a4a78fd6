//! Prints a kernel as source for a GPU. Pure, so it is tested with none.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod expression;
mod numbers;
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "WGSL has a schedule of its own"))]
mod schedule;
#[cfg(feature = "wgpu")]
pub(crate) mod wgsl;

#[cfg(feature = "cuda")]
pub(crate) use cuda::{Generated, Target, Word, generate};
