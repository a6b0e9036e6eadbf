//! Cuts a graph into regions that are rewritten apart, and joins their plans again.
//!
//! Effects stay outside all regions, and part what they depend on from what depends on them. The
//! rest falls into regions that share no tensor, and a long one is cut further into windows.

mod batch;
mod connect;
mod join;
mod levels;
mod windows;

use std::collections::HashMap;

use itertools::Itertools;

pub(crate) use batch::batches;
pub(crate) use join::join;
pub(crate) use windows::Windows;

use self::connect::{Part, connected};
use self::levels::{Level, levels};
use crate::ir::{Class, Graph, Node, NodeId, Op, Operator, Rebuild};

pub(crate) struct Region {
    /// Its inputs are named by position, so that like regions are equal graphs.
    pub graph: Graph,
    /// For each node of `graph`, the node of the whole that it is or stands for.
    pub nodes: Vec<NodeId>,
    /// The nodes of the whole that it computes, the earliest first.
    pub members: Vec<NodeId>,
    /// Its level, and how many regions in a row it follows there. Regions at one depth do not
    /// depend on each other.
    depth: (Level, usize),
}

/// Equal for regions that differ only in their names.
pub(crate) type Structure = (Vec<(Operator, Vec<NodeId>)>, Vec<NodeId>);

impl Region {
    pub fn structure(&self) -> Structure {
        let nodes =
            self.graph.nodes().map(|(_, node)| (node.operator.clone(), node.operands.clone()));
        (nodes.collect(), self.graph.outputs.clone())
    }
}

/// Numbers the regions in order, giving like ones the same number.
pub(crate) fn kinds<'a>(regions: impl IntoIterator<Item = &'a Region>) -> Vec<usize> {
    let mut known = HashMap::new();
    let kind = |region: &'a Region| {
        let next = known.len();
        *known.entry(region.structure()).or_insert(next)
    };
    regions.into_iter().map(kind).collect()
}

/// Cuts `graph`, which has no dead nodes, into regions, each after those that it needs. Long ones
/// are cut into windows, away from the cuts between the `earlier` ones.
pub(crate) fn cut(graph: &Graph, earlier: &Windows) -> (Vec<Region>, Windows) {
    let levels = levels(graph, &graph.order());
    let mut parts = connected(graph, |id| levels[id.0]);
    let windows = Windows::cut(graph, &parts, earlier);
    if windows.is_cut() {
        parts = connected(graph, |id| (levels[id.0], windows.of(id)));
    }
    (regions(graph, parts, &levels), windows)
}

/// The regions of `graph` within the given windows.
pub(crate) fn split(graph: &Graph, windows: &Windows) -> Vec<Region> {
    let levels = levels(graph, &graph.order());
    regions(graph, connected(graph, |id| (levels[id.0], windows.of(id))), &levels)
}

fn regions(graph: &Graph, parts: Vec<Part>, levels: &[Level]) -> Vec<Region> {
    let mut part_of = vec![None; graph.len()];
    for (index, part) in parts.iter().enumerate() {
        part.iter().for_each(|id| part_of[id.0] = Some(index));
    }
    let mut escapes = vec![false; graph.len()];
    graph.results().for_each(|id| escapes[id.0] = true);
    for (id, node) in graph.nodes() {
        for operand in &node.operands {
            escapes[operand.0] |= part_of[operand.0] != part_of[id.0];
        }
    }

    let mut regions = Vec::<Region>::with_capacity(parts.len());
    for members in parts {
        let operands = members.iter().flat_map(|&id| &graph[id].operands);
        let needed = operands.filter_map(|operand| regions.get(part_of[operand.0]?));
        let later = needed.map(|region| (region.depth.0, region.depth.1 + 1));
        let depth = later.fold((levels[members[0].0], 0), Ord::max);
        regions.push(region(graph, &members, &escapes, depth));
    }
    regions
}

/// Generators are not: they are copied into every region that uses them.
fn is_computed(node: &Node) -> bool {
    node.op() != Op::Input && !node.op().is(Class::Generator)
}

fn region(whole: &Graph, members: &[NodeId], escapes: &[bool], depth: (Level, usize)) -> Region {
    let graph = Graph::new(whole.world_size());
    let mut region = Region { graph, nodes: vec![], members: members.to_vec(), depth };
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
    /// For each node, its place in an order that the dataflow alone decides.
    fn dataflow_places(&self) -> Vec<NodeId> {
        let mut rebuild = Rebuild::new(&self.graph);
        self.graph.outputs.iter().for_each(|&id| _ = rebuild.value(id));
        self.graph.nodes().map(|(id, _)| rebuild.value(id)).collect()
    }

    /// The same region with each node moved to its place, which must be after its operands'.
    fn reordered(&self, place: impl Fn(NodeId) -> NodeId) -> Self {
        let graph = Graph::new(self.graph.world_size());
        let mut moved = Self { graph, nodes: vec![], members: self.members.clone(), ..*self };
        for (id, node) in self.graph.nodes().sorted_by_key(|&(id, _)| place(id)) {
            let operands = node.operands.iter().map(|&operand| place(operand)).collect();
            match node.op() {
                Op::Input => moved.add_input(node, self.nodes[id.0]),
                _ => moved.add_like(node, operands, self.nodes[id.0]),
            };
        }
        moved.graph.outputs = self.graph.outputs.iter().map(|&id| place(id)).collect();
        moved
    }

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
