//! One GPU, with a stream for compute and one for communication, which always rejoins it.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use commsat_runtime::{Error, Result};
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaGraph, CudaSlice, CudaStream, DevicePtr, DriverError,
    result,
};
use cudarc::nvrtc::Ptx;

/// The driver packs smaller allocations together, so mapping one would expose the others.
const MAPPING_BYTES: usize = 2 << 20;

/// How long the host keeps a core busy while it waits for the GPU.
const SPIN: Duration = Duration::from_millis(10);

/// CUDA graphs have had edges that let a kernel start early since 12.3.
static HAS_EARLY_LAUNCH: LazyLock<bool> =
    LazyLock::new(|| version().is_ok_and(|version| version >= (12, 3)));

/// A GPU's name and compute capability, as in 90 for `sm_90`.
pub(crate) type Model = (String, u32);

/// Memory on the GPU.
pub(crate) struct Allocation {
    bytes: CudaSlice<u8>,
    pub address: u64,
}

pub(crate) struct Gpu {
    stream: Arc<CudaStream>,
    communication: Arc<CudaStream>,
}

fn failed(error: DriverError) -> Error {
    let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    Error::Failed(format!("CUDA: {text} ({:?})", error.0))
}

/// The newest CUDA that the driver supports. Succeeds only if the driver can be used.
pub(crate) fn version() -> Result<(i32, i32)> {
    let unusable = |why: &str| {
        Error::Input(format!(
            "{why}. Install an NVIDIA driver for CUDA 12 or newer (in a container, pass the GPUs \
             through), or use `--backend cpu`"
        ))
    };
    // SAFETY: loading the driver's library asks nothing of this process.
    if !unsafe { sys::is_culib_present() } {
        return Err(unusable("no GPU driver: found no libcuda.so.1"));
    }
    let mut version = 0;
    // SAFETY: the library is present, and the call writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().ok();
    match (version / 1000, version % 1000 / 10) {
        (..12, _) => Err(unusable("the GPU driver is too old")),
        version => Ok(version),
    }
}

/// The GPUs that this process may use; at least one.
pub(crate) fn models() -> Result<Vec<Model>> {
    version()?;
    let none = |why: String| {
        Error::Input(format!("no usable GPU ({why}). Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"))
    };
    let count = CudaContext::device_count().map_err(|error| none(failed(error).to_string()))?;
    let model = |ordinal| {
        use sys::CUdevice_attribute::*;
        let device = result::device::get(ordinal)?;
        // SAFETY: the driver has just returned `device`.
        let get = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let major = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok((result::device::get_name(device)?, (major * 10 + minor) as u32))
    };
    match count {
        0 => Err(none("the driver lists none".into())),
        _ => (0..count).map(|ordinal| model(ordinal).map_err(failed)).collect(),
    }
}

