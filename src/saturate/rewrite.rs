//! Applies checked rules to an e-graph.
//!
//! An egg substitution holds only e-classes, while a match here also binds attributes, operators
//! and lists of operands. So the rule language's own matcher takes the place of egg's patterns.

use std::convert::Infallible;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use egg::Id;
use itertools::Itertools;

use super::Step;
use super::frontier::{Frontier, Outline};
use super::language::{EGraph, ENode};
use crate::dsl::{Bound, Match, Replacement, Rule, Values};
use crate::ir::{Graph, Op, Operator};

/// Keeps one rule from spending the whole budget in one class.
pub(super) const MATCHES_PER_CLASS: usize = 1024;

pub(crate) struct Rewrites {
    rules: Vec<Arc<Rule>>,
    outlines: Vec<Outline>,
    /// How far above a change a new match can be rooted.
    reach: usize,
    /// What the rules' `nodes` stands for.
    pub(super) ranks_per_node: usize,
    /// Whether the operand of every gather is also written as a shard of its result.
    inverts_gathers: bool,
    asks_for_symmetry: bool,
}

impl Rewrites {
    pub fn new<'a>(rules: impl IntoIterator<Item = &'a Arc<Rule>>, ranks_per_node: usize) -> Self {
        let rules = rules.into_iter().cloned().collect_vec();
        let outlines = rules.iter().map(|rule| Outline::of(rule)).collect_vec();
        let reach = outlines.iter().map(|outline| outline.reach).max().unwrap_or(0);
        let asks_for_symmetry = rules.iter().any(|rule| rule.symmetric_terms().next().is_some());
        Self { rules, outlines, reach, ranks_per_node, inverts_gathers: false, asks_for_symmetry }
    }

    /// Lets a sharded value be taken from the whole one, which rules that work backwards need.
    pub fn inverting_gathers(self) -> Self {
        Self { inverts_gathers: true, ..self }
    }

    /// Whether `graph` has all the operators that one of the rules looks for.
    pub fn may_apply(&self, graph: &Graph) -> bool {
        let ops = graph.nodes().map(|(_, node)| node.op()).unique().collect_vec();
        self.rules.iter().any(|rule| rule.may_match(&ops))
    }

    pub fn without(&self, is_dropped: impl Fn(&Rule) -> bool) -> Self {
        let kept = Self::new(self.rules().filter(|rule| !is_dropped(rule)), self.ranks_per_node);
        Self { inverts_gathers: self.inverts_gathers, ..kept }
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.iter()
    }

    /// Applies each rule that is due, in order. All classes are chosen before any rule is applied.
    pub(super) fn apply(&self, egraph: &mut EGraph, is_due: impl Fn(&Rule) -> bool) {
        let due = self.rules.iter().positions(|rule| is_due(rule));
        for (index, classes) in due.map(|index| (index, self.roots(egraph, index))).collect_vec() {
            classes.into_iter().for_each(|class| self.apply_at(egraph, index, class));
        }
    }

    /// The classes at which the rule with this index may have a new match.
    fn roots(&self, egraph: &EGraph, index: usize) -> Vec<Id> {
        let (rule, outline) = (&self.rules[index], &self.outlines[index]);
        // If a rule has unconnected roots, a change near one does not say where the first root is.
        let mut classes = match outline.holds_all_roots {
            true => egraph.analysis.frontier.candidates(outline).collect_vec(),
            false => egraph.all().collect(),
        };
        classes.retain(|&id| egraph[id].iter().any(|node| rule.starts_with(node.operator.op())));
        classes
    }

    fn apply_at(&self, egraph: &mut EGraph, index: usize, class: Id) {
        let rule = &self.rules[index];
        let matches = rule.matches(egraph, class, MATCHES_PER_CLASS);
        egraph.analysis.cut_short |= matches.len() == MATCHES_PER_CLASS;
        let mut changed = false;
        for found in matches {
            if egraph.total_size() > egraph.analysis.node_limit {
                egraph.analysis.cut_short = true;
                break;
            }
            // New classes are merged with their equals only between iterations. Rewriting each of
            // them now would multiply the forms at every link of a chain.
            if changed && has_new_class(egraph, &found) {
                continue;
            }
            if !egraph.analysis.tried.insert(fingerprint(egraph, index, &found)) {
                continue;
            }
            let Ok(replacement) = rule.instantiate(egraph, &found) else { continue };
            if !egraph.analysis.fired.contains(&rule.name) {
                egraph.analysis.fired.insert(rule.name.clone());
            }
            if is_known(egraph, &found, &replacement) {
                continue;
            }
            egraph.analysis.origin = egraph[class].data.origin;
            let Ok(right) = replacement.commit(|new, children| {
                Ok::<_, Infallible>(
                    egraph.add_uncanonical(ENode { operator: new.operator.clone(), children }),
                )
            });
            for (left, right) in left_side(egraph, &found).into_iter().zip(right) {
                changed |= unite(egraph, left, right, Some(rule.clone()));
            }
        }
    }
}

