//! Asks what a saturated e-graph holds.

use egg::Id;

use super::Saturated;
use super::rewrite::{MATCHES_PER_CLASS, is_known};
use crate::dsl::{Rule, Values};
use crate::ir::{Graph, NodeId};

impl Saturated {
    /// Whether the first output of `other`, which has the same inputs, is a form of our first.
    pub fn has_form(&self, other: &Graph) -> bool {
        self.holds(self.outputs[0], other, other.outputs[0])
    }

    fn holds(&self, class: Id, graph: &Graph, id: NodeId) -> bool {
        let node = &graph[id];
        self.egraph.definitions(class).any(|(operator, children)| {
            *operator == node.operator
                && children.len() == node.operands.len()
                && children.iter().zip(&node.operands).all(|(&a, &b)| self.holds(a, graph, b))
        })
    }

    /// Whether the left side of `rule` fits somewhere.
    pub fn has_match(&self, rule: &Rule) -> bool {
        self.egraph.all().any(|class| !rule.matches(&self.egraph, class, 1).is_empty())
    }

    /// Whether `rule` would give some value a form that it lacks.
    pub fn would_grow(&self, rule: &Rule) -> bool {
        let egraph = &self.egraph;
        let mut matches = egraph.all().flat_map(|id| rule.matches(egraph, id, MATCHES_PER_CLASS));
        matches.any(|found| {
            rule.instantiate(egraph, &found).is_ok_and(|right| !is_known(egraph, &found, &right))
        })
    }
}
