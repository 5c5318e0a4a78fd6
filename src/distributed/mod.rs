#![doc = include_str!("../../docs/distributed.md")]

mod buckets;
mod gather;
mod group;
mod launcher;
mod owners;
mod parallel;
mod replicas;
#[cfg(test)]
pub(crate) mod tests;
mod weights;

pub use crate::backend::collective::ReduceOp;
pub use group::ProcessGroup;
pub use owners::Sharding;
pub use parallel::DataParallel;

pub(crate) use replicas::{group_of, is_sharded, mixing_group_of};
