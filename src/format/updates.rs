//! A graph runs step after step, so an input is only as replicated as its update.

use std::collections::HashMap;

use crate::diagnostic::{Error, Result};
use crate::ir::{Graph, Node, NodeId, Rebuild, Replication, Update};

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
    let mut rebuild = Rebuild::new(old);
    for (id, Node { name, ty, .. }) in old.nodes() {
        let Some(lasting) = weakened.get(&id) else {
            rebuild.value(id);
            continue;
        };
        let input = rebuild.new.add_input(name, ty.clone(), lasting.to_group(old.world_size()))?;
        rebuild.replace(id, input);
        let note = format!("`{name}` starts equal, but may differ wherever its update does");
        if !rebuild.new.assumptions.contains(&note) {
            rebuild.new.assumptions.push(note);
        }
    }
    Ok(rebuild.finish())
}
