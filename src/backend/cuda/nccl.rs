//! Collectives through NCCL. cudarc does not look for `libnccl.so.2`, which is all that pip installs, so it is bound here.

use super::{
    Cuda,
    driver::{Failure, Handle, Outcome},
    libraries,
    watchdog::Watchdog,
};
use crate::{
    DType, Error, Result,
    backend::collective::{Collective, Communicator, ReduceOp, Rendezvous, Transfer},
    memory::Address,
};
use cudarc::driver::sys::CUstream;
use std::{
    env,
    ffi::{CStr, c_char, c_int, c_void},
    ptr::null_mut,
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

/// NCCL's own way for ranks to meet: rank 0 listens at this address.
const ADDRESS_VARIABLE: &str = "NCCL_COMM_ID";
/// How long a rank that leaves waits for NCCL to close its connections.
const FAREWELL: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const SYSTEM_ERROR: Status = 2;
const REMOTE_ERROR: Status = 6;
const BYTE: c_int = 1;

type Status = c_int;
type Comm = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

macro_rules! functions {
    ($($field:ident = $symbol:literal($($argument:ty),*) -> $result:ty;)+) => {
        struct Functions {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Functions {
            fn bind(library: &'static libloading::Library) -> Result<Functions, libloading::Error> {
                // SAFETY: these are the signatures of NCCL 2, and the library is never closed.
                unsafe { Ok(Functions { $($field: *library.get($symbol)?,)+ }) }
            }
        }
    };
}

functions! {
    unique_id = c"ncclGetUniqueId"(*mut UniqueId) -> Status;
    init = c"ncclCommInitRank"(*mut Comm, c_int, UniqueId, c_int) -> Status;
    destroy = c"ncclCommDestroy"(Comm) -> Status;
    abort = c"ncclCommAbort"(Comm) -> Status;
    async_error = c"ncclCommGetAsyncError"(Comm, *mut Status) -> Status;
    error_name = c"ncclGetErrorString"(Status) -> *const c_char;
    last_error = c"ncclGetLastError"(Comm) -> *const c_char;
    all_reduce = c"ncclAllReduce"(Address, Address, usize, c_int, c_int, Comm, CUstream) -> Status;
    reduce_scatter = c"ncclReduceScatter"(Address, Address, usize, c_int, c_int, Comm, CUstream) -> Status;
    broadcast = c"ncclBroadcast"(Address, Address, usize, c_int, c_int, Comm, CUstream) -> Status;
    all_gather = c"ncclAllGather"(Address, Address, usize, c_int, Comm, CUstream) -> Status;
}

impl Functions {
    fn find() -> Outcome<&'static Functions> {
        static FOUND: OnceLock<Option<Functions>> = OnceLock::new();
        let found = FOUND.get_or_init(|| Functions::bind(Box::leak(Box::new(libraries::open_nccl()?))).ok());
        found.as_ref().ok_or_else(|| {
            let how = "run `pip install nvidia-nccl-cu13` and set OXYFUSE_CUDA_LIBS to pip's `nvidia` folder";
            Failure(format!("NCCL 2.14 or later, which joins the ranks, was not found. Install it, or {how}"))
        })
    }

    fn check(&self, status: Status) -> Outcome {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give strings that NCCL keeps, and the second takes no communicator.
        let [name, detail] = unsafe {
            [(self.error_name)(status), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Failure(format!("NCCL reports: {name}. {detail}").trim_end().to_owned()))
    }

    /// Blocks until all ranks have called it.
    fn connect(&self, Rendezvous { rank, world_size, timeout, .. }: Rendezvous) -> Outcome<Handle<Comm>> {
        let (start, mut id, mut comm) = (Instant::now(), UniqueId([0; 128]), null_mut());
        // SAFETY: the pointer is to a live id.
        self.check(unsafe { (self.unique_id)(&mut id) })?;
        loop {
            // SAFETY: the pointer is to a live handle.
            match unsafe { (self.init)(&mut comm, world_size as c_int, id, rank as c_int) } {
                // NCCL gives up on reaching rank 0 after about a minute.
                SYSTEM_ERROR | REMOTE_ERROR if rank > 0 && start.elapsed() < timeout => thread::sleep(RETRY_AFTER),
                status => return self.check(status).map(|()| Handle(comm)),
            }
        }
    }
}

pub(super) struct Nccl {
    cuda: &'static Cuda,
    functions: &'static Functions,
    comm: Handle<Comm>,
    world_size: usize,
    watchdog: Arc<Watchdog>,
}

/// Tells NCCL where the ranks meet. It must come before CUDA starts threads of its own, which read the environment.
pub(super) fn announce(address: &str) {
    if env::var_os(ADDRESS_VARIABLE).is_none_or(|known| known != address) {
        // SAFETY: Rust's own readers take a lock. `ProcessGroup::join` asks to be called before C code has threads.
        unsafe { env::set_var(ADDRESS_VARIABLE, address) };
    }
}

/// What `work` gives on a thread of its own, unless that takes too long. NCCL's blocking calls have no limit.
fn within<R: Send + 'static>(limit: Duration, work: impl FnOnce() -> R + Send + 'static) -> Option<R> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(limit).ok()
}

