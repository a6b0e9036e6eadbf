//! The price of the collectives inside an opaque call.

use itertools::Itertools;

use super::collective::{Collective, Kind, nodes_spanned};
use super::{Cluster, Price, bytes, largest};
use crate::ir::{Operator, inner_kinds};

/// They run one after another, beside the `computing_us` of the call's own kernel.
pub(super) fn price(cluster: &Cluster, call: &Operator, computing_us: f64) -> Price {
    let mut total = Price::default();
    for (name, sent, group) in call.inner_collectives() {
        let (kind, sent) = (priced_as(name), bytes(sent));
        let whole = |ranks: usize| if kind == Kind::AllGather { sent * ranks as f64 } else { sent };
        let is_pair = matches!(name, "send" | "recv");
        let parts = group.parts().iter().map(|part| {
            let ranks = if is_pair { part.len().min(2) } else { part.len() };
            Collective { kind, ranks, nodes: nodes_spanned(part, cluster.gpus_per_node).min(ranks) }
        });
        let times = parts.dedup().map(|part| cluster.route(part, whole(part.ranks)).time_us);
        total.time_us += times.fold(0.0, f64::max);
        let ranks = largest(group.size());
        total.wire_bytes += match name {
            "send" => sent,
            "recv" => 0.0,
            _ => kind.wire_bytes(whole(ranks as usize), ranks),
        };
        total.collectives += 1;
    }
    Price { time_us: total.time_us.max(computing_us), ..total }
}

/// The kind of collective that moves its bytes most like the one called `name`.
pub(super) fn priced_as(name: &str) -> Kind {
    inner_kinds().find(|(known, _)| *known == name).expect("the type rule checks the name").1
}
