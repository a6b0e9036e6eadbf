//! A plan that stays loaded, and runs on tensors that its caller holds on the GPU.

use std::time::Duration;

use commsat_runtime::plan::{ALIGNMENT, Plan};
use commsat_runtime::{Error, Peers, Result};

use crate::Cuda;
use crate::loaded::Loaded;

/// One rank's part of a plan, ready to run any number of times. After an error it must be dropped.
pub struct Resident<'a> {
    loaded: Loaded<'a>,
    plan: &'a Plan,
    timeout: Duration,
}

impl<'a> Resident<'a> {
    /// Loads a plan that was made [with loans](Plan::with_loans). All ranks must call this.
    pub fn new(mut cuda: Cuda, plan: &'a Plan, peers: &mut dyn Peers) -> Result<Self> {
        plan.meet(peers)?;
        let loaded = Loaded::new(&mut cuda, plan, &[], peers)?;
        loaded.outlive_mappings();
        peers.share(vec![])?;
        Ok(Self { loaded, plan, timeout: cuda.settings.timeout })
    }

    /// The `CUstream` on which a run starts. The caller has it wait for what computes the inputs.
    pub fn stream(&self) -> usize {
        self.loaded.gpu.compute().raw() as usize
    }

    /// Runs the plan to its end, given the address of each of its [tensors](Plan::tensors). No
    /// output may overlap another tensor.
    pub fn run(&mut self, addresses: &[u64], peers: &mut dyn Peers) -> Result<()> {
        let (plan, gpu) = (self.plan, self.loaded.gpu.clone());
        if addresses.len() != plan.tensors().count() {
            return Err(Error::Input("each input and output needs an address".into()));
        }
        let places = plan.tensors().map(|(name, view)| (name, plan.bytes_of(view)));
        let tensors = Vec::from_iter(places.zip(addresses));
        for &((name, ref place), &address) in tensors.iter().filter(|((_, p), _)| !p.is_empty()) {
            if !address.is_multiple_of(ALIGNMENT as u64) || !gpu.holds(address, place.len()) {
                return Err(Error::Input(format!("`{name}` is not aligned memory of this GPU")));
            }
        }
        self.loaded.loans = addresses.to_vec();

        let (loaded, (inputs, outputs)) = (&self.loaded, tensors.split_at(plan.inputs.len()));
        for ((_, place), given) in inputs {
            // SAFETY: both hold the tensor's bytes until this returns.
            unsafe { gpu.copy_raw(**given, loaded.address(place.start), place.len()) }?;
        }
        loaded.start()?;
        for ((_, place), given) in outputs {
            // SAFETY: as above.
            unsafe { gpu.copy_raw(loaded.address(place.start), **given, place.len()) }?;
        }
        // A kernel that waits in vain names the rank, so it gets the time to give up first.
        if !gpu.finishes_within(2 * self.timeout)? {
            let seconds = 2 * self.timeout.as_secs();
            return Err(Error::Failed(format!("the plan did not end within {seconds} s")));
        }
        // A rank that gives up lets its NCCL kernels send garbage, which only its word reveals.
        loaded.finish(peers)
    }
}
