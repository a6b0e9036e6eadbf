//! Runs a plan, in this process or in one for each rank. Knows nothing of rules or costs.

mod executable;
pub(crate) mod launch;

pub(crate) use executable::Executable;
