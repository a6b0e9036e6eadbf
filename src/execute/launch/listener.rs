//! Accepts connections, and passes on those that prove to be ranks of the job.
//!
//! It never waits for one, so a connection that stays silent costs a descriptor for a few seconds.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use commsat_runtime::{Error, Result};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempPath;

use super::handshake::{Answer, Challenge};
use super::secret::{Proof, Secret, nonce};

/// How long a connection has to answer. A rank that takes longer connects again.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many more connections than there are ranks may be waiting to answer.
const SPARE: usize = 64;

pub(super) struct Listener {
    socket: TcpListener,
    job: u64,
    world_size: usize,
    secret: Secret,
    /// The file that holds the secret, with its name.
    file: Option<(u128, TempPath)>,
    /// Oldest first.
    pending: VecDeque<Pending>,
    /// How many connections have answered wrongly.
    pub refused: usize,
}

struct Pending {
    stream: TcpStream,
    challenge: Challenge,
    since: Instant,
}

impl Listener {
    pub fn new(socket: TcpListener, job: u64, world_size: usize, secret: Secret) -> Result<Self> {
        socket.set_nonblocking(true).map_err(|e| Error::Failed(format!("cannot listen: {e}")))?;
        allow_more_files(2 * world_size + SPARE);
        let pending = VecDeque::new();
        Ok(Self { socket, job, world_size, secret, file: None, pending, refused: 0 })
    }

    /// Leaves the secret in a file for as long as this listens.
    pub fn leave_secret(&mut self, one_machine: bool) -> Result<()> {
        let name = nonce()?;
        self.file = Some((name, self.secret.leave(name, one_machine)?));
        Ok(())
    }

    /// The ranks that have proved themselves since the last call.
    pub fn admit(&mut self) -> Result<Vec<(usize, TcpStream)>> {
        self.accept()?;
        let mut admitted = Vec::new();
        for pending in std::mem::take(&mut self.pending) {
            match pending.answer() {
                Ok(Some(answer)) => admitted.extend(self.reply(pending, &answer)),
                Ok(None) if pending.since.elapsed() < PATIENCE => self.pending.push_back(pending),
                _ => {}
            }
        }
        Ok(admitted)
    }

    fn accept(&mut self) -> Result<()> {
        for _ in 0..SPARE {
            let stream = match self.socket.accept() {
                Ok((stream, _)) => stream,
                // Descriptors come free as long as connections are pending.
                Err(why) if is_out_of_files(&why) && self.pending.is_empty() => {
                    let ranks = self.world_size;
                    return Err(Error::Input(format!(
                        "rank 0 needs an open file for each of the {ranks} ranks: {why}. Raise \
                         `ulimit -n`"
                    )));
                }
                Err(_) => break,
            };
            let file = self.file.as_ref().map_or(0, |(name, _)| *name);
            let challenge = Challenge { job: self.job.into(), file, nonce: nonce()? };
            if stream.set_nonblocking(true).and_then(|()| challenge.write(&stream)).is_ok() {
                self.pending.push_back(Pending { stream, challenge, since: Instant::now() });
            }
            if self.pending.len() > self.world_size + SPARE {
                self.pending.pop_front();
            }
        }
        Ok(())
    }

    fn reply(&mut self, pending: Pending, answer: &Answer) -> Option<(usize, TcpStream)> {
        let Pending { mut stream, challenge, .. } = pending;
        let verdict = challenge.judge(&self.secret, answer);
        self.refused += usize::from(verdict.is_none());
        // Unlike a closed connection, a blank proof tells a rank not to try again.
        stream.write_all(&verdict.map_or(Proof::default(), |(_, proof)| proof)).ok()?;
        stream.set_nonblocking(false).and(stream.set_nodelay(true)).ok()?;
        verdict.map(|(rank, _)| (rank, stream))
    }
}

impl Pending {
    /// `None` until all of it has arrived.
    fn answer(&self) -> io::Result<Option<Answer>> {
        let mut answer = [0; size_of::<Answer>()];
        match self.stream.peek(&mut answer) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) if len < answer.len() => Ok(None),
            Ok(_) => (&self.stream).read_exact(&mut answer).map(|()| Some(answer)),
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(why) => Err(why),
        }
    }
}

fn is_out_of_files(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// The soft limit is often 1024 where the hard limit is far higher.
fn allow_more_files(count: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raise = |limit: u64| limit.saturating_add(count as u64).min(maximum.unwrap_or(u64::MAX));
    setrlimit(Resource::Nofile, Rlimit { current: current.map(raise), maximum }).ok();
}
