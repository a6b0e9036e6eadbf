//! Starts this same command once for each rank, and sees every one of them end.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use commsat_runtime::{Error, Result};
use itertools::Itertools;

use super::environment::{LOOPBACK, RENDEZVOUS};
use super::frame::Frame;
use super::hub::Hub;
use super::launcher::OWN;
use super::link::GRACE;
use super::listener::Listener;
use super::secret::{SECRET, Secret};
use super::{fingerprint, streams};

/// The Python that runs the command, if one does. The system would name one outside its environment.
pub(crate) static INTERPRETER: OnceLock<PathBuf> = OnceLock::new();

pub(super) fn run(world_size: usize, timeout: Duration) -> Result<()> {
    let cannot_start = |error: io::Error| Error::Failed(format!("cannot start the ranks: {error}"));
    let socket = TcpListener::bind((LOOPBACK, 0)).map_err(cannot_start)?;
    let (job, secret) = (process::id().to_string(), Secret::fresh()?);
    let program = INTERPRETER.get().cloned().map_or_else(env::current_exe, Ok);
    let mut command = Command::new(program.map_err(cannot_start)?);
    command
        .args(env::args_os().skip(1))
        .stdin(Stdio::piped())
        .env(RENDEZVOUS, socket.local_addr().map_err(cannot_start)?.to_string())
        .env(SECRET, secret.text())
        .env(OWN.world_size, world_size.to_string())
        .env(OWN.identity[0], &job);
    let listener = Listener::new(socket, fingerprint(vec![job]), world_size, secret)?;

    let (mut children, contents) = (Children(Vec::new()), streams::take());
    for rank in 0..world_size {
        let mut child = command.env(OWN.rank, rank.to_string()).spawn().map_err(cannot_start)?;
        let (input, contents) = (child.stdin.take().expect("it is piped"), contents.clone());
        children.0.push(child);
        // A rank that does not read its input is noticed as one that never joins.
        thread::spawn(move || hand_over(contents, input).ok());
    }
    Hub::new(listener, world_size, timeout).serve(|| children.check())
}

/// Whether commsat started this process as one of its ranks.
pub(super) fn is_child() -> bool {
    env::var_os(OWN.rank).is_some()
}

fn hand_over(contents: streams::Contents, mut to: impl Write) -> io::Result<()> {
    contents.into_iter().try_for_each(|(path, bytes)| {
        Frame::Share(path.as_os_str().as_bytes().to_vec().into()).write(&mut to)?;
        Frame::Share(bytes).write(&mut to)
    })
}

/// What the parent has read from its streams.
pub(super) fn inherited() -> streams::Contents {
    let messages = iter::from_fn(|| match Frame::read(io::stdin()) {
        Ok(Frame::Share(message)) => Some(message),
        _ => None,
    });
    messages.tuples().map(|(path, bytes)| (OsStr::from_bytes(&path).into(), bytes)).collect()
}

struct Children(Vec<Child>);

impl Children {
    /// Notices a rank that died before it could tell the hub.
    fn check(&mut self) -> Result<()> {
        for (rank, child) in self.0.iter_mut().enumerate() {
            if let Some(status) = child.try_wait().ok().flatten().filter(|status| !status.success())
            {
                return Err(Error::Failed(format!("its process ended ({status})")).on_rank(rank));
            }
        }
        Ok(())
    }
}

impl Drop for Children {
    /// Gives the ranks a moment to remove their unfinished files, and kills those that remain.
    fn drop(&mut self) {
        let deadline = Instant::now() + GRACE;
        for child in &mut self.0 {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}
