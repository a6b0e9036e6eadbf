//! A valid plan as kernel source and a list of launches. Must not call any library.
//!
//! A step that NVIDIA's libraries cannot run as planned is rewritten into generated kernels. Those
//! use scratch memory, which follows the arena and lasts for one step.

mod blocked;
mod collective;
pub(crate) mod fault;
mod kernel;
mod matmul;
mod peer_kernel;
mod rows;
mod side_by_side;
mod source;
mod splits;
mod symmetric;

use std::ops::Range;

use commsat_runtime::DType;
use commsat_runtime::plan::{ALIGNMENT, BufferId, Plan, View, Work};
use itertools::Itertools;

use self::peer_kernel::Mailbox;
pub(crate) use self::peer_kernel::PeerAccess;
use self::source::{Function, Source};
pub(crate) use self::splits::UnsizedCall;
use crate::api::blas::Gemm;
use crate::api::nccl::Call;
use crate::symmetric_product::{SymmetricProduct, Variant};

/// The threads of a block, in every kernel but a collective.
const THREADS: usize = 256;

/// The GPU that a program is made for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    /// This is the compute capability, such as 90 for `sm_90`.
    pub architecture: u32,
    pub processors: usize,
}

impl Device {
    /// Kernels are generated for this device when there is no GPU to query.
    pub(crate) const H100: Self = Self { architecture: 90, processors: 132 };
}

#[derive(Debug, Default)]
pub(crate) struct DeviceProgram {
    pub architecture: u32,
    /// Where no host reads the fault record, a fault ends in a failed assertion. Its message calls
    /// the members of the plan's only group by these ranks.
    pub aborting_ranks: Option<Vec<usize>>,
    /// The memory that the launches use: the plan's arena, the fault record, mailboxes and scratch.
    pub bytes: usize,
    pub fault: Range<usize>,
    /// The addresses that other ranks' kernels need, by slot.
    pub published: Vec<usize>,
    kernels: Vec<Source>,
    pub gemms: Vec<Gemm>,
    pub groups: Vec<Group>,
    pub launches: Vec<Launch>,
}

/// The ranks of one communicator.
#[derive(Debug)]
pub(crate) struct Group {
    pub members: Vec<usize>,
    /// This is the rank's position among the members.
    pub position: usize,
    /// How many collectives precede the first on this group. All members count the same.
    pub first_use: usize,
}

#[derive(Debug)]
pub(crate) enum Launch {
    Kernel(KernelLaunch),
    Gemm(usize),
    Symmetric(Box<SymmetricProduct>),
    Collective {
        name: &'static str,
        /// What runs on the communication stream: nothing if no data has to cross between ranks.
        transfers: Vec<Transfer>,
        /// Whether later launches run beside it, up to its wait.
        overlaps: bool,
    },
    /// Waits for the collective of this number.
    Wait(usize),
}

#[derive(Debug)]
pub(crate) enum Transfer {
    /// A group, and what to call on it.
    Nccl(usize, Call),
    /// Calls NCCL on a group, once the host has read the split sizes.
    Unsized(usize, UnsizedCall),
    Kernel(KernelLaunch),
}

