//! Finds the sets of nodes that are rewritten together.

use std::collections::HashMap;
use std::hash::Hash;

use itertools::Itertools;
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use petgraph::unionfind::UnionFind;

use super::is_computed;
use super::levels::is_cut;
use crate::ir::{Class, DType, Graph, Int, NodeId, Op, Type};

/// A computed scalar or constant with this many users is taken for a setting, such as a scheduled
/// learning rate or an identity matrix.
const MANY_USERS: usize = 3;

/// The nodes of one set, in order.
pub(super) type Part = Vec<NodeId>;

/// The sets of nodes that tensors connect within one `place`, each after those that it needs. A
/// scalar that many share must not make one set of every matrix.
pub(super) fn connected<P: Copy + Eq + Hash>(
    graph: &Graph,
    place: impl Fn(NodeId) -> P,
) -> Vec<Part> {
    let mut users = vec![0; graph.len()];
    graph.nodes().flat_map(|(_, node)| &node.operands).for_each(|id| users[id.0] += 1);
    let is_tuple = |id: NodeId| matches!(graph[id].ty, Type::Tuple(_));
    let is_scalar =
        |id: NodeId| !is_tuple(id) && Int::product(graph[id].ty.shape()) == Int::Const(1);
    let mut is_constant = Vec::<bool>::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let is_local = node.op() != Op::Input && !node.operator.communicates() && !is_cut(node);
        is_constant.push(is_local && node.operands.iter().all(|id| is_constant[id.0]));
    }
    // Rules must see how an index was made.
    let is_index = |id: NodeId| graph[id].ty.tensor().is_some_and(|x| x.dtype == DType::I64);
    let is_table = |id: NodeId| is_constant[id.0] && !is_index(id);
    // A tensor that is read before a setting and again after it, as a gradient is by a global clip
    // and then by the step, must not tie its two readers together.
    let mut settings_before = vec![0; graph.len()];

    let mut place_of = vec![None; graph.len()];
    let (mut sets, mut readers) = (UnionFind::new(graph.len()), vec![]);
    for (id, node) in graph.nodes().filter(|(_, node)| is_computed(node) && !is_cut(node)) {
        let place = place(id);
        place_of[id.0] = Some(place);
        let mut shared = vec![];
        for &operand in node.operands.iter().filter(|&&id| !graph[id].op().is(Class::Generator)) {
            let is_loose =
                || !node.op().is(Class::Collective) && (is_scalar(operand) || is_table(operand));
            let mut before = settings_before[operand.0];
            if place_of[operand.0] != Some(place) {
                shared.extend((!is_loose()).then_some(operand));
            } else if users[operand.0] < MANY_USERS || !is_loose() || is_scalar(id) {
                sets.union(id.0, operand.0);
            } else {
                before += usize::from(!is_constant[operand.0]);
            }
            settings_before[id.0] = settings_before[id.0].max(before);
        }
        readers.extend(shared.into_iter().map(|x| (id, (place, x, settings_before[id.0]))));
    }

    // A local statistic, as for a log, must not make one matrix's set unlike the others'.
    let placed = || graph.nodes().filter(|(id, _)| place_of[id.0].is_some());
    let mut is_statistic = vec![true; graph.len()];
    let mut is_inner = vec![false; graph.len()];
    for (id, node) in placed().rev() {
        let is_light = !node.operator.communicates() && !node.op().multiplies_matrices();
        is_statistic[sets.find_mut(id.0)] &= is_light && (is_inner[id.0] || is_scalar(id));
        node.operands.iter().for_each(|x| is_inner[x.0] |= sets.equiv(id.0, x.0));
    }
    let readers = readers.into_iter().map(|(id, read)| (id, (read, is_statistic[sets.find(id.0)])));
    let mut first_reader = HashMap::new();
    for (id, key) in readers.collect_vec() {
        sets.union(id.0, *first_reader.entry(key).or_insert(id.0));
    }

    // Sets that need each other, as through a norm of them all, are one.
    let mut needs = DiGraphMap::<usize, ()>::new();
    for (id, node) in placed() {
        let user = needs.add_node(sets.find_mut(id.0));
        for operand in node.operands.iter().filter(|operand| place_of[operand.0].is_some()) {
            needs.add_edge(user, sets.find_mut(operand.0), ());
        }
    }
    let members = placed().map(|(id, _)| id).into_group_map_by(|id| sets.find_mut(id.0));
    let part =
        |cycle: Vec<usize>| cycle.iter().flat_map(|set| &members[set]).copied().sorted().collect();
    kosaraju_scc(&needs).into_iter().map(part).collect()
}
