//! The launchers, and which of them started this process.

use std::fs;

/// The variables that a launcher sets.
pub(super) struct Launcher {
    pub name: &'static str,
    pub rank: &'static str,
    pub world_size: &'static str,
    pub local_rank: &'static str,
    /// How many ranks run on this machine.
    pub local_size: &'static str,
    /// What tells one job from another. If none is set, the command and its folder do.
    pub identity: &'static [&'static str],
    /// The machines of the ranks, in order.
    pub hosts: Option<&'static str>,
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

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    rank: "RANK",
    world_size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    identity: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    hosts: None,
};

/// Scripts and Kubernetes operators set torchrun's variables, but not always the local ones.
const SCRIPT: Launcher = Launcher { name: "the launcher that set WORLD_SIZE", ..TORCHRUN };

const OPEN_MPI: Launcher = Launcher {
    name: "mpirun",
    rank: "OMPI_COMM_WORLD_RANK",
    world_size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    identity: &["PMIX_NAMESPACE"],
    hosts: None,
};

const MPICH: Launcher = Launcher {
    name: "mpiexec",
    rank: "PMI_RANK",
    world_size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    identity: &[],
    hosts: None,
};

/// Cray's `mpiexec` gives the number of ranks only when it serves Cray's own PMI.
const PALS: Launcher = Launcher {
    rank: "PALS_RANKID",
    local_rank: "PALS_LOCAL_RANKID",
    local_size: "PALS_LOCAL_SIZE",
    identity: &["PALS_APID"],
    ..MPICH
};

/// Any other launcher that speaks PMI.
const PMI: Launcher = Launcher {
    local_rank: "PMI_LOCAL_RANK",
    local_size: "PMI_LOCAL_SIZE",
    identity: &["PMI_JOBID"],
    ..MPICH
};

/// A batch script has SLURM_PROCID too, but only `srun` sets the variables of a step.
const SRUN: Launcher = Launcher {
    name: "srun",
    rank: "SLURM_PROCID",
    world_size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
    identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    hosts: Some("SLURM_STEP_NODELIST"),
};

impl Launcher {
    /// The innermost one, since `srun` may have started `torchrun` or `mpirun`.
    pub(super) fn find(
        get: impl Fn(&str) -> Option<String>,
        is_typed: bool,
    ) -> Option<&'static Self> {
        let has = |names: &[&str]| names.iter().all(|name| get(name).is_some());
        let is_whole = |l: &Self| has(&[l.rank, l.world_size, l.local_rank]);
        let in_step = is_whole(&SRUN);
        // With `--pty`, only the first task's shell gets what the user types.
        let is_alone = (is_typed && has(&["SLURM_PTY_PORT"]))
            || get(SRUN.world_size).is_some_and(|tasks| tasks == "1");
        let candidates = [
            (&OWN, is_whole(&OWN)),
            (&TORCHRUN, is_whole(&TORCHRUN)),
            (&OPEN_MPI, is_whole(&OPEN_MPI)),
            (&MPICH, is_whole(&MPICH)),
            (&SRUN, in_step && !is_alone),
            // The MPI plugins of `srun` set the variables of these two for its own tasks.
            (&PALS, has(&[PALS.rank]) && (!in_step || has(&[PALS.local_size]))),
            (&PMI, has(&[PMI.rank, PMI.world_size]) && !in_step),
            (&SCRIPT, has(&[SCRIPT.rank, SCRIPT.world_size])),
        ];
        candidates.into_iter().find_map(|(launcher, is_present)| is_present.then_some(launcher))
    }
}

/// Whether an interactive shell started this process, or a script that it is part of.
///
/// Such a shell gives each command a process group of its own on its terminal. A task of `srun` has
/// no terminal, or else is in the group that leads its session.
pub(super) fn is_typed() -> bool {
    let status = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let after_name = status.rsplit(')').next().unwrap_or_default();
    match Vec::from_iter(after_name.split_whitespace())[..] {
        [_state, _parent, group, session, terminal, ..] => terminal != "0" && group != session,
        _ => false,
    }
}
