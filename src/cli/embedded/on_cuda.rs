//! One rank's part of a plan in the CUDA runtime, on tensors that PyTorch holds.
//!
//! It lives on a thread of its own, so that the caller keeps its current GPU, and can stop waiting
//! even if a library never returns.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use commsat_cuda::{Cuda, Resident, Settings};
use commsat_runtime::plan::{Plan, View};
use commsat_runtime::{self as runtime, Message, Peers, Tensors};

use super::Program;
use crate::diagnostic::{Error, Result};
use crate::format;
use crate::pipeline::Executable;

/// How much longer than a run loading may take, for compiling kernels and starting NCCL.
const LOADING: Duration = Duration::from_secs(600);

/// A tensor's name, dtype and shape.
pub type TensorType = (String, String, Vec<usize>);

/// Returns all ranks' messages once each has given one, or why it cannot.
pub type Share = Box<dyn FnMut(Vec<u8>) -> std::result::Result<Vec<Vec<u8>>, String> + Send>;

/// What one rank does, before it is on a GPU.
pub struct RankPlan {
    plan: Plan,
    stored: Tensors,
    updated: Vec<String>,
}

impl RankPlan {
    /// Refuses a program that the runtime cannot run as one plan.
    pub fn new(Program(graph): &Program, rank: usize, world_size: usize) -> Result<Self> {
        if world_size != graph.world_size() {
            let planned = graph.world_size();
            let why = format!("the plan is for {planned} ranks, but the job has {world_size}");
            return Err(Error::new(why));
        }
        format::refuse_guesses(graph)?;
        let (executable, mut stored) = (Executable::new(graph)?, Tensors::new());
        executable.add_stored(rank, &mut stored)?;
        let updated = graph.updates.iter().map(|u| graph[u.input].name.to_string()).collect();
        Ok(Self { plan: executable.plan(rank)?.with_loans(), stored, updated })
    }

    /// The inputs and the outputs.
    pub fn tensors(&self) -> [Vec<TensorType>; 2] {
        let describe = |(name, view): &(String, View)| {
            (name.clone(), view.dtype.to_string(), view.shape.clone())
        };
        [&self.plan.inputs, &self.plan.outputs].map(|all| all.iter().map(describe).collect())
    }

    /// The inputs whose new value is the output of the same name.
    pub fn updated(&self) -> &[String] {
        &self.updated
    }

    /// The bytes of an input that came with the program.
    pub fn stored(&self, name: &str) -> Option<&[u8]> {
        self.stored.get(name).map(|tensor| tensor.bytes())
    }

    /// Loads the plan onto the GPU numbered `device`. All ranks must call this.
    pub fn load(&self, device: usize, timeout: Duration, share: Share) -> Result<OnCuda> {
        let ((requests, asked), (answer, answers)) = (channel(), channel());
        let (plan, peers) = (self.plan.clone(), Callback { rank: self.plan.rank, share });
        let settings = Settings { replay: false, peer_memory: true, tune: false, timeout };
        let work = move || {
            if let Err(error) = serve(&plan, (device, settings), peers, &asked, &answer) {
                answer.send(Err(error)).ok();
            }
        };
        let thread = thread::Builder::new().spawn(work);
        let thread = thread.map_err(|why| Error::new(format!("cannot start a thread: {why}")))?;
        let worker = Some(Worker { requests, answers, thread });
        // The runtime gives up after twice the time-out, and then confers for one more.
        let mut loaded = OnCuda { worker, patience: 4 * timeout, stream: 0 };
        loaded.stream = loaded.answer(loaded.patience + LOADING)?;
        Ok(loaded)
    }
}

/// A loaded plan.
pub struct OnCuda {
    /// `None` after an error.
    worker: Option<Worker>,
    patience: Duration,
    stream: usize,
}

struct Worker {
    requests: Sender<Vec<u64>>,
    answers: Receiver<Answer>,
    thread: JoinHandle<()>,
}

/// The stream on which the next run starts.
type Answer = runtime::Result<usize>;

impl OnCuda {
    /// The `CUstream` that must wait for whatever computes the inputs.
    pub fn stream(&self) -> Result<usize> {
        self.worker.as_ref().map(|_| self.stream).ok_or_else(spent)
    }

    /// Runs the plan to its end, given the address of each input and then of each output. After an
    /// error, the GPU may still use them.
    pub fn run(&mut self, addresses: Vec<u64>) -> Result<()> {
        if let Some(worker) = &self.worker {
            worker.requests.send(addresses).ok();
        }
        self.answer(self.patience).map(drop)
    }

    fn answer(&mut self, patience: Duration) -> Result<usize> {
        let worker = self.worker.take().ok_or_else(spent)?;
        let answer = worker.answers.recv_timeout(patience);
        let stream = answer.map_err(|_| Error::new("the CUDA runtime does not answer"))??;
        self.worker = Some(worker);
        Ok(stream)
    }
}

impl Drop for OnCuda {
    /// Waits for the unloading, which must not race with the end of the process.
    fn drop(&mut self) {
        if let Some(Worker { requests, thread, .. }) = self.worker.take() {
            drop(requests);
            thread.join().ok();
        }
    }
}

fn spent() -> Error {
    Error::new("the plan has failed before, and must be loaded again")
}

fn serve(
    plan: &Plan,
    (device, settings): (usize, Settings),
    mut peers: Callback,
    requests: &Receiver<Vec<u64>>,
    answers: &Sender<Answer>,
) -> runtime::Result<()> {
    let cuda = Cuda::open(device, settings, &mut peers)?;
    let mut resident = Resident::new(cuda, plan, &mut peers)?;
    while answers.send(Ok(resident.stream())).is_ok()
        && let Ok(addresses) = requests.recv()
    {
        resident.run(&addresses, &mut peers)?;
    }
    Ok(())
}

struct Callback {
    rank: usize,
    share: Share,
}

impl Peers for Callback {
    fn rank(&self) -> usize {
        self.rank
    }

    fn share(&mut self, message: Vec<u8>) -> runtime::Result<Vec<Message>> {
        let all = (self.share)(message).map_err(runtime::Error::Failed)?;
        Ok(all.into_iter().map(Arc::new).collect())
    }
}
