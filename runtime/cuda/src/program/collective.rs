//! Collectives as NCCL calls, with kernels around the reductions that NCCL cannot do as they are.

use commsat_runtime::plan::{
    Binary, Collective, CollectiveKind, Combine, ExprId, Kernel, Reduce, View,
};
use commsat_runtime::{DType, Number};

use super::{Builder, Group, Launch, Transfer};
use crate::api::nccl::{Call, CallKind, Reduction};

impl Builder<'_> {
    /// Launches a collective, and returns how many of the following steps were fused into it.
    pub(super) fn collective(&mut self, collective: &Collective, awaited_later: bool) -> usize {
        let scratch_start = self.scratch_end;
        let (epilogue, after) = match self.peer_kernel(collective) {
            Some(epilogue) => (epilogue, None),
            None => (0, self.by_nccl(collective)),
        };
        // Scratch lasts for one step, so a collective that uses it cannot be left running.
        let overlaps = awaited_later && epilogue == 0 && self.scratch_end == scratch_start;
        let (name, transfers) = (collective.kind.name(), std::mem::take(&mut self.transfers));
        self.program.launches.push(Launch::Collective { name, transfers, overlaps });
        after.iter().for_each(|kernel| self.kernel(kernel));
        self.collectives += 1;
        epilogue
    }

    /// Returns the kernel that must follow, if any.
    fn by_nccl(&mut self, collective: &Collective) -> Option<Kernel> {
        let Collective { members, kind, input, out, .. } = collective;
        let flat = |view: &View| view.reshape(&[view.len()]).expect("it is contiguous");
        let (input, out) = (&flat(input), &flat(out));
        let exchanges = matches!(kind, CollectiveKind::AllToAll { .. });
        if members.len() == 1 || (input.is_empty() && !exchanges) {
            if self.address(input) != self.address(out) {
                self.kernel(&Kernel::copy(input, out));
            }
            return None;
        }
        let call = match *kind {
            CollectiveKind::AllGather => CallKind::AllGather,
            CollectiveKind::Broadcast { root } => CallKind::Broadcast { root },
            CollectiveKind::AllToAll { ref counts } => {
                let (own, size) = (self.position(collective), out.dtype.size());
                let sizes =
                    (0..members.len()).map(|i| (counts[own][i] * size, counts[i][own] * size));
                CallKind::AllToAll(sizes.collect())
            }
            CollectiveKind::AllReduce(Combine::Reduce(how))
            | CollectiveKind::ReduceScatter(Combine::Reduce(how))
                if matches!(how, Reduce::And | Reduce::Or | Reduce::Xor) =>
            {
                return Some(self.reduce_bits(collective, how, input, out));
            }
            CollectiveKind::AllReduce(how) => {
                return self.reduce(collective, CallKind::AllReduce, how, input, out);
            }
            CollectiveKind::ReduceScatter(how) => {
                return self.reduce(collective, CallKind::ReduceScatter, how, input, out);
            }
            CollectiveKind::AllToAllOnDevice(_) => unreachable!("it is always a kernel"),
        };
        self.call(collective, call, input, out);
        None
    }

    pub(super) fn position(&self, collective: &Collective) -> usize {
        collective.position(self.plan.rank).expect("a valid plan's rank is in its groups")
    }

    pub(super) fn call(
        &mut self,
        collective: &Collective,
        kind: CallKind,
        input: &View,
        out: &View,
    ) {
        let bytes = |view: &View| match view.len() * view.dtype.size() {
            0 => 0..0,
            len => self.address(view)..self.address(view) + len,
        };
        let call = Call { kind, input: bytes(input), out: bytes(out) };
        let (members, position) = (&collective.members, self.position(collective));
        let groups = &mut self.program.groups;
        let group =
            groups.iter().position(|group| group.members == *members).unwrap_or_else(|| {
                groups.push(Group {
                    members: members.clone(),
                    position,
                    first_use: self.collectives,
                });
                groups.len() - 1
            });
        self.transfers.push(Transfer::Nccl(group, call));
    }

    /// NCCL has no bitwise reductions, so it only brings the parts, and a kernel combines them.
    fn reduce_bits(
        &mut self,
        collective: &Collective,
        how: Reduce,
        input: &View,
        out: &View,
    ) -> Kernel {
        let (count, bytes) = (collective.members.len(), out.len() * out.dtype.size());
        let parts = self.scratch(out.dtype, &[count, out.len()]);
        let kind = match collective.kind {
            CollectiveKind::AllReduce(_) => CallKind::AllGather,
            _ => CallKind::AllToAll(vec![(bytes, bytes); count]),
        };
        self.call(collective, kind, input, &parts);
        let mut kernel = Kernel::new(&parts.shape);
        kernel.reduced[0] = true;
        let part = kernel.load(&parts);
        kernel.reduce(how, part, out);
        kernel
    }

    fn reduce(
        &mut self,
        collective: &Collective,
        kind: fn(Reduction) -> CallKind,
        how: Combine,
        input: &View,
        out: &View,
    ) -> Option<Kernel> {
        let dtype = out.dtype;
        if let Some(reduction) = Reduction::new(dtype, how) {
            self.call(collective, kind(reduction), input, out);
            return None;
        }
        let keyed = match how {
            Combine::Reduce(reduce @ (Reduce::Max | Reduce::Min)) if dtype.is_float() => {
                Some(reduce)
            }
            _ => None,
        };
        let wire = match keyed {
            Some(_) if dtype.size() != 2 => signed(dtype),
            None if dtype.is_float() => DType::F32,
            _ => DType::I32,
        };
        let reduction = Reduction::new(wire, how).expect("NCCL can reduce the substitute");
        let (sent, received) = (self.scratch(wire, &input.shape), self.scratch(wire, &out.shape));
        let (before, after) = match keyed {
            Some(reduce) => (to_keys(reduce, input, &sent), from_keys(&received, out)),
            None => (Kernel::copy(input, &sent), Kernel::copy(&received, out)),
        };
        self.kernel(&before);
        self.call(collective, kind(reduction), &sent, &received);
        Some(after)
    }
}

