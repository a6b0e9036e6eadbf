//! Merges the ranks' traces into one graph by comparing them. Knows nothing of ATen or of files.
//!
//! `meet` pairs the collectives, `align` pairs everything else, `emit` makes the nodes, and
//! `world` extends what they show to the ranks that have no trace.

mod align;
mod dims;
mod emit;
mod inputs;
mod likeness;
mod original;
mod pairing;
mod waits;
mod world;

use itertools::Itertools;

use self::align::{Aligned, Alignment};
use self::emit::Emitter;
use self::likeness::{Kind, Tuple};
use self::world::World;
use super::job::Job;
use super::trace::Trace;
use crate::diagnostic::{Error, Result};
use crate::ir::{Graph, NodeId, Update};

/// Decides what untraced ranks slice when every traced rank slices the chunk at its own position.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Chunks {
    Same,
    Own,
}

/// The graph, and whether it depends on `chunks`. `traces` has one trace for each graph of the job,
/// in the same order.
pub(crate) fn merge(job: &Job, traces: &[Trace], chunks: Chunks) -> Result<(Graph, bool)> {
    let matches = pairing::pair(job, traces)?;
    let (inputs, finals) = inputs::pair_inputs(job, traces)?;
    let mut alignment = Alignment::new(traces, &[&*inputs, &matches].concat());
    let outputs =
        pair_outputs(traces)?.into_iter().map(|tuple| alignment.node(tuple)).collect_vec();
    let finals = finals.into_iter().map(|tuple| alignment.node(tuple)).collect_vec();
    alignment.complete();

    let mut emitter = Emitter::new(traces, World::new(job), &matches, chunks);
    let slices = alignment.slices();
    let mut ids = vec![NodeId(usize::MAX); alignment.nodes.len()];
    for index in order(&alignment.nodes, inputs.len() + matches.len()) {
        let node = &alignment.nodes[index];
        ids[index] = match inputs.get(index) {
            Some(input) => emitter.input(input)?,
            None => {
                let is_only_slice = node.operands.first().is_some_and(|&x| slices[x] == 1);
                emitter.emit(
                    node,
                    &node.operands.iter().map(|&o| ids[o]).collect_vec(),
                    is_only_slice,
                )?
            }
        };
    }
    let is_in_doubt = emitter.doubts_chunks;
    let mut graph = emitter.finish();
    graph.outputs = outputs.iter().map(|&output| ids[output]).collect();
    let written = finals.iter().enumerate().filter(|(input, last)| input != *last);
    graph.updates =
        written.map(|(input, &last)| Update { input: ids[input], value: ids[last] }).collect();
    let assumptions = traces.iter().flat_map(|trace| &trace.assumptions);
    graph.assumptions.splice(..0, assumptions.unique().cloned());
    graph.guesses.splice(..0, missing_ranks(job).into_iter().chain(job.guesses.iter().cloned()));
    let mut graph = dims::restore(graph).map_err(Error::new)?;
    if job.is_live {
        graph = waits::restore(&graph, &traces[0]).map_err(Error::new)?;
    }
    Ok((graph, is_in_doubt))
}

fn pair_outputs(traces: &[Trace]) -> Result<Vec<Tuple>> {
    for (a, b) in traces.iter().tuple_windows() {
        let kinds =
            |trace: &Trace| trace.outputs.iter().map(|&id| Kind::of(&trace[id])).collect_vec();
        if kinds(a) != kinds(b) {
            let returns = |trace: &Trace| {
                let types = trace.outputs.iter().map(|&id| &trace[id].ty).format(", ");
                format!("rank {} ({}) returns ({types})", trace.rank, trace.file)
            };
            let why = "the ranks' outputs may differ only in their sizes";
            return Err(Error::new(format!("{why}, but {} and {}", returns(a), returns(b))));
        }
    }
    let output = |index: usize| traces.iter().map(|trace| Some(trace.outputs[index])).collect();
    Ok((0..traces[0].outputs.len()).map(output).collect())
}

/// Orders the nodes as on the first rank, subject to operands and to the order of the anchors.
fn order(nodes: &[Aligned], anchors: usize) -> Vec<usize> {
    let (mut order, mut placed) = (vec![], vec![false; nodes.len()]);
    let place = |&index: &usize| nodes[index].values[0].unwrap_or(NodeId(usize::MAX));
    // Each entry is a node and the number of its predecessors that are already placed.
    let mut stack =
        (0..nodes.len()).sorted_by_key(place).rev().map(|index| (index, 0)).collect_vec();
    while let Some((index, done)) = stack.pop() {
        let previous = index.checked_sub(1).filter(|_| index < anchors);
        match previous.iter().chain(&nodes[index].operands).nth(done) {
            _ if placed[index] => {}
            Some(&before) => stack.extend([(index, done + 1), (before, 0)]),
            None => {
                placed[index] = true;
                order.push(index);
            }
        }
    }
    order
}

/// Graphs that agree prove nothing of another rank, which may have a constant or a branch of its own.
fn missing_ranks(job: &Job) -> Option<String> {
    let traced = job.graphs.iter().map(|(rank, _)| *rank).collect_vec();
    let missing = (0..job.world_size).filter(|rank| traced.binary_search(rank).is_err());
    let place = job.file.as_ref().map_or("the input", |_| "`graphs` in job.json");
    (!job.has_all_graphs()).then(|| {
        format!(
            "all {} ranks run the program in {}, with the constants seen there and in groups of the \
             same shape; {place} lacks {}",
            job.world_size,
            graphs_of(&traced),
            graphs_of(&missing.collect_vec())
        )
    })
}

/// Names the graphs of `ranks` for a message, as in `the graphs of ranks 1, 4 to 7`.
fn graphs_of(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => run.iter().join(", "),
    });
    let whose = if ranks.len() == 1 { "the graph of rank" } else { "the graphs of ranks" };
    format!("{whose} {}", runs.format(", "))
}
