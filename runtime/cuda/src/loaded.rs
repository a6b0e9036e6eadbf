//! Loads a program onto a GPU and launches it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use commsat_runtime::plan::Plan;
use commsat_runtime::{Error, Peers, Result, Tensor};
use cudarc::driver::CudaEvent;
use itertools::Itertools;

use crate::api::blas::WORKSPACE_BYTES;
use crate::api::driver::{Allocation, Gpu, Replay, Stream};
use crate::api::nccl::{Call, Communicator};
use crate::launcher::{Launcher, Libraries, Memory};
use crate::program::{Device, DeviceProgram, Launch, Transfer, UnsizedCall, fault};
use crate::symmetric_memory::SymmetricMemory;
use crate::{Cuda, tune};

/// How many runs the host may be ahead, so that it never blocks in the driver on a full queue
/// while another rank of its process needs the driver.
const RUNS_AHEAD: usize = 16;

/// A program with all that it needs. Fields drop in order: NCCL waits for the graphs that use it.
pub(crate) struct Loaded<'a> {
    graph: Option<Replay>,
    communicators: Vec<Rc<Communicator>>,
    launcher: Launcher,
    libraries: Libraries,
    /// For cuBLASLt.
    workspace: Allocation,
    symmetric: Option<SymmetricMemory>,
    pub arena: Rc<Allocation>,
    /// Where the tensors are that the plan uses but does not own.
    pub external: Vec<u64>,
    program: DeviceProgram,
    plan: &'a Plan,
    /// How long a kernel waits for another rank.
    timeout: Duration,
    pub gpu: Rc<Gpu>,
}

impl<'a> Loaded<'a> {
    /// The plan must have met those of the other ranks.
    pub(crate) fn new(
        cuda: &mut Cuda,
        plan: &'a Plan,
        tensors: &[(Range<usize>, &Tensor)],
        peers: &mut dyn Peers,
    ) -> Result<Self> {
        let gpu = cuda.gpu.clone();
        gpu.make_current()?;
        let peer_access = cuda.peer_access(plan, peers)?;
        let device = Device { architecture: cuda.architecture, processors: gpu.processors()? };
        let program = DeviceProgram::new(plan, device, &peer_access.clone().unwrap_or_default());
        if cuda.settings.peer_kernels {
            cuda.notes.extend(peer_access.iter().flat_map(|near| near.fallbacks(plan)));
        }
        let mut arena = match peer_access {
            Some(_) => gpu.allocate_mappable(program.bytes)?,
            None => gpu.allocate(program.bytes)?,
        };
        for (place, tensor) in tensors {
            gpu.upload(tensor.bytes(), &mut arena, place.start)?;
        }
        cuda.kept
            .restore(plan, |kept, place| gpu.copy(kept, 0..place.len(), &arena, place.start))?;
        let mut libraries = Libraries::default();
        let launcher = Launcher::new(&gpu, &mut libraries, &program, cuda.settings.tune)?;
        let workspace = gpu.allocate(if program.gemms.is_empty() { 0 } else { WORKSPACE_BYTES })?;
        let communicators = cuda.communicators.connect(&program.groups, &cuda.placement, peers)?;

        let symmetric = peer_access.map(|_| {
            gpu.synchronize()?;
            let wanted = Vec::from_iter(program.peer_addresses().map(|(rank, _)| rank).unique());
            let (published, wanted) = (&program.published, |rank| wanted.contains(&rank));
            let memory =
                SymmetricMemory::exchange(&arena, published, wanted, &cuda.placement, peers)?;
            program
                .peer_addresses()
                .try_for_each(|(rank, slot)| memory.address(rank, slot).map(drop))?;
            Ok(memory)
        });
        let (graph, symmetric) = (None, symmetric.transpose()?);
        let mut loaded = Self {
            graph,
            communicators,
            launcher,
            libraries,
            workspace,
            symmetric,
            arena: Rc::new(arena),
            external: vec![],
            program,
            plan,
            timeout: cuda.settings.timeout,
            gpu,
        };
        if cuda.placement.ranks_in_process() > 1 {
            loaded.load_products(peers)?;
        }
        if cuda.settings.tune {
            loaded.tune(cuda.name(), peers)?;
        }
        Ok(loaded)
    }

