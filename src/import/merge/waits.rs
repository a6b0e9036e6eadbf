//! Puts the waits back where a program has them, so that its own overlap is priced.

use std::collections::HashMap;

use crate::import::trace::Trace;
use crate::ir::{Graph, NodeId, Op, Rebuild};

/// `graph` with a wait for each collective that `trace`, whose order it has, does not await at once.
pub(super) fn restore(graph: &Graph, trace: &Trace) -> Result<Graph, String> {
    let places: HashMap<_, _> = trace.steps.iter().map(|step| &step.name).zip(0..).collect();
    let later = trace.waits.iter().filter(|(collective, place)| *place > collective.0 + 1);
    let awaited: HashMap<_, _> = later.map(|&(id, place)| (&trace[id].name, place)).collect();
    let (mut rebuild, mut in_flight) = (Rebuild::new(graph), Vec::<(NodeId, usize)>::new());
    for (id, node) in graph.nodes() {
        let is_due = |(collective, place): &mut (NodeId, usize)| {
            node.operands.contains(collective) || places.get(&node.name) >= Some(place)
        };
        for (collective, _) in in_flight.extract_if(.., is_due) {
            wait(&mut rebuild, collective)?;
        }
        rebuild.value(id);
        let place = awaited.get(&node.name).filter(|_| node.op().collective().is_some());
        in_flight.extend(place.map(|&place| (id, place)));
    }
    in_flight.into_iter().try_for_each(|(collective, _)| wait(&mut rebuild, collective))?;
    Ok(rebuild.finish())
}

fn wait(rebuild: &mut Rebuild, collective: NodeId) -> Result<(), String> {
    let (node, launched) = (&rebuild.old[collective], rebuild[collective]);
    let wait = rebuild.new.add(&format!("{}_done", node.name), Op::Wait, &[launched], &[])?;
    rebuild.new.set_source(wait, node.source.clone());
    rebuild.replace(collective, wait);
    Ok(())
}
