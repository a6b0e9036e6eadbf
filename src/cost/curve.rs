//! The measured times of one collective, which hold what no model foresees: a switch of protocol
//! at a bad size, or a congested network.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::collective::{Collective, Kind};
use super::file::{Microseconds, count};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Curve {
    kind: Kind,
    #[serde(deserialize_with = "count")]
    ranks: usize,
    #[serde(deserialize_with = "count")]
    nodes: usize,
    /// Bytes and microseconds: at least one pair, in rising order of size.
    #[serde(deserialize_with = "rising")]
    points: Vec<(u64, f64)>,
}

impl Curve {
    /// `points` must be in rising order of size.
    pub fn new(collective: Collective, points: Vec<(u64, f64)>) -> Option<Self> {
        let Collective { kind, ranks, nodes } = collective;
        (!points.is_empty()).then_some(Self { kind, ranks, nodes, points })
    }

    pub fn collective(&self) -> Collective {
        Collective { kind: self.kind, ranks: self.ranks, nodes: self.nodes }
    }

    /// Between two points the time is a latency plus a rate. Beyond the ends it grows or shrinks
    /// as `model` does.
    pub fn time_us(&self, bytes: f64, model: impl Fn(f64) -> f64) -> f64 {
        let next = self.points.partition_point(|&(size, _)| (size as f64) < bytes);
        let point = |index: usize| (self.points[index].0 as f64, self.points[index].1);
        if next == 0 || next == self.points.len() {
            let (size, time) = point(next.saturating_sub(1));
            return if model(size) > 0.0 { time * model(bytes) / model(size) } else { time };
        }
        let ((small, early), (large, late)) = (point(next - 1), point(next));
        early + (late - early) * (bytes - small) / (large - small)
    }
}

fn rising<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(u64, f64)>, D::Error> {
    let points = Vec::<(u64, Microseconds)>::deserialize(from)?;
    if points.is_empty() || !points.is_sorted_by(|a, b| a.0 < b.0) {
        return Err(Error::custom("`points` needs one pair or more, in rising order of bytes"));
    }
    Ok(points.into_iter().map(|(bytes, time)| (bytes, time.0)).collect())
}
