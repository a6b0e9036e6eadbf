//! Applies rules to a plain graph, where each value has one definition.

use std::convert::Infallible;

use super::{Facts, Replacement, Values};
use crate::ir::{Graph, Group, NodeId, Operator};

impl Values for Graph {
    type Id = NodeId;

    fn world(&self) -> Group {
        Group::world(self.world_size())
    }

    fn facts(&self, id: NodeId) -> Facts<'_> {
        let node = &self[id];
        Facts { ty: &node.ty, replication: &node.replication, literal: node.operator.literal() }
    }

    fn definitions(&self, id: NodeId) -> impl Iterator<Item = (&Operator, &[NodeId])> {
        std::iter::once((&self[id].operator, self[id].operands.as_slice()))
    }

    fn all(&self) -> impl Iterator<Item = NodeId> {
        (0..self.len()).map(NodeId)
    }
}

impl Replacement<NodeId> {
    /// Appends the right side to the graph that it was built for, and returns its roots.
    pub fn append_to(&self, graph: &mut Graph) -> Vec<NodeId> {
        let Ok(roots) = self.commit(|new, operands| {
            Ok::<_, Infallible>(graph.add_typed("", new.operator.clone(), operands, new.ty.clone()))
        });
        roots
    }
}
