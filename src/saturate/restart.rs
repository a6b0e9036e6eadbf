//! Finds where a chain of aggressive rewrites must start afresh.
//!
//! Each may worsen the conditioning a little, and each builds on the one before, so a long chain
//! can diverge. No guard can stop that, since the length of a chain is no fact of a value.

use itertools::Itertools;

use super::rewrite::{MATCHES_PER_CLASS, is_known};
use super::{Rewrites, Saturated};
use crate::dsl::{Match, Numerics, Values};
use crate::ir::{Graph, NodeId, Op, Type};

/// How many aggressive rewrites may build on each other. In 16 bits, Newton-Schulz on the Gram
/// matrix alone keeps the usual error for two steps, and diverges within five.
fn longest_chain(ty: &Type) -> usize {
    if ty.tensor().is_some_and(|tensor| tensor.dtype.bytes() <= 2) { 2 } else { 5 }
}

impl Saturated {
    /// The nodes of `graph` that the aggressive rules of `aggressive` must not look through.
    pub fn restarts(&self, graph: &Graph, aggressive: &Rewrites) -> Vec<NodeId> {
        let egraph = &self.egraph;
        let rules =
            aggressive.rules().filter(|rule| rule.numerics == Numerics::Aggressive).collect_vec();
        let (mut chains, mut restarts) = (Vec::<usize>::new(), Vec::<NodeId>::new());
        for (id, node) in graph.nodes() {
            let is_hidden = |found: &Match<egg::Id>| {
                let inner = found.definitions.iter().filter_map(|matched| matched.user);
                let mut inner = inner.map(|(user, at)| found.definitions[user].operands[at]);
                inner
                    .any(|value| restarts.iter().any(|id| egraph.same(value, self.originals[id.0])))
            };
            let applies = rules.iter().any(|rule| {
                let matches = rule.matches(egraph, self.originals[id.0], MATCHES_PER_CLASS);
                let mut open = matches.iter().filter(|found| !is_hidden(found));
                open.any(|found| {
                    rule.instantiate(egraph, found).is_ok_and(|new| !is_known(egraph, found, &new))
                })
            });
            let before = node.operands.iter().map(|operand| chains[operand.0]).max().unwrap_or(0);
            let chain = before + usize::from(applies);
            let ends = applies && chain >= longest_chain(&node.ty);
            restarts.extend(ends.then_some(id));
            chains.push(if ends || node.op() == Op::Fence { 0 } else { chain });
        }
        restarts
    }
}
