//! Brings the tasks of a pinned group or a bucket to one place. Knows nothing of costs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;

use super::rebuild::in_order;
use super::work::{TaskId, Work};
use crate::cost::Cluster;
use crate::diagnostic::{Diagnostic, Result};
use crate::ir::{Graph, NodeId};

/// Tasks that run as one.
#[derive(Clone, PartialEq)]
pub(super) struct Unit {
    /// In order.
    pub tasks: Vec<TaskId>,
    /// An early unit takes the place of its first task and pulls what it needs ahead. Any other
    /// takes that of its last and pushes its users back.
    pub is_early: bool,
}

/// All tasks in an order that departs little from the given one, with each of `units` as one item
/// and every other task as its own. `None` if the units need each other.
pub(super) fn arrange(work: &Work, units: &[Unit]) -> Option<Vec<Vec<TaskId>>> {
    // A unit goes by its last task, in whose place it stands unless it is pulled.
    let mut unit_of = work.ids().collect_vec();
    let mut pulled_to = unit_of.iter().map(|_| TaskId::MAX).collect_vec();
    for Unit { tasks, is_early } in units {
        let last = tasks[tasks.len() - 1];
        tasks.iter().for_each(|&id| unit_of[id] = last);
        pulled_to[last] = if *is_early { tasks[0] } else { TaskId::MAX };
    }
    let mut members = vec![vec![]; work.tasks.len()];
    let mut users = members.clone();
    for (id, task) in work.tasks.iter().enumerate() {
        let own = unit_of[id];
        members[own].push(id);
        users[own].extend(task.users.iter().map(|&user| unit_of[user]).filter(|&user| user != own));
    }
    for &unit in topological(&users, |unit| unit)?.iter().rev() {
        let by_users = users[unit].iter().map(|&user| pulled_to[user]);
        pulled_to[unit] = by_users.fold(pulled_to[unit], TaskId::min);
    }
    let order = topological(&users, |unit| pulled_to[unit].min(unit))?;
    let items = order.into_iter().map(|unit| std::mem::take(&mut members[unit]));
    Some(items.filter(|tasks| !tasks.is_empty()).collect())
}

/// Of the items that could come next, takes the one with the least `place`.
fn topological(users: &[Vec<usize>], place: impl Fn(usize) -> usize) -> Option<Vec<usize>> {
    let mut missing = vec![0; users.len()];
    users.iter().flatten().for_each(|&user| missing[user] += 1);
    let entry = |item| Reverse((place(item), item));
    let mut ready: BinaryHeap<_> =
        missing.iter().positions(|&count| count == 0).map(entry).collect();
    let mut order = vec![];
    while let Some(Reverse((_, item))) = ready.pop() {
        order.push(item);
        for &user in &users[item] {
            missing[user] -= 1;
            ready.extend((missing[user] == 0).then(|| entry(user)));
        }
    }
    (order.len() == users.len()).then_some(order)
}

/// `graph` with each list of names as a pinned group, and with every pinned group in one piece.
pub(crate) fn pin(mut graph: Graph, groups: &[Vec<String>], cluster: &Cluster) -> Result<Graph> {
    for names in groups {
        let members: Vec<_> = names.iter().map(|name| named(&graph, name)).try_collect()?;
        graph.add_pin(&members).map_err(Diagnostic::error)?;
    }
    if graph.pins().is_empty() {
        return Ok(graph);
    }
    let work = Work::new(&graph, cluster);
    let pinned = work.ids().filter_map(|id| Some((graph[work.node(id)].pin?, id)));
    let units = (pinned.into_group_map().into_values().sorted())
        .map(|tasks| Unit { tasks, is_early: false })
        .collect_vec();
    let order = arrange(&work, &units).ok_or_else(|| torn(&graph, &work, &units))?;
    Ok(in_order(&graph, order.iter().flatten().map(|&id| &work.tasks[id].launch)))
}

fn named(graph: &Graph, name: &str) -> Result<NodeId, Diagnostic> {
    let names = graph.nodes().map(|(_, node)| &*node.name);
    names.clone().position(|own| own == name && !own.is_empty()).map(NodeId).ok_or_else(|| {
        Diagnostic::error(format!("cannot pin `{name}`: the graph has no such value"))
            .note("`commsat show` lists the names")
            .suggest(name, names)
    })
}

/// Why the pinned groups cannot all stay together.
fn torn(graph: &Graph, work: &Work, pins: &[Unit]) -> Diagnostic {
    let name = |id: TaskId| &graph[work.node(id)].name;
    for Unit { tasks: members, .. } in pins {
        // For each task, a member that must come before it.
        let mut after = vec![None; work.tasks.len()];
        for (id, task) in work.tasks.iter().enumerate() {
            let earlier = task.needs.iter().filter_map(|&need| Some((after[need]?, need)));
            if !members.contains(&id) {
                after[id] = earlier.map(|(first, _)| first).next();
            } else if let Some((first, outsider)) = { earlier }.find(|(first, need)| first != need)
            {
                let [first, outsider, last] = [first, outsider, id].map(name);
                let why = format!("`{outsider}` must run between them");
                return Diagnostic::error(format!("cannot pin `{first}` with `{last}`: {why}"))
                    .help(format!("pin `{outsider}` with them"));
            } else {
                after[id] = Some(id);
            }
        }
    }
    Diagnostic::error("the pinned groups cannot all stay together: some need each other's results")
}
