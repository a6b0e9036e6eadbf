//! Groups like pointwise results, such as an optimizer's new states, so that Inductor computes each
//! group in one kernel. It launches a kernel for each tensor unless a `_foreach_` call joins them.

use std::collections::HashSet;

use itertools::Itertools;

use super::originals::{add_call, add_get};
use crate::ir::{Attr, Class, Graph, Node, NodeId, Op, Rebuild, Type};

/// Fewer like results are more likely a model's activations, which Inductor fuses in other ways.
const LEAST_MEMBERS: usize = 4;

/// `graph` with each group passed through one call, and the names of those calls. Only values
/// that are named in `pointwise` are grouped.
pub(super) fn group(graph: &Graph, pointwise: &HashSet<&str>) -> (Graph, Vec<String>) {
    let joined = graph.nodes().filter(|(_, node)| node.op() == Op::Concat);
    let stored = joined.flat_map(|(_, node)| node.operands.iter().copied()).chain(graph.results());
    let stored: HashSet<NodeId> =
        stored.filter(|&id| pointwise.contains(&*graph[id].name)).collect();
    let (mut rebuild, mut calls) = (Rebuild::with_inputs(graph), vec![]);
    // The plan has chosen what runs beside each collective, so no node passes one.
    let ids = graph.nodes().map(|(id, _)| id).collect_vec();
    for span in ids.chunk_by(|a, b| !is_event(&graph[*a]) && !is_event(&graph[*b])) {
        // Nodes with equally many stored values before them do not depend on each other's results.
        let mut depths = Vec::<usize>::with_capacity(span.len());
        for &id in span {
            let inside = graph[id].operands.iter().filter(|x| **x >= span[0]);
            let after = |x: &NodeId| depths[x.0 - span[0].0] + usize::from(stored.contains(x));
            depths.push(inside.map(after).max().unwrap_or(0));
        }
        let depth = |id: &NodeId| depths[id.0 - span[0].0];
        let members = span.iter().copied().filter(|id| stored.contains(id));
        let groups = members.into_group_map_by(|id| (depth(id), graph[*id].op(), &graph[*id].ty));
        let groups = groups.into_values().filter(|group| group.len() >= LEAST_MEMBERS);
        let groups = groups.sorted().collect_vec();
        let level = |id: &NodeId| if groups.is_empty() { 0 } else { depth(id) };
        for (at, nodes) in &span.iter().copied().sorted_by_key(level).chunk_by(level) {
            nodes.for_each(|id| _ = rebuild.value(id));
            let due = groups.iter().filter(|group| depth(&group[0]) == at);
            calls.extend(due.map(|group| call(&mut rebuild, group)));
        }
    }
    (rebuild.finish(), calls)
}

fn is_event(node: &Node) -> bool {
    node.operator.communicates() || node.op() == Op::Wait || node.operator.has_effect()
}

/// The names of the floats that pointwise operators give, and of their reshapes.
pub(super) fn pointwise_floats(graph: &Graph) -> HashSet<&str> {
    let mut names = HashSet::new();
    for (_, node) in graph.nodes() {
        let is_float = node.ty.tensor().is_some_and(|x| x.dtype.is_float() && x.dtype.bytes() > 1);
        let reshapes = node.op() == Op::Reshape && names.contains(&*graph[node.operands[0]].name);
        names.extend(
            (reshapes || (is_float && node.op().is(Class::Pointwise))).then_some(&*node.name),
        );
    }
    names
}

fn call(rebuild: &mut Rebuild, group: &[NodeId]) -> String {
    let (old, operands) = (rebuild.old, group.iter().map(|&id| rebuild[id]).collect_vec());
    let args = (0..operands.len()).map(Attr::Operand).collect();
    let target = "side_by_side".into();
    let call = add_call(&mut rebuild.new, &old[group[0]], (&target, args), operands, Type::Unknown);
    for (index, &id) in group.iter().enumerate() {
        let value = add_get(&mut rebuild.new, &old[id], call, index, &old[id].ty);
        rebuild.replace(id, value);
    }
    rebuild.new[call].name.to_string()
}
