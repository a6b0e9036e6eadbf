//! `commsat cost`.

use clap::builder::PossibleValue;
use clap::{ValueEnum, value_parser};

use super::{Outcome, files};
use crate::api::{Prices, byte_size};
use crate::cost::{Collective, Kind};
use crate::diagnostic::Error;

impl ValueEnum for Kind {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let alias = (*self == Self::AllToAll).then_some("alltoall");
        Some(PossibleValue::new(self.name()).aliases(alias))
    }
}

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The collective
    #[arg(value_enum)]
    kind: Kind,
    /// The size of the whole tensor, as in the size column of nccl-tests, or such as 16MiB
    #[arg(long, value_name = "N", value_parser = byte_size)]
    bytes: u64,
    /// The number of ranks in the group
    #[arg(long, value_name = "W", value_parser = value_parser!(u32).range(1..))]
    ranks: u32,
    /// The number of nodes that they lie in [default: as few as hold them]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    #[command(flatten)]
    prices: Prices,
    /// Print the estimate as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> Outcome {
    let Arguments { kind, bytes, .. } = *arguments;
    let (cluster, ranks) = (arguments.prices.load()?, arguments.ranks as usize);
    let fewest = ranks.div_ceil(cluster.gpus_per_node);
    let nodes = arguments.nodes.map_or(fewest, |nodes| nodes as usize);
    if !(fewest..=ranks).contains(&nodes) {
        let name = &cluster.name;
        let message =
            format!("{ranks} ranks of {name} lie in {fewest} to {ranks} nodes, not {nodes}");
        return Err(Error::new(message).into());
    }

    let collective = Collective { kind, ranks, nodes };
    let route =
        cluster.given_route(kind).unwrap_or_else(|| cluster.route(collective, bytes as f64));
    let protocol = route.protocol.map(|protocol| protocol.name());
    let text = if arguments.json {
        let estimate = serde_json::json!({
            "time_us": route.time_us,
            "kind": kind,
            "bytes": bytes,
            "ranks": ranks,
            "nodes": nodes,
            "cluster": cluster.name,
            "algorithm": route.algorithm,
            "protocol": protocol,
            "wire_bytes": kind.wire_bytes(bytes as f64, ranks as f64).round() as u64,
        });
        format!("{estimate:#}\n")
    } else {
        let way = itertools::join([route.algorithm].into_iter().chain(protocol), ", ");
        let (name, time) = (&cluster.name, route.time_us);
        format!("{collective} of {name}, {bytes} bytes: {time:.1} µs ({way})\n")
    };
    Ok(files::print(&text)?)
}
