//! A graph runs step after step, so an input is only as replicated as its update.

use std::collections::HashMap;

use crate::diagnostic::{Error, Result};
use crate::ir::{Graph, NodeId, Replication, Update};

/// The graph in which each input claims only the replication that holds at every step.
pub(crate) fn lasting_replication(mut graph: Graph) -> Result<Graph> {
    // One input's loss can spread to the updates of others.
    loop {
        let weakened = |&Update { input, value }| {
            let lasting = graph[input].replication.meet(&graph[value].replication);
            (lasting != graph[input].replication).then_some((input, lasting))
        };
        let weakened = HashMap::from_iter(graph.updates.iter().filter_map(weakened));
        if weakened.is_empty() || graph.world_size() == 1 {
            return Ok(graph);
        }
        graph = with_inputs(&graph, &weakened).map_err(Error::new)?;
    }
}

fn with_inputs(old: &Graph, weakened: &HashMap<NodeId, Replication>) -> Result<Graph, String> {
    let mut graph = old.emptied();
    for (id, node) in old.nodes() {
        let Some(lasting) = weakened.get(&id) else {
            graph.add_copy(node, node.operands.clone());
            continue;
        };
        graph.add_input(&node.name, node.ty.clone(), lasting.to_group(old.world_size()))?;
        let name = &node.name;
        let note = format!("`{name}` starts equal, but may differ wherever its update does");
        if !graph.assumptions.contains(&note) {
            graph.assumptions.push(note);
        }
    }
    graph.take_results(old, |id| id);
    Ok(graph)
}