impl Gpu {
    /// Opens a GPU that [`models`] listed, and makes it the current one of this thread.
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let context = CudaContext::new(ordinal).map_err(failed)?;
        // SAFETY: the plan orders the two streams with events of its own.
        unsafe { context.disable_event_tracking() };
        // Communication gets priority, so that it can start while a large kernel fills the GPU.
        let (_, urgent) = result::stream::get_priority_range().map_err(failed)?;
        let communication = context.new_stream_with_priority(urgent).map_err(failed)?;
        Ok(Self { stream: context.new_stream().map_err(failed)?, communication })
    }

    pub(crate) fn make_current(&self) -> Result<()> {
        self.stream.context().bind_to_thread().map_err(failed)
    }

    pub(crate) fn uuid(&self) -> Result<[u8; 16]> {
        Ok(self.stream.context().uuid().map_err(failed)?.bytes.map(|byte| byte as u8))
    }

    /// How many streaming multiprocessors it has.
    pub(crate) fn processors(&self) -> Result<usize> {
        let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(self.stream.context().attribute(count).map_err(failed)? as usize)
    }

    pub(crate) fn compute(&self) -> Stream<'_> {
        Stream::of(&self.stream)
    }

    fn raw_stream(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }

    /// Calls `launch` on the communication stream, after all work enqueued so far. Returns an event
    /// for its end, which must be passed to [`Self::wait`].
    pub(crate) fn communicate<'a>(
        &'a self,
        launch: impl FnOnce(Stream<'a>) -> Result<()>,
    ) -> Result<CudaEvent> {
        self.communication
            .wait(&self.stream.record_event(None).map_err(failed)?)
            .map_err(failed)?;
        launch(Stream::of(&self.communication))?;
        self.communication.record_event(None).map_err(failed)
    }

    /// Holds later compute back until `done`.
    pub(crate) fn wait(&self, done: &CudaEvent) -> Result<()> {
        self.stream.wait(done).map_err(failed)
    }

    /// Zeroed memory.
    pub(crate) fn allocate(&self, len: usize) -> Result<Allocation> {
        self.allocate_by(len, || self.stream.alloc_zeros(len.max(1)))
    }

    /// Allocates zeroed memory that other processes can map, unlike a stream pool's memory.
    pub(crate) fn allocate_mappable(&self, len: usize) -> Result<Allocation> {
        let len = len.max(1).next_multiple_of(MAPPING_BYTES);
        let mut memory = self.allocate_by(len, || {
            // SAFETY: the slice owns the new memory, which is cleared below before any use. The
            // driver frees it in stream order just as it does a pool's.
            unsafe { Ok(self.stream.upgrade_device_ptr(result::malloc_sync(len)?, len)) }
        })?;
        self.clear(&mut memory).map(|()| memory)
    }

    fn allocate_by(
        &self,
        len: usize,
        allocate: impl FnOnce() -> std::result::Result<CudaSlice<u8>, DriverError>,
    ) -> Result<Allocation> {
        let (free, _) = self.stream.context().mem_get_info().map_err(failed)?;
        let bytes = allocate().map_err(|error| {
            Error::Failed(format!("{len} bytes are needed and {free} are free: {}", failed(error)))
        })?;
        let address = bytes.device_ptr(&self.stream).0;
        Ok(Allocation { bytes, address })
    }

    pub(crate) fn clear(&self, memory: &mut Allocation) -> Result<()> {
        self.stream.memset_zeros(&mut memory.bytes).map_err(failed)
    }

    pub(crate) fn upload(&self, from: &[u8], to: &mut Allocation, start: usize) -> Result<()> {
        let mut to = to.bytes.slice_mut(start..start + from.len());
        self.stream.memcpy_htod(from, &mut to).map_err(failed)?;
        self.synchronize()
    }

    /// Copies `range` of one allocation to `start` of another, in stream order.
    pub(crate) fn copy(
        &self,
        from: &Allocation,
        range: Range<usize>,
        to: &Allocation,
        start: usize,
    ) -> Result<()> {
        assert!(range.end <= from.bytes.len() && start + range.len() <= to.bytes.len());
        let (from, to) = (from.address + range.start as u64, to.address + start as u64);
        // SAFETY: both ranges lie inside their allocations, which are freed in stream order.
        unsafe { self.compute().copy(from, to, range.len()) }
    }

    /// Whether the first and the last of `len` bytes at `address` are memory of this GPU.
    pub(crate) fn holds(&self, address: u64, len: usize) -> bool {
        let is_own = |address| {
            let (mut ordinal, wanted) = (-1, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
            // SAFETY: the call writes one integer, and only looks the address up.
            unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), wanted, address) };
            ordinal == self.stream.context().ordinal() as i32
        };
        is_own(address) && is_own(address + (len as u64).saturating_sub(1))
    }

    pub(crate) fn download(&self, from: &Allocation, range: Range<usize>) -> Result<Vec<u8>> {
        let bytes = self.stream.clone_dtoh(&from.bytes.slice(range)).map_err(failed)?;
        self.synchronize().map(|()| bytes)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().map_err(failed)
    }

    /// Waits for the stream, but no longer than `limit`.
    pub(crate) fn finishes_within(&self, limit: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            // SAFETY: the stream is alive.
            match unsafe { sys::cuStreamQuery(self.raw_stream()) } {
                sys::CUresult::CUDA_ERROR_NOT_READY => {}
                status => return status.result().map(|()| true).map_err(failed),
            }
            match start.elapsed() {
                waited if waited > limit => return Ok(false),
                waited if waited > SPIN => thread::sleep((waited / 100).min(SPIN)),
                _ => thread::yield_now(),
            }
        }
    }

    /// Loads machine code, and looks up its kernels.
    pub(crate) fn load(
        &self,
        cubin: Vec<u8>,
        names: impl Iterator<Item = String>,
    ) -> Result<Vec<CudaFunction>> {
        let module = self.stream.context().load_module(Ptx::from_binary(cubin)).map_err(failed)?;
        names.map(|name| module.load_function(&name).map_err(failed)).collect()
    }

    /// Records what `enqueue` launches instead of running it.
    pub(crate) fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Replay> {
        // NCCL and cuBLASLt set themselves up on first use, which only this mode permits.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.stream.begin_capture(mode).map_err(failed)?;
        let enqueued = enqueue();
        // Without this flag, a replay would lose the collectives' stream priority.
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        let graph = self.stream.end_capture(flags);
        enqueued?;
        Ok(Replay(graph.map_err(failed)?))
    }

    /// Marks this point of the stream, for [`elapsed`].
    pub(crate) fn mark(&self) -> Result<CudaEvent> {
        self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).map_err(failed)
    }
}

/// One of a GPU's two streams, or one of a framework's.
#[derive(Clone, Copy)]
pub(crate) struct Stream<'a>(sys::CUstream, PhantomData<&'a CudaStream>);

impl<'a> Stream<'a> {
    fn of(stream: &'a CudaStream) -> Self {
        Self(stream.cu_stream(), PhantomData)
    }

