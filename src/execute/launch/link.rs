//! A rank's connection to the hub. It also ends the process when the job has failed, since the
//! rank itself may be waiting inside NCCL for a peer that is gone.

use std::io;
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use commsat_runtime::{Error, Message, Peers, Result};

use super::environment::Membership;
use super::frame::Frame;
use super::hub::Hub;
use super::rendezvous;

pub(super) const BEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long a rank has to end by itself after the job has failed.
pub(super) const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Link {
    rank: usize,
    world_size: usize,
    /// The lock keeps frames whole. The thread that reads needs none.
    stream: Arc<Mutex<Arc<TcpStream>>>,
    inbox: Receiver<Result<Message>>,
    /// Whether the hub has ended the job, with an error that already names its rank.
    dismissed: bool,
}

impl Link {
    /// Joins the job, does `work`, and tells the other ranks how it went.
    pub(super) fn with(
        mut membership: Membership,
        timeout: Duration,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut hub = None;
        if membership.rank == 0 && !membership.supervised {
            let (listener, secret) = rendezvous::listen(&membership)?;
            let unstarted = Hub::new(listener, membership.world_size, timeout);
            hub = Some(thread::spawn(move || unstarted.serve(|| Ok(()))));
            membership.secret = Some(secret);
        }
        // A hub in the parent or in this process listens before the first attempt.
        let may_come = || !membership.supervised && hub.as_ref().is_none_or(|h| !h.is_finished());
        let mut link = match rendezvous::join(&membership, timeout, may_come) {
            Ok(stream) => Self::new(stream, &membership),
            Err(error) => {
                let cause = hub.filter(|hub| hub.is_finished()).and_then(|h| h.join().ok()?.err());
                return Err(cause.unwrap_or(error.on_rank(membership.rank)));
            }
        };
        let result =
            work(&mut link).map_err(|e| if link.dismissed { e } else { e.on_rank(link.rank) });
        send(&link.stream, &result.clone().map_or_else(Frame::Fail, |()| Frame::Done)).ok();
        let verdict = hub.and_then(|hub| hub.join().ok()).unwrap_or(Ok(()));
        match result.and(verdict) {
            Err(error) if membership.supervised => process::exit(status(&error)),
            result => result,
        }
    }

    fn new(stream: TcpStream, membership: &Membership) -> Self {
        let Membership { rank, world_size, supervised, .. } = *membership;
        let incoming = Arc::new(stream);
        let stream = Arc::new(Mutex::new(incoming.clone()));
        let (sender, inbox) = mpsc::channel();
        thread::spawn(move || receive(&incoming, &sender, supervised));
        let beating = Arc::downgrade(&stream);
        thread::spawn(move || {
            while beating.upgrade().is_some_and(|stream| send(&stream, &Frame::Beat).is_ok()) {
                thread::sleep(BEAT_INTERVAL);
            }
        });
        Self { rank, world_size, stream, inbox, dismissed: false }
    }
}

impl Peers for Link {
    fn rank(&self) -> usize {
        self.rank
    }

    fn share(&mut self, message: Vec<u8>) -> Result<Vec<Message>> {
        // If this fails, the inbox will say why.
        send(&self.stream, &Frame::Share(message.into())).ok();
        let next = |_| self.inbox.recv().unwrap_or_else(|_| Err(lost_hub()));
        let messages: Result<_> = (0..self.world_size).map(next).collect();
        self.dismissed |= messages.is_err();
        messages
    }

    fn report(&mut self, failure: &Error) {
        if !self.dismissed {
            send(&self.stream, &Frame::Fail(failure.clone().on_rank(self.rank))).ok();
        }
    }
}

fn send(stream: &Mutex<Arc<TcpStream>>, frame: &Frame) -> io::Result<()> {
    frame.write(&**stream.lock().unwrap_or_else(PoisonError::into_inner))
}

fn receive(stream: &TcpStream, inbox: &Sender<Result<Message>>, supervised: bool) {
    let error = loop {
        match Frame::read(stream) {
            Ok(Frame::Share(message)) => drop(inbox.send(Ok(message))),
            Ok(Frame::Fail(error)) => break error,
            _ => break lost_hub(),
        }
    };
    inbox.send(Err(error.clone())).ok();
    thread::sleep(GRACE);
    // The inbox is gone once the rank has finished.
    if inbox.send(Err(error.clone())).is_ok() {
        if !supervised {
            eprintln!("error: {error}");
        }
        // CUDA's exit handlers can wait for a kernel that never ends.
        thread::spawn(|| {
            thread::sleep(GRACE);
            process::abort()
        });
        process::exit(status(&error));
    }
}

fn lost_hub() -> Error {
    Error::Failed("its process ended or stopped responding".into()).on_rank(0)
}

fn status(error: &Error) -> i32 {
    if error.is_bad_input() { 2 } else { 1 }
}
