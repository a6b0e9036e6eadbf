//! What every back end offers.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::plan::Plan;
use crate::{Peers, Result, Tensors};

/// Executes one rank's plan. Every rank of the job makes the same calls, each with its own plan.
pub trait Backend {
    /// Runs the plan once.
    fn run(&mut self, plan: &Plan, inputs: &Tensors, peers: &mut dyn Peers) -> Result<Outcome>;

    /// Warms up, and then times `runs` runs of the plan, without moving its inputs or outputs.
    fn time(
        &mut self,
        plan: &Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
        runs: usize,
    ) -> Result<Vec<Duration>>;
}

/// What one run on one rank produced.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The plan's outputs.
    pub outputs: Tensors,
    /// How many collectives of each kind were executed.
    pub collectives: BTreeMap<&'static str, usize>,
}
