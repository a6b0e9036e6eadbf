//! One rank's part of a plan in the CUDA runtime, on tensors that PyTorch holds.
//!
//! It lives on a thread of its own, so that the caller keeps its current GPU, and can stop waiting
//! even if a library never returns.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use commsat_cuda::{Cuda, Resident, Settings};
use commsat_runtime::plan::{Plan, View};
use commsat_runtime::{self as runtime, Message, Peers, Tensors};

use super::Program;
use crate::diagnostic::{Error, Result};
use crate::execute::Executable;
use crate::format;

/// How much longer than a run loading may take, for compiling kernels and starting NCCL.
const LOADING: Duration = Duration::from_secs(600);
/// How long the caller waits for the unloading, which NCCL can hold up until other ranks unload too.
const UNLOADING: Duration = Duration::from_secs(10);

/// A tensor's name, dtype and shape.
pub type TensorType = (String, String, Vec<usize>);

/// Returns all ranks' messages once each has given one, or why it cannot.
pub type Share = Box<dyn FnMut(Vec<u8>) -> std::result::Result<Vec<Vec<u8>>, String> + Send>;

/// What one rank does, before it is on a GPU.
pub struct RankPlan {
    pub(super) plan: Plan,
    stored: Tensors,
    updated: Vec<String>,
    /// The inputs and outputs whose pairs of real numbers PyTorch holds as complex tensors.
    complex: Vec<String>,
}

impl RankPlan {
    /// Refuses a program that the runtime cannot run as one plan.
    pub fn new(Program { graph, .. }: &Program, rank: usize, world_size: usize) -> Result<Self> {
        if world_size != graph.world_size() {
            let planned = graph.world_size();
            let why = format!("the plan is for {planned} ranks, but the job has {world_size}");
            return Err(Error::new(why));
        }
        format::refuse_guesses(graph)?;
        let (executable, mut stored) = (Executable::new(graph)?, Tensors::new());
        executable.add_stored(rank, &mut stored)?;
        let updated = graph.updates.iter().map(|u| graph[u.input].name.to_string()).collect();
        let inputs = graph.inputs().map(|(id, input)| (input.name.to_string(), id));
        let outputs = (0..).map(|index| format!("out{index}")).zip(graph.outputs.iter().copied());
        let held = graph.complex_values();
        let complex =
            inputs.chain(outputs).filter(|(_, id)| held.contains(id)).map(|x| x.0).collect();
        Ok(Self { plan: executable.plan(rank)?.with_external_buffers(), stored, updated, complex })
    }

    /// The inputs and the outputs.
    pub fn tensors(&self) -> [Vec<TensorType>; 2] {
        let describe = |(name, view): &(String, View)| match view.shape.split_last() {
            Some((_, shape)) if self.complex.contains(name) => {
                (name.clone(), format!("c{}", 16 * view.dtype.size()), shape.to_vec())
            }
            _ => (name.clone(), view.dtype.to_string(), view.shape.clone()),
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

    /// Starts to load the plan onto the GPU numbered `device`. All ranks must call this, and then
    /// [`OnCuda::ready`].
    pub fn load(&self, device: usize, timeout: Duration, share: Share) -> Result<OnCuda> {
        let ((requests, asked), (answer, answers)) = (channel(), channel());
        let (plan, peers) = (self.plan.clone(), Callback { rank: self.plan.rank, share });
        let settings = Settings {
            replay: false,
            peer_kernels: true,
            tune: false,
            timeout,
            owns_process: false,
        };
        let work = move || serve(&plan, (device, settings), peers, &asked, &answer);
        let started = thread::Builder::new().spawn(work);
        started.map_err(|why| Error::new(format!("cannot start a thread: {why}")))?;
        // The runtime gives up after twice the time-out, and then confers for one more.
        Ok(OnCuda { requests: Some(requests), answers, patience: 4 * timeout })
    }
}

/// A plan on a GPU. Its thread unloads it after an error, or once this is gone.
pub struct OnCuda {
    /// `None` after an error.
    requests: Option<Sender<Vec<u64>>>,
    answers: Receiver<Answer>,
    patience: Duration,
}

/// Notes for the user.
type Answer = runtime::Result<Vec<String>>;

impl OnCuda {
    /// Waits until the plan is loaded, and says where it will run in a slower way than it asked for.
    pub fn ready(&mut self) -> Result<Vec<String>> {
        self.answer(self.patience + LOADING)
    }

    /// Runs the plan to its end, given the address of each input and then of each output. The GPU
    /// must have finished all earlier work. After an error, it may still use the addresses.
    pub fn run(&mut self, addresses: Vec<u64>) -> Result<()> {
        if let Some(requests) = &self.requests {
            requests.send(addresses).ok();
        }
        self.answer(self.patience).map(drop)
    }

    /// Waits a while for the unloading, which should not race with the end of the process.
    pub fn unload(&mut self) {
        self.requests = None;
        let deadline = Instant::now() + UNLOADING;
        while self.answers.recv_timeout(deadline - Instant::now()).is_ok() {}
    }

    fn answer(&mut self, patience: Duration) -> Result<Vec<String>> {
        let requests = self.requests.take().ok_or_else(|| Error::new("the plan is not loaded"))?;
        let answer = self.answers.recv_timeout(patience);
        let notes = answer.map_err(|_| Error::new("the CUDA runtime does not answer"))??;
        self.requests = Some(requests);
        Ok(notes)
    }
}

/// Sends an error before it drops anything, since closing a communicator can wait for other ranks.
fn serve(
    plan: &Plan,
    (device, settings): (usize, Settings),
    mut peers: Callback,
    requests: &Receiver<Vec<u64>>,
    answers: &Sender<Answer>,
) -> Option<()> {
    let report = |error| answers.send(Err(error));
    let mut cuda = Cuda::open(device, settings, &mut peers).map_err(report).ok()?;
    let mut resident = Resident::new(&mut cuda, plan, &mut peers).map_err(report).ok()?;
    answers.send(Ok(cuda.notes().map(String::from).collect())).ok()?;
    requests.iter().try_for_each(|addresses| {
        resident.run(&addresses, &mut peers).map_err(report).ok()?;
        answers.send(Ok(vec![])).ok()
    })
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
