//! What a launch costs, with all that is fused into it.

use itertools::Itertools;

use super::{Cluster, Price, bytes, kernel_us};
use crate::ir::{Class, Graph, Launch, NodeId, Op, Type};

impl Cluster {
    /// `homes` is what [`homes`] gives for `graph`.
    pub fn launch_price(&self, graph: &Graph, launch: &Launch, homes: &[Option<NodeId>]) -> Price {
        let node = &graph[launch.nodes[0]];
        let size = |id: &NodeId| bytes(&graph[*id].ty);
        if let [collective, epilogue @ ..] = &launch.parts[..] {
            let price = |part| self.launch_price(graph, part, homes);
            let alone = price(collective);
            if !self.runs_peer_kernel(&node.operator) {
                let epilogue_us: f64 = epilogue.iter().map(|part| price(part).time_us).sum();
                return Price { time_us: alone.time_us + epilogue_us, ..alone };
            }
            let is_result = |id: &&NodeId| launch.writes.contains(id);
            let written = launch.epilogue_traffic.iter().filter(is_result).map(size).sum();
            let read = launch.epilogue_traffic.iter().map(size).sum::<f64>() - written;
            match launch.shares_rows {
                true => self.with_shared_epilogue(alone, node, read, written),
                false => {
                    Price { time_us: alone.time_us + self.epilogue_us(read + written), ..alone }
                }
            }
        } else if node.op().is(Class::Pointwise) || node.op().is(Class::Reduction) {
            // A broadcast operand is read once, and a generated one is not read at all.
            let read = |id: &NodeId| homes[id.0].map_or(0.0, |home| size(&home).min(size(id)));
            let traffic = launch.reads.iter().map(read).chain(launch.writes.iter().map(size)).sum();
            Price { time_us: self.fused_us(graph, &launch.nodes, traffic), ..Price::default() }
        } else if node.op().multiplies_matrices() && node.symmetry.mirrors() {
            self.symmetric_price(&node.operator, &operand_types(graph, launch.nodes[0]), &node.ty)
        } else {
            self.price(&node.operator, &operand_types(graph, launch.nodes[0]), &node.ty)
        }
    }

    /// What `launch` saves by running in the kernel of an `earlier` one that it is like, as the
    /// updates of an optimizer do. It must not depend on that one.
    pub fn shared_launch_saving_us(&self, graph: &Graph, earlier: &Launch, launch: &Launch) -> f64 {
        let outline = |launch: &Launch| {
            launch.nodes.iter().map(|&id| (graph[id].op(), &graph[id].ty)).collect_vec()
        };
        let is_pointwise = launch.nodes.iter().all(|&id| graph[id].op().is(Class::Pointwise));
        let shares = is_pointwise && self.costs.is_empty() && outline(earlier) == outline(launch);
        if shares { self.gpu.launch_us } else { 0.0 }
    }

    /// The time of one kernel that computes `members` and moves `traffic` bytes. Where the user
    /// overrides costs, it is that of the most expensive member.
    fn fused_us(&self, graph: &Graph, members: &[NodeId], traffic: f64) -> f64 {
        let predicted_us = kernel_us(self, traffic);
        if self.costs.is_empty() {
            return predicted_us;
        }
        let member_us = |&id: &NodeId| {
            self.costs.time_us(&graph[id].operator, &operand_types(graph, id), predicted_us)
        };
        members.iter().map(member_us).fold(0.0, f64::max)
    }
}

fn operand_types(graph: &Graph, id: NodeId) -> Vec<&Type> {
    graph[id].operands.iter().map(|&operand| &graph[operand].ty).collect_vec()
}

/// For each node, the node whose memory holds it, unless it is generated where it is used.
pub(crate) fn homes(graph: &Graph) -> Vec<Option<NodeId>> {
    let mut homes = Vec::<Option<NodeId>>::with_capacity(graph.len());
    for (id, node) in graph.nodes() {
        let op = node.op();
        homes.push(if op.is(Class::View) || op.is(Class::Generator) || op == Op::Wait {
            node.operands.first().and_then(|base| homes[base.0])
        } else {
            Some(id)
        });
    }
    homes
}
