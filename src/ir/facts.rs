//! The values that the columns of the operator table can take.

use serde::{Deserialize, Serialize};

use super::Op;

/// A family of operators that share a property.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Each element of the result depends on the same element of each operand.
    Pointwise,
    /// Folds `dims` to size 1 with an associative combiner.
    Reduction,
    /// Works along `dim` and is independent along every other dimension.
    Lanewise,
    /// Selects or rearranges elements without computing or, as a rule, copying.
    View,
    /// Makes a value from its attributes alone.
    Generator,
    /// Communicates.
    Collective,
}

/// Whether an operator rounds its floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exactness {
    /// The rule checker allows it no rounding error.
    Exact,
    /// It rounds only if the result's dtype cannot hold the operand's.
    Converts,
    /// It rounds each element once.
    Rounds,
    /// It adds or multiplies many terms, in an order that is not specified.
    Accumulates,
}

/// Which part of the cost model prices an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cost {
    /// It launches nothing.
    Free,
    /// It reads its operands and writes its result once.
    Streaming,
    /// It reads only the elements of its first operand that its second lists.
    Gather,
    /// It copies its first operand, and updates the elements that its second lists.
    Scatter,
    /// It multiplies its last two operands as matrices.
    Gemm,
    /// It multiplies matrices around a softmax, and never stores the scores.
    Attention,
    /// The price depends on which function it calls.
    Opaque,
    /// It is a collective, and moves its bytes as this one of NCCL's does.
    Network(Transfer),
}

/// The collectives that the cost model has formulas and measurements for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Transfer {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
}

impl Transfer {
    pub const ALL: [Self; 5] =
        [Self::AllReduce, Self::AllGather, Self::ReduceScatter, Self::AllToAll, Self::Broadcast];

    pub fn op(self) -> Op {
        match self {
            Self::AllReduce => Op::AllReduce,
            Self::AllGather => Op::AllGather,
            Self::ReduceScatter => Op::ReduceScatter,
            Self::AllToAll => Op::AllToAll,
            Self::Broadcast => Op::Broadcast,
        }
    }

    pub fn name(self) -> &'static str {
        self.op().name()
    }
}

/// On which ranks an operator's result is equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Replicas {
    /// On those that agree on all its operands and attributes.
    Local,
    /// As `Local` if the call is pure and does not communicate, and otherwise on none.
    IfPure,
    /// As `Local`, but the ranks must also have the same position in its group.
    ByPosition,
    /// On those that its `replicated` attribute names.
    Declared,
    /// Within each part of its group, and across parts if all of them send the same values.
    Copied,
    /// Only within each part of its group, because two parts may add in different orders.
    Reduced,
    /// On none. This is safe for any collective.
    Scattered,
}
