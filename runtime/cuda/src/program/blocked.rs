//! Symmetric products that have no kernel of their own: cuBLASLt computes the blocks on and below
//! the diagonal, ten of sixteen, and a kernel mirrors the rest.

use commsat_runtime::plan::{Matmul, View};

use super::Builder;
use super::source::{Function, emit};

/// A smaller GEMM is about one wave of tiles, so skipping tiles would save no time.
const MIN_SIDE: usize = 3072;
/// Each thread block of the mirroring kernel transposes a square of this side.
const TILE: usize = 64;

impl Builder<'_> {
    /// Launches the GEMM in blocks if that is worthwhile, and returns whether it did.
    pub(super) fn in_blocks(&mut self, matmul: &Matmul) -> bool {
        let Matmul { a, b, alpha, addend, out, .. } = matmul;
        let [side, other] = out.shape[..] else { return false };
        if !matmul.symmetric || side != other || side < MIN_SIDE || side % (4 * TILE) != 0 {
            return false;
        }
        if out.strides[1] != 1 {
            let addend = addend.as_ref().map(|(beta, c)| (*beta, c.transposed()));
            let (a, b, out) = (b.transposed(), a.transposed(), out.transposed());
            let transposed = Matmul { a, b, addend, out, ..*matmul };
            return transposed.out.strides[1] == 1 && self.in_blocks(&transposed);
        }
        // Each launch is a batch of like blocks down the diagonal: their number, side and first row.
        let (half, quarter) = (side / 2, side / 4);
        for (count, size, row) in [(1, half, half), (2, quarter, quarter), (4, quarter, 0)] {
            let blocks = |view: &View, starts: [Option<usize>; 2]| {
                let mut batch = view.repeat(0, count);
                for (dim, start) in (1..).zip(starts) {
                    let Some(start) = start else { continue };
                    batch = batch.slice(dim, start, size, 1);
                    batch.strides[0] += view.strides[dim - 1] * (side / count) as isize;
                }
                batch
            };
            self.matmul(&Matmul {
                a: blocks(a, [Some(row), None]),
                b: blocks(b, [None, Some(0)]),
                alpha: *alpha,
                addend: addend.as_ref().map(|(beta, c)| (*beta, blocks(c, [Some(row), Some(0)]))),
                out: blocks(out, [Some(row), Some(0)]),
                symmetric: false,
            });
        }
        let (mut function, tiles) = (Function::default(), side / TILE);
        let (pointer, stride) = (function.pointer(self, out), out.strides[0]);
        emit!(function, "const int row = blockIdx.x / {tiles}, column = blockIdx.x % {tiles};");
        emit!(function, "if (row / {0} > column / {0})", tiles / 4);
        emit!(function, "    mirror<{TILE}>({pointer}, {stride}, row, column);");
        self.launch(function, tiles * tiles);
        true
    }
}
