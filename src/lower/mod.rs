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

use std::borrow::Cow;

use commsat_runtime::plan::Plan;
use itertools::Itertools;

use self::builder::Builder;
use self::layout::Layouts;
pub(crate) use self::runnable::is_static;
pub(crate) use self::vocabulary::dtype;
use crate::ir::{Blocking, Graph, Launch, Node, NodeId, Op};

/// A graph that can run.
pub(crate) struct Lowering<'a> {
    graph: Cow<'a, Graph>,
    tasks: Vec<Task>,
    layouts: Layouts,
}

enum Task {
    /// An input, a view or a generator, which takes no work of its own.
    Passive(NodeId),
    Launch(Launch),
    /// The steps since the last collective are its epilogue.
    EndEpilogue {
        shares_rows: bool,
    },
}

impl<'a> Lowering<'a> {
    /// The graph must have been found [static](is_static), or be a stage of one that was not.
    pub fn new(graph: &'a Graph) -> Self {
        let (graph, _) = graph.without_attention(Blocking::FAST);
        let tasks = tasks(&graph);
        Self { layouts: Layouts::choose(&graph, &tasks), graph, tasks }
    }

    pub fn plan(&self, rank: usize) -> Plan {
        let needed = self.needed(rank);
        let mut builder = Builder::new(&self.graph, &self.layouts, rank);
        for task in &self.tasks {
            match task {
                Task::Passive(id) if needed[id.0] => builder.passive(*id),
                Task::Passive(_) => {}
                Task::EndEpilogue { shares_rows } => builder.end_epilogue(*shares_rows),
                Task::Launch(launch) => {
                    let nodes =
                        Vec::from_iter(launch.nodes.iter().copied().filter(|id| needed[id.0]));
                    builder.launch(&nodes, &launch.writes);
                }
            }
        }
        builder.finish(named_results(&self.graph))
    }

    /// Marks the nodes that `rank` must compute. It skips the `by_rank` operands of other ranks, but
    /// never a collective, for which its peers would wait.
    fn needed(&self, rank: usize) -> Vec<bool> {
        let mut needed = vec![false; self.graph.len()];
        let always = self.graph.collectives().chain(self.graph.inputs()).map(|(id, _)| id);
        always.chain(self.graph.results()).for_each(|id| needed[id.0] = true);
        for (id, node) in self.graph.nodes().rev() {
            needed[id.0] |= node.op() == Op::Wait;
            if needed[id.0] {
                operands_on(node, rank).iter().for_each(|operand| needed[operand.0] = true);
            }
        }
        needed
    }
}

/// The outputs as `out0`, `out1`, ..., and then each update under the name of its input.
pub(crate) fn named_results(graph: &Graph) -> impl Iterator<Item = (String, NodeId)> {
    let outputs = graph.outputs.iter().enumerate().map(|(index, &id)| (format!("out{index}"), id));
    let updates = graph.updates.iter();
    outputs.chain(updates.map(|update| (graph[update.input].name.to_string(), update.value)))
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
        for part in launch.parts {
            place(part.reads.clone(), Some(Task::Launch(part)));
        }
        place(vec![], Some(Task::EndEpilogue { shares_rows: launch.shares_rows }));
    }
    place(graph.results().collect(), None);
    tasks
}
