//! What is known of a rule's truth, in the four words that every command uses.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use rayon::prelude::*;

use super::check::{Judgement, check_packs};
use crate::diagnostic::{Diagnostic, Result};
use crate::dsl::{Floats, Pack, Rule, RuleSet};
use crate::prove::prove;
use crate::threads::with_deep_stacks;

/// From the most that can be known to the least.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RuleVerdict {
    /// It is proved over the reals.
    Proved,
    /// The tester found no counterexample. Holds what stopped the proof.
    Tested(String),
    /// Nothing has checked it.
    Trusted,
    /// It failed the check, for this reason.
    Refuted(String),
}

/// The verdict on each rule, by its name.
pub(crate) type RuleVerdicts = BTreeMap<String, RuleVerdict>;

impl RuleVerdict {
    pub const NAMES: [&str; 4] = ["proved", "tested", "trusted", "refuted"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Proved => "proved",
            Self::Tested(_) => "tested",
            Self::Trusted => "trusted",
            Self::Refuted(_) => "refuted",
        }
    }

    /// What stopped the proof, or why the check failed.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Tested(why) | Self::Refuted(why) => Some(why),
            Self::Proved | Self::Trusted => None,
        }
    }
}

/// The verdict that `rules check` gives on the built-in rule of this name. A test keeps the record
/// current, which spares each report the proofs.
pub(crate) fn on_record(name: &str) -> Option<RuleVerdict> {
    static OBSTACLES: LazyLock<BTreeMap<String, Option<String>>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../../rules/proofs.json")).expect("a test writes it")
    });
    Some(OBSTACLES.get(name)?.clone().map_or(RuleVerdict::Proved, RuleVerdict::Tested))
}

/// The verdicts on `rules`, from the prover alone. A rule with no proof counts as tested if
/// `has_passed` says that it has passed the tester.
pub(crate) fn by_proof<'a>(
    set: &RuleSet,
    rules: impl Iterator<Item = &'a Arc<Rule>>,
    has_passed: impl Fn(&Rule) -> bool + Sync,
) -> RuleVerdicts {
    let verdict = |rule: &Rule| match (!rule.is_trusted()).then(|| prove(set, rule)) {
        Some(Ok(())) => RuleVerdict::Proved,
        Some(Err(obstacle)) if has_passed(rule) => RuleVerdict::Tested(obstacle.to_string()),
        Some(Err(_)) | None => RuleVerdict::Trusted,
    };
    let rules = rules.unique_by(|&rule| Arc::as_ptr(rule)).collect_vec();
    let named = |rule: &&Arc<Rule>| (rule.name.clone(), verdict(rule));
    let parts: Vec<_> = with_deep_stacks(|| rules.par_iter().with_max_len(1).map(named).collect())
        .unwrap_or_else(|_| rules.iter().map(named).collect());
    // The weakest part of a rule comes last, and so stays.
    parts.into_iter().sorted().collect()
}

/// The check of a rule as it is written, in both its directions and for all its results.
pub(crate) struct RuleReport<'a> {
    pub pack: &'a Pack,
    pub rule: &'a Rule,
    pub verdict: RuleVerdict,
    pub instances: usize,
    /// The floats in which it has its numerics class.
    pub floats: Floats,
    /// How each part that failed did so.
    pub failures: Vec<Judgement>,
}

impl RuleReport<'_> {
    pub fn problems(&self) -> impl Iterator<Item = &Diagnostic> {
        self.failures.iter().filter_map(Judgement::error).flat_map(|error| &error.0)
    }
}

/// Proves and tests each rule of `packs`. One that keeps its numerics class in no float is refuted.
pub(crate) fn report_on<'a>(
    set: &RuleSet,
    packs: &[&'a Pack],
    seed: u64,
) -> Result<Vec<RuleReport<'a>>> {
    let parts = check_packs(set, packs, seed)?.into_iter();
    let rules = parts.chunk_by(|&(pack, rule, _)| (std::ptr::from_ref(pack), &rule.name));
    Ok(rules.into_iter().filter_map(|(_, parts)| parts.map(report).reduce(joined)).collect())
}

fn report<'a>((pack, rule, judgement): (&'a Pack, &'a Rule, Judgement)) -> RuleReport<'a> {
    let failure = match judgement {
        Judgement::Sound(held) => match held.overstated {
            Some(why) => Judgement::Unsound(why),
            None => {
                let verdict = match held.obstacle {
                    _ if held.instances == 0 => RuleVerdict::Trusted,
                    Some(obstacle) => RuleVerdict::Tested(obstacle),
                    None => RuleVerdict::Proved,
                };
                let (instances, floats) = (held.instances, held.validity.floats);
                return RuleReport { pack, rule, verdict, instances, floats, failures: vec![] };
            }
        },
        failure => failure,
    };
    let first = failure.error().and_then(|error| error.0.first());
    let label = first.and_then(|x| x.labels.first()).map(|x| &x.text).filter(|x| !x.is_empty());
    let why = first.map(|problem| &problem.message).into_iter().chain(label).join(": ");
    let (verdict, failures) = (RuleVerdict::Refuted(why), vec![failure]);
    RuleReport { pack, rule, verdict, instances: 0, floats: Floats::All, failures }
}

fn joined<'a>(mut first: RuleReport<'a>, second: RuleReport<'a>) -> RuleReport<'a> {
    // A part of a property that fits no call says nothing of the other parts.
    first.verdict = match (first.verdict, second.verdict) {
        (RuleVerdict::Trusted, other) | (other, RuleVerdict::Trusted) => other,
        (a, b) => a.max(b),
    };
    first.instances += second.instances;
    first.floats = first.floats.min(second.floats);
    first.failures.extend(second.failures);
    first
}
