//! Applies rules to a plain graph, where each value has one definition.

use std::convert::Infallible;

use super::instantiate::{Builder, Operand};
use super::{Bound, Declaration, Facts, Replacement, Term, Values};
use crate::ir::{Attr, Graph, Group, NodeId, Operator};

impl Values for Graph {
    type Id = NodeId;

    fn world(&self) -> Group {
        Group::world(self.world_size())
    }

    /// A plain graph has no cluster. The checker puts machines of each size in the place of `nodes`.
    fn nodes(&self) -> Group {
        Group::runs(self.world_size(), 2)
    }

    fn facts(&self, id: NodeId) -> Facts<'_> {
        let node = &self[id];
        let literal = node.operator.literal();
        Facts {
            ty: &node.ty,
            replication: &node.replication,
            symmetry: node.symmetry,
            literal,
            rounds: 0,
            least_width: usize::MAX,
        }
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

impl Term {
    /// The attribute that this stands for, if the variables that it needs are bound.
    pub fn attr_in(&self, graph: &Graph, bound: &[Option<Bound<NodeId>>]) -> Result<Attr, String> {
        Builder::new(graph, bound).attr(self)
    }
}

impl Declaration {
    /// Appends a call in declared form, or says why it is ill typed.
    pub fn add_call(
        &self,
        graph: &mut Graph,
        tensors: &[Option<NodeId>],
        attrs: &[(&str, Attr)],
    ) -> Result<NodeId, String> {
        let mut builder = Builder::new(&*graph, &[]);
        let tensors = Vec::from_iter(tensors.iter().map(|id| id.map(Operand::Existing)));
        let roots = vec![builder.call(self, &tensors, attrs)?];
        Ok(Replacement { nodes: builder.nodes, roots }.append_to(graph)[0])
    }
}
