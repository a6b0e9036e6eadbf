//! What one rank does: steps over buffers whose places in one arena are fixed ahead.
//!
//! A plan must not know which back end will run it.

mod alone;
mod external;
mod kernel;
mod order;
mod peer_kernel;
mod validate;
mod view;

use std::collections::BTreeSet;
use std::ops::Range;

pub use external::EXTERNAL_SPAN;
pub use kernel::{Binary, Expr, ExprId, Kernel, Op, Reduce, Store, Unary};
pub use peer_kernel::{BadSplits, PEER_ALIGNMENT, PeerKernel, Share, Splits};
pub use view::View;

use crate::Number;

/// Every buffer starts at a multiple of this many bytes, as vector loads and cuBLASLt prefer.
pub const ALIGNMENT: usize = 256;

/// The work of one rank.
///
/// Every rank's plan has the same number of collectives, and they are matched by position.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The rank whose work this is.
    pub rank: usize,
    /// The byte range of each buffer in the arena. Those not live together may overlap.
    pub buffers: Vec<Range<usize>>,
    /// Contiguous views, filled before the first step. No step writes them, so a plan can repeat.
    pub inputs: Vec<(String, View)>,
    /// Contiguous views, read after the last step.
    pub outputs: Vec<(String, View)>,
    /// The work, in order.
    pub steps: Vec<Step>,
    /// Names the tensors that stay in the back end's memory between plans. Inputs and outputs with
    /// these names are read and written there, and all other tensors are freed.
    pub kept: BTreeSet<String>,
    /// How many more times the steps run. Before each, the [updates](Self::updates) are made.
    pub repeats: usize,
}

/// An index into [`Plan::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// One piece of work.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// What errors call the step.
    pub name: String,
    /// What it does.
    pub work: Work,
}

/// The kinds of work.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Work {
    Kernel(Kernel),
    Matmul(Box<Matmul>),
    /// Running sums along the last dimension.
    Cumsum {
        input: View,
        out: View,
    },
    /// The positions, as `i64`, that sort the last dimension stably. NaN is the largest value.
    Argsort {
        input: View,
        descending: bool,
        out: View,
    },
    Scatter(Box<Scatter>),
    /// Starts when all earlier steps are done. If a later step waits for it, the steps between run
    /// beside it; otherwise it is awaited at once.
    Collective(Collective),
    /// Waits for the plan's collective of this number, counted from 0.
    Wait(usize),
}

/// `out = alpha * a @ b + beta * c`, rounded once. All views have the same batch dimensions.
/// `out` and `c` have the factors' dtype, or the one in which that is computed.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Matmul {
    pub a: View,
    pub b: View,
    pub alpha: Number,
    /// `beta` and `c`.
    pub addend: Option<(Number, View)>,
    pub out: View,
    /// Whether `out` equals its transpose but for rounding, so that either half may stand for both.
    pub symmetric: bool,
}

/// `out` is `base`, with row `i` of `source` put at row `index[i]`, in order of `i`.
///
/// A row is a position along the first dimension. Indices wrap and fail as in [`Op::Gather`].
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Scatter {
    pub base: View,
    pub index: View,
    pub source: View,
    /// Whether rows are added, with one rounding at the end, or replace what is there.
    pub accumulate: bool,
    pub out: View,
}

/// Communication between contiguous views. An all_reduce may be in place, unless a peer kernel runs it.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Collective {
    /// Lists the ranks of this rank's group, including itself, in the group's order.
    pub members: Vec<usize>,
    pub kind: CollectiveKind,
    pub input: View,
    pub out: View,
    pub peer_kernel: Option<PeerKernel>,
}

/// What a collective does. Its parts follow each other in the order of the members.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum CollectiveKind {
    AllGather,
    AllReduce(Combine),
    ReduceScatter(Combine),
    /// The member at position `from` sends `counts[from][to]` elements to the one at `to`.
    AllToAll {
        counts: Vec<Vec<usize>>,
    },
    /// Exchanges rows by tables that the host never sees. Zeros follow the rows that arrive.
    AllToAllOnDevice(Box<Splits>),
    /// `root` is a position among the members.
    Broadcast {
        root: usize,
    },
}

/// How a collective combines the members' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Combine {
    Reduce(Reduce),
    /// The sum of floats over the number of members.
    Average,
}

impl Plan {
    /// The size of the arena.
    pub fn arena_bytes(&self) -> usize {
        let own = self.buffers.iter().filter(|buffer| buffer.start < EXTERNAL_SPAN);
        own.map(|buffer| buffer.end).max().unwrap_or(0)
    }

    /// The bytes of the arena that a contiguous view covers.
    pub fn bytes_of(&self, view: &View) -> Range<usize> {
        if view.is_empty() {
            return 0..0;
        }
        let start = self.buffers[view.buffer.0].start + view.offset as usize * view.dtype.size();
        start..start + view.len() * view.dtype.size()
    }

    /// Pairs the byte range of each output that updates an input with that input's range.
    pub fn updates(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.outputs.iter().filter_map(|(name, output)| {
            let (_, input) = self.inputs.iter().find(|(input, _)| input == name)?;
            let alike = (input.dtype, &input.shape) == (output.dtype, &output.shape);
            alike.then(|| (self.bytes_of(output), self.bytes_of(input)))
        })
    }

    /// The collectives, in order.
    pub fn collectives(&self) -> impl Iterator<Item = &Collective> {
        self.steps.iter().filter_map(|step| match &step.work {
            Work::Collective(collective) => Some(collective),
            _ => None,
        })
    }
}

impl Work {
    /// The views that the work reads.
    pub fn reads(&self) -> Vec<&View> {
        match self {
            Self::Kernel(kernel) => kernel.loads().collect(),
            Self::Matmul(matmul) => {
                let addend = matmul.addend.iter().map(|(_, c)| c);
                [&matmul.a, &matmul.b].into_iter().chain(addend).collect()
            }
            Self::Cumsum { input, .. } | Self::Argsort { input, .. } => vec![input],
            Self::Scatter(scatter) => vec![&scatter.base, &scatter.index, &scatter.source],
            Self::Collective(collective) => {
                [vec![&collective.input], collective.other_reads()].concat()
            }
            Self::Wait(_) => vec![],
        }
    }

    /// The views that the work writes.
    pub fn writes(&self) -> Vec<&View> {
        match self {
            Self::Kernel(kernel) => kernel.stores.iter().map(|store| &store.to).collect(),
            Self::Matmul(matmul) => vec![&matmul.out],
            Self::Cumsum { out, .. } | Self::Argsort { out, .. } => vec![out],
            Self::Scatter(scatter) => vec![&scatter.out],
            Self::Collective(collective) => vec![&collective.out],
            Self::Wait(_) => vec![],
        }
    }
}

impl Collective {
    /// Where `rank` stands among the members.
    pub fn position(&self, rank: usize) -> Option<usize> {
        self.members.iter().position(|&member| member == rank)
    }
}

impl CollectiveKind {
    /// The name under which reports count it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllGather => "all_gather",
            Self::AllReduce(_) => "all_reduce",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll { .. } | Self::AllToAllOnDevice(_) => "all_to_all",
            Self::Broadcast { .. } => "broadcast",
        }
    }
}
