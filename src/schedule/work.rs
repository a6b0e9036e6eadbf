//! A graph's launches as tasks: what each costs, follows and holds. Knows nothing of their order.

use itertools::Itertools;

use crate::cost::{Cluster, Price, bytes, homes};
use crate::ir::{Class, Graph, Launch, NodeId, Op};

/// A task's place in its graph's order.
pub(super) type TaskId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Compute,
    /// Runs on the communication stream. With no wait of its own it is awaited at once.
    Collective {
        wait: Option<TaskId>,
    },
    Wait {
        collective: TaskId,
    },
}

pub(super) struct Task {
    pub launch: Launch,
    pub role: Role,
    pub price: Price,
    /// The tasks that must come first, in order.
    pub needs: Vec<TaskId>,
    pub users: Vec<TaskId>,
    /// Whether it is pinned to the task before it.
    pub follows: bool,
    /// The bytes of its results.
    pub allocates: f64,
    /// The temporaries that must exist while it runs, as indices of [`Work::temporaries`].
    pub holds: Vec<usize>,
}

impl Task {
    pub fn is_collective(&self) -> bool {
        matches!(self.role, Role::Collective { .. })
    }
}

/// A buffer that is freed once all its holders have run. Inputs and results stay throughout.
pub(super) struct Temporary {
    pub bytes: f64,
    /// In order.
    pub holders: Vec<TaskId>,
}

pub(super) struct Work {
    pub tasks: Vec<Task>,
    pub temporaries: Vec<Temporary>,
    pub input_bytes: f64,
    /// As [`Cluster::interference`].
    pub interference: f64,
}

impl Work {
    pub fn new(graph: &Graph, cluster: &Cluster) -> Self {
        let homes = homes(graph);
        let tasks = graph.launches().into_iter().map(|launch| Task {
            role: Role::Compute,
            price: cluster.launch_price(graph, &launch, &homes),
            needs: vec![],
            users: vec![],
            follows: false,
            allocates: (launch.writes.iter().filter(|&&id| homes[id.0] == Some(id)))
                .map(|&id| bytes(&graph[id].ty))
                .sum(),
            holds: vec![],
            launch,
        });
        let input_bytes = graph.inputs().map(|(_, node)| bytes(&node.ty)).sum();
        let (tasks, interference) = (tasks.collect(), cluster.interference);
        let mut work = Self { tasks, temporaries: vec![], input_bytes, interference };
        work.follow_edges(graph);
        work.share_launches(graph, cluster);
        work.chain_pins(graph);
        work.list_users();
        work.hold_temporaries(graph, &homes);
        work
    }

    pub fn ids(&self) -> std::ops::Range<TaskId> {
        0..self.tasks.len()
    }

    /// The first node of a task, which is its only one unless it is a fused kernel.
    pub fn node(&self, id: TaskId) -> NodeId {
        self.tasks[id].launch.nodes[0]
    }

    /// `id` and the tasks that are pinned behind it.
    pub fn with_followers(&self, id: TaskId) -> std::ops::Range<TaskId> {
        id..id + 1 + self.tasks[id + 1..].iter().take_while(|task| task.follows).count()
    }

    /// How long one of the two streams has work.
    pub fn busy_us(&self, communicating: bool) -> f64 {
        let own = self.tasks.iter().filter(|task| task.is_collective() == communicating);
        own.map(|task| task.price.time_us).sum()
    }

    /// No order of these tasks costs less.
    pub fn least_price(&self) -> Price {
        Price {
            time_us: self.busy_us(false).max(self.busy_us(true)),
            wire_bytes: self.tasks.iter().map(|task| task.price.wire_bytes).sum::<f64>().round(),
            collectives: self.tasks.iter().map(|task| task.price.collectives).sum(),
        }
    }

