//! Where rank 0 listens, and how the ranks reach it there.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use commsat_runtime::{Error, Result};

use super::environment::{Membership, RENDEZVOUS};
use super::handshake::Challenge;
use super::link::GRACE;
use super::listener::Listener;
use super::secret::{Proof, Secret, nonce};

const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Opens rank 0's port, and returns it with the job's secret.
pub(super) fn listen(membership: &Membership) -> Result<(Listener, Secret)> {
    let Membership { world_size, ref host, port, key, one_machine, .. } = *membership;
    let socket = bind(host, port).map_err(|error| {
        Error::Input(format!(
            "cannot listen on port {port}: {error}. Choose another in {RENDEZVOUS}=HOST:PORT"
        ))
    })?;
    let secret = membership.secret.clone().map_or_else(Secret::fresh, Ok)?;
    let mut listener = Listener::new(socket, key, world_size, secret.clone())?;
    if membership.secret.is_none() {
        listener.leave_secret(one_machine)?;
    }
    Ok((listener, secret))
}

/// A machine's own name often resolves to loopback there, so only a literal address narrows the
/// interfaces.
fn bind(host: &str, port: u16) -> io::Result<TcpListener> {
    let all = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let interfaces = match host.parse::<IpAddr>() {
        Ok(address) if address.is_loopback() => vec![address],
        address => address.into_iter().chain(all).collect(),
    };
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for interface in interfaces {
        // If the port is taken on one interface, give up: the ranks could reach its owner instead.
        result = result.or_else(|why: io::Error| match why.kind() {
            io::ErrorKind::AddrInUse => Err(why),
            _ => TcpListener::bind((interface, port)),
        });
    }
    result
}

/// Connects to the hub, and tries again for as long as `may_come` says that it is worth it.
pub(super) fn join(
    membership: &Membership,
    timeout: Duration,
    may_come: impl Fn() -> bool,
) -> Result<TcpStream> {
    let deadline = Instant::now() + timeout;
    loop {
        match attempt(membership, timeout) {
            Ok(stream) => return Ok(stream),
            Err(Rebuff::Refused(error)) => return Err(error),
            Err(Rebuff::Unreachable(why)) if Instant::now() > deadline || !may_come() => {
                let Membership { host, port, .. } = membership;
                return Err(Error::Failed(format!("cannot reach rank 0 at {host}:{port}: {why}")));
            }
            Err(Rebuff::Unreachable(_)) => thread::sleep(RETRY_INTERVAL),
        }
    }
}

/// Why an attempt to join has failed.
#[derive(Debug, thiserror::Error)]
enum Rebuff {
    #[error(transparent)]
    Unreachable(#[from] io::Error),
    #[error(transparent)]
    Refused(#[from] Error),
}

fn attempt(membership: &Membership, timeout: Duration) -> std::result::Result<TcpStream, Rebuff> {
    let Membership { rank, ref host, port, key, .. } = *membership;
    let mut stream = dial(host, port)?;
    stream.set_nodelay(true)?;
    // A live hub ends each round within the time-out, one way or the other.
    stream.set_read_timeout(Some(timeout + GRACE))?;
    stream.set_write_timeout(Some(timeout + GRACE))?;

    let challenge = Challenge::read(&stream)?;
    if challenge.job != key.into() {
        return Err(Rebuff::Refused(Error::Input(format!(
            "another job listens at {host}:{port}. Choose another port in {RENDEZVOUS}=HOST:PORT"
        ))));
    }
    let secret = membership.secret.clone().map_or_else(|| Secret::fetch(challenge.file), Ok)?;
    let (answer, mut proof) = (challenge.answer(&secret, rank, nonce()?), Proof::default());
    stream.write_all(&answer)?;
    stream.read_exact(&mut proof)?;
    challenge.confirm(&secret, &answer, &proof)?;
    Ok(stream)
}

fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut result = Err(io::ErrorKind::NotFound.into());
    for address in (host, port).to_socket_addrs()? {
        result = result.or_else(|_: io::Error| TcpStream::connect_timeout(&address, GRACE));
    }
    result
}
