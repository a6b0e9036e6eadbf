//! A valid plan as kernel source and a list of launches. Must not call any library.
//!
//! What NVIDIA's libraries cannot do as the plan asks is rewritten here into the plan's own
//! kernels, over scratch memory that follows the arena and lasts for one step.

mod collective;
mod kernel;
mod matmul;
mod rows;
mod source;

use std::ops::Range;

use commsat_runtime::DType;
use commsat_runtime::plan::{ALIGNMENT, BufferId, Plan, View, Work};

use self::source::Function;
use crate::api::blas::Gemm;
use crate::api::nccl::Call;

/// The threads of a block, in every kernel.
pub(crate) const THREADS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Program {
    /// The memory that the launches use: the plan's arena, the fault record and scratch.
    pub bytes: usize,
    /// Three `i64`s for the first bad index: its step counted from 1, the index, and the size.
    pub fault: Range<usize>,
    /// The parameters and body of each distinct kernel.
    kernels: Vec<String>,
    pub gemms: Vec<Gemm>,
    pub groups: Vec<Group>,
    pub launches: Vec<Launch>,
}

/// The ranks of one communicator.
#[derive(Debug)]
pub(crate) struct Group {
    pub members: Vec<usize>,
    /// Of this rank among the members.
    pub position: usize,
    /// How many collectives precede the first on this group. All members count the same.
    pub first_use: usize,
}

#[derive(Debug)]
pub(crate) enum Launch {
    Kernel {
        kernel: usize,
        blocks: usize,
        arguments: Vec<Argument>,
    },
    Gemm(usize),
    /// A group and what to call on it, unless no data has to cross between ranks.
    Collective {
        name: &'static str,
        call: Option<(usize, Call)>,
        /// Whether later launches run beside it, up to its wait.
        overlaps: bool,
    },
    /// Waits for the collective of this number.
    Wait(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    /// In bytes from the start of the program's memory.
    Address(usize),
    Value(usize),
}

impl Program {
    pub(crate) fn new(plan: &Plan) -> Self {
        let start = plan.arena_bytes().next_multiple_of(ALIGNMENT);
        let fault = start..start + 3 * size_of::<i64>();
        let mut builder = Builder {
            program: Self { bytes: fault.end, fault, ..Self::default() },
            buffers: plan.buffers.clone(),
            rank: plan.rank,
            step: 0,
            collectives: 0,
            scratch_end: 0,
        };
        let completions = plan.completions();
        for (index, step) in plan.steps.iter().enumerate() {
            (builder.step, builder.scratch_end) = (index, builder.program.fault.end);
            match &step.work {
                Work::Kernel(kernel) => builder.kernel(kernel),
                Work::Matmul(matmul) => builder.matmul(matmul),
                Work::Cumsum { input, out } => builder.cumsum(input, out),
                Work::Argsort { input, descending, out } => {
                    builder.argsort(input, *descending, out)
                }
                Work::Scatter(scatter) => builder.scatter(scatter),
                Work::Collective(collective) => {
                    builder.collective(collective, completions[builder.collectives] > index);
                }
                Work::Wait(nth) => builder.program.launches.push(Launch::Wait(*nth)),
            }
        }
        builder.program
    }

    pub(crate) fn kernel_names(&self) -> impl Iterator<Item = String> {
        (0..self.kernels.len()).map(|index| format!("kernel{index}"))
    }

    /// All kernels, as one translation unit.
    pub(crate) fn source(&self) -> String {
        let mut source = format!("#define THREADS {THREADS}\n{}", include_str!("prelude.cu"));
        for (name, kernel) in self.kernel_names().zip(&self.kernels) {
            source += &format!(
                "\nextern \"C\" __global__ __launch_bounds__(THREADS) void {name}{kernel}"
            );
        }
        source
    }
}

struct Builder {
    program: Program,
    /// The plan's buffers, and then those of scratch.
    buffers: Vec<Range<usize>>,
    rank: usize,
    /// The step being translated, and how many collectives came before it.
    step: usize,
    collectives: usize,
    scratch_end: usize,
}

impl Builder {
    /// A row-major tensor that lasts until the end of this step.
    fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        let view = View::row_major(BufferId(self.buffers.len()), dtype, shape);
        let start = self.scratch_end.next_multiple_of(ALIGNMENT);
        self.scratch_end = start + view.len() * dtype.size();
        self.program.bytes = self.program.bytes.max(self.scratch_end);
        self.buffers.push(start..self.scratch_end);
        view
    }

    /// Where the view's first element is. An empty view may point anywhere.
    fn address(&self, view: &View) -> usize {
        let offset = view.offset.wrapping_mul(view.dtype.size() as isize);
        self.buffers[view.buffer.0].start.wrapping_add_signed(offset)
    }

    fn launch(&mut self, function: Function, blocks: usize) {
        if blocks == 0 {
            return;
        }
        let (text, arguments) = function.finish();
        let kernels = &mut self.program.kernels;
        let kernel = kernels.iter().position(|known| *known == text).unwrap_or_else(|| {
            kernels.push(text);
            kernels.len() - 1
        });
        self.program.launches.push(Launch::Kernel { kernel, blocks, arguments });
    }
}