impl Nccl {
    pub fn join(cuda: &'static Cuda, rendezvous: &Rendezvous) -> Result<Nccl> {
        let Rendezvous { rank, world_size, ref address, timeout, .. } = *rendezvous;
        let failed =
            |Failure(why)| Error::Distributed { reason: format!("rank {rank} cannot join at {address}: {why}") };
        let (functions, own) = (Functions::find().map_err(failed)?, rendezvous.clone());
        let comm = within(timeout, move || cuda.context.bind().and_then(|()| functions.connect(own)));
        let late = || {
            let seconds = timeout.as_secs_f64();
            Failure(format!("not all {world_size} ranks arrived within {seconds} s, which OXYFUSE_GROUP_TIMEOUT sets"))
        };
        let comm = comm.unwrap_or_else(|| Err(late())).map_err(failed)?;
        let health = move || {
            let mut status = 0;
            // SAFETY: the watchdog stops asking before the communicator ends, and any thread may ask.
            functions.check(unsafe { (functions.async_error)({ comm }.0, &mut status) }).and(functions.check(status))
        };
        let abort = move || {
            // SAFETY: the device has failed by now, so no further call uses the communicator.
            unsafe { (functions.abort)({ comm }.0) };
        };
        Ok(Nccl { cuda, functions, comm, world_size, watchdog: Watchdog::start(cuda, rendezvous, health, abort) })
    }

    fn launch(&self, collective: Collective, &Transfer { source, result, length, dtype }: &Transfer) -> Outcome {
        let (functions, comm, stream) = (self.functions, self.comm.0, self.cuda.context.stream.raw());
        let bytes = length * dtype.size();
        // SAFETY: the runtime passes live blocks of these sizes, under the device's lock.
        functions.check(unsafe {
            match collective {
                Collective::AllReduce(op) => {
                    (functions.all_reduce)(source, result, length, element(dtype), operation(op), comm, stream)
                }
                Collective::ReduceScatter(op) => {
                    let share = length / self.world_size;
                    (functions.reduce_scatter)(source, result, share, element(dtype), operation(op), comm, stream)
                }
                Collective::Broadcast { root } => {
                    (functions.broadcast)(source, result, bytes, BYTE, root as c_int, comm, stream)
                }
                Collective::AllGather => (functions.all_gather)(source, result, bytes, BYTE, comm, stream),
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
        DType::F32 => 7,
        DType::F64 => 8,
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
        self.watchdog.watch(|| transfers.iter().try_for_each(|transfer| self.launch(collective, transfer)))
    }
}

/// What this rank has queued must reach the others before it leaves.
impl Drop for Nccl {
    fn drop(&mut self) {
        let (cuda, functions, comm) = (self.cuda, self.functions, self.comm);
        let _ = cuda.call(|| cuda.context.stream.wait());
        self.watchdog.stop(FAREWELL);
        if cuda.failure.get().is_none() {
            // SAFETY: this is the last use of the communicator, and it was not aborted.
            within(FAREWELL, move || cuda.call(|| functions.check(unsafe { (functions.destroy)({ comm }.0) })));
        }
    }
}
