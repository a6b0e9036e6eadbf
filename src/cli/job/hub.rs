//! The meeting point of a job's processes: passes messages round by round, and keeps watch.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use commsat_runtime::{Error, Message, Result};
use itertools::Itertools;

use super::frame::{Frame, Greeting};
use super::link::BEAT_INTERVAL;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

enum Event {
    Joined(TcpStream),
    Sent(Frame),
    Lost,
}

#[derive(Default)]
struct Seat {
    stream: Option<TcpStream>,
    heard: Option<Instant>,
    message: Option<Message>,
    done: bool,
}

pub(super) struct Hub {
    listener: TcpListener,
    key: u64,
    timeout: Duration,
    seats: Vec<Seat>,
    progressed: Instant,
}

impl Hub {
    pub(super) fn new(
        listener: TcpListener,
        key: u64,
        world_size: usize,
        timeout: Duration,
    ) -> Self {
        let seats = (0..world_size).map(|_| Seat::default()).collect();
        Self { listener, key, timeout, seats, progressed: Instant::now() }
    }

    /// Returns when all ranks are done, or after telling them all of the first failure.
    /// `watch` is called when nothing is happening, and may end the job too.
    pub(super) fn serve(mut self, watch: impl FnMut() -> Result<()>) -> Result<()> {
        self.relay(watch).inspect_err(|error| {
            for stream in self.seats.iter().filter_map(|seat| seat.stream.as_ref()) {
                stream.set_write_timeout(Some(BEAT_INTERVAL)).ok();
                Frame::Fail(error.clone()).write(stream).ok();
            }
        })
    }

    fn relay(&mut self, mut watch: impl FnMut() -> Result<()>) -> Result<()> {
        let (sender, events) = mpsc::channel();
        self.listener
            .set_nonblocking(true)
            .map_err(|e| Error::Failed(format!("cannot listen: {e}")))?;
        while !self.seats.iter().all(|seat| seat.done) {
            while let Ok((stream, _)) = self.listener.accept() {
                let (sender, key) = (sender.clone(), self.key);
                thread::spawn(move || listen(stream, key, &sender));
            }
            match events.recv_timeout(POLL_INTERVAL) {
                Ok((rank, event)) => self.handle(rank, event)?,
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

    fn handle(&mut self, rank: usize, event: Event) -> Result<()> {
        let failure = |what: &str| Err(Error::Failed(what.into()).on_rank(rank));
        let Some(seat) = self.seats.get_mut(rank) else { return failure("is not of this job") };
        seat.heard = Some(Instant::now());
        match event {
            Event::Joined(_) if seat.stream.is_some() => return failure("joined the job twice"),
            Event::Joined(stream) => {
                stream.set_write_timeout(Some(self.timeout)).ok();
                seat.stream = Some(stream);
            }
            Event::Sent(Frame::Share(message)) => seat.message = Some(message),
            Event::Sent(Frame::Done) => seat.done = true,
            Event::Sent(Frame::Fail(error)) => return Err(error),
            Event::Lost if !seat.done => return failure("its process ended unexpectedly"),
            Event::Sent(Frame::Beat) | Event::Lost => {}
        }
        Ok(())
    }

    fn finish_round(&mut self) -> Result<()> {
        let messages = self.seats.iter_mut().filter_map(|seat| seat.message.take());
        let frames = messages.map(Frame::Share).collect_vec();
        for (rank, stream) in self.seats.iter().filter_map(|seat| seat.stream.as_ref()).enumerate()
        {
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
        Error::Failed(format!("no progress for {seconds} s (see --timeout): {cause}"))
    }
}

/// Turns one connection into events, unless it is not from a rank of this job.
fn listen(mut stream: TcpStream, key: u64, events: &Sender<(usize, Event)>) -> Option<()> {
    let mut greeting = Greeting::default();
    stream.set_nonblocking(false).and(stream.set_nodelay(true)).ok()?;
    stream.read_exact(greeting.as_flattened_mut()).ok()?;
    let [their_key, rank] = greeting.map(u64::from_le_bytes);
    let report = |event| events.send((rank as usize, event)).ok();
    (their_key == key).then_some(())?;
    report(Event::Joined(stream.try_clone().ok()?))?;
    while let Ok(frame) = Frame::read(&stream) {
        report(Event::Sent(frame))?;
    }
    report(Event::Lost)
}
