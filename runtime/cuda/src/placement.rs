//! Finds out where the ranks are, tells NCCL, and forms a communicator for each group.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::LazyLock;

use commsat_runtime::{Error, Message, Peers, Result};
use itertools::Itertools;

use crate::api::configure;
use crate::api::driver::Gpu;
use crate::api::nccl::{self, Communicator, Id};
use crate::program::Group;

/// Unlike a process id, this also differs between containers.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// For each rank, what tells its machine, its GPU and its process from the others.
pub(crate) struct Placement {
    rank: usize,
    hosts: Vec<Message>,
    gpus: Vec<Message>,
    processes: Vec<Message>,
}

impl Placement {
    /// NCCL refuses two ranks on one GPU unless it believes them to be on different hosts, so it is
    /// told that. It then talks over sockets, which gives right results slowly.
    pub(crate) fn find(gpu: &Gpu, peers: &mut dyn Peers) -> Result<Self> {
        let kernel = |file| fs::read(format!("/proc/sys/kernel/{file}")).unwrap_or_default();
        let host = [kernel("hostname"), kernel("random/boot_id")].concat();
        let placement = Self {
            rank: peers.rank(),
            gpus: peers.share([&gpu.uuid()?, &host[..]].concat())?,
            hosts: peers.share(host)?,
            processes: peers.share(PROCESS.to_le_bytes().into())?,
        };
        if placement.is_shared() && placement.ranks_in_process() == 1 {
            configure("NCCL_HOSTID", &format!("commsat-rank-{}", peers.rank()));
            if placement.hosts.iter().all_equal() {
                configure("NCCL_SOCKET_IFNAME", "lo");
                configure("NCCL_IB_DISABLE", "1");
            }
        }
        Ok(placement)
    }

    /// Whether any two ranks are on one GPU.
    pub(crate) fn is_shared(&self) -> bool {
        !self.gpus.iter().all_unique()
    }

    pub(crate) fn shares_host(&self, rank: usize) -> bool {
        self.hosts[rank] == self.hosts[self.rank]
    }

    pub(crate) fn shares_process(&self, rank: usize) -> bool {
        self.processes[rank] == self.processes[self.rank]
    }

    pub(crate) fn ranks_in_process(&self) -> usize {
        (0..self.processes.len()).filter(|&rank| self.shares_process(rank)).count()
    }
}

/// The communicators so far, by their members. They serve all later plans.
#[derive(Default)]
pub(crate) struct Communicators(BTreeMap<Vec<usize>, Rc<Communicator>>);

impl Communicators {
    pub(crate) fn connect(
        &mut self,
        groups: &[Group],
        placement: &Placement,
        peers: &mut dyn Peers,
    ) -> Result<Vec<Rc<Communicator>>> {
        if !groups.is_empty() && placement.ranks_in_process() > 1 {
            let why = "the plan has a collective that needs NCCL, and so a process for each rank";
            return Err(Error::Input(why.into()));
        }
        let new = Vec::from_iter(groups.iter().filter(|g| !self.0.contains_key(&g.members)));
        let joined = join(&new, peers)?.into_iter().map(Rc::new);
        self.0.extend(new.iter().map(|group| group.members.clone()).zip(joined));
        Ok(groups.iter().map(|group| self.0[&group.members].clone()).collect())
    }
}

/// Every rank joins its groups in the order of their first use, so none waits in a cycle.
fn join(groups: &[&Group], peers: &mut dyn Peers) -> Result<Vec<Communicator>> {
    const TAG: usize = size_of::<u64>();
    let tag = |group: &Group| (group.first_use as u64).to_le_bytes();
    let mut announced = Vec::new();
    for group in groups.iter().filter(|group| group.position == 0) {
        announced.extend(tag(group));
        announced.extend(nccl::new_id()?);
    }
    let announcements = peers.share(announced)?;
    let join = |group: &Group| {
        let entries = announcements[group.members[0]].as_chunks::<{ TAG + size_of::<Id>() }>().0;
        let id = entries.iter().find_map(|entry| entry.strip_prefix(&tag(group))?.first_chunk());
        let id =
            id.ok_or_else(|| Error::Plan(format!("no id for the group {:?}", group.members)))?;
        Communicator::join(id, group.members.len(), group.position)
    };
    groups.iter().copied().map(join).collect()
}
