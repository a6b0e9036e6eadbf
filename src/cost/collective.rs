//! What a collective sends, and between which nodes. Knows nothing of how it travels.

use std::fmt;

use itertools::Itertools;

use super::algorithm::{Route, fastest};
use super::cluster::Library;
use super::{Cluster, Price, bytes, largest};
pub(crate) use crate::ir::Transfer as Kind;
use crate::ir::{CollectiveOp, Op, Operator, Type};

impl Kind {
    /// How often each byte goes round a ring.
    pub(super) fn passes(self) -> f64 {
        if self == Self::AllReduce { 2.0 } else { 1.0 }
    }

    /// What one of `ranks` sends of a tensor of `whole` bytes.
    pub fn wire_bytes(self, whole: f64, ranks: f64) -> f64 {
        self.passes() * whole * (ranks - 1.0) / ranks
    }
}

/// A collective on `ranks` GPUs that lie in `nodes` nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Collective {
    pub kind: Kind,
    pub ranks: usize,
    pub nodes: usize,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        let Self { kind, ranks, nodes } = *self;
        write!(
            f,
            "{} on {ranks} rank{} in {nodes} node{}",
            kind.name(),
            plural(ranks),
            plural(nodes)
        )
    }
}

impl Cluster {
    /// What the user's table of costs says of every collective of this `kind`.
    pub fn given_route(&self, kind: Kind) -> Option<Route> {
        self.costs.of(kind.op()).map(|time_us| Route::plain("overridden", time_us))
    }

    /// How long `collective` takes for a tensor of `whole` bytes, before any override.
    pub fn route(&self, collective: Collective, whole: f64) -> Route {
        let model = |bytes| fastest(self, collective, bytes);
        match self.measured.iter().find(|curve| curve.collective() == collective) {
            Some(curve) => {
                Route::plain("measured", curve.time_us(whole, |bytes| model(bytes).time_us))
            }
            None => model(whole),
        }
    }
}

pub(super) fn price(
    cluster: &Cluster,
    kind: Kind,
    operator: &Operator,
    operands: &[&Type],
    result: &Type,
) -> Price {
    use CollectiveOp::*;
    let (sent, ranks) = (bytes(operands[0]), largest(operator.group().size()));
    if cluster.runs_peer_kernel(operator) {
        return cluster.peer_kernel_price(operator, kind, sent);
    }
    if operator.op() == Op::Permute {
        return permute_price(cluster, operator, sent);
    }
    // NCCL has no bitwise reductions, so it brings each rank all the parts to combine.
    let is_bitwise = matches!(kind, Kind::AllReduce | Kind::ReduceScatter)
        && operator.reduce_op().is_bitwise()
        && cluster.library != Library::Gloo;
    let kind = match kind {
        Kind::AllReduce if is_bitwise => Kind::AllGather,
        Kind::ReduceScatter if is_bitwise => Kind::AllToAll,
        _ => kind,
    };
    let whole = |ranks: f64| match operator.op().collective() {
        // Uneven parts are padded to the largest.
        _ if kind == Kind::AllGather => sent * ranks,
        // Padding does not travel, and the smaller tensor has the least of it.
        Some(AllToAllVDev) => sent.min(bytes(result)),
        Some(AllToAllV) => sent.max(bytes(result)),
        Some(AllGather | AllReduce | ReduceScatter | AllToAll | Broadcast | Permute) | None => sent,
    };
    let parts = operator.group().parts().iter().map(|part| Collective {
        kind,
        ranks: part.len(),
        nodes: nodes_spanned(part, cluster.gpus_per_node),
    });
    let times = parts.dedup().map(|part| {
        let tables = Collective { kind: Kind::AllGather, ..part };
        let tables_us = (operator.op() == Op::AllToAllVDev)
            .then(|| cluster.route(tables, (part.ranks.pow(2) * size_of::<i64>()) as f64).time_us);
        cluster.route(part, whole(part.ranks as f64)).time_us + tables_us.unwrap_or(0.0)
    });
    // So that a plan asks for no kernel that cannot run.
    let in_vain_us = if operator.shots() > 0 { cluster.gpu.launch_us } else { 0.0 };
    Price {
        time_us: times.fold(0.0, f64::max) + in_vain_us,
        wire_bytes: kind.wire_bytes(whole(ranks), ranks),
        collectives: 1,
    }
}

/// Each pair has a link to itself, and takes as long as an all_to_all of two ranks.
fn permute_price(cluster: &Cluster, permute: &Operator, sent: f64) -> Price {
    let ranks = 0..permute.group().world_size();
    let pairs =
        ranks.filter_map(|to| Some([permute.sender_to(to).filter(|&from| from != to)?, to]));
    let Some(nodes) = pairs.map(|pair| nodes_spanned(&pair, cluster.gpus_per_node)).max() else {
        return Price {
            time_us: cluster.gpu.streaming_us(2.0 * sent),
            wire_bytes: 0.0,
            collectives: 1,
        };
    };
    let route = cluster.route(Collective { kind: Kind::AllToAll, ranks: 2, nodes }, 2.0 * sent);
    Price { time_us: route.time_us, wire_bytes: sent, collectives: 1 }
}

pub(super) fn nodes_spanned(ranks: &[usize], gpus_per_node: usize) -> usize {
    let nodes = ranks.iter().map(|rank| rank / gpus_per_node);
    if ranks.is_sorted() { nodes.dedup().count() } else { nodes.unique().count() }
}
