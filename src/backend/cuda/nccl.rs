//! Collectives through NCCL.
//!
//! NCCL allows an abort only while no thread is inside one of its calls, so the communicator is non-blocking: a call
//! returns at once, and its caller polls until the work is on the stream.

use super::{
    Cuda,
    api::{self, NcclComm, NcclConfig, NcclId, NcclStatus},
    driver::{Event, Failure, Handle, Outcome, Stream},
    libraries::NCCL,
    loopback, rendezvous,
    watchdog::Watchdog,
};
use crate::{
    backend::collective::{Collective, Communicator, ReduceOp, Rendezvous, Transfer},
    dtype::DType,
    error::{Error, Result},
};
use parking_lot::Mutex;
use std::{
    ffi::{CStr, c_int},
    ptr::null_mut,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

/// How long a rank that leaves waits for NCCL to close its connections.
const FAREWELL: Duration = Duration::from_secs(5);
/// A call that is still in progress after this long is connecting to a peer, so its caller sleeps between polls.
const SPIN: Duration = Duration::from_millis(2);
const SUCCESS: NcclStatus = 0;
const IN_PROGRESS: NcclStatus = 7;
const BYTE: c_int = 1;
/// As `NCCL_CONFIG_INITIALIZER` of 2.14 makes it, but for `blocking`.
const NON_BLOCKING: NcclConfig = NcclConfig {
    size: size_of::<NcclConfig>(),
    magic: 0xcafe_beef,
    version: 21400,
    blocking: 0,
    cluster_size: c_int::MIN,
};

impl api::Nccl {
    fn find() -> Outcome<&'static api::Nccl> {
        NCCL.as_ref().ok_or_else(|| {
            let how = "run `pip install nvidia-nccl-cu13` and set OXYFUSE_CUDA_LIBS to pip's `nvidia` folder";
            Failure(format!("NCCL 2.14 or later, which joins the ranks, was not found. Install it, or {how}"))
        })
    }

    fn check(&self, status: NcclStatus) -> Outcome {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: both give strings that NCCL keeps, and the second takes no communicator.
        let [name, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Failure(format!("NCCL reports: {name}. {detail}").trim_end().to_owned()))
    }

    fn new_id(&self) -> Outcome<[u8; 128]> {
        let mut id = NcclId([0; 128]);
        // SAFETY: the pointer is to a live id.
        self.check(unsafe { (self.ncclGetUniqueId)(&mut id) }).map(|()| id.0)
    }

    /// Whether the latest call on a live communicator is still in progress, or the error that it has met.
    fn is_busy(&self, comm: NcclComm) -> Outcome<bool> {
        let mut status = SUCCESS;
        // SAFETY: as the callers vouch.
        self.check(unsafe { (self.ncclCommGetAsyncError)(comm, &mut status) })?;
        self.check(status).map(|()| status == IN_PROGRESS)
    }

    /// Waits for the latest call on a live communicator.
    fn finish(&self, comm: NcclComm, cuda: &Cuda, timeout: Duration) -> Outcome {
        let start = Instant::now();
        while self.is_busy(comm)? {
            match start.elapsed() {
                waited if waited > timeout || cuda.failure.get().is_some() => {
                    let seconds = timeout.as_secs_f64();
                    return Err(Failure(format!("NCCL has waited {seconds} s, which OXYFUSE_GROUP_TIMEOUT sets")));
                }
                waited if waited > SPIN => thread::sleep(SPIN),
                _ => thread::yield_now(),
            }
        }
        Ok(())
    }

    /// Blocks until all ranks have called it.
    fn connect(&self, cuda: &Cuda, own: &Rendezvous) -> Outcome<Handle<NcclComm>> {
        if rendezvous::is_on_loopback(own) {
            loopback::confine_nccl().map_err(|error| Failure(format!("NCCL cannot be kept to loopback: {error}")))?;
        }
        let id = NcclId(rendezvous::share(own, || self.new_id())?);
        cuda.context.bind()?;
        let (mut comm, mut config) = (null_mut(), NON_BLOCKING);
        // SAFETY: both pointers stay live until the call has finished or is aborted.
        let started = unsafe {
            (self.ncclCommInitRankConfig)(
                &raw mut comm,
                own.world_size as c_int,
                id,
                own.rank as c_int,
                &raw mut config,
            )
        };
        let joined = self.check(started).and_then(|()| self.finish(comm, cuda, own.timeout));
        if joined.is_err() && !comm.is_null() {
            // SAFETY: nothing else has the communicator.
            unsafe { (self.ncclCommAbort)(comm) };
        }
        joined.map(|()| Handle(comm))
    }
}

pub(super) struct Nccl {
    cuda: &'static Cuda,
    api: &'static api::Nccl,
    /// Locked during each call, and taken out to be ended.
    comm: Arc<Mutex<Option<Handle<NcclComm>>>>,
    /// Beside the device's own, so that a backward pass can go on meanwhile.
    stream: Stream,
    world_size: usize,
    timeout: Duration,
    watchdog: Arc<Watchdog>,
}