    fn follow_edges(&mut self, graph: &Graph) {
        // For each node, the task that writes it, or the tasks that a view must wait for.
        let (mut writers, order) = (vec![vec![]; graph.len()], graph.order());
        for (id, task) in self.tasks.iter().enumerate() {
            task.launch.nodes.iter().for_each(|node| writers[node.0].push(id));
        }
        for (id, node) in graph.nodes().filter(|(_, node)| node.op().is(Class::View)) {
            let behind = node.operands.iter().chain(order.before(id)).flat_map(|x| &writers[x.0]);
            writers[id.0] = behind.copied().sorted_unstable().dedup().collect();
        }
        for id in self.ids() {
            let task = &mut self.tasks[id];
            task.needs.extend(task.launch.reads.iter().flat_map(|read| &writers[read.0]));
            let operator = &graph[task.launch.nodes[0]].operator;
            if operator.communicates() {
                task.role = Role::Collective { wait: None };
            } else if let (Op::Wait, &[collective]) = (operator.op(), task.needs.as_slice()) {
                task.role = Role::Wait { collective };
                self.tasks[collective].role = Role::Collective { wait: Some(id) };
            }
            let Task { launch, needs, .. } = &mut self.tasks[id];
            let earlier = launch.nodes.iter().flat_map(|&node| order.before(node));
            needs.extend(earlier.flat_map(|node| &writers[node.0]));
        }
    }

    /// Neighbours that run one kernel on different tensors take one launch.
    fn share_launches(&mut self, graph: &Graph, cluster: &Cluster) {
        let mut first = 0;
        for id in self.ids().skip(1) {
            let (earlier, task) = (&self.tasks[id - 1], &self.tasks[id]);
            let saved_us = match task.needs.iter().all(|&need| need < first) {
                true => cluster.shared_launch_saving_us(graph, &earlier.launch, &task.launch),
                false => 0.0,
            };
            first = if saved_us > 0.0 { first } else { id };
            self.tasks[id].price.time_us -= saved_us;
        }
    }

    /// A pinned group starts when all its members can, and ends before any of their users starts.
    fn chain_pins(&mut self, graph: &Graph) {
        let pins = self.ids().map(|id| graph[self.node(id)].pin).collect_vec();
        for id in self.ids().skip(1) {
            self.tasks[id].follows = pins[id].is_some() && pins[id] == pins[id - 1];
        }
        let mut first = 0;
        for id in self.ids() {
            first = if self.tasks[id].follows { first } else { id };
            let outside = self.tasks[id].needs.iter().filter(|&&need| need < first);
            let outside = outside.map(|&need| self.with_followers(need).end - 1).collect_vec();
            self.tasks[first].needs.extend(outside);
            self.tasks[id].needs.extend((id > first).then(|| id - 1));
        }
    }

    fn list_users(&mut self) {
        for id in self.ids() {
            let needs = self.tasks[id].needs.drain(..).sorted_unstable().dedup().collect_vec();
            needs.iter().for_each(|&need| self.tasks[need].users.push(id));
            self.tasks[id].needs = needs;
        }
    }

    fn hold_temporaries(&mut self, graph: &Graph, homes: &[Option<NodeId>]) {
        let mut holders = vec![vec![]; graph.len()];
        for (id, task) in self.tasks.iter().enumerate() {
            let awaited = match task.role {
                Role::Wait { collective } => self.tasks[collective].launch.reads.as_slice(),
                _ => &[],
            };
            let values = task.launch.reads.iter().chain(&task.launch.writes).chain(awaited);
            values.filter_map(|value| homes[value.0]).for_each(|home| holders[home.0].push(id));
        }
        let lasting = graph.results().chain(graph.inputs().map(|(id, _)| id));
        lasting.filter_map(|id| homes[id.0]).for_each(|home| holders[home.0].clear());
        for ((_, node), mut holders) in graph.nodes().zip(holders).filter(|(_, h)| !h.is_empty()) {
            holders.dedup();
            holders.iter().for_each(|&id| self.tasks[id].holds.push(self.temporaries.len()));
            self.temporaries.push(Temporary { bytes: bytes(&node.ty), holders });
        }
    }
}
