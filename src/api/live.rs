//! What only the `torch.compile` backend needs, since only it sees a running job.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;

use super::options::read_toml;
use super::{Optimization, Optimizer, Program};
use crate::cost::{Cluster, Collective, Kind, parse_toml};
use crate::diagnostic::{Result, Source};
use crate::ir::{Attr, Op};
use crate::optimize::{self, Baseline, stems};
use crate::report;

/// The TOML file at `path`, as a JSON object.
pub fn options_in(path: &Path) -> Result<String> {
    parse_toml::<serde_json::Value>(&read_toml(path)?).map(|options| options.to_string())
}

/// The cluster file of a preset, for a job with this many ranks in each node.
pub fn preset(name: &str, ranks_per_node: usize) -> Result<String> {
    let mut cluster = Cluster::preset(name)?;
    cluster.gpus_per_node = ranks_per_node;
    Ok(cluster.to_toml())
}

/// What the cluster file `cluster` predicts for a gather of `bytes` in all on its first `ranks`.
pub fn gather_us(cluster: &str, ranks: usize, bytes: u64) -> Result<f64> {
    let cluster = parse(cluster)?;
    let nodes = ranks.div_ceil(cluster.gpus_per_node);
    Ok(cluster.route(Collective { kind: Kind::AllGather, ranks, nodes }, bytes as f64).time_us)
}

/// `optimizer` for the machines of the cluster file `cluster`, or else for its own. With
/// `has_own_lengths`, its plans let a rank change a size that no collective depends on. Without
/// `kernels`, they use none of commsat's.
pub fn for_job(
    optimizer: &Optimizer,
    cluster: Option<&str>,
    tf32: bool,
    has_own_lengths: bool,
    kernels: bool,
) -> Result<Optimizer> {
    let mut options = optimize::Options { has_own_lengths, ..optimizer.options.clone() };
    if let Some(text) = cluster {
        options.cluster = options.cluster.with_machines_of(parse(text)?);
    }
    let target = &mut options.cluster.target;
    (target.peer_kernels, target.symmetric_kernel) = (kernels, kernels);
    if tf32 {
        options.cluster.allow_tf32();
    }
    Ok(Optimizer { rules: optimizer.rules.clone(), is_checked: optimizer.is_checked, options })
}

fn parse(cluster: &str) -> Result<Cluster> {
    Cluster::parse(&Source::new("the job's cluster", cluster))
}

/// Makes `baseline` the `before` of the reports on what `optimizer` has `found`.
pub fn set_baseline(
    optimizer: &Optimizer,
    found: &mut Optimization,
    baseline: &Baseline,
) -> Result<()> {
    baseline.apply(&mut found.optimized, &optimizer.rules, &optimizer.options)
}

/// What the rules alone make of `input`, in which no bucket hides a collective.
pub fn rewrite(optimizer: &Optimizer, input: &Program) -> Result<Optimization> {
    let Optimizer { rules, options, .. } = optimizer;
    let optimized = optimize::rewrite(&input.graph, rules, options)?;
    Ok(optimizer.found(optimized, None))
}

/// For each collective of `program`, its kind, its source and the reason that it stays.
pub fn reasons(optimizer: &Optimizer, program: &Program) -> Result<Vec<[String; 3]>> {
    let graph = optimizer.rules.recognize_operators(&program.graph)?.without_waits().pruned();
    let reasons = optimize::explain(&graph, &optimizer.rules, &optimizer.options)?;
    let described = report::stays(&graph, &reasons).into_iter().map(|(id, why)| {
        let source = graph[id].source.as_deref().unwrap_or_default();
        [graph[id].operator.collective_kinds().join(", "), source.to_owned(), why]
    });
    Ok(described.collect())
}

/// `program` with the user's lines, which `sources` has for the names in the FX dump.
pub fn with_sources(program: &Program, sources: &BTreeMap<String, String>) -> Program {
    let mut graph = program.graph.clone();
    for (id, node) in program.graph.nodes() {
        let source = stems(&node.name).find_map(|stem| sources.get(stem));
        graph.set_source(id, source.map(|line| line.as_str().into()));
    }
    Program::new(graph)
}

/// The ranks, in rising order, of each process group that `program` needs.
pub fn groups(program: &Program) -> Vec<Vec<usize>> {
    let calls = program.graph.nodes().filter(|(_, node)| node.op() == Op::Call);
    let passed = calls.flat_map(|(_, call)| call.operator.args()).filter_map(Attr::as_group);
    let groups =
        program.graph.collectives().map(|(_, x)| x.operator.group()).chain(passed).unique();
    let parts = groups.flat_map(|group| group.parts()).filter(|part| part.len() > 1);
    parts.map(|part| part.iter().copied().sorted().collect()).unique().collect()
}

/// How many ranks run `program`.
pub fn world_size(program: &Program) -> usize {
    program.graph.world_size()
}
