//! NVIDIA GPUs: generated kernels through NVRTC, matmul through cuBLASLt, attention and convolution through cuDNN.

mod api;
mod attention;
mod blas;
mod call;
mod convolution;
mod cudnn;
mod custom;
mod disk;
mod driver;
mod executable;
mod expression;
mod fourier;
mod generated;
mod libraries;
mod loopback;
mod mailbox;
mod nccl;
pub(crate) mod nvrtc;
pub(crate) mod print;
mod products;
mod rendezvous;
mod rows;
pub(crate) mod rules;
mod search;
mod solver;
mod transfer;
mod watchdog;
mod winners;
mod workspaces;

pub(super) use libraries::has_gpu;

use super::{
    Backend, FAULT_ENTRIES, Fault, Post, Readied,
    collective::{Communicator, Rendezvous},
};
use crate::{
    device::Device,
    error::{Error, Result},
    ir::{launch::Launches, plan::Plan},
    memory::{Address, Allocator},
    target::Target,
};
use driver::{Context, Event, Failure};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

/// How many plans the host may be ahead of the device.
const PLANS_IN_FLIGHT: usize = 2;
/// Longer than the host takes to launch a library call.
const PAUSE_NANOSECONDS: u64 = 200_000;

pub(super) struct Cuda {
    device: Device,
    context: &'static Context,
    kernels: nvrtc::Kernels,
    generated: generated::Generated,
    winners: winners::Winners,
    blas: blas::Blas,
    cudnn: Option<cudnn::Cudnn>,
    rules: &'static rules::Rules,
    attention: attention::Plans,
    convolution: convolution::Plans,
    fourier: fourier::Plans,
    solvers: solver::Solvers,
    staging: Mutex<transfer::Staging>,
    faults: &'static [Fault],
    mailbox: mailbox::Mailbox,
    /// The ends of the latest plans and their marks, the oldest first.
    in_flight: Mutex<VecDeque<(Event, u64)>>,
    /// One that has passed, for the next plan.
    spare_event: Mutex<Option<Event>>,
    /// The end of the latest collective, until the stream follows it.
    collective: Mutex<Option<Event>>,
    /// Set when a collective is given up. Whatever was computed since then is wrong, so every call fails.
    failure: OnceLock<Error>,
}

/// A launcher that shows each rank one GPU still numbers the ranks of the machine.
pub(super) fn ordinal_for(rendezvous: &Rendezvous) -> usize {
    if rendezvous::is_on_loopback(rendezvous) {
        loopback::confine_old_nccl();
    }
    let count = libraries::require_driver().and_then(|_| Context::count());
    count.ok().and_then(|count| rendezvous.local_rank.checked_rem(count)).unwrap_or(rendezvous.local_rank)
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Cuda> {
        let device = Device::Cuda(ordinal);
        let open = || -> Result<Cuda, Failure> {
            libraries::require_driver()?;
            let context: &'static Context = Box::leak(Box::new(Context::new(ordinal)?));
            libraries::require_toolkit()?;
            let table = context.pinned(FAULT_ENTRIES * size_of::<Fault>())?;
            let cudnn = cudnn::Cudnn::find();
            let version = cudnn.as_ref().filter(|_| context.architecture >= 80).map_or(0, |cudnn| cudnn.version);
            let kernels = nvrtc::Kernels::new(context)?;
            Ok(Cuda {
                device,
                context,
                winners: winners::Winners::new(context, &kernels),
                kernels,
                generated: generated::Generated::new(),
                blas: blas::Blas::new(),
                cudnn,
                rules: Box::leak(Box::new(rules::Rules { cudnn: version, fp8: context.architecture >= 89 })),
                attention: attention::Plans::default(),
                convolution: convolution::Plans::default(),
                fourier: fourier::Plans::new(),
                solvers: solver::Solvers::default(),
                staging: Mutex::new(transfer::Staging::new(context)),
                // SAFETY: the memory is zeroed, aligned to a page, never freed, and otherwise written only by kernels.
                faults: unsafe { std::slice::from_raw_parts(table.cast(), FAULT_ENTRIES) },
                mailbox: mailbox::Mailbox::new(context)?,
                in_flight: Mutex::default(),
                spare_event: Mutex::default(),
                collective: Mutex::default(),
                failure: OnceLock::new(),
            })
        };
        open().map_err(|Failure(reason)| Error::Unavailable { device, reason })
    }

    /// Runs driver calls with this GPU's context current, on whichever thread.
    fn call<R>(&self, calls: impl FnOnce() -> Result<R, Failure>) -> Result<R> {
        let is_sound = || self.failure.get().cloned().map_or(Ok(()), Err);
        is_sound()?;
        let result = self.context.bind().and_then(|()| calls());
        is_sound()?;
        result.map_err(|Failure(reason)| Error::Backend { device: self.device, reason })
    }
}

