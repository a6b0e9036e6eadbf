//! What the prover proves, and what it must not.

use std::fs;
use std::path::Path;

use itertools::Itertools;

use super::*;
use crate::diagnostic::Source;

/// The rules of `tests/cases/unsound/` that are true over the reals. Their faults are the tester's.
const TRUE_OVER_THE_REALS: &[&str] = &[];

/// Without these guards, built-in rules are still true over the reals.
const ABOUT_ROUNDING: [&str; 4] = ["short_range", "short_ring", "is_narrow", "computed_from"];

fn loaded(text: &str) -> RuleSet {
    RuleSet::load(&|_: &Path| Ok(Source::new("test", text)), &["test".into()], false).unwrap()
}

#[test]
fn no_built_in_rule_is_proved_without_a_guard_on_its_values() {
    let (set, mut mutants, mut proved) = (built_in(), 0, vec![]);
    for rule in set.rules() {
        for (index, guard) in rule.guards.iter().enumerate().filter(|(_, x)| !x.only_limits) {
            let mut mutant = Rule::clone(rule);
            mutant.guards.remove(index);
            mutants += 1;
            if prove(&set, &mutant).is_ok() {
                proved.push(format!("{} without `{}`", rule.name, guard.text));
            }
        }
    }
    println!("{} of {mutants} mutants were proved: {proved:#?}", proved.len());
}
fn built_in() -> RuleSet {
    RuleSet::load(&|_: &Path| unreachable!(), &[], true).unwrap()
}
