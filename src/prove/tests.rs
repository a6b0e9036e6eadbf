//! What the prover proves, and what it must not.

use std::fs;
use std::path::Path;

use itertools::Itertools;

use super::*;
use crate::diagnostic::Source;

/// These of `tests/cases/unsound/` are true over the reals. They are there for their rounding,
/// their range, a NaN or a guard that the tester refuses.
const TRUE_OVER_THE_REALS: &[&str] = &[
    "add_zero",
    "any_scale_in_alpha",
    "any_term_first",
    "difference_of_sums",
    "fits_only_when_empty",
    "gram_on_any_ring",
    "guarded_by_rounds",
    "huge_only",
    "multiply_last",
    "product_in_parts",
    "product_rounded_before_the_addend",
    "scale_after_the_sum",
    "scatter_keeps_the_bits",
    "sum_in_bf16",
    "sum_in_parts",
    "times_zero",
];

/// A guard that calls one of these can be about rounding or range alone.
const ABOUT_ROUNDING: [&str; 4] = ["short_range", "short_ring", "is_narrow", "computed_from"];

/// These only regroup a sum. Their guard says where that keeps the bound on rounding.
const REGROUPINGS: [&str; 2] = ["join_earlier_term", "leave_bias"];

fn loaded(text: &str) -> RuleSet {
    RuleSet::analyze(&|_: &Path| Ok(Source::new("test", text)), &["test".into()], false).0
}

/// The name of each rule that is written in `text`, and what stopped its proof.
fn outcomes(text: &str) -> Vec<(String, Option<Obstacle>)> {
    let set = loaded(text);
    let rules = set.given.iter().flat_map(|&pack| &set.packs[pack].rules);
    let rules = rules.filter(|rule| !rule.is_derived());
    rules.map(|rule| (rule.name.clone(), prove(&set, rule).err())).collect()
}

/// As `outcomes`, for a file all of whose rules must be well formed.
fn outcomes_of_all(text: &str) -> Vec<(String, Option<Obstacle>)> {
    let outcomes = outcomes(text);
    assert_eq!(outcomes.len(), text.matches("\nrule ").count());
    outcomes
}

#[test]
fn most_built_in_rules_are_proved() {
    let set = RuleSet::built_in();
    let proved = set.rules().filter(|rule| prove(&set, rule).is_ok()).collect_vec();
    println!("{} of {} rules were proved", proved.len(), set.rules().count());
    assert!(proved.len() * 100 >= set.rules().count() * 85);
    for name in ["transpose_gathered", "contract_gathered", "gram_gathered", "row_gram_gathered"] {
        assert!(proved.iter().any(|rule| rule.name == name), "{name}");
    }
}

#[test]
fn no_built_in_rule_is_proved_without_a_guard_on_its_values() {
    let (set, mut mutants, mut proved) = (RuleSet::built_in(), 0, vec![]);
    for rule in set.rules() {
        for (index, guard) in rule.guards.iter().enumerate().filter(|(_, x)| !x.only_limits) {
            let is_about_rounding = REGROUPINGS.contains(&&*rule.name)
                || ABOUT_ROUNDING.iter().any(|function| guard.text.contains(function));
            let mut mutant = Rule::clone(rule);
            mutant.guards.remove(index);
            mutants += usize::from(!is_about_rounding);
            if !is_about_rounding && prove(&set, &mutant).is_ok() {
                proved.push(format!("{} without `{}`", rule.title(), guard.text));
            }
        }
    }
    println!("{} of {mutants} mutants were proved", proved.len());
    assert!(mutants > 0 && proved.is_empty(), "{proved:#?}");
}

#[test]
fn true_rules_are_proved() {
    for (name, obstacle) in outcomes_of_all(include_str!("../../tests/cases/proofs/true.rules")) {
        assert_eq!(obstacle, None, "{name}");
    }
}

#[test]
fn false_rules_are_not_proved() {
    let mut all = outcomes_of_all(include_str!("../../tests/cases/proofs/false.rules"));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases/unsound");
    for file in fs::read_dir(folder).unwrap() {
        all.extend(outcomes(&fs::read_to_string(file.unwrap().path()).unwrap()));
    }
    all.retain(|(name, obstacle)| obstacle.is_none() && !TRUE_OVER_THE_REALS.contains(&&**name));
    assert!(all.is_empty(), "{all:?}");
}

#[test]
fn an_obstacle_names_the_case_and_the_cause() {
    let cases = [
        (
            "(f: abs | neg) { f(all_reduce(x, op=\"sum\", group=g)) => all_reduce(f(x), op=\"sum\", group=g) }",
            "the prover could not show the sides equal where `f` is `abs`, and knows no laws of `abs`",
        ),
        ("{ maximum(x, -inf) => x }", "the prover does not cover an infinite number"),
        ("{ abs(x) => add(abs(x), mul(log(x), 0)) }", "a term that may be undefined cancels"),
        (
            "{ abs(x) => x where ndim(x) == 1, ndim(x) == 2 }",
            "the rule applies to no tensor that has elements",
        ),
        (
            "{ neg(x) => index_select(neg(x), add(iota(size=size(x, 0)), 1), dim=0) }",
            "the prover could not show that the new `index_select` has its indices in range",
        ),
    ];
    for (rule, message) in cases {
        let (_, obstacle) = outcomes(&format!("rule r {rule}")).remove(0);
        assert_eq!(obstacle.unwrap().to_string(), message);
    }
}

#[test]
fn a_huge_rule_ends_in_an_obstacle() {
    let nested = |step: &str, count| (0..count).fold("x".to_owned(), |x, _| step.replace('$', &x));
    let sides = [
        nested("all_gather(flip($, dim=d), dim=e, group=g)", 28),
        nested("matmul($, add(y, z))", 28),
        nested("reshape(transpose($, perm=p), shape=new)", 28),
        nested("mul($, add(y, mul(z, 4611686018427387904)))", 28),
    ];
    for side in sides {
        let outcomes = outcomes(&format!("rule r {{ neg({side}) => fence({side}) }}"));
        assert!(matches!(outcomes[..], [(_, Some(_))]), "{side}");
    }
}
