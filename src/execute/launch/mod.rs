//! Starts the ranks of a job, or joins one that a launcher started. Must not know what they do.
//!
//! Ranks in separate processes each keep a `link` to a `hub`, which passes their messages and ends
//! them all when one fails or falls silent. Only holders of the job's `secret` get in.

mod children;
mod environment;
mod frame;
mod handshake;
mod hub;
mod launcher;
mod link;
mod listener;
mod rendezvous;
mod secret;
pub(crate) mod streams;

use std::time::Duration;

use commsat_cuda::{Cuda, Settings};
use commsat_runtime::{Backend, Cpu, Error, Peers, Result, on_threads};

pub(crate) use self::children::INTERPRETER;
use self::environment::Membership;
use self::link::Link;

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Options {
    pub backend: Device,
    /// In seconds.
    pub timeout: u32,
    pub no_peer_memory: bool,
    pub tune: bool,
    pub streams: bool,
}

impl Options {
    /// Must precede the reading of a job's files, so that all its processes read the same.
    pub(crate) fn share_streams(&self) {
        if children::is_child() {
            streams::keep(children::inherited());
        } else if self.backend == Device::Cuda {
            streams::keep(streams::Contents::new());
        }
    }
}

keywords! {
    #[derive(Hash)]
    pub(crate) enum Device {
        /// A thread for each rank
        Cpu = "cpu",
        /// A process for each rank, with NCCL between them
        Cuda = "cuda",
    }
}

/// One rank, as its work sees it.
pub(crate) struct Rank<'a> {
    pub backend: &'a mut dyn Backend,
    pub peers: &'a mut dyn Peers,
    /// What the rank runs on, in words.
    pub hardware: String,
}

pub(crate) struct Job {
    pub options: Options,
    pub world_size: usize,
    /// A hash of everything that the ranks must agree on. They compare it before they start.
    pub fingerprint: u64,
    /// Whether CUDA ranks run through a captured graph. NCCL needs all or none to.
    pub replay: bool,
}

impl Job {
    /// Does `work` on every rank that this process is responsible for.
    pub(crate) fn run(&self, work: impl Fn(Rank) -> Result<()> + Sync) -> Result<()> {
        let timeout = Duration::from_secs(self.options.timeout.into());
        match (Membership::from_environment(self.world_size)?, self.options.backend) {
            (Some(membership), _) => {
                let local_rank = membership.local_rank;
                Link::with(membership, timeout, |link| {
                    self.compare_fingerprints(link)?;
                    self.run_rank(local_rank, link, &work)
                })
            }
            (None, Device::Cuda) if self.options.streams => {
                Cuda::expect_several_ranks();
                self.run_here(work)
            }
            (None, Device::Cuda) if self.world_size > 1 => {
                Cuda::require_driver()?;
                children::run(self.world_size, timeout)
            }
            (None, _) => self.run_here(work),
        }
    }

    /// Does `work` on all ranks as threads of this process, whatever launched it.
    pub(crate) fn run_here(&self, work: impl Fn(Rank) -> Result<()> + Sync) -> Result<()> {
        on_threads(self.world_size, |peers| self.run_rank(Some(0), peers, &work)).map(drop)
    }

    fn compare_fingerprints(&self, peers: &mut dyn Peers) -> Result<()> {
        let options = Options { timeout: 0, ..self.options };
        let own = fingerprint((self.fingerprint, options, self.replay, env!("CARGO_PKG_VERSION")));
        let all = peers.share(own.to_le_bytes().into())?;
        let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        let why = "its graph, options or version differ from those of rank 0";
        Err(Error::Input(why.into()).on_rank(rank))
    }

    fn run_rank(
        &self,
        local_rank: Option<usize>,
        peers: &mut dyn Peers,
        work: impl Fn(Rank) -> Result<()>,
    ) -> Result<()> {
        if self.options.backend == Device::Cpu {
            return work(Rank { backend: &mut Cpu::default(), peers, hardware: "CPU".into() });
        }
        let Options { timeout, no_peer_memory, tune, streams, .. } = self.options;
        // A kernel gives up before the job does, since only it can name the rank that it waits for.
        let timeout = Duration::from_secs(timeout.into()) / 2;
        let (replay, peer_kernels) = (self.replay, !no_peer_memory);
        let settings = Settings { replay, peer_kernels, tune, timeout, owns_process: true };
        let on_machine = Cuda::position_on_machine(peers)?;
        let local_rank = local_rank.unwrap_or(on_machine);
        let mut cuda = Cuda::open(local_rank, settings, peers)?;
        let mut hardware = cuda.name().to_owned();
        if cuda.is_shared() {
            hardware += ", shared by several ranks";
            if peers.rank() == 0 && !streams {
                eprintln!(
                    "note: there are fewer GPUs than the {} ranks, so they take turns. Results \
                     are right, but times mean nothing.",
                    self.world_size
                );
            }
        }
        let result = work(Rank { backend: &mut cuda, peers, hardware });
        cuda.notes().for_each(|note| eprintln!("note: {note}"));
        // Closing a communicator can wait for the other ranks of this machine to close theirs.
        result.inspect_err(|failure| peers.report(failure))
    }
}

/// A hash that every process of one build computes alike.
pub(crate) fn fingerprint(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A failure to write a result, as the error of the rank that met it.
pub(crate) fn unwritable(error: crate::Error) -> Error {
    Error::Input(error.0.into_iter().map(|diagnostic| diagnostic.message).collect())
}
