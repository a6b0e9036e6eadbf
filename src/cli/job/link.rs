//! A rank's connection to the hub. It also ends the process when the job has failed, since the
//! rank itself may be waiting inside NCCL for a peer that is gone.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{process, thread};

use commsat_runtime::{Error, Message, Peers, Result};

use super::environment::{LOOPBACK, Membership, RENDEZVOUS};
use super::frame::{Frame, Greeting};
use super::hub::Hub;

pub(super) const BEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long a rank has to end by itself after the job has failed.
pub(super) const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Link {
    rank: usize,
    world_size: usize,
    stream: Arc<Mutex<TcpStream>>,
    inbox: Receiver<Result<Message>>,
    /// Whether the hub has ended the job, with an error that already names its rank.
    dismissed: bool,
}

impl Link {
    /// Joins the job, does `work`, and tells the other ranks how it went.
    pub(super) fn with(
        membership: &Membership,
        timeout: Duration,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let hosts = membership.rank == 0 && !membership.supervised;
        let hub = hosts.then(|| host(membership, timeout)).transpose()?;
        let mut link = Self::connect(membership, timeout)?;
        let result =
            work(&mut link).map_err(|e| if link.dismissed { e } else { e.on_rank(link.rank) });
        send(&link.stream, &result.clone().map_or_else(Frame::Fail, |()| Frame::Done)).ok();
        let verdict = hub.and_then(|hub| hub.join().ok()).unwrap_or(Ok(()));
        match result.and(verdict) {
            Err(error) if membership.supervised => process::exit(status(&error)),
            result => result,
        }
    }

    fn connect(membership: &Membership, timeout: Duration) -> Result<Self> {
        let Membership { rank, world_size, ref host, port, key, supervised, .. } = *membership;
        let deadline = Instant::now() + timeout;
        let open = || -> io::Result<_> {
            let mut stream = loop {
                match dial(host, port) {
                    Err(_) if !supervised && Instant::now() < deadline => {
                        thread::sleep(BEAT_INTERVAL / 5)
                    }
                    result => break result?,
                }
            };
            let greeting: Greeting = [key, rank as u64].map(u64::to_le_bytes);
            stream.write_all(greeting.as_flattened())?;
            stream.set_nodelay(true)?;
            // A live hub ends each round within the time-out, one way or the other.
            stream.set_read_timeout(Some(timeout + GRACE))?;
            stream.set_write_timeout(Some(timeout + GRACE))?;
            Ok((stream.try_clone()?, Arc::new(Mutex::new(stream))))
        };
        let (incoming, stream) = open().map_err(|error| {
            Error::Failed(format!("cannot reach rank 0 at {host}:{port}: {error}")).on_rank(rank)
        })?;
        let (sender, inbox) = mpsc::channel();
        thread::spawn(move || receive(&incoming, &sender, supervised));
        let beating = Arc::downgrade(&stream);
        thread::spawn(move || {
            while beating.upgrade().is_some_and(|stream| send(&stream, &Frame::Beat).is_ok()) {
                thread::sleep(BEAT_INTERVAL);
            }
        });
        Ok(Self { rank, world_size, stream, inbox, dismissed: false })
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
}

fn host(membership: &Membership, timeout: Duration) -> Result<thread::JoinHandle<Result<()>>> {
    let Membership { world_size, ref host, port, key, .. } = *membership;
    // A machine's own name often resolves to loopback there, so only a literal address means it.
    let interfaces: Vec<IpAddr> = match host.parse::<IpAddr>() {
        Ok(address) if address.is_loopback() => vec![address],
        _ if host == "localhost" => LOOPBACK.parse().into_iter().collect(),
        _ => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let addresses = Vec::from_iter(interfaces.into_iter().map(|ip| SocketAddr::new(ip, port)));
    let listener = TcpListener::bind(&addresses[..]).map_err(|error| {
        Error::Input(format!(
            "cannot listen on port {port}: {error}. Choose another in {RENDEZVOUS}=HOST:PORT"
        ))
    })?;
    Ok(thread::spawn(move || Hub::new(listener, key, world_size, timeout).serve(|| Ok(()))))
}

fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut result = Err(io::ErrorKind::NotFound.into());
    for address in (host, port).to_socket_addrs()? {
        result = result.or_else(|_: io::Error| TcpStream::connect_timeout(&address, GRACE));
    }
    result
}

fn send(stream: &Mutex<TcpStream>, frame: &Frame) -> io::Result<()> {
    frame.write(&*stream.lock().unwrap_or_else(PoisonError::into_inner))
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