    /// Whoever launches on it must know that `handle` is a stream.
    pub(crate) fn foreign(handle: u64) -> Self {
        Self(handle as sys::CUstream, PhantomData)
    }

    pub(crate) fn raw(self) -> sys::CUstream {
        self.0
    }

    /// # Safety
    /// Both addresses must hold `len` bytes until the stream has passed the copy.
    pub(crate) unsafe fn copy(self, from: u64, to: u64, len: usize) -> Result<()> {
        if len == 0 || from == to {
            return Ok(());
        }
        // SAFETY: by the caller's promise.
        unsafe { result::memcpy_dtod_async(to, from, len, self.0) }.map_err(failed)
    }

    /// # Safety
    /// The kernel must take exactly these arguments, and touch only memory that stays
    /// allocated until it has run.
    pub(crate) unsafe fn launch<'b>(
        self,
        kernel: &CudaFunction,
        [blocks, rows]: [u32; 2],
        threads: u32,
        arguments: impl Iterator<Item = &'b [u64]>,
    ) -> Result<()> {
        let arguments = arguments.map(|argument| argument.as_ptr().cast_mut().cast());
        let (kernel, mut arguments) = (kernel.cu_function(), Vec::from_iter(arguments));
        let (grid, block) = ((blocks, rows, 1), (threads, 1, 1));
        // SAFETY: by the caller's promise. The driver only reads the arguments, and does so at once.
        unsafe { result::launch_kernel(kernel, grid, block, 0, self.0, &mut arguments) }
            .map_err(failed)
    }

    /// Launches a kernel that may start before the one ahead of it in the stream has ended.
    ///
    /// # Safety
    /// The kernel must take exactly this argument, execute `griddepcontrol.wait` before it touches
    /// global memory, and touch only memory that stays allocated until it has run.
    pub(crate) unsafe fn launch_early<T>(
        self,
        kernel: &CudaFunction,
        grid: Grid,
        argument: &T,
    ) -> Result<()> {
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: self.raw(),
            attrs: &mut early,
            numAttrs: (*HAS_EARLY_LAUNCH).into(),
        };
        let mut argument = ptr::from_ref(argument).cast_mut().cast();
        // SAFETY: by the caller's promise. The driver only reads the argument, and does so at once.
        unsafe {
            sys::cuLaunchKernelEx(&config, kernel.cu_function(), &mut argument, ptr::null_mut())
        }
        .result()
        .map_err(failed)
    }
}

/// The size of a launch. `shared_bytes` is each block's dynamic shared memory.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

/// Lets a kernel's blocks have more shared memory than the default 48 KiB.
pub(crate) fn allow_shared_memory(kernel: &CudaFunction, bytes: u32) -> Result<()> {
    let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    kernel.set_attribute(limit, bytes as i32).map_err(failed)
}

/// Describes a batch of row-major 16-bit matrices to Hopper's copy engine, which then moves square
/// boxes of them, swizzled by 128 bytes. `strides` are those of the batch and the rows, in elements.
pub(crate) fn tensor_map(
    address: u64,
    [batch, rows, columns]: [usize; 3],
    [batch_stride, row_stride]: [usize; 2],
    box_side: usize,
) -> Result<sys::CUtensorMap> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    let sizes = [columns, rows, batch].map(|size| size as u64);
    let strides = [row_stride, batch_stride].map(|stride| (stride * size_of::<u16>()) as u64);
    let (box_sizes, steps) = ([box_side as u32, box_side as u32, 1], [1; 3]);
    // SAFETY: the arrays have the lengths that three dimensions ask for, and the call writes one map.
    let encoded = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            3,
            address as *mut _,
            sizes.as_ptr(),
            strides.as_ptr(),
            box_sizes.as_ptr(),
            steps.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    encoded.result().map(|()| map).map_err(failed)
}

/// A CUDA graph.
pub(crate) struct Replay(Option<CudaGraph>);

impl Replay {
    /// # Safety
    /// All that the captured launches used must still exist.
    pub(crate) unsafe fn launch(&self) -> Result<()> {
        self.0.iter().try_for_each(|graph| graph.launch().map_err(failed))
    }
}

/// The time between two marks that the stream has passed.
pub(crate) fn elapsed(start: &CudaEvent, end: &CudaEvent) -> Result<Duration> {
    type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
    // SAFETY: events exist, so the library does, and this is the signature in `cuda.h`. cudarc's
    // own wrapper needs a symbol that drivers before 12.8 lack.
    let function = unsafe { sys::culib().get::<Elapsed>("cuEventElapsedTime") }
        .map_err(|error| Error::Failed(format!("CUDA: {error}")))?;
    let mut milliseconds = 0.0;
    // SAFETY: both events are alive, and the call writes one float.
    unsafe { function(&mut milliseconds, start.cu_event(), end.cu_event()) }
        .result()
        .map_err(failed)?;
    Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
}