impl Backend for Cuda {
    fn name(&self) -> String {
        self.context.name.clone()
    }

    fn target(&self) -> Target {
        let Context { architecture, multiprocessors, shared_bytes, cache_bytes, .. } = *self.context;
        rules::target(architecture, multiprocessors, shared_bytes, cache_bytes, self.rules)
    }

    fn allocator(&self) -> Box<dyn Allocator> {
        Box::new(self.context)
    }

    fn faults(&self) -> &[Fault] {
        self.faults
    }

    fn upload(&self, bytes: &[u8], to: Address) -> Result<()> {
        if bytes.is_empty() { Ok(()) } else { self.call(|| self.staging.lock().upload(bytes, to)) }
    }

    fn download(&self, from: Address, into: &mut [u8]) -> Result<()> {
        self.call(|| transfer::download(self.context, from, into))
    }

    fn receive(&self, post: Post) -> Option<u32> {
        self.call(|| Ok(self.mailbox.receive(self.context, post.0))).ok().flatten()
    }

    fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        self.call(|| transfer::copy(self.context, from, to, bytes))
    }

    fn clear(&self, at: Address, bytes: usize) -> Result<()> {
        self.call(|| transfer::clear(self.context, at, bytes))
    }

    fn compile(&'static self, plan: &Arc<Plan>, launches: Launches) -> Result<Readied> {
        self.call(|| executable::ready(self, plan, launches))
    }

    fn kernels_compiled(&self) -> u64 {
        self.kernels.compiled()
    }

    fn wait(&self) -> Result<()> {
        self.call(|| self.context.stream.wait())
    }

    fn pace(&self, mark: u64) -> Result<u64> {
        self.call(|| {
            let oldest = {
                let mut in_flight = self.in_flight.lock();
                let end = match self.spare_event.lock().take() {
                    Some(spare) => spare.moved_to_end(self.context.stream)?,
                    None => Event::after(self.context, false)?,
                };
                in_flight.push_back((end, mark));
                if in_flight.len() > PLANS_IN_FLIGHT { in_flight.pop_front() } else { None }
            };
            let Some((event, mark)) = oldest else { return Ok(0) };
            event.wait()?;
            *self.spare_event.lock() = Some(event);
            Ok(mark)
        })
    }

    fn time(&self, launch: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        // The device idles until all three are queued, so that the host's time to launch is not counted.
        let start = self.call(|| {
            self.kernels.one(nvrtc::PAUSE.text)?.launch(self.context.stream, [1, 1], 1, &mut [PAUSE_NANOSECONDS])?;
            Event::after(self.context, true)
        })?;
        launch()?;
        self.call(|| Event::after(self.context, true)?.since(&start))
    }

    fn follow_collectives(&self) -> Result<()> {
        let end = self.collective.lock().take();
        end.map_or(Ok(()), |end| self.call(|| self.context.stream.follow(&end)))
    }

    fn join(&'static self, rendezvous: &Rendezvous) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(nccl::Nccl::join(self, rendezvous)?))
    }
}
