//! The GPU memory of another process on this machine.

use cudarc::driver::result::device;
use cudarc::driver::sys::{self, CUdevice_P2PAttribute, CUipcMem_flags, CUipcMemHandle};

use super::driver::Allocation;

/// What another process needs in order to map an allocation.
pub(crate) type Handle = [u8; 64];

/// A UUID identifies a GPU across processes, unlike its ordinal.
pub(crate) type Uuid = [u8; 16];

/// Whether the link between two GPUs carries atomics, as NVLink does. CUDA defines a release and
/// an acquire between GPUs only then. False also if this process cannot see both.
pub(crate) fn has_native_atomics(from: &Uuid, to: &Uuid) -> bool {
    let find = |wanted: &Uuid| {
        let mut visible = (0..device::get_count().ok()?).flat_map(device::get);
        let uuid = |gpu| device::get_uuid(gpu).map(|uuid| uuid.bytes.map(|byte| byte as u8));
        visible.find(|&gpu| uuid(gpu) == Ok(*wanted))
    };
    let Some((from, to)) = find(from).zip(find(to)) else { return false };
    let attribute = CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    let mut value = 0;
    // SAFETY: the driver has just returned both devices, and the call writes one integer.
    let asked = unsafe { sys::cuDeviceGetP2PAttribute(&mut value, attribute, from, to) };
    asked.result().is_ok() && value == 1
}

/// `None` where the system has no IPC, or the allocation was not made to be mapped.
pub(crate) fn export(allocation: &Allocation) -> Option<Handle> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the allocation is alive, and the call writes one handle.
    unsafe { sys::cuIpcGetMemHandle(&mut handle, allocation.address) }.result().ok()?;
    Some(handle.reserved.map(|byte| byte as u8))
}

pub(crate) struct Mapping(u64);

impl Mapping {
    /// Maps the memory into this thread's GPU, or returns `None` if it cannot reach the owner.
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
