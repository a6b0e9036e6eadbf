//! Runs the tests that stand beside rules.

use super::{Options, rewrite};
use crate::cost::Objective;
use crate::diagnostic::{Diagnostic, Result};
use crate::dsl::{RuleSet, Test};
use crate::format::text;

pub(crate) struct TestResult {
    /// The graph before and after.
    pub snapshot: String,
    /// The expectations that did not hold.
    pub failures: Vec<Diagnostic>,
}

/// Runs a test of the last pack of `rules`, which should hold only that pack and those it uses.
pub(crate) fn run_test(rules: &RuleSet, test: &Test) -> Result<TestResult> {
    let source = &rules.packs[rules.packs.len() - 1].source;
    let graph = text::parse_within(source, test.graph.clone())?;
    let objective = if test.for_time { Objective::Time } else { Objective::Bytes };
    let optimized = rewrite(
        &graph,
        rules,
        &Options { objective, numerics: test.numerics, ..Options::default() },
    )?;

    let failure = |message: String| Diagnostic::error(message).at(source, test.span.clone());
    let missing = test.fires.iter().filter(|name| !optimized.fired.contains(*name)).map(|name| {
        let failure = failure(format!("rule `{name}` did not fire"));
        match rules.rules().find(|rule| rule.name == *name && rule.numerics > test.numerics) {
            Some(rule) => {
                failure.help(format!("give the test `numerics {}`", rule.numerics.name()))
            }
            None => failure,
        }
    });
    let unwanted = test.silent.iter().filter(|name| optimized.fired.contains(*name));
    let unwanted =
        unwanted.map(|name| failure(format!("rule `{name}` fired, but must stay silent")));

    let [before, after] = [&graph, &optimized.plan].map(|graph| text::print_body(graph, None));
    let after = if after == before { "unchanged\n" } else { &after };
    Ok(TestResult {
        snapshot: format!("// before\n{before}\n// after\n{after}"),
        failures: missing.chain(unwanted).collect(),
    })
}
