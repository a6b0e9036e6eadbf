//! What a collective sends, and how long that takes.

use itertools::Itertools;

use super::{Cluster, Price, bytes, largest};
use crate::ir::{Op, Operator, Type};

pub(super) fn price(
    cluster: &Cluster,
    operator: &Operator,
    operand: &Type,
    result: &Type,
) -> Price {
    let (op, group) = (operator.op(), operator.group());
    let whole = |ranks: f64| match op {
        // Uneven parts are padded to the largest.
        Op::AllGather => bytes(operand) * ranks,
        Op::AllToAllV => bytes(operand).max(bytes(result)),
        _ => bytes(operand),
    };
    let passes = if op == Op::AllReduce { 2.0 } else { 1.0 };
    let spreads = group.parts().iter().map(|part| {
        (
            part.len(),
            part.iter().map(|rank| rank / cluster.gpus_per_node).sorted_unstable().dedup().count(),
        )
    });
    let times = spreads
        .dedup()
        .map(|(ranks, nodes)| time_us(cluster, op, passes, whole(ranks as f64), ranks, nodes));
    let ranks = largest(group.size());
    Price {
        time_us: times.fold(0.0, f64::max),
        wire_bytes: passes * whole(ranks) * (ranks - 1.0) / ranks,
        collectives: 1,
    }
}

/// For a tensor of `whole` bytes, on `ranks` GPUs that lie in `nodes` nodes.
fn time_us(cluster: &Cluster, op: Op, passes: f64, whole: f64, ranks: usize, nodes: usize) -> f64 {
    if ranks == 1 {
        return cluster.launch_us;
    }
    let others = |count: usize| (count - 1) as f64 / count as f64;
    let switch = cluster.switch_reduction.filter(|_| op == Op::AllReduce && ranks > 2);
    let channels = cluster.links.into_iter().chain(switch);
    let within = channels
        .map(|link| link.time_us(passes * whole * others(ranks)))
        .fold(f64::INFINITY, f64::min);
    if nodes == 1 {
        return within;
    }
    // An exchange leaves by each GPU's own port; the others cross once for a node, by all its ports.
    let ports = if matches!(op, Op::AllToAll | Op::AllToAllV) { 1 } else { ranks.div_ceil(nodes) };
    let across = passes * whole * others(nodes) / ports as f64 / (cluster.network.gb_per_s * 1e3);
    let hops = passes * f64::from(nodes.next_power_of_two().ilog2());
    hops * cluster.network.latency_us + within.max(cluster.links[0].latency_us + across)
}
