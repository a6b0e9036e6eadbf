//! The back end: one rank's GPU, and what it keeps from plan to plan.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use commsat_runtime::plan::Plan;
use commsat_runtime::{Backend, Kept, Peers, Result, RunOutput, Tensors};

use crate::api::blas;
use crate::api::driver::{self, Allocation, Gpu};
use crate::loaded::Loaded;
use crate::placement::{self, Communicators, Placement};
use crate::program::PeerAccess;
use crate::symmetric_memory;

/// Flushing writes this many bytes, several times the L2 cache of any current GPU.
const FLUSH_BYTES: usize = 256 << 20;
const WARM_UP_REPLAYS: usize = 5;

/// How plans are run. All ranks of a job must agree on it.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Settings {
    /// Whether [`Backend::run`] captures a CUDA graph and replays it, as [`Backend::time`] always
    /// does. Otherwise it launches each step directly, which is sooner done for a single run.
    pub replay: bool,
    /// Whether kernels may read the memory of other ranks. Otherwise NCCL moves all data.
    pub peer_kernels: bool,
    /// Whether to time cuBLASLt's algorithms for each product, instead of taking its first.
    pub tune: bool,
    /// How long a kernel waits for another rank.
    pub timeout: Duration,
    /// Whether the process is commsat's own. Only then may the libraries' variables be overridden,
    /// without which a plan that uses NCCL must not be captured.
    pub owns_process: bool,
}

/// Runs a rank on one GPU.
pub struct Cuda {
    pub(crate) communicators: Communicators,
    pub(crate) kept: Kept<Allocation>,
    pub(crate) gpu: Rc<Gpu>,
    pub(crate) architecture: u32,
    pub(crate) placement: Placement,
    pub(crate) settings: Settings,
    /// Peer access is probed when a plan first needs it.
    peer_access: Option<PeerAccess>,
    /// What the user should know about how the plans so far have run.
    pub(crate) notes: BTreeSet<String>,
    name: String,
}

impl Cuda {
    /// Checks, without touching a GPU, that a driver is installed.
    pub fn require_driver() -> Result<()> {
        driver::version().map(drop)
    }

    /// Must precede all else in a process that is to hold several ranks, while it has one thread.
    pub fn expect_several_ranks() {
        // Streams that share one of the GPU's queues would wait behind each other's barriers.
        crate::api::configure("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    }

    /// The local rank, for launchers that give none. All ranks must call this.
    pub fn position_on_machine(peers: &mut dyn Peers) -> Result<usize> {
        placement::position_on_machine(peers)
    }

    /// Opens the GPU of `local_rank`, wrapping around if there are too few GPUs. Ranks in one
    /// process must open the same GPU.
    pub fn open(local_rank: usize, settings: Settings, peers: &mut dyn Peers) -> Result<Self> {
        let mut models = driver::models()?;
        let ordinal = local_rank % models.len();
        let (name, architecture) = models.swap_remove(ordinal);
        let gpu = Rc::new(Gpu::open(ordinal)?);
        let placement = Placement::find(&gpu, settings.owns_process, peers)?;
        if settings.owns_process {
            blas::override_settings();
        }
        let (communicators, kept, peer_access, notes) = Default::default();
        Ok(Self {
            communicators,
            kept,
            gpu,
            architecture,
            placement,
            settings,
            peer_access,
            notes,
            name,
        })
    }

    /// The model of the GPU.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether some ranks of the job are on one GPU.
    pub fn is_shared(&self) -> bool {
        self.placement.is_shared()
    }

    /// Describes each fallback to a slower method. Only one rank of each group reports it.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        self.notes.iter().map(String::as_str)
    }

    fn load<'a>(
        &mut self,
        plan: &'a Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
    ) -> Result<Loaded<'a>> {
        let tensors = plan.admit(inputs, peers)?;
        Loaded::new(self, plan, &tensors, peers)
    }

    /// `None` if no rank's plan has a peer kernel.
    pub(crate) fn peer_access(
        &mut self,
        plan: &Plan,
        peers: &mut dyn Peers,
    ) -> Result<Option<PeerAccess>> {
        let has_peer_kernel = plan.collectives().any(|collective| collective.peer_kernel.is_some());
        if peers.share(vec![has_peer_kernel.into()])?.iter().all(|theirs| **theirs == [0]) {
            return Ok(None);
        }
        if self.peer_access.is_none() {
            let Settings { peer_kernels, timeout, .. } = self.settings;
            let found =
                symmetric_memory::explore(&self.gpu, &self.placement, peer_kernels, timeout, peers);
            self.peer_access = Some(found?);
        }
        Ok(self.peer_access.clone())
    }
}

impl Backend for Cuda {
    fn run(&mut self, plan: &Plan, inputs: &Tensors, peers: &mut dyn Peers) -> Result<RunOutput> {
        let mut loaded = self.load(plan, inputs, peers)?;
        if self.settings.replay {
            loaded.capture(peers)?;
        }
        loaded.run_with_repeats(peers)?;
        let (gpu, arena) = (&self.gpu, &loaded.arena);
        self.kept.save(plan, |place| {
            let copy = gpu.allocate(place.len())?;
            gpu.copy(arena, place, &copy, 0).map(|()| copy)
        })?;
        let outcome =
            RunOutput::new(plan, loaded.collectives(), |place| gpu.download(arena, place))?;
        let outcome = RunOutput { host_syncs: loaded.host_syncs(), ..outcome };
        loaded.unload(peers).map(|()| outcome)
    }

    /// Each run is one replay of a CUDA graph, after the L2 cache has been flushed.
    fn time(
        &mut self,
        plan: &Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
        runs: usize,
    ) -> Result<Vec<Duration>> {
        let mut loaded = self.load(plan, inputs, peers)?;
        let gpu = &self.gpu;
        let mut flush = gpu.allocate(FLUSH_BYTES)?;
        loaded.run_with_repeats(peers)?;
        loaded.capture(peers)?;
        peers.share(vec![])?;
        let timed = |_| {
            gpu.clear(&mut flush)?;
            let start = gpu.mark()?;
            loaded.start()?;
            Ok((start, gpu.mark()?))
        };
        let marks: Vec<_> = (0..WARM_UP_REPLAYS + runs).map(timed).collect::<Result<_>>()?;
        loaded.finish(peers)?;
        loaded.unload(peers)?;
        marks[WARM_UP_REPLAYS..].iter().map(|(start, end)| driver::elapsed(start, end)).collect()
    }
}
