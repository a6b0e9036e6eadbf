//! A plan that stays loaded, and runs on tensors that its caller holds on the GPU.

use commsat_runtime::plan::{ALIGNMENT, Plan};
use commsat_runtime::{Error, Peers, Result};

use crate::Cuda;
use crate::launcher::Memory;
use crate::loaded::Loaded;
use crate::placement::Communicators;

/// One rank's part of a plan, ready to run any number of times. After an error it must be dropped.
pub struct Resident<'a> {
    loaded: Loaded<'a>,
    plan: &'a Plan,
}

impl<'a> Resident<'a> {
    /// Loads a plan that was made [with external buffers](Plan::with_external_buffers). All ranks must call this.
    /// It takes over the communicators of `cuda`, unless it fails.
    pub fn new(cuda: &mut Cuda, plan: &'a Plan, peers: &mut dyn Peers) -> Result<Self> {
        plan.meet(peers)?;
        let loaded = Loaded::new(cuda, plan, &[], peers)?;
        loaded.outlive_mappings();
        peers.share(vec![])?;
        cuda.communicators = Communicators::default();
        Ok(Self { loaded, plan })
    }

    /// Runs the plan to its end, given the address of each of its [tensors](Plan::tensors). No
    /// output may overlap another tensor, and the GPU must have finished all earlier work.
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
        self.loaded.external = addresses.to_vec();

        let (loaded, (inputs, outputs)) = (&self.loaded, tensors.split_at(plan.inputs.len()));
        for ((_, place), given) in inputs {
            // SAFETY: both hold the tensor's bytes until this returns.
            unsafe { gpu.compute().copy(**given, loaded.address(place.start), place.len()) }?;
        }
        loaded.start()?;
        for ((_, place), given) in outputs {
            // SAFETY: as above.
            unsafe { gpu.compute().copy(loaded.address(place.start), **given, place.len()) }?;
        }
        loaded.await_gpu()?;
        // A rank that gives up lets its NCCL kernels send garbage, which only its word reveals.
        loaded.finish(peers)
    }
}

impl Drop for Resident<'_> {
    /// This can wait for other ranks, so a failure must be reported first.
    fn drop(&mut self) {
        self.loaded.disconnect();
    }
}
