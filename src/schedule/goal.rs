//! What the scheduler may do, and what it aims for.

use crate::cost::{Cluster, Objective};

keywords! {
    /// A pass of the scheduler.
    pub enum Pass {
        /// Issue collectives early
        Raise = "raise",
        /// Wait for them late
        Sink = "sink",
        /// Move work under them, first what the next one needs
        Fill = "fill",
        /// Try further moves of single launches
        Polish = "polish",
        /// Send like collectives as one
        Bucket = "bucket",
        /// Cut a matmul or attention and its collective into chunks that overlap
        Pipeline = "pipeline",
        /// Keep the given order
        None = "none",
    }
}

/// A set of passes. The default is all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Passes(u8);

impl Passes {
    pub(super) fn has(self, pass: Pass) -> bool {
        self.0 & 1 << pass as u8 != 0
    }

    pub(super) fn without(self, pass: Pass) -> Self {
        Self(self.0 & !(1 << pass as u8))
    }
}

impl Default for Passes {
    fn default() -> Self {
        Pass::ALL.into_iter().collect()
    }
}

impl FromIterator<Pass> for Passes {
    fn from_iter<I: IntoIterator<Item = Pass>>(passes: I) -> Self {
        Self(passes.into_iter().fold(0, |set, pass| set | 1 << pass as u8))
    }
}

pub(crate) struct Goal<'a> {
    pub cluster: &'a Cluster,
    pub objective: Objective,
    pub passes: Passes,
    /// Whether sums may be rounded in another order.
    pub may_round: bool,
    /// Whether a rank may run the plan with other sizes, if no collective depends on them.
    pub has_own_lengths: bool,
    /// The most bytes that may be live on a rank.
    pub memory_limit: u64,
}

/// A tenth more than the input needs, or 1 GiB more if that is larger.
pub(crate) fn default_memory_limit(input_peak: u64) -> u64 {
    input_peak.saturating_add((input_peak / 10).max(1 << 30))
}
