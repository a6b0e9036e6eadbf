//! Feeds the readers of prices mutants of real files. Whatever they accept must give finite times.

use fastrand::Rng;
use itertools::iproduct;

use super::mutants::{mutant, try_each};
use crate::cli::calibrate;
use crate::cost::{Cluster, Collective, Kind};
use crate::diagnostic::{Result, Source};

const CLUSTER: &str = include_str!("../../tests/cases/frozen/v1.cluster.toml");
const COSTS: &str = include_str!("../../tests/cases/frozen/v1.costs.toml");
const NCCL_TESTS: &str = include_str!("../../tests/cases/costs/pasted.txt");

fn read_mutant(seed: u64) -> Result<Cluster> {
    let source = |text| Source::new("mutant", mutant(text, &mut Rng::with_seed(seed)));
    match seed % 4 {
        0 => calibrate::read(&source(NCCL_TESTS), Some(Kind::AllReduce))
            .map(|runs| calibrate::fit(&Cluster::default(), runs).cluster),
        1 => Cluster::default().with_overrides(&source(COSTS)),
        _ => Cluster::parse(&source(CLUSTER)),
    }
}

#[test]
fn mutants_are_refused_or_give_times_and_parse_back() {
    try_each(0..120, |seed| {
        let cluster = match read_mutant(seed) {
            Ok(cluster) => cluster,
            Err(error) => return error.to_string().is_empty(),
        };
        for (kind, ranks, bytes) in iproduct!(Kind::ALL, [2, 8, 64], [0.0, 1e4, 1e12]) {
            let nodes = usize::div_ceil(ranks, cluster.gpus_per_node);
            let time_us = cluster.route(Collective { kind, ranks, nodes }, bytes).time_us;
            assert!((0.0..f64::INFINITY).contains(&time_us), "{time_us} µs");
        }
        let printed = cluster.to_toml();
        assert_eq!(Cluster::parse(&Source::new("printed", &*printed)).unwrap().to_toml(), printed);
        true
    });
}