    /// cuBLASLt loads a kernel at its first launch, which may wait for all work in the process,
    /// and so for another rank's barrier.
    fn load_products(&self, peers: &mut dyn Peers) -> Result<()> {
        // SAFETY: these are the program's own products.
        let launch = |gemm| unsafe { self.launch(&Launch::Gemm(gemm), &mut vec![]) };
        (0..self.launcher.gemms.len()).try_for_each(launch)?;
        self.finish(peers)
    }

    /// Runs once beforehand, since a product of zeros is no guide.
    fn tune(&mut self, model: &str, peers: &mut dyn Peers) -> Result<()> {
        self.start()?;
        self.finish(peers)?;
        let mut gemms = std::mem::take(&mut self.launcher.gemms);
        let memory = (self.libraries.blas.as_ref(), &*self);
        // SAFETY: the products are the program's, and no product writes an input.
        unsafe { tune::tune((&self.gpu, model), memory, &mut gemms, peers) }?;
        self.launcher.gemms = gemms;
        Ok(())
    }

    /// For when the ranks will not unload together: memory must not be freed while a peer maps it.
    pub(crate) fn outlive_mappings(&self) {
        if self.program.peer_addresses().next().is_some() {
            std::mem::forget(self.arena.clone());
        }
    }

    /// Those that one run launches, counted by kind.
    pub(crate) fn collectives(&self) -> BTreeMap<&'static str, usize> {
        let names = self.program.launches.iter().filter_map(|launch| match launch {
            Launch::Collective { name, .. } => Some(*name),
            _ => None,
        });
        names.counts().into_iter().collect()
    }

    pub(crate) fn host_syncs(&self) -> usize {
        self.program.host_syncs()
    }

    /// A graph cannot wait for the host, and NCCL needs all ranks to replay or none.
    pub(crate) fn capture(&mut self, peers: &mut dyn Peers) -> Result<()> {
        let waits = peers.share(vec![(self.host_syncs() > 0).into()])?;
        if waits.iter().all(|theirs| **theirs == [0]) {
            self.graph = Some(self.gpu.capture(|| self.start())?);
        }
        Ok(())
    }

    /// Waits for the compute stream. A kernel that waits in vain names the rank, so it gets the
    /// time to give up first.
    pub(crate) fn await_gpu(&self) -> Result<()> {
        if self.gpu.finishes_within(2 * self.timeout)? {
            return Ok(());
        }
        let seconds = 2 * self.timeout.as_secs();
        Err(Error::Failed(format!("the plan did not end within {seconds} s")))
    }

    /// Closes the communicators that nothing else uses, all at once, since closing one can wait
    /// for a kernel of another. No graph must have been captured.
    pub(crate) fn disconnect(&mut self) {
        let gpu = &*self.gpu;
        thread::scope(|scope| {
            for communicator in self.communicators.drain(..).filter_map(Rc::into_inner) {
                scope.spawn(move || {
                    gpu.make_current().ok();
                    drop(communicator);
                });
            }
        });
    }

    /// Launches the captured graph, or else each step.
    pub(crate) fn start(&self) -> Result<()> {
        if let Some(graph) = &self.graph {
            // SAFETY: the graph uses only the other fields of `self`.
            return unsafe { graph.launch() };
        }
        let mut in_flight = Vec::new();
        // SAFETY: the launches are this program's.
        let launch = |launch| unsafe { self.launch(launch, &mut in_flight) };
        self.program.launches.iter().try_for_each(launch)
    }

    /// An update may be another one's input, so each goes by way of a copy.
    pub(crate) fn run_with_repeats(&self, peers: &mut dyn Peers) -> Result<()> {
        let (gpu, arena) = (&self.gpu, &self.arena);
        let updates = self.plan.updates().filter(|_| self.plan.repeats > 0);
        let updates = updates.map(|(from, to)| Ok((gpu.allocate(from.len())?, from, to)));
        let updates: Vec<_> = updates.collect::<Result<_>>()?;
        peers.share(vec![])?;
        self.start()?;
        for repeat in 1..=self.plan.repeats {
            if repeat % RUNS_AHEAD == 0 {
                self.finish(peers)?;
            }
            for (copy, from, _) in &updates {
                gpu.copy(arena, from.clone(), copy, 0)?;
            }
            for (copy, _, to) in &updates {
                gpu.copy(copy, 0..to.len(), arena, to.start)?;
            }
            self.start()?;
        }
        self.finish(peers)
    }

    /// Waits for the GPU, and then for the other ranks, which may still need this one's data.
    pub(crate) fn finish(&self, peers: &mut dyn Peers) -> Result<()> {
        self.gpu.synchronize()?;
        let download = || self.gpu.download(&self.arena, self.program.fault.clone());
        let record = self.program.may_fault().then(download).transpose()?;
        let fault = record.and_then(|record| fault::read(&record, self.plan));
        // A rank with a fault stays as well, or its memory could vanish under its peers' kernels.
        let faults = peers.share(vec![fault.is_some().into()]);
        if faults.as_ref().is_ok_and(|all| all.iter().all(|theirs| **theirs == [0])) {
            return Ok(());
        }
        self.outlive_mappings();
        fault.map_or(faults.map(drop), Err)?;
        // This ends with the error of the rank that has left.
        peers.share(vec![]).map(drop)
    }

    pub(crate) fn unload(mut self, peers: &mut dyn Peers) -> Result<()> {
        self.symmetric.take().map_or(Ok(()), |memory| memory.close(peers))
    }

    /// `in_flight` holds, for each collective so far, the mark of its end until that is awaited.
    ///
    /// # Safety
    /// `launch` must be one of this program's. That was made from a valid plan, so each launch stays
    /// within its external buffers, within the arena, which is freed in stream order, or within those of peers
    /// that have checked that their calls agree.
    unsafe fn launch(&self, launch: &Launch, in_flight: &mut Vec<Option<CudaEvent>>) -> Result<()> {
        let (gpu, at) = (&self.gpu, |address| self.address(address));
        match launch {
            // SAFETY: by the caller's promise.
            Launch::Kernel(_) | Launch::Gemm(_) | Launch::Symmetric(_) => unsafe {
                self.launcher.compute(&self.libraries, launch, gpu.compute(), self)
            },
            Launch::Collective { transfers, overlaps, .. } => {
                // SAFETY: by the caller's promise.
                let send = |stream: Stream, transfer: &Transfer| unsafe {
                    match transfer {
                        Transfer::Nccl(group, call) => {
                            self.communicators[*group].launch(stream.raw(), call, at)
                        }
                        Transfer::Unsized(group, call) => match self.size(call)? {
                            Some(call) => {
                                self.communicators[*group].launch(stream.raw(), &call, at)
                            }
                            None => Ok(()),
                        },
                        Transfer::Kernel(kernel) => self.launcher.kernel(kernel, stream, self),
                    }
                };
                let send_all = |stream| transfers.iter().try_for_each(|one| send(stream, one));
                let mut done =
                    (!transfers.is_empty()).then(|| gpu.communicate(send_all)).transpose()?;
                let now = done.take_if(|_| !overlaps);
                in_flight.push(done);
                now.map_or(Ok(()), |done| gpu.wait(&done))
            }
            Launch::Wait(nth) => in_flight[*nth].take().map_or(Ok(()), |done| gpu.wait(&done)),
        }
    }

    /// Reads the tables, once the communication stream has brought them.
    fn size(&self, call: &UnsizedCall) -> Result<Option<Call>> {
        self.gpu.wait(&self.gpu.communicate(|_| Ok(()))?)?;
        self.await_gpu()?;
        Ok(call.sized(&self.gpu.download(&self.arena, call.tables.clone())?))
    }
}

impl Memory for Loaded<'_> {
    fn arena(&self) -> u64 {
        self.arena.address
    }

    fn external(&self) -> &[u64] {
        &self.external
    }

    fn workspace(&self) -> u64 {
        self.workspace.address
    }

    fn peer(&self, rank: usize, slot: usize) -> Result<u64> {
        self.symmetric.as_ref().expect("a program with peers has mapped them").address(rank, slot)
    }
}
