//! cuBLASLt: `D = alpha * A @ B + beta * C` on batches of column-major matrices.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::ptr::null_mut;

use commsat_runtime::{DType, Error, Result};
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtHandle_t, cublasLtMatmulAlgo_t, cublasLtMatmulDesc_t,
    cublasLtMatmulDescAttributes_t as DescAttribute, cublasLtMatmulHeuristicResult_t as Candidate,
    cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
    cublasLtReductionScheme_t, cublasStatus_t, cudaDataType,
};
use cudarc::driver::sys::CUstream;

use super::discover::{Wanted, dotted};
use super::driver::Stream;

type Layout = cublasLtMatrixLayout_t;

super::bind! {
    Wanted::toolkit("cuBLASLt", "cublasLt", "nvidia-cublas");
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusString(c_int) -> *const c_char;
    fn cublasLtCreate(*mut cublasLtHandle_t) -> c_int;
    fn cublasLtDestroy(cublasLtHandle_t) -> c_int;
    fn cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64) -> c_int;
    fn cublasLtMatrixLayoutSetAttribute(Layout, LayoutAttribute, *const c_void, usize) -> c_int;
    fn cublasLtMatrixLayoutDestroy(Layout) -> c_int;
    fn cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType) -> c_int;
    fn cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, DescAttribute, *const c_void, usize) -> c_int;
    fn cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) -> c_int;
    fn cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t) -> c_int;
    fn cublasLtMatmulPreferenceSetAttribute(
        cublasLtMatmulPreference_t, Preference, *const c_void, usize,
    ) -> c_int;
    fn cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) -> c_int;
    fn cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, cublasLtMatmulDesc_t, Layout, Layout, Layout, Layout,
        cublasLtMatmulPreference_t, c_int, *mut Candidate, *mut c_int,
    ) -> c_int;
    fn cublasLtMatmul(
        cublasLtHandle_t, cublasLtMatmulDesc_t, *const c_void, u64, Layout, u64, Layout,
        *const c_void, u64, Layout, u64, Layout, *const cublasLtMatmulAlgo_t, u64, usize, CUstream,
    ) -> c_int;
}

/// NVIDIA recommends this workspace size for Hopper and later.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
const CANDIDATES: usize = 8;
const TF32_OVERRIDE: &str = "NVIDIA_TF32_OVERRIDE";

/// A batch of column-major matrices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    /// This is a byte offset from a base that is aligned to 256.
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
    pub column_stride: usize,
    pub batch_stride: usize,
    /// Whether the product uses its transpose.
    pub transposed: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Gemm {
    /// A and B have this dtype, a float of 16 bits or more.
    pub factors: DType,
    /// C and D have this dtype, which is that of the factors or f32.
    pub dtype: DType,
    pub batch: usize,
    pub alpha: f64,
    pub beta: f64,
    /// A, B, C and D.
    pub matrices: [Matrix; 4],
}

pub(crate) struct Blas {
    api: &'static Api,
    handle: Owned<cublasLtHandle_t>,
}

/// A product with its descriptors made and its algorithm chosen.
pub(crate) struct Prepared {
    gemm: Gemm,
    operation: Owned<cublasLtMatmulDesc_t>,
    layouts: [Owned<Layout>; 4],
    /// The algorithms are in the order in which cuBLASLt's heuristic ranks them.
    algorithms: Vec<Candidate>,
    chosen: usize,
}

impl Prepared {
    /// Returns a key that is equal for GEMMs with the same candidate algorithms.
    pub(crate) fn problem(&self) -> String {
        let aligned = |matrix: Matrix| Matrix { start: matrix.start % 256, ..matrix };
        format!("{:?}", Gemm { matrices: self.gemm.matrices.map(aligned), ..self.gemm.clone() })
    }

    pub(crate) fn candidates(&self) -> usize {
        self.algorithms.len()
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        self.algorithms[self.chosen].workspaceSize
    }

    pub(crate) fn choose(&mut self, candidate: usize) {
        self.chosen = candidate.min(self.candidates() - 1);
    }
}

/// A handle, with the function that destroys it.
struct Owned<H: Copy>(H, unsafe extern "C" fn(H) -> c_int);

// SAFETY: cuBLASLt ties no handle or descriptor to the thread that made it.
unsafe impl<H: Copy> Send for Owned<H> {}

