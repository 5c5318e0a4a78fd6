//! Collectives, which are effects: each is queued when it is called, between the plan that ends in its operands and the
//! next. So none is dropped, merged, redone or reordered, whatever each rank reads.
//!
//! They stay out of captured graphs. NCCL needs all ranks to agree on whether a call is captured, and ranks that read
//! different values capture at different times.

use super::engine::Engine;
use crate::{
    backend::{
        self,
        collective::{Collective, Communicator, Rendezvous, Transfer},
    },
    device::Device,
    error::Result,
    graph::{Computed, Value},
    memory::Storage,
};
use smallvec::smallvec;

/// The other ranks.
pub(crate) trait Peers: Send + Sync {
    /// The result for each source, without waiting. The sources are computed, flat, and may be overwritten.
    ///
    /// Other work runs beside it. So until [`finish`](Peers::finish), both must be held, and neither used.
    fn begin(&self, collective: Collective, sources: &[Value]) -> Result<Vec<Value>>;

    /// Has all further work follow what has begun.
    fn finish(&self) -> Result<()>;
}

struct Joined {
    engine: &'static Engine,
    communicator: Box<dyn Communicator>,
    world_size: usize,
}

/// Waits for the other ranks, and gives this one's device.
pub(crate) fn join(rendezvous: &Rendezvous) -> Result<(Device, Box<dyn Peers>)> {
    let device = backend::device_for(rendezvous);
    let engine = Engine::of(device)?;
    engine.machine.pool.make_room();
    let communicator = engine.machine.backend.join(rendezvous)?;
    Ok((device, Box::new(Joined { engine, communicator, world_size: rendezvous.world_size })))
}

impl Peers for Joined {
    fn finish(&self) -> Result<()> {
        self.engine.exclusively(|| self.engine.machine.backend.follow_collectives())
    }

    fn begin(&self, collective: Collective, sources: &[Value]) -> Result<Vec<Value>> {
        self.engine.exclusively(|| {
            let (mut transfers, mut results) = (Vec::new(), Vec::new());
            for source in sources {
                let (computed, dtype) = (source.computed().expect("the caller computes the sources"), source.dtype);
                let length = collective.result_length(source.numel(), self.world_size);
                let storage = match length == source.numel() {
                    true => computed.storage.clone(),
                    false => Storage::new(self.engine.machine.pool.allocate(length * dtype.size())?),
                };
                let (from, to) = (computed.storage.address(), storage.address());
                transfers.push(Transfer { source: from, result: to, length: source.numel(), dtype });
                let result = Computed { storage, strides: smallvec![1], range: None, check: computed.check.clone() };
                results.push(Value::settled(Ok(result), smallvec![length], dtype, source.device));
            }
            self.communicator.start(collective, &transfers).map(|()| results)
        })
    }
}
