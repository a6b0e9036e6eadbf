//! Reads from the environment which rank of which job this process is.

use std::env;
use std::net::IpAddr;

use commsat_runtime::{Error, Result};

use super::fingerprint;
use super::launcher::{self, Launcher, OWN};
use super::secret::{SECRET, Secret};

/// Where the ranks meet, as `HOST:PORT`.
pub(super) const RENDEZVOUS: &str = "COMMSAT_RENDEZVOUS";

/// This process's place in a job.
#[cfg_attr(test, derive(Debug, PartialEq, Eq))]
pub(super) struct Membership {
    pub rank: usize,
    pub world_size: usize,
    /// `None` if the launcher does not give it.
    pub local_rank: Option<usize>,
    /// Whether all ranks are known to be on this machine.
    pub one_machine: bool,
    /// Where the hub listens.
    pub host: String,
    pub port: u16,
    /// Tells this job from the user's others.
    pub key: u64,
    /// `None` if rank 0 is to make one.
    pub secret: Option<Secret>,
    /// Whether the hub is in a parent process, which also reports errors. Else it is in rank 0.
    pub supervised: bool,
}

impl Membership {
    /// `None` if no launcher started several processes.
    pub(super) fn from_environment(world_size: usize) -> Result<Option<Self>> {
        let command =
            fingerprint((env::current_dir().ok(), Vec::from_iter(env::args_os().skip(1))));
        let get = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        Self::read(world_size, command, launcher::is_typed(), get)
    }

    fn read(
        world_size: usize,
        command: u64,
        is_typed: bool,
        get: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let Some(launcher) = Launcher::find(&get, is_typed) else { return Ok(None) };
        let number = |name: &str, below: usize| {
            let text = get(name).unwrap_or_default();
            let number = text.parse().ok().filter(|&number| number < below);
            number.ok_or_else(|| Error::Input(format!("{name}={text} is not valid in this job")))
        };
        let optional = |name, below| get(name).map(|_| number(name, below)).transpose();
        let started = optional(launcher.world_size, usize::MAX)?.unwrap_or(world_size);
        if started == 1 {
            return Ok(None);
        }
        if started != world_size {
            let name = launcher.name;
            let why = format!("{name} started {started} ranks, but the graph has {world_size}");
            return Err(Error::Input(why));
        }
        let mut identity = Vec::from_iter(launcher.identity.iter().filter_map(|name| get(name)));
        if identity.is_empty() && get(RENDEZVOUS).is_none() {
            identity.push(command.to_string());
        }
        let key = fingerprint(identity);
        let one_machine = get(launcher.local_size) == Some(started.to_string());
        let (host, port) = match get(RENDEZVOUS) {
            Some(address) => split_address(&address)?,
            None if one_machine => (LOOPBACK.to_owned(), port_for(key)),
            None => (first_host(launcher, &get)?, port_for(key)),
        };
        // `localhost` resolves to an IPv4 and an IPv6 address, but rank 0 listens on only one.
        let host = if host == "localhost" { LOOPBACK.to_owned() } else { host };
        Ok(Some(Self {
            rank: number(launcher.rank, started)?,
            world_size,
            local_rank: optional(launcher.local_rank, started)?,
            one_machine: one_machine || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
            host,
            port,
            key,
            secret: get(SECRET).map(Secret::given).transpose()?,
            supervised: launcher.name == OWN.name,
        }))
    }
}

pub(super) const LOOPBACK: &str = "127.0.0.1";

/// MASTER_PORT belongs to torchrun's own store, and its neighbours often to other jobs'. This
/// range lies below both those and the ports that Linux hands out.
fn port_for(key: u64) -> u16 {
    20000 + (key % 9000) as u16
}

fn split_address(address: &str) -> Result<(String, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let parts = parts.map(|(host, port)| (host.trim_matches(['[', ']']).to_owned(), port));
    parts.ok_or_else(|| Error::Input(format!("{RENDEZVOUS}={address} is not HOST:PORT")))
}

/// The machine of rank 0. The list of an outer `srun` is no guide: it may hold only the machines
/// on which `mpirun` needed a daemon.
fn first_host(launcher: &Launcher, get: impl Fn(&str) -> Option<String>) -> Result<String> {
    let listed = || launcher.hosts.and_then(&get).map(|list| first_node(&list));
    let why = "the ranks may be on several machines: set MASTER_ADDR to that of rank 0";
    get("MASTER_ADDR").or_else(listed).ok_or_else(|| Error::Input(why.into()))
}

