//! An all_reduce in one shot or two, in which a block takes a row at a time.
//!
//! In one shot each rank adds up whole rows. In two, it adds up its share of the columns or of the
//! rows, and then fetches the other shares. A row's sum is in registers when the epilogue begins.

use commsat_runtime::DType;
use commsat_runtime::plan::{Collective, Combine, PEER_ALIGNMENT, PeerKernel, Reduce, Share};
use itertools::Itertools;

use super::epilogue::{Epilogue, Tiling};
use super::{Mailbox, Published, resident};
use crate::program::source::{Function, emit};
use crate::program::{Argument, Builder, Transfer};

/// The longest row that a block's registers hold.
const MAX_WIDTH: usize = 16384;
/// With more rows than this, two blocks share a processor, so that one loads while the other reduces.
const FEW_ROWS: usize = 128;

impl Builder<'_> {
    pub(super) fn peer_all_reduce(
        &mut self,
        collective: &Collective,
        peer_kernel: &PeerKernel,
        how: Combine,
    ) -> Option<usize> {
        let Collective { members, input, out, .. } = collective;
        let (&width, dtype) = (input.shape.last()?, input.dtype);
        let suits = how == Combine::Reduce(Reduce::Sum)
            && matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
            && !input.is_empty()
            && width <= MAX_WIDTH;
        let is_alone = members.len() == 1;
        if !suits || (!is_alone && self.mailbox(collective).is_none()) {
            return None;
        }
        let rows = input.len() / width;
        let lanes = 1 << ((PEER_ALIGNMENT / dtype.size()) | width).trailing_zeros();
        let most = if rows <= FEW_ROWS { 1024 } else { 512 };
        let threads = (width / lanes).next_power_of_two().clamp(32, most);
        let tiling = Tiling { rows, width, lanes, threads };

        let mut function = resident("all_reduce", threads);
        emit!(function, "typedef i64 Index;");
        let epilogue = Epilogue::new(self, tiling, out, peer_kernel.epilogue);
        let mut blocks = rows;
        match self.mailbox(collective).filter(|_| !is_alone).cloned() {
            None => {
                let views = [input].into_iter().chain(&peer_kernel.stand_ins);
                let parts = views.map(|view| function.pointer(self, view)).join(", ");
                self.on_all_rows(&mut function, &epilogue, &summed(dtype, tiling, &parts));
            }
            Some(mailbox) if peer_kernel.share == Share::Whole => {
                let sum = self.send_to_inboxes(&mut function, collective, tiling, &mailbox);
                self.on_all_rows(&mut function, &epilogue, &sum);
            }
            Some(Mailbox { share, .. }) => {
                self.define_meeting(&mut function, collective);
                emit!(function, "meet();");
                let (own, stored) =
                    ((Published::Input, self.address(input)), format!("{dtype:?}::Stored"));
                let parts = self.peer_pointers(&mut function, collective, own, &stored);
                let sum = summed(dtype, tiling, &parts);
                let shares = self.peer_pointers(
                    &mut function,
                    collective,
                    (Published::Extra, share.start),
                    "char",
                );
                emit!(
                    function,
                    "const auto shares = [=](int peer) {{ return pick(peer, {shares}); }};"
                );
                let shared = epilogue.clone().shared_among(members.len(), share.len());
                if let Some(shared) = shared.filter(|_| peer_kernel.share == Share::Rows) {
                    blocks = rows.div_ceil(members.len());
                    self.on_own_rows(&mut function, &shared, members.len(), &sum);
                } else {
                    let sum = add_up_columns(&mut function, collective, tiling, &sum);
                    self.on_all_rows(&mut function, &epilogue, &sum);
                }
            }
        }
        let kernel = self.compiled(function, self.peer_access.blocks(collective, blocks, threads));
        self.transfers.push(Transfer::Kernel(kernel));
        Some(epilogue.steps())
    }

    /// `sum` is a CUDA expression for the sum of one `pack` of a `row`, as it is throughout.
    fn on_all_rows(&self, function: &mut Function, epilogue: &Epilogue, sum: &str) {
        let rows = epilogue.tiling.rows;
        emit!(function, "for (u64 row = blockIdx.x; row < {rows}; row += gridDim.x) {{");
        epilogue.generate(self, function, sum);
        emit!(function, "}}");
    }

    /// The ranks take the rows in turn. A block fetches only what the blocks that it meets have made.
    fn on_own_rows(&self, function: &mut Function, epilogue: &Epilogue, ranks: usize, sum: &str) {
        let rows = epilogue.tiling.rows;
        let (first, step) = (format!("u64(blockIdx.x) * {ranks}"), format!("gridDim.x * {ranks}"));
        emit!(function, "for (u64 row = {first} + position; row < {rows}; row += {step}) {{");
        epilogue.generate(self, function, sum);
        emit!(function, "}}");
        emit!(function, "meet();");
        emit!(function, "for (u64 first = {first}; first < {rows}; first += {step})");
        emit!(function, "for (int nth = 0; nth < {ranks}; ++nth)");
        emit!(function, "if (const u64 row = first + (position + nth) % {ranks}; row < {rows}) {{");
        epilogue.fetch(self, function);
        emit!(function, "}}");
    }

    /// Generates the sending half of a one-shot all_reduce, and returns the sum of what arrives.
    fn send_to_inboxes(
        &mut self,
        function: &mut Function,
        collective: &Collective,
        tiling: Tiling,
        Mailbox { calls, inboxes, .. }: &Mailbox,
    ) -> String {
        let (Tiling { rows, lanes, threads, .. }, packs) = (tiling, tiling.packs());
        let (dtype, ranks) = (collective.input.dtype, collective.members.len());
        self.define_position(function, collective);
        let (input, patience) =
            (function.pointer(self, &collective.input), self.patience(function));
        let calls = function.parameter("u64*", Argument::Address(*calls));
        let own = function.parameter("char*", Argument::Address(inboxes.start));
        let all =
            self.peer_pointers(function, collective, (Published::Extra, inboxes.start), "char");
        let arguments = format!("{calls}, {}, {}, {patience}", inboxes.len() / 2, rows * packs);
        emit!(function, "const Inboxes<{dtype:?}, {lanes}, {ranks}> inboxes({arguments});");
        emit!(function, "for (u64 row = blockIdx.x; row < {rows}; row += gridDim.x)");
        emit!(function, "for (int pack = threadIdx.x; pack < {packs}; pack += {threads})");
        emit!(function, "    inboxes.send({input}, row * {packs} + pack, position, {all});");
        format!("inboxes.sum({own}, row * {packs} + pack)")
    }
}

