//! An all_to_all in which each rank fetches its rows itself.

use commsat_runtime::DType;
use commsat_runtime::plan::{Collective, PEER_ALIGNMENT, Splits, View};
use itertools::Itertools;

use super::{Published, resident};
use crate::api::nccl::CallKind;
use crate::program::source::{Function, emit};
use crate::program::{Argument, Builder, Transfer, UnsizedCall};

const THREADS: usize = 512;
/// A block copies this much at once, because `stream` keeps four reads per thread in flight.
const TILE_UNITS: usize = 4 * THREADS;

/// A tensor as rows of the widest units in which they can be copied.
struct Rows {
    unit: &'static str,
    width: usize,
}

impl Rows {
    fn of(row_bytes: usize) -> Self {
        let log = (row_bytes | PEER_ALIGNMENT).trailing_zeros() as usize;
        Self { unit: ["u8", "u16", "u32", "uint2", "uint4"][log], width: row_bytes >> log }
    }
}

impl Builder<'_> {
    /// Each rank's tensor is one row for each member.
    pub(super) fn peer_all_to_all(
        &mut self,
        collective: &Collective,
        counts: &[Vec<usize>],
    ) -> Option<()> {
        let count = counts.iter().flatten().all_equal_value().ok()?;
        self.mailbox(collective)?;
        let (rows, mut function) =
            (Rows::of(count * collective.out.dtype.size()), resident("all_to_all", THREADS));
        self.define_meeting(&mut function, collective);
        self.define_peers(
            &mut function,
            collective,
            Published::Input,
            &collective.input,
            rows.unit,
        );
        emit!(function, "meet();");
        emit!(function, "const auto part = [=](int) {{ return Rows{{position, 1}}; }};");
        self.fetch(function, collective, &rows, counts.len());
        Some(())
    }

    pub(super) fn all_to_all_on_device(&mut self, collective: &Collective, splits: &Splits) {
        let Collective { members, input, out, .. } = collective;
        let row_bytes = input.shape[1..].iter().product::<usize>() * input.dtype.size();
        if members.len() > 1 && self.mailbox(collective).is_none() {
            return self.all_to_all_by_host(collective, splits, row_bytes);
        }
        let (rows, mut function) = (Rows::of(row_bytes), resident("all_to_all", THREADS));
        self.define_meeting(&mut function, collective);
        self.define_peers(&mut function, collective, Published::Input, input, rows.unit);
        self.define_peers(&mut function, collective, Published::Extra, &splits.send, "i64");
        if self.mailbox(collective).is_some() {
            emit!(function, "meet();");
        }
        self.define_parts(&mut function, collective, splits);
        self.fetch(function, collective, &rows, out.shape[0]);
    }

    /// Where the members cannot map each other, they gather their tables. A kernel checks those and
    /// clears the result, and then the host has NCCL send each member its rows.
    fn all_to_all_by_host(&mut self, collective: &Collective, splits: &Splits, row_bytes: usize) {
        let Collective { members, input, out, .. } = collective;
        let (ranks, position) = (members.len(), self.position(collective));
        let tables = self.scratch(DType::I64, &[ranks, ranks]);
        self.call(collective, CallKind::AllGather, &splits.send, &tables);
        let Some(&Transfer::Nccl(group, ref gather)) = self.transfers.last() else {
            unreachable!("it has just been added")
        };
        let call = UnsizedCall {
            tables: gather.out.clone(),
            ranks,
            position,
            row_bytes,
            input: (self.address(input), input.shape[0]),
            out: (self.address(out), out.shape[0]),
        };

        let (Rows { unit, width }, mut function) =
            (Rows::of(row_bytes), resident("all_to_all", THREADS));
        self.define_meeting(&mut function, collective);
        let first = function.parameter("i64*", Argument::Address(self.address(&tables)));
        emit!(function, "const auto send = [=](int peer) {{ return {first} + peer * {ranks}; }};");
        self.define_parts(&mut function, collective, splits);
        let (to, len) = (Argument::Address(self.address(out)), out.shape[0] * width);
        let to = function.parameter(&format!("{unit}*"), to);
        emit!(function, "const auto write = [=](i64 i, {unit} x) {{ {to}[i] = x; }};");
        emit!(function, "stream({len}ll, [](i64) {{ return {unit}{{}}; }}, write);");
        let blocks = self.peer_access.grid(len.div_ceil(TILE_UNITS), THREADS);
        let kernel = self.compiled(function, blocks);
        self.transfers.extend([Transfer::Kernel(kernel), Transfer::Unsized(group, call)]);
    }

    /// Checks the tables that `send(peer)` points at, and defines `part(peer)`.
    fn define_parts(&self, function: &mut Function, collective: &Collective, splits: &Splits) {
        let Collective { members, input, out, .. } = collective;
        let receive = function.parameter("i64*", Argument::Address(self.address(&splits.receive)));
        let (ranks, height, capacity) = (members.len(), input.shape[0], out.shape[0]);
        let (padded, fault) = (splits.padded, function.fault(self));
        let arguments =
            format!("send, {receive}, {height}, {padded}, {capacity}, position, {fault}");
        emit!(function, "const Rows* parts = read_splits<{ranks}>({arguments});");
        emit!(function, "const auto part = [=](int peer) {{ return parts[peer]; }};");
    }

    /// Defines `tensor(peer)` or `send(peer)`, which points at that member's `view`.
    fn define_peers(
        &mut self,
        function: &mut Function,
        collective: &Collective,
        what: Published,
        view: &View,
        c_type: &str,
    ) {
        let pointer = if self.mailbox(collective).is_some() {
            let own = (what, self.address(view));
            format!("pick(peer, {})", self.peer_pointers(function, collective, own, c_type))
        } else {
            // The group has no other member.
            function.parameter(&format!("{c_type}*"), Argument::Address(self.address(view)))
        };
        let name = if matches!(what, Published::Input) { "tensor" } else { "send" };
        emit!(function, "const auto {name} = [=](int peer) {{ return {pointer}; }};");
    }

    /// The final barrier keeps a rank from overwriting data that a peer still reads.
    fn fetch(
        &mut self,
        mut function: Function,
        collective: &Collective,
        rows: &Rows,
        capacity: usize,
    ) {
        let (Rows { unit, width }, ranks) = (rows, collective.members.len());
        let out = Argument::Address(self.address(&collective.out));
        let out = function.parameter(&format!("{unit}*"), out);
        emit!(function, "fetch<{ranks}>({out}, {capacity}, {width}, position, tensor, part);");
        if self.mailbox(collective).is_some() {
            emit!(function, "meet();");
        }
        let blocks =
            self.peer_access.blocks(collective, (capacity * width).div_ceil(TILE_UNITS), THREADS);
        let kernel = self.compiled(function, blocks);
        self.transfers.push(Transfer::Kernel(kernel));
    }
}
