//! The entry points: chains the stages and returns plain results. Opens no file and prints nothing.

mod capacity;
mod check;
#[cfg(test)]
mod chunked_graphs;
mod execute;
mod explain;
mod improve;
mod library;
mod optimize;
#[cfg(test)]
mod random_graphs;
mod regions;
mod rule_tests;
mod solve;
mod verify;

pub(crate) use capacity::Capacity;
pub(crate) use check::{Judgement, check_packs};
pub(crate) use execute::Executable;
pub(crate) use explain::{Cause, Obstacle, Reason, explain};
pub use library::{Plan, optimize_with_costs};
use optimize::with_deep_stacks;
pub(crate) use optimize::{Optimized, Options, Progress, optimize, rewrite};
pub(crate) use rule_tests::run_test;
pub(crate) use verify::{Verdict, Verification};

pub(crate) use crate::schedule::{Pass, Passes};