/// The sum of the tensors that `parts` point at.
fn summed(dtype: DType, Tiling { width, lanes, .. }: Tiling, parts: &str) -> String {
    format!("summed<{dtype:?}, {lanes}>(row * {width} + pack * {lanes}, {parts})")
}

/// Generates the reduce-scatter half of a two-shot all_reduce, and returns the sum from the shares.
fn add_up_columns(
    function: &mut Function,
    collective: &Collective,
    tiling: Tiling,
    sum: &str,
) -> String {
    let Tiling { rows, lanes, threads, .. } = tiling;
    let (packs, share) = (tiling.packs(), tiling.packs().div_ceil(collective.members.len()));
    emit!(function, "typedef Pack<{:?}::Stored, {lanes}> Sum;", collective.input.dtype);
    emit!(function, "for (u64 i = threadIdx.x;; i += {threads}) {{");
    emit!(function, "    const u64 row = blockIdx.x + i / {share} * gridDim.x;");
    emit!(function, "    const u32 pack = position * {share} + i % {share};");
    emit!(function, "    if (row >= {rows}) break;");
    emit!(
        function,
        "    if (pack < {packs}) ((Sum*)shares(position))[row * {share} + i % {share}] = {sum};"
    );
    emit!(function, "}}");
    emit!(function, "meet();");
    format!("((Sum*)shares(pack / {share}))[row * {share} + pack % {share}]")
}
