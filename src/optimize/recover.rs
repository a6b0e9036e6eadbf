//! Finds the computation on whole tensors behind a sharded region.
//!
//! The result is seldom cheap. It is the same however the program was parallelized, so the algebra
//! can start from it.

use itertools::Itertools;

use super::Options;
use super::solve::{Solution, within_bound};
use crate::cost::Objective;
use crate::extract::{Cost as Score, extract};
use crate::ir::{Class, Graph, Group, NodeId, Op, Operator, Replication};
use crate::saturate::{Budget, Chosen, Rewrites, Saturated, saturate};

/// A region with more inputs than this is taken for the layers of a model. The whole batch on every
/// rank is too far from any good plan for the search to find its way back.
const MOST_INPUTS: usize = 16;

/// The most axes that a mesh is taken to have.
const MOST_AXES: usize = 2;

/// Whether `region` is sharded in some way that the rules may undo.
pub(super) fn is_worth_recovering(region: &Graph) -> bool {
    let has = |ops: &[Op]| region.nodes().any(|(_, node)| ops.contains(&node.op()));
    let mut follows_collective = Vec::<bool>::with_capacity(region.len());
    let mut is_sharded = false;
    for (_, node) in region.nodes() {
        let follows = node.operands.iter().any(|operand| follows_collective[operand.0]);
        let communicates = node.op().is(Class::Collective);
        is_sharded |= communicates && (follows || node.op() != Op::AllGather);
        follows_collective.push(follows || communicates);
    }
    let has_owners = has(&[Op::AllToAll, Op::Broadcast, Op::ByRank, Op::Concat]);
    // No rule of this stage leads back through these.
    let is_blocked = has(&[Op::Call, Op::Attention, Op::AttentionBackward]);
    is_sharded && !is_blocked && (has_owners || region.inputs().count() <= MOST_INPUTS)
}

pub(super) fn recover(region: &Graph, rules: &Rewrites, options: &Options) -> Solution {
    let (seeded, origins) = with_gathered_outputs(region);
    let search = |rules: &Rewrites| {
        let mut saturated = saturate(&seeded, rules, Budget::for_recovery(&seeded));
        most_whole(region, &seeded, &mut saturated, options)
    };
    let found = within_bound(rules, options.numerics, search);
    if found.is_new { found.with_origins(&origins) } else { found }
}

/// `region` with unused gathers of its outputs, from which the rules work backwards, and for each
/// node the one that it stands for. A graph does not say how its outputs are sharded, so each
/// dimension is tried.
fn with_gathered_outputs(region: &Graph) -> (Graph, Vec<NodeId>) {
    let groups = region.collectives().map(|(_, node)| node.operator.group().clone());
    let groups: Vec<Group> = groups.unique().collect();
    let (mut seeded, mut origins) = (region.clone(), region.nodes().map(|n| n.0).collect_vec());
    let mut partial = region.outputs.clone();
    for _ in 0..MOST_AXES {
        let mut gathered = vec![];
        for (&id, group) in partial.iter().cartesian_product(&groups) {
            if seeded[id].replication.covers(group) {
                continue;
            }
            for (dim, size) in seeded[id].ty.shape().to_vec().into_iter().enumerate() {
                let attrs =
                    [("dim", dim.into()), ("group", group.clone().into()), ("sizes", size.into())];
                gathered.extend(seeded.add("", Op::AllGather, &[id], &attrs));
                origins.resize(seeded.len(), origins[id.0]);
            }
        }
        partial = gathered;
    }
    (seeded, origins)
}

fn most_whole(
    region: &Graph,
    seeded: &Graph,
    saturated: &mut Saturated,
    options: &Options,
) -> Solution {
    let choices = saturated.choices(seeded, |operator, operands, result| {
        let price = options.cluster.price_in_context(operator, operands, result.ty);
        distance_from_whole(operator, result.replication) + Objective::Time.score(price)
    });
    let extraction = extract(&choices.problem, &choices.start, |_, _| true);
    let chosen = choices.build(&extraction.selection);
    let distance = |graph: &Graph| -> Score {
        let each = graph.nodes().map(|(_, n)| distance_from_whole(&n.operator, &n.replication));
        each.sum()
    };
    let is_new = distance(&chosen.graph) < distance(region);
    Solution {
        steps: if is_new { saturated.proof(&chosen) } else { vec![] },
        chosen: if is_new { chosen } else { Chosen::unchanged(region) },
        is_new,
        score: 0,
        fired: saturated.fired().map(str::to_owned).collect(),
        complete: true,
    }
}

/// Each of these terms outweighs any number of the next, and the last outweighs all times.
fn distance_from_whole(operator: &Operator, result: &Replication) -> Score {
    let (op, weight) = (operator.op(), |tier: u32| 1 << (60 + 12 * tier));
    if op == Op::AllGather {
        weight(0)
    } else if op.is(Class::Collective) || op == Op::ByRank {
        weight(3)
    } else if op.multiplies_matrices() {
        weight(2) * Score::from(*result != Replication::Everywhere)
    } else {
        // A stack hides that its matrices are independent.
        weight(1) * Score::from(op == Op::Concat)
    }
}