impl Nccl {
    pub fn join(cuda: &'static Cuda, rendezvous: &Rendezvous) -> Result<Nccl> {
        let Rendezvous { rank, world_size, ref address, timeout, .. } = *rendezvous;
        let failed =
            |Failure(why)| Error::Distributed { reason: format!("rank {rank} cannot join at {address}: {why}") };
        let api = api::Nccl::find().map_err(failed)?;
        let comm = Arc::new(Mutex::new(Some(api.connect(cuda, rendezvous).map_err(failed)?)));
        let stream = cuda.call(Stream::urgent)?;
        let (asked, aborted) = (comm.clone(), comm.clone());
        // A thread that is in a call sees an error for itself.
        let health = move || match asked.try_lock().as_deref() {
            Some(Some(comm)) => api.is_busy(comm.0).map(drop),
            _ => Ok(()),
        };
        let abort = move || {
            // A call that waits gives up once the device has failed.
            let Some(comm) = aborted.lock().take() else { return };
            // SAFETY: no other thread is in a call, and none can start one.
            unsafe { (api.ncclCommAbort)(comm.0) };
        };
        Ok(Nccl {
            cuda,
            api,
            comm,
            stream,
            world_size,
            timeout,
            watchdog: Watchdog::start(cuda, rendezvous, health, abort),
        })
    }

    /// As one group, since NCCL starts a thread for each call. Once that has finished, the work is on the stream.
    fn launch(&self, collective: Collective, transfers: &[Transfer]) -> Outcome {
        let (api, locked) = (self.api, self.comm.lock());
        let Handle(comm) = locked.ok_or_else(|| Failure("NCCL was aborted".into()))?;
        self.stream.follow(&Event::after(self.cuda.context, false)?)?;
        // SAFETY: it takes nothing.
        api.check(unsafe { (api.ncclGroupStart)() })?;
        let added = transfers.iter().try_for_each(|transfer| self.add(comm, collective, transfer));
        // SAFETY: this thread has started a group.
        added.and(api.check(unsafe { (api.ncclGroupEnd)() }))?;
        api.finish(comm, self.cuda, self.timeout)?;
        *self.cuda.collective.lock() = Some(Event::on(self.stream, false)?);
        Ok(())
    }

    fn add(&self, comm: NcclComm, collective: Collective, transfer: &Transfer) -> Outcome {
        let &Transfer { source, result, length, dtype } = transfer;
        let (api, stream, bytes) = (self.api, self.stream.raw(), length * dtype.size());
        // SAFETY: the runtime passes live blocks of these sizes, under the device's lock.
        api.check(unsafe {
            match collective {
                Collective::AllReduce(op) => {
                    (api.ncclAllReduce)(source, result, length, element(dtype), operation(op), comm, stream)
                }
                Collective::ReduceScatter(op) => {
                    let share = length / self.world_size;
                    (api.ncclReduceScatter)(source, result, share, element(dtype), operation(op), comm, stream)
                }
                Collective::Broadcast { root } => {
                    (api.ncclBroadcast)(source, result, bytes, BYTE, root as c_int, comm, stream)
                }
                Collective::Mean { root } => {
                    let mean = operation(ReduceOp::Mean);
                    (api.ncclReduce)(source, result, length, element(dtype), mean, root as c_int, comm, stream)
                }
                Collective::AllGather => (api.ncclAllGather)(source, result, bytes, BYTE, comm, stream),
            }
        })
    }
}

fn element(dtype: DType) -> c_int {
    match dtype {
        DType::I32 => 2,
        DType::U32 => 3,
        DType::I64 => 4,
        DType::U64 => 5,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::F64 => 8,
        DType::BF16 => 9,
        _ => unreachable!("narrow elements are widened before they are reduced"),
    }
}

fn operation(op: ReduceOp) -> c_int {
    match op {
        ReduceOp::Sum => 0,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Mean => 4,
    }
}

impl Communicator for Nccl {
    fn start(&self, collective: Collective, transfers: &[Transfer]) -> Result<()> {
        self.watchdog.watch(self.stream, || self.launch(collective, transfers))
    }
}

/// What this rank has queued must reach the others before it leaves.
impl Drop for Nccl {
    fn drop(&mut self) {
        let (cuda, api) = (self.cuda, self.api);
        let _ = cuda.call(|| self.stream.wait());
        self.watchdog.stop(FAREWELL);
        let Some(comm) = self.comm.lock().take_if(|_| cuda.failure.get().is_none()) else { return };
        // This call blocks on any communicator, and may wait for the other ranks.
        let (sender, ended) = mpsc::channel();
        // SAFETY: this is the last use of the communicator, and it was not aborted.
        thread::spawn(move || sender.send(cuda.call(|| api.check(unsafe { (api.ncclCommDestroy)({ comm }.0) }))));
        let _ = ended.recv_timeout(FAREWELL);
    }
}
