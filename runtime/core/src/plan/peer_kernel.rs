//! Collectives that a back end may run as a kernel of its own, over the members' memory.

use super::{Collective, CollectiveKind, Step, View, Work};
use crate::{DType, Error};

/// The widest access that such a kernel makes, to which its input must be aligned.
pub const PEER_ALIGNMENT: usize = 16;

/// How to run a collective where its members can map each other's memory. Elsewhere, and on a back
/// end that has no such kernel, it and its epilogue are ordinary steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PeerKernel {
    /// What each member of an all_reduce adds up.
    pub share: Share,
    /// Whether compute runs beside it, and so needs most of the GPU.
    pub overlaps: bool,
    /// How many of the next steps work on the rows of the result, and may run in the same kernel.
    pub epilogue: usize,
    /// When a rank is timed alone, these buffers replace its peers' inputs.
    pub stand_ins: Vec<View>,
}

/// The part of an all_reduce that one member adds up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Share {
    /// All of it, in one shot. Its rows must consist of whole 32-bit words.
    #[default]
    Whole,
    /// Some columns, after which it gathers the other sums.
    Columns,
    /// Some rows, on which it also runs the epilogue, after which it gathers the other results.
    /// The members' epilogues must be equal, and read equal operands.
    Rows,
}

/// How many rows go to each member and come from each, as contiguous `i64` vectors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Splits {
    pub send: View,
    pub receive: View,
    /// Is set if the input may end in padding rows that are not sent.
    pub padded: bool,
}

/// What can be wrong with [`Splits`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum BadSplits {
    Unfit { rank: usize, rows: usize },
    Disagree { rank: usize, sent: i64, expected: i64 },
    Overflow { rows: i64, capacity: usize },
}

impl BadSplits {
    /// Returns the error to report when `step` finds such splits.
    pub fn at(self, step: &str) -> Error {
        Error::Failed(match self {
            Self::Unfit { rank, rows } => {
                format!("`{step}`: the splits of rank {rank} do not divide its {rows} rows")
            }
            Self::Disagree { rank, sent, expected } => {
                format!("`{step}`: rank {rank} sends {sent} rows, but {expected} are expected")
            }
            Self::Overflow { rows, capacity } => {
                format!("`{step}`: {rows} rows arrive, but the capacity is {capacity}")
            }
        })
    }
}

impl Step {
    /// How many of the next steps may run in one kernel with this one.
    pub fn epilogue(&self) -> usize {
        match &self.work {
            Work::Collective(Collective { peer_kernel: Some(peer_kernel), .. }) => {
                peer_kernel.epilogue
            }
            _ => 0,
        }
    }
}

impl Collective {
    /// What it reads besides its input.
    pub(super) fn other_reads(&self) -> Vec<&View> {
        match &self.kind {
            CollectiveKind::AllToAllOnDevice(splits) => vec![&splits.send, &splits.receive],
            _ => self.peer_kernel.iter().flat_map(|kernel| &kernel.stand_ins).collect(),
        }
    }

    /// What the peers' kernels read in this rank's memory. A one-shot sum is written to them instead.
    pub(super) fn mapped(&self) -> Vec<&View> {
        match (&self.kind, &self.peer_kernel) {
            (_, None) => vec![],
            (CollectiveKind::AllReduce(_), Some(kernel)) if kernel.share == Share::Whole => vec![],
            _ => [vec![&self.input], self.other_reads()].concat(),
        }
    }

    /// Says whether a kernel can read all the operands in place.
    pub(super) fn suits_a_kernel(&self) -> bool {
        let aligned = |view: &View| {
            view.is_empty()
                || (view.offset * view.dtype.size() as isize) % PEER_ALIGNMENT as isize == 0
        };
        let (dtype, shape) = match self.kind {
            CollectiveKind::AllToAllOnDevice(_) => (DType::I64, vec![self.members.len()]),
            _ => (self.input.dtype, self.input.shape.clone()),
        };
        let stand_ins = self.peer_kernel.iter().flat_map(|kernel| &kernel.stand_ins);
        let fits = |view: &View| view.dtype == dtype && view.shape == shape && view.is_contiguous();
        self.other_reads().into_iter().all(fits)
            && [&self.input, &self.out].into_iter().chain(stand_ins).all(aligned)
    }
}
