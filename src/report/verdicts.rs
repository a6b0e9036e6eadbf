//! The verdicts on rules, for people and for programs.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::dsl::Floats;
use crate::optimize::{RuleReport, RuleVerdict, RuleVerdicts};

const CHECK_VERSION: u64 = 1;

/// What `rules check` prints: a line for each rule, and the totals.
pub(crate) fn check_text(reports: &[RuleReport]) -> String {
    let lines = reports.iter().map(|report| {
        let (pack, rule) = (&report.pack.name, &report.rule.name);
        format!("rule {pack}::{rule} ... {}\n", verdict_in_full(report))
    });
    let verdicts = reports.iter().map(|report| &report.verdict);
    format!("{}{}\n", lines.format(""), totals(verdicts, true))
}

/// A verdict with what it rests on, such as "tested, 900 instances; not proved: ...".
pub(crate) fn verdict_in_full(
    RuleReport { verdict, instances, floats, .. }: &RuleReport,
) -> String {
    let name = verdict.name();
    let confined = (*floats < Floats::All).then(|| format!("; aggressive in {}", floats.lacking()));
    let passed = format!("{name}, {instances} instances{}", confined.unwrap_or_default());
    match verdict {
        RuleVerdict::Proved => passed,
        RuleVerdict::Tested(obstacle) => format!("{passed}; not proved: {obstacle}"),
        RuleVerdict::Trusted | RuleVerdict::Refuted(_) => name.to_owned(),
    }
}

pub(crate) fn check_json(reports: &[RuleReport]) -> Value {
    let rules =
        reports.iter().map(|RuleReport { pack, rule, verdict, instances, floats, .. }| {
            json!({
                "name": rule.name,
                "pack": pack.name,
                "verdict": verdict.name(),
                "reason": verdict.reason(),
                "instances": instances,
                "aggressive_in": (*floats < Floats::All).then(|| floats.lacking()),
            })
        });
    json!({"version": CHECK_VERSION, "rules": rules.collect_vec()})
}

/// The lines of a plan's summary: the totals, and then each rule that is not proved.
pub(super) fn of_plan(verdicts: &RuleVerdicts) -> String {
    if verdicts.is_empty() {
        return String::new();
    }
    let unproved = verdicts.iter().filter(|(_, verdict)| **verdict != RuleVerdict::Proved);
    let lines = unproved.map(|(name, verdict)| match verdict.reason() {
        Some(why) => format!("    {name} is {}: {why}\n", verdict.name()),
        None => format!("    {name} is {}\n", verdict.name()),
    });
    format!("verdicts: {}\n{}", totals(verdicts.values(), false), lines.format(""))
}

pub(super) fn totals<'a>(
    verdicts: impl Iterator<Item = &'a RuleVerdict>,
    with_zeros: bool,
) -> String {
    let counts = verdicts.counts_by(RuleVerdict::name);
    let all = RuleVerdict::NAMES.map(|name| (counts.get(name).copied().unwrap_or(0), name));
    let shown = all.into_iter().filter(|&(count, _)| with_zeros || count > 0);
    shown.map(|(count, name)| format!("{count} {name}")).join(", ")
}
