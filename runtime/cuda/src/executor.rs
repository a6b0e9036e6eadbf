//! Loads a program onto a GPU and launches it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use commsat_runtime::plan::Plan;
use commsat_runtime::{Backend, Error, Kept, Outcome, Peers, Result, Tensors};
use cudarc::driver::{CudaEvent, CudaFunction};

use crate::api::blas::{Blas, Prepared};
use crate::api::driver::{self, Allocation, Gpu, Replay};
use crate::api::nccl::Communicator;
use crate::placement::Communicators;
use crate::program::{Argument, Launch, Program, THREADS};
use crate::{cache, placement};

/// Several times the L2 cache of any GPU so far.
const FLUSH_BYTES: usize = 256 << 20;
const WARM_UP_REPLAYS: usize = 5;

/// Runs a rank on one GPU. A process holds one rank.
pub struct Cuda {
    communicators: Communicators,
    kept: Kept<Allocation>,
    gpu: Rc<Gpu>,
    name: String,
    architecture: u32,
    shared: bool,
    /// Whether [`Backend::run`] captures a CUDA graph and replays it, as [`Backend::time`] always
    /// does. Otherwise it launches each step directly, which is sooner done for a single run.
    pub replay: bool,
}

impl Cuda {
    /// Checks, without touching a GPU, that a driver is installed.
    pub fn require_driver() -> Result<()> {
        driver::version().map(drop)
    }

    /// Takes the GPU of the `local_rank`-th rank on this machine, going round if there are too few.
    pub fn open(local_rank: usize, peers: &mut dyn Peers) -> Result<Self> {
        let mut models = driver::models()?;
        let ordinal = local_rank % models.len();
        let (name, architecture) = models.swap_remove(ordinal);
        let gpu = Rc::new(Gpu::open(ordinal)?);
        let shared = placement::allow_sharing(&gpu, peers)?;
        let (communicators, kept) = Default::default();
        Ok(Self { communicators, kept, gpu, name, architecture, shared, replay: false })
    }

    /// The model of the GPU.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether some ranks of the job take turns on one GPU.
    pub fn is_shared(&self) -> bool {
        self.shared
    }
}

impl Backend for Cuda {
    fn run(&mut self, plan: &Plan, inputs: &Tensors, peers: &mut dyn Peers) -> Result<Outcome> {
        let mut loaded = Loaded::new(self, plan, inputs, peers)?;
        let collectives = if self.replay { loaded.capture()? } else { loaded.enqueue()? };
        loaded.replay()?;
        loaded.repeat()?;
        loaded.finish(peers)?;
        let (gpu, arena) = (&*loaded.gpu, &loaded.arena);
        self.kept.save(plan, |place| {
            let copy = gpu.allocate(place.len())?;
            gpu.copy(arena, place, &copy, 0).map(|()| copy)
        })?;
        Outcome::new(plan, collectives, |place| gpu.download(arena, place))
    }

    /// Each run is one replay of a CUDA graph, after the L2 cache has been flushed.
    fn time(
        &mut self,
        plan: &Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
        runs: usize,
    ) -> Result<Vec<Duration>> {
        let mut loaded = Loaded::new(self, plan, inputs, peers)?;
        let gpu = &self.gpu;
        let mut flush = gpu.allocate(FLUSH_BYTES)?;
        loaded.enqueue()?;
        loaded.finish(peers)?;
        loaded.capture()?;
        let timed = |_| {
            gpu.clear(&mut flush)?;
            let start = gpu.mark()?;
            loaded.replay()?;
            Ok((start, gpu.mark()?))
        };
        let marks: Vec<_> = (0..WARM_UP_REPLAYS + runs).map(timed).collect::<Result<_>>()?;
        loaded.finish(peers)?;
        marks[WARM_UP_REPLAYS..].iter().map(|(start, end)| driver::elapsed(start, end)).collect()
    }
}

type Counts = BTreeMap<&'static str, usize>;

/// A program with all that it needs. Fields drop in order: NCCL waits for the graphs that use it.
struct Loaded<'a> {
    graph: Option<Replay>,
    communicators: Vec<Rc<Communicator>>,
    gemms: Vec<Prepared>,
    blas: Option<Blas>,
    kernels: Vec<CudaFunction>,
    arena: Allocation,
    program: Program,
    plan: &'a Plan,
    gpu: Rc<Gpu>,
}

impl<'a> Loaded<'a> {
    fn new(
        cuda: &mut Cuda,
        plan: &'a Plan,
        inputs: &Tensors,
        peers: &mut dyn Peers,
    ) -> Result<Self> {
        let (gpu, tensors) = (cuda.gpu.clone(), plan.admit(inputs, peers)?);
        let program = Program::new(plan);
        gpu.make_current()?;
        let mut arena = gpu.allocate(program.bytes)?;
        for (place, tensor) in tensors {
            gpu.upload(tensor.bytes(), &mut arena, place.start)?;
        }
        cuda.kept
            .restore(plan, |kept, place| gpu.copy(kept, 0..place.len(), &arena, place.start))?;
        let cubin = cache::cubin(&program.source(), cuda.architecture)?;
        let kernels = gpu.load(cubin, program.kernel_names())?;
        let blas = (!program.gemms.is_empty()).then(|| Blas::new(&gpu)).transpose()?;
        let gemms =
            blas.iter().flat_map(|blas| program.gemms.iter().map(|gemm| blas.prepare(gemm)));
        let gemms = gemms.collect::<Result<_>>()?;
        let communicators = cuda.communicators.connect(&program.groups, peers)?;
        Ok(Self { graph: None, communicators, gemms, blas, kernels, arena, program, plan, gpu })
    }

