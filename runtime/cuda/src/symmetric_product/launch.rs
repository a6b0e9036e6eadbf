//! Loads the kernels of one variant, and launches them.

use commsat_runtime::Result;
use cudarc::driver::CudaFunction;
use cudarc::driver::sys::CUtensorMap;

use super::schedule::{BOX, Shape, Team};
use super::{ARCHITECTURE, Matrix, SymmetricProduct, Variant};
use crate::api::driver::{self, Gpu, Grid, Stream};
use crate::compiler;

const WARPGROUP: u32 = 128;
/// Four stages of six boxes, two boxes for each warpgroup's stores, and eight barriers.
const SHARED_BYTES: u32 = (4 * 6 + 2 * 2) * (2 * BOX * BOX) as u32 + 8 * 8;

/// The kernels' argument, as `work.cu` declares it.
#[repr(C)]
struct Problem {
    a: CUtensorMap,
    b: CUtensorMap,
    c: CUtensorMap,
    out: CUtensorMap,
    workspace: u64,
    alpha: f32,
    beta: f32,
    side: i32,
    steps: i32,
    is_gram: i32,
    teams: [[i32; 4]; 2],
}

pub(crate) struct Kernels {
    multiply: CudaFunction,
    sum: CudaFunction,
}

impl Kernels {
    pub(crate) fn load(gpu: &Gpu, variant: Variant) -> Result<Self> {
        let names = ["symmetric_product", "symmetric_product_sum"].map(String::from);
        let kernels =
            gpu.load(compiler::cubin(&variant.source(), ARCHITECTURE)?, names.into_iter())?;
        let [multiply, sum] = kernels.try_into().expect("each name has a kernel");
        driver::allow_shared_memory(&multiply, SHARED_BYTES)?;
        Ok(Self { multiply, sum })
    }

    /// # Safety
    /// The product must be of the loaded variant. Its matrices and workspace must lie, where `at`
    /// says, in memory that stays allocated until it has run.
    pub(crate) unsafe fn launch(
        &self,
        stream: Stream,
        product: &SymmetricProduct,
        at: impl Fn(usize) -> u64,
    ) -> Result<()> {
        let SymmetricProduct { variant, schedule, factors, alpha, addend, out, workspace } =
            *product;
        let Shape { batch, side, depth } = schedule.shape;
        let map = |matrix: Matrix, [rows, columns]: [usize; 2]| {
            let strides = [matrix.batch_stride, matrix.row_stride];
            driver::tensor_map(at(matrix.start), [batch, rows, columns], strides, BOX)
        };
        let factor = |nth: usize| {
            map(factors[nth], if variant.transposed[nth] { [depth, side] } else { [side, depth] })
        };
        // The copy engine sees an f32 as two elements.
        let result = |Matrix { start, row_stride, batch_stride }| {
            let width = if variant.f32_result { 2 } else { 1 };
            let (row_stride, batch_stride) = (width * row_stride, width * batch_stride);
            map(Matrix { start, row_stride, batch_stride }, [side, width * side])
        };
        let (beta, c) = addend.unwrap_or((0.0, out));
        let is_gram = factors[0] == factors[1] && variant.transposed[0] == variant.transposed[1];
        let problem = Problem {
            a: factor(0)?,
            b: factor(1)?,
            c: result(c)?,
            out: result(out)?,
            workspace: at(workspace),
            alpha,
            beta,
            side: side as i32,
            steps: schedule.shape.steps() as i32,
            is_gram: is_gram.into(),
            teams: schedule.teams.map(|Team { clusters, tiles, whole, parts }| {
                [clusters, tiles, whole, parts].map(|count| count as i32)
            }),
        };
        let [blocks, sum_blocks] = schedule.blocks().map(|blocks| blocks as u32);
        let launches = [
            (&self.multiply, Grid { blocks, threads: 3 * WARPGROUP, shared_bytes: SHARED_BYTES }),
            (&self.sum, Grid { blocks: sum_blocks, threads: WARPGROUP, shared_bytes: 0 }),
        ];
        for (kernel, grid) in launches.into_iter().filter(|(_, grid)| grid.blocks > 0) {
            // SAFETY: both kernels take a `Problem` and wait for the kernel before them, and the
            // caller vouches for the memory.
            unsafe { stream.launch_early(kernel, grid, &problem) }?;
        }
        Ok(())
    }
}
