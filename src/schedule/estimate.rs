//! Sums a graph's timeline up in the figures that reports give.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use super::timeline::Timeline;
use super::work::Work;
use crate::cost::{Cluster, Price};
use crate::ir::Graph;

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
    let work = Work::new(graph, cluster);
    let timeline = Timeline::of(&work);
    let kinds = work.ids().flat_map(|id| graph[work.node(id)].operator.collective_kinds());
    Estimate {
        collectives: kinds.counts().into_iter().collect(),
        wire_bytes: work.least_price().wire_bytes as u64,
        time_us: timeline.end_us,
        exposed_us: timeline.exposed_us(),
        peak_bytes: timeline.peak_bytes(),
        host_syncs: graph.host_syncs().len(),
    }
}
