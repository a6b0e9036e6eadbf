//! NCCL communicators and their collectives.

use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::{env, thread};

use commsat_runtime::plan::{Combine, Reduce};
use commsat_runtime::{DType, Error, Result};
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::discover::{Wanted, dotted};

super::bind! {
    Wanted {
        name: "NCCL",
        files: vec!["libnccl.so.2".into(), "libnccl.so".into()],
        wheel: format!("nvidia-nccl-cu{}", super::driver::version().map_or(13, |(major, _)| major)),
    }, Api::if_recent;
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetLastError(ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    fn ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_int;
    fn ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    fn ncclCommAbort(ncclComm_t) -> c_int;
    fn ncclGroupStart() -> c_int;
    fn ncclGroupEnd() -> c_int;
    fn ncclAllGather(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;
    fn ncclBroadcast(u64, u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    fn ncclAllReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
    fn ncclReduceScatter(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
    fn ncclSend(u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    fn ncclRecv(u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
}

/// Before 2.18.3, a sum between machines with a network card for each GPU could be corrupted.
const OLDEST_VERSION: usize = 21803;

/// The status of a call that goes on in the background.
const IN_PROGRESS: c_int = 7;

/// With this variable set, NCCL gives every group the same id.
const COMM_ID: &str = "NCCL_COMM_ID";

/// All members of a communicator need the same id to find each other.
pub(crate) type Id = [u8; 128];

/// One call, on ranges of bytes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub kind: CallKind,
    pub input: Range<usize>,
    pub out: Range<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CallKind {
    AllGather,
    Broadcast {
        root: usize,
    },
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    /// For each member in turn, how many bytes go to it and how many come from it.
    AllToAll(Vec<(usize, usize)>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reduction {
    element_size: usize,
    dtype: ncclDataType_t,
    op: ncclRedOp_t,
}

impl Reduction {
    /// `None` where NCCL lacks the dtype or would give the plan's operation another meaning: its
    /// float maximum and minimum drop NaN.
    pub(crate) fn new(dtype: DType, combine: Combine) -> Option<Self> {
        let op = match (combine, dtype.is_float()) {
            (Combine::Reduce(Reduce::Sum), _) => ncclRedOp_t::ncclSum,
            (Combine::Reduce(Reduce::Prod), _) => ncclRedOp_t::ncclProd,
            (Combine::Reduce(Reduce::Max), false) => ncclRedOp_t::ncclMax,
            (Combine::Reduce(Reduce::Min), false) => ncclRedOp_t::ncclMin,
            (Combine::Average, _) => ncclRedOp_t::ncclAvg,
            _ => return None,
        };
        let native = match dtype {
            DType::F64 => ncclDataType_t::ncclFloat64,
            DType::F32 => ncclDataType_t::ncclFloat32,
            DType::F16 => ncclDataType_t::ncclFloat16,
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            DType::I64 => ncclDataType_t::ncclInt64,
            DType::I32 => ncclDataType_t::ncclInt32,
            DType::I8 => ncclDataType_t::ncclInt8,
            DType::U64 => ncclDataType_t::ncclUint64,
            DType::U32 => ncclDataType_t::ncclUint32,
            DType::U8 => ncclDataType_t::ncclUint8,
            DType::F8E4M3 | DType::F8E5M2 | DType::I16 | DType::U16 | DType::Bool => return None,
        };
        Some(Self { element_size: dtype.size(), dtype: native, op })
    }
}

impl Api {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let (kind, detail) = unsafe {
            let kind = super::owned((self.ncclGetErrorString)(status));
            (kind, super::owned((self.ncclGetLastError)(null_mut())))
        };
        Err(Error::Failed(format!("NCCL: {kind}. {detail}")))
    }

    fn version(&self) -> Result<usize> {
        let mut code = 0;
        // SAFETY: the call writes one integer.
        self.check(unsafe { (self.ncclGetVersion)(&mut code) })?;
        Ok(code as usize)
    }

    fn if_recent(self) -> Result<Self> {
        let code = self.version()?;
        if code >= OLDEST_VERSION {
            return Ok(self);
        }
        let (path, [version, oldest]) = (self.path.display(), [code, OLDEST_VERSION].map(dotted));
        Err(Error::Input(format!("{path} is {version}, which is older than {oldest}")))
    }
}

/// The library's file and version.
pub(crate) fn locate() -> Result<(PathBuf, String)> {
    let api = api()?;
    Ok((api.path.clone(), dotted(api.version()?)))
}

/// Rules out the settings under which these calls would be wrong. NCCL reads most variables only
/// once, so this is of use only in a process that has not called it yet.
pub(crate) fn override_settings() {
    // A capture would register the buffers, which must then lie at the same offsets on all ranks
    // and come from NCCL's kind of allocator. An arena promises neither.
    super::configure("NCCL_GRAPH_REGISTER", "0");
    // SAFETY: as in `configure`.
    unsafe { env::remove_var(COMM_ID) };
}

/// Refuses an environment setting that is unsafe unless [`override_settings`] has run.
pub(crate) fn check_settings() -> Result<()> {
    match env::var_os(COMM_ID) {
        Some(_) => Err(Error::Input(format!("{COMM_ID} gives all groups one id: unset it"))),
        None => Ok(()),
    }
}

pub(crate) fn new_id() -> Result<Id> {
    let (api, mut id) = (api()?, ncclUniqueId { internal: [0; 128] });
    // SAFETY: the call writes one id.
    api.check(unsafe { (api.ncclGetUniqueId)(&mut id) })?;
    Ok(id.internal.map(|byte| byte as u8))
}

pub(crate) struct Communicator {
    api: &'static Api,
    handle: ncclComm_t,
}

impl Communicator {
    /// Joins on this thread's current GPU. Returns when all `size` members have.
    pub(crate) fn join(id: &Id, size: usize, position: usize) -> Result<Self> {
        let (api, mut handle) = (api()?, null_mut());
        let id = ncclUniqueId { internal: id.map(|byte| byte as c_char) };
        // SAFETY: the call writes one handle.
        let status = unsafe { (api.ncclCommInitRank)(&mut handle, size as _, id, position as _) };
        if status != IN_PROGRESS {
            api.check(status)?;
        }
        let joined = Self { api, handle };
        joined.complete(status).map(|()| joined)
    }

    /// Waits until a call that returned `status` has enqueued its work. `NCCL_COMM_BLOCKING=0` lets
    /// a call return sooner, and outranks a communicator's own configuration.
    fn complete(&self, mut status: c_int) -> Result<()> {
        let Self { api, handle } = *self;
        while status == IN_PROGRESS {
            thread::yield_now();
            // SAFETY: the communicator is alive, and the call writes one integer.
            api.check(unsafe { (api.ncclCommGetAsyncError)(handle, &mut status) })?;
        }
        api.check(status)
    }

    /// # Safety
    /// The call's ranges must have the sizes that its kind implies for this communicator, and lie
    /// where `at` says, in memory that stays allocated until it has run. `stream` must be alive.
    pub(crate) unsafe fn launch(
        &self,
        stream: CUstream,
        call: &Call,
        at: impl Fn(usize) -> u64,
    ) -> Result<()> {
        const BYTE: ncclDataType_t = ncclDataType_t::ncclUint8;
        let (api, comm) = (self.api, self.handle);
        let (mut input, mut out) = (at(call.input.start), at(call.out.start));
        let (input_len, out_len) = (call.input.len(), call.out.len());
        // SAFETY: the communicator and stream are alive, and the caller vouches for the memory.
        self.complete(unsafe {
            match call.kind {
                CallKind::AllGather => {
                    (api.ncclAllGather)(input, out, input_len, BYTE, comm, stream)
                }
                CallKind::Broadcast { root } => {
                    (api.ncclBroadcast)(input, out, out_len, BYTE, root as c_int, comm, stream)
                }
                CallKind::AllReduce(Reduction { element_size, dtype, op }) => {
                    (api.ncclAllReduce)(input, out, out_len / element_size, dtype, op, comm, stream)
                }
                CallKind::ReduceScatter(Reduction { element_size, dtype, op }) => {
                    let count = out_len / element_size;
                    (api.ncclReduceScatter)(input, out, count, dtype, op, comm, stream)
                }
                CallKind::AllToAll(ref sizes) => {
                    api.check((api.ncclGroupStart)())?;
                    for (&(sent, received), peer) in sizes.iter().zip(0..) {
                        // An error here is kept by the group, and returned at its end.
                        if sent > 0 {
                            (api.ncclSend)(input, sent, BYTE, peer, comm, stream);
                        }
                        if received > 0 {
                            (api.ncclRecv)(out, received, BYTE, peer, comm, stream);
                        }
                        input += sent as u64;
                        out += received as u64;
                    }
                    (api.ncclGroupEnd)()
                }
            }
        })
    }
}

// SAFETY: NCCL lets any thread use a communicator, as long as no two do at once.
unsafe impl Send for Communicator {}

impl Drop for Communicator {
    /// Ends the communicator's kernels. This can wait for other kernels on the GPU, and for the
    /// members on this machine to do the same, so a failure must be reported before it.
    fn drop(&mut self) {
        // SAFETY: the handle has no other owner.
        unsafe { (self.api.ncclCommAbort)(self.handle) };
    }
}
