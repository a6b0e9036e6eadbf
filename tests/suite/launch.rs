//! How the processes of a job find each other, and whom they let in.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use crate::jobs::{Job, RUN, finish};
use crate::run::with_rank_1_stuck;

const SECRET: (&str, &str) = ("COMMSAT_SECRET", "0123456789abcdef0123456789abcdef");
const OTHER_SECRET: (&str, &str) = ("COMMSAT_SECRET", "fedcba9876543210fedcba9876543210");
const CHALLENGE_BYTES: usize = 48;

/// A job whose ranks meet at a known port of loopback, with no launcher but a script.
struct Scripted {
    job: Job,
    address: String,
}

impl Scripted {
    fn new(ranks: usize) -> Self {
        let job = Job::new(&format!(
            "commsat graph 1\nworld {ranks}\ninput x: f32[1] // 1
            output all_reduce(x, op=\"sum\", group=world) // {ranks}"
        ));
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        Self { job, address }
    }

    /// `setup` is what the rank's shell does first.
    fn command(&self, rank: usize, setup: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{setup}\nexec \"$@\""), "sh", env!("CARGO_BIN_EXE_commsat")]);
        command.args(RUN).current_dir(self.job.path("")).stderr(Stdio::piped());
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.job.world_size.to_string());
        command.env("COMMSAT_RENDEZVOUS", &self.address).env("TMPDIR", self.job.path("tmp"));
        command.env("COMMSAT_CACHE", self.job.path("cache")).env_remove(SECRET.0);
        command
    }

    fn start(&self, rank: usize, variables: &[(&str, &str)]) -> Child {
        self.command(rank, "").envs(variables.iter().copied()).spawn().unwrap()
    }

    /// A connection that rank 0 has accepted and challenged.
    fn connect(&self) -> TcpStream {
        let attempt = |_| TcpStream::connect(&self.address).map_err(|_| pause()).ok();
        let mut stream = (0..3000).find_map(attempt).expect("rank 0 listens");
        stream.read_exact(&mut [0; CHALLENGE_BYTES]).unwrap();
        stream
    }

    fn assert_finishes(&self, ranks: impl IntoIterator<Item = Child>) {
        for rank in ranks {
            assert_eq!(finish(rank), (Some(0), String::new()));
        }
        self.job.assert_outputs();
    }
}

fn pause() {
    sleep(Duration::from_millis(20));
}

#[test]
fn ranks_of_one_machine_need_no_secret_and_leave_none_behind() {
    let scripted = Scripted::new(3);
    scripted.assert_finishes([2, 0, 1].map(|rank| scripted.start(rank, &[])));
    assert_eq!(fs::read_dir(scripted.job.path("tmp")).unwrap().count(), 0);
}

#[test]
fn a_rank_that_cannot_read_the_secret_says_how_to_share_it() {
    let scripted = Scripted::new(2);
    let first = scripted.start(0, &[]);
    let elsewhere = ("TMPDIR", "elsewhere");
    let (status, message) = finish(scripted.start(1, &[elsewhere]));
    assert_eq!(status, Some(2));
    assert!(message.contains("Give all ranks the same COMMSAT_SECRET"), "{message}");
    scripted.assert_finishes([first, scripted.start(1, &[elsewhere, ("COMMSAT_CACHE", "tmp")])]);
}

#[test]
fn a_rank_with_another_secret_takes_no_seat() {
    let scripted = Scripted::new(2);
    let first = scripted.start(0, &[SECRET]);
    let message =
        "error: rank 1: rank 0 holds another secret. Give all ranks the same COMMSAT_SECRET\n";
    assert_eq!(finish(scripted.start(1, &[OTHER_SECRET])), (Some(2), message.into()));
    scripted.assert_finishes([first, scripted.start(1, &[SECRET])]);
    assert!(!scripted.job.path("tmp").exists());
}

#[test]
fn silent_and_wrong_connections_neither_delay_nor_end_a_job() {
    let scripted = Scripted::new(2);
    let first = scripted.start(0, &[]);
    let mut wrong = scripted.connect();
    wrong.write_all(&[1; 64]).unwrap();
    let mut reply = Vec::new();
    wrong.read_to_end(&mut reply).unwrap();
    assert_eq!(reply, [0; 32]);

    let mut silent = Vec::from_iter((0..70).map(|_| scripted.connect()));
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0, "the oldest makes room");
    scripted.assert_finishes([first, scripted.start(1, &[])]);
}

#[test]
fn a_rank_trusts_no_hub_that_lacks_the_secret() {
    let (real, fake) = (Scripted::new(2), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut first = real.start(0, &[SECRET]);
    drop(real.connect());
    let mut challenge = [0; CHALLENGE_BYTES];
    TcpStream::connect(&real.address).unwrap().read_exact(&mut challenge).unwrap();
    first.kill().and_then(|()| first.wait()).unwrap();

    let address = fake.local_addr().unwrap().to_string();
    let second = real.start(1, &[SECRET, ("COMMSAT_RENDEZVOUS", &address)]);
    let (mut stream, mut sent) = (fake.accept().unwrap().0, Vec::new());
    stream.write_all(&[&challenge[..], &[7; 32]].concat()).unwrap();
    stream.read_to_end(&mut sent).unwrap();
    assert_eq!((sent.len(), finish(second).0), (64, Some(2)));
    assert!(!sent.windows(SECRET.1.len()).any(|part| part == SECRET.1.as_bytes()));
}

#[test]
fn the_port_closes_once_all_ranks_have_joined() {
    let scripted = Scripted::new(2);
    let (ranks, _pipe) = with_rank_1_stuck(&scripted.job, |rank| scripted.start(rank, &[]));
    assert!(TcpStream::connect(&scripted.address).is_err());
    assert_eq!(fs::read_dir(scripted.job.path("tmp")).unwrap().count(), 0);
    for mut rank in ranks {
        rank.kill().and_then(|()| rank.wait()).unwrap();
    }
}

#[test]
fn a_rank_costs_the_hub_one_descriptor_and_a_soft_limit_is_raised() {
    for limit in ["ulimit -n 30", "ulimit -S -n 10"] {
        let scripted = Scripted::new(16);
        let start = |rank| scripted.command(rank, limit).spawn().unwrap();
        scripted.assert_finishes(Vec::from_iter((0..16).map(start)));
    }
}

#[test]
fn too_few_descriptors_are_named_as_the_cause() {
    let scripted = Scripted::new(12);
    let others = Vec::from_iter((1..12).map(|rank| scripted.start(rank, &[SECRET])));
    let (status, message) =
        finish(scripted.command(0, "ulimit -n 10").envs([SECRET]).spawn().unwrap());
    for mut rank in others {
        rank.kill().and_then(|()| rank.wait()).unwrap();
    }
    assert_eq!(status, Some(2), "{message}");
    assert!(message.contains("each of the 12 ranks") && message.contains("ulimit -n"), "{message}");
}

#[test]
fn under_crays_mpiexec_a_process_is_one_rank() {
    let scripted = Scripted::new(2);
    let start = |rank| scripted.command(rank, "export PALS_RANKID=$RANK; unset RANK WORLD_SIZE");
    let (status, message) = finish(start(0).args(["--timeout", "1"]).spawn().unwrap());
    assert!(status == Some(1) && message.ends_with("rank 1 never joined\n"), "{message}");
    scripted.assert_finishes([0, 1].map(|rank| start(rank).spawn().unwrap()));
}
