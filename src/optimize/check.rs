//! Checks rules: each is proved if it can be, must pass the tester, and must not make terms without end.

use itertools::Itertools;
use rayon::prelude::*;

use super::suspects::suspects;
use crate::diagnostic::{Diagnostic, Error, Result};
use crate::dsl::{Pack, Rule, RuleSet};
use crate::prove::{Obstacle, prove};
use crate::saturate::{Budget, Rewrites, saturate};
use crate::threads::with_deep_stacks;
use crate::verify::{Held, check_proved_rule, check_rule, check_suspects, left_sides};

/// Far more than one rule needs on its own left side, yet too few iterations for a size that
/// doubles in each to reach the limit of a type.
const GROWTH_BUDGET: Budget = Budget { iterations: 16, nodes: 2000 };
const GROWTH_INSTANCES: usize = 9;

pub(crate) enum Judgement {
    Sound(Held),
    /// It has a counterexample, or could not be tried.
    Unsound(Error),
    /// It is true, but a search with it would never end.
    Endless(Error),
}

impl Judgement {
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Sound(_) => None,
            Self::Unsound(why) | Self::Endless(why) => Some(why),
        }
    }
}

/// Each rule of `packs`, which belong to `set`, in order and with its judgement. Uses all cores;
/// the judgements depend only on the rules and the seed.
pub(crate) fn check_packs<'a>(
    set: &RuleSet,
    packs: &[&'a Pack],
    seed: u64,
) -> Result<Vec<(&'a Pack, &'a Rule, Judgement)>> {
    let rules = packs.iter().flat_map(|&pack| pack.rules.iter().map(move |rule| (pack, &**rule)));
    let rules = rules.collect_vec().into_par_iter().with_max_len(1);
    with_deep_stacks(|| {
        rules.map(|(pack, rule)| (pack, rule, judge(set, pack, rule, seed))).collect()
    })
}

fn judge(set: &RuleSet, pack: &Pack, rule: &Rule, seed: u64) -> Judgement {
    let tested = match (!rule.is_trusted()).then(|| prove(set, rule)) {
        Some(Err(obstacle)) => check_unproved(set, pack, rule, &obstacle, seed),
        Some(Ok(())) | None => check_proved_rule(set, pack, rule, seed),
    };
    match tested {
        Err(why) => Judgement::Unsound(why),
        Ok(_) if !rule.is_derived() && is_endless(set, pack, rule, seed) => Judgement::Endless(
            Diagnostic::error(format!("{} grows without bound", rule.title()))
                .label(&rule.source, rule.span.clone(), "it applies again to what it builds")
                .help("write it the other way round, or bound it with a `limit` guard")
                .into(),
        ),
        Ok(held) => Judgement::Sound(held),
    }
}

fn check_unproved(
    set: &RuleSet,
    pack: &Pack,
    rule: &Rule,
    obstacle: &Obstacle,
    seed: u64,
) -> Result<Held> {
    let held = check_rule(set, pack, rule, seed)?;
    let is_own = !pack.built_in && !rule.is_derived();
    if let Some(suspects) = is_own.then(|| suspects(set, rule, obstacle)).flatten() {
        check_suspects(set, rule, &suspects, seed)?;
    }
    Ok(Held { obstacle: Some(obstacle.to_string()), ..held })
}

/// Most instances must agree: a rule that folds constants loops on a rare one, such as a factor 0.
fn is_endless(set: &RuleSet, pack: &Pack, rule: &Rule, seed: u64) -> bool {
    let directions = pack.rules.iter().filter(|other| other.name == rule.name);
    let (rewrites, graphs) =
        (Rewrites::new(directions, 2), left_sides(set, rule, GROWTH_INSTANCES, seed));
    let unfinished =
        graphs.iter().filter(|graph| !saturate(graph, &rewrites, GROWTH_BUDGET).complete);
    2 * unfinished.count() > graphs.len()
}
