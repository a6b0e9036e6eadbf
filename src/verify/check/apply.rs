//! Applies a rule to a draft, with data as unlike between ranks as its guards allow.

use itertools::Itertools;

use super::instance::Obstacle;
use crate::dsl::{Match, Refusal, Rule};
use crate::ir::{Attr, Graph, NodeId, Op, Rebuild, Replication};
use crate::verify::Generator;

/// Both sides, with the left side's nodes as outputs; the match; and the right side's roots.
type Applied = (Graph, Match<NodeId>, Vec<NodeId>);

/// Applies the rule with each input replicated no further than the guards need. Now and then the
/// inputs stay replicated, so that there are replication facts to test.
pub(super) fn least_replicated(
    rule: &Rule,
    draft: &Graph,
    generator: &mut Generator,
) -> Result<Applied, Obstacle> {
    let (live, seed) = (draft.liveness(), generator.random.usize(..));
    let nodes = live.iter().filter(|&&is_live| is_live).count();
    let apply = |sets: &[Replication], typed: &mut usize| {
        let applied = apply(rule, redeclared(draft, &live, sets), seed);
        *typed += applied.as_ref().map_or(nodes, |(graph, ..)| 2 * graph.len());
        applied
    };
    let mut sets = vec![Replication::Nowhere; draft.len()];
    let stays = generator.chance(0.1);
    let unshared = apply(&sets, &mut generator.typed);
    if !matches!(unshared, Err(Obstacle::Guard(_))) && !stays {
        return unshared;
    }

    let mut inputs = draft.inputs().filter(|(id, _)| live[id.0]).collect_vec();
    for (id, node) in &inputs {
        sets[id.0] = Replication::of_attr(&Attr::list(node.ty.shape().iter().cloned()));
    }
    let mut best = apply(&sets, &mut generator.typed)
        .or_else(|why| unshared.map_err(|other| why.max(other)))?;
    generator.random.shuffle(&mut inputs);
    let within = generator.groups.iter().map(Replication::within);
    let weaker = [Replication::Nowhere].into_iter().chain(within).collect_vec();
    for (id, _) in inputs.into_iter().filter(|_| !stays) {
        for weaker in &weaker {
            let mut fewer = sets.clone();
            fewer[id.0] = sets[id.0].meet(weaker);
            if fewer != sets
                && let Ok(applied) = apply(&fewer, &mut generator.typed)
            {
                (sets, best) = (fewer, applied);
            }
        }
    }
    Ok(best)
}

/// The `live` nodes of `draft`, with its inputs declared replicated as `sets` says.
fn redeclared(draft: &Graph, live: &[bool], sets: &[Replication]) -> Graph {
    let mut rebuild = Rebuild::new(draft);
    for (id, node) in draft.nodes().filter(|(id, _)| live[id.0]) {
        let (operands, graph) = (rebuild.operands(id), &mut rebuild.new);
        let value = if node.op() == Op::Input {
            let (name, sets) =
                (node.operator.input_name(), sets[id.0].to_group(draft.world_size()));
            let numbered = (2..graph.len() + 3).map(|n| format!("{name}{n}"));
            let mut names = [name.to_owned()].into_iter().chain(numbered);
            let add = |name: String| graph.add_input(&name, node.ty.clone(), sets.clone()).ok();
            names.find_map(add).expect("some name is free")
        } else {
            graph.add_typed("", node.operator.clone(), operands, node.ty.clone())
        };
        rebuild.replace(id, value);
    }
    rebuild.finish()
}

/// `choice` picks among several matches.
fn apply(rule: &Rule, mut graph: Graph, choice: usize) -> Result<Applied, Obstacle> {
    let mut matches = rule.matches(&graph, graph.outputs[0], 8);
    if matches.is_empty() {
        return Err(Obstacle::NoMatch);
    }
    let found = matches.swap_remove(choice % matches.len());
    let replacement = rule.instantiate(&graph, &found).map_err(|refusal| match refusal {
        Refusal::Guard(index) => Obstacle::Guard(index),
        Refusal::Unfit(why) => Obstacle::Unfit(why),
    })?;
    graph.outputs = (0..graph.len()).map(NodeId).collect();
    let roots = replacement.append_to(&mut graph);
    Ok((graph, found, roots))
}