/// The first name of a Slurm host list, such as `gpu[03-05,9],login`.
fn first_node(mut list: &str) -> String {
    let mut name = String::new();
    while let Some((before, rest)) =
        list.split_once('[').filter(|(before, _)| !before.contains(','))
    {
        let (ranges, after) = rest.split_once(']').unwrap_or((rest, ""));
        name.extend(before.chars().chain(ranges.chars().take_while(char::is_ascii_digit)));
        list = after;
    }
    name + list.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Membership>> {
        read_for(0, false, variables)
    }

    fn read_for(command: u64, is_typed: bool, variables: &str) -> Result<Option<Membership>> {
        Membership::read(4, command, is_typed, |name| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        })
    }

    fn place(variables: &str) -> (usize, usize, String) {
        let membership = read(variables).unwrap().unwrap();
        (membership.rank, membership.local_rank.unwrap(), membership.host)
    }

    const SRUN: &str = "SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=4 \
        SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=gpu[07-08]";
    const MPIRUN: &str =
        "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2";

    #[test]
    fn each_launcher_names_the_rank_and_the_meeting_place() {
        let torchrun = "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head";
        assert_eq!(place(SRUN), (3, 1, "gpu07".into()));
        assert_eq!(place(&format!("{SRUN} {torchrun}")), (2, 0, "head".into()));
        assert_eq!(
            place(&format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=4")),
            (2, 2, LOOPBACK.into())
        );
        assert_eq!(place(&format!("{MPIRUN} COMMSAT_RENDEZVOUS=[::1]:7")), (2, 2, "::1".into()));
    }

    #[test]
    fn a_batch_script_or_a_single_task_is_a_plain_start() {
        assert_eq!(read("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4"), Ok(None));
        assert_eq!(read("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=1"), Ok(None));
    }

    #[test]
    fn a_command_typed_into_the_shell_of_srun_is_a_plain_start() {
        let shell = format!("{SRUN} SLURM_PTY_PORT=7 PMI_RANK=3 PMI_SIZE=4 PALS_RANKID=3");
        assert_eq!(read_for(0, true, &shell), Ok(None));
        // The tasks of an `srun` from that shell inherit its variables.
        assert_eq!(place(&shell), (3, 1, "gpu07".into()));
        let mpirun = format!("{shell} {MPIRUN} MASTER_ADDR=head");
        assert_eq!(read_for(0, true, &mpirun).unwrap().unwrap().rank, 2);
    }

    #[test]
    fn a_rank_needs_no_more_than_its_number() {
        let place = |variables: &str| {
            let membership = read(&format!("{variables} MASTER_ADDR=head")).unwrap().unwrap();
            (membership.rank, membership.local_rank, membership.one_machine)
        };
        assert_eq!(place("RANK=2 WORLD_SIZE=4"), (2, None, false));
        assert_eq!(place("PMI_RANK=2 PMI_SIZE=4"), (2, None, false));
        assert_eq!(place("PMI_RANK=2 PMI_SIZE=4 PMI_LOCAL_RANK=0"), (2, Some(0), false));
        assert_eq!(
            place("PALS_RANKID=3 PALS_LOCAL_RANKID=3 PALS_LOCAL_SIZE=4"),
            (3, Some(3), true)
        );
        let one_task = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=1";
        assert_eq!(place(&format!("{one_task} RANK=2 WORLD_SIZE=4")), (2, None, false));
        // A batch script has set these two for itself.
        assert_eq!(place(&format!("{SRUN} RANK=0 WORLD_SIZE=4")), (3, Some(1), false));
    }

    #[test]
    fn an_environment_that_cannot_work_is_refused() {
        let refusal = |variables: &str| read(variables).unwrap_err().to_string();
        assert_eq!(
            refusal("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0"),
            "torchrun started 2 ranks, but the graph has 4"
        );
        assert_eq!(
            refusal("RANK=4 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4"),
            "RANK=4 is not valid in this job"
        );
        assert!(refusal(&format!("{SRUN} COMMSAT_SECRET=7")).contains("at least 32 characters"));
        assert!(refusal(MPIRUN).contains("set MASTER_ADDR"));
        assert!(refusal(&format!("{SRUN} {MPIRUN}")).contains("set MASTER_ADDR"));
    }

    #[test]
    fn the_command_tells_jobs_apart_where_the_launcher_does_not() {
        let differ =
            |variables: &str| read_for(1, false, variables) != read_for(2, false, variables);
        let mpiexec = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4";
        assert!(differ(mpiexec));
        assert!(!differ(&format!("{mpiexec} COMMSAT_RENDEZVOUS=localhost:7")));
        assert!(!differ(&format!("{SRUN} SLURM_JOB_ID=7 SLURM_STEP_ID=0")));
    }

    #[test]
    fn host_lists_give_their_first_name() {
        let lists = ["a1", "a1,b[2-3]", "a[09,12-14],b", "rack[2-3]n[01-18].site"];
        assert_eq!(lists.map(first_node), ["a1", "a1", "a09", "rack2n01.site"]);
    }
}
