//! Which applications of rules lead from the input to a plan.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use egg::Id;

use super::language::ENode;
use super::{Chosen, Saturated};
use crate::dsl::{Numerics, Rule};
use crate::ir::{Attr, NodeId, Op, Operator, Purity, Type};

#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// `None` for the engine's own step, that equal gathers have equal operands.
    pub rule: Option<Arc<Rule>>,
    /// The node of the input whose value, or a part of it, was rewritten.
    pub at: NodeId,
    /// Whether the plan may rest on going from the rule's right side to its left.
    pub is_backward: bool,
}

impl Step {
    pub fn numerics(&self) -> Numerics {
        match &self.rule {
            Some(rule) if self.is_backward && rule.is_irreversible => Numerics::Aggressive,
            Some(rule) => rule.numerics,
            None => Numerics::Exact,
        }
    }
}

impl Saturated {
    /// The steps that prove `chosen` equal to the input, in the order in which they were found.
    pub fn proof(&mut self, chosen: &Chosen) -> Vec<Step> {
        let mut terms = Vec::<Id>::with_capacity(chosen.graph.len());
        for (_, node) in chosen.graph.nodes() {
            let children = node.operands.iter().map(|operand| terms[operand.0]).collect();
            terms.push(
                self.egraph.add_uncanonical(ENode { operator: node.operator.clone(), children }),
            );
        }
        let before = self.tuple(self.outputs.clone());
        let after = self.tuple(chosen.graph.outputs.iter().map(|id| terms[id.0]).collect());
        let explanation = self.egraph.explain_id_equivalence(before, after);

        // The proof shares its subproofs, and would be exponentially long as a tree.
        let (mut seen, mut used) = (HashSet::new(), BTreeMap::new());
        let mut pending = Vec::from_iter(&explanation.explanation_trees);
        while let Some(term) = pending.pop() {
            if seen.insert(Rc::as_ptr(term)) {
                for (reason, is_backward) in
                    [(term.forward_rule, false), (term.backward_rule, true)]
                {
                    if let Some(index) = reason.and_then(|x| x.as_str().parse::<usize>().ok()) {
                        *used.entry(index).or_default() |= is_backward;
                    }
                }
                pending.extend(term.child_proofs.iter().flatten());
            }
        }
        // With no conflict, a backward step is a detour of the proof that a later step undoes.
        used.values_mut().for_each(|is_backward| *is_backward &= self.has_conflict);
        let steps = &self.egraph.analysis.steps;
        used.into_iter()
            .map(|(index, is_backward)| Step { is_backward, ..steps[index].clone() })
            .collect()
    }

    /// One term over all outputs, so that one proof covers them.
    fn tuple(&mut self, children: Vec<Id>) -> Id {
        let (arguments, result) = (Attr::List([].into()), Type::Unknown.into());
        let attrs = [
            ("target", "".into()),
            ("args", arguments),
            ("result", result),
            ("purity", Purity::Pure.into()),
        ];
        let (operator, _) =
            Operator::new(Op::Call, &attrs, &[]).expect("a call takes any operands");
        self.egraph.add_uncanonical(ENode { operator, children })
    }
}
