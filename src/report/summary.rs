//! What `optimize` changed, for people and for programs.

use itertools::Itertools;
use serde_json::{Value, json};

use super::table::{bytes, microseconds, table};
use crate::dsl::Numerics;
use crate::ir::{Graph, Op};
use crate::optimize::{Optimized, Options, RuleVerdicts, Verification};

const REPORT_VERSION: u64 = 1;
const LINE_WIDTH: usize = 100;

pub(crate) fn summary(
    optimized: &Optimized,
    options: &Options,
    verdicts: &RuleVerdicts,
    verification: Option<Verification>,
) -> String {
    let Optimized { before, after, .. } = optimized;
    let row =
        |name: &str, cells: [String; 2]| [name.to_owned()].into_iter().chain(cells).collect_vec();
    let sides = [before, after];
    let mut rows = vec![row("", ["before".into(), "after".into()])];
    for kind in before.collectives.keys().merge(after.collectives.keys()).dedup() {
        rows.push(row(
            kind,
            sides.map(|side| side.collectives.get(kind).unwrap_or(&0).to_string()),
        ));
    }
    rows.push(row("bytes on the wire", sides.map(|side| bytes(side.wire_bytes))));
    rows.push(row("peak memory", sides.map(|side| bytes(side.peak_bytes))));
    rows.push(row("predicted time", sides.map(|side| microseconds(side.time_us))));

    let speedup = if after.time_us > 0.0 {
        format!("{:.2}x", before.time_us / after.time_us)
    } else {
        "no work left".to_owned()
    };
    let rules = optimized
        .rule_counts()
        .into_iter()
        .map(|(name, count)| format!("{name} ({count})"))
        .collect_vec();
    let rounding = match optimized.numerics() {
        Numerics::Exact => "unchanged",
        Numerics::Reassociate => "may change, with error of the same order",
        Numerics::Aggressive => "may change, and the error may grow",
    };
    let mut text = table(rows, 1);
    text += &format!("\npredicted speedup on {}: {speedup}\n", options.cluster.name);
    text += &format!("rounding: {rounding}\n{}\n", wrapped("rules used:", &rules));
    text += &super::verdicts::of_plan(verdicts);
    let permutes = |graph: &Graph| graph.nodes().filter(|(_, x)| x.op() == Op::Permute).count();
    if permutes(&optimized.plan) > permutes(&optimized.given) {
        text += "note: attention runs as a ring, whose permutes count as all_to_all\n";
    }
    for guess in &optimized.given.guesses {
        text += &format!("guessed: {guess}\n");
    }
    for assumption in &optimized.assumptions {
        text += &format!("assumed: {assumption}\n");
    }
    if optimized.unfinished_regions > 0 {
        let count = optimized.unfinished_regions;
        text += &format!(
            "note: the search ran out of budget in {count} region(s); this is the best plan found\n"
        );
    }
    text + &verification.map(verified).unwrap_or_default()
}

/// Says what `optimized` loses against `bolder`, the plan that `--own-chunks` would give.
pub(crate) fn forgone(optimized: &Optimized, bolder: &Optimized) -> String {
    let [kept, guessed] = [optimized, bolder].map(|Optimized { after, .. }| {
        format!("{} and {} on the wire", microseconds(after.time_us), bytes(after.wire_bytes))
    });
    let gain = match kept == guessed {
        true => "cost the same".to_owned(),
        false => format!("take {guessed}, not {kept}"),
    };
    format!("no chunk is a rank's own; with `--own-chunks` the plan would {gain}")
}

fn verified(verification: Verification) -> String {
    let Verification { identical, original_error, plan_error, not_finite } = verification;
    let how = if identical { "bit for bit" } else { "up to rounding" };
    let mut text = format!("verified: the plan gives the original's results {how}\n");
    text += &format!("error against f64: original {original_error:.1e}, plan {plan_error:.1e}\n");
    if not_finite > 0 {
        text += &format!("note: {not_finite} element(s) of the results were NaN or infinite\n");
    }
    text
}

fn wrapped(heading: &str, items: &[String]) -> String {
    let mut lines = vec![heading.to_owned()];
    for (index, item) in items.iter().enumerate() {
        let item = format!(" {item}{}", if index + 1 < items.len() { "," } else { "" });
        match lines.last_mut() {
            Some(line) if line.len() + item.len() <= LINE_WIDTH => *line += &item,
            _ => lines.push(format!("   {item}")),
        }
    }
    lines.join("\n") + if items.is_empty() { " none" } else { "" }
}

pub(crate) fn json(
    optimized: &Optimized,
    options: &Options,
    verdicts: &RuleVerdicts,
    verification: Option<Verification>,
) -> Value {
    let guesses = &optimized.given.guesses;
    let names = verdicts.iter().map(|(rule, verdict)| (rule, verdict.name()));
    let reasons = verdicts.iter().filter_map(|(rule, verdict)| Some((rule, verdict.reason()?)));
    json!({
        "version": REPORT_VERSION,
        "cluster": options.cluster.name,
        "before": optimized.before,
        "after": optimized.after,
        "rules": optimized.rule_counts(),
        "verdicts": Value::from_iter(names),
        "unproved": Value::from_iter(reasons),
        "numerics": optimized.numerics().name(),
        "unfinished_regions": optimized.unfinished_regions,
        "assumptions": guesses.iter().chain(&optimized.assumptions).collect_vec(),
        "guesses": guesses,
        "verification": verification,
    })
}
