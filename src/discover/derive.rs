//! Decides whether rules already do what another one does.

use std::sync::Arc;

use super::draw::{Instance, instances};
use crate::dsl::{Numerics, Rule, Stage};
use crate::saturate::{Budget, Rewrites, saturate};

const INSTANCES: usize = 10;
const DRAWS: usize = 2000;

/// A derivation that needs more would seldom be found within a real graph either.
pub(super) const BUDGET: Budget = Budget { iterations: 6, nodes: 400 };

/// Those of `rules` that the optimizer would use for algebra beside a rule of class `numerics`.
pub(super) fn beside<'a>(
    rules: impl IntoIterator<Item = &'a Arc<Rule>>,
    numerics: Numerics,
) -> Rewrites {
    let loosest = numerics.max(Numerics::default());
    let is_used = |x: &&Arc<Rule>| x.stages.contains(&Stage::Algebra) && x.numerics <= loosest;
    Rewrites::new(rules.into_iter().filter(is_used), usize::MAX)
}

/// Whether `known` leads from the left side of `rule` to its right side, on each of a few instances.
pub(super) fn is_derived(rule: &Rule, known: &Rewrites) -> bool {
    let sides = |instance: Instance| instance.rewritten(rule).map(|right| (instance.graph, right));
    let mut sides = instances(rule, DRAWS).filter_map(sides).take(INSTANCES);
    sides.all(|(left, right)| saturate(&left, known, BUDGET).has_form(&right))
}
