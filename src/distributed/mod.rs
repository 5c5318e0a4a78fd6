#![doc = include_str!("../../docs/distributed.md")]

mod buckets;
mod group;
mod launcher;
mod parallel;
#[cfg(test)]
mod tests;

pub use crate::backend::collective::ReduceOp;
pub use group::ProcessGroup;
pub use parallel::DataParallel;

pub(crate) use parallel::group_of;
