//! Collectives as kernels that read the members' memory, in the vocabulary of `peers.cu`.
//!
//! A kernel's blocks meet those of the same number on the other ranks. So all that decides the grid
//! and the meetings must follow from what the members have checked that they agree on.

mod all_reduce;
mod epilogue;
mod exchange;

use std::time::Duration;

use commsat_runtime::plan::{ALIGNMENT, Collective, CollectiveKind, DIRECT_ALIGNMENT, Plan};
use itertools::Itertools;

use super::source::{Function, emit};
use super::{Argument, Builder};

pub(super) const SOURCE: &str = include_str!("peers.cu");

/// The most ranks whose addresses one kernel takes.
const MAX_RANKS: usize = 8;
/// What a kernel's launch bounds make sure that one processor holds at once.
const RESIDENT_THREADS: usize = 1024;
const RESIDENT_BLOCKS: usize = 8;

/// What the ranks have found out together about their GPUs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Neighbourhood {
    /// For each rank, whether it can map the memory of each other. Empty if none may.
    pub maps: Vec<Vec<bool>>,
    /// How many multiprocessors every rank can count on.
    pub processors: usize,
    /// How long a kernel waits for a peer.
    pub timeout: Duration,
}

impl Neighbourhood {
    fn joins(&self, members: &[usize]) -> bool {
        let maps = |(&a, &b): (&usize, &usize)| self.maps.get(a).is_some_and(|row| row[b]);
        members.len() <= MAX_RANKS && members.iter().cartesian_product(members).all(maps)
    }

    /// As many of the `wanted` blocks as are sure to be resident together.
    fn grid(&self, wanted: usize, threads: usize) -> usize {
        wanted.min(self.processors * (RESIDENT_THREADS / threads).min(RESIDENT_BLOCKS)).max(1)
    }
}

/// The memory through which the members of one group meet. It lasts as long as the program.
pub(super) struct Mailbox {
    members: Vec<usize>,
    flags: usize,
    /// This rank's share of a sum in two shots. Its peers are done with it by the next meeting.
    share: usize,
}

/// What each rank tells the others the address of, for each collective.
#[derive(Clone, Copy)]
enum Published {
    Input,
    Flags,
    /// The share of a sum, or the table of what is sent.
    Extra,
}

impl Published {
    const COUNT: usize = 3;
}

impl Builder<'_> {
    /// Lays out a mailbox for each group that can use one.
    pub(super) fn reserve_mailboxes(&mut self, plan: &Plan) {
        let direct = plan.collectives().filter(|c| c.direct.is_some());
        let direct = Vec::from_iter(direct.filter(|c| self.neighbourhood.joins(&c.members)));
        for members in direct.iter().map(|collective| &collective.members).unique() {
            let share = |Collective { input, .. }: &&Collective| {
                let rows = input.shape.iter().rev().skip(1).product::<usize>();
                input.len() * input.dtype.size() / members.len() + rows * DIRECT_ALIGNMENT
            };
            let two_shot = |c: &&&Collective| c.direct.as_ref().is_some_and(|d| d.two_shot);
            let own = direct.iter().filter(|collective| collective.members == *members);
            let blocks = self.neighbourhood.grid(usize::MAX, 1);
            let sizes = [
                blocks * 2 * members.len() * size_of::<u64>(),
                own.filter(two_shot).map(share).max().unwrap_or(0),
            ];
            let [flags, share] = sizes.map(|bytes| {
                let start = self.program.bytes.next_multiple_of(ALIGNMENT);
                self.program.bytes = start + bytes;
                start
            });
            self.mailboxes.push(Mailbox { members: members.clone(), flags, share });
        }
        self.program.published = vec![0; plan.collectives().count() * Published::COUNT];
    }

    /// Launches `collective` as a kernel if it asks for one and can have it. Returns how many of
    /// the steps after it that kernel does too.
    pub(super) fn direct(&mut self, collective: &Collective) -> Option<usize> {
        let direct = collective.direct.as_ref()?;
        match &collective.kind {
            CollectiveKind::AllReduce(how) => self.direct_all_reduce(collective, direct, *how),
            CollectiveKind::AllToAll { counts } => {
                self.direct_all_to_all(collective, counts).map(|()| 0)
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

    /// Defines `position`, and `meet()` for a group that has a mailbox.
    fn define_meeting(&mut self, function: &mut Function, collective: &Collective) {
        let position = function.parameter("u64", Argument::Value(self.position(collective)));
        emit!(function, "const int position = {position};");
        let Some(&Mailbox { flags, .. }) = self.mailbox(collective) else { return };
        let flags = self.peer_pointers(function, collective, (Published::Flags, flags), "u64");
        let nanoseconds = self.neighbourhood.timeout.as_nanos() as usize;
        let (fault, timeout) =
            (function.fault(self), function.parameter("u64", Argument::Value(nanoseconds)));
        emit!(function, "const auto mailbox = [=](int peer) {{ return pick(peer, {flags}); }};");
        let ranks = collective.members.len();
        emit!(function, "const Meeting<{ranks}> meet(mailbox, position, {fault}, {timeout});");
    }
}

/// A kernel of which a processor can hold as many blocks as [`Neighbourhood::grid`] counts on.
fn resident(threads: usize) -> Function {
    Function::with_bounds(threads, (RESIDENT_THREADS / threads).min(RESIDENT_BLOCKS))
}
