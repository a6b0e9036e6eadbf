//! Finds out where the ranks are, tells NCCL, and forms a communicator for each group.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::LazyLock;
use std::{env, fs};

use commsat_runtime::{Error, Message, Peers, Result};
use itertools::Itertools;

use crate::api::configure;
use crate::api::driver::Gpu;
use crate::api::ipc::{self, Uuid};
use crate::api::nccl::{self, Communicator, Id};
use crate::program::Group;

/// Identifies this process. Unlike a process id, it also differs between containers.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// Where each rank of the job is.
pub(crate) struct Placement {
    rank: usize,
    places: Vec<Place>,
}

/// Identifies a rank's GPU, process and machine.
struct Place {
    gpu: Uuid,
    process: [u8; 8],
    host: Vec<u8>,
}

impl Placement {
    /// Locates the ranks, and sets up NCCL, which needs one process per rank.
    pub(crate) fn find(gpu: &Gpu, owns_process: bool, peers: &mut dyn Peers) -> Result<Self> {
        let own = Place { gpu: gpu.uuid()?, process: PROCESS.to_le_bytes(), host: host() };
        let placement = Self::exchange(&own, peers)?;
        if placement.ranks_in_process() == 1 {
            if owns_process {
                nccl::override_settings();
            }
            if placement.is_shared() {
                placement.pose_as_separate_hosts(owns_process);
            }
        }
        Ok(placement)
    }

    fn exchange(own: &Place, peers: &mut dyn Peers) -> Result<Self> {
        let read = |message: &Message| {
            let (&gpu, rest) = message.split_first_chunk()?;
            let (&process, host) = rest.split_first_chunk()?;
            Some(Place { gpu, process, host: host.to_vec() })
        };
        let all = peers.share([&own.gpu[..], &own.process, &own.host].concat())?;
        let places = all.iter().map(read).collect::<Option<_>>();
        Ok(Self { rank: peers.rank(), places: places.expect("every rank has sent its place") })
    }

    /// NCCL refuses two ranks on one GPU unless it believes them to be on different hosts. It then
    /// talks over sockets, which gives right results slowly.
    fn pose_as_separate_hosts(&self, owns_process: bool) {
        // NCCL has no per-communicator setting for this, so it is set inside PyTorch too.
        if owns_process || env::var_os("NCCL_HOSTID").is_none() {
            configure("NCCL_HOSTID", &format!("commsat-rank-{}", self.rank));
        }
        if owns_process && self.places.iter().map(|place| &place.host).all_equal() {
            configure("NCCL_SOCKET_IFNAME", "lo");
            configure("NCCL_IB_DISABLE", "1");
        }
    }

    /// Whether any two ranks are on one GPU.
    pub(crate) fn is_shared(&self) -> bool {
        !self.places.iter().map(|place| (place.gpu, &place.host)).all_unique()
    }

    pub(crate) fn shares_host(&self, rank: usize) -> bool {
        self.places[rank].host == self.places[self.rank].host
    }

    pub(crate) fn shares_process(&self, rank: usize) -> bool {
        self.places[rank].process == self.places[self.rank].process
    }

    fn shares_gpu(&self, rank: usize) -> bool {
        self.shares_host(rank) && self.places[rank].gpu == self.places[self.rank].gpu
    }

    /// Whether a flag in the memory of `rank` can order this rank's loads and stores.
    pub(crate) fn can_signal(&self, rank: usize) -> bool {
        let [own, theirs] = [self.rank, rank].map(|rank| &self.places[rank].gpu);
        self.shares_host(rank) && (own == theirs || ipc::has_native_atomics(own, theirs))
    }

    pub(crate) fn ranks_in_process(&self) -> usize {
        (0..self.places.len()).filter(|&rank| self.shares_process(rank)).count()
    }

    pub(crate) fn ranks_on_gpu(&self) -> usize {
        (0..self.places.len()).filter(|&rank| self.shares_gpu(rank)).count()
    }
}

/// Returns an identifier of this machine.
fn host() -> Vec<u8> {
    let kernel = |file| fs::read(format!("/proc/sys/kernel/{file}")).unwrap_or_default();
    [kernel("hostname"), kernel("random/boot_id")].concat()
}

/// How many ranks before this one are on its machine.
pub(crate) fn position_on_machine(peers: &mut dyn Peers) -> Result<usize> {
    position_on(host(), peers)
}

fn position_on(host: Vec<u8>, peers: &mut dyn Peers) -> Result<usize> {
    let (hosts, rank) = (peers.share(host)?, peers.rank());
    Ok(hosts[..rank].iter().filter(|&host| *host == hosts[rank]).count())
}

/// Caches communicators by their members, so that later plans reuse them.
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
        if !groups.is_empty() {
            nccl::check_settings()?;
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

#[cfg(test)]
mod tests {
    use commsat_runtime::on_threads;

    use super::*;

    /// What rank 0 finds, given each rank's host and GPU.
    fn placement(ranks: &[(&str, u8)]) -> Placement {
        let exchange = |peers: &mut dyn Peers| {
            let ((host, gpu), process) = (ranks[peers.rank()], [peers.rank() as u8; 8]);
            Placement::exchange(&Place { gpu: [gpu; 16], process, host: host.into() }, peers)
        };
        on_threads(ranks.len(), exchange).unwrap().swap_remove(0)
    }

    #[test]
    fn the_ranks_of_each_machine_count_from_zero() {
        let position = |peers: &mut dyn Peers| position_on(vec![b"abaab"[peers.rank()]], peers);
        assert_eq!(on_threads(5, position), Ok(vec![0, 0, 1, 2, 1]));
    }

    #[test]
    fn ranks_share_a_gpu_only_on_one_machine() {
        let apart = placement(&[("a", 0), ("a", 1), ("b", 0)]);
        assert_eq!((apart.is_shared(), apart.ranks_on_gpu()), (false, 1));
        assert!(!apart.can_signal(2));

        let crowded = placement(&[("a", 0), ("a", 1), ("a", 0)]);
        assert_eq!((crowded.is_shared(), crowded.ranks_on_gpu()), (true, 2));
        assert_eq!(crowded.ranks_in_process(), 1);
        assert!(crowded.can_signal(2));
    }
}
