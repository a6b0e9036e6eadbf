//! Copies a graph in another order, or with some nodes replaced or left out.

use std::ops::Index;

use super::{Graph, NodeId, Op, Update};

/// A copy in progress. Indexing it by an old node gives the new node that has its value.
pub(crate) struct Rebuild<'a> {
    pub old: &'a Graph,
    pub new: Graph,
    moved: Vec<Option<NodeId>>,
}

impl<'a> Rebuild<'a> {
    pub fn new(old: &'a Graph) -> Self {
        Self::onto(old, old.emptied())
    }

    /// Starts with all inputs copied, so that they keep their order however the rest is moved.
    pub fn with_inputs(old: &'a Graph) -> Self {
        let mut rebuild = Self::new(old);
        old.inputs().for_each(|(id, _)| _ = rebuild.value(id));
        rebuild
    }

    /// Appends the copy to the graph `new`.
    pub fn onto(old: &'a Graph, new: Graph) -> Self {
        Self { old, new, moved: vec![None; old.len()] }
    }

    /// The new node for an old one, if it has been copied or replaced.
    pub fn get(&self, id: NodeId) -> Option<NodeId> {
        self.moved[id.0]
    }

    /// The new node for an old one. If there is none yet, it is copied now, after its operands.
    pub fn value(&mut self, id: NodeId) -> NodeId {
        self.get(id).unwrap_or_else(|| {
            let operands = self.operands(id);
            *self.moved[id.0].insert(self.new.add_copy(&self.old[id], operands))
        })
    }

    /// The new nodes for the operands of an old one.
    pub fn operands(&mut self, id: NodeId) -> Vec<NodeId> {
        self.old[id].operands.iter().map(|&operand| self.value(operand)).collect()
    }

    /// Makes all later users of the node `old` use `new`.
    pub fn replace(&mut self, old: NodeId, new: NodeId) {
        self.moved[old.0] = Some(new);
    }

    /// The new graph, with the outputs and updates of the old one.
    pub fn finish(mut self) -> Graph {
        let Graph { outputs, updates, .. } = self.old;
        self.new.outputs = outputs.iter().map(|&id| self.value(id)).collect();
        let update = |u: &Update| Update { input: self.value(u.input), value: self.value(u.value) };
        self.new.updates = updates.iter().map(update).collect();
        self.new
    }
}

impl Index<NodeId> for Rebuild<'_> {
    type Output = NodeId;

    fn index(&self, id: NodeId) -> &NodeId {
        self.moved[id.0].as_ref().expect("the node has been copied or replaced")
    }
}

impl Graph {
    /// The graph with only these nodes, and whatever they and the results depend on.
    pub fn keeping(&self, is_kept: impl Fn(NodeId) -> bool) -> Self {
        let mut rebuild = Rebuild::new(self);
        self.nodes().filter(|&(id, _)| is_kept(id)).for_each(|(id, _)| _ = rebuild.value(id));
        rebuild.finish()
    }

    /// The graph with every collective awaited at once.
    pub fn without_waits(&self) -> Self {
        let mut rebuild = Rebuild::new(self);
        for (id, node) in self.nodes() {
            let value = rebuild.value(if node.op() == Op::Wait { node.operands[0] } else { id });
            rebuild.replace(id, value);
        }
        rebuild.finish()
    }
}
