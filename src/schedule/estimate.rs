//! Predicts what a whole graph costs when its launches run one after another.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use super::{Launch, launches};
use crate::cost::{Cluster, Price, bytes, kernel_us};
use crate::ir::{Class, Graph, NodeId, Op};

/// For the busiest rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Estimate {
    /// Launches by kind.
    pub collectives: BTreeMap<&'static str, usize>,
    pub wire_bytes: u64,
    pub time_us: f64,
    /// The part of the time in which only communication goes on.
    pub exposed_us: f64,
    pub peak_bytes: u64,
    pub host_syncs: usize,
}

impl Estimate {
    pub fn price(&self) -> Price {
        Price {
            time_us: self.time_us,
            wire_bytes: self.wire_bytes as f64,
            collectives: self.collectives.values().sum(),
        }
    }
}

pub(crate) fn estimate(graph: &Graph, cluster: &Cluster) -> Estimate {
    let (launches, homes) = (launches(graph), homes(graph));
    let (mut total, mut wire_bytes) = (Estimate::default(), 0.0);
    for launch in &launches {
        let node = &graph[launch.nodes[0]];
        let price = if node.op().is(Class::Pointwise) || node.op().is(Class::Reduction) {
            // A broadcast is read once, and a generator not at all.
            let read = |id: &NodeId| {
                homes[id.0].map_or(0.0, |home| bytes(&graph[home].ty).min(bytes(&graph[*id].ty)))
            };
            let written = launch.writes.iter().map(|&id| bytes(&graph[id].ty));
            Price {
                time_us: kernel_us(cluster, launch.reads.iter().map(read).chain(written).sum()),
                ..Price::default()
            }
        } else {
            cluster.price(
                &node.operator,
                &node.operands.iter().map(|&id| &graph[id].ty).collect_vec(),
                &node.ty,
            )
        };
        total.time_us += price.time_us;
        wire_bytes += price.wire_bytes;
        if let Some(kind) = node.op().collective_kind() {
            *total.collectives.entry(kind).or_default() += 1;
            total.exposed_us += price.time_us;
        }
    }
    let reads_host = launches.iter().map(|launch| graph[launch.nodes[0]].op() == Op::Item);
    Estimate {
        wire_bytes: wire_bytes.round() as u64,
        peak_bytes: peak_bytes(graph, &launches, &homes) as u64,
        host_syncs: reads_host.dedup().filter(|&reads| reads).count(),
        ..total
    }
}

/// For each node, the node whose memory holds it, unless it is generated where it is used.
fn homes(graph: &Graph) -> Vec<Option<NodeId>> {
    let mut homes = Vec::<Option<NodeId>>::with_capacity(graph.len());
    for (id, node) in graph.nodes() {
        let is_view = node.op().is(Class::View) || node.op().is(Class::Generator);
        homes.push(if is_view {
            node.operands.first().and_then(|base| homes[base.0])
        } else {
            Some(id)
        });
    }
    homes
}

/// Inputs and results stay throughout; the rest lives from its launch to its last reader.
fn peak_bytes(graph: &Graph, launches: &[Launch], homes: &[Option<NodeId>]) -> f64 {
    let mut last_use = vec![None; graph.len()];
    for (index, launch) in launches.iter().enumerate() {
        launch
            .reads
            .iter()
            .chain(&launch.writes)
            .filter_map(|id| homes[id.0])
            .for_each(|home| last_use[home.0] = Some(index));
    }
    graph
        .results()
        .chain(graph.inputs().map(|(id, _)| id))
        .filter_map(|id| homes[id.0])
        .for_each(|home| last_use[home.0] = None);
    let mut freed = vec![0.0; launches.len()];
    for (id, node) in graph.nodes() {
        last_use[id.0].into_iter().for_each(|index| freed[index] += bytes(&node.ty));
    }
    let mut live: f64 = graph.inputs().map(|(_, node)| bytes(&node.ty)).sum();
    let mut peak = live;
    for (launch, freed) in launches.iter().zip(freed) {
        live += launch.writes.iter().map(|&id| bytes(&graph[id].ty)).sum::<f64>();
        peak = peak.max(live);
        live -= freed;
    }
    peak
}
