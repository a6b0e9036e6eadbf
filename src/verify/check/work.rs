//! Counts the work of a check, so that it ends at the same point on every machine.
//!
//! A unit is about the time that the evaluator takes for one element.

use crate::ir::{Class, Graph, Int, Node};

pub(super) type Work = u64;

/// What a node costs on one rank before its first element.
const PER_TENSOR: Work = 40;
/// About how many operators spell attention.
const ATTENTION_STEPS: Work = 25;
/// What it costs to type one node of a draft.
const PER_DRAFTED_NODE: Work = 100;

/// The work of evaluating every node of `graph` once.
pub(super) fn to_evaluate(graph: &Graph) -> Work {
    let ranks = graph.world_size() as Work;
    let on_a_rank = |node: &Node| {
        let read = node.operands.iter().map(|&id| extent(graph[id].ty.shape())).max().unwrap_or(0);
        let written = extent(node.ty.shape());
        let steps = match node.op() {
            op if op.multiplies_matrices() => {
                let factor = graph[node.operands[node.operands.len() - 2]].ty.shape();
                written.saturating_mul(extent(&factor[factor.len() - 1..])) / 4
            }
            op if op.attends() => {
                let [q, k] = [0, 1].map(|index| graph[node.operands[index]].ty.shape());
                let scores = extent(q).saturating_mul(extent(&k[2..3]));
                ATTENTION_STEPS.saturating_mul(scores.saturating_add(2 * PER_TENSOR))
            }
            op if op.is(Class::Collective) => 4 * extent(&[node.operator.group().size().clone()]),
            _ => 0,
        };
        // Each rank looks among the others for one that computes the same.
        (PER_TENSOR + ranks / 4).saturating_add(read.max(written)).saturating_add(steps)
    };
    let nodes = graph.nodes().map(|(_, node)| on_a_rank(node));
    nodes.fold(0, Work::saturating_add).saturating_mul(ranks)
}

/// The work of typing this many `nodes` on this many `ranks`.
pub(super) fn to_draft(nodes: usize, ranks: usize) -> Work {
    nodes as Work * (PER_DRAFTED_NODE + ranks as Work)
}

/// The most elements of `shape` on a rank. The evaluator also steps along an empty tensor.
fn extent(shape: &[Int]) -> Work {
    let most = |size: &Int| size.values().and_then(|sizes| sizes.iter().copied().max());
    let sizes = shape.iter().map(|size| most(size).map_or(Work::MAX, |most| most.max(1) as Work));
    sizes.fold(1, Work::saturating_mul)
}
