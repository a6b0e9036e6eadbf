//! commsat's kernels as operators on PyTorch's tensors.

use std::time::Duration;

use commsat_cuda::Members;
use commsat_runtime::plan::{BufferId, EXTERNAL_SPAN, Matmul, Plan, Step, View, Work};
use commsat_runtime::{DType, Number};
use itertools::Itertools;

use super::RankPlan;
use crate::diagnostic::{Error, Result};

/// Which of a call's tensors holds a batch of matrices, and the batch's sizes and strides.
pub type Matrices = (usize, [usize; 3], [usize; 3]);

/// An operator's number, and the bytes of its arena.
pub type Loaded = (usize, usize);

/// The operators that have been loaded onto one GPU.
pub struct Operators(commsat_cuda::Operators);

impl Operators {
    /// Says why, if the kernels cannot run on the GPU numbered `device`.
    pub fn open(device: usize) -> Result<Self> {
        Ok(Self(commsat_cuda::Operators::open(device)?))
    }

    /// Whether peer kernels can run between this GPU and the one with that UUID.
    pub fn can_signal(&self, uuid: &[u8; 16]) -> Result<bool> {
        Ok(self.0.can_signal(uuid)?)
    }

    /// Loads `out = alpha * a @ b + beta * c` in bf16, or else in f16. `matrices` are `a`, `b`,
    /// then `c` if there is one, and last `out`, which is the last tensor.
    pub fn product(
        &mut self,
        is_bf16: bool,
        matrices: &[Matrices],
        [alpha, beta]: [f64; 2],
        symmetric: bool,
    ) -> Result<Loaded> {
        let dtype = if is_bf16 { DType::BF16 } else { DType::F16 };
        let views = matrices.iter().map(|&(tensor, shape, strides)| View {
            strides: strides.map(|stride| stride as isize).into(),
            ..View::row_major(BufferId(tensor), dtype, &shape)
        });
        let views = views.collect_vec();
        let [a, b, addend @ .., out] = &views[..] else {
            return Err(Error::new("a product needs two factors and a result"));
        };
        let mut extents = vec![0; out.buffer.0 + 1];
        for (tensor, shape, strides) in matrices {
            let last =
                shape.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1) * stride);
            extents[*tensor] = extents[*tensor].max(last.sum::<usize>() + 1);
        }
        let whole = |(nth, &len)| (String::new(), View::row_major(BufferId(nth), dtype, &[len]));
        let mut inputs = extents.iter().enumerate().map(whole).collect_vec();
        let place = |(nth, len): (usize, &usize)| {
            nth * EXTERNAL_SPAN..nth * EXTERNAL_SPAN + len * dtype.size()
        };
        let matmul = Matmul {
            a: a.clone(),
            b: b.clone(),
            alpha: Number::Float(alpha),
            addend: addend.first().map(|c| (Number::Float(beta), c.clone())),
            out: out.clone(),
            symmetric,
        };
        let plan = Plan {
            buffers: (1..).zip(&extents).map(place).collect(),
            outputs: inputs.split_off(out.buffer.0),
            inputs,
            steps: vec![Step { name: "product".into(), work: Work::Matmul(matmul.into()) }],
            ..Plan::default()
        };
        Ok(self.0.load(plan, None)?)
    }

    /// Loads a plan whose collectives are peer kernels among the job's `ranks`.
    pub fn collective(
        &mut self,
        plan: &RankPlan,
        ranks: Vec<usize>,
        processors: usize,
        timeout: Duration,
    ) -> Result<Loaded> {
        Ok(self.0.load(plan.plan.clone(), Some(Members { ranks, processors, timeout }))?)
    }

    /// Enqueues an operator on `stream`, given each rank's arena, its inputs and then its outputs.
    pub fn launch(
        &self,
        number: usize,
        stream: u64,
        arenas: &[u64],
        tensors: &[u64],
    ) -> Result<()> {
        Ok(self.0.launch(number, stream, arenas, tensors)?)
    }
}
