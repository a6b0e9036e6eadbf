//! Lets ranks address each other's memory: across processes by CUDA IPC, and in one as it is.

use std::time::Duration;

use commsat_runtime::{Error, Peers, Result};

use crate::api::driver::{Allocation, Gpu};
use crate::api::ipc::{self, Handle, Mapping};
use crate::placement::Placement;
use crate::program::PeerAccess;

/// The allocations that the ranks have shown each other, as far as this one has mapped them.
pub(crate) struct SymmetricMemory {
    /// By rank.
    bases: Vec<Option<u64>>,
    /// For each rank, the offsets that it has published.
    offsets: Vec<Vec<u64>>,
    _mappings: Vec<Mapping>,
}

impl SymmetricMemory {
    /// Every rank shows `own`, which is ready for its peers' kernels, and maps what it can of the
    /// `wanted` ranks'.
    pub(crate) fn exchange(
        own: &Allocation,
        offsets: &[usize],
        wanted: impl Fn(usize) -> bool,
        placement: &Placement,
        peers: &mut dyn Peers,
    ) -> Result<Self> {
        let words = [own.address].into_iter().chain(offsets.iter().map(|&offset| offset as u64));
        let places = peers.share(words.flat_map(u64::to_le_bytes).collect())?;
        let handles = peers.share(ipc::export(own).map_or(vec![], Vec::from))?;
        let mut memory = Self { bases: vec![], offsets: vec![], _mappings: vec![] };
        for (rank, (place, handle)) in places.iter().zip(&handles).enumerate() {
            let mut words = place.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
            let address = words.next().filter(|_| placement.shares_process(rank));
            let handle = Handle::try_from(&handle[..]).ok();
            let handle =
                handle.filter(|_| address.is_none() && wanted(rank) && placement.shares_host(rank));
            let mapping = handle.and_then(|handle| Mapping::open(&handle));
            memory.bases.push(address.or(mapping.as_ref().map(Mapping::address)));
            memory.offsets.push(words.collect());
            memory._mappings.extend(mapping);
        }
        Ok(memory)
    }

    /// Of what `rank` has published in `slot`.
    pub(crate) fn address(&self, rank: usize, slot: usize) -> Result<u64> {
        let address = self.bases[rank].zip(self.offsets[rank].get(slot));
        let unmapped = || Error::Failed(format!("cannot map the GPU memory of rank {rank}"));
        address.map(|(base, offset)| base.wrapping_add(*offset)).ok_or_else(unmapped)
    }

    /// No rank may free its allocation until this has returned.
    pub(crate) fn close(self, peers: &mut dyn Peers) -> Result<()> {
        drop(self);
        peers.share(vec![]).map(drop)
    }
}

/// Finds out which ranks can map which and meet there, unless that is not `allowed`.
pub(crate) fn explore(
    gpu: &Gpu,
    placement: &Placement,
    allowed: bool,
    timeout: Duration,
    peers: &mut dyn Peers,
) -> Result<PeerAccess> {
    let probe = gpu.allocate_mappable(1)?;
    let wanted = |rank| allowed && placement.can_signal(rank);
    let memory = SymmetricMemory::exchange(&probe, &[], wanted, placement, peers)?;
    let mapped = memory.bases.iter().map(|base| u8::from(allowed && base.is_some()));
    let maps = peers.share(mapped.collect())?;
    memory.close(peers)?;

    // Ranks on one GPU run at the same time if they are threads, or processes under MPS.
    let processors = (gpu.processors()? / placement.ranks_on_gpu()) as u64;
    let processors = peers.share(processors.to_le_bytes().into())?;
    let processors = processors.iter().map(|n| u64::from_le_bytes(n.as_chunks().0[0])).min();
    Ok(PeerAccess {
        maps: maps.iter().map(|row| row.iter().map(|&mapped| mapped == 1).collect()).collect(),
        processors: processors.unwrap_or(0) as usize,
        timeout,
    })
}
