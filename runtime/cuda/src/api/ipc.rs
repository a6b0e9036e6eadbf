//! The GPU memory of another process on this machine.

use cudarc::driver::sys::{self, CUipcMem_flags, CUipcMemHandle};

use super::driver::Allocation;

/// What another process needs in order to map an allocation.
pub(crate) type Handle = [u8; 64];

/// `None` where the system has no IPC, or the allocation was not made to be mapped.
pub(crate) fn export(allocation: &Allocation) -> Option<Handle> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the allocation is alive, and the call writes one handle.
    unsafe { sys::cuIpcGetMemHandle(&mut handle, allocation.address) }.result().ok()?;
    Some(handle.reserved.map(|byte| byte as u8))
}

pub(crate) struct Mapping(u64);

impl Mapping {
    /// Into this thread's current GPU. `None` if that cannot reach the other.
    pub(crate) fn open(handle: &Handle) -> Option<Self> {
        let (handle, mut address) = (CUipcMemHandle { reserved: handle.map(|byte| byte as _) }, 0);
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the call writes one address, and refuses a handle that is not valid.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result().ok()?;
        Some(Self(address))
    }

    pub(crate) fn address(&self) -> u64 {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is open and has no other owner.
        unsafe { sys::cuIpcCloseMemHandle(self.0) }.result().ok();
    }
}
