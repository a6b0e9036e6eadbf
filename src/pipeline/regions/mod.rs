//! Cuts a graph into regions that are rewritten apart, and joins their plans again.
//!
//! Nothing crosses a barrier, so the graph is first cut at each one. What lies between two falls
//! into regions that share no tensor, and a long one is cut further into windows.

mod batch;
mod connect;
mod join;
mod windows;

use std::collections::HashMap;

use itertools::Itertools;

pub(super) use batch::batches;
pub(super) use join::join;

use self::connect::{Part, connected};
use crate::ir::{Class, Graph, Node, NodeId, Op, Operator};

pub(super) struct Region {
    /// Its inputs are named by position, so that like regions are equal graphs.
    pub graph: Graph,
    /// For each node of `graph`, the node of the whole that it is or stands for.
    pub nodes: Vec<NodeId>,
    /// The nodes of the whole that it computes, the earliest first.
    pub members: Vec<NodeId>,
    /// How many barriers come before it, and how many regions in a row since the last. Regions at
    /// one stage do not depend on each other.
    stage: (usize, usize),
}

/// Equal for regions that differ only in their names.
pub(super) type Structure<'a> = (Vec<(&'a Operator, &'a [NodeId])>, &'a [NodeId]);

impl Region {
    pub fn structure(&self) -> Structure<'_> {
        let nodes = self.graph.nodes().map(|(_, node)| (&node.operator, node.operands.as_slice()));
        (nodes.collect(), &self.graph.outputs)
    }
}

/// Numbers the regions in order, giving like ones the same number.
pub(super) fn kinds<'a>(regions: impl IntoIterator<Item = &'a Region>) -> Vec<usize> {
    let mut known = HashMap::new();
    let kind = |region: &'a Region| {
        let next = known.len();
        *known.entry(region.structure()).or_insert(next)
    };
    regions.into_iter().map(kind).collect()
}

/// For each node, the number of the window that it is in, or 0 if its region was not cut.
pub(super) type Windows = Vec<usize>;

/// Cuts the long regions of `graph`. The cuts keep away from those between the `earlier` windows.
pub(super) fn windows(graph: &Graph, earlier: &Windows) -> Windows {
    let mut window_of = vec![0; graph.len()];
    let parts = connected(graph, &window_of);
    let cut = parts.iter().map(|part| windows::cut(graph, &part.members, earlier));
    for (index, window) in cut.filter(|windows| windows.len() > 1).flatten().enumerate() {
        window.iter().for_each(|id| window_of[id.0] = index + 1);
    }
    window_of
}

/// The regions of `graph`, which has no dead nodes, each after those that it needs.
pub(super) fn split(graph: &Graph, windows: &Windows) -> Vec<Region> {
    let (parts, mut part_of) = (connected(graph, windows), vec![None; graph.len()]);
    for (index, part) in parts.iter().enumerate() {
        part.members.iter().for_each(|id| part_of[id.0] = Some(index));
    }
    let mut escapes = vec![false; graph.len()];
    graph.results().for_each(|id| escapes[id.0] = true);
    for (id, node) in graph.nodes() {
        for operand in &node.operands {
            escapes[operand.0] |= part_of[operand.0] != part_of[id.0];
        }
    }

    let mut regions = Vec::<Region>::with_capacity(parts.len());
    for Part { barriers, members } in parts {
        let operands = members.iter().flat_map(|&id| &graph[id].operands);
        let needed = operands.filter_map(|operand| regions.get(part_of[operand.0]?));
        let later = needed.map(|region| (region.stage.0, region.stage.1 + 1));
        let stage = later.fold((barriers, 0), Ord::max);
        regions.push(region(graph, &members, &escapes, stage));
    }
    regions
}

/// Generators are not: they are copied into every region that uses them.
fn is_computed(node: &Node) -> bool {
    node.op() != Op::Input && !node.op().is(Class::Generator)
}

fn region(whole: &Graph, members: &[NodeId], escapes: &[bool], stage: (usize, usize)) -> Region {
    let graph = Graph::new(whole.world_size());
    let mut region = Region { graph, nodes: vec![], members: members.to_vec(), stage };
    let mut own = HashMap::new();
    for &member in members {
        for &id in whole[member].operands.iter().chain([&member]) {
            if own.contains_key(&id) {
                continue;
            }
            let node = &whole[id];
            let added = if id == member || node.op().is(Class::Generator) {
                let operands = node.operands.iter().map(|operand| own[operand]).collect_vec();
                region.add_like(node, operands, id)
            } else {
                region.add_input(node, id)
            };
            own.insert(id, added);
        }
        region.graph.outputs.extend(escapes[member.0].then(|| own[&member]));
    }
    region
}

impl Region {
    fn add_like(&mut self, node: &Node, operands: Vec<NodeId>, stands_for: NodeId) -> NodeId {
        self.nodes.push(stands_for);
        self.graph.add_typed("", node.operator.clone(), operands, node.ty.clone())
    }

    fn add_input(&mut self, node: &Node, stands_for: NodeId) -> NodeId {
        self.nodes.push(stands_for);
        let name = format!("in{}", self.graph.len());
        let sets = node.replication.to_group(self.graph.world_size());
        let input = self.graph.add_input(&name, node.ty.clone(), sets);
        input.or_else(|_| self.graph.add_input(&name, node.ty.clone(), None)).expect("a new name")
    }
}