/// Maps floats to integers of the same order, with NaN as the key that wins `reduce`.
fn to_keys(reduce: Reduce, floats: &View, keys: &View) -> Kernel {
    let (mut kernel, bits) = (Kernel::new(&floats.shape), signed(floats.dtype));
    let (value, raw) = (kernel.load(floats), kernel.load(&View { dtype: bits, ..floats.clone() }));
    let is_nan = kernel.binary(Binary::Ne, value, value);
    let key = flip_negative(&mut kernel, raw, bits);
    let opposite = if reduce == Reduce::Max { Reduce::Min } else { Reduce::Max };
    let winner = kernel.constant(bits, opposite.identity(bits));
    let key = kernel.select(is_nan, winner, key);
    kernel.store(key, keys);
    kernel
}

/// The least and the greatest key both turn back into a NaN.
fn from_keys(keys: &View, floats: &View) -> Kernel {
    let (mut kernel, bits) = (Kernel::new(&floats.shape), signed(floats.dtype));
    let key = kernel.load(keys);
    let raw = flip_negative(&mut kernel, key, bits);
    kernel.store(raw, &View { dtype: bits, ..floats.clone() });
    kernel
}

/// Converts between sign-and-magnitude order and two's complement order, in either direction.
fn flip_negative(kernel: &mut Kernel, value: ExprId, bits: DType) -> ExprId {
    let zero = kernel.constant(bits, Number::Int(0));
    let magnitude = kernel.constant(bits, Reduce::Min.identity(bits));
    let negative = kernel.binary(Binary::Lt, value, zero);
    let flipped = kernel.binary(Binary::Xor, value, magnitude);
    kernel.select(negative, flipped, value)
}

/// The signed integer of the same size.
fn signed(dtype: DType) -> DType {
    match dtype.size() {
        8 => DType::I64,
        4 => DType::I32,
        2 => DType::I16,
        _ => DType::I8,
    }
}