impl<H: Copy> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: the handle was made by the counterpart of this function, and has no other owner.
        unsafe { (self.1)(self.0) };
    }
}

type Setter<H, A> = unsafe extern "C" fn(H, A, *const c_void, usize) -> c_int;

impl Api {
    fn check(&self, status: c_int) -> Result<()> {
        // SAFETY: cuBLASLt returns a static string for any status.
        let text = || unsafe { super::owned((self.cublasLtGetStatusString)(status)) };
        if status == 0 { Ok(()) } else { Err(Error::Failed(format!("cuBLASLt: {}", text()))) }
    }

    fn create<T>(
        &self,
        create: impl FnOnce(*mut *mut T) -> c_int,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Owned<*mut T>> {
        let mut handle = null_mut();
        self.check(create(&mut handle)).map(|()| Owned(handle, destroy))
    }

    fn set<H: Copy, A, V>(
        &self,
        set: Setter<H, A>,
        of: &Owned<H>,
        name: A,
        value: V,
    ) -> Result<()> {
        // SAFETY: the handle is alive. cuBLASLt reads `size` bytes, and refuses a wrong size.
        self.check(unsafe { set(of.0, name, (&raw const value).cast(), size_of::<V>()) })
    }
}

/// The library's file and version.
pub(crate) fn locate() -> Result<(PathBuf, String)> {
    let api = api()?;
    // SAFETY: the call has no arguments.
    let version = unsafe { (api.cublasLtGetVersion)() };
    Ok((api.path.clone(), dotted(version)))
}

/// Says whether an environment variable forces every f32 GEMM to use TF32.
fn is_tf32_forced() -> bool {
    std::env::var_os(TF32_OVERRIDE).is_some_and(|value| value != "0")
}

/// Stops the environment from forcing TF32. Call this before cuBLASLt is first used.
pub(crate) fn override_settings() {
    if is_tf32_forced() {
        super::configure(TF32_OVERRIDE, "0");
    }
}

impl Blas {
    pub(crate) fn new() -> Result<Self> {
        let api = api()?;
        // SAFETY: the call writes one handle.
        let handle = api.create(|new| unsafe { (api.cublasLtCreate)(new) }, api.cublasLtDestroy)?;
        Ok(Self { api, handle })
    }

    /// Takes the heuristic's first choice, and finds others too if `for_tuning`.
    pub(crate) fn prepare(&self, gemm: &Gemm, for_tuning: bool) -> Result<Prepared> {
        let api = self.api;
        let dtypes = [gemm.factors, gemm.factors, gemm.dtype, gemm.dtype];
        let [a, b, c, d] = std::array::from_fn(|i| self.layout(gemm, dtypes[i], gemm.matrices[i]));
        let (operation, layouts) = (self.operation(gemm)?, [a?, b?, c?, d?]);
        let preference = self.preference(gemm)?;
        let [a, b, c, d] = layouts.each_ref().map(|layout| layout.0);
        let (mut best, mut found) = ([MaybeUninit::<Candidate>::zeroed(); CANDIDATES], 0);
        let wanted = if for_tuning { CANDIDATES as c_int } else { 1 };
        // SAFETY: all handles are alive, and there is room for the results asked for.
        api.check(unsafe {
            let (search, best) = (api.cublasLtMatmulAlgoGetHeuristic, best.as_mut_ptr().cast());
            search(self.handle.0, operation.0, a, b, c, d, preference.0, wanted, best, &mut found)
        })?;
        // SAFETY: cuBLASLt has filled in these results.
        let best = best[..found as usize].iter().map(|result| unsafe { result.assume_init() });
        let valid = best.filter(|result| result.state == cublasStatus_t::CUBLAS_STATUS_SUCCESS);
        let algorithms = Vec::from_iter(valid);
        if algorithms.is_empty() {
            return Err(Error::Failed(format!("cuBLASLt has no algorithm for {gemm:?}")));
        }
        Ok(Prepared { gemm: gemm.clone(), operation, layouts, algorithms, chosen: 0 })
    }

