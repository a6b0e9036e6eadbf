//! Fits a cluster to timed collectives. Knows nothing of the text that they were read from.
//!
//! The links' figures are fitted, which serves every group. The times themselves are kept too, and
//! serve the groups that were measured.

use std::collections::BTreeMap;

use super::Cluster;
use super::algorithm::fastest;
use super::cluster::{ByProtocol, Link, Switch};
use super::collective::Collective;
use super::curve::Curve;
use super::file::{DURATIONS, RATES};
use super::fit::{self, median};

/// The same message sent twice differs by less than this factor, unless something interfered.
const USUAL_SCATTER: f64 = 1.1;

/// A lone time that is this many times those on both sides of it is an accident.
const SPIKE: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub bytes: u64,
    pub time_us: f64,
    /// The same message again, in place.
    pub repeat_us: Option<f64>,
}

/// How one measured size compares with the calibrated cluster.
pub(crate) struct Residual {
    pub bytes: u64,
    pub measured_us: f64,
    /// What the fitted links give, without the measured times.
    pub fitted_us: f64,
    /// What the cluster's curve gives when this size is left out of it.
    pub left_out_us: f64,
    pub is_outlier: bool,
}

impl Residual {
    pub fn error(&self, predicted_us: f64) -> f64 {
        predicted_us / self.measured_us - 1.0
    }

    pub fn median_error(all: &[Self], predicted_us: impl Fn(&Self) -> f64) -> f64 {
        median(all.iter().map(|row| row.error(predicted_us(row)).abs())).unwrap_or_default()
    }
}

pub(crate) struct Calibration {
    pub cluster: Cluster,
    pub residuals: BTreeMap<Collective, Vec<Residual>>,
}

/// One size of one collective.
struct Sample {
    bytes: u64,
    measured_us: f64,
    /// The time to go by, if there is a credible one.
    trusted_us: Option<f64>,
}

pub(crate) fn calibrate(
    base: &Cluster,
    timings: &BTreeMap<Collective, Vec<Timing>>,
) -> Calibration {
    let samples: BTreeMap<_, _> = timings.iter().map(|(&key, rows)| (key, sift(rows))).collect();
    let factors = fit::factors(|factors| {
        let cluster = &scaled(base, factors);
        let ratios = samples.iter().flat_map(|(&collective, samples)| {
            points(samples).map(move |(bytes, time_us)| {
                fastest(cluster, collective, bytes as f64).time_us / time_us
            })
        });
        ratios.collect()
    });

    let mut cluster = scaled(base, factors);
    cluster.measured.retain(|curve| !samples.contains_key(&curve.collective()));
    let curves = samples.iter().filter_map(|(&key, rows)| Curve::new(key, points(rows).collect()));
    cluster.measured.extend(curves);
    let residuals = samples.iter().map(|(&key, rows)| (key, residuals(&cluster, key, rows)));
    Calibration { residuals: residuals.collect(), cluster }
}

/// One sample for each size, in rising order. A larger message is no quicker than a smaller one,
/// so a time above the next is doubted.
fn sift(timings: &[Timing]) -> Vec<Sample> {
    let mut timings = timings.to_vec();
    timings.sort_by_key(|timing| timing.bytes);
    let sizes = timings.chunk_by(|a, b| a.bytes == b.bytes).map(|runs| Timing {
        bytes: runs[0].bytes,
        time_us: median(runs.iter().map(|run| run.time_us)).unwrap_or(runs[0].time_us),
        repeat_us: median(runs.iter().filter_map(|run| run.repeat_us)),
    });
    let sizes: Vec<_> = sizes.collect();
    let sample = |(index, &Timing { bytes, time_us, repeat_us }): (usize, &Timing)| {
        let before = index.checked_sub(1).map(|before| sizes[before]);
        let after = sizes.get(index + 1).map(|timing| timing.time_us);
        // After the last size, only the growth since the one before it can be doubted.
        let grown = before.map(|timing| timing.time_us * bytes as f64 / timing.bytes as f64);
        let ceiling = after.or(grown).unwrap_or(f64::INFINITY);
        let repeat = repeat_us.filter(|&repeat| time_us > ceiling.max(repeat * USUAL_SCATTER));
        let best = repeat.unwrap_or(time_us);
        let is_spike = best > SPIKE * ceiling.max(before.map_or(0.0, |timing| timing.time_us));
        Sample { bytes, measured_us: time_us, trusted_us: (!is_spike).then_some(best) }
    };
    sizes.iter().enumerate().map(sample).collect()
}

fn points(samples: &[Sample]) -> impl Iterator<Item = (u64, f64)> {
    samples.iter().filter_map(|sample| Some((sample.bytes, sample.trusted_us?)))
}

fn residuals(cluster: &Cluster, collective: Collective, samples: &[Sample]) -> Vec<Residual> {
    let model = |bytes| fastest(cluster, collective, bytes).time_us;
    let residual = |&Sample { bytes, measured_us, trusted_us }: &Sample| {
        let others = Curve::new(collective, points(samples).filter(|p| p.0 != bytes).collect());
        let fitted_us = model(bytes as f64);
        let left_out_us = others.map_or(fitted_us, |curve| curve.time_us(bytes as f64, model));
        let is_outlier = trusted_us != Some(measured_us);
        Residual { bytes, measured_us, fitted_us, left_out_us, is_outlier }
    };
    samples.iter().map(residual).collect()
}

fn scaled(base: &Cluster, factors: [f64; 9]) -> Cluster {
    let [start, switch_rate, switch_latency, link @ .., rate, ll_rate, latency] = factors;
    Cluster {
        start_us: scaled_times(base.start_us, start),
        link: scaled_link(base.link, link),
        network: scaled_link(base.network, [rate, ll_rate, latency]),
        switch: base.switch.map(|switch| Switch {
            gb_per_s: tidy_rate(switch.gb_per_s * switch_rate),
            latency_us: tidy_time(switch.latency_us * switch_latency),
        }),
        ..base.clone()
    }
}

fn scaled_link(link: Link, [rate, ll_rate, latency]: [f64; 3]) -> Link {
    Link {
        gb_per_s: tidy_rate(link.gb_per_s * rate),
        ll_gb_per_s: tidy_rate(link.ll_gb_per_s * ll_rate),
        message_us: tidy_time(link.message_us * latency),
        ring_hop_us: scaled_times(link.ring_hop_us, latency),
        tree_hop_us: scaled_times(link.tree_hop_us, latency),
    }
}

fn scaled_times(times: ByProtocol, factor: f64) -> ByProtocol {
    let scale = |time: f64| tidy_time(time * factor);
    ByProtocol { ll: scale(times.ll), ll128: times.ll128.map(scale), simple: scale(times.simple) }
}

/// To three decimals, and within what a cluster file may say.
fn tidy_time(time: f64) -> f64 {
    ((time * 1e3).round() / 1e3).min(*DURATIONS.end())
}

fn tidy_rate(rate: f64) -> f64 {
    tidy_time(rate).max(*RATES.start())
}
