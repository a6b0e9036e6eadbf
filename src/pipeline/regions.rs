//! Cuts a graph into regions that are rewritten apart, and joins their plans again.
//!
//! Nothing crosses a barrier, so the graph is first cut at each one. What lies between two falls
//! into regions that share no tensor.

use std::collections::HashMap;

use itertools::Itertools;
use petgraph::unionfind::UnionFind;

use crate::ir::{Class, Graph, Int, Node, NodeId, Op, Operator};
use crate::saturate::Chosen;

pub(super) struct Region {
    /// Its inputs are named by position, so that like regions are equal graphs.
    pub graph: Graph,
    /// For each node of `graph`, the node of the whole that it is or stands for.
    pub nodes: Vec<NodeId>,
    /// How many barriers come before it.
    stretch: usize,
}

impl Region {
    /// Equal for regions that differ only in their names.
    pub fn structure(&self) -> (Vec<(&Operator, &[NodeId])>, &[NodeId]) {
        let nodes = self.graph.nodes().map(|(_, node)| (&node.operator, node.operands.as_slice()));
        (nodes.collect(), &self.graph.outputs)
    }
}

/// The regions of `graph`, which has no dead nodes, in order of their first nodes.
pub(super) fn split(graph: &Graph) -> Vec<Region> {
    // Generators are copied into every region that uses them.
    let (mut stretch_of, mut barriers) = (vec![None; graph.len()], 0);
    let (mut sets, mut first_user) = (UnionFind::new(graph.len()), HashMap::new());
    for (id, node) in
        graph.nodes().filter(|(_, node)| node.op() != Op::Input && !node.op().is(Class::Generator))
    {
        if cuts(node) {
            barriers += 1;
            continue;
        }
        stretch_of[id.0] = Some(barriers);
        for &operand in
            node.operands.iter().filter(|&&operand| !graph[operand].op().is(Class::Generator))
        {
            // A shared learning rate must not make one region of every matrix.
            let is_scalar = Int::product(graph[operand].ty.shape()) == Int::Const(1);
            if stretch_of[operand.0] == Some(barriers) {
                sets.union(id.0, operand.0);
            } else if !is_scalar || node.op().is(Class::Collective) {
                sets.union(id.0, *first_user.entry((barriers, operand)).or_insert(id.0));
            }
        }
    }

    let mut escapes = vec![false; graph.len()];
    graph.results().for_each(|id| escapes[id.0] = true);
    for (id, node) in graph.nodes() {
        node.operands.iter().for_each(|operand| escapes[operand.0] |= !sets.equiv(id.0, operand.0));
    }
    let members = graph
        .nodes()
        .filter_map(|(id, _)| Some(((stretch_of[id.0]?, sets.find(id.0)), id)))
        .into_group_map();
    let ordered = members.into_iter().sorted_by_key(|(_, members)| members[0]);
    ordered.map(|((stretch, _), members)| region(graph, &members, &escapes, stretch)).collect()
}

/// Pinned operators must reach the scheduler as they are, so they count as barriers here.
fn cuts(node: &Node) -> bool {
    node.operator.is_barrier() || (node.pin.is_some() && !node.op().is(Class::Generator))
}

fn region(whole: &Graph, members: &[NodeId], escapes: &[bool], stretch: usize) -> Region {
    let mut region = Region { graph: Graph::new(whole.world_size()), nodes: vec![], stretch };
    let mut own = HashMap::new();
    for &member in members {
        for &id in whole[member].operands.iter().chain([&member]) {
            if own.contains_key(&id) {
                continue;
            }
            let node = &whole[id];
            let added = if id == member || node.op().is(Class::Generator) {
                let operands = node.operands.iter().map(|operand| own[operand]).collect();
                region.graph.add_typed("", node.operator.clone(), operands, node.ty.clone())
            } else {
                let name = format!("in{}", region.graph.len());
                let sets = node.replication.to_group(whole.world_size());
                let input = region.graph.add_input(&name, node.ty.clone(), sets);
                input
                    .or_else(|_| region.graph.add_input(&name, node.ty.clone(), None))
                    .expect("the name is new")
            };
            own.insert(id, added);
            region.nodes.push(id);
        }
        region.graph.outputs.extend(escapes[member.0].then(|| own[&member]));
    }
    region
}

/// `whole` with each region replaced by its plan, under the names that the values had.
pub(super) fn join(whole: &Graph, plans: &[(&Region, &Chosen)]) -> Graph {
    let mut joined = Joined { whole, graph: whole.emptied(), moved: vec![None; whole.len()] };
    whole.inputs().for_each(|(id, _)| _ = joined.value(id));
    let mut barriers = whole.nodes().filter(|(_, node)| cuts(node)).map(|(id, _)| id);
    let mut passed = 0;
    for stretch in plans.chunk_by(|a, b| a.0.stretch == b.0.stretch) {
        barriers.by_ref().take(stretch[0].0.stretch - passed).for_each(|id| _ = joined.value(id));
        passed = stretch[0].0.stretch;
        joined.append(stretch);
    }
    barriers.chain(whole.results()).for_each(|id| _ = joined.value(id));
    joined
        .graph
        .take_results(whole, |id| joined.moved[id.0].expect("every result was just placed"));
    joined.graph
}

struct Joined<'a> {
    whole: &'a Graph,
    graph: Graph,
    moved: Vec<Option<NodeId>>,
}

impl Joined<'_> {
    /// Where a node of the whole is now. One that belongs to no region is copied on first use.
    fn value(&mut self, id: NodeId) -> NodeId {
        self.moved[id.0].unwrap_or_else(|| {
            let operands =
                self.whole[id].operands.iter().map(|&operand| self.value(operand)).collect();
            *self.moved[id.0].insert(self.graph.add_copy(&self.whole[id], operands))
        })
    }

    /// Appends the plans of one stretch, interleaved as their regions were.
    fn append(&mut self, plans: &[(&Region, &Chosen)]) {
        let places = plans.iter().enumerate().map(|(index, (region, chosen))| {
            chosen
                .graph
                .nodes()
                .map(move |(id, _)| (region.nodes[chosen.origins[id.0].place.0], index, id))
        });
        let mut placed = vec![vec![]; plans.len()];
        for (_, index, id) in places.kmerge() {
            let (region, chosen) = plans[index];
            let (node, origin) = (&chosen.graph[id], chosen.origins[id.0]);
            let original = region.nodes[origin.node.0];
            let added = if node.op() == Op::Input {
                self.value(original)
            } else {
                let (old, op) = (&self.whole[original], node.op());
                let name = match (origin.same_value, old.op() == op) {
                    (true, _) => old.name.to_string(),
                    (false, true) => format!("{}_local", old.name),
                    (false, false) => format!("{}_{}", old.name, op.name()),
                };
                let operands =
                    node.operands.iter().map(|operand| placed[index][operand.0]).collect();
                let added =
                    self.graph.add_typed(&name, node.operator.clone(), operands, node.ty.clone());
                self.graph.set_source(added, old.source.clone());
                added
            };
            placed[index].push(added);
        }
        for ((region, chosen), placed) in plans.iter().zip(placed) {
            for (old, new) in region.graph.outputs.iter().zip(&chosen.graph.outputs) {
                self.moved[region.nodes[old.0].0] = Some(placed[new.0]);
            }
        }
    }
}
