//! What every back end offers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::plan::Plan;
use crate::{Peers, Result, Tensor, Tensors};

/// Executes one rank's plan. Every rank of the job makes the same calls, each with its own plan.
pub trait Backend {
    /// Runs the plan, and then its repeats.
    fn run(&mut self, plan: &Plan, inputs: &Tensors, peers: &mut dyn Peers) -> Result<RunOutput>;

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
pub struct RunOutput {
    /// Holds the plan's outputs, except those that stay in the back end for the next plan.
    pub outputs: Tensors,
    /// How many collectives of each kind were executed, without the repeats.
    pub collectives: BTreeMap<&'static str, usize>,
    /// How often the host waited for the device in the middle of the plan.
    pub host_syncs: usize,
}

impl RunOutput {
    /// Collects the outputs, calling `read` to fetch the bytes of each from the plan's arena.
    pub fn new(
        plan: &Plan,
        collectives: BTreeMap<&'static str, usize>,
        read: impl Fn(Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let returned = plan.outputs.iter().filter(|(name, _)| !plan.kept.contains(name));
        let outputs = returned.map(|(name, view)| {
            let bytes = read(plan.bytes_of(view))?;
            Ok((name.clone(), Tensor::new(view.dtype, view.shape.clone(), bytes)?))
        });
        Ok(Self { outputs: outputs.collect::<Result<_>>()?, collectives, host_syncs: 0 })
    }
}
