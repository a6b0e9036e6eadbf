//! Runs small plans as operators of a framework: on its stream, in its memory, with no host wait.

use std::time::Duration;

use commsat_runtime::plan::{ALIGNMENT, Plan};
use commsat_runtime::{Error, Result};

use crate::api::driver::{self, Gpu, Stream};
use crate::api::{blas, ipc, nvrtc};
use crate::launcher::{Launcher, Libraries, Memory};
use crate::program::{Device, DeviceProgram, Launch, PeerAccess, Transfer};

/// The plans that have been loaded onto one GPU.
pub struct Operators {
    loaded: Vec<Operator>,
    libraries: Libraries,
    device: Device,
    gpu: Gpu,
}

/// The ranks of a plan with collectives, all of which have mapped each other's arenas.
pub struct Members {
    /// What the job calls each rank of the plan.
    pub ranks: Vec<usize>,
    /// How many multiprocessors every member can count on.
    pub processors: usize,
    /// After waiting this long for a peer, a kernel names it and fails an assertion.
    pub timeout: Duration,
}

struct Operator {
    launcher: Launcher,
    program: DeviceProgram,
    plan: Plan,
}

impl Operator {
    fn workspace_start(&self) -> usize {
        self.program.bytes.next_multiple_of(ALIGNMENT)
    }

    fn arena_bytes(&self) -> usize {
        let workspaces = self.launcher.gemms.iter().map(|gemm| gemm.workspace_bytes());
        self.workspace_start() + workspaces.max().unwrap_or(0)
    }
}

impl Operators {
    /// Fails if a library is missing. It makes the GPU the current one of this thread.
    pub fn open(ordinal: usize) -> Result<Self> {
        let models = driver::models()?;
        let unknown = || Error::Input(format!("there is no GPU {ordinal}"));
        let &(_, architecture) = models.get(ordinal).ok_or_else(unknown)?;
        nvrtc::locate(Some(architecture))?;
        blas::locate()?;
        let gpu = Gpu::open(ordinal)?;
        let device = Device { architecture, processors: gpu.processors()? };
        Ok(Self { loaded: vec![], libraries: Libraries::default(), device, gpu })
    }

    /// Whether a flag in the memory of the GPU with this UUID can order this one's accesses.
    pub fn can_signal(&self, uuid: &[u8; 16]) -> Result<bool> {
        self.gpu.uuid().map(|own| own == *uuid || ipc::has_native_atomics(&own, uuid))
    }

    /// Loads a plan [with external buffers](Plan::with_external_buffers). Returns its number, and
    /// the bytes of its arena. With `members`, the arena must start as zeros and serve every call.
    pub fn load(&mut self, plan: Plan, members: Option<Members>) -> Result<(usize, usize)> {
        self.gpu.make_current()?;
        let access = members.as_ref().map(|Members { ranks, processors, timeout }| PeerAccess {
            maps: vec![vec![true; ranks.len()]; ranks.len()],
            processors: *processors,
            timeout: *timeout,
        });
        let mut program = DeviceProgram::new(&plan, self.device, &access.unwrap_or_default());
        if !program.groups.is_empty() {
            return Err(Error::Input("commsat has no kernel for this collective".into()));
        }
        program.aborting_ranks = members.map(|members| members.ranks);
        let launcher = Launcher::new(&self.gpu, &mut self.libraries, &program, false)?;
        let operator = Operator { launcher, program, plan };
        let bytes = operator.arena_bytes();
        self.loaded.push(operator);
        Ok((self.loaded.len() - 1, bytes))
    }

    /// Enqueues a plan on `stream`, given each rank's arena and the address of each of its
    /// [tensors](Plan::tensors). All must stay allocated until the stream has passed the plan.
    pub fn launch(
        &self,
        number: usize,
        stream: u64,
        arenas: &[u64],
        tensors: &[u64],
    ) -> Result<()> {
        let (gpu, unfit) = (&self.gpu, |what: &str| Error::Input(format!("{what} does not fit")));
        let operator = self.loaded.get(number).ok_or_else(|| unfit("the operator's number"))?;
        let Operator { launcher, program, plan } = operator;
        gpu.make_current()?;
        let places = plan.tensors().map(|(_, view)| plan.bytes_of(view));
        let fits = |len: usize, &address: &u64| {
            len == 0 || (address.is_multiple_of(ALIGNMENT as u64) && gpu.holds(address, len))
        };
        let has_arena = arenas.get(plan.rank).is_some_and(|own| fits(operator.arena_bytes(), own));
        let places = Vec::from_iter(places.zip(tensors));
        if !has_arena
            || places.len() != plan.tensors().count()
            || !places.iter().all(|(place, address)| fits(place.len(), address))
        {
            return Err(unfit("the memory of an operator"));
        }

        let (memory, stream) = (Borrowed { operator, arenas, tensors }, Stream::foreign(stream));
        let (inputs, outputs) = places.split_at(plan.inputs.len());
        // SAFETY: the launches are this program's, all its memory is on this GPU or in a peer's
        // arena of the same layout, and the caller keeps that allocated.
        unsafe {
            for (place, given) in inputs {
                stream.copy(**given, memory.address(place.start), place.len())?;
            }
            for launch in &program.launches {
                launcher.compute(&self.libraries, launch, stream, &memory)?;
                let Launch::Collective { transfers, .. } = launch else { continue };
                for kernel in transfers.iter().filter_map(Transfer::kernel) {
                    launcher.kernel(kernel, stream, &memory)?;
                }
            }
            for (place, given) in outputs {
                stream.copy(memory.address(place.start), **given, place.len())?;
            }
        }
        Ok(())
    }
}

struct Borrowed<'a> {
    operator: &'a Operator,
    arenas: &'a [u64],
    tensors: &'a [u64],
}

impl Memory for Borrowed<'_> {
    fn arena(&self) -> u64 {
        self.arenas[self.operator.plan.rank]
    }

    fn external(&self) -> &[u64] {
        self.tensors
    }

    fn workspace(&self) -> u64 {
        self.arena() + self.operator.workspace_start() as u64
    }

    /// All ranks have the same shapes, and so lay their arenas out alike.
    fn peer(&self, rank: usize, slot: usize) -> Result<u64> {
        let arena = self.arenas.get(rank).ok_or(Error::Input("a peer has no arena".into()))?;
        Ok(arena + self.operator.program.published[slot] as u64)
    }
}
