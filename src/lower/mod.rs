//! Turns a graph into the plan of one rank. Knows nothing of rules, costs or back ends.
//!
//! What all ranks must agree on, the order of the work and the layout of each value, is decided
//! once from the graph alone. Each rank then fills in its own sizes.

mod arena;
mod builder;
mod collective;
mod compute;
mod layout;
mod views;
mod vocabulary;

use commsat_runtime::plan::Plan;
use fixedbitset::FixedBitSet;
use itertools::Itertools;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::Dfs;

use self::builder::Builder;
use self::layout::Layouts;
use crate::diagnostic::{Diagnostic, Result};
use crate::ir::{Graph, Node, NodeId, Op};
use crate::schedule::{Launch, launches, verify};

/// A graph that can run.
pub(crate) struct Lowering<'a> {
    graph: &'a Graph,
    tasks: Vec<Task>,
    layouts: Layouts,
}

enum Task {
    /// An input, a view or a generator, which takes no work of its own.
    Passive(NodeId),
    Launch(Launch),
}

impl<'a> Lowering<'a> {
    /// Refuses a graph with a node that no back end can run.
    pub fn new(graph: &'a Graph) -> Result<Self> {
        graph.nodes().try_for_each(|(_, node)| check_runnable(node))?;
        verify(graph)?;
        if let Some(name) = named_results(graph).map(|(name, _)| name).duplicates().next() {
            return Err(Diagnostic::error(format!("two results are called `{name}`")).into());
        }
        let tasks = tasks(graph);
        Ok(Self { graph, layouts: Layouts::choose(graph, &tasks), tasks })
    }

    pub fn plan(&self, rank: usize) -> Plan {
        let needed = self.needed(rank);
        let mut builder = Builder::new(self.graph, &self.layouts, rank);
        for task in &self.tasks {
            match task {
                Task::Passive(id) if needed[id.0] => builder.passive(*id),
                Task::Passive(_) => {}
                Task::Launch(launch) => {
                    let nodes =
                        Vec::from_iter(launch.nodes.iter().copied().filter(|id| needed[id.0]));
                    builder.launch(&nodes, &launch.writes);
                }
            }
        }
        builder.finish(named_results(self.graph))
    }

    /// A rank skips what only other ranks pick, but never a collective: its peers would wait.
    fn needed(&self, rank: usize) -> FixedBitSet {
        let graph = self.graph;
        let root = NodeIndex::new(graph.len());
        let mut uses = DiGraph::<(), ()>::with_capacity(graph.len() + 1, 2 * graph.len());
        (0..=graph.len()).for_each(|_| _ = uses.add_node(()));
        let waits = graph.nodes().filter(|(_, node)| node.op() == Op::Wait);
        let always = graph.collectives().chain(waits).chain(graph.inputs()).map(|(id, _)| id);
        uses.extend_with_edges(
            always.chain(graph.results()).map(|id| (root, NodeIndex::new(id.0))),
        );
        for (id, node) in graph.nodes() {
            let edge = |operand: &NodeId| (NodeIndex::new(id.0), NodeIndex::new(operand.0));
            uses.extend_with_edges(operands_on(node, rank).iter().map(edge));
        }
        let mut search = Dfs::new(&uses, root);
        while search.next(&uses).is_some() {}
        search.discovered
    }
}

/// The outputs as `out0`, `out1`, ..., and then each update under the name of its input.
pub(crate) fn named_results(graph: &Graph) -> impl Iterator<Item = (String, NodeId)> {
    let outputs = graph.outputs.iter().enumerate().map(|(index, &id)| (format!("out{index}"), id));
    outputs.chain(
        graph.updates.iter().map(|update| (graph[update.input].name.to_string(), update.value)),
    )
}

/// The operands that `rank` reads.
fn operands_on(node: &Node, rank: usize) -> &[NodeId] {
    match node.op() {
        Op::ByRank => {
            std::slice::from_ref(&node.operands[vocabulary::size(node.operator.int("pick"), rank)])
        }
        _ => &node.operands,
    }
}

fn check_runnable(node: &Node) -> Result<()> {
    let mut is_static = node.ty.shape().iter().all(|size| size.is_static());
    for attr in node.operator.attrs() {
        attr.walk(&mut |attr| is_static &= attr.as_int().is_none_or(|int| int.is_static()));
    }
    let why = match node.op() {
        Op::Call => format!("commsat has no kernel for `{}`", node.operator.text("target")),
        Op::Item => "it reads a size on the host".into(),
        Op::Input if node.ty.tensor().is_none() => {
            format!("it is of type {}, not a tensor", node.ty)
        }
        _ if !is_static => "it depends on a size that is not known ahead of the run".into(),
        _ => return Ok(()),
    };
    let name = if node.name.is_empty() { node.op().name() } else { &node.name };
    let origin = node.source.as_ref().map(|source| format!(" ({source})")).unwrap_or_default();
    Err(Diagnostic::error(format!("cannot run `{name}`{origin}: {why}")).into())
}

/// The launches in their order, each after the passive nodes that it is the first to read.
fn tasks(graph: &Graph) -> Vec<Task> {
    let (mut tasks, mut placed) = (Vec::new(), vec![false; graph.len()]);
    let mut place = |reads: Vec<NodeId>, launch: Option<Launch>| {
        let (mut pending, mut passive) = (reads, Vec::new());
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut placed[id.0], true) {
                passive.push(id);
                pending.extend(&graph[id].operands);
            }
        }
        tasks.extend(passive.into_iter().sorted().map(Task::Passive));
        launch.iter().flat_map(|launch| &launch.nodes).for_each(|id| placed[id.0] = true);
        tasks.extend(launch.map(Task::Launch));
    };
    place(graph.inputs().map(|(id, _)| id).collect(), None);
    launches(graph).into_iter().for_each(|launch| place(launch.reads.clone(), Some(launch)));
    place(graph.results().collect(), None);
    tasks
}
