//! Sorts nodes into levels, so that no path between two nodes of one level leads through a cut.
//!
//! A cut is a node that no region may hold. If a region both fed one and used its result, a rewrite
//! could make the cut depend on itself.

use itertools::Itertools;

use super::connect::connected;
use super::is_computed;
use crate::ir::{Class, Graph, Node, NodeId, Order};

/// Never falls along an edge. A cut stands before the other nodes of its level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Level {
    /// How many pinned nodes there are up to here. No region spans one, so that a plan cannot come
    /// between the members of a pinned group.
    pins: usize,
    cuts: usize,
}

pub(super) fn is_cut(node: &Node) -> bool {
    node.operator.has_effect() || is_pinned(node)
}

fn is_pinned(node: &Node) -> bool {
    node.pin.is_some() && !node.op().is(Class::Generator)
}

/// Work that is connected and has no cut written within it stays on one level. It takes the level
/// of its first user, or the earliest that it can if it has none.
pub(super) fn levels(graph: &Graph, order: &Order) -> Vec<Level> {
    let mut levels = vec![Level::default(); graph.len()];
    let cuts = graph.nodes().filter(|(_, node)| is_cut(node)).map(|(id, _)| id).collect_vec();
    if cuts.is_empty() {
        return levels;
    }
    let pins = cuts.iter().copied().filter(|&id| is_pinned(&graph[id])).collect_vec();
    let count = |nodes: &[NodeId], id: NodeId| nodes.partition_point(|&other| other <= id);
    let parts = connected(graph, |id| count(&cuts, id));
    let units = cuts.iter().map(|&id| vec![id]).chain(parts);
    let units = units.sorted_by_key(|unit| count(&cuts, unit[0])).collect_vec();
    let needs = |unit: &[NodeId]| {
        let all = unit.iter().flat_map(|&id| graph[id].operands.iter().chain(order.before(id)));
        all.copied().filter(|&id| is_computed(&graph[id])).collect_vec()
    };
    let rise = |from: NodeId, to: NodeId| usize::from(!is_cut(&graph[from]) && is_cut(&graph[to]));

    for unit in &units {
        let above = needs(unit).into_iter().map(|need| {
            let level = levels[need.0];
            Level { cuts: level.cuts + rise(need, unit[0]), ..level }
        });
        let level = above.fold(Level { pins: count(&pins, unit[0]), cuts: 0 }, Ord::max);
        unit.iter().for_each(|id| levels[id.0] = level);
    }
    let mut latest = vec![None::<Level>; graph.len()];
    for unit in units.iter().rev() {
        let earliest = levels[unit[0].0];
        let wanted = unit.iter().filter_map(|id| latest[id.0]).min();
        let can_move = |to: &Level| to.pins == earliest.pins && !is_cut(&graph[unit[0]]);
        let level = wanted.filter(can_move).unwrap_or(earliest);
        unit.iter().for_each(|id| levels[id.0] = level);
        for need in needs(unit) {
            let bound = Level { cuts: level.cuts.saturating_sub(rise(need, unit[0])), ..level };
            latest[need.0] = Some(latest[need.0].map_or(bound, |other| other.min(bound)));
        }
    }
    levels
}
