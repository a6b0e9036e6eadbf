//! Products whose result is symmetric, by Hopper's kernel where that is faster than cuBLASLt.

use commsat_runtime::DType;
use commsat_runtime::plan::{Kernel, Matmul, View};

use super::{Builder, Launch};
use crate::symmetric_product::{
    ALIGNMENT, ARCHITECTURE, Matrix, Schedule, Shape, SymmetricProduct, Variant,
};

impl Builder<'_> {
    /// Returns whether it was worth computing only half of the result.
    pub(super) fn symmetric(&mut self, matmul: &Matmul) -> bool {
        let Some(schedule) = self.symmetric_schedule(matmul) else { return self.in_blocks(matmul) };
        let Matmul { a, b, alpha, addend, out, .. } = matmul;
        let (mut factors, mut addend) = ([a.clone(), b.transposed()], addend.clone());
        // The result is its own transpose, so it is also alpha * bᵀ @ aᵀ + beta * cᵀ.
        if let Some((_, c)) = addend.as_mut().filter(|(_, c)| is_column_major(c)) {
            *c = c.transposed();
            factors.reverse();
        }
        let transposed = factors.each_ref().map(is_column_major);
        let [a, b] = factors.each_ref().map(as_stored);
        let first = self.aligned(&a);
        let factors = [first, if a == b { first } else { self.aligned(&b) }];
        let addend = addend.map(|(beta, c)| (beta.to_f64() as f32, self.aligned(&c)));

        let out = as_stored(out);
        // The kernel overwrites the padding of a ragged row, where a view may have a neighbour's data.
        let is_ragged = !out.shape[out.shape.len() - 1].is_multiple_of(ALIGNMENT);
        let padded = (is_ragged || self.matrix(&out).is_none()).then(|| self.padded(&out));
        let workspace = self.scratch(DType::F32, &[schedule.workspace_floats()]);
        let product = SymmetricProduct {
            variant: Variant { dtype: a.dtype, f32_result: out.dtype == DType::F32, transposed },
            schedule,
            factors,
            alpha: alpha.to_f64() as f32,
            addend,
            out: self.aligned(padded.as_ref().unwrap_or(&out)),
            workspace: self.address(&workspace),
        };
        self.program.launches.push(Launch::Symmetric(Box::new(product)));
        if let Some(padded) = padded {
            self.kernel(&Kernel::copy(&padded, &out));
        }
        true
    }

    fn symmetric_schedule(&self, matmul: &Matmul) -> Option<Schedule> {
        let Matmul { a, addend, out, symmetric, .. } = matmul;
        let [batch @ .., side, depth] = &a.shape[..] else { return None };
        let shape = Shape { batch: batch.iter().product(), side: *side, depth: *depth };
        let is_supported = self.device.architecture == ARCHITECTURE
            && matches!(a.dtype, DType::BF16 | DType::F16)
            && (out.dtype == a.dtype || addend.is_none())
            && out.shape.ends_with(&[*side, *side]);
        let schedule =
            (*symmetric && is_supported).then(|| Schedule::new(shape, self.device.processors));
        schedule?.filter(|schedule| schedule.beats_cublas(out.dtype == DType::F32))
    }

    /// The view as the kernel can address it, copied only if its layout rules that out.
    fn aligned(&mut self, view: &View) -> Matrix {
        self.matrix(view).unwrap_or_else(|| {
            let padded = self.padded(view);
            self.kernel(&Kernel::copy(view, &padded));
            self.matrix(&padded).expect("padding aligns a matrix")
        })
    }

    /// Scratch like `view`, whose rows are aligned.
    fn padded(&mut self, view: &View) -> View {
        let (&columns, outer) = view.shape.split_last().expect("a matrix has two dimensions");
        let shape = [outer, &[columns.next_multiple_of(ALIGNMENT)]].concat();
        self.scratch(view.dtype, &shape).slice(outer.len(), 0, columns, 1)
    }

    fn matrix(&self, view: &View) -> Option<Matrix> {
        let [batch @ .., rows, columns] = &view.shape[..] else { return None };
        let shape = [batch.iter().product(), *rows, *columns];
        let strides = view.reshape(&shape)?.strides;
        let stride = |dim: usize| match shape[dim] {
            1 => Some(columns.next_multiple_of(ALIGNMENT)),
            _ => usize::try_from(strides[dim]).ok().filter(|n| n >= columns && n % ALIGNMENT == 0),
        };
        let (start, batch_stride, row_stride) = (self.address(view), stride(0)?, stride(1)?);
        let is_aligned = start.is_multiple_of(ALIGNMENT * view.dtype.size());
        (is_aligned && (strides[2] == 1 || *columns == 1)).then_some(Matrix {
            start,
            row_stride,
            batch_stride,
        })
    }
}

fn is_column_major(view: &View) -> bool {
    matches!(view.strides[..], [.., 1, column_stride] if column_stride != 1)
}

/// The view or its transpose, whichever has contiguous rows.
fn as_stored(view: &View) -> View {
    if is_column_major(view) { view.transposed() } else { view.clone() }
}
