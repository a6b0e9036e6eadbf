//! Chains the stages of the search and returns plain results. Opens no file and prints nothing.

mod baseline;
mod capacity;
mod check;
mod explain;
mod half;
mod improve;
mod recover;
pub(crate) mod regions;
mod rule_tests;
mod search;
mod solve;
mod suspects;
mod verdict;
pub(crate) mod verify;

pub use baseline::Baseline;
pub(crate) use baseline::stems;
pub use capacity::Capacity;
pub(crate) use check::{Judgement, check_packs};
pub(crate) use explain::{Cause, Obstacle, Reason, explain};
pub(crate) use rule_tests::run_test;
pub(crate) use search::{Optimized, Options, Progress, optimize, rewrite};
pub(crate) use verdict::{RuleReport, RuleVerdict, RuleVerdicts, by_proof, on_record, report_on};
pub(crate) use verify::{Verdict, Verification};

pub use crate::schedule::Pass;
pub(crate) use crate::schedule::Passes;
