//! The rule checker: builds hostile instances of a rule, evaluates both sides and compares them.
//!
//! It matches and instantiates with the code that the engine uses, but must not know the e-graph.

mod conditions;
mod draft;
mod explain;
mod instance;
mod lossy;
mod remedy;
mod search;
#[cfg(test)]
mod tests;
mod trial;
mod work;

#[cfg(test)]
pub(crate) use self::draft::draft;
use self::search::{Counterexample, Finding, Search};
use self::trial::Trial;
use crate::diagnostic::{Error, Result};
use crate::dsl::{Basis, Floats, Head, Pack, Rule, RuleSet, Term, Validity};
use crate::ir::Graph;

/// How a rule fared that is true over the reals.
pub(crate) struct Held {
    /// None passed if it is taken on trust.
    pub instances: usize,
    pub validity: Validity,
    /// A counterexample to its bound on rounding error and range, if it holds in no float that the rule applies to.
    pub overstated: Option<Error>,
}

/// How `rule` of `pack` held, or a counterexample, or why it could not be tried. A built-in rule
/// must keep its bound in every dtype. `set` gives the meaning of the user's own operators.
pub(crate) fn check_rule(set: &RuleSet, pack: &Pack, rule: &Rule, seed: u64) -> Result<Held> {
    let validity = Validity { floats: Floats::All, is_irreversible: rule.is_irreversible };
    let on_trust = Held { instances: 0, validity, overstated: None };
    if rule.is_trusted() {
        return Ok(on_trust);
    }
    let rule = &without_limits(rule);
    let (mut search, mut excess) = (Search::new(set, rule, seed), None);
    let refuted = |mut search: Search, found: Box<Counterexample>| {
        search.floats = search.floats.max(found.instance.floats());
        let found = search.shrink(*found);
        Error::from(explain::refuted(rule, &found, remedy::remedy(set, rule, &found, seed)))
    };
    loop {
        match search.run() {
            Finding::Holds(..)
                if pack.built_in
                    && !rule.is_derived()
                    && search.is_irreversible != rule.is_irreversible =>
            {
                return Err(explain::irreversible(rule).into());
            }
            Finding::Holds(instances, tried) => {
                let Search { floats, is_irreversible, .. } = search;
                let excess = excess.filter(|_| tried == Floats::None);
                let overstated = excess.map(|found| refuted(search, found));
                let validity = Validity { floats, is_irreversible };
                return Ok(Held { instances, validity, overstated });
            }
            Finding::Untested(_) if may_go_untested(rule) => return Ok(on_trust),
            Finding::Untested(obstacle) => return Err(explain::untested(rule, &obstacle).into()),
            Finding::Refuted(found)
                if matches!(found.trial, Trial::Accuracy(_)) && !pack.built_in =>
            {
                search.floats = found.instance.floats().fewer();
                excess = Some(found);
            }
            Finding::Refuted(found) => return Err(refuted(search, found)),
        }
    }
}

/// Some rules of a property never apply to a given operator, and an operator's `where` may ask for
/// sizes that the checker does not draw. Both are taken on trust in any case.
fn may_go_untested(rule: &Rule) -> bool {
    let mut heads = rule.left[0].subterms().filter_map(Term::application).map(|call| &call.head);
    match rule.basis {
        Basis::Property { .. } => true,
        Basis::Definition => {
            heads.any(|x| matches!(x, Head::Declared(x) if !x.conditions.is_empty()))
        }
        Basis::Checked | Basis::Trusted => false,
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
