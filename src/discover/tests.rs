//! Tests of the steps from a left side to its rules.

use std::sync::Arc;

use itertools::Itertools;

use super::conjecture::conjectures;
use super::derive::{beside, is_derived};
use super::draw::instances;
use super::numerics::classified;
use super::patterns::patterns;
use super::spell::spell;
use super::terms::parse;
use crate::cost::Cluster;
use crate::dsl::{Numerics, Rule};

fn rule(body: &str) -> Arc<Rule> {
    parse(&format!("rule own {{ {body} }}")).unwrap()
}

/// The rules that are proved for this left side, each on one line.
fn found(left: &str) -> Vec<String> {
    let proved = conjectures(&rule(&format!("{left} => x")), &Cluster::default(), |_| true).proved;
    let line = |text: String| text.lines().skip(1).join(" ");
    proved.iter().map(spell).map(line).collect()
}

#[test]
fn every_left_side_with_a_local_operator_has_instances() {
    for pattern in patterns() {
        let calls = super::terms::applications(&pattern.left[0]);
        // The result of some collectives is a replica, which a second one has no work on.
        if calls.iter().any(|call| super::terms::is_local(call)) {
            assert!(instances(&pattern, 2000).next().is_some(), "{}", pattern.source.text);
        }
    }
}

#[test]
fn guards_are_as_weak_as_the_proof_allows() {
    let rules = found("mul(all_reduce(x, op=o, group=g), y)");
    let wanted =
        r#"=> all_reduce(mul(x, y), op=o, group=g) where o in ["sum", "avg"], replicated(y, g)"#;
    assert!(rules[0].contains(wanted), "{rules:#?}");
}

#[test]
fn attributes_are_fitted_to_all_examples() {
    let rules = found("transpose(all_gather(x, dim=d, group=g, sizes=s), perm=p)");
    let wanted = "=> all_gather(transpose(x, perm=p), dim=index(p, d), group=g, sizes=s) numerics";
    assert!(rules[0].contains(wanted), "{rules:#?}");
}

#[test]
fn a_collective_moves_ahead_only_where_it_sends_less() {
    let rules = found("broadcast(cast(x, dtype=t), root=r, group=g)");
    assert!(rules[0].contains("limit width(dtype(x)) < width("), "{rules:#?}");
    assert_eq!(found("broadcast(exp(x), root=r, group=g)"), [""; 0]);
}

#[test]
fn either_operand_below_a_collective_can_be_the_one_that_is_sent() {
    let rules = found("all_gather(index_select(x, y, dim=e), dim=d, group=g)").join("\n");
    for wanted in ["index_select(all_gather(x, ", "index_select(x, all_gather(y, dim=0, "] {
        assert!(rules.contains(wanted), "{rules}");
    }
}

#[test]
fn nothing_is_found_where_nothing_is_true() {
    assert_eq!(found(r#"sin(all_reduce(x, op="sum", group=g))"#), [""; 0]);
}

#[test]
fn a_rule_gets_the_strictest_class_that_it_keeps() {
    let classes = |body| classified(&rule(body)).iter().map(|rule| rule.numerics).collect_vec();
    let moved = "exp(all_gather(x, dim=d, group=g)) => all_gather(exp(x), dim=d, group=g)";
    assert_eq!(classes(moved), [Numerics::Exact]);
    let total = |x| format!(r#"all_reduce({x}, op="sum", group=g)"#);
    let [apart, joined] = [format!("sub({}, {})", total("x"), total("y")), total("sub(x, y)")];
    let [forward, backward] = [format!("{apart} => {joined}"), format!("{joined} => {apart}")];
    assert_eq!(classes(&forward), [Numerics::Reassociate]);
    // Only integers lose nothing when their difference is taken last.
    assert_eq!(classes(&backward), [Numerics::Exact, Numerics::Aggressive]);
}

#[test]
fn a_rule_is_derived_only_from_rules_that_lead_to_its_right_side() {
    let moved = |f: &str| {
        let around = |x: &str| f.replace('x', x);
        let sent = |x: &str| format!("broadcast({x}, root=r, group=g)");
        rule(&format!("{} => {}", around(&sent("x")), sent(&around("x"))))
    };
    let (steps, both) = ([moved("sin(x)"), moved("cos(x)")], moved("sin(cos(x))"));
    assert!(is_derived(&both, &beside(&steps, Numerics::Exact)));
    assert!(!is_derived(&both, &beside(&steps[..1], Numerics::Exact)));
}

#[test]
fn a_rule_is_spelled_as_it_was_read() {
    let read = rule(
        "slice(x, dim=d, start=a, end=b) => slice(flip(x, dim=d), dim=d, start=b - (b - a), end=b)
         where not d in [1, 2], (a + b) * 2 < size(x, d) * (a + b) * 2, shape(x)[d - 1] > 0",
    );
    let again = parse(&spell(&read)).unwrap();
    let parts = |rule: &Rule| {
        let guards = rule.guards.iter().map(|guard| guard.condition.clone());
        guards.chain(rule.left.clone()).chain(rule.right.clone()).collect_vec()
    };
    assert_eq!(parts(&again), parts(&read));
}
