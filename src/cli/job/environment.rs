//! Reads from the environment which rank of which job this process is.

use std::env;

use commsat_runtime::{Error, Result};

use super::fingerprint;

/// Where the ranks meet, as `HOST:PORT`.
pub(super) const RENDEZVOUS: &str = "COMMSAT_RENDEZVOUS";

/// The variables that a launcher sets.
pub(super) struct Launcher {
    name: &'static str,
    pub rank: &'static str,
    pub world_size: &'static str,
    local_rank: &'static str,
    /// How many ranks run on this machine.
    local_size: &'static str,
    /// What tells one job from another. If none is set, the command and its folder do.
    pub identity: &'static [&'static str],
    /// The machines of the ranks, in order.
    hosts: Option<&'static str>,
}

/// How commsat speaks to the processes that it starts itself.
pub(super) const OWN: Launcher = Launcher {
    name: "commsat",
    rank: "COMMSAT_CHILD_RANK",
    world_size: "COMMSAT_CHILD_WORLD_SIZE",
    local_rank: "COMMSAT_CHILD_RANK",
    local_size: "COMMSAT_CHILD_WORLD_SIZE",
    identity: &["COMMSAT_CHILD_JOB"],
    hosts: None,
};

/// Innermost first: `srun` may have started `torchrun` or `mpirun`.
const LAUNCHERS: [Launcher; 5] = [
    OWN,
    Launcher {
        name: "torchrun",
        rank: "RANK",
        world_size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        identity: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
        hosts: None,
    },
    Launcher {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        identity: &["PMIX_NAMESPACE"],
        hosts: None,
    },
    Launcher {
        name: "mpiexec",
        rank: "PMI_RANK",
        world_size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        identity: &[],
        hosts: None,
    },
    // A batch script has SLURM_PROCID too, but only `srun` sets the variables of a step.
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        world_size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        hosts: Some("SLURM_STEP_NODELIST"),
    },
];

/// This process's place in a job.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Membership {
    pub rank: usize,
    pub world_size: usize,
    pub local_rank: usize,
    /// Where the hub listens.
    pub host: String,
    pub port: u16,
    /// Keeps ranks of other jobs out of the hub.
    pub key: u64,
    /// Whether the hub is in a parent process, which also reports errors. Else it is in rank 0.
    pub supervised: bool,
}

impl Membership {
    /// `None` if no launcher started several processes.
    pub(super) fn from_environment(world_size: usize) -> Result<Option<Self>> {
        let command =
            fingerprint((env::current_dir().ok(), Vec::from_iter(env::args_os().skip(1))));
        Self::read(world_size, command, |name| env::var(name).ok())
    }

    fn read(
        world_size: usize,
        command: u64,
        get: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let present = |l: &&Launcher| {
            [l.rank, l.world_size, l.local_rank].map(&get).iter().all(Option::is_some)
        };
        let Some(launcher) = LAUNCHERS.iter().find(present) else { return Ok(None) };
        let number = |name: &str, below: usize| {
            let text = get(name).unwrap_or_default();
            let number = text.parse().ok().filter(|&number| number < below);
            number.ok_or_else(|| Error::Input(format!("{name}={text} is not valid in this job")))
        };
        let started = number(launcher.world_size, usize::MAX)?;
        if started == 1 {
            return Ok(None);
        }
        if started != world_size {
            let name = launcher.name;
            return Err(Error::Input(format!(
                "{name} started {started} ranks, but the graph has {world_size}"
            )));
        }
        let mut identity = Vec::from_iter(launcher.identity.iter().filter_map(|name| get(name)));
        if identity.is_empty() && get(RENDEZVOUS).is_none() {
            identity.push(command.to_string());
        }
        let key = job_key(identity);
        let one_machine = get(launcher.local_size) == get(launcher.world_size);
        let (host, port) = match get(RENDEZVOUS) {
            Some(address) => split_address(&address)?,
            None if one_machine => (LOOPBACK.to_owned(), port_for(key)),
            None => (first_host(launcher, &get)?, port_for(key)),
        };
        let (rank, local_rank) =
            (number(launcher.rank, started)?, number(launcher.local_rank, started)?);
        let supervised = launcher.name == OWN.name;
        Ok(Some(Self { rank, world_size, local_rank, host, port, key, supervised }))
    }
}

pub(super) const LOOPBACK: &str = "127.0.0.1";

pub(super) fn job_key(identity: Vec<String>) -> u64 {
    fingerprint(identity)
}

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
    get("MASTER_ADDR")
        .or_else(|| launcher.hosts.and_then(&get).map(|list| first_node(&list)))
        .ok_or_else(|| {
            Error::Input(
                "the ranks are on several machines: set MASTER_ADDR to that of rank 0".into(),
            )
        })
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
        read_for(0, variables)
    }

    fn read_for(command: u64, variables: &str) -> Result<Option<Membership>> {
        Membership::read(4, command, |name| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        })
    }

    fn place(variables: &str) -> (usize, usize, String) {
        let membership = read(variables).unwrap().unwrap();
        (membership.rank, membership.local_rank, membership.host)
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
        assert!(refusal(MPIRUN).contains("set MASTER_ADDR"));
        assert!(refusal(&format!("{SRUN} {MPIRUN}")).contains("set MASTER_ADDR"));
    }

    #[test]
    fn the_command_tells_jobs_apart_where_the_launcher_does_not() {
        let differ = |variables: &str| read_for(1, variables) != read_for(2, variables);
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
