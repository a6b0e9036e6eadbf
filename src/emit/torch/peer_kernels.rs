//! Cuts each peer kernel, with its epilogue, out of a plan as a graph of its own. PyTorch runs
//! that graph as one operator, or else as ordinary statements.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use crate::ir::{
    Attr, Class, Graph, Group, Int, Node, NodeId, Op, Purity, Rebuild, Replication, Type,
};

pub(super) struct Outlined {
    /// The collective and its epilogue, among all ranks of the plan.
    pub statements: Graph,
    /// The same among the ranks of one part of `group`, unless those differ in a size or a number.
    pub kernel: Option<Graph>,
    pub group: Group,
}

/// `graph` with a call in the place of each peer kernel, and the kernels by their calls' names.
pub(super) fn outline(graph: &Graph) -> (Graph, Vec<(String, Outlined)>) {
    if !graph.nodes().any(|(_, node)| is_peer_kernel(node)) {
        return (graph.clone(), vec![]);
    }
    let launches = graph.launches().into_iter().map(|launch| launch.nodes);
    let launches = launches.filter(|nodes| is_peer_kernel(&graph[nodes[0]])).collect_vec();
    let launch_of: HashMap<NodeId, &Vec<NodeId>> =
        launches.iter().flat_map(|nodes| nodes.iter().map(move |&id| (id, nodes))).collect();
    let (mut rebuild, mut kernels, mut pending) = (Rebuild::new(graph), vec![], vec![]);
    for (id, _) in graph.nodes() {
        match launch_of.get(&id) {
            Some(members) if members.iter().max() == Some(&id) => {
                kernels.push(call(&mut rebuild, members));
            }
            Some(_) => {}
            None => pending.push(id),
        }
        // A node waits here until the kernels that it reads have been placed.
        pending.retain(|&id| {
            let operands = &graph[id].operands;
            let is_ready = operands.iter().all(|&x| rebuild.get(x).is_some());
            if is_ready {
                let is_over = graph[id].op() == Op::Wait && launch_of.contains_key(&operands[0]);
                let value = rebuild.value(if is_over { operands[0] } else { id });
                rebuild.replace(id, value);
            }
            !is_ready
        });
    }
    (rebuild.finish(), kernels)
}

fn is_peer_kernel(node: &Node) -> bool {
    node.op() == Op::AllToAllVDev || (node.op() == Op::AllReduce && node.operator.shots() > 0)
}

/// Adds the call that stands for `members`, the first of which is the collective.
fn call(rebuild: &mut Rebuild, members: &[NodeId]) -> (String, Outlined) {
    let (graph, collective) = (rebuild.old, &rebuild.old[members[0]]);
    let group = collective.operator.group().clone();
    let (statements, operands, results) = cut(graph, members, &group);
    let operands = operands.into_iter().map(|id| rebuild.value(id)).collect_vec();
    let types = results.iter().map(|&id| graph[id].ty.clone()).collect();
    let attrs = [
        ("target", "peer_kernel".into()),
        ("args", Attr::list((0..operands.len()).map(Attr::Operand))),
        ("result", Type::Tuple(types).into()),
        ("purity", Purity::Effectful.into()),
    ];
    let new = &mut rebuild.new;
    let call = new.add(&format!("{}_results", collective.name), Op::Call, &operands, &attrs);
    let call = call.expect("each argument has an operand");
    new.set_source(call, collective.source.clone());
    for (index, id) in results.into_iter().enumerate() {
        let result = rebuild.new.add(&graph[id].name, Op::Get, &[call], &[("index", index.into())]);
        rebuild.replace(id, result.expect("the call has that result"));
    }
    let kernel = among_members(&statements, &group);
    (rebuild.new[call].name.to_string(), Outlined { statements, kernel, group })
}

/// The graph of `members`, with the nodes of the whole that its inputs and its outputs stand for.
fn cut(graph: &Graph, members: &[NodeId], group: &Group) -> (Graph, Vec<NodeId>, Vec<NodeId>) {
    let mut inside: HashSet<NodeId> = members.iter().copied().collect();
    let mut escapes: HashSet<NodeId> = graph.results().collect();
    for (id, node) in graph.nodes().filter(|(_, node)| node.op().is(Class::View)) {
        inside.extend(node.operands.iter().any(|x| inside.contains(x)).then_some(id));
    }
    for (id, node) in graph.nodes().rev().filter(|(id, _)| !members.contains(id)) {
        if !inside.contains(&id) || escapes.contains(&id) {
            escapes.extend(&node.operands);
        }
    }
    let mut rebuild = Rebuild::onto(graph, Graph::new(graph.world_size()));
    let (mut operands, mut reached) =
        (vec![], members.iter().copied().sorted().rev().collect_vec());
    while let Some(id) = reached.pop() {
        let node = &graph[id];
        if inside.contains(&id) || node.op().is(Class::Generator) {
            reached.extend(node.operands.iter().rev().filter(|x| !members.contains(x)));
        } else if !operands.contains(&id) {
            let replicated = node.replication.covers(group).then(|| group.clone());
            let input = rebuild.new.add_input(&node.name, node.ty.clone(), replicated);
            rebuild.replace(id, input.expect("the names of a graph differ"));
            operands.push(id);
        }
    }
    let results = members.iter().copied().filter(|id| escapes.contains(id)).collect_vec();
    members.iter().sorted().for_each(|&id| _ = rebuild.value(id));
    rebuild.new.outputs = results.iter().map(|&id| rebuild[id]).collect();
    (rebuild.new, operands, results)
}

fn among_members(statements: &Graph, group: &Group) -> Option<Graph> {
    let size = usize::try_from(group.size().as_const()?).ok()?;
    let mut kernel = Graph::new(size);
    for (_, node) in statements.nodes() {
        let attrs = node.operator.named_attrs().map(|(name, value)| match value {
            Attr::Group(_) => Some((name, Group::world(size).into())),
            _ => (Replication::of_attr(value) == Replication::Everywhere)
                .then(|| (name, value.clone())),
        });
        let is_known = node.ty.shape().iter().all(|size| matches!(size, Int::Const(1..)));
        let attrs: Vec<_> = attrs.collect::<Option<_>>().filter(|_| is_known)?;
        // Names that follow from the position let like layers share one kernel.
        let name = format!("v{}", kernel.len());
        let unnamed =
            |(key, value)| (key, if key == "name" { name.as_str().into() } else { value });
        kernel
            .add(&name, node.op(), &node.operands, &attrs.into_iter().map(unnamed).collect_vec())
            .ok()?;
    }
    kernel.outputs.clone_from(&statements.outputs);
    Some(kernel)
}
