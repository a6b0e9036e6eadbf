//! Turns a graph into the plan of one rank. Knows nothing of rules, costs or back ends.
//!
//! What all ranks must agree on, the order of the work and the layout of each value, is decided
//! once from the graph alone. Each rank then fills in its own sizes.

mod arena;
mod builder;
mod collective;
mod compute;
mod layout;
mod runnable;
mod views;
mod vocabulary;

use commsat_runtime::plan::Plan;
use fixedbitset::FixedBitSet;
use itertools::Itertools;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::Dfs;

use self::builder::Builder;
use self::layout::Layouts;
pub(crate) use self::runnable::is_static;
pub(crate) use self::vocabulary::dtype;
use crate::ir::{Graph, Launch, Node, NodeId, Op};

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
    /// The steps since the last collective are its epilogue.
    EndEpilogue,
}

impl<'a> Lowering<'a> {
    /// The graph must have been found [static](is_static), or be a stage of one that was not.
    pub fn new(graph: &'a Graph) -> Self {
        let tasks = tasks(graph);
        Self { graph, layouts: Layouts::choose(graph, &tasks), tasks }
    }

    pub fn plan(&self, rank: usize) -> Plan {
        let needed = self.needed(rank);
        let mut builder = Builder::new(self.graph, &self.layouts, rank);
        for task in &self.tasks {
            match task {
                Task::Passive(id) if needed[id.0] => builder.passive(*id),
                Task::Passive(_) => {}
                Task::EndEpilogue => builder.end_epilogue(),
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
            std::slice::from_ref(&node.operands[vocabulary::size(node.operator.pick(), rank)])
        }
        _ => &node.operands,
    }
}

/// The launches in their order, each after the passive nodes that it is the first to read.
fn tasks(graph: &Graph) -> Vec<Task> {
    let (mut tasks, mut placed) = (Vec::new(), vec![false; graph.len()]);
    let mut place = |reads: Vec<NodeId>, then: Option<Task>| {
        let (mut pending, mut passive) = (reads, Vec::new());
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut placed[id.0], true) {
                passive.push(id);
                pending.extend(&graph[id].operands);
            }
        }
        tasks.extend(passive.into_iter().sorted().map(Task::Passive));
        if let Some(Task::Launch(launch)) = &then {
            launch.nodes.iter().for_each(|id| placed[id.0] = true);
        }
        tasks.extend(then);
    };
    place(graph.inputs().map(|(id, _)| id).collect(), None);
    for launch in graph.launches() {
        if launch.parts.is_empty() {
            place(launch.reads.clone(), Some(Task::Launch(launch)));
            continue;
        }
        place(launch.reads, None);
        launch
            .parts
            .into_iter()
            .for_each(|part| place(part.reads.clone(), Some(Task::Launch(part))));
        place(vec![], Some(Task::EndEpilogue));
    }
    place(graph.results().collect(), None);
    tasks
}
