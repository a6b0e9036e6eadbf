//! Tells NCCL where the ranks are, and forms a communicator for each group.

use std::collections::BTreeMap;
use std::fs;
use std::rc::Rc;

use commsat_runtime::{Error, Peers, Result};

use crate::api::driver::Gpu;
use crate::api::nccl::{self, Communicator, Id};
use crate::program::Group;

/// Finds out whether any two ranks are on one GPU, and if so makes NCCL accept that.
///
/// NCCL refuses such ranks unless it believes them to be on different hosts. It then talks over
/// sockets, which gives right results slowly.
pub(crate) fn allow_sharing(gpu: &Gpu, peers: &mut dyn Peers) -> Result<bool> {
    let kernel = |file| fs::read(format!("/proc/sys/kernel/{file}")).unwrap_or_default();
    let host = [kernel("hostname"), kernel("random/boot_id")].concat();
    let places = peers.share([&gpu.uuid()?, &host[..]].concat())?;
    let shared = places.iter().enumerate().any(|(rank, place)| places[..rank].contains(place));
    if shared {
        nccl::configure("NCCL_HOSTID", &format!("commsat-rank-{}", peers.rank()));
        if places.iter().all(|place| place.ends_with(&host)) {
            nccl::configure("NCCL_SOCKET_IFNAME", "lo");
            nccl::configure("NCCL_IB_DISABLE", "1");
        }
    }
    Ok(shared)
}

/// The communicators so far, by their members. They serve all later plans.
#[derive(Default)]
pub(crate) struct Communicators(BTreeMap<Vec<usize>, Rc<Communicator>>);

impl Communicators {
    pub(crate) fn connect(
        &mut self,
        groups: &[Group],
        peers: &mut dyn Peers,
    ) -> Result<Vec<Rc<Communicator>>> {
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
