//! Starts this same command once for each rank, and sees every one of them end.

use std::net::TcpListener;
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use commsat_runtime::{Error, Result};

use super::environment::{LOOPBACK, OWN, RENDEZVOUS, job_key};
use super::hub::Hub;
use super::link::GRACE;
use crate::cli::embedded;

pub(super) fn run(world_size: usize, timeout: Duration) -> Result<()> {
    let cannot_start = |error: io::Error| Error::Failed(format!("cannot start the ranks: {error}"));
    let listener = TcpListener::bind((LOOPBACK, 0)).map_err(cannot_start)?;
    let job = process::id().to_string();
    let mut command = Command::new(embedded::program().map_err(cannot_start)?);
    command
        .args(env::args_os().skip(1))
        .stdin(Stdio::null())
        .env(RENDEZVOUS, listener.local_addr().map_err(cannot_start)?.to_string())
        .env(OWN.world_size, world_size.to_string())
        .env(OWN.identity[0], &job);

    let mut children = Children(Vec::new());
    for rank in 0..world_size {
        children.0.push(command.env(OWN.rank, rank.to_string()).spawn().map_err(cannot_start)?);
    }
    Hub::new(listener, job_key(vec![job]), world_size, timeout).serve(|| children.check())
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
