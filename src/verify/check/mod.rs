//! The rule checker: builds hostile instances of a rule, evaluates both sides and compares them.
//!
//! It matches and instantiates with the code that the engine uses, but must not know the e-graph.

mod draft;
mod explain;
mod instance;
mod remedy;
mod search;
#[cfg(test)]
mod tests;
mod trial;

#[cfg(test)]
pub(crate) use self::draft::draft;
pub(crate) use self::search::Held;
use self::search::{Finding, Search};
use crate::diagnostic::Result;
use crate::dsl::{Rule, RuleSet};
use crate::ir::Graph;

/// How `rule` held, or a counterexample, or why it could not be tried.
/// `set` gives the meaning of the user's own operators.
pub(crate) fn check_rule(set: &RuleSet, rule: &Rule, seed: u64) -> Result<Held> {
    let rule = &without_limits(rule);
    let mut search = Search::new(set, rule, seed);
    match search.run() {
        Finding::Holds(held) => Ok(held),
        Finding::Untested(obstacle) => Err(explain::untested(rule, &obstacle).into()),
        Finding::Refuted(found) => {
            let found = search.shrink(*found);
            Err(explain::refuted(rule, &found, remedy::remedy(set, rule, &found, seed)).into())
        }
    }
}

/// Up to `count` small graphs that `rule` applies to.
pub(crate) fn left_sides(set: &RuleSet, rule: &Rule, count: usize, seed: u64) -> Vec<Graph> {
    let side = |mut instance: instance::Instance| {
        instance.whole.outputs = instance.found.roots;
        instance.whole.pruned()
    };
    Search::new(set, rule, seed).instances().take(count).map(side).collect()
}

/// A rule must be true without the guards that only limit the search.
fn without_limits(rule: &Rule) -> Rule {
    let guards = rule.guards.iter().filter(|guard| !guard.only_limits).cloned().collect();
    Rule { guards, ..rule.clone() }
}
