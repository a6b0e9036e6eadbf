//! An all_reduce in one shot or two, in which a block takes a row at a time.
//!
//! In one shot each rank adds up whole rows. In two, it adds up its share of the columns, and then
//! fetches the other shares. Either way the row ends in registers, where the epilogue finds it.

use commsat_runtime::DType;
use commsat_runtime::plan::{Collective, Combine, PEER_ALIGNMENT, PeerKernel, Reduce};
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

        let mut function = resident(threads);
        emit!(function, "typedef i64 Index;");
        let epilogue = Epilogue::new(self, tiling, out, peer_kernel.epilogue);
        let stored = format!("{dtype:?}::Stored");
        let parts = if is_alone {
            let views = [input].into_iter().chain(&peer_kernel.stand_ins);
            let addresses = views.map(|view| Argument::Address(self.address(view)));
            addresses.map(|address| function.parameter(&format!("{stored}*"), address)).join(", ")
        } else {
            self.define_meeting(&mut function, collective);
            emit!(function, "meet();");
            let own = (Published::Input, self.address(input));
            self.peer_pointers(&mut function, collective, own, &stored)
        };
        let mut sum =
            format!("summed<{dtype:?}, {lanes}>(row * {width} + pack * {lanes}, {parts})");
        if peer_kernel.two_shot && !is_alone {
            sum = self.add_up_share(&mut function, collective, tiling, &sum);
        }
        emit!(function, "for (u64 row = blockIdx.x; row < {rows}; row += gridDim.x) {{");
        epilogue.generate(self, &mut function, &sum);
        emit!(function, "}}");
        // No rank may overwrite an input that a peer still reads. Two-shot already ensures that.
        if !peer_kernel.two_shot && !is_alone {
            emit!(function, "meet();");
        }
        let kernel = self.compiled(function, self.peer_access.grid(rows, threads));
        self.transfers.push(Transfer::Kernel(kernel));
        Some(epilogue.steps())
    }

    /// Generates the reduce-scatter half of a two-shot all_reduce. `sum` and the result are both
    /// CUDA expressions for the sum of one `pack` of a `row`.
    fn add_up_share(
        &mut self,
        function: &mut Function,
        collective: &Collective,
        tiling: Tiling,
        sum: &str,
    ) -> String {
        let Tiling { rows, lanes, threads, .. } = tiling;
        let (packs, share) = (tiling.packs(), tiling.packs().div_ceil(collective.members.len()));
        let &Mailbox { share: own, .. } = self.mailbox(collective).expect("the members meet");
        let pack = format!("Pack<{:?}::Stored, {lanes}>", collective.input.dtype);
        let shares = self.peer_pointers(function, collective, (Published::Extra, own), &pack);
        emit!(function, "for (u64 i = threadIdx.x;; i += {threads}) {{");
        emit!(function, "    const u64 row = blockIdx.x + i / {share} * gridDim.x;");
        emit!(function, "    const u32 pack = position * {share} + i % {share};");
        emit!(function, "    if (row >= {rows}) break;");
        emit!(
            function,
            "    if (pack < {packs}) pick(position, {shares})[row * {share} + i % {share}] = {sum};"
        );
        emit!(function, "}}");
        emit!(function, "meet();");
        format!("pick(pack / {share}, {shares})[row * {share} + pack % {share}]")
    }
}