    /// Returns the collectives that were launched, counted by kind.
    fn enqueue(&self) -> Result<Counts> {
        let (mut collectives, mut in_flight) = (Counts::new(), Vec::new());
        for launch in &self.program.launches {
            // SAFETY: the program was made from a valid plan, so each launch stays within
            // `program.bytes` of the arena, which is freed in stream order.
            unsafe { self.launch(launch, &mut in_flight) }?;
            if let Launch::Collective { name, .. } = launch {
                *collectives.entry(name).or_default() += 1;
            }
        }
        Ok(collectives)
    }

    /// `in_flight` holds, for each collective so far, the mark of its end until that is awaited.
    ///
    /// # Safety
    /// `launch` must be one of this program's.
    unsafe fn launch(&self, launch: &Launch, in_flight: &mut Vec<Option<CudaEvent>>) -> Result<()> {
        let (gpu, base) = (&self.gpu, self.arena.address);
        match launch {
            Launch::Kernel { kernel, blocks, arguments } => {
                let blocks = i32::try_from(*blocks)
                    .map_err(|_| Error::Failed("a kernel is too large for one launch".into()))?;
                let arguments = Vec::from_iter(arguments.iter().map(|argument| match *argument {
                    Argument::Address(offset) => base.wrapping_add(offset as u64),
                    Argument::Value(value) => value as u64,
                }));
                // SAFETY: the kernel's parameters were generated together with these arguments.
                unsafe {
                    gpu.launch(&self.kernels[*kernel], blocks as u32, THREADS as u32, &arguments)
                }
            }
            Launch::Gemm(gemm) => {
                let blas = self.blas.as_ref().expect("a program with products has cuBLASLt");
                // SAFETY: by the caller's promise.
                unsafe { blas.launch(gpu, &self.gemms[*gemm], base) }
            }
            Launch::Collective { call, overlaps, .. } => {
                let done = call.as_ref().map(|(group, call)| {
                    // SAFETY: by the caller's promise; the members checked that their calls agree.
                    gpu.communicate(|stream| unsafe {
                        self.communicators[*group].launch(stream, call, base)
                    })
                });
                let mut done = done.transpose()?;
                let now = done.take_if(|_| !overlaps);
                in_flight.push(done);
                now.map_or(Ok(()), |done| gpu.wait(&done))
            }
            Launch::Wait(nth) => in_flight[*nth].take().map_or(Ok(()), |done| gpu.wait(&done)),
        }
    }

    fn capture(&mut self) -> Result<Counts> {
        let mut collectives = Counts::new();
        let graph = self.gpu.capture(|| self.enqueue().map(|counts| collectives = counts))?;
        self.graph = Some(graph);
        Ok(collectives)
    }

    /// Launches the captured graph, if there is one.
    fn replay(&self) -> Result<()> {
        // SAFETY: the graph uses only the other fields of `self`.
        self.graph.iter().try_for_each(|graph| unsafe { graph.launch() })
    }

    /// Does the plan's repeats. An update may be another one's input, so each goes by a copy.
    fn repeat(&self) -> Result<()> {
        let (gpu, arena) = (&self.gpu, &self.arena);
        let updates = self.plan.updates().filter(|_| self.plan.repeats > 0);
        let updates = updates.map(|(from, to)| Ok((gpu.allocate(from.len())?, from, to)));
        let updates: Vec<_> = updates.collect::<Result<_>>()?;
        for _ in 0..self.plan.repeats {
            for (copy, from, _) in &updates {
                gpu.copy(arena, from.clone(), copy, 0)?;
            }
            for (copy, _, to) in &updates {
                gpu.copy(copy, 0..to.len(), arena, to.start)?;
            }
            if self.graph.is_some() { self.replay() } else { self.enqueue().map(drop) }?;
        }
        Ok(())
    }

    /// Waits for the GPU, and then for the other ranks, which may still need this one's data.
    fn finish(&self, peers: &mut dyn Peers) -> Result<()> {
        self.gpu.synchronize()?;
        let fault = self.gpu.download(&self.arena, self.program.fault.clone())?;
        let field = |i: usize| i64::from_le_bytes(fault.as_chunks().0[i]);
        if let Some(step) = (field(0) as usize).checked_sub(1) {
            let step = &self.plan.steps[step].name;
            return Err(Error::index_out_of_range(step, field(1), field(2) as usize));
        }
        peers.share(vec![]).map(drop)
    }
}
