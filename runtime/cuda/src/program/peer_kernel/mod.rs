//! Collectives as kernels that read the members' memory, in the vocabulary of `peers.cu`.
//!
//! Each block synchronizes with the block of the same index on the other ranks. So the grid and the
//! barriers may depend only on values that the ranks have checked to be equal.

mod all_reduce;
mod epilogue;
mod exchange;

use std::ops::Range;
use std::time::Duration;

use commsat_runtime::plan::{ALIGNMENT, Collective, CollectiveKind, PEER_ALIGNMENT, Plan, Share};
use itertools::Itertools;

use super::source::{Function, emit};
use super::{Argument, Builder};

pub(super) const SOURCE: &str = include_str!("peers.cu");

/// The most ranks whose addresses one kernel takes.
const MAX_RANKS: usize = 8;
/// The launch bounds guarantee that one SM can hold this many threads at once.
const RESIDENT_THREADS: usize = 1024;
const RESIDENT_BLOCKS: usize = 8;
/// A kernel that compute runs beside takes at most this many blocks, as vLLM's do.
const OVERLAPPING_BLOCKS: usize = 36;

/// What the ranks have found out together about their GPUs.
#[derive(Clone, Debug, Default)]
pub(crate) struct PeerAccess {
    /// For each rank, whether it can map the memory of each other. Empty if none may.
    pub maps: Vec<Vec<bool>>,
    /// How many multiprocessors every rank can count on.
    pub processors: usize,
    /// How long a kernel waits for a peer.
    pub timeout: Duration,
}

impl PeerAccess {
    fn joins(&self, members: &[usize]) -> bool {
        let maps = |(&a, &b): (&usize, &usize)| self.maps.get(a).is_some_and(|row| row[b]);
        members.len() <= MAX_RANKS && members.iter().cartesian_product(members).all(maps)
    }

    /// Describes each group that falls back to NCCL, if this rank is the one to report it.
    pub(crate) fn fallbacks(&self, plan: &Plan) -> Vec<String> {
        let peer_kernel =
            plan.collectives().filter(|c| c.peer_kernel.is_some() && c.members.len() > 1);
        let fallen = peer_kernel.filter(|c| c.members[0] == plan.rank && !self.joins(&c.members));
        let tell = |Collective { members, kind, .. }: &Collective| {
            let cause = match members.len() {
                ..=MAX_RANKS => format!("ranks {members:?} cannot all map each other's memory"),
                count => format!("a group of {count} ranks is too large for commsat's kernels"),
            };
            let price = match kind {
                CollectiveKind::AllToAllOnDevice(_) => {
                    ". The host waits for its split sizes, so the plan is no CUDA graph"
                }
                _ => "",
            };
            format!("{cause}, so NCCL runs their {}{price}", kind.name())
        };
        fallen.map(tell).unique().collect()
    }

    /// As many of the `wanted` blocks as are sure to be resident together.
    fn grid(&self, wanted: usize, threads: usize) -> usize {
        wanted.min(self.processors * (RESIDENT_THREADS / threads).min(RESIDENT_BLOCKS)).max(1)
    }

    /// The same for the kernel of `collective`, which may have to leave room.
    fn blocks(&self, collective: &Collective, wanted: usize, threads: usize) -> usize {
        let overlaps = collective.peer_kernel.as_ref().is_some_and(|kernel| kernel.overlaps);
        self.grid(if overlaps { wanted.min(OVERLAPPING_BLOCKS) } else { wanted }, threads)
    }
}

/// A mailbox is the memory through which a group synchronizes. It lives as long as the program.
#[derive(Clone)]
pub(super) struct Mailbox {
    members: Vec<usize>,
    flags: usize,
    /// Holds this rank's share of a two-shot sum. Peers finish reading it by the next barrier.
    share: Range<usize>,
    /// Counts the one-shot sums, which take turns between the two halves of `inboxes`.
    calls: usize,
    inboxes: Range<usize>,
}

