//! Writes rules as a pack, with doc comments, tests and their snapshots.

use itertools::Itertools;
use rayon::prelude::*;

use super::draw::{Instance, instances};
use super::numerics::Checked;
use super::spell::spell;
use super::{terms, words};
use crate::diagnostic::{Result, Source};
use crate::dsl::{self, Numerics, Refusal, Rule};
use crate::format::text::print_body;
use crate::optimize::run_test;
use crate::threads::try_map;

const DRAWS: usize = 2000;
const DOC_WIDTH: usize = 96;

pub(crate) struct Written {
    pub text: String,
    /// The name of each test, and its snapshot.
    pub snapshots: Vec<(String, String)>,
}

/// Each rule comes with a `remark` for its doc comment, which can be empty.
pub(super) fn write(about: &str, rules: &[(Checked, String)]) -> Result<Written> {
    let items = rules.iter().map(|(checked, remark)| {
        let doc = comment("///", &format!("{} {remark}", words::doc(checked)));
        format!("{doc}{}", spell(&checked.rule))
    });
    let head = format!("{}commsat rules 1\n\n{}", comment("//!", about), items.format("\n"));
    let tests: Vec<_> = rules.par_iter().flat_map(|(checked, _)| tests(&checked.rule)).collect();

    // Other rules can turn a near miss into a match, and then it makes no test.
    let set = terms::load("discovered", &format!("{head}\n{}", tests.join("\n")))?;
    let results = try_map(&set.packs[0].tests, |test| run_test(&set, test))?;
    let tried = itertools::izip!(&tests, &set.packs[0].tests, results);
    let passed = tried.filter(|(.., result)| result.failures.is_empty());
    let (tests, snapshots): (Vec<_>, _) =
        passed.map(|(text, test, result)| (text, (test.name.clone(), result.snapshot))).unzip();
    let text = format!("{head}\n{}", tests.into_iter().format("\n"));
    Ok(Written { text: dsl::format(&Source::new("discovered.rules", text))?, snapshots })
}

/// A test in which `rule` fires, and one in which a guard stops it.
fn tests(rule: &Rule) -> Vec<String> {
    let outcome = |x: &Instance| rule.instantiate(&x.graph, &x.found).map(drop);
    let plainest = |is_wanted: fn(&Result<(), Refusal>) -> bool| {
        let fitting = instances(rule, DRAWS).filter(|instance| is_wanted(&outcome(instance)));
        let texts = fitting.take(8).map(|instance| print_body(&instance.graph, None));
        texts.min_by_key(|text| (!text.contains("f32"), text.contains('{'), text.len()))
    };
    let fires = plainest(Result::is_ok).map(|graph| ("", "fires", graph));
    let refused = plainest(|outcome| matches!(outcome, Err(Refusal::Guard(_))));
    let silent = refused.map(|graph| ("_near_miss", "silent", graph));
    let numerics = if rule.numerics == Numerics::Aggressive { "numerics aggressive\n" } else { "" };
    let test = |(suffix, verb, graph): (&str, &str, String)| {
        let (name, lines) = (&rule.name, graph.lines().filter(|line| !line.is_empty()).join("\n"));
        format!("test {name}{suffix} {{\n{verb} {name}\n{numerics}graph {{\n{lines}\n}}\n}}\n")
    };
    fires.into_iter().chain(silent).map(test).collect()
}

/// `text` in lines that start with `marker`.
fn comment(marker: &str, text: &str) -> String {
    let words = text.split_whitespace().map(str::to_owned);
    let lines = words.coalesce(|line, word| match line.len() + word.len() < DOC_WIDTH {
        true => Ok(format!("{line} {word}")),
        false => Err((line, word)),
    });
    lines.map(|line| format!("{marker} {line}\n")).collect()
}
