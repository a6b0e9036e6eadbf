//! The rendezvous server. It relays the ranks' messages round by round, and notices a rank that dies.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use commsat_runtime::{Error, Message, Result};
use itertools::Itertools;

use super::frame::Frame;
use super::link::BEAT_INTERVAL;
use super::listener::Listener;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A rank's number with a frame that it sent, or with `None` once its connection has closed.
type Event = (usize, Option<Frame>);

#[derive(Default)]
struct Seat {
    stream: Option<Arc<TcpStream>>,
    heard: Option<Instant>,
    message: Option<Message>,
    done: bool,
}

pub(super) struct Hub {
    /// `None` once all ranks have joined.
    listener: Option<Listener>,
    timeout: Duration,
    seats: Vec<Seat>,
    progressed: Instant,
}

impl Hub {
    pub(super) fn new(listener: Listener, world_size: usize, timeout: Duration) -> Self {
        let seats = (0..world_size).map(|_| Seat::default()).collect();
        Self { listener: Some(listener), timeout, seats, progressed: Instant::now() }
    }

    /// Returns when all ranks are done, or after telling them all of the first failure.
    /// `watch` is called when nothing is happening, and may end the job too.
    pub(super) fn serve(mut self, watch: impl FnMut() -> Result<()>) -> Result<()> {
        self.relay(watch).inspect_err(|error| {
            for stream in self.seats.iter().filter_map(|seat| seat.stream.as_deref()) {
                stream.set_write_timeout(Some(BEAT_INTERVAL)).ok();
                Frame::Fail(error.clone()).write(stream).ok();
            }
        })
    }

    fn relay(&mut self, mut watch: impl FnMut() -> Result<()>) -> Result<()> {
        let (sender, events) = mpsc::channel();
        while !self.seats.iter().all(|seat| seat.done) {
            self.admit(&sender)?;
            match events.recv_timeout(POLL_INTERVAL) {
                Ok((rank, frame)) => self.handle(rank, frame)?,
                Err(_) => watch()?,
            }
            if self.seats.iter().all(|seat| seat.message.is_some()) {
                self.finish_round()?;
            }
            if self.progressed.elapsed() > self.timeout {
                return Err(self.timed_out());
            }
        }
        Ok(())
    }

    /// Seats the ranks that have arrived, and stops listening after the last.
    fn admit(&mut self, events: &Sender<Event>) -> Result<()> {
        let Some(listener) = &mut self.listener else { return Ok(()) };
        for (rank, stream) in listener.admit()? {
            let failure = |what: &str| Error::Failed(what.into()).on_rank(rank);
            let seat = self.seats.get_mut(rank).ok_or_else(|| failure("is not of this job"))?;
            if seat.stream.is_some() {
                return Err(failure("joined the job twice"));
            }
            stream.set_write_timeout(Some(self.timeout)).ok();
            let (stream, events) = (seat.stream.insert(Arc::new(stream)).clone(), events.clone());
            seat.heard = Some(Instant::now());
            thread::Builder::new()
                .spawn(move || forward(rank, &stream, &events))
                .map_err(|why| failure(&format!("rank 0 has no thread for it: {why}")))?;
        }
        self.listener.take_if(|_| self.seats.iter().all(|seat| seat.stream.is_some()));
        Ok(())
    }

    fn handle(&mut self, rank: usize, frame: Option<Frame>) -> Result<()> {
        let failure = |what: &str| Err(Error::Failed(what.into()).on_rank(rank));
        let seat = &mut self.seats[rank];
        seat.heard = Some(Instant::now());
        match frame {
            Some(Frame::Share(message)) => seat.message = Some(message),
            Some(Frame::Done) => seat.done = true,
            Some(Frame::Fail(error)) => return Err(error),
            None if !seat.done => return failure("its process ended unexpectedly"),
            Some(Frame::Beat) | None => {}
        }
        Ok(())
    }

    fn finish_round(&mut self) -> Result<()> {
        let messages = self.seats.iter_mut().filter_map(|seat| seat.message.take());
        let frames = messages.map(Frame::Share).collect_vec();
        let streams = self.seats.iter().filter_map(|seat| seat.stream.as_deref());
        for (rank, stream) in streams.enumerate() {
            let sent = frames.iter().try_for_each(|frame| frame.write(stream));
            sent.map_err(|e| Error::Failed(format!("cannot be reached: {e}")).on_rank(rank))?;
        }
        self.progressed = Instant::now();
        Ok(())
    }

    /// Blames the likeliest cause: a rank that has stopped makes all others late as well.
    fn timed_out(&self) -> Error {
        let silence = (4 * BEAT_INTERVAL).min(self.timeout / 2);
        let stopped =
            |seat: &Seat| !seat.done && seat.heard.is_some_and(|at| at.elapsed() > silence);
        let suspects = |fault: &str, is: &dyn Fn(&Seat) -> bool| {
            let ranks =
                self.seats.iter().positions(is).map(|rank| format!("rank {rank}")).join(", ");
            (!ranks.is_empty()).then(|| format!("{ranks} {fault}"))
        };
        let cause = suspects("never joined", &|seat| seat.stream.is_none())
            .or_else(|| suspects("stopped responding", &stopped))
            .or_else(|| suspects("did not finish", &|seat| seat.message.is_none()));
        let (seconds, cause) = (self.timeout.as_secs(), cause.unwrap_or_default());
        let refusals = match self.listener.as_ref().map_or(0, |listener| listener.refused) {
            0 => String::new(),
            count => format!(". Connections refused for a wrong secret: {count}"),
        };
        Error::Failed(format!("no progress for {seconds} s (see --timeout): {cause}{refusals}"))
    }
}

/// Turns a rank's connection into events.
fn forward(rank: usize, stream: &TcpStream, events: &Sender<Event>) -> Option<()> {
    while let Ok(frame) = Frame::read(stream) {
        events.send((rank, Some(frame))).ok()?;
    }
    events.send((rank, None)).ok()
}
