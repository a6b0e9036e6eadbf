//! What a collective costs as a peer kernel, which reads the other ranks' memory directly.
//!
//! These prices are modelled from the cluster's links, and have not been checked on several GPUs.

use super::collective::{Kind, nodes_spanned};
use super::{Cluster, Price, bytes, largest};
use crate::ir::{Node, Op, Operator, Type};

/// The share of a link that loads sustain, since each also sends a request the other way.
const READ_EFFICIENCY: f64 = 0.9;

/// The most ranks that such a kernel reads from.
const MAX_RANKS: usize = 8;

impl Cluster {
    /// Whether `operator` asks for such a kernel, among ranks that can map each other's memory.
    /// Prices that the user gives stand for NCCL's, and leave nothing to compare one with.
    pub fn runs_peer_kernel(&self, operator: &Operator) -> bool {
        // The links that keep 128-byte stores whole are NVLink. Over PCIe such loads do not pay.
        let has_nvlink = self.link.ring_hop_us.ll128.is_some();
        let is_near = |part: &Vec<usize>| {
            part.len() <= MAX_RANKS && nodes_spanned(part, self.gpus_per_node) == 1
        };
        operator.shots() > 0
            && self.target.peer_kernels
            && has_nvlink
            && self.costs.of(operator.op()).is_none()
            && operator.group().parts().iter().all(is_near)
    }

    /// What an epilogue that moves `traffic` bytes adds to its kernel, if the wire hides none of it.
    pub fn epilogue_us(&self, traffic: f64) -> f64 {
        self.gpu.streaming_us(traffic) - self.gpu.launch_us
    }

    /// The price of a two-shot `sum` whose ranks each run the epilogue on their share of the rows.
    /// Its second shot moves the bytes that the epilogue has `written` instead of the sum.
    pub(super) fn with_shared_epilogue(
        &self,
        alone: Price,
        sum: &Node,
        read: f64,
        written: f64,
    ) -> Price {
        let ranks = largest(sum.operator.group().size());
        let saved = (bytes(&sum.ty) - written) * (ranks - 1.0) / ranks;
        let time_us =
            alone.time_us - self.peer_us(saved) + self.epilogue_us(read / ranks + written);
        Price { time_us, wire_bytes: alone.wire_bytes - saved, ..alone }
    }

    /// What is saved if `operator` takes a norm as its epilogue: a kernel that reads the sum. Only
    /// that is counted, so that NCCL wins wherever it would beside the best separate norm.
    pub(super) fn epilogue_saving_us(&self, operator: &Operator, sum: &Type) -> f64 {
        let is_fused = operator.op() == Op::AllReduce && self.runs_peer_kernel(operator);
        if is_fused { self.gpu.streaming_us(bytes(sum)) } else { 0.0 }
    }

    /// The price of a peer kernel on an operand of `sent` bytes.
    pub(super) fn peer_kernel_price(&self, operator: &Operator, kind: Kind, sent: f64) -> Price {
        let (shots, ranks) = (operator.shots(), largest(operator.group().size()));
        let (hop_us, message_us) = (self.link.ring_hop_us.simple, self.link.message_us);
        let (wire_bytes, fixed_us) = if (kind, shots) == (Kind::AllReduce, 1) {
            // The data is its own flag, so the ranks never meet. Each reads and clears what arrives.
            let inbox_us = self.epilogue_us(2.0 * ranks * sent);
            (sent * (ranks - 1.0), self.link.ring_hop_us.ll + message_us + inbox_us)
        } else {
            // The ranks meet twice, each time by a fence and a flag, and each shot waits for its first load.
            let copy_us =
                if self.target.as_operators { self.gpu.streaming_us(2.0 * sent) } else { 0.0 };
            (kind.wire_bytes(sent, ranks), 2.0 * hop_us + shots as f64 * message_us + copy_us)
        };
        let time_us = self.gpu.launch_us + fixed_us + self.peer_us(wire_bytes);
        Price { time_us, wire_bytes, collectives: 1 }
    }

    fn peer_us(&self, wire_bytes: f64) -> f64 {
        wire_bytes / (READ_EFFICIENCY * self.link.gb_per_s * 1e3)
    }
}
