//! Adds the nodes that the scheduler needs while it rebuilds a graph. Knows nothing of costs.

use itertools::Itertools;

use crate::ir::{Attr, Class, Graph, Int, Launch, NodeId, Op, Rebuild};

impl Rebuild<'_> {
    pub(super) fn launch(&mut self, launch: &Launch) {
        launch.nodes.iter().for_each(|&id| _ = self.value(id));
    }

    /// Adds a node that does a part of the work of `origin`, and is named after it.
    pub(super) fn add(
        &mut self,
        (origin, suffix): (NodeId, &str),
        op: Op,
        operands: &[NodeId],
        attrs: &[(&str, Attr)],
    ) -> NodeId {
        let origin = &self.old[origin];
        let added = self.new.add(&format!("{}{suffix}", origin.name), op, operands, attrs);
        let added = added.expect("the parts of a well-typed node are well typed");
        self.new.set_source(added, origin.source.clone());
        added
    }

    pub(super) fn reshape(&mut self, name: (NodeId, &str), x: NodeId, shape: &[i64]) -> NodeId {
        if constant_shape(&self.new, x).is_some_and(|own| own == shape) {
            return x;
        }
        self.add(name, Op::Reshape, &[x], &[("shape", Attr::list(shape.iter().copied()))])
    }

    pub(super) fn transpose(&mut self, name: (NodeId, &str), x: NodeId, perm: &[usize]) -> NodeId {
        if perm.is_sorted() {
            return x;
        }
        self.add(name, Op::Transpose, &[x], &[("perm", Attr::list(perm.iter().copied()))])
    }

    pub(super) fn slice(
        &mut self,
        name: (NodeId, &str),
        x: NodeId,
        dim: usize,
        part: std::ops::Range<i64>,
    ) -> NodeId {
        let attrs = [("dim", dim.into()), ("start", part.start.into()), ("end", part.end.into())];
        self.add(name, Op::Slice, &[x], &attrs)
    }

    pub(super) fn concat(&mut self, name: (NodeId, &str), parts: &[NodeId], dim: usize) -> NodeId {
        self.add(name, Op::Concat, parts, &[("dim", dim.into())])
    }
}

/// The shape of a tensor, if it is known and the same on every rank.
pub(super) fn constant_shape(graph: &Graph, id: NodeId) -> Option<Vec<i64>> {
    graph[id].ty.tensor()?.shape.iter().map(Int::as_const).collect()
}

/// `graph`, which has no waits, with one right after each collective.
pub(super) fn with_waits(graph: &Graph) -> Graph {
    let last_of_pins = graph.pins().iter().filter_map(|pin| pin.last().copied()).collect_vec();
    let mut rebuild = Rebuild::with_inputs(graph);
    for (id, node) in graph.nodes() {
        let copy = rebuild.value(id);
        if node.op().is(Class::Collective) && !node.takes_epilogue() {
            let wait = rebuild.add((id, "_done"), Op::Wait, &[copy], &[]);
            // Only a collective that ends its pinned group can stay in flight.
            rebuild.new.set_pin(wait, node.pin.filter(|_| !last_of_pins.contains(&id)));
            rebuild.replace(id, wait);
        }
    }
    rebuild.finish()
}

/// `graph` with its launches in this order. A wait right after its collective goes without saying.
pub(super) fn in_order<'a>(graph: &Graph, order: impl IntoIterator<Item = &'a Launch>) -> Graph {
    let (mut rebuild, mut previous) = (Rebuild::with_inputs(graph), None);
    for launch in order {
        let id = launch.nodes[0];
        match previous.replace(id) {
            Some(awaited) if graph[id].op() == Op::Wait && graph[id].operands == [awaited] => {
                let collective = rebuild.value(awaited);
                rebuild.replace(id, collective);
            }
            _ => rebuild.launch(launch),
        }
    }
    rebuild.finish()
}
