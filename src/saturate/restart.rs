//! Finds where a chain of aggressive rewrites must start afresh.
//!
//! Each may worsen the conditioning a little, and each builds on the one before, so a long chain
//! can diverge. No guard can stop that, since the length of a chain is no fact of a value.

use itertools::Itertools;

use super::rewrite::{MATCHES_PER_CLASS, is_known};
use super::{Rewrites, Saturated};
use crate::dsl::{Match, Numerics, Stage, Values};
use crate::ir::{DType, Graph, NodeId, Op};

/// How many aggressive rewrites may build on each other. In bf16, Newton-Schulz on the Gram matrix
/// alone keeps the usual error for two steps, and diverges within five. In f16 it bears a third
/// step, once a restart has improved the conditioning.
fn longest_chain(dtype: Option<DType>, has_restarted: bool) -> usize {
    match dtype {
        Some(DType::F16) if has_restarted => 3,
        Some(dtype) if dtype.bytes() <= 2 => 2,
        _ => 5,
    }
}

impl Saturated {
    /// The nodes of `graph` that the aggressive rules of `aggressive` must not look through.
    /// `is_half` tells the nodes that will run in f16.
    pub fn restarts(
        &self,
        graph: &Graph,
        aggressive: &Rewrites,
        is_half: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        let egraph = &self.egraph;
        // One choice of a kernel does not build on another.
        let rules = aggressive.rules().filter(|rule| {
            rule.numerics == Numerics::Aggressive && rule.stages != [Stage::Kernels]
        });
        let (rules, mut has_restarted) = (rules.collect_vec(), Vec::<bool>::new());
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
            // A Gram matrix that is rewritten with its factor adds no link to that factor's chain.
            let applies = applies && !(node.op().multiplies_matrices() && node.symmetry.mirrors());
            let chain = before + usize::from(applies);
            let is_later = node.operands.iter().any(|operand| has_restarted[operand.0]);
            let dtype = is_half(id).then_some(DType::F16).or(node.ty.tensor().map(|x| x.dtype));
            let ends = applies && chain >= longest_chain(dtype, is_later);
            has_restarted.push(is_later || ends || node.op() == Op::Fence);
            restarts.extend(ends.then_some(id));
            chains.push(if ends || node.op() == Op::Fence { 0 } else { chain });
        }
        restarts
    }
}