/// Names the buffers whose addresses each rank publishes for a collective.
#[derive(Clone, Copy)]
enum Published {
    Input,
    Flags,
    /// The share of a sum, the inboxes, or the table of what is sent.
    Extra,
}

impl Published {
    const COUNT: usize = 3;
}

impl Builder<'_> {
    /// Lays out a mailbox for each group that can use one.
    pub(super) fn reserve_mailboxes(&mut self, plan: &Plan) {
        let peer_kernel = plan.collectives().filter(|c| c.peer_kernel.is_some());
        let peer_kernel =
            Vec::from_iter(peer_kernel.filter(|c| self.peer_access.joins(&c.members)));
        for members in peer_kernel.iter().map(|collective| &collective.members).unique() {
            let ranks = members.len();
            let own = peer_kernel.iter().filter(|collective| collective.members == *members);
            let sums = own.filter(|c| matches!(c.kind, CollectiveKind::AllReduce(_)));
            let needs = sums.map(|Collective { input, peer_kernel, .. }| {
                let rows = input.shape.iter().rev().skip(1).product::<usize>();
                let bytes = input.len() * input.dtype.size();
                match peer_kernel.as_ref().map(|kernel| kernel.share) {
                    Some(Share::Whole) => [0, 2 * (ranks * bytes).next_multiple_of(ALIGNMENT)],
                    _ => {
                        [bytes / ranks + bytes / rows.max(1) + rows * PEER_ALIGNMENT + ALIGNMENT, 0]
                    }
                }
            });
            let [share, inboxes] = needs.fold([0; 2], |a, b| [a[0].max(b[0]), a[1].max(b[1])]);
            let flags = self.peer_access.grid(usize::MAX, 1) * 2 * ranks * size_of::<u64>();
            let sizes = [flags, share, size_of::<u64>(), inboxes];
            let [flags, share, calls, inboxes] = sizes.map(|bytes| {
                let start = self.program.bytes.next_multiple_of(ALIGNMENT);
                self.program.bytes = start + bytes;
                start..start + bytes
            });
            let (members, flags, calls) = (members.clone(), flags.start, calls.start);
            self.mailboxes.push(Mailbox { members, flags, share, calls, inboxes });
        }
        self.program.published = vec![0; plan.collectives().count() * Published::COUNT];
    }

    /// Launches `collective` as a peer-memory kernel if that is requested and possible. Returns how
    /// many of the following steps were fused into it.
    pub(super) fn peer_kernel(&mut self, collective: &Collective) -> Option<usize> {
        let peer_kernel = collective.peer_kernel.as_ref()?;
        match &collective.kind {
            CollectiveKind::AllReduce(how) => self.peer_all_reduce(collective, peer_kernel, *how),
            CollectiveKind::AllToAll { counts } => {
                self.peer_all_to_all(collective, counts).map(|()| 0)
            }
            CollectiveKind::AllToAllOnDevice(splits) => {
                self.all_to_all_on_device(collective, splits);
                Some(0)
            }
            _ => None,
        }
    }

    fn mailbox(&self, collective: &Collective) -> Option<&Mailbox> {
        self.mailboxes.iter().find(|mailbox| mailbox.members == collective.members)
    }

    /// Adds a parameter for each member's `what`, which lies at `own` on this rank. Returns their list.
    fn peer_pointers(
        &mut self,
        function: &mut Function,
        collective: &Collective,
        (what, own): (Published, usize),
        c_type: &str,
    ) -> String {
        let slot = self.collectives * Published::COUNT + what as usize;
        self.program.published[slot] = own;
        let pointer =
            |&rank| function.parameter(&format!("{c_type}*"), Argument::Peer { rank, slot });
        collective.members.iter().map(pointer).join(", ")
    }

    fn define_position(&self, function: &mut Function, collective: &Collective) {
        let position = function.parameter("u64", Argument::Value(self.position(collective)));
        emit!(function, "const int position = {position};");
    }

    /// Defines `position`, and `meet()` for a group that has a mailbox.
    fn define_meeting(&mut self, function: &mut Function, collective: &Collective) {
        self.define_position(function, collective);
        let Some(&Mailbox { flags, .. }) = self.mailbox(collective) else { return };
        let flags = self.peer_pointers(function, collective, (Published::Flags, flags), "u64");
        let (ranks, patience) = (collective.members.len(), self.patience(function));
        emit!(function, "const auto mailbox = [=](int peer) {{ return pick(peer, {flags}); }};");
        emit!(function, "const PeerBarrier<{ranks}> meet(mailbox, position, {patience});");
    }

    /// The arguments that say where a wait in vain is reported, and after how long.
    fn patience(&self, function: &mut Function) -> String {
        let nanoseconds = Argument::Value(self.peer_access.timeout.as_nanos() as usize);
        format!("{}, {}", function.fault(self), function.parameter("u64", nanoseconds))
    }
}