fn has_new_class(egraph: &EGraph, found: &Match<Id>) -> bool {
    let mut operands = found.definitions.iter().flat_map(|matched| &matched.operands);
    operands.any(|&operand| egraph.find(operand) >= egraph.analysis.first_new)
}

/// Stands for all that decides what a rule makes of a match. A collision only loses a rewrite.
fn fingerprint(egraph: &EGraph, rule: usize, found: &Match<Id>) -> u64 {
    let mut hasher = rustc_hash::FxHasher::with_seed(rule);
    for matched in &found.definitions {
        (&matched.operator, matched.user, matched.operands.len()).hash(&mut hasher);
        for class in matched.operands.iter().map(|&operand| &egraph[operand]) {
            (class.id, class.data.revision).hash(&mut hasher);
        }
    }
    for bound in found.bound.iter().flatten() {
        if let Bound::Tensors(operands) = bound {
            operands.len().hash(&mut hasher);
        }
    }
    hasher.finish()
}

pub(super) fn is_known(egraph: &EGraph, found: &Match<Id>, replacement: &Replacement<Id>) -> bool {
    let known = replacement.commit(|new, children| {
        egraph.lookup(ENode { operator: new.operator.clone(), children }).ok_or(())
    });
    known
        .is_ok_and(|roots| roots.iter().zip(&found.roots).all(|(&new, &old)| egraph.same(new, old)))
}

/// The very terms that matched, so that a proof through this step includes how they arose.
fn left_side(egraph: &mut EGraph, found: &Match<Id>) -> Vec<Id> {
    let (mut definitions, mut roots) = (found.definitions.clone(), vec![]);
    while let Some(matched) = definitions.pop() {
        let term = egraph
            .add_uncanonical(ENode { operator: matched.operator, children: matched.operands });
        match matched.user {
            Some((user, position)) => definitions[user].operands[position] = term,
            None => roots.insert(0, term),
        }
    }
    roots
}

fn unite(egraph: &mut EGraph, left: Id, right: Id, rule: Option<Arc<Rule>>) -> bool {
    let (index, at) = (egraph.analysis.steps.len(), egraph[left].data.origin);
    egraph.analysis.steps.push(Step { rule, at, is_backward: false });
    egraph.union_trusted(left, right, index.to_string())
}

/// Applies what the engine itself knows, then finds the classes that rules must look at again.
pub(super) fn begin_iteration(egraph: &mut EGraph, rewrites: &Rewrites) {
    for class in egraph.analysis.touched.iter().map(|&id| egraph.find(id)).unique().collect_vec() {
        invert_gathers(egraph, class, rewrites.inverts_gathers);
    }
    egraph.rebuild();
    if rewrites.asks_for_symmetry {
        super::symmetry::refresh(egraph);
    }
    egraph.analysis.first_new = Id::from(egraph.nodes().len());
    let touched = std::mem::take(&mut egraph.analysis.touched);
    egraph.analysis.frontier = Frontier::around(egraph, touched, rewrites.reach);
}

/// Equal gathers have equal operands. Saying that each operand is a shard of the one result lets
/// congruence conclude it, and so keeps the proof whole.
fn invert_gathers(egraph: &mut EGraph, class: Id, even_alone: bool) {
    let gathers = egraph[class].iter().filter(|node| node.operator.op() == Op::AllGather);
    let gathers = gathers.cloned().collect_vec();
    for gather in &gathers {
        let operand = gather.children[0];
        let has_twin = gathers.iter().any(|other| {
            other.operator == gather.operator && !egraph.same(other.children[0], operand)
        });
        if !has_twin && !even_alone {
            continue;
        }
        let attrs = gather.operator.named_attrs().map(|(name, value)| (name, value.clone()));
        let whole = &egraph[class].data.ty;
        let Ok((shard, ty)) = Operator::new(Op::Shard, &attrs.collect_vec(), &[whole]) else {
            continue;
        };
        let known = egraph.lookup(ENode { operator: shard.clone(), children: vec![class] });
        let is_known = known.is_some_and(|own| egraph.same(own, operand));
        if ty.same_as(&egraph[operand].data.ty) && !is_known {
            egraph.analysis.origin = egraph[class].data.origin;
            let children = vec![egraph.add_uncanonical(gather.clone())];
            let own = egraph.add_uncanonical(ENode { operator: shard, children });
            unite(egraph, own, operand, None);
        }
    }
}
