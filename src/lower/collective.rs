//! Collectives on any dimension and layout, as one exchange of contiguous memory each.
//!
//! The dimension along which the ranks' parts follow each other is the outermost of the node's
//! layout. An operand that already lies so is sent as it is.

use commsat_runtime::Number;
use commsat_runtime::plan::{
    Collective, CollectiveKind, PEER_ALIGNMENT, PeerKernel, Share, Splits, View, Work,
};

use super::builder::{Builder, Source, Value};
use super::vocabulary;
use crate::ir::{CollectiveOp, NodeId, Op, Operator};

impl Builder<'_> {
    /// Launches a collective, and returns where its result will arrive.
    pub(super) fn collective(&mut self, id: NodeId, op: CollectiveOp) -> View {
        use CollectiveOp::*;
        let node = &self.graph[id];
        let (operator, operand) = (&node.operator, self.value(node.operands[0]));
        let members = operator.group().peers(self.rank);
        let combine = || vocabulary::combine(operator.reduce_op());
        let kind = match op {
            AllGather => return self.all_gather(id, &operand),
            AllToAll => return self.all_to_all(id),
            Permute => return self.permute(id, &operand),
            AllReduce => CollectiveKind::AllReduce(combine()),
            ReduceScatter => CollectiveKind::ReduceScatter(combine()),
            Broadcast => CollectiveKind::Broadcast { root: self.size(id, Operator::root) },
            AllToAllV => {
                let (rows, width) =
                    (operator.send(), operand.view.shape[1..].iter().product::<usize>());
                let sent = |&from: &usize| {
                    rows.iter().map(|rows| vocabulary::size(rows, from) * width).collect()
                };
                CollectiveKind::AllToAll { counts: members.iter().map(sent).collect() }
            }
            AllToAllVDev => {
                let [send, receive] =
                    [1, 2].map(|i| self.dense(&self.value(node.operands[i]), &[0]));
                let padded = operator.padded();
                CollectiveKind::AllToAllOnDevice(Splits { send, receive, padded }.into())
            }
        };
        let order = &self.layouts[id];
        let (input, out) = (self.dense(&operand, order), self.allocate(id));
        self.exchange(id, kind, input.permute(order), &out);
        out
    }

    /// `out` is in the node's layout.
    fn exchange(&mut self, id: NodeId, kind: CollectiveKind, mut input: View, out: &View) {
        let operator = &self.graph[id].operator;
        let (members, shots) = (operator.group().peers(self.rank).to_vec(), operator.shots());
        let row_bytes = input.shape.last().unwrap_or(&1) * input.dtype.size();
        let is_whole = shots == 1 && row_bytes.is_multiple_of(size_of::<u32>());
        let share =
            if is_whole || operator.op() != Op::AllReduce { Share::Whole } else { Share::Columns };
        let overlaps = self.awaited.contains(&id);
        let peer_kernel = (shots > 0).then(|| PeerKernel { share, overlaps, ..Default::default() });
        if shots > 0 && input.offset * input.dtype.size() as isize % PEER_ALIGNMENT as isize != 0 {
            let aligned =
                self.buffer(input.dtype, &input.shape, &Vec::from_iter(0..input.shape.len()));
            self.copy(&std::mem::replace(&mut input, aligned.clone()).into(), &aligned);
        }
        let out = out.permute(&self.layouts[id]);
        self.step(Work::Collective(Collective { members, kind, input, out, peer_kernel }));
    }

    /// The sizes of the parts of a gather, along its dimension.
    fn parts(&self, id: NodeId) -> Vec<usize> {
        let node = &self.graph[id];
        let size = &self.graph[node.operands[0]].ty.shape()[self.layouts[id][0]];
        let peers = node.operator.group().peers(self.rank);
        peers.iter().map(|&rank| vocabulary::size(size, rank)).collect()
    }

    /// Shorter parts are sent at the length of the longest.
    fn all_gather(&mut self, id: NodeId, operand: &Value) -> View {
        let (order, sizes) = (&self.layouts[id], self.parts(id));
        let (dim, dtype) = (order[0], operand.view.dtype);
        let (own, longest) = (operand.view.shape[dim], sizes.iter().copied().max().unwrap_or(0));
        let with_size = |size| operand.view.slice(dim, 0, size, 1).shape;

        let input = if own == longest {
            self.dense(operand, order)
        } else {
            let padded = self.buffer(dtype, &with_size(longest), order);
            let zero = Source::Constant(Number::Int(0));
            let zeros = Value::generated(zero, dtype, &with_size(longest - own));
            self.join(&[operand.clone(), zeros], dim, &padded);
            padded
        };
        let gathered = self.buffer(dtype, &with_size(longest * sizes.len()), order);
        self.exchange(id, CollectiveKind::AllGather, input.permute(order), &gathered);
        gathered
    }

    /// The result of a collective that is done, from what `arrived`: a gather's padding is trimmed.
    pub(super) fn unpack(&mut self, id: NodeId, arrived: View) -> View {
        if self.graph[id].op() != Op::AllGather {
            return arrived;
        }
        let (dim, sizes) = (self.layouts[id][0], self.parts(id));
        let longest = sizes.iter().copied().max().unwrap_or(0);
        // If only the last parts are short, as after `torch.chunk`, a slice removes the padding.
        if sizes.iter().skip_while(|&&size| size == longest).skip(1).all(|&size| size == 0) {
            return arrived.slice(dim, 0, sizes.iter().sum(), 1);
        }
        let part = |(position, &size)| arrived.slice(dim, position * longest, size, 1).into();
        let out = self.allocate(id);
        self.join(&Vec::from_iter((0_usize..).zip(&sizes).map(part)), dim, &out);
        out
    }

    /// An all_to_all in which a rank sends all or nothing.
    fn permute(&mut self, id: NodeId, operand: &Value) -> View {
        let (operator, order) = (&self.graph[id].operator, &self.layouts[id]);
        let (members, len) = (operator.group().peers(self.rank), operand.view.len());
        let count = |from, to| if operator.sender_to(to) == Some(from) { len } else { 0 };
        let sent = |&from: &usize| members.iter().map(|&to| count(from, to)).collect();
        let counts: Vec<Vec<usize>> = members.iter().map(sent).collect();

        let nothing = self.buffer(operand.view.dtype, &[0], &[0]);
        let sends = counts[operator.group().position(self.rank)].contains(&len);
        let input = if sends { self.dense(operand, order).permute(order) } else { nothing.clone() };
        let (out, receives) = (self.allocate(id), operator.sender_to(self.rank).is_some());
        if !receives {
            let zero = Source::Constant(Number::Int(0));
            self.copy(&Value::generated(zero, out.dtype, &out.shape), &out);
        }
        self.step(Work::Collective(Collective {
            members: members.to_vec(),
            kind: CollectiveKind::AllToAll { counts },
            input,
            out: if receives { out.permute(order) } else { nothing },
            peer_kernel: None,
        }));
        out
    }

    /// Lays the shares out one after another, each in the layout of the result.
    fn all_to_all(&mut self, id: NodeId) -> View {
        let node = &self.graph[id];
        let (dim, count) =
            (node.operator.split_dim(), node.operator.group().peers(self.rank).len());
        let mut shares = self.value(node.operands[0]);
        let share = shares.view.shape[dim] / count;
        let between = shares.view.strides[dim] * share as isize;
        shares.view = shares.view.slice(dim, 0, share, 1).repeat(0, count);
        shares.view.strides[0] = between;

        let order =
            Vec::from_iter([0].into_iter().chain(self.layouts[id].iter().map(|dim| dim + 1)));
        let (input, out) = (self.dense(&shares, &order), self.allocate(id));
        let counts = vec![vec![input.len() / count; count]; count];
        self.exchange(id, CollectiveKind::AllToAll { counts }, input.permute(&order), &out);
        out
    }
}
