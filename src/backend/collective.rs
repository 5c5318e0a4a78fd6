//! What a back end must do for a group of processes.

use crate::{dtype::DType, error::Result, memory::Address};
use std::time::Duration;

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their mean, for floats.
    Mean,
    /// The greatest, or NaN if one is.
    Max,
    /// The least, or NaN if one is.
    Min,
}

/// On flat tensors. Those that are reduced are halves, or have elements of four bytes or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    AllReduce(ReduceOp),
    Broadcast {
        root: usize,
    },
    /// Only the root gets the mean.
    Mean {
        root: usize,
    },
    AllGather,
    ReduceScatter(ReduceOp),
}

impl Collective {
    pub fn result_length(self, length: usize, world_size: usize) -> usize {
        match self {
            Collective::AllReduce(_) | Collective::Broadcast { .. } | Collective::Mean { .. } => length,
            Collective::AllGather => length * world_size,
            Collective::ReduceScatter(_) => length / world_size,
        }
    }
}

/// How a process finds the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rendezvous {
    pub rank: usize,
    pub world_size: usize,
    /// Its number among the ranks of its machine.
    pub local_rank: usize,
    /// `host:port`, where rank 0 listens.
    pub address: String,
    /// Tells this job's ranks from those of another that has the same address.
    pub job: u64,
    /// How long a rank waits for the others: to arrive, and in each collective.
    pub timeout: Duration,
}

/// One collective's operands. The result may be where the source is.
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA communicates"))]
pub(crate) struct Transfer {
    pub source: Address,
    pub result: Address,
    /// Of the source.
    pub length: usize,
    pub dtype: DType,
}

pub(crate) trait Communicator: Send + Sync {
    /// Queues the collective for each transfer, behind the device's work so far and beside what follows.
    fn start(&self, collective: Collective, transfers: &[Transfer]) -> Result<()>;
}
