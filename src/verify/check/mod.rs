//! The tester of rules: builds hostile instances of a rule, evaluates both sides and compares them.
//!
//! It matches and instantiates with the code that the engine uses, but must not know the e-graph.

mod apply;
mod conditions;
mod coverage;
mod draft;
mod explain;
mod instance;
mod lossy;
mod probes;
mod reals;
mod remedy;
mod sampler;
mod screen;
mod search;
mod shrink;
#[cfg(test)]
mod tests;
mod trial;
mod work;

#[cfg(test)]
pub(crate) use self::draft::draft;
use self::sampler::SCALES;
pub(crate) use self::screen::survives;
use self::search::{Counterexample, Finding, Search};
use self::work::{Effort, Work};
use super::Recipe;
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
    /// What stopped its proof. Whoever tried one fills this in.
    pub obstacle: Option<String>,
}

/// How `rule` of `pack` held, or a counterexample, or why it could not be tried. A built-in rule
/// must keep its bound in every dtype. `set` gives the meaning of the user's own operators.
pub(crate) fn check_rule(set: &RuleSet, pack: &Pack, rule: &Rule, seed: u64) -> Result<Held> {
    check(set, pack, rule, Effort::of(rule, pack.built_in, false), seed)
}

/// As [`check_rule`], for a rule that is proved over the reals and so needs fewer instances.
pub(crate) fn check_proved_rule(
    set: &RuleSet,
    pack: &Pack,
    rule: &Rule,
    seed: u64,
) -> Result<Held> {
    check(set, pack, rule, Effort::of(rule, pack.built_in, true), seed)
}

fn check(set: &RuleSet, pack: &Pack, rule: &Rule, effort: Effort, seed: u64) -> Result<Held> {
    let validity = Validity { floats: Floats::All, is_irreversible: rule.is_irreversible };
    let on_trust = Held { instances: 0, validity, overstated: None, obstacle: None };
    if rule.is_trusted() {
        return Ok(on_trust);
    }
    let rule = &without_limits(rule);
    if let Some(problem) = explain::misplaced_estimate(rule) {
        return Err(problem.into());
    }
    let mut search = Search::new(set, rule, effort, seed);
    let refuted = |search: &mut Search, found: Box<_>| explained(set, search, *found, effort, seed);
    match search.values() {
        Ok(()) => {}
        Err(Finding::Untested(_)) if may_go_untested(rule) => return Ok(on_trust),
        Err(Finding::Untested(obstacle)) => return Err(explain::untested(rule, &obstacle).into()),
        Err(Finding::Unreached(branch)) => return Err(explain::unreached(rule, &branch).into()),
        Err(Finding::Refuted(found)) => return Err(refuted(&mut search, found)),
    }
    let mut excess = None;
    let tried = loop {
        match search.rounding() {
            Ok(tried) => break tried,
            Err(found) if pack.built_in => return Err(refuted(&mut search, found)),
            Err(found) => {
                search.floats = found.instance.floats().fewer();
                excess = Some(found);
            }
        }
    };
    let Search { passed: instances, floats, is_irreversible, .. } = search;
    if pack.built_in && !rule.is_derived() && is_irreversible != rule.is_irreversible {
        return Err(explain::irreversible(rule).into());
    }
    let excess = excess.filter(|_| tried == Floats::None);
    let overstated = excess.map(|found| refuted(&mut search, found));
    Ok(Held {
        instances,
        validity: Validity { floats, is_irreversible },
        overstated,
        obstacle: None,
    })
}

/// Looks for a counterexample to `rule` among `suspects`, which is the same rule for fewer cases.
pub(crate) fn check_suspects(set: &RuleSet, rule: &Rule, suspects: &Rule, seed: u64) -> Result<()> {
    let [rule, suspects] = [rule, suspects].map(without_limits);
    // The whole rule has reached its branches, and these cases may not have them all.
    let suspects = Rule { branches: vec![], ..suspects };
    let effort = Effort::of(&suspects, false, false).without_hunt();
    let Err(Finding::Refuted(found)) = Search::new(set, &suspects, effort, seed).values() else {
        return Ok(());
    };
    Err(explained(set, &mut Search::new(set, &rule, effort, seed), *found, effort, seed))
}

/// The message for a counterexample that `search` has found.
fn explained(
    set: &RuleSet,
    search: &mut Search,
    found: Counterexample,
    effort: Effort,
    seed: u64,
) -> Error {
    search.floats = search.floats.max(found.instance.floats());
    let found = shrink::shrink(search, found);
    let remedy = remedy::remedy(set, search.rule, &found, effort, seed);
    explain::refuted(search.rule, &found, remedy).into()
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
    const WORK_PER_SIDE: Work = 300_000;
    let Search { mut sampler, .. } = Search::new(set, rule, Effort::LIGHT, seed);
    let (mut sides, budget) = (vec![], count as Work * WORK_PER_SIDE);
    for &scale in SCALES.iter().filter(|scale| scale.ndim > 1).cycle() {
        if sides.len() >= count || sampler.spent >= 2 * budget {
            break;
        }
        // Variations are much alike, so they come only if new draws give too few.
        let recipe = match sampler.spent < budget {
            true => Recipe::new(scale, &mut sampler.random),
            false => sampler.recipe(),
        };
        if let Some(mut instance) = sampler.draw(recipe).filter(|x| !x.is_trivial()) {
            instance.whole.outputs = instance.found.roots;
            sides.push(instance.whole.pruned());
        }
    }
    sides
}

/// A rule must be true without the guards that only limit the search.
fn without_limits(rule: &Rule) -> Rule {
    let guards = rule.guards.iter().filter(|guard| !guard.only_limits).cloned().collect();
    Rule { guards, ..rule.clone() }
}
