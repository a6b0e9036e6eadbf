//! Matrix products: through cuBLASLt where it has the dtype, and as generated kernels elsewhere.

use commsat_runtime::plan::{Binary, Kernel, Matmul, Op, Reduce, View};
use commsat_runtime::{DType, Number};

use super::{Builder, Launch};
use crate::api::blas::{Gemm, Matrix};

impl Builder<'_> {
    pub(super) fn matmul(&mut self, matmul: &Matmul) {
        let Matmul { a, b, alpha, addend, out, .. } = matmul;
        let native = matches!(a.dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16);
        let sizes_fit = [a, b, out].iter().all(|view| {
            let [batch @ .., rows, columns] = &view.shape[..] else { return false };
            [batch.iter().product(), *rows, *columns].iter().all(|size| (1..1 << 31).contains(size))
        });
        if !(native && sizes_fit) {
            self.generated(matmul);
        } else if self.symmetric(matmul) {
            // Half of it is computed, and the rest is mirrored.
        } else if let Some(d) = self.column_major(out) {
            self.gemm(matmul, d);
        } else if let Some(d) = self.column_major(&out.transposed()) {
            // (AB)ᵀ = BᵀAᵀ, and the transpose of a row-major matrix is column-major.
            let addend = addend.as_ref().map(|(beta, c)| (*beta, c.transposed()));
            let (a, b, out) = (b.transposed(), a.transposed(), out.transposed());
            self.gemm(&Matmul { a, b, alpha: *alpha, addend, out, symmetric: false }, d);
        } else {
            let dense = self.scratch(out.dtype, &out.shape);
            self.matmul(&Matmul { out: dense.clone(), ..matmul.clone() });
            self.kernel(&Kernel::copy(&dense, out));
        }
    }

    fn gemm(&mut self, Matmul { a, b, alpha, addend, out, .. }: &Matmul, d: Matrix) {
        let (factors, a, b) = (a.dtype, self.factor(a), self.factor(b));
        let (beta, c) = addend.as_ref().map_or((0.0, d), |(beta, c)| {
            // C must lie as D does, or else be copied into D and updated in place.
            let alike = self.column_major(c).filter(|c| c.batch_stride == d.batch_stride);
            if alike.is_none() {
                self.kernel(&Kernel::copy(c, out));
            }
            (beta.to_f64(), alike.unwrap_or(d))
        });
        let (dtype, batch) = (out.dtype, out.len() / (d.rows * d.columns));
        self.program.launches.push(Launch::Gemm(self.program.gemms.len()));
        self.program.gemms.push(Gemm {
            factors,
            dtype,
            batch,
            alpha: alpha.to_f64(),
            beta,
            matrices: [a, b, c, d],
        });
    }

    /// The view as cuBLASLt can read it, copied only if its strides rule that out.
    fn factor(&mut self, view: &View) -> Matrix {
        let transposed = |matrix| Matrix { transposed: true, ..matrix };
        let direct = self.column_major(view);
        direct.or_else(|| self.column_major(&view.transposed()).map(transposed)).unwrap_or_else(
            || {
                let dense = self.scratch(view.dtype, &view.shape);
                self.kernel(&Kernel::copy(view, &dense));
                self.factor(&dense)
            },
        )
    }

    fn column_major(&self, view: &View) -> Option<Matrix> {
        let [batch @ .., rows, columns] = &view.shape[..] else { return None };
        let (batch, rows, columns) = (batch.iter().product(), *rows, *columns);
        let strides = view.reshape(&[batch, rows, columns])?.strides;
        let stride = |dim: usize, size, unused| match size {
            1 => Some(unused),
            _ => usize::try_from(strides[dim]).ok(),
        };
        let (batch_stride, column_stride) = (stride(0, batch, 0)?, stride(2, columns, rows)?);
        let start = self.address(view);
        (stride(1, rows, 1)? == 1 && (rows..1 << 31).contains(&column_stride)).then_some(Matrix {
            start,
            rows,
            columns,
            column_stride,
            batch_stride,
            transposed: false,
        })
    }

    /// A sum of products in the compute type, and then the scaling, so that it is rounded once.
    fn generated(&mut self, Matmul { a, b, alpha, addend, out, .. }: &Matmul) {
        let (ndim, compute) = (out.shape.len(), out.dtype.compute());
        let sums = self.scratch(compute, &out.shape);
        let (a, b) = (a.repeat(ndim, out.shape[ndim - 1]), b.repeat(ndim - 2, out.shape[ndim - 2]));
        let mut contract = Kernel::new(&a.shape);
        contract.reduced[ndim - 1] = true;
        let (a, b) = (contract.load(&a), contract.load(&b));
        let product = contract.push(compute, Op::Binary(Binary::Mul, a, b));
        contract.reduce(Reduce::Sum, product, &sums.repeat(ndim - 1, 1));
        self.kernel(&contract);

        let mut scale = Kernel::new(&out.shape);
        let mut times = |factor: Number, view: &View| {
            let (factor, value) = (scale.constant(compute, factor), scale.load(view));
            scale.binary(Binary::Mul, factor, value)
        };
        let (product, addend) =
            (times(*alpha, &sums), addend.as_ref().map(|(beta, c)| times(*beta, c)));
        let value = addend.map_or(product, |addend| scale.binary(Binary::Add, product, addend));
        scale.store(value, out);
        self.kernel(&scale);
    }
}