impl Transfer {
    pub(crate) fn kernel(&self) -> Option<&KernelLaunch> {
        match self {
            Self::Kernel(kernel) => Some(kernel),
            Self::Nccl(..) | Self::Unsized(..) => None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct KernelLaunch {
    pub kernel: usize,
    pub blocks: usize,
    pub threads: usize,
    pub arguments: Vec<Argument>,
    /// If the arguments are a table: the rows that it has, and those that the kernel has room for.
    pub table: Option<[usize; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Argument {
    /// In bytes from the start of the program's memory, or in an external buffer.
    Address(usize),
    Value(usize),
    /// The address that `rank` has published in `slot`.
    Peer {
        rank: usize,
        slot: usize,
    },
}

impl DeviceProgram {
    pub(crate) fn new(plan: &Plan, device: Device, peer_access: &PeerAccess) -> Self {
        let start = plan.arena_bytes().next_multiple_of(ALIGNMENT);
        let fault = start..start + fault::BYTES;
        let mut builder = Builder {
            program: Self {
                architecture: device.architecture,
                bytes: fault.end,
                fault,
                ..Self::default()
            },
            buffers: plan.buffers.clone(),
            plan,
            device,
            peer_access,
            mailboxes: vec![],
            transfers: vec![],
            step: 0,
            collectives: 0,
            scratch_end: 0,
        };
        builder.reserve_mailboxes(plan);
        let (completions, scratch_start) = (plan.completions(), builder.program.bytes);
        let mut steps = plan.steps.iter().enumerate();
        // These steps are all that the last launch does, and a like step may still join them.
        let mut open = 0..0;
        while let Some((index, step)) = steps.next() {
            (builder.step, builder.scratch_end) = (index, scratch_start);
            match &step.work {
                Work::Kernel(kernel) => {
                    let launches = builder.program.launches.len();
                    builder.kernel(kernel);
                    if builder.program.launches.len() == launches + 1 {
                        let follows = open.end == index && !open.is_empty();
                        let joins = follows && builder.join_launches(&plan.steps[open.clone()]);
                        open = if joins { open.start } else { index }..index + 1;
                    }
                }
                Work::Matmul(matmul) => builder.matmul(matmul),
                Work::Cumsum { input, out } => builder.cumsum(input, out),
                Work::Argsort { input, descending, out } => {
                    builder.argsort(input, *descending, out)
                }
                Work::Scatter(scatter) => builder.scatter(scatter),
                Work::Collective(collective) => {
                    let awaited_later = completions[builder.collectives] > index;
                    let epilogue = builder.collective(collective, awaited_later);
                    steps.by_ref().take(epilogue).for_each(drop);
                }
                Work::Wait(nth) => builder.program.launches.push(Launch::Wait(*nth)),
            }
        }
        builder.program
    }

    pub(crate) fn kernel_names(&self) -> impl Iterator<Item = String> {
        (0..).zip(&self.kernels).map(|(index, kernel)| format!("commsat_{}_{index}", kernel.name))
    }

    /// The kernels of symmetric products, each of which is compiled apart from [`Self::source`].
    pub(crate) fn symmetric_variants(&self) -> impl Iterator<Item = Variant> {
        let variants = self.launches.iter().filter_map(|launch| match launch {
            Launch::Symmetric(product) => Some(product.variant),
            _ => None,
        });
        variants.unique()
    }

    /// The rank and slot of each address in another's memory that a kernel takes.
    pub(crate) fn peer_addresses(&self) -> impl Iterator<Item = (usize, usize)> {
        self.arguments().filter_map(|argument| match argument {
            Argument::Peer { rank, slot } => Some((rank, slot)),
            _ => None,
        })
    }

    /// How often the host must wait for the GPU before it can launch more.
    pub(crate) fn host_syncs(&self) -> usize {
        let transfers = self.launches.iter().flat_map(|launch| match launch {
            Launch::Collective { transfers, .. } => &transfers[..],
            _ => &[],
        });
        transfers.filter(|transfer| matches!(transfer, Transfer::Unsized(..))).count()
    }

    /// Whether any kernel is given the fault record.
    pub(crate) fn may_fault(&self) -> bool {
        self.arguments().any(|argument| argument == Argument::Address(self.fault.start))
    }

    /// Returns the arguments of all kernel launches.
    fn arguments(&self) -> impl Iterator<Item = Argument> {
        let kernels = self.launches.iter().flat_map(|launch| match launch {
            Launch::Kernel(kernel) => vec![kernel],
            Launch::Collective { transfers, .. } => {
                transfers.iter().filter_map(Transfer::kernel).collect()
            }
            Launch::Gemm(_) | Launch::Symmetric(_) | Launch::Wait(_) => vec![],
        });
        kernels.flat_map(|kernel| kernel.arguments.iter().copied())
    }

    /// All kernels, as one translation unit.
    pub(crate) fn source(&self) -> String {
        let prelude = include_str!("prelude.cu");
        let ranks = self.aborting_ranks.iter().map(|ranks| ranks.iter().join(", "));
        let mut source: String = ranks.map(|x| format!("#define ABORTING_RANKS {x}\n")).collect();
        source += &format!("#define THREADS {THREADS}\n{prelude}\n{}", peer_kernel::SOURCE);
        for (name, kernel) in self.kernel_names().zip(&self.kernels) {
            source += &format!("\n{}", kernel.text(&name));
        }
        source
    }
}

struct Builder<'a> {
    plan: &'a Plan,
    device: Device,
    peer_access: &'a PeerAccess,
    program: DeviceProgram,
    /// Holds the plan's buffers, followed by the scratch buffers.
    buffers: Vec<Range<usize>>,
    mailboxes: Vec<Mailbox>,
    /// Collects the transfers of the collective that is being translated.
    transfers: Vec<Transfer>,
    /// The step being translated, and how many collectives came before it.
    step: usize,
    collectives: usize,
    scratch_end: usize,
}

impl Builder<'_> {
    /// A row-major tensor that lasts until the end of this step.
    fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        let view = View::row_major(BufferId(self.buffers.len()), dtype, shape);
        let start = self.scratch_end.next_multiple_of(ALIGNMENT);
        self.scratch_end = start + view.len() * dtype.size();
        self.program.bytes = self.program.bytes.max(self.scratch_end);
        self.buffers.push(start..self.scratch_end);
        view
    }

    /// Where the view's first element is. An empty view may point anywhere.
    fn address(&self, view: &View) -> usize {
        let offset = view.offset.wrapping_mul(view.dtype.size() as isize);
        self.buffers[view.buffer.0].start.wrapping_add_signed(offset)
    }

    fn launch(&mut self, function: Function, blocks: usize) {
        if blocks > 0 {
            let kernel = self.compiled(function, blocks);
            self.program.launches.push(Launch::Kernel(kernel));
        }
    }

    fn compiled(&mut self, function: Function, blocks: usize) -> KernelLaunch {
        let (threads, (source, arguments)) = (function.threads(), function.finish());
        KernelLaunch { kernel: self.intern(source), blocks, threads, arguments, table: None }
    }

    fn intern(&mut self, source: Source) -> usize {
        let kernels = &mut self.program.kernels;
        kernels.iter().position(|known| *known == source).unwrap_or_else(|| {
            kernels.push(source);
            kernels.len() - 1
        })
    }
}