/// Starts a kernel whose launch bounds give the occupancy that [`PeerAccess::grid`] assumes.
fn resident(name: &'static str, threads: usize) -> Function {
    Function::with_bounds(name, threads, (RESIDENT_THREADS / threads).min(RESIDENT_BLOCKS))
}

#[cfg(test)]
mod tests {
    use commsat_runtime::DType;
    use commsat_runtime::plan::{BufferId, PeerKernel, Splits, Step, View, Work};

    use super::*;
    use crate::program::{Device, DeviceProgram};

    const ROWS: usize = 1000;

    /// Rank 0's plan for one exchange of rows of 1 KiB.
    fn dispatch(ranks: usize) -> Plan {
        let rows = |buffer| View::row_major(BufferId(buffer), DType::U8, &[ROWS, 1024]);
        let table = |buffer| View::row_major(BufferId(buffer), DType::I64, &[ranks]);
        let splits = Splits { send: table(2), receive: table(3), padded: false };
        let collective = Collective {
            members: (0..ranks).collect(),
            kind: CollectiveKind::AllToAllOnDevice(splits.into()),
            input: rows(0),
            out: rows(1),
            peer_kernel: Some(PeerKernel::default()),
        };
        let mut start = 0;
        let buffers = [ROWS * 1024, ROWS * 1024, 1024, 1024].map(|bytes| {
            start += bytes;
            start - bytes..start
        });
        let steps = vec![Step { name: "y".into(), work: Work::Collective(collective) }];
        Plan { buffers: buffers.into(), steps, ..Plan::default() }
    }

    fn peer_access(ranks: usize, is_mapped: bool) -> PeerAccess {
        PeerAccess { maps: vec![vec![is_mapped; ranks]; ranks], ..PeerAccess::default() }
    }

    #[test]
    fn ranks_that_cannot_map_each_other_gather_only_their_tables() {
        let plan = dispatch(64);
        let program = DeviceProgram::new(&plan, Device::H100, &peer_access(64, false));
        assert!(program.bytes - plan.arena_bytes() < 2 * 64 * 64 * size_of::<i64>());
        assert_eq!(program.host_syncs(), 1);
        assert_eq!(
            DeviceProgram::new(&dispatch(8), Device::H100, &peer_access(8, true)).host_syncs(),
            0
        );
    }

    #[test]
    fn the_first_rank_of_a_group_tells_of_a_fallback() {
        let (plan, apart) = (dispatch(2), peer_access(2, false));
        let note = "ranks [0, 1] cannot all map each other's memory, so NCCL runs their all_to_all. \
                    The host waits for its split sizes, so the plan is no CUDA graph";
        assert_eq!(apart.fallbacks(&plan), [note]);
        assert!(peer_access(2, true).fallbacks(&plan).is_empty());
        assert!(apart.fallbacks(&Plan { rank: 1, ..plan }).is_empty());
    }
}
