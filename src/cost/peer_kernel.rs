//! What a collective costs as a peer kernel, which reads the other ranks' memory directly.
//!
//! These prices are modelled from the cluster's links, and have not been checked on several GPUs.

use super::collective::{Kind, nodes_spanned};
use super::{Cluster, Price, bytes, elements, largest};
use crate::ir::{Op, Operator, Type};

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

    /// What is saved if `operator` takes a norm as its epilogue, which would else be two kernels.
    /// One reads the sum. The other reads the rows again, as f32 that narrow floats are written to.
    pub(super) fn epilogue_saving_us(&self, operator: &Operator, sum: &Type) -> f64 {
        if operator.op() != Op::AllReduce || !self.runs_peer_kernel(operator) {
            return 0.0;
        }
        let wide = elements(sum.shape()) * size_of::<f32>() as f64;
        let again = if bytes(sum) < wide { 2.0 * wide } else { wide };
        self.gpu.streaming_us(bytes(sum)) + self.gpu.streaming_us(again)
    }

    /// The price of a peer kernel on an operand of `sent` bytes.
    pub(super) fn peer_kernel_price(&self, operator: &Operator, kind: Kind, sent: f64) -> Price {
        let (shots, ranks) = (operator.shots(), largest(operator.group().size()));
        let wire_bytes = match (kind, shots) {
            (Kind::AllReduce, 1) => sent * (ranks - 1.0),
            _ => kind.wire_bytes(sent, ranks),
        };
        // The ranks meet twice, each time by a fence and a flag, and each shot waits for its first load.
        let latency_us = 2.0 * self.link.ring_hop_us.simple + shots as f64 * self.link.message_us;
        let transfer_us = wire_bytes / (READ_EFFICIENCY * self.link.gb_per_s * 1e3);
        let time_us = self.gpu.launch_us + latency_us + transfer_us;
        Price { time_us, wire_bytes, collectives: 1 }
    }
}