    fn operation(&self, gemm: &Gemm) -> Result<Owned<cublasLtMatmulDesc_t>> {
        let api = self.api;
        // Plain 32F is true f32: TF32 has a compute type of its own.
        let compute = match gemm.dtype {
            DType::F64 => cublasComputeType_t::CUBLAS_COMPUTE_64F,
            DType::F32 if is_tf32_forced() => cublasComputeType_t::CUBLAS_COMPUTE_32F_PEDANTIC,
            _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let scale = data_type(gemm.dtype.compute());
        // SAFETY: the call writes one handle.
        let create = |new| unsafe { (api.cublasLtMatmulDescCreate)(new, compute, scale) };
        let operation = api.create(create, api.cublasLtMatmulDescDestroy)?;
        let names = [
            DescAttribute::CUBLASLT_MATMUL_DESC_TRANSA,
            DescAttribute::CUBLASLT_MATMUL_DESC_TRANSB,
        ];
        for (name, matrix) in names.into_iter().zip(gemm.matrices) {
            api.set(
                api.cublasLtMatmulDescSetAttribute,
                &operation,
                name,
                i32::from(matrix.transposed),
            )?;
        }
        Ok(operation)
    }

    fn layout(&self, gemm: &Gemm, dtype: DType, matrix: Matrix) -> Result<Owned<Layout>> {
        use LayoutAttribute::*;
        let (api, dtype) = (self.api, data_type(dtype));
        let (rows, columns, stride) =
            (matrix.rows as u64, matrix.columns as u64, matrix.column_stride);
        // SAFETY: the call writes one handle.
        let create = |new| unsafe {
            (api.cublasLtMatrixLayoutCreate)(new, dtype, rows, columns, stride as i64)
        };
        let layout = api.create(create, api.cublasLtMatrixLayoutDestroy)?;
        let set = api.cublasLtMatrixLayoutSetAttribute;
        api.set(set, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm.batch as i32)?;
        api.set(
            set,
            &layout,
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            matrix.batch_stride as i64,
        )?;
        Ok(layout)
    }

    fn preference(&self, gemm: &Gemm) -> Result<Owned<cublasLtMatmulPreference_t>> {
        use Preference::*;
        let api = self.api;
        // SAFETY: the call writes one handle.
        let create = |new| unsafe { (api.cublasLtMatmulPreferenceCreate)(new) };
        let preference = api.create(create, api.cublasLtMatmulPreferenceDestroy)?;
        let set = api.cublasLtMatmulPreferenceSetAttribute;
        api.set(
            set,
            &preference,
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            WORKSPACE_BYTES as u64,
        )?;
        // The other schemes round the partial sums of a split product to the output's type.
        let scheme = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        api.set(set, &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
        let alignments = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        for (name, matrix) in alignments.into_iter().zip(gemm.matrices) {
            let offsets = 256 | matrix.start | (matrix.batch_stride * gemm.dtype.size());
            api.set(set, &preference, name, 1_u32 << offsets.trailing_zeros())?;
        }
        Ok(preference)
    }

    /// # Safety
    /// The matrices must lie, where `at` says, in memory that stays allocated until the product has
    /// run, as must the product's `workspace`.
    pub(crate) unsafe fn launch(
        &self,
        stream: Stream,
        prepared: &Prepared,
        workspace: u64,
        at: impl Fn(usize) -> u64,
    ) -> Result<()> {
        let Prepared { gemm, operation, layouts, algorithms, chosen } = prepared;
        let wide = [gemm.alpha, gemm.beta];
        let narrow = wide.map(|scale| scale as f32);
        let [alpha, beta] = [0, 1].map(|i| match gemm.dtype {
            DType::F64 => (&raw const wide[i]).cast(),
            _ => (&raw const narrow[i]).cast(),
        });
        let [a, b, c, d] = gemm.matrices.map(|matrix| at(matrix.start));
        let [a_layout, b_layout, c_layout, d_layout] = layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the handles are alive, the scales have the scale type and are read at once, and
        // the caller vouches for the matrices.
        self.api.check(unsafe {
            (self.api.cublasLtMatmul)(
                self.handle.0,
                operation.0,
                alpha,
                a,
                a_layout,
                b,
                b_layout,
                beta,
                c,
                c_layout,
                d,
                d_layout,
                &algorithms[*chosen].algo,
                workspace,
                prepared.workspace_bytes(),
                stream.raw(),
            )
        })
    }
}

fn data_type(dtype: DType) -> cudaDataType {
    match dtype {
        DType::F64 => cudaDataType::CUDA_R_64F,
        DType::F32 => cudaDataType::CUDA_R_32F,
        DType::F16 => cudaDataType::CUDA_R_16F,
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        _ => unreachable!("products of {dtype} are generated kernels"),
    }
}
